import json
import os
import pickle
import tracemalloc

import jsonschema
import numpy as np
import pytest
import torch

from gpufeed import ConfigError, DataError, DataLoader, GpufeedError, Pipeline
from gpufeed.base.spec import adapters
from gpufeed.sources import Arrays
from gpufeed.sources.base import whole
from tests.support.opened import damaged, opened


def column(data, **settings):
    return Arrays({"x": {"path": data, **settings}})._open(None, whole).columns["x"]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "u1", "?", ">i2"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_files_give_what_numpy_saved(tmp_path, save, dtype, order):
    data = np.asarray(np.random.default_rng(0).integers(0, 3, (6, 4, 5)), dtype, order=order)
    save(tmp_path / "x", data)
    found = column(next(tmp_path.iterdir()))
    np.testing.assert_array_equal(found.data, data, strict=True)
    assert found.never_changes
    assert found.dtype is None
    assert isinstance(found.data, np.memmap) == (save is not np.savez_compressed)


def test_a_large_file_is_not_read(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2000, 64, 64, 3)).flush()
    tracemalloc.start()
    found = column(tmp_path / "x.npy", kind="map")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.data.shape == (2000, 3, 64, 64)
    assert peak < 1 << 20


def test_archive_members_are_found_by_key_or_by_field_name(tmp_path):
    np.savez(tmp_path / "d.npz", inputs=np.arange(4), y=np.arange(4.0) * 2)
    samples = opened(Arrays({"x": {"path": tmp_path / "d.npz", "key": "inputs"}, "y": tmp_path / "d.npz"}))
    assert samples.fields == ("x", "y")
    assert [samples.columns[name].data.tolist() for name in "xy"] == [[0, 1, 2, 3], [0, 2, 4, 6]]
    with pytest.raises(ConfigError, match=r"d\.npz has no array 'input'.*Did you mean 'inputs'"):
        opened(Arrays({"input": tmp_path / "d.npz"}))


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_memory_is_read_in_place(make):
    data = make((5, 8, 9, 3))
    found = column(data, kind="image")
    data[4, 7, 8, 2] = 1
    assert found.data[4, 2, 7, 8] == 1
    assert not found.never_changes


def test_lists_and_lists_of_tensors_become_arrays():
    samples = opened(Arrays({"a": [[1, 2], [3, 4]], "b": {"data": [torch.ones(3, requires_grad=True)] * 2}}))
    assert samples.columns["a"].data.tolist() == [[1, 2], [3, 4]]
    assert not samples.columns["b"].data.requires_grad


