"""Each row of the translation tables, against the library's own transform."""

import pathlib
import types
import warnings

import pytest
import torch
from torch.utils import data
from torchvision import datasets, models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import gpufeed
from gpufeed.swap.translate import albumentations as their_table
from gpufeed.swap.translate import timm, vision
from tests.support.pixels import TRANSFORM_NAMES
from tests.support.swapping import Stored, assert_alike_in_distribution, assert_like_stock

LEVEL = 1 / 255
NEAREST, BILINEAR, BICUBIC = (v1.InterpolationMode[name] for name in ("NEAREST", "BILINEAR", "BICUBIC"))


def ending(module, form, *steps):
    return module.Compose([*steps, module.PILToTensor()] if form == "pillow" else list(steps))


#: Arguments with which each transform does the same to every sample.
FIXED = [
    ("Resize", {"size": 70}),
    ("Resize", {"size": (41, 150), "interpolation": BICUBIC}),
    ("Resize", {"size": 37, "interpolation": NEAREST}),
    ("Resize", {"size": 30, "max_size": 33, "antialias": False}),
    ("CenterCrop", {"size": (51, 131)}),
    ("Pad", {"padding": [1, 2, 3, 4], "fill": 90}),
    ("Pad", {"padding": 5, "padding_mode": "reflect"}),
    ("RandomCrop", {"size": (100, 124), "padding": 2, "fill": 200}),
    ("RandomResizedCrop", {"size": 40, "scale": (1, 1), "ratio": (1.25, 1.25)}),
    ("ScaleJitter", {"target_size": (60, 60), "scale_range": (1.0, 1.0)}),
    ("RandomHorizontalFlip", {"p": 1}),
    ("RandomVerticalFlip", {"p": 1}),
    ("RandomRotation", {"degrees": (20, 20), "fill": 30}),
    ("RandomRotation", {"degrees": (-33, -33), "expand": True}),
    ("RandomRotation", {"degrees": (20, 20), "interpolation": BILINEAR}),
    ("RandomAffine", {"degrees": (10, 10), "scale": (0.8, 0.8), "shear": (5, 5, 9, 9)}),
    ("RandomAffine", {"degrees": (10, 10), "center": (10, 30)}),
    ("ColorJitter", {"brightness": (1.3, 1.3)}),
    ("ColorJitter", {"contrast": (0.6, 0.6)}),
    ("ColorJitter", {"saturation": (1.5, 1.5)}),
    ("GaussianBlur", {"kernel_size": (3, 7), "sigma": 1.5}),
    ("Grayscale", {}),
    ("Grayscale", {"num_output_channels": 3}),
    ("RandomGrayscale", {"p": 1}),
    ("RandomInvert", {"p": 1}),
    ("RandomSolarize", {"threshold": 100, "p": 1}),
    ("RandomPosterize", {"bits": 3, "p": 1}),
    ("RandomAutocontrast", {"p": 1}),
    ("RandomEqualize", {"p": 1}),
    ("RandomAdjustSharpness", {"sharpness_factor": 2, "p": 1}),
    ("RGB", {}),
    ("Identity", {}),
]
FIXED_CASES = [
    pytest.param(module, name, arguments, id=f"{module.__name__[-2:]}-{name}-{number}")
    for number, (name, arguments) in enumerate(FIXED)
    for module in (v1, v2)
    if hasattr(module, name)
]


@pytest.mark.filterwarnings("ignore:Anti-alias option")
@pytest.mark.parametrize("form", ["pillow", "tensor"])
@pytest.mark.parametrize(("module", "name", "arguments"), FIXED_CASES)
def test_torchvision_steps_match(module, name, arguments, form):
    transform = ending(module, form, getattr(module, name)(**arguments))
    assert_like_stock(Stored(transform, form), True, LEVEL)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomSolarize(256, 1), v1.ToTensor()],
        [v1.RandomSolarize(0.5, 1), v1.ToTensor()],
        [v1.ToTensor(), v1.RandomSolarize(0.6, 1), v1.RandomAutocontrast(1), v1.RandomInvert(1)],
        [v1.ToTensor(), v2.RandomPosterize(3, 1), v2.RandomEqualize(1), v2.RandomAdjustSharpness(2, 1)],
    ],
)
def test_tone_steps_keep_the_scale_of_their_image(steps):
    dataset = Stored(v1.Compose(steps))
    dataset.images[:, :9] = 255
    assert_like_stock(dataset, True, LEVEL / 4)


def test_auto_augment_with_edited_pairs_runs_as_it_is():
    policy = v1.AutoAugment()
    policy.policies = [(("Invert", 1.0, None), ("Equalize", 0.0, None))]
    assert_like_stock(Stored(v1.Compose([policy, v1.ToTensor()])), fast=False)


