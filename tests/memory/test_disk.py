import dataclasses
import io
import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import time
import types
import warnings

import cv2
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision import datasets
from torchvision import transforms as tv

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline, primitives, sources
from gpufeed import transforms as T
from gpufeed.base import devices
from gpufeed.decoders.host import HostDecoder
from gpufeed.io.cache_folder import listed
from tests.support.commands import run, write, write_pipeline
from tests.support.pipelines import COUNT, assert_same, augmentations, limit_pieces, smooth_pixels, write_folder
from tests.support.servers import SECRET

pytestmark = pytest.mark.filterwarnings("error:gpufeed")


@pytest.fixture
def decoded(monkeypatch):
    """The name of each picture that is decoded."""
    names, decode = [], HostDecoder.run

    def noting(self, pictures, *others):
        names.extend(os.path.basename(pictures.name(place)) for place in range(len(pictures.sizes)))
        return decode(self, pictures, *others)

    monkeypatch.setattr(HostDecoder, "run", noting)
    return names


@pytest.fixture
def paths(tmp_path):
    return write_folder(tmp_path / "images")


@pytest.fixture
def root(tmp_path, paths):
    return tmp_path / "images"


def loader_of(dataset, cache="disk", **arguments):
    return gpufeed.DataLoader(dataset, 4, **{"shuffle": True, "seed": 0, "device": "cpu", **arguments}, cache=cache)


def epochs(dataset, cache="disk", count=1, **arguments):
    """A run: it starts with nothing in memory."""
    with loader_of(dataset, cache, **arguments) as loader:
        return [batch for _ in range(count) for batch in loader]


def folder(root, steps=None, **more):
    return Pipeline(sources.ImageFolder(root, **more), augmentations() if steps is None else steps)


def write_masks(root, paths):
    """One needs more than 8 bits."""
    for number, path in enumerate(paths):
        mask = root.with_name("masks") / path.relative_to(root).with_suffix(".png")
        mask.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(path) as image:
            values = smooth_pixels(number, image.height, image.width)[..., 0] // 50
        Image.fromarray(values.astype("uint16") * 300 if number == 3 else values).save(mask)
    return root.with_name("masks")


def write_shards(root, paths):
    for number, path in enumerate(paths):
        with tarfile.open(root.with_name(f"{number % 2}.tar"), "a") as shard:
            shard.add(path, f"{number}.jpg")
            shard.add(write(root.with_name("label"), str(number % 3)), f"{number}.cls")
    return str(root.with_name("{0,1}.tar"))


def write_parquet(root, paths):
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    table = pa.table({"image": images, "label": [number % 3 for number in range(len(paths))]})
    pq.write_table(table, file := root.with_name("train.parquet"), row_group_size=5)
    return sources.ImageTable(file, file="image", target="label", target_type="class")


def write_arrays(root, paths):
    """Maps of five channels, masks that need 64 bits, and plain values."""
    rng, fields = np.random.default_rng(0), {}
    for name, kind, make in [
        ("bands", "map", lambda: rng.random((5, 40, 44), np.float32)),
        ("mask", "mask", lambda: rng.integers(0, 2**40, (40, 44))),
        ("vector", "value", lambda: rng.random(7)),
    ]:
        root.with_name(name).mkdir()
        for number in range(9):
            np.save(root.with_name(name) / f"{number}.npy", make())
        fields[name] = {"path": root.with_name(name), "kind": kind}
    return sources.Arrays(fields)


def write_hdf5(root, paths):
    with h5py.File(file := root.with_name("frames.h5"), "w") as store:
        store.create_dataset("x", data=np.random.default_rng(0).random((9, 2, 40, 44), np.float32), compression="gzip")
    return sources.Arrays({"x": {"path": file, "key": "x", "kind": "map"}})


def torchvisions():
    return tv.Compose([tv.Resize(40), tv.RandomCrop(32), tv.RandomHorizontalFlip(), tv.ToTensor()])


class Photos(Dataset):
    def __init__(self, paths):
        self.paths, self.transform = [str(path) for path in paths], torchvisions()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