@pytest.mark.parametrize(
    ("shape", "settings", "expected"),
    [
        ((2, 3, 8, 9), {"kind": "image"}, (2, 3, 8, 9)),
        ((2, 8, 9, 3), {"kind": "image"}, (2, 3, 8, 9)),
        ((2, 7, 8, 8), {"kind": "map"}, (2, 7, 8, 8)),
        ((2, 8, 9), {"kind": "image"}, (2, 1, 8, 9)),
        ((2, 8, 9), {"kind": "mask"}, (2, 8, 9)),
        ((2, 8, 8, 8), {"kind": "map", "layout": "NCHW"}, (2, 8, 8, 8)),
        ((2, 3, 8, 9), {"kind": "map", "layout": "NHWC"}, (2, 9, 3, 8)),
        ((2, 8, 9, 3), {}, (2, 8, 9, 3)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_channels_come_first(shape, settings, expected):
    assert column(np.zeros(shape, np.uint8), **settings).data.shape == expected


def test_a_doubtful_layout_is_never_guessed_in_silence():
    with pytest.raises(ConfigError, match=r"`layout` to NCHW \(69 channels\) or NHWC \(64 channels\)"):
        column(np.zeros((1, 69, 32, 64)), kind="map")
    with pytest.warns(UserWarning, match="taken to be NCHW"):
        column(np.zeros((1, 32, 64, 69)), kind="map")


def test_whole_number_masks_are_cast_and_keep_their_fill():
    mask = column(np.zeros((2, 4, 4), np.uint8), kind="mask", fill=255)
    assert (mask.dtype, mask.fill) == (torch.int64, 255)
    assert column(np.zeros((2, 4, 4), np.float32), kind="mask").dtype is None


def test_labels_stratify_and_unknown_ones_are_refused():
    seen = []
    samples = opened(Arrays({"x": np.zeros(4), "label": [2, 0, 2, 1]}), split=lambda count, labels: seen.append(labels))
    assert (samples.label_field, samples.classes, seen[0].tolist()) == ("label", (0, 1, 2), [2, 0, 2, 1])
    with pytest.raises(DataError, match="'label', row 1: the label 3 does not occur"):
        opened(Arrays({"label": [0, 3]}), samples.fitted)


@pytest.mark.parametrize("y", [[0.0, 1.0, 0.0, 1.0], [120, 7, 3500, 12], [-1, 1, 1, -1]])
def test_measurements_are_not_taken_for_labels(y):
    assert opened(Arrays({"y": y})).label_field is None


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("horizon", [0, 1, 3])
def test_windows_are_those_of_a_slicing_dataset(convert, horizon):
    x, y = np.arange(40.0).reshape(20, 2), np.arange(20.0) * 10
    source = Arrays({"x": convert(x), "y": {"path": convert(y), "take": "after"}}, window=5, horizon=horizon)
    samples = source._open(None, whole)
    count = 20 - 5 - horizon + 1
    assert len(samples) == count
    assert samples.columns["x"].data.tolist() == [x[i : i + 5].tolist() for i in range(count)]
    assert samples.columns["y"].data.tolist() == [y[i + 4 + horizon] for i in range(count)]
    assert np.shares_memory(np.asarray(samples.columns["x"].data), x)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("shape", [(6, 8, 9), (6, 2, 8, 9), (6, 8, 9, 1)])
def test_a_window_of_maps_stacks_its_frames_as_channels_without_a_copy(convert, shape):
    frames = np.random.default_rng(0).random(shape)
    data = Arrays({"x": {"path": convert(frames), "kind": "map"}}, window=3)._open(None, whole).columns["x"].data
    np.testing.assert_array_equal(data, [frames[i : i + 3].reshape(-1, 8, 9) for i in range(4)])
    assert np.shares_memory(np.asarray(data), frames)


def test_windows_that_cannot_work_are_refused():
    with pytest.raises(DataError, match="needs 6 consecutive rows, but the fields have 5"):
        opened(Arrays({"x": np.zeros(5)}, window=6))
    with pytest.raises(ConfigError, match="fraction"):
        opened(Arrays({"x": np.zeros(9)}, window=2), split=lambda count, labels: np.arange(3))
    with pytest.raises(DataError, match="Save the array as NCHW"):
        opened(Arrays({"x": {"path": np.zeros((5, 8, 8, 2)), "kind": "map"}}, window=2))
    with pytest.raises(ConfigError, match="`horizon` needs"):
        Arrays({"x": np.zeros(5)}, window=2, horizon=2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(4)}, "'y' has 4 samples, but 'x' has 3"),
        ({"x": np.zeros((0, 3))}, "no samples"),
        ({"x": np.float32(1)}, "no samples"),
        ({"x": ["cat", "dog"]}, "which no tensor can"),
        ({"x": [[1], [1, 2]]}, "not one array"),
        ({"x": {"path": np.zeros((2, 4, 4), np.int64), "kind": "image"}}, "uint8, uint16 or float"),
        ({"x": {"path": np.zeros((2, 784)), "kind": "image"}}, r"shape \(2, 784\)"),
        ({"x": {"path": np.zeros((2, 4, 4), int), "kind": "mask", "fill": 0.5}}, "cannot be 0.5"),
        (
            {"x": {"path": np.zeros((2, 4, 4)), "kind": "map"}, "m": {"path": np.zeros((2, 4, 5)), "kind": "mask"}},
            "'m' has 5×4 pixels, but 'x' has 4×4",
        ),
    ],
)
def test_unusable_arrays_are_refused(fields, message):
    with pytest.raises(DataError, match=message):
        opened(Arrays(fields))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"path": "x.npy", "kind": "imge"}, "Did you mean 'image'"),
        ({"path": "x.npy", "knd": "image"}, "no setting 'knd'"),
        ({"kind": "image"}, "needs a `path`"),
        ({"path": "x.npy", "layout": "NHWC"}, "only for a field whose `kind`"),
        ({"path": "x.npy", "take": "after"}, "`window`"),
        (3, "path of a .npy"),
    ],
)
def test_wrong_settings_are_refused(field, message):
    with pytest.raises(ConfigError, match=message):
        Arrays({"x": field})


def test_the_schema_takes_paths_and_mappings_alone():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(adapters(Arrays)["fields"].json_schema())))
    assert validator.is_valid({"x": "x.npy", "y": {"path": "y.npy", "kind": "mask"}})
    assert not validator.is_valid({"x": {"path": "x.npy", "knd": "mask"}})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("name", ["plain.npy", "object.npy", "object.npz", "tensor.pt"])
