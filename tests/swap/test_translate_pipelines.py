"""A Pipeline takes other libraries' transforms as they are."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import datasets as vision_datasets
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from gpufeed import ConfigError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support import datasets
from tests.support.pixels import FUSED, one_batch
from tests.support.swapping import assert_same, photo, write_photos

A = pytest.importorskip("albumentations")
ToTensorV2 = pytest.importorskip("albumentations.pytorch").ToTensorV2
timm = pytest.importorskip("timm.data")

LEVEL = 1 / 255
IMAGES = np.stack([photo(33, 42, seed) for seed in range(4)])
MASKS = np.random.default_rng(0).integers(1, 9, (4, 33, 42))
TO_FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def arrays(images=IMAGES, **others):
    return sources.Arrays({"image": {"data": images.transpose(0, 3, 1, 2), "kind": "image"}, **others})


def labelled():
    return arrays(label=[0, 1, 2, 1])


def with_masks():
    return arrays(mask={"data": MASKS, "kind": "mask", "fill": -100})


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose([v1.Resize(50), v1.CenterCrop(40), v1.ToTensor(), v1.Normalize(0.5, 1)]),
        v2.Compose([v2.Resize((30, 40), antialias=False), v2.Grayscale(), *TO_FLOATS, v2.Pad(2, 0.5)]),
        v2.Compose([v2.PILToTensor(), v2.Resize((30, 40), antialias=False), *TO_FLOATS, v2.ToPureTensor()]),
        timm.create_transform(64, std=(1, 1, 1), interpolation="bicubic"),
    ],
    ids=["v1", "v2 on Pillow", "v2 on tensors", "timm"],
)
@pytest.mark.filterwarnings("ignore:Anti-alias option")
def test_a_compose_gives_the_batch_that_it_gives_in_a_dataset(transform, tmp_path):
    write_photos(tmp_path, 4)
    theirs = next(iter(data.DataLoader(vision_datasets.ImageFolder(tmp_path, transform), 4)))
    for source in sources.ImageFolder(tmp_path), vision_datasets.ImageFolder(tmp_path):
        pipeline = pickle.loads(pickle.dumps(Pipeline(source, transform)))
        for engine in "auto", "dataset":
            assert_same(one_batch(pipeline, engine), [theirs[0].as_subclass(torch.Tensor), theirs[1]], LEVEL)


def test_steps_before_to_tensor_see_pillows_images_even_in_an_array():
    transform = v1.Compose([v1.RandomRotation((30, 30), v1.InterpolationMode.BILINEAR, fill=200), v1.ToTensor()])
    theirs = torch.stack([transform(Image.fromarray(image)) for image in IMAGES])
    assert_same(one_batch(Pipeline(arrays(), transform))[0], theirs, LEVEL / 10)


@pytest.mark.parametrize(
    "theirs",
    [
        [v1.RandomCrop(20), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 2), v1.RandomErasing()],
        [v2.RandomCrop(20), v2.RandomHorizontalFlip(), v2.Normalize([0.5], [2], inplace=True), T.RandomErasing()],
        [A.Compose([A.RandomCrop(20, 20), A.HorizontalFlip(), A.Normalize(0.5, 2), ToTensorV2()]), v2.RandomErasing()],
        [T.RandomCrop(20), A.HorizontalFlip(), T.Normalize(0.5, 2), v1.ToTensor(), *TO_FLOATS, v1.RandomErasing()],
    ],
)
def test_conversions_are_implied_and_libraries_can_be_mixed(theirs):
    ours = [T.RandomCrop(20), T.RandomHorizontalFlip(), T.Normalize(0.5, 2), T.RandomErasing()]
    assert_same(one_batch(Pipeline(labelled(), theirs)), one_batch(Pipeline(labelled(), ours)))


def test_the_output_decides_the_dtype():
    for last, dtype in (v1.ToTensor(), torch.uint8), (v1.PILToTensor(), torch.float32), (ToTensorV2(), torch.float16):
        assert one_batch(Pipeline(arrays(), [last], output={"dtype": dtype}))[0].dtype == dtype
    with pytest.raises(ConfigError, match="`output` decides"):
        Pipeline(arrays(), [v2.ToDtype(torch.float16, scale=True)])
    halves = Pipeline(arrays(), [v2.ToDtype(torch.float16, scale=True)], output={"dtype": "float16"})
    assert one_batch(halves)[0].max() <= 1


def test_our_own_steps_change_what_later_ones_see():
    steps = [T.Grayscale(), v2.RGB(), v1.Normalize([0, 0, 0], [1, 2, 4])]
    (images,) = one_batch(Pipeline(arrays(), steps))
    torch.testing.assert_close(images[:, 0], 4 * images[:, 2])


def test_torchvisions_mixing_gets_the_labels():
    theirs, ours = (
        [module.RandomChoice([module.MixUp(num_classes=3), module.CutMix(alpha=2, num_classes=3)])]
        for module in (v2, T)
    )
    assert_same(one_batch(Pipeline(labelled(), theirs)), one_batch(Pipeline(labelled(), ours)))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            v2.Compose([v2.ToImage(), v2.RandomIoUCrop(0.4, sampler_options=[0.1]), v2.SanitizeBoundingBoxes()]),
            [T.RandomIoUCrop(0.4, sampler_options=[0.1])],
        ),
        (
            A.Compose([A.HorizontalFlip(), ToTensorV2()], A.BboxParams("pascal_voc", ["labels"])),
            [T.RandomHorizontalFlip()],
        ),
    ],
    ids=["torchvision", "albumentations"],
)
def test_boxes_follow(theirs, ours, tmp_path):
    datasets.voc(tmp_path / "boxes", tmp_path / "images", 4)
    source = sources.Voc(tmp_path / "boxes", tmp_path / "images")
    assert_same(one_batch(Pipeline(source, theirs), "torch"), one_batch(Pipeline(source, ours), "torch"))


@pytest.mark.parametrize(
    "step",
    [
        A.Affine((0.7, 0.7), translate_px=(3, 3), rotate=(20, 20), shear=(5, 5), p=1),
        A.Affine((0.4, 0.4), border_mode=3, p=1),
        A.Rotate((30, 30), crop_border=True, p=1),
    ],
    ids=["affine", "wrapped", "cropped"],
)
def test_boxes_are_warped_as_albumentations_warps_them(step, tmp_path):
    datasets.voc(tmp_path / "boxes", tmp_path / "images", 1)
    source = sources.Voc(tmp_path / "boxes", tmp_path / "images")
    (image,), (target,) = one_batch(Pipeline(source), "torch")
    compose = A.Compose([step], A.BboxParams("pascal_voc", ["labels"]))
    theirs = compose(image=image.permute(1, 2, 0).numpy(), bboxes=target["boxes"].numpy(), labels=[1])
    np.testing.assert_allclose(
        one_batch(Pipeline(source, compose), "torch")[1][0]["boxes"], theirs["bboxes"], atol=0.01
    )


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (A.Rotate(border_mode=4), "mirrored objects"),
        (A.OneOf([A.PadIfNeeded(border_mode=2)]), "mirrored objects"),
        (A.Affine(rotate_method="ellipse"), "rotate_method"),
        (A.CoarseDropout(), "shrinks boxes"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_step_that_does_more_to_boxes_than_move_them_is_refused(step, message, tmp_path):
    datasets.voc(tmp_path / "boxes", tmp_path / "images", 1)
    with pytest.raises(ConfigError, match=message):
        Pipeline(sources.Voc(tmp_path / "boxes", tmp_path / "images"), [step])


def test_masks_get_the_fill_and_the_pixels_that_albumentations_gives_them():
    compose = A.Compose([A.LongestMaxSize(77), A.PadIfNeeded(80, 80, fill_mask=255), A.Normalize(), ToTensorV2()])
    theirs = [compose(image=image, mask=mask.astype(np.uint8)) for image, mask in zip(IMAGES, MASKS, strict=True)]
    images, masks = one_batch(Pipeline(with_masks(), compose))
    assert_same(images, torch.stack([one["image"] for one in theirs]), LEVEL / 0.22)
    assert_same(masks, torch.stack([one["mask"] for one in theirs]).long())


@pytest.mark.parametrize(
    ("step", "fill"),
    [
        (v2.Pad(2, 7), 7),
        (v2.RandomApply([v2.Pad(2, {tv_tensors.Mask: -100, "others": (1, 2, 3)})], 1), -100),
        (v1.Pad(2, 7), -100),
        (timm.CenterCropOrPad(50, 7), -100),
    ],
)
def test_masks_get_the_librarys_fill_where_it_has_one_and_else_the_sources(step, fill):
    images, masks = one_batch(Pipeline(with_masks(), [step]))
    assert masks[:, 0, 0].tolist() == [fill] * 4
    assert images.shape[2:] == masks.shape[1:]


def test_a_datasets_boxes_are_refused_beside_translated_geometry():
    dataset = [(Image.fromarray(image), {"boxes": torch.tensor([[1.0, 2, 9, 9]])}) for image in IMAGES]
    with pytest.raises(ConfigError, match="boxes"):
        Pipeline(dataset, A.Compose([A.HorizontalFlip()]))
    assert len(Pipeline(dataset, A.Compose([A.Blur()]))) == 4


@pytest.mark.parametrize("backend", FUSED)
def test_whole_recipes_agree_on_every_backend_and_need_no_values_on_the_host(backend, monkeypatch):
    policy = timm.create_transform(16, True, auto_augment="rand-m9-n3-p1", re_prob=1, re_mode="pixel", std=(1, 1, 1))
    colours = [A.HueSaturationValue(p=1), A.RandomGamma(p=1), A.GaussNoise(p=1), A.CoarseDropout(p=1)]
    warped = A.Compose([A.Rotate(border_mode=4, p=1), *colours])
    pipeline = Pipeline(arrays(), [T.Views([policy, warped])])
    on_meta = next(iter(DataLoader(pipeline, 4, device="meta")))
    monkeypatch.setenv("GPUFEED_BACKEND", "torch")
    expected = one_batch(pipeline)
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    assert_same(one_batch(pipeline), expected, LEVEL / 2)
    assert [view.shape for view in on_meta[0]] == [view.shape for view in expected[0]]


def test_explain_has_a_row_for_each_step():
    plan = str(DataLoader(Pipeline(labelled(), timm.create_transform(16, True))).explain())
    assert all(f" {name}" in plan for name in ("random_resized_crop(", "color_jitter(", "normalize("))
    assert "to_float" not in plan


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (A.CLAHE(), r"CLAHE has no translation.*transforms\.Albumentations\('CLAHE'"),
        (A.OneOf([A.GridDistortion()]), "GridDistortion is not.*in a Dataset of your own"),
        (v1.Compose([v1.Pad(1), v1.Lambda(lambda image: image)]), r"Lambda \(.*pipelines\.py:\d+\) is not"),
        (v1.RandomApply([v1.Resize(9, v1.InterpolationMode.HAMMING)]), "Resize cannot be.*hamming.*To keep it"),
        (A.Compose([A.HorizontalFlip()], seed=3), "Remove `seed`"),
        (A.Compose([A.HorizontalFlip()], A.BboxParams("yolo", ["labels"])), "Remove `bbox_params`"),
        (A.PadIfNeeded(50, 50, fill_mask=-1), "would fill masks with -1"),
        (v2.SanitizeBoundingBoxes(5), "`min_size`"),
        (v2.ToImage, r"Call the class: ToImage\(\)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_translated_is_named_with_a_way_on(step, message):
    with pytest.raises(ConfigError, match=rf"transforms\[1\]: .*{message}"):
        Pipeline(with_masks(), [v2.Compose(TO_FLOATS[:1] * 2), step])