KINDS = {
    "files": lambda root, paths: folder(root),
    "grey": lambda root, paths: folder(root, mode="gray"),
    "whole files": lambda root, paths: folder(root, [T.RandomResizedCrop(24)]),
    "masks": lambda root, paths: Pipeline(sources.Segmentation(root, write_masks(root, paths)), augmentations()),
    "shards": lambda root, paths: Pipeline(sources.WebDataset(write_shards(root, paths)), augmentations()),
    "parquet": lambda root, paths: Pipeline(write_parquet(root, paths), augmentations()),
    "arrays": lambda root, paths: Pipeline(write_arrays(root, paths), [T.CenterCrop(36), T.RandomCrop(32)]),
    "hdf5": lambda root, paths: Pipeline(write_hdf5(root, paths), [T.CenterCrop(36), T.RandomCrop(32)]),
    "torchvision": lambda root, paths: datasets.ImageFolder(root, torchvisions()),
    "subset": lambda root, paths: Subset(datasets.ImageFolder(root, torchvisions()), range(20, 2, -2)),
    "joined": lambda root, paths: ConcatDataset(
        [datasets.ImageFolder(root, same) for same in [torchvisions()] for _ in range(2)]
    ),
    "own class": lambda root, paths: Photos(paths),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_later_run_decodes_nothing_and_gives_the_same_batches(kind, root, paths, decoded):
    dataset = KINDS[kind](root, paths)
    in_memory, uncached = epochs(dataset, True, 2), epochs(dataset, False, 2)
    assert_same(epochs(dataset, count=2), in_memory)
    decoded.clear()
    assert_same(later := epochs(dataset, count=2), in_memory)
    assert_same(later, uncached, levels=1)
    assert decoded == []


@pytest.mark.parametrize("name", ["images", "{0,1}.tar"])
def test_remote_objects_are_neither_fetched_nor_decoded_again(server, root, paths, cache_dir, decoded, name):
    write_shards(root, paths)
    source = sources.ImageFolder if name == "images" else sources.WebDataset

    def remote_epochs():
        options = getattr(server, "options", {"headers": {"Authorization": SECRET}})
        return epochs(Pipeline(source(f"{server.publish()}/{name}", storage_options=options), augmentations()))

    assert_same(remote_epochs(), expected := epochs(Pipeline(source(str(root.parent / name)), augmentations()), True))
    run("cache", "--clear", "--force", "files")
    decoded.clear()
    server.requests.clear()
    assert_same(remote_epochs(), expected)
    assert decoded == server.fetched(".jpg") == []
    assert len(server.fetched(".tar")) <= 2  # whether the server gives ranges
    assert not any(SECRET in entry.about + str(entry.path) for entry in listed(cache_dir))
    for file in cache_dir.glob("pixels-*/data"):
        file.write_bytes(bytes(20_000) + file.read_bytes()[20_000:])
    with pytest.warns(UserWarning, match="is damaged"):
        assert_same(remote_epochs(), expected)
    if name == "images":
        shutil.copy(paths[0], paths[5])
        decoded.clear()
        changed = remote_epochs()
        assert decoded == ["005.jpg"]
        assert_same(changed, epochs(folder(root), True))


@pytest.mark.parametrize("engine", ["dali", "resident"])
def test_each_engine_fills_it(engine, root, paths):
    pipeline = folder(root)
    expected = epochs(pipeline, True, engine=engine)
    assert_same(epochs(pipeline, engine=engine), expected)
    for path in paths:  # the same size and time
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(epochs(pipeline, engine=engine), expected)


def test_boxes_follow_the_images_that_come_from_disk(root, paths, tmp_path):
    for number, path in enumerate(paths):
        write(tmp_path / "labels" / path.relative_to(root).with_suffix(".txt"), f"0 0.5 0.5 0.{number % 8 + 1} 0.3")
    pipeline = Pipeline(sources.Yolo(tmp_path / "labels", root), [T.Resize(30), T.RandomHorizontalFlip()])
    expected = epochs(pipeline, True)
    for _ in range(2):
        torch.testing.assert_close(epochs(pipeline), expected, rtol=0, atol=0)


def test_later_epochs_touch_no_file_and_the_host_keeps_no_second_copy(root):
    expected = epochs(folder(root), True, 2)
    with loader_of(folder(root), memory_budget="1GB") as loader:
        first = list(loader)
        shutil.rmtree(root)
        assert_same([*first, *loader], expected)
        assert loader._resources.holdings.budget(torch.device("cpu")).used == 0


def test_a_device_takes_from_disk_what_its_budget_allows(root, cache_dir, decoded, monkeypatch):
    """The cache is told that the CPU is another device."""
    pipeline = folder(root, [T.Resize((20, 20)), T.RandomHorizontalFlip()])
    expected = epochs(pipeline)
    monkeypatch.setattr("gpufeed.memory.cache.devices", types.SimpleNamespace(**vars(devices) | {"CPU": None}))
    decoded.clear()
    with loader_of(pipeline, memory_budget=12_500) as loader:
        assert_same(loader, expected)
        shutil.rmtree(cache_dir)
        assert_same(loader_of(pipeline, memory_budget=12_500), expected)
    assert len(set(decoded)) == COUNT - 12_500 // (20 * 20 * 3)


def test_only_a_changed_or_new_file_is_decoded_again(root, paths, decoded):
    epochs(folder(root))
    shutil.copy(paths[0], paths[5])
    shutil.copy(paths[1], paths[9].with_name("new.jpg"))
    os.utime(paths[12], ns=(0, paths[12].stat().st_mtime_ns + 1000))
    expected = epochs(folder(root), True)
    decoded.clear()
    assert_same(epochs(folder(root)), expected)
    assert sorted(decoded) == ["005.jpg", "012.jpg", "new.jpg"]


def test_a_file_that_has_gone_or_broken_since_is_not_served(root, paths):
    pipeline = folder(root)
    epochs(pipeline)
    paths[2].unlink()
    paths[3].write_bytes(b"no image")
    with pytest.raises(DataError, match=r"00[23]\.jpg"):
        epochs(pipeline)
    with pytest.warns(UserWarning, match="skipped"):
        assert sum(len(labels) for _, labels in epochs(pipeline, on_error="skip")) == COUNT - 2


def test_a_shard_that_is_written_again_is_decoded_again(root, paths):
    epochs(Pipeline(sources.WebDataset(pattern := write_shards(root, paths)), augmentations()))
    for number in (0, 1):
        root.with_name(f"{number}.tar").unlink()
    pipeline = Pipeline(sources.WebDataset(write_shards(root, paths[::-1]) and pattern), augmentations())
    assert_same(epochs(pipeline), epochs(pipeline, True))


@dataclasses.dataclass(frozen=True)
class Darken(T.Transform):
    def lower(self, batch, draws):
        return [primitives.Blend(draws.uniform(SETTINGS["factor"], SETTINGS["factor"]), "black")]


SETTINGS = {"factor": 0.5}


def test_whatever_changes_the_pixels_gets_an_entry_of_its_own(root, cache_dir, monkeypatch):
    crop = T.RandomCrop(16)
    pipelines = [
        folder(root, [T.Resize(24), crop]),
        folder(root, [T.Resize(25), crop]),
        folder(root, [T.Resize(24, interpolation="nearest"), crop]),
        folder(root, [T.Resize(24), T.CenterCrop(20), crop]),
        folder(root, [T.Resize(24), crop], mode="gray"),
        folder(root, [T.Resize(24), crop], exif=False),
        folder(root, [T.Resize(24), Darken(), crop]),
    ]
    for pipeline in pipelines:
        assert_same(epochs(pipeline), epochs(pipeline, True))
    monkeypatch.setitem(SETTINGS, "factor", 0.25)
    assert_same(epochs(pipelines[-1]), epochs(pipelines[-1], True))
    monkeypatch.setenv("GPUFEED_BACKEND", "torch")
    assert_same(epochs(pipelines[0]), epochs(pipelines[0], True))
    assert len(listed(cache_dir)) == len(pipelines) + 2


def test_the_random_steps_may_change(root, decoded):
    epochs(folder(root, [T.Resize(24), T.RandomCrop(16)]))
    other = folder(root, [T.Resize(24), T.RandomResizedCrop(20), T.Normalize([0.5], [0.5])])
    expected = epochs(other, True)
    decoded.clear()
    torch.testing.assert_close(epochs(other), expected, rtol=0, atol=1e-5)
    assert decoded == []


@pytest.mark.parametrize("piece_bytes", [2**28, 20_000])
def test_damaged_images_and_masks_are_decoded_again_once(root, paths, cache_dir, decoded, monkeypatch, piece_bytes):
    limit_pieces(monkeypatch, piece_bytes)
    pipeline = KINDS["masks"](root, paths)
    expected = epochs(pipeline)
    for start, file in enumerate(cache_dir.glob("*/data"), 1):
        data = bytearray(file.read_bytes())
        for at in range(start * 1000, len(data), len(data) // 5):
            data[at] ^= 1
        file.write_bytes(data)
    shutil.copy(paths[1], paths[1].with_name("copy"))
    os.replace(paths[1].with_name("copy"), paths[1])
    with pytest.warns(UserWarning, match="is damaged, and is made again"):
        assert_same(epochs(pipeline), expected)
    decoded.clear()
    assert_same(epochs(pipeline), expected)
    assert decoded == []


@pytest.mark.parametrize("harm", ["clear", "cut data", "cut index"])
def test_the_cache_may_be_cleared_or_cut_in_the_middle_of_a_pass(root, cache_dir, harm):
    expected, batches = epochs(folder(root), count=3), []
    warnings.filterwarnings("ignore", "gpufeed: Some of the cache")
    with loader_of(folder(root)) as loader:
        for batch in (batch for _ in range(3) for batch in loader):
            batches.append(batch)
            if harm == "clear":
                run("cache", "--clear", "--force")
            for file in cache_dir.glob(f"*/{harm.split()[-1]}"):
                os.truncate(file, file.stat().st_size // 3)
    assert_same(batches, expected)


@pytest.mark.parametrize("cause", ["limit", "no folder"])
def test_without_room_it_warns_once_and_keeps_the_rest_in_memory(root, cache_dir, decoded, monkeypatch, cause):
    expected = epochs(folder(root), True, 2)
    if cause == "limit":
        monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "100kB")
        assert "of the samples fit the cache folder" in str(loader_of(folder(root)).explain())
    else:
        write(cache_dir, "a file is in the way")
    with pytest.warns(UserWarning, match="goes on without keeping more on disk") as said:
        loader = loader_of(folder(root))
        first = list(loader)
    shutil.rmtree(root)
    assert_same([*first, *loader], expected)
    assert len(said) == 1
    assert sum(entry.size for entry in listed(cache_dir)) <= 100_000


class Drawing(Photos):
    """Its own code has to run."""

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            image = Image.open(file if index % 2 else io.BytesIO(file.read()))
            dpi = float(image.info.get("dpi", [0])[0])
            pixels = np.array(image.convert("RGB").rotate(random.uniform(0, 90)).resize((16, 16)))
        return pixels, cv2.imread(self.paths[index])[:8, :8], dpi


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_drawing_dataset_opens_is_kept_for_later_runs(paths, cache_dir, workers):
    (exif := Image.Exif()).update({0x011A: 300.0, 0x0128: 2})
    Image.open(paths[0]).save(paths[0], exif=exif)
    Image.open(paths[1]).quantize(9).save(paths[1], "PNG")
    arguments = {"count": 3, "num_workers": workers}
    assert_same(epochs(Drawing(paths), **arguments), epochs(Drawing(paths), False, **arguments))
    shutil.copy(paths[2], paths[5])
    expected = epochs(Drawing(paths), False, **arguments)
    for path in paths[7::2]:  # the same size and time, so that decoding would show
        status = path.stat()
        path.write_bytes(bytes(status.st_size))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_same(epochs(Drawing(paths), **arguments), expected)
    with loader_of(Drawing(paths)) as loader:
        assert list(loader) and f"is kept in {cache_dir}" in str(loader.explain())
    paths[3].unlink()
    with pytest.raises(FileNotFoundError):
        epochs(Drawing(paths), **arguments)


class Computed(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([sum(divmod(index, base)) for base in range(1, index + 2)]).sum(), hash(index)


@dataclasses.dataclass(frozen=True)
class Calling(T.Transform):
    function: object

    def lower(self, batch, draws):
        return []


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda root: Computed(), "the dataset's own code makes the samples"),
        (lambda root: folder(root, [Calling(lambda: 1), T.Resize((8, 8))]), "depend on .*lambda"),
    ],
)
def test_what_cannot_be_known_again_is_said_to_stay_in_memory(root, cache_dir, make, words):
    dataset = make(root)
    with pytest.warns(UserWarning, match=words):
        assert_same(epochs(dataset), epochs(dataset, True))
    assert "kept on disk" in str(loader_of(dataset).explain())
    assert not cache_dir.exists()


