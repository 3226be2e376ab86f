import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pipelines import COUNT, array_source, write_folder


def test_the_stock_loader_over_a_pipeline_gives_our_batches(tmp_path):
    paths = write_folder(tmp_path)
    output = {"fields": ["path", "image", "label", "index"], "channels_last": True, "dtype": "float16"}
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.Resize((16, 16)), T.Normalize([0.5], [0.5])], output=output)
    theirs = data.DataLoader(pipeline, 5, collate_fn=pipeline.collate)
    for mine, other in zip(gpufeed.DataLoader(pipeline, 5, engine="torch", device="cpu"), theirs, strict=True):
        assert mine[0] == other[0] == [str(paths[index]) for index in mine[3]]
        torch.testing.assert_close(mine[1:], other[1:], check_stride=True)


def test_items_draw_afresh_from_the_global_generator():
    pipeline = Pipeline(array_source(), [T.RandomCrop(8)])
    torch.manual_seed(0)
    first, second = pipeline[-1][0], pipeline[COUNT - 1][0]
    torch.manual_seed(0)
    assert torch.equal(pipeline[-1][0], first)
    assert not torch.equal(first, second)
    assert len(list(pipeline)) == COUNT


def test_random_split_of_a_pipeline_stays_on_the_fast_engine():
    part, _ = data.random_split(Pipeline(array_source(), output={"fields": ["index"]}), [15, 7])
    loader = gpufeed.DataLoader(part, 20)
    assert (loader.explain().engine, next(iter(loader))[0].tolist()) == ("resident", part.indices)


def test_collate_mixes_and_suggests_a_resize(tmp_path):
    pipeline = Pipeline(array_source(), [T.MixUp()])
    images, labels = pipeline.collate([pipeline[0], pipeline[-1]])
    share = labels[0, 0]
    torch.testing.assert_close(images[0], share * pipeline[0][0] + (1 - share) * pipeline[-1][0])
    write_folder(tmp_path)
    ragged = Pipeline(sources.ImageFolder(tmp_path))
    with pytest.raises(DataError, match="resize"):
        ragged.collate([ragged[0], ragged[1]])


def features_of(pipeline):
    return next(iter(gpufeed.DataLoader(pipeline, len(pipeline), device="cpu")))[0].numpy()


def test_standardize_matches_pandas_and_val_uses_the_statistics_of_train(real_data, tmp_path):
    frame = pytest.importorskip("pandas").read_csv(real_data / "penguins" / "penguins.csv").dropna()
    names = ["bill_length_mm", "body_mass_g"]
    options = {"target": "species", "features": [*names, "sex"], "categorical": {"sex": "codes"}}
    frame[::2].to_csv(tmp_path / "train.csv", index=False)
    frame[1::2].to_csv(tmp_path / "val.csv", index=False)
    train = Pipeline(sources.Table(tmp_path / "train.csv", **options), [T.Standardize()])
    mean, std = frame[::2][names].mean(), frame[::2][names].std(ddof=0)
    np.testing.assert_allclose(features_of(train)[:, :2], (frame[::2][names] - mean) / std, atol=1e-5)
    for fit_on in (train, json.loads(json.dumps(train.fitted))):
        val = Pipeline(sources.Table(tmp_path / "val.csv", **options), [T.Standardize()], fit_on=fit_on)
        np.testing.assert_allclose(features_of(val)[:, :2], (frame[1::2][names] - mean) / std, atol=1e-5)
        assert features_of(val)[:, 2].tolist() == (frame[1::2].sex == "male").tolist()