def test_pickles_are_never_loaded(tmp_path, name):
    trap = Trap(tmp_path / "sprung")
    (tmp_path / "plain.npy").write_bytes(pickle.dumps(trap))
    np.save(tmp_path / "object.npy", np.array([trap]))
    np.savez_compressed(tmp_path / "object.npz", np.array([trap]))
    torch.save(trap, tmp_path / "tensor.pt")
    with pytest.raises(DataError, match=rf"{name}.*[Pp]ickles are never loaded"):
        column(tmp_path / name)
    assert not trap.path.exists()


def test_a_missing_or_truncated_file_is_named(tmp_path):
    np.save(tmp_path / "inputs.npy", np.zeros(100))
    with pytest.raises(ConfigError, match=r"Did you mean 'inputs\.npy'") as raised:
        column(tmp_path / "input.npy")
    assert raised.value.key == ("fields", "x")
    (tmp_path / "inputs.npy").write_bytes((tmp_path / "inputs.npy").read_bytes()[:-8])
    with pytest.raises(DataError, match=r"inputs\.npy: the file is cut short"):
        column(tmp_path / "inputs.npy")


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_result_or_our_error(tmp_path, save):
    save(tmp_path / "x", np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    refused = 0
    for number, data in enumerate(damaged(next(tmp_path.iterdir()).read_bytes(), 200)):
        (tmp_path / str(number)).write_bytes(data)
        try:
            np.array(column(tmp_path / str(number), kind="map").data)
        except GpufeedError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("options", [{}, {"memory_budget": "1KB"}, {"engine": "workers"}], ids=str)
@pytest.mark.parametrize("form", ["npy", "npz", "window", "own map"])
def test_a_file_that_is_saved_again_between_passes_is_named(tmp_path, form, options):
    file, save = (tmp_path / "x.npz", np.savez) if form == "npz" else (tmp_path / "x.npy", np.save)
    save(file, np.ones((5000, 4), np.float32))
    given = np.load(file, mmap_mode="r") if form == "own map" else file
    pipeline = Pipeline(Arrays({"x": given}, window=2 if form == "window" else None))
    loader = DataLoader(torch.utils.data.Subset(pipeline, range(4000, 4900)), 300, **options)
    assert all((batch == 1).all() for (batch,) in loader)
    next(iter(loader))
    save(file, np.ones((10, 4), np.float64))
    for read in lambda: list(loader), lambda: pipeline[4500]:
        with pytest.raises(DataError, match=r"x\.np.: the file has changed"):
            read()


def test_a_file_of_the_same_size_counts_as_changed_but_writes_through_ones_own_map_do_not(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((8, 2), np.float32))
    os.utime(tmp_path / "x.npy", (0, 0))
    own = np.load(tmp_path / "x.npy", mmap_mode="r+")
    by_path, by_map = Pipeline(Arrays({"x": tmp_path / "x.npy"})), Pipeline(Arrays({"x": own}))
    own[:] = 3
    own.flush()
    assert by_map[0][0].tolist() == [3, 3]
    with pytest.raises(DataError, match="has changed"):
        by_path[0]


def test_ones_own_map_is_not_pickled_once_its_file_has_shrunk(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4096, 8), np.float32))
    pipeline = Pipeline(Arrays({"x": np.load(tmp_path / "x.npy", mmap_mode="r")}))
    assert pickle.loads(pickle.dumps(pipeline))[4095][0].sum() == 8
    np.save(tmp_path / "x.npy", np.ones((1, 8), np.float32))
    with pytest.raises(DataError, match=r"x\.npy: the file has changed"):
        pickle.dumps(pipeline)


def test_masked_cells_are_nan_or_a_masks_fill_and_never_what_lies_under_them():
    data = np.ma.masked_equal(np.uint8([[[1, 2], [3, 4]]]), 2)
    assert column(data, kind="mask", fill=-1).data.tolist() == [[[1, -1], [3, 4]]]
    assert np.shares_memory(column(np.ma.array(data.data), kind="image").data, data.data)
    np.testing.assert_array_equal(column([list(data[0])]).data, [[[1, np.nan], [3, 4]]])
    for kind in "mask", "image":
        with pytest.raises(DataError, match=r"has masked cells.*`filled`"):
            column(data, kind=kind)
    with pytest.warns(UserWarning, match="prototype"):
        tensor = torch.masked.masked_tensor(torch.tensor([1.0, 2]), torch.tensor([True, False]))
        np.testing.assert_array_equal(column(tensor).data, [1, np.nan])