@pytest.mark.parametrize("interpolation", [BILINEAR, BICUBIC])
def test_a_warp_has_pillows_hard_edge_which_shows_on_small_images(interpolation):
    warp = v1.RandomAffine((10, 10), interpolation=interpolation, fill=100)
    assert_like_stock(Stored(ending(v1, "pillow", warp), size=(16, 20)), True, LEVEL / 4)


def conversions():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # v2.ToTensor is deprecated
        mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
        return [
            [v1.ToTensor(), v1.Normalize(mean, std, inplace=True)],
            [v2.ToTensor(), v2.RandomHorizontalFlip(1), v2.CenterCrop(9)],
            [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
            [v2.PILToTensor(), v2.ConvertImageDtype()],
            [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std), v2.ToPureTensor()],
            [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([120] * 3, [60] * 3)],
            [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToDtype(torch.float16)],
            [v1.PILToTensor(), v1.ToPILImage(), v1.ToTensor(), torch.nn.Sequential(v1.Pad(2, 1), torch.nn.Identity())],
            [v1.ToTensor(), v1.Pad(3, fill=0.5)],
            [v2.Pad(2, fill={"others": 9}), v2.ToImage(), v2.Pad(1, fill={tv_tensors.Image: 200, "others": 0})],
            [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)],
        ]


@pytest.mark.parametrize("steps", conversions(), ids=lambda steps: "-".join(type(step).__name__ for step in steps))
def test_conversions_are_bit_identical(steps):
    assert_like_stock(Stored(v1.Compose(steps)), fast=True)


@pytest.mark.parametrize(
    "preset",
    [
        models.ResNet18_Weights.DEFAULT.transforms(),
        models.EfficientNet_B0_Weights.DEFAULT.transforms(),
        models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=64),
        models.detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.transforms(),
    ],
    ids=lambda preset: type(preset).__name__,
)
def test_pretrained_weights_transforms(preset):
    assert_like_stock(Stored(preset), True, LEVEL / 0.23)


def test_nearest_is_pillows_for_images_and_torchs_for_tensors_from_the_same_files(photo_folder):
    resize = v1.Resize((23, 29), NEAREST)
    for steps in ([resize, v1.PILToTensor()], [v1.PILToTensor(), resize], [v1.PILToTensor(), v1.Grayscale(), resize]):
        assert_like_stock(datasets.ImageFolder(photo_folder, v1.Compose(steps)), fast=True, engine="torch")


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    "steps",
    [
        lambda m: [m.RandomResizedCrop(12), m.RandomHorizontalFlip(), m.ToTensor()],
        lambda m: [m.AutoAugment(m.AutoAugmentPolicy.CIFAR10), m.ToTensor()],
        lambda m: [m.RandomPerspective(p=0.9, fill=200), m.ToTensor()],
        lambda m: [m.RandAugment(), m.ToTensor()],
        lambda m: [m.TrivialAugmentWide(), m.ToTensor()],
        lambda m: [m.RandomApply([m.ColorJitter(0.4, 0.4, 0.4, 0.1), m.RandomInvert()], 0.7), m.ToTensor()],
        lambda m: [m.RandomChoice([m.Compose([m.Pad(8), m.Resize(16)]), m.Grayscale(3)], [3, 1]), m.ToTensor()],
        lambda m: [m.ToTensor(), m.RandomErasing(0.8, value="random"), m.RandomErasing(value=1)],
        lambda m: [m.ToTensor(), v2.GaussianNoise(sigma=0.2)],
    ],
)
@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
def test_random_steps_match_in_distribution(module, steps):
    assert_alike_in_distribution(Stored(module.Compose(steps(module)), count=400, size=(16, 16)))


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(20, v1.InterpolationMode.HAMMING), v1.ToTensor()],
        [v1.ElasticTransform(), v1.ToTensor()],
        [v1.Pad(-2), v1.ToTensor()],
        [v1.RandomRotation((90, 90), expand=True, center=(10, 30)), v1.ToTensor()],
        [v1.ToTensor(), v2.RandomRotation((90, 90), expand=True, center=(10, 30))],
        [v1.ToTensor(), v1.ToPILImage(), v1.ToTensor()],
        [v1.ToTensor(), v1.ConvertImageDtype(torch.float64)],
        [v1.ToTensor(), v1.ConvertImageDtype(torch.float16), v1.Normalize(0.5, 0.5)],
        [v2.ToDtype(torch.float32, scale=True), v2.ToImage()],
        [v1.Grayscale(), v1.ToTensor(), v2.Normalize([0.1, 0.2, 0.3], [1, 1, 1])],
    ],
)
def test_what_has_no_equal_runs_as_it_is(steps):
    assert_like_stock(Stored(v1.Compose(steps)), fast=False)


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(8)],
        [v1.Normalize(0, 1), v1.ToTensor()],
        [v1.PILToTensor(), v1.Normalize(0, 1)],
        [v1.ToTensor(), v1.ToTensor()],
        [v1.ToTensor(), v1.RandomRotation(9, BICUBIC)],
        [v1.RandomCrop(500), v1.ToTensor()],
        [v1.ToTensor(), v2.MixUp(num_classes=2)],
    ],
)
def test_a_chain_that_torchvision_refuses_raises_its_error(steps):
    dataset = Stored(v1.Compose(steps))
    with pytest.raises(Exception) as theirs:
        list(data.DataLoader(dataset, 2))
    with pytest.raises(theirs.type):
        list(gpufeed.DataLoader(dataset, 2))