def test_standardize_skips_missing_values_and_survives_a_constant_column(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1.0,5.0\n,5.0\n3.0,5.0\n")
    found = features_of(Pipeline(sources.Table(tmp_path / "t.csv", missing="keep"), [T.Standardize()]))
    np.testing.assert_array_equal(found, [[-1, 0], [np.nan, 0], [1, 0]])


def test_windows_are_standardized_once_and_pickled_without_being_copied_out(tmp_path):
    values = np.arange(2000.0)
    (tmp_path / "t.csv").write_text("a,y\n" + "".join(f"{value},{value + 0.5}\n" for value in values))
    pipeline = Pipeline(sources.Table(tmp_path / "t.csv", target="y", window=100), [T.Standardize()])
    expected = (values - values[:-1].mean()) / values[:-1].std()
    stored = pickle.dumps(pipeline)
    assert len(stored) < 20_000
    for copy in (pipeline, pickle.loads(stored)):
        np.testing.assert_allclose(copy[1899][0][:, 0], expected[1899:1999], atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output": {"dtyp": "uint8"}}, "Did you mean 'dtype'"),
        ({"output": {"fields": ["imag"]}}, "Did you mean 'image'"),
        ({"output": {"fields": ["path"]}}, "no field 'path'"),
        ({"output": {"dtype": "uint8"}, "transforms": [T.Normalize([0], [1])]}, "floats by then"),
        ({"transforms": [T.RandomHorizontalFlip]}, r"RandomHorizontalFlip\(\)"),
        ({"transforms": [torch.nn.ReLU()]}, "not a gpufeed transform"),
        ({"transforms": [T.Standardize()]}, "needs a table"),
        ({"transforms": [T.RandomCrop(64)]}, "pad_if_needed"),
        ({"source": "data/train"}, "gpufeed.sources"),
    ],
)
def test_parts_that_do_not_fit_are_refused_when_it_is_built(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(**{"source": array_source()} | arguments)


def test_features_that_float16_cannot_hold_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("a\n1.5\n70000.5\n")
    with pytest.raises(ConfigError, match="infinity"):
        Pipeline(sources.Table(tmp_path / "t.csv"), output={"dtype": torch.float16})


@pytest.mark.parametrize("arguments", [{}, {"engine": "workers", "num_workers": 1, "persistent_workers": True}])
def test_assigned_transforms_hold_from_the_next_pass_on(tmp_path, arguments):
    write_folder(tmp_path, 8)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.Resize((8, 8))])
    with gpufeed.DataLoader(torch.utils.data.Subset(pipeline, range(8)), 2, **arguments) as loader:
        batches = iter(loader)
        next(batches)
        pipeline.transforms = [T.Resize((16, 16))]
        assert {images.shape[-1] for images, _ in batches} == {8}
        assert {images.shape[-1] for images, _ in loader} == {16} == {pipeline[0][0].shape[-1]}
        with pytest.raises(gpufeed.ConfigError, match="random_iou_crop needs boxes"):
            pipeline.transforms = [T.RandomIoUCrop()]
        assert pipeline.transforms == (T.Resize((16, 16)),)


def test_new_transforms_keep_the_cache_if_its_own_steps_stay(tmp_path):
    paths = write_folder(tmp_path, 8)
    pipeline = Pipeline(sources.ImageFolder(tmp_path), [T.Resize(32), T.RandomResizedCrop(8)])
    loader = gpufeed.DataLoader(pipeline, 4, cache=True, device="cpu")
    list(loader)
    for path in paths:
        path.unlink()
    pipeline.transforms = [T.Resize(32), T.RandomResizedCrop(16)]
    assert [images.shape for images, _ in loader] == [(4, 3, 16, 16)] * 2
    pipeline.transforms = [T.Resize(24), T.RandomResizedCrop(16)]
    with pytest.raises(gpufeed.DataError, match="not there"):
        list(loader)


def test_a_table_is_standardized_once_whatever_is_assigned():
    pipeline = Pipeline(
        sources.Table(pa.table({"x": [1.0, 3.0, 8.0], "y": [0.5, 1.5, 2.5]}), target="y"), [T.Standardize()]
    )
    before = pipeline[2][0]
    pipeline.transforms = [T.Standardize()]
    assert torch.equal(pipeline[2][0], before)
    pipeline.transforms = []
    assert pipeline[2][0].tolist() == [8.0]
