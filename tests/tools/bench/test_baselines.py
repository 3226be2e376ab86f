"""A comparison is only fair if the baselines make the batches that we make."""

import dataclasses
import importlib.util
import json
import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.devices import CPU
from gpufeed.tools.bench.baselines import albumentations_steps
from gpufeed.tools.bench.baselines.choice import usable_baselines
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.bench.baselines.reading import Inexpressible
from gpufeed.tools.bench.baselines.with_albumentations import WithAlbumentations
from gpufeed.tools.bench.baselines.with_numpy import WithNumpy
from gpufeed.tools.bench.baselines.with_torchvision import WithTorchvision
from gpufeed.tools.bench.contenders import stock
from tests.support.pipelines import array_source, smooth_pixels, write_folder
from tests.support.pixels import one_thread  # noqa: F401
from tests.support.poses import write_pairs, write_poses
from tests.support.torchvision_files import write_mnist

needs_albumentations = pytest.mark.skipif(not importlib.util.find_spec("albumentations"), reason="not installed")
on_libraries = pytest.mark.parametrize(
    "library", [WithTorchvision, pytest.param(WithAlbumentations, marks=needs_albumentations)]
)
COUNT, HEIGHT, WIDTH = 6, 48, 64


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same six images, with annotations in every format."""
    root = tmp_path_factory.mktemp("data")
    for name in "images", "masks", "voc", "labels":
        (root / name).mkdir()
    write_folder(root / "classes", COUNT)
    write_mnist(root, train=COUNT)
    rows, images, annotations = ["filename,class,xmin,ymin,xmax,ymax"], [], []
    with tarfile.open(root / "shard.tar", "w") as shard:
        for number in range(COUNT):
            name, (left, top, right, bottom) = f"{number}.png", (4 + number, 6, 30 + number, 28)
            Image.fromarray(smooth_pixels(number, HEIGHT, WIDTH)).save(root / "images" / name)
            mask = np.zeros((HEIGHT, WIDTH), np.uint8)
            mask[top:bottom, left:right] = 1 + number % 2
            Image.fromarray(mask).save(root / "masks" / name)
            rows += [f"{name},cat,{left},{top},{right},{bottom}", f"{name},dog,60,0,64,3"]
            corners = f"<xmin>{left}</xmin><ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
            thing = f"<object><name>cat</name><bndbox>{corners}</bndbox></object>"
            (root / "voc" / f"{number}.xml").write_text(f"<annotation><filename>{name}</filename>{thing}</annotation>")
            (root / "labels" / f"{number}.txt").write_text("0 0.5 0.5 0.25 0.5\n" if number else "")
            images.append({"id": number + 10, "file_name": name, "height": HEIGHT, "width": WIDTH})
            outline = [left, top, right, top, right, bottom, left, bottom]
            thing = {"id": number, "image_id": number + 10, "category_id": 1, "area": 500, "segmentation": [outline]}
            annotations += [{**thing, "bbox": [left, top, right - left, bottom - top]}] if number else []
            (root / "label").write_text(str(number % 2))
            shard.add(root / "images" / name, name)
            shard.add(root / "label", f"{number}.cls")
    (root / "boxes.csv").write_text("\n".join(rows))
    (root / "table.csv").write_text("file,x,kind\n" + "".join(f"{n}.png,{n}.5,{'ab'[n % 2]}\n" for n in range(COUNT)))
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}
    (root / "coco.json").write_text(json.dumps(coco))
    return root


def paired(root):
    pixels = np.stack([smooth_pixels(number, HEIGHT, WIDTH) for number in range(COUNT)]).transpose(0, 3, 1, 2)
    fields = {"map": pixels[:, :2] / np.float32(255), "mask": (pixels[:, 0] > 170).astype(np.int64)}
    return sources.Arrays({kind: {"data": data, "kind": kind} for kind, data in fields.items()})


SOURCES = {
    "Arrays": paired,
    "Coco": lambda root: sources.Coco(root / "coco.json", root / "images", masks=True),
    "DetectionCsv": lambda root: sources.DetectionCsv(root / "boxes.csv", root / "images"),
    "ImageFolder": lambda root: sources.ImageFolder(root / "classes", mode="gray"),
    "ImageTable": lambda root: sources.ImageTable(root / "table.csv", root / "images", file="file", target="kind"),
    "Segmentation": lambda root: sources.Segmentation(root / "images", root / "masks"),
    "Table": lambda root: sources.Table(root / "table.csv", target="kind", drop="file"),
    "Torchvision": lambda root: sources.Torchvision("MNIST", root),
    "Voc": lambda root: sources.Voc(root / "voc", root / "images"),
    "WebDataset": lambda root: sources.WebDataset(root / "shard.tar"),
    "Yolo": lambda root: sources.Yolo(root / "labels", root / "images"),
}

#: Each has one possible outcome.
DECIDED = [
    T.CenterCrop(30),
    T.ColorJitter(brightness=(0.7, 0.7)),
    T.GaussianBlur(5, 1.0),
    T.Grayscale(3),
    T.Blur((5, 5), p=1),
    T.Letterbox((96, 96)),
    T.Normalize((0.4, 0.5, 0.6), (0.9, 1, 1.1)),
    T.Pad((1, 2, 3, 4), fill=100),
    T.RandomAdjustSharpness(2, 1),
    T.RandomAutocontrast(1),
    T.RandomInvert(1),
    T.RandomPosterize(3, 1),
    T.RandomSolarize(100, 1),
    T.RandomAffine((90, 90)),
    T.RandomApply([T.RandomVerticalFlip(1), T.RandomGrayscale(1)], p=1),
    T.RandomChoice([T.RandomVerticalFlip(1), T.RandomHorizontalFlip(1)], p=[0, 1]),
    T.RandomCrop((HEIGHT + 4, WIDTH + 4), padding=2, padding_mode="reflect"),
    T.RandomGrayscale(1),
    T.RandomHorizontalFlip(1),
    T.RandomResizedCrop(96, scale=(1, 1), ratio=(4 / 3, 4 / 3)),
    T.RandomRotation((90, 90)),
    T.RandomVerticalFlip(1),
    T.Resize(96),
    T.ScaleJitter((WIDTH, HEIGHT), (2, 2)),
]
DRAWN = [
    T.AutoAugment("cifar10"),
    T.CutMix(),
    T.GaussianNoise(),
    T.GaussianNoise(clip=False),
    T.MixUp(),
    T.MotionBlur(p=1),
    T.RandAugment(),
    T.RandomEqualize(0.99),
    T.RandomErasing(1),
    T.RandomErasing(1, value="random"),
    T.RandomIoUCrop(),
    T.RandomPerspective(p=1),
    T.RandomRotate90(),
    T.TrivialAugmentWide(fill=9),
]

#: The steps above that each library does not have.
LACKING = {
    WithTorchvision: (T.Blur, T.Letterbox, T.MotionBlur, T.RandomRotate90),
    WithAlbumentations: (
        T.AutoAugment,
        T.RandAugment,
        T.RandomAdjustSharpness,
        T.RandomIoUCrop,
        T.ScaleJitter,
        T.TrivialAugmentWide,
    ),
}


def baseline(pipeline, library, indices=None):
    dataset, arguments = stock_arguments(pipeline, indices, library)
    return list(stock("stock", dataset, CPU, 3, workers=[0], **arguments)[0].build())


def our_batches(pipeline):
    return list(gpufeed.DataLoader(pipeline, 3, device="cpu", engine="torch"))


def assert_alike(theirs, mine, values=True):
    """The same structure, dtypes and shapes. Floats agree within a mean of 1 level in 255, and all else exactly."""
    if isinstance(mine, torch.Tensor):
        assert (type(theirs), theirs.dtype, theirs.shape) == (torch.Tensor, mine.dtype, mine.shape)
        if values and mine.numel():
            assert (theirs.double() - mine.double()).abs().mean() <= (1 / 255 if mine.is_floating_point() else 0)
    elif isinstance(mine, dict):
        assert list(theirs) == list(mine)
        assert_alike(list(theirs.values()), list(mine.values()), values)
    elif isinstance(mine, list | tuple):
        for one, other in zip(theirs, mine, strict=True):
            assert_alike(one, other, values)
    else:
        assert theirs == mine


def test_every_step_that_is_written_out_for_albumentations_has_a_case_here():
    assert set(albumentations_steps.STEPS) <= {type(step) for step in DECIDED + DRAWN} | {T.Albumentations, T.Mosaic}


@dataclasses.dataclass(frozen=True)
class Resize(T.Transform):
    """A user's own step, which has only its name in common with the libraries'."""

    size: int = 8

    def lower(self, batch, draws):
        return T.RandomInvert(1).lower(batch, draws)


def left_out(pipeline):
    notes = []
    assert usable_baselines(pipeline, 3, CPU, notes) == []
    return notes


@needs_albumentations
def test_a_step_that_no_library_has_leaves_each_out_by_name():
    assert left_out(Pipeline(array_source(), [Resize()])) == [
        f"{library} is left out, as it has no resize." for library in ("torchvision", "albumentations")
    ]


@needs_albumentations
def test_an_argument_that_the_libraries_lack_is_not_passed_over(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class RandomHorizontalFlip(T.RandomHorizontalFlip):
        crop: int | None = None

        def lower(self, batch, draws):
            return T.CenterCrop(self.crop).lower(batch, draws) if self.crop else super().lower(batch, draws)

    monkeypatch.setitem(albumentations_steps.STEPS, RandomHorizontalFlip, lambda A, step, at: A.HorizontalFlip())
    monkeypatch.setattr(T, "RandomHorizontalFlip", RandomHorizontalFlip)
    assert len(usable_baselines(Pipeline(array_source(), [RandomHorizontalFlip()]), 3, CPU, [])) == 2
    assert left_out(Pipeline(array_source(), [RandomHorizontalFlip(crop=8)])) == [
        "torchvision is left out, as it has no random_horizontal_flip with `crop`.",
        "albumentations is left out, as it would give other fields, shapes or types than the pipeline does.",
    ]


@needs_albumentations
@pytest.mark.parametrize("size", [1, 3])
def test_sizes_that_are_drawn_leave_no_baseline_out(root, size):
    steps = [T.RandomChoice([T.Resize(side) for side in range(20, 40)])]
    pipeline = Pipeline(SOURCES["Coco" if size > 1 else "ImageTable"](root), steps)
    assert len(usable_baselines(pipeline, size, CPU, [])) == 2


@on_libraries
@pytest.mark.parametrize("name", SOURCES)
def test_each_source_gives_our_batches(root, name, library):
    steps = [T.Standardize()] if name == "Table" else [T.RandomHorizontalFlip(1), T.CenterCrop((26, 28)), T.Pad(2)]
    pipeline = Pipeline(SOURCES[name](root), steps)
    assert_alike(baseline(pipeline, library), our_batches(pipeline))


@on_libraries
@pytest.mark.parametrize("name", ["ImageTable", "Segmentation"])
@pytest.mark.parametrize("step", DECIDED, ids=lambda step: step.tag)
def test_each_decided_transform_gives_our_batches(root, name, step, library):
    pipeline = Pipeline(SOURCES[name](root), [step])
    if isinstance(step, LACKING[library]):
        with pytest.raises(Inexpressible, match=f"has no {step.tag}"):
            baseline(pipeline, library)
    else:
        assert_alike(baseline(pipeline, library), our_batches(pipeline))


@on_libraries
@pytest.mark.parametrize("name", ["boxes", "padded", "landmarks"])
def test_keypoints_and_padding_give_our_batches(tmp_path, name, library):
    source = sources.Coco(write_poses(tmp_path), tmp_path / "images", keypoints=True)
    steps, output = [T.RandomHorizontalFlip(1), T.Pad((1, 2, 3, 4))], {}
    if name == "padded":
        output = {"padded": True, "pixel_mask": True, "box_format": "cxcywh", "relative": True}
    elif name == "landmarks":
        source, steps = sources.ImageTable(tmp_path / "landmarks.csv", keypoints=True), [T.Resize((48, 64)), *steps]
    pipeline = Pipeline(source, steps, output=output)
    theirs, mine = baseline(pipeline, library), our_batches(pipeline)
    torch.testing.assert_close([batch[1] for batch in theirs], [batch[1] for batch in mine], atol=1e-3, rtol=0)
    assert_alike([batch[0] for batch in theirs], [batch[0] for batch in mine], values=name != "landmarks")


@needs_albumentations
def test_an_affine_map_with_a_size_gives_our_batches(root):
    pipeline = Pipeline(SOURCES["Voc"](root), [T.RandomAffine((90, 90), size=(40, 44))])
    assert_alike(baseline(pipeline, WithAlbumentations), our_batches(pipeline))


@needs_albumentations
def test_a_mosaic_has_the_boxes_of_four_images(root):
    pipeline = Pipeline(SOURCES["Voc"](root), [T.Resize(24), T.Mosaic((48, 64))], output={"padded": True})
    assert [one.library for one in usable_baselines(pipeline, 3, CPU, [])] == [WithAlbumentations]
    for images, target in baseline(pipeline, WithAlbumentations):
        assert images.shape == (3, 3, 48, 64) and (target["labels"] == 1).all()
        quarters = (target["boxes"][..., :2] >= torch.tensor([32, 24])).long() * torch.tensor([1, 2])
        assert quarters.sum(dim=2).sort().values.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize(("scale", "library"), [(1, WithTorchvision), (2, WithNumpy)])
def test_pairs_give_our_batches(tmp_path, scale, library):
    steps = [T.CenterCrop(12), T.RandomVerticalFlip(1), T.Normalize([0.5], [0.5])]
    pipeline = Pipeline(sources.ImagePairs(*write_pairs(tmp_path, scale=scale)), steps)
    assert_alike(baseline(pipeline, library), our_batches(pipeline))
    assert [one.library for one in usable_baselines(pipeline, 3, CPU, [])] == [library]


@on_libraries
@pytest.mark.parametrize("name", ["Coco", "ImageTable", "Segmentation"])
def test_views_give_our_batches(root, name, library):
    views = T.Views([[T.CenterCrop((26, 28))], [], [T.Normalize(0.5, 1, inplace=True), T.Pad(2)]])
    pipeline = Pipeline(SOURCES[name](root), [T.RandomHorizontalFlip(1), views, T.RandomVerticalFlip(1)])
    assert_alike(baseline(pipeline, library), our_batches(pipeline))


@on_libraries
@pytest.mark.parametrize("step", DRAWN, ids=str)
def test_each_drawn_transform_changes_the_pixels_and_keeps_our_form(root, step, library):
    source = SOURCES["Voc" if step.needs == "boxes" else "ImageTable"](root)
    pipeline = Pipeline(source, [step, T.Resize((32, 32))] if not step.per_batch else [T.Resize((32, 32)), step])
    if isinstance(step, LACKING[library]) or (library, step) == (WithAlbumentations, T.GaussianNoise(clip=False)):
        with pytest.raises(Inexpressible, match=step.tag):
            baseline(pipeline, library)
        return
    assert_alike(baseline(pipeline, library), our_batches(pipeline), values=False)
    many = np.arange(60) % COUNT
    plain = baseline(Pipeline(source, [T.Resize((32, 32))]), library, many)
    pairs = zip(baseline(pipeline, library, many), plain, strict=True)
    assert any(not torch.equal(changed[0][0], same[0][0]) for changed, same in pairs)


@needs_albumentations
@on_libraries
def test_both_ways_out_are_applied(library):
    invert = T.Albumentations("InvertImg", {"p": 1}) if library is WithAlbumentations else T.RandomInvert(1)
    steps = [invert, T.OnBatch(lambda batch: [batch[0] * 2, batch[1] + 1])]
    pipeline = Pipeline(array_source(COUNT), steps)
    assert_alike(baseline(pipeline, library), our_batches(pipeline))


@on_libraries
@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_the_output_settings_are_kept(root, library, dtype):
    output = {"dtype": dtype, "channels_last": True, "dict": True, "fields": ["index", "path", "image"]}
    pipeline = Pipeline(SOURCES["ImageTable"](root), output=output)
    theirs = baseline(pipeline, library)
    assert_alike(theirs, our_batches(pipeline))
    assert theirs[0]["image"].is_contiguous(memory_format=torch.channels_last)


def test_a_table_is_a_tensor_dataset_and_windows_are_not_stored():
    rows = np.arange(40, dtype=np.float32).reshape(20, 2)
    dataset, _ = stock_arguments(Pipeline(sources.Arrays({"x": rows})), np.array([3, 3, 1]), WithTorchvision)
    assert type(dataset) is TensorDataset
    assert dataset.tensors[0].tolist() == rows[[3, 3, 1]].tolist()
    windows = Pipeline(sources.Arrays({"x": rows}, window=5))
    assert type(stock_arguments(windows, None, WithTorchvision)[0]) is not TensorDataset
    assert_alike(baseline(windows, WithTorchvision), our_batches(windows))


@on_libraries
@pytest.mark.parametrize("name", SOURCES)
def test_a_baseline_survives_the_pickling_that_spawned_workers_need(root, name, library):
    steps = [] if name == "Table" else [T.RandomApply([T.RandomHorizontalFlip(1), T.Pad(2)], p=1)]
    dataset, arguments = stock_arguments(Pipeline(SOURCES[name](root), steps), np.array([2, 1]), library)
    copied, _ = pickle.loads(pickle.dumps((dataset, arguments)))
    assert_alike(copied[0], dataset[0])