def test_every_transform_that_torchvision_also_has_is_in_the_table():
    shared = {name for name in TRANSFORM_NAMES if hasattr(v2, name)}
    assert shared <= vision.TABLE.keys() | vision.NEED_MORE.keys()


@pytest.fixture(scope="module")
def A():
    library = pytest.importorskip("albumentations")
    return types.SimpleNamespace(
        **{**vars(library), "ToTensorV2": pytest.importorskip("albumentations.pytorch").ToTensorV2}
    )


@pytest.mark.parametrize(
    "steps",
    [
        lambda A: [A.Resize(31, 47)],
        lambda A: [A.Resize(31, 147, interpolation=0), A.ToTensorV2()],
        lambda A: [A.Resize(50, 50, interpolation=2), A.ToFloat(), A.ToTensorV2()],
        lambda A: [A.SmallestMaxSize(47), A.CenterCrop(40, 40), A.Normalize(0.5, 1), A.ToTensorV2()],
        lambda A: [A.LongestMaxSize(51), A.PadIfNeeded(60, 56, fill=7), A.NoOp()],
        lambda A: [A.PadIfNeeded(101, 125, border_mode=4), A.RandomCrop(101, 125)],
        lambda A: [A.RandomResizedCrop((30, 30), scale=(1, 1), ratio=(1.25, 1.25))],
        lambda A: [A.HorizontalFlip(p=1), A.Sequential([A.VerticalFlip(p=1), A.Transpose(p=1)], p=1)],
        lambda A: [A.OneOf([A.HorizontalFlip(p=0.1)], p=1), A.OneOf([A.InvertImg(p=0.1)], p=1), A.ToGray(p=0)],
        lambda A: [A.Blur((5, 5), p=1), A.ToGray(p=1)],
        lambda A: [A.MotionBlur((5, 5), allow_shifted=False, angle_range=(0, 0), direction_range=(0, 0), p=1)],
        lambda A: [A.Normalize((0.1, 0.2, 0.3), (200, 210, 220), max_pixel_value=1.0)],
        lambda A: [A.ToFloat(), A.Normalize(0.001, 0.004), A.ToTensorV2()],
    ],
)
def test_albumentations_steps_match(A, steps):
    assert_like_stock(Stored(A.Compose(steps(A)), "array"), True, LEVEL)


@pytest.mark.parametrize(
    "step",
    [
        lambda A: A.Resize(270, 300, interpolation=0),
        lambda A: A.Resize(110, 90, interpolation=0),
        lambda A: A.LongestMaxSize(300, interpolation=0),
        lambda A: A.RandomResizedCrop((270, 300), scale=(1, 1), ratio=(14 / 11, 14 / 11), interpolation=0),
    ],
)
def test_nearest_picks_the_very_pixels_that_opencv_picks(A, step):
    assert_like_stock(Stored(A.Compose([step(A)]), "array", count=2, size=(330, 420)), fast=True)


def test_random_albumentations_steps_match_in_distribution(A):
    steps = [
        A.RandomRotate90(),
        A.OneOf([A.InvertImg(p=0.2), A.Blur(p=0.6)], p=0.7),
        A.RandomCrop(9, 9),
        A.ToTensorV2(),
    ]
    assert_alike_in_distribution(Stored(A.Compose(steps, p=1), "array", count=400, size=(16, 16)))


def test_other_albumentations_steps_are_named(A):
    for step in (A.CLAHE(), A.Resize(9, 9, interpolation=3), A.Normalize(normalization="min_max")):
        plan = gpufeed.DataLoader(Stored(A.Compose([step]), "array")).explain()
        assert plan.engine == "workers"
        assert type(step).__name__ in str(plan) or "INTER_LINEAR" in str(plan)
    assert all(hasattr(A, name) for name in their_table.TABLE)


def test_the_docs_list_every_row():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "translations.md").read_text("utf-8")
    presets = {"ImageClassification", "SemanticSegmentation", "ObjectDetection"}
    assert [
        name for name in {*vision.TABLE, *their_table.TABLE, *timm.TABLE} - presets if f"`{name}`" not in page
    ] == []
