import json
import os
import pickle

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import gpufeed
from gpufeed import ConfigError, DataLoader, Pipeline
from gpufeed import transforms as T
from gpufeed.sources import Arrays
from tests.support.array_files import delivered, numbers, write_samples
from tests.support.commands import write_pipeline

X = numbers((12, 5, 12, 13)) * np.float32([1, 10, 1e3, 1e-3, 0])[:, None, None] + 2


def maps(**paths):
    return Arrays({name: {"path": path, "kind": "map"} for name, path in paths.items()})


def statistics(values):
    values = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    mean, std = np.nanmean(values, (0, 2, 3)), np.nanstd(values, (0, 2, 3))
    return mean, np.where(std > 0, std, 1)


def normalized(values, mean, std):
    return v2.Normalize(list(mean), list(std))(torch.from_numpy(values)).numpy()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_only_the_named_map_changes_and_it_does_so_at_its_place_among_the_steps(backend, monkeypatch):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    image, flat = numbers((12, 3, 12, 13), "uint8"), numbers((12, 12, 13), "uint8")
    fields = {name: {"path": data, "kind": "map"} for name, data in {"x": X, "same": X, "flat": flat}.items()}
    source = Arrays({**fields, "image": {"path": image, "kind": "image"}})
    steps = [
        T.Normalize([1, 2, 3, 4, 5], 2, field="x"),
        T.Pad(1),
        T.Normalize(100, 30, field="flat"),
        T.Normalize(0.5, 2),
    ]
    margins = [(0, 0), (0, 0), (1, 1), (1, 1)]
    expected = [
        np.pad(normalized(X, [1, 2, 3, 4, 5], [2]), margins),
        np.pad(X, margins),
        (np.pad(flat, margins[1:]) - 100.0) / 30,
        (np.pad(image, margins) / 255 - 0.5) / 2,
    ]
    for ours, theirs in zip(delivered(source, steps), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
    assert Pipeline(source, steps).fitted == {}


@pytest.mark.parametrize("form", ["files", "stack"])
def test_it_is_fitted_on_train_alone_and_the_other_splits_take_that(tmp_path, form):
    x = X.copy()
    x[9:] += 50
    x[2, 1, 3], x[4, 0, 0, 0] = np.nan, np.inf
    write_samples(tmp_path / "files", x.transpose(0, 2, 3, 1))
    np.save(tmp_path / "stack.npy", x.transpose(0, 2, 3, 1))
    field = {"path": "files" if form == "files" else "stack.npy", "kind": "map"}
    splits = {"train": {}, "val": {"fraction": 0.25, "last": True}}
    steps = [{"normalize": {"field": "x"}}]
    file = write_pipeline(tmp_path, {"type": "arrays", "fields": {"x": field}}, transforms=steps, splits=splits)
    train, val = (gpufeed.load(file, split, device="cpu", cache=True) for split in splits)
    mean, std = statistics(x[:9])
    fitted = json.loads(json.dumps(train.dataset.fitted, allow_nan=False))
    np.testing.assert_allclose([*fitted["normalize"]["x"].values()], [mean, std], rtol=1e-9)
    assert val.dataset.fitted == pickle.loads(pickle.dumps(val.dataset)).fitted == fitted
    later = Pipeline(maps(x=torch.from_numpy(x[9:])), [T.Normalize(field="x")], fit_on=fitted)
    for data, rows in (train, x[:9]), (train, x[:9]), (val, x[9:]), (later, x[9:]):
        np.testing.assert_allclose(delivered(data)[0], normalized(rows, mean, std), rtol=1e-5, atol=1e-4)


def test_every_view_is_normalized():
    ((batch,),) = DataLoader(
        Pipeline(maps(x=X), [T.Views([[], [T.RandomVerticalFlip(1)]]), T.Normalize(field="x")]), 12, device="cpu"
    )
    for view, values in zip(batch, (X, X[:, :, ::-1].copy()), strict=True):
        np.testing.assert_allclose(view, normalized(values, *statistics(X)), atol=1e-4)


def test_fitting_leaves_out_bad_files_and_says_when_it_reads_only_some(tmp_path, monkeypatch):
    os.truncate(write_samples(tmp_path, X) / "000.npy", 200)
    fitted = Pipeline(maps(x=tmp_path), [T.Normalize(field="x")]).fitted
    np.testing.assert_allclose([*fitted["normalize"]["x"].values()], statistics(X[1:]))
    monkeypatch.setattr("gpufeed.recipes.normalizing.MOST_VALUES", 6400)
    first, second = (Pipeline(maps(x=torch.from_numpy(numbers((300, 8, 8)))), [T.Normalize(field="x")]) for _ in "ab")
    assert first.fitted == second.fitted
    assert first.fitted["normalize"]["x"] == {"mean": pytest.approx([100], 0.02), "std": pytest.approx([30], 0.05)}
    assert "fitted on 100 of its 300 samples" in str(DataLoader(first, device="cpu").explain())


TRAINED = {"normalize": {"x": {"mean": [0.0], "std": [1.0]}}}


@pytest.mark.parametrize(
    ("steps", "fit_on", "message"),
    [
        (lambda: [T.Normalize()], None, "needs `mean` and `std`"),
        (lambda: [T.Normalize(1, field="x")], None, "needs `std`"),
        (lambda: [T.Normalize(0, 1)], None, "Name a map as its `field`"),
        (lambda: [T.Normalize(field="xx")], None, "no map 'xx'. Did you mean 'x'"),
        (lambda: [T.Normalize(field="y")], None, "'y' is none. Make its `kind` map"),
        (lambda: [T.Normalize([1, 2], 1, field="x")], None, "`mean` has 2 values, but 'x' has 5 channels"),
        (lambda: [T.Normalize(field="x")] * 2, None, "listed twice"),
        (lambda: [T.Views([[T.Normalize(0, 1, field="x")]])], None, "cannot stand inside views"),
        (lambda: [T.Normalize(field="x")], {}, "none were fitted on the training data"),
        (lambda: [], TRAINED, "is normalized, and this one is not"),
        (lambda: [T.Normalize(field="x")], TRAINED, "training data's `mean` has 1 values"),
        (lambda: [], {"normalize": {"x": {"mean": [0], "std": [0]}}}, "wrong at normalize.x.std"),
    ],
)
def test_what_cannot_work_is_refused(steps, fit_on, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(Arrays({"x": {"path": X, "kind": "map"}, "y": X[:, 0, 0]}), steps(), fit_on=fit_on)


def far_from_zero(dtype, channels):
    """Values that float32 would blur, or in which it has no digit to spare."""
    means = np.array([1.7e9, -3e8] if dtype != "float32" else [3e6, -1e6])[:channels, None, None]
    return (means + np.random.default_rng(0).integers(0, 60, (9, channels, 6, 7))).astype(dtype)


@pytest.mark.parametrize("form", ["memory", "tensor", "stack", "files"])
@pytest.mark.parametrize("dtype", ["float64", "int64", "float32"])
def test_a_map_far_from_zero_is_normalized_before_it_is_rounded(tmp_path, dtype, form):
    x = far_from_zero(dtype, 2)
    np.save(tmp_path / "x.npy", x)
    given = {"memory": x, "tensor": torch.from_numpy(x), "stack": tmp_path / "x.npy"}
    source = maps(x=given[form] if form in given else write_samples(tmp_path / "files", x))
    mean, std = (numbers[:, None, None] for numbers in statistics(x))
    expected = np.pad((x[..., ::-1] - mean) / std, [(0, 0), (0, 0), (1, 1), (1, 1)])
    for step in T.Normalize(field="x"), T.Normalize(mean.ravel().tolist(), std.ravel().tolist(), field="x"):
        pipeline = pickle.loads(pickle.dumps(Pipeline(source, [T.RandomHorizontalFlip(1), step, T.Pad(1)])))
        np.testing.assert_allclose(delivered(pipeline, cache=True)[0], expected, atol=1e-5)
    plain, normal = (DataLoader(Pipeline(source, steps), device="cpu") for steps in ([], [step]))
    assert plain.state_dict()["loader"] == normal.state_dict()["loader"]


def test_a_map_of_microseconds_is_no_constant_and_a_large_constant_is_one():
    ticks = np.arange(200 * 30 * 30).reshape(200, 30, 30) % 60
    x = np.stack([1.7e15 + ticks, np.full(ticks.shape, 1e9 + 0.1)], axis=1)
    found = delivered(maps(x=x), [T.Normalize(field="x")])[0]
    np.testing.assert_allclose(found[:, 0], (ticks - ticks.mean()) / ticks.std(), atol=1e-3)
    assert not found[:, 1].any()


def test_a_map_far_from_zero_is_padded_with_its_fill_or_refused():
    x, steps = far_from_zero("float64", 1), [T.Pad(1), T.Normalize(field="x")]
    source = Arrays({"x": {"path": x[:, 0], "kind": "map", "fill": 1.7e9}})
    expected = (np.pad(x[:, 0], [(0, 0), (1, 1), (1, 1)], constant_values=1.7e9) - x.mean()) / x.std()
    np.testing.assert_allclose(delivered(source, steps)[0], expected, atol=1e-5)
    with pytest.raises(ConfigError, match="Move it to the top"):
        Pipeline(maps(x=far_from_zero("float64", 2)), steps)