def test_explain_writes_nothing_and_tells_what_is_there(root, cache_dir):
    pipeline = folder(root, [T.Resize((100, 100))])
    assert f"about 645 KiB in {cache_dir}" in str(plan := loader_of(pipeline).explain())
    assert "cache" in plan.accelerated and not cache_dir.exists()
    epochs(pipeline)
    assert "646 KiB so far" in str(loader_of(pipeline).explain())
    with pytest.raises(ConfigError, match="Did you mean 'disk'"):
        loader_of(pipeline, "disc")


def test_the_commands_check_list_and_clear_it(root, tmp_path, cache_dir, monkeypatch):
    sections = {"transforms": [{"resize": {"size": [100, 100]}}], "loader": {"batch_size": 4, "cache": "disk"}}
    file = write_pipeline(tmp_path, {"type": "image_folder", "root": str(root)}, **sections)
    assert run("cache").out.startswith(f"{cache_dir}: 0 B in 0 entries")
    with gpufeed.load(file) as loader:
        list(loader)
        write(cache_dir / "notes" / "mine.txt", "not ours")
        assert f"in use by 1 process  images of {root}, after resize(size=[100, 100])" in run("cache").out
        assert "in use were left" in run("cache", "--clear").out
    (entry,) = run("cache", "--json").json["entries"]
    assert entry["bytes"] > COUNT * 30_000 and entry["processes"] == []
    assert run("cache", "--clear", "downloads").status == 2
    assert run("cache", "--clear", entry["name"][:10]).out.startswith("Removed 1 entry")
    assert os.listdir(cache_dir) == ["notes"]
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "500kB")
    assert (checked := run("check", file)).status == 0 and "Only 76% of the samples fit" in checked.out
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "plenty")
    assert "GPUFEED_CACHE_LIMIT cannot be 'plenty'" in run("cache").err


