"""Images whose bytes are in Parquet files or in a `datasets.Dataset`."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpufeed
from gpufeed import ConfigError, DataError, DataLoader, Pipeline
from gpufeed.errors import Unreachable
from gpufeed.sources import ImageTable, Table
from tests.support import hub
from tests.support.commands import write_pipeline
from tests.support.opened import damaged, opened

datasets = pytest.importorskip("datasets")
OUTPUT = {"dtype": "uint8", "fields": ["image", "label", "index"]}


@pytest.fixture(scope="module")
def whole():
    return hub.dataset(30, caption=[f"text {number}" for number in range(30)])


@pytest.fixture
def shards(tmp_path, whole):
    return hub.write_shards(tmp_path / "data", whole)


def loader_of(path, options=None, **arguments):
    pipeline = Pipeline(ImageTable(path, target="label", storage_options=options), output=OUTPUT)
    return DataLoader(pipeline, 8, **{"shuffle": True, "seed": 0, "device": "cpu", **arguments})


def order_of(loader, reference):
    """The rows of one epoch, each of which is compared with what `datasets` decodes."""
    order = []
    for images, labels, rows in loader:
        expected = reference[rows.tolist()]
        np.testing.assert_array_equal(images.permute(0, 2, 3, 1), np.stack(expected["image"]))
        assert labels.tolist() == expected["label"]
        order += rows.tolist()
    return order


def files_of(path, **settings):
    return opened(ImageTable(path, **settings)).columns["image"].files


@pytest.mark.parametrize("cache", [False, True])
def test_shards_give_the_images_and_class_names_of_datasets_in_a_true_shuffle(shards, tmp_path, cache):
    paths = sorted(map(str, shards.iterdir()))
    reference = datasets.Dataset.from_parquet(paths, cache_dir=str(tmp_path / "hf"))
    loader = loader_of(shards, cache=cache)
    assert loader.dataset.classes == reference.features["label"].names == hub.NAMES
    assert loader.dataset.labels.tolist() == list(reference["label"])
    in_memory = DataLoader(torch.arange(30), 8, shuffle=True, seed=0, device="cpu")
    for _ in range(2):
        assert order_of(loader, reference) == torch.cat(list(in_memory)).tolist()


def test_a_filled_cache_needs_neither_the_shards_nor_their_copy(shards, whole, cache_dir):
    loader = loader_of(shards, cache=True)
    order_of(loader, whole)
    shutil.rmtree(shards)
    shutil.rmtree(cache_dir)
    assert sorted(order_of(loader, whole)) == list(range(30))


def test_the_disk_cache_serves_another_loader_until_a_shard_changes(shards, whole, cache_dir):
    def epoch(reference):
        with loader_of(shards, cache="disk") as loader:
            assert len(order_of(loader, reference)) == 30

    epoch(whole)
    shutil.rmtree(next(cache_dir.glob("unpacked-*")))
    epoch(whole)
    assert not list(cache_dir.glob("unpacked-*"))
    (new := hub.dataset(10, 100, caption=["new"] * 10)).to_parquet(min(shards.iterdir()))
    epoch(datasets.concatenate_datasets([new, whole.select(range(10, 30))]))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data,
        lambda data: data.shuffle(seed=1).select(range(3, 20)),
        lambda data: data.filter(lambda label: label != 1, input_columns="label"),
        lambda data: datasets.concatenate_datasets([data.select([7, 2]), data.select(range(10, 20))]),
    ],
)
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_dataset_gives_the_rows_that_it_shows(whole, tmp_path, change, on_disk, cache_dir):
    if on_disk:
        whole.save_to_disk(tmp_path / "saved")
    shown = change(datasets.load_from_disk(tmp_path / "saved") if on_disk else whole)
    loader = loader_of(shown)
    assert sorted(order_of(loader, shown)) == list(range(len(shown))) and loader.dataset.classes == hub.NAMES
    copy = pickle.loads(pickle.dumps(loader.dataset))
    assert torch.equal(copy[1][0], loader.dataset[1][0]) and not cache_dir.exists()


def test_no_image_is_held_in_memory_or_pickled(tmp_path):
    noise = [np.random.default_rng(seed).bytes(50_000) for seed in range(200)]
    columns = {"image": noise, "others": [[one] for one in noise], "label": ["a"] * 200}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=20)
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved")
    for path in tmp_path / "t.parquet", datasets.load_from_disk(tmp_path / "saved").select(range(199, -1, -1)):
        before, pool = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
        pa.set_memory_pool(pool)
        try:
            samples = ImageTable(path, target="label")._open(None, lambda *_: None)
            assert pool.max_memory() < 10**6 and len(pickle.dumps(samples)) < 20_000
            assert sorted(bytes(samples.columns["image"].files.read(row)) for row in range(200)) == sorted(noise)
            del samples
        finally:
            pa.set_memory_pool(before)
            _POOLS.append(pool)


#: Arrow's buffers must not outlive their pool.
_POOLS = []


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.struct({"bytes": pa.binary()})], ids=str)
@pytest.mark.parametrize("in_file", [False, True])
def test_a_column_of_bytes_is_found_whatever_its_name(tmp_path, kind, in_file):
    images = [hub.encoded(seed, (2, 2)) for seed in range(5)]
    cells = [{"bytes": one} for one in images] if pa.types.is_struct(kind) else images
    table = pa.table({"hash": [os.urandom(32) for _ in images], "scan": pa.array(cells, kind)})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=2)
    files = files_of(tmp_path / "t.parquet" if in_file else table)
    assert [files.read(row) for row in range(5)] == images


def test_file_names_count_for_more_than_bytes_of_an_unusual_name(tmp_path):
    (tmp_path / "a.png").write_bytes(hub.encoded(0))
    frame = pd.DataFrame({"filename": ["a.png"], "mask": [hub.encoded(1)]})
    frame.to_parquet(tmp_path / "t.parquet")
    assert files_of(tmp_path / "t.parquet").read(0) == hub.encoded(0)
    assert files_of(tmp_path / "t.parquet", file="mask").read(0) == hub.encoded(1)
    assert files_of(frame.rename(columns={"mask": "image"})).read(0) == hub.encoded(1)
    (tmp_path / "a.png").unlink()
    with pytest.raises(DataError, match="bytes in 'mask', set `file`"):
        files_of(tmp_path / "t.parquet")


@pytest.mark.parametrize("in_file", [False, True])
def test_a_row_without_bytes_is_the_file_that_it_names_and_is_known_by_it(tmp_path, in_file):
    (tmp_path / "b.png").write_bytes(hub.encoded(1))
    cells = [{"bytes": hub.encoded(0), "path": "a.png"}, {"path": "b.png"}, {"path": "c.png"}, None]
    pq.write_table(table := pa.table({"image": cells}), tmp_path / "t.parquet")
    files = files_of(tmp_path / "t.parquet" if in_file else table, root=tmp_path)
    assert [files.read(0), files.read(1)] == [hub.encoded(0), hub.encoded(1)]
    with pytest.raises(DataError, match=r"row 2 .*only the path .*c\.png: the file is not there"):
        files.read(2)
    with pytest.raises(DataError, match=r"row 3 .*has no image"):
        files.read(3)
    before = files.identity(0), files.identity(1)
    (tmp_path / "b.png").write_bytes(hub.encoded(1, (5, 5)))
    assert all(before) and files.identity(0) == before[0] and files.identity(1) != before[1]


def test_each_row_has_an_identity_that_changes_with_its_shard_alone(shards, whole):
    def identities(path):
        files = files_of(path)
        return [files.identity(row) for row in range(len(files))]

    before, paths = identities(shards), sorted(shards.iterdir())
    assert len(set(before)) == 30 and identities(paths[1]) == before[10:20]
    hub.dataset(10, 100, caption=["new"] * 10).to_parquet(paths[0])
    after = identities(shards)
    assert not set(after[:10]) & set(before) and after[10:] == before[10:]
    assert identities(whole.select([4, 2])) == [identities(whole)[4], identities(whole)[2]]


def test_further_fields_and_splits_use_the_class_names(shards, tmp_path):
    source, output = {"type": "image_table", "path": "data/train-*.parquet", "target": "label"}, {}
    output["fields"] = ["label", "caption", "path"]
    path = write_pipeline(tmp_path, source, output=output, splits={"val": {"where": {"label": "bird"}}})
    with pytest.warns(UserWarning, match="bird"):
        ((labels, captions, paths),) = gpufeed.load(path, "val", batch_size=30, device="cpu")
    assert labels.tolist() == [2] * 10 and captions[:2] == ["text 2", "text 5"] and paths[:2] == ["2.png", "5.png"]


def test_lists_of_class_labels_are_multi_label(whole):
    tags = [[0, 2], [], [1]] * 10
    tagged = whole.add_column("tags", tags).cast_column("tags", datasets.List(datasets.ClassLabel(names=hub.NAMES)))
    pipeline = Pipeline(ImageTable(tagged, target="tags"))
    assert pipeline.classes == hub.NAMES and [row.nonzero()[:, 0].tolist() for row in pipeline.labels] == tags


def test_a_table_takes_a_dataset_and_its_class_names(whole):
    data = whole.add_column("x", list(np.arange(30) / 2)).shuffle(seed=0)
    pipeline = Pipeline(Table(data, features="x", target="label"))
    assert pipeline.classes == hub.NAMES and pipeline.labels.tolist() == list(data["label"])
    with pytest.raises(DataError, match="'image': it holds embedded files"):
        Pipeline(Table(data, drop="caption", target="label"))


def test_class_names_change_neither_a_fraction_nor_what_was_fitted_without_them(tmp_path):
    named = hub.dataset(40, x=np.arange(40.0)).map(lambda label: {"label": [0, 2, 3][label]}, input_columns="label")
    named.to_parquet(tmp_path / "named.parquet")
    pd.read_parquet(tmp_path / "named.parquet").to_parquet(tmp_path / "plain.parquet")

    def val(name, **more):
        source = {
            "type": "table",
            "path": f"{name}.parquet",
            "features": "x",
            "target": "label",
            "target_type": "class",
        }
        path = write_pipeline(tmp_path, source, splits={"val": {"fraction": 0.23}})
        loader = gpufeed.load(path, "val", batch_size=40, device="cpu", **more)
        return loader.dataset, [field.tolist() for field in next(iter(loader))]

    plain, expected = val("plain")
    assert plain.classes == [0, 2, 3] and val("named")[1][0] == expected[0]
    assert val("named", fit_on=plain.fitted)[1] == expected


def test_a_bad_image_is_named_and_on_error_covers_it(tmp_path):
    images = [b"broken", *map(hub.encoded, range(3))]
    pd.DataFrame({"image": images, "label": list("abab")}).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(DataError, match=r"t\.parquet, row 0 \(counted from 0\)"):
        list(loader_of(tmp_path / "t.parquet"))
    with pytest.warns(UserWarning, match="row 0"):
        ((_, _, rows),) = loader_of(tmp_path / "t.parquet", on_error="skip")
    assert sorted(rows.tolist()) == [1, 2, 3]


def test_wrong_metadata_and_withheld_labels_are_named(shards, whole):
    with pytest.raises(ConfigError, match=r"several splits.*dataset\['train'\]"):
        ImageTable(datasets.DatasetDict(train=whole))
    with pytest.raises(ConfigError, match="labels are withheld"):
        Pipeline(ImageTable(whole.map(lambda _: {"label": -1}, input_columns="label"), target="label"))
    hub.dataset(3, names=sorted(hub.NAMES), caption=list("abc")).to_parquet(shards / "train-9.parquet")
    with pytest.raises(DataError, match=r"train-9\.parquet, column 'label': it has the class names 'bird', 'cat'"):
        loader_of(shards)


def test_a_shard_that_changes_after_opening_is_not_mixed_with_the_old_labels(shards):
    files = files_of(shards)
    hub.dataset(10, 100).to_parquet(min(shards.iterdir()))
    with pytest.raises(DataError, match=r"00000-of-00003\.parquet: it has changed"):
        files.read(0)


def test_damaged_shards_give_an_error_that_names_them_or_some_bytes(shards, tmp_path):
    errors = 0
    for number, data in enumerate(damaged(min(shards.iterdir()).read_bytes(), 60)):
        (path := tmp_path / f"{number}.parquet").write_bytes(data)
        try:
            files = files_of(path, target="label")
            assert all(map(files.read, range(len(files))))
        except (DataError, ConfigError) as error:
            errors += 1
            assert path.name in str(error)
    assert errors > 20


def test_a_damaged_or_cleared_copy_is_made_again_and_threads_share_it(shards, cache_dir):
    files, expected = files_of(shards), [hub.encoded(seed) for seed in range(30)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(files.read, range(30))) == expected
    (entry,) = cache_dir.iterdir()
    (entry / "0").write_bytes((entry / "1").read_bytes())
    (entry / "1").write_bytes((entry / "1").read_bytes()[:-9])
    assert list(map(files.read, range(30))) == expected
    shutil.rmtree(cache_dir)
    assert list(map(files.read, range(30))) == expected


def test_without_room_in_the_cache_folder_it_warns_and_goes_on(shards, whole, monkeypatch):
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "1KB")
    with pytest.warns(UserWarning, match="reads its whole row group.*GPUFEED_CACHE_LIMIT"):
        assert len(order_of(loader_of(shards), whole)) == 30


def test_remote_shards_give_the_local_batches_and_are_fetched_once(shards, whole, server, monkeypatch):
    url, expected = f"{server.publish()}/data/train-*.parquet", loader_of(shards)
    loader = loader_of(url, server.options)
    assert order_of(loader, whole) == order_of(expected, whole)
    server.fault = lambda method, path: 500
    assert order_of(loader, whole) == order_of(expected, whole)
    resumed = loader_of(shards)
    resumed.load_state_dict(loader.state_dict())
    assert order_of(resumed, whole) == order_of(expected, whole)


def test_a_server_that_goes_away_is_no_fault_of_a_sample(shards, web, monkeypatch):
    loader = loader_of(f"{web.publish()}/data", on_error="skip")
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.1")
    web.fault = lambda method, path: 503
    with pytest.raises(Unreachable):
        list(loader)
