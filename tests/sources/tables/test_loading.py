"""The table sources through the public API."""

import numpy as np
import pandas as pd
import torch

from gpufeed import DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.opened import write_image


def everything(pipeline, **options):
    return [torch.cat(field) for field in zip(*DataLoader(pipeline, device="cpu", **options), strict=True)]


def test_validation_is_standardized_with_the_statistics_of_training(real_data):
    frame = pd.read_csv(real_data / "penguins/penguins.csv")
    names = ["bill_length_mm", "body_mass_g"]
    train, val = frame[::2], frame[1::2]
    options = {"target": "species", "features": names, "missing": "median"}
    trained = Pipeline(sources.Table(train, **options), [T.Standardize()])
    features, labels = everything(
        Pipeline(sources.Table(val, **options), [T.Standardize()], fit_on=trained), batch_size=50
    )
    filled = train[names].fillna(train[names].median())
    expected = (val[names].fillna(train[names].median()) - filled.mean()) / filled.std(ddof=0)
    np.testing.assert_allclose(features, expected, atol=1e-4)
    assert [trained.classes[label] for label in labels] == val["species"].tolist()


def test_shuffled_windows_keep_their_targets_and_skip_the_gap():
    frame = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40) + 0.5}).replace(20.0, np.nan)
    pipeline = Pipeline(sources.Table(frame, target="y", window=5, horizon=2, missing="drop"))
    features, target = everything(pipeline, batch_size=8, shuffle=True, seed=0)
    starts = features[:, 0]
    assert sorted(starts.flatten().tolist()) == [*range(14), *range(21, 34)]
    assert torch.equal(features[:, :, 0], starts + torch.arange(5)) and torch.equal(target, starts + 6.5)


def test_explain_shows_the_guesses(tmp_path):
    (tmp_path / "table.csv").write_bytes("Größen\nhöhe;y\n1,5;a\n2,5;b\n".encode())
    plan = str(DataLoader(Pipeline(sources.Table(tmp_path / "table.csv", target="y")), device="cpu").explain())
    assert all(key in plan for key in ("`delimiter`", "`skip_rows`", "`decimal`", "`target_type`"))


def test_explain_marks_where_it_cuts_a_long_source_short():
    frame = pd.DataFrame({letter * 60: [0.5, 1.5] for letter in "abcd"} | {"y": ["no", "yes"]})
    source = sources.Table(frame, target="y", features=list(frame)[:-1])
    assert "...), 2 samples" in str(DataLoader(Pipeline(source), device="cpu").explain())


def test_images_arrive_with_their_labels_and_their_boxes(tmp_path):
    pixels = [write_image(tmp_path / f"{name}.png", seed=seed) for seed, name in enumerate("ab")]
    (tmp_path / "rows.csv").write_text("file,class,xmin,ymin,xmax,ymax\nb.png,dog,2,3,12,9\na.png,cat,,,,\n")
    images, labels = everything(Pipeline(sources.ImageTable(tmp_path / "rows.csv", target="class")), batch_size=2)
    np.testing.assert_array_equal((images * 255).round().permute(0, 2, 3, 1), pixels[::-1])
    assert labels.tolist() == [1, 0]

    pipeline = Pipeline(sources.DetectionCsv(tmp_path / "rows.csv"), [T.RandomHorizontalFlip(1.0)])
    images, targets = next(iter(DataLoader(pipeline, batch_size=2, device="cpu")))
    np.testing.assert_array_equal((images[0] * 255).round().permute(1, 2, 0), pixels[1][:, ::-1])
    assert targets[0]["boxes"].tolist() == [[28, 3, 38, 9]] and targets[1]["boxes"].shape == (0, 4)