SCRIPT = """
    import json, sys, time, torch
    from torchvision import datasets, transforms as T

    steps = T.Compose([T.Resize((300, 300)), T.PILToTensor()])
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(sys.argv[1], steps), 2)
    loader.explain()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps([int(images.sum()) for images, _ in loader]), flush=True)
        loader.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there, `gpufeed run` is not the script's own process")
def test_real_processes_write_at_once_and_one_is_killed_as_it_writes(tmp_path, cache_dir, decoded):
    write_folder(root := tmp_path / "many", 120)
    script = write(tmp_path / "train.py", SCRIPT)
    dataset = datasets.ImageFolder(root, tv.Compose([tv.Resize((300, 300)), tv.PILToTensor()]))
    expected = [int(images.sum()) for images, _ in gpufeed.DataLoader(dataset, 2, cache=True)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    options = ["--cache=disk"], ["--cache", "disk", "--device", "cpu"], ["--device", "cpu", "--cache", "disk"]
    ranks = [subprocess.Popen([sys.executable, "-m", "gpufeed", "run", *one, script, root], **pipes) for one in options]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 3
        print(file=ranks[2].stdin)
        deadline = time.monotonic() + 60
        while not any(file.stat().st_size > 10**6 for file in cache_dir.glob("*/data")):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        ranks[2].kill()
        for rank in ranks[:2]:
            print(file=rank.stdin)
        assert [json.loads(rank.communicate(timeout=120)[0]) for rank in ranks[:2]] == [expected] * 2
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    ((entry,), size) = listed(cache_dir), 300 * 300 * 3
    assert 120 * size < entry.size < 122 * size and entry.users == ()
    decoded.clear()
    assert [int(images.sum()) for images, _ in gpufeed.DataLoader(dataset, 2, cache="disk")] == expected
    assert decoded == []
