"""The files in pipelines/ run, and models learn from their batches."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

import gpufeed
from tests.support import datasets, hub
from tests.support.array_files import numbers, write_samples
from tests.support.commands import run
from tests.support.pixels import one_thread  # noqa: F401
from tests.support.poses import write_pairs, write_poses
from tests.support.torchvision_files import write_cifar
from tests.support.videos import write_video

PIPELINES = Path(__file__).parents[1] / "pipelines"


def load(name, split=None, overrides=None, **keywords):
    return gpufeed.load(PIPELINES / f"{name}.yaml", split, overrides, device="cpu", seed=0, **keywords)


def shapes(loader):
    return [list(tensor.shape) for tensor in next(iter(loader))]


class UNet(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.ReLU())
        self.bottom = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2)
        )
        self.up = nn.Conv2d(8, outputs, 1)

    def forward(self, x):
        x = self.down(x)
        return self.up(torch.cat([x, self.bottom(x)], 1))


def losses(model, loader, loss_of, epochs):
    optimizer, found = torch.optim.Adam(model.parameters(), lr=0.03), []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = loss_of(model(x), y)
            loss.backward()
            optimizer.step()
            found.append(loss.item())
    return found


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in PIPELINES.glob("*.yaml")} <= set(globals())


def test_image_classification(tmp_path, monkeypatch):
    datasets.classes(tmp_path / "photos", 10)
    monkeypatch.chdir(tmp_path)
    assert shapes(load("image_classification", None, {"source.root": "photos"})) == [[8, 3, 224, 224], [8]]
    assert shapes(load("image_classification", "val", {"source.root": "photos"})) == [[2, 3, 224, 224], [2]]
    assert run("preview", PIPELINES / "image_classification.yaml", "--set", "source.root=photos").status == 0


def test_disk_cache(tmp_path):
    datasets.classes(tmp_path / "photos", 4)
    assert shapes(load("disk_cache", None, {"source.root": tmp_path / "photos"})) == [[4, 3, 224, 224], [4]]
    assert f"images of {tmp_path / 'photos'}, after resize(size=[256])" in run("cache").out


def test_imagenet(tmp_path):
    datasets.classes(tmp_path / "train", 6)
    datasets.classes(tmp_path / "val", 2)
    roots = {"source.root": tmp_path / "train", "splits.val.source.root": tmp_path / "val"}
    ((images, labels),) = load("imagenet", None, roots)
    assert (images.shape, images.is_contiguous(memory_format=torch.channels_last)) == ((6, 3, 176, 176), True)
    torch.testing.assert_close(labels.sum(1), torch.ones(6))
    result = run(
        "check", PIPELINES / "imagenet.yaml", "--json", *(f"--set={key}={root}" for key, root in roots.items())
    )
    assert (result.status, [split["samples"] for split in result.json["splits"].values()]) == (0, [6, 2])


def test_bucket(server, tmp_path, monkeypatch):
    for name in "train-0", "train-1", "val-0":
        datasets.shard(tmp_path / f"{name}.tar", 2)
    monkeypatch.setenv("DATA_URL", server.publish())
    assert shapes(load("bucket")) == [[4, 3, 224, 224], [4]]
    assert shapes(load("bucket", "val")) == [[2, 3, 224, 224], [2]]


def test_yolo(tmp_path):
    datasets.yolo(tmp_path / "labels", tmp_path / "images", 5)
    paths = {"source.path": tmp_path / "labels", "source.root": tmp_path / "images"}
    for split, count in ("train", 4), ("val", 1):
        ((images, targets),) = load("yolo", split, paths)
        assert images.shape == (count, 3, 640, 640) and targets["boxes"].shape == (*targets["labels"].shape, 4)
        assert 0 < targets["boxes"].max() <= 1


def test_detr(tmp_path):
    write_poses(tmp_path, 4)
    with pytest.warns(UserWarning, match="keypoints are left out"):
        loader = load("detr", None, {"source.path": tmp_path / "poses.json", "source.root": tmp_path / "images"})
    ((images, targets),) = loader
    assert torch.equal(images.ne(0).any(dim=1), targets["pixel_mask"]) and not targets["pixel_mask"].all()


def test_pose(tmp_path):
    write_poses(tmp_path, 5)
    paths = {"source.path": tmp_path / "poses.json", "source.root": tmp_path / "images"}
    _, targets = next(iter(load("pose", None, paths)))
    assert [target["keypoints"].shape for target in targets] == [(1, 3, 3)] * 4


def test_super_resolution(tmp_path):
    low, high = write_pairs(tmp_path, 5, 4, (52, 60), ("low/{}x4.png", "high/{}.png"))
    paths = {"source.root": low, "source.targets": high}
    assert shapes(load("super_resolution", None, paths)) == [[4, 3, 48, 48], [4, 3, 192, 192]]
    assert shapes(load("super_resolution", "val", paths)) == [[1, 3, 52, 60], [1, 3, 208, 240]]


def test_captions(tmp_path):
    datasets.picture(tmp_path / "cat.jpg")
    (tmp_path / "cat.txt").write_text("A cat.")
    (batch,) = load("captions", None, {"source.root": tmp_path})
    assert (batch["pixel_values"].shape, batch["caption"]) == ((1, 3, 512, 512), ["A cat."])


def test_cifar10(tmp_path, monkeypatch):
    root = {"source.root": write_cifar(tmp_path, monkeypatch)}
    assert shapes(load("cifar10", None, root)) == [[60, 3, 32, 32], [60]]
    assert shapes(load("cifar10", "val", root)) == [[20, 3, 32, 32], [20]]


def test_table(tmp_path):
    columns = {"species": ["Adelie", "Gentoo"] * 10, "island": ["Dream"] * 20, "body_mass_g": [np.nan, *range(19)]}
    pd.DataFrame({**columns, "sex": ["male", "male", "female", None] * 5, "year": 2007}).to_csv(
        tmp_path / "t.csv", index=False
    )
    assert shapes(load("table", None, {"source.path": tmp_path / "t.csv"})) == [[16, 4], [16]]
    assert shapes(load("table", "val", {"source.path": tmp_path / "t.csv"})) == [[4, 4], [4]]


def test_a_linear_model_tells_the_real_penguins_apart(real_data):
    torch.manual_seed(0)
    path, model = {"source.path": real_data / "penguins/penguins.csv"}, nn.Linear(9, 3)
    losses(model, load("table", None, path), functional.cross_entropy, 10)
    ((features, species),) = load("table", "val", path, batch_size=100)
    assert (model(features).argmax(1) == species).float().mean() > 0.95


def test_detection_csv(tmp_path):
    torch.manual_seed(0)
    paths = {"source.path": datasets.detection_csv(tmp_path / "boxes.csv", tmp_path, 10), "source.root": tmp_path}
    loader = load("detection_csv", None, paths)
    small = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_train": 8, "box_batch_size_per_image": 8}
    model = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=len(loader.dataset.classes), **small
    )
    optimizer, before = (
        torch.optim.SGD(model.parameters(), lr=0.01),
        model.roi_heads.box_predictor.cls_score.weight.clone(),
    )
    for images, targets in loader:
        for image, target in zip(images, targets, strict=True):
            left, top, right, bottom = target["boxes"][0].round().long().tolist()
            assert image[:, top:bottom, left:right].mean() > 0.85
        optimizer.zero_grad()
        loss = sum(model(images, targets).values())
        loss.backward()
        optimizer.step()
        assert loss.isfinite()
    assert not torch.equal(before, model.roi_heads.box_predictor.cls_score.weight)
    assert len(load("detection_csv", "val", paths).dataset) == 2


def test_segmentation(tmp_path):
    torch.manual_seed(0)
    datasets.segmentation(tmp_path / "images", tmp_path / "masks", 5)
    paths = {"source.root": tmp_path / "images", "source.masks": tmp_path / "masks"}
    assert shapes(load("segmentation", "val", paths)) == [[1, 3, 384, 384], [1, 384, 384]]
    loader = load("segmentation", None, {**paths, "transforms.0.target_size": 48, "transforms.1.size": 32})
    found = losses(UNet(3, 2), loader, nn.CrossEntropyLoss(ignore_index=255), 25)
    assert found[-1] < found[0] / 3


def test_paired_arrays(tmp_path):
    torch.manual_seed(0)
    forecast = np.random.default_rng(0).normal(size=(5, 3, 70, 80)).astype(np.float32)
    np.save(tmp_path / "input.npy", forecast)
    np.save(tmp_path / "target.npy", 2 * forecast[:, :1])
    paths = {f"source.fields.{name}.path": tmp_path / f"{name}.npy" for name in ("input", "target")}
    assert shapes(load("paired_arrays", "val", paths)) == [[1, 3, 64, 64], [1, 1, 64, 64]]
    found = losses(UNet(3, 1), load("paired_arrays", None, paths), functional.mse_loss, 30)
    assert found[-1] < found[0] / 3


def passes_check_and_preview(name, paths):
    settings = [f"--set={key}={path}" for key, path in paths.items()]
    return [run(command, PIPELINES / f"{name}.yaml", *settings).status for command in ("check", "preview")] == [0, 0]


def test_hub_parquet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.write_shards(tmp_path, hub.dataset(12))
    hub.write_shards(tmp_path, hub.dataset(3, 12), "validation", 1)
    paths = {"splits.train.source.path": "train-*.parquet", "splits.val.source.path": "validation-*.parquet"}
    (batch,) = load("hub_parquet", "val", paths)
    assert (batch["pixel_values"].shape, batch["labels"].tolist()) == ((3, 3, 224, 224), [0, 1, 2])
    assert passes_check_and_preview("hub_parquet", paths)


def test_speech(tmp_path, monkeypatch):
    from tests.support.sounds import write_sounds

    monkeypatch.chdir(tmp_path)
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in write_sounds(tmp_path, [0.5, 0.2], 8000)]
    pd.DataFrame({"audio": cells, "text": ["a long one", "short"]}).to_parquet("all.parquet")
    paths = {"splits.train.source.path": "all.parquet", "splits.val.source.path": "all.parquet"}
    ((audio, lengths, texts),) = load("speech", None, paths)
    assert (audio.shape, lengths.tolist(), texts) == ((2, 1, 80, 51), [21, 51], ["short", "a long one"])
    assert passes_check_and_preview("speech", paths)


def test_partitioned_table(tmp_path):
    order = np.arange(40)
    sales = {"order_id": order, "price": order / 4, "discount": order % 3, "shop": order % 5, "product": [*"abcd"] * 10}
    frame = pd.DataFrame({**sales, "revenue": order * 10, "year": 2021 + order // 10})
    frame.to_parquet(tmp_path, partition_cols=["year"])
    ((features, categories, target, ids),) = loader = load("partitioned_table", "val", {"source.path": tmp_path})
    assert (features.shape, categories.shape, ids.tolist()) == ((10, 2), (10, 2), list(range(30, 40)))
    torch.testing.assert_close(loader.dataset.unstandardize(target)[:, 0], 10.0 * ids)
    assert passes_check_and_preview("partitioned_table", {"source.path": tmp_path})


def test_forecast(tmp_path):
    weather = {"station": ["a", "b"] * 180, "temperature": np.arange(360), "wind": np.arange(360) % 7}
    pd.DataFrame(weather).to_csv(path := tmp_path / "weather.csv", index=False)
    assert shapes(load("forecast", "val", {"source.path": path})) == [[6, 24, 2], [6, 6, 1]]
    assert passes_check_and_preview("forecast", {"source.path": path})


def test_cross_validation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [datasets.picture(tmp_path / f"{stem}.png").name for stem in datasets.stems(20)]
    scans = {"filename": names, "patient": np.arange(20) // 2, "diagnosis": np.arange(20) // 10}
    pd.DataFrame(scans).to_csv("scans.csv", index=False)
    settings = {"source.path": "scans.csv", "output.fields": ["patient"]}
    folds = [next(iter(load("cross_validation", "val", {**settings, "splits.val.fold": at})))[0] for at in range(5)]
    assert sorted(torch.cat([fold.unique() for fold in folds]).tolist()) == list(range(10))
    assert passes_check_and_preview("cross_validation", {"source.path": "scans.csv"})


def test_array_files(tmp_path):
    torch.manual_seed(0)
    bands = numbers((10, 6, 70, 70), "uint16") * 100
    paths = {
        "source.fields.bands.path": write_samples(tmp_path / "bands", bands, "tiff"),
        "source.fields.cover.path": write_samples(tmp_path / "cover", bands[:, 5] > 10_000),
    }
    assert shapes(load("array_files", "val", paths)) == [[2, 6, 64, 64], [2, 64, 64]]
    found = losses(nn.Conv2d(6, 2, 1), load("array_files", None, paths), functional.cross_entropy, 30)
    assert found[-1] < found[0] / 2


def test_netcdf(tmp_path):
    with h5py.File(tmp_path / "weather.nc", "w") as file:
        file.attrs["_NCProperties"] = "version=2"
        stored = file.create_dataset("t2m", data=numbers((30, 16, 20), "int16"), chunks=(1, 16, 20), compression="gzip")
        stored.attrs.update(scale_factor=0.1, add_offset=270)
    paths = {f"source.fields.{name}.path": tmp_path / "weather.nc" for name in ("past", "next")}
    val = load("netcdf", "val", paths)
    assert shapes(val) == [[2, 4, 16, 20], [2, 16, 20]]
    assert abs(val.dataset.fitted["normalize"]["next"]["mean"][0] - 280) < 0.2


def test_video_classification(tmp_path):
    for number in range(10):
        write_video(tmp_path / "ab"[number % 2] / f"{number}.mp4", 2, first=number)
    assert shapes(load("video_classification", "val", {"source.root": tmp_path})) == [[2, 16, 3, 224, 224], [2]]
    assert shapes(load("video_classification", None, {"source.root": tmp_path}, batch_size=1))[0][:2] == [1, 16]
