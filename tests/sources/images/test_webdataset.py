import gzip
import io
import pickle
import tarfile
import tracemalloc

import pytest

from gpufeed import ConfigError, DataError, GpufeedError
from gpufeed.sources import WebDataset
from gpufeed.sources.base import whole
from tests.support.opened import damaged, opened

CLEAN = [("0.jpg", b"first" * 200), ("0.cls", b"3"), ("1.cls", b"0\n"), ("1.PNG", b"second"), ("1.json", b"{}")]


def tar(members=CLEAN, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, str):
                info.type, info.linkname, data = tarfile.SYMTYPE, data, b""
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def contents(samples):
    files, labels = samples.columns["image"].files, samples.columns["label"].data
    return [(bytes(files.read(row)), samples.classes[labels[row]]) for row in range(len(samples))]


@pytest.fixture
def shard(tmp_path):
    def read(data, fitted=None, **options):
        (tmp_path / "s.tar").write_bytes(data)
        return opened(WebDataset(tmp_path / "s.tar", **options), fitted)

    return read


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("folder", ["", "./", "../", "v1.2/é x/", "long" * 30 + "/"])
def test_members_are_what_tarfile_wrote(shard, tmp_path, format, folder):
    samples = shard(tar([(folder + name, data) for name, data in CLEAN], format))
    assert contents(samples) == [(b"first" * 200, 3), (b"second", 0)]
    assert samples.columns["label"].data.tolist() == [3, 0]
    assert samples.columns["image"].files.name(1) == f"{tmp_path / 's.tar'}/{folder.removeprefix('./')}1.PNG"
    assert [path.name for path in tmp_path.iterdir()] == ["s.tar"]


def test_unsorted_cluttered_and_joined_archives_lose_nothing(shard):
    clutter = [("._0.jpg", b"x"), ("__MACOSX/0.jpg", b"x"), ("Thumbs.db", b"x"), ("README", b"x")]
    data = tar([CLEAN[0], CLEAN[2], *clutter, CLEAN[1], CLEAN[3]]) + tar([("2.jpg", b"third"), ("2.cls", b"1")])
    assert [label for _, label in contents(shard(data))] == [3, 0, 1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("s-{08..10}.tar", [8, 9, 10]),
        ("s-{10,08}.tar", [10, 8]),
        ("s-0*.tar", [8, 9]),
        ("s-{1,0}?.tar", [10, 8, 9]),
        ("", [8, 9, 10]),
    ],
)
def test_patterns_give_their_shards_in_order(tmp_path, pattern, expected):
    folder = tmp_path / "set [v2]"
    folder.mkdir()
    for number in (8, 9, 10):
        (folder / f"s-{number:02}.tar").write_bytes(tar([("0.jpg", b"x"), ("0.cls", b"%d" % number)]))
    assert opened(WebDataset(folder / pattern)).columns["label"].data.tolist() == expected


def test_a_missing_shard_is_named(tmp_path):
    (tmp_path / "s-0.tar").write_bytes(tar())
    with pytest.raises(ConfigError, match=r"s-1\.tar does not exist"):
        opened(WebDataset(tmp_path / "s-{0..999}.tar"))
    with pytest.raises(ConfigError, match="gives no tar files"):
        opened(WebDataset(tmp_path / "t-*.tar"))


def test_names_as_labels_are_fitted_on_the_training_data(shard):
    def named(*names):
        return tar([part for name in names for part in ((f"{name}.jpg", b"x"), (f"{name}.txt", name.encode()))])

    assert shard(named("dog")).fields == ("image",)
    trained = shard(named("dog", "cat", "7"), label="txt")
    assert (trained.classes, trained.columns["label"].data.tolist()) == (("7", "cat", "dog"), [2, 1, 0])
    assert contents(shard(named("7"), trained.fitted, label="txt")) == [(b"x", "7")]
    with pytest.raises(DataError, match=r"s\.tar/eel\.jpg: the class 'eel' does not occur"):
        shard(named("dog", "eel"), trained.fitted, label="txt")


def test_one_of_several_images_is_chosen_by_its_extension(shard):
    data = tar([*CLEAN[:2], ("0.seg.png", b"mask")])
    with pytest.raises(DataError, match="two images"):
        shard(data)
    assert contents(shard(data, image="seg.png")) == [(b"mask", 3)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(tar()), "compressed with gzip"),
        (b"", "cut short"),
        (b"text" * 500, "not a tar file"),
        (tar()[:2000], r"cut short, in the middle of 0\.jpg"),
        (tar(format=tarfile.GNU_FORMAT)[:2560], "no end marker"),
        (tar().replace(b"1.cls", b"2.cls"), "damaged at byte"),
        (tar(CLEAN[:3]), "the sample '1' has no image"),
        (tar(CLEAN[:2] + CLEAN[3:]), r"1\.PNG: the sample has no \.cls"),
        (tar([CLEAN[0], ("0.cls", b"")]), "no label"),
        (tar([("0.jpg", "elsewhere.jpg")]), "is a link"),
        (tar([]), "holds no samples"),
    ],
    ids=lambda value: "",
)
def test_bad_shards_are_named(shard, data, message):
    with pytest.raises(DataError, match=rf"s\.tar.*{message}"):
        shard(data)


def test_a_shard_that_changes_or_vanishes_is_named(shard, tmp_path):
    files = shard(tar()).columns["image"].files
    (tmp_path / "s.tar").write_bytes(tar(CLEAN[::-1]))
    with pytest.raises(DataError, match=r"s\.tar/0\.jpg: its shard has changed"):
        files.read(0)
    (tmp_path / "s.tar").unlink()
    with pytest.raises(DataError, match=r"s\.tar/0\.jpg: its shard cannot be read"):
        files.read(0)


def test_the_index_is_small(tmp_path):
    members = [(f"{number:08}.{extension}", b"1") for number in range(2000) for extension in ("jpg", "cls")]
    (tmp_path / "s.tar").write_bytes(tar(members, tarfile.GNU_FORMAT))
    opened(WebDataset(tmp_path / "s.tar"))
    tracemalloc.start()
    samples = WebDataset(tmp_path / "s.tar")._open(None, whole)
    blocks = sum(statistic.count for statistic in tracemalloc.take_snapshot().statistics("filename"))
    tracemalloc.stop()
    assert blocks < 1000
    assert len(pickle.dumps(samples)) < 80 * len(samples)


def test_damage_gives_a_result_or_our_error(shard):
    refused = 0
    for data in damaged(tar().rstrip(b"\0") + bytes(1534), 400):
        try:
            contents(shard(data))
        except GpufeedError:
            refused += 1
    assert 100 < refused < 400
