"""albumentations' colours, warps, noise and holes, against the library itself."""

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed.swap import NotRecognised
from gpufeed.swap.translate import translate_by_keyword
from tests.support.distributions import assert_distributed_alike, assert_images_distributed_alike
from tests.support.pixels import levels
from tests.support.swapping import Stored, assert_like_stock, made, photo, traced

A = pytest.importorskip("albumentations")
pytestmark = pytest.mark.filterwarnings("ignore:ShiftScaleRotate is a special", "ignore:HueSaturationValue. hue_shift")

RGB = np.stack([photo(45, 64, seed) for seed in range(2)])
FORMS = {
    "rgb": RGB,
    "grey": RGB[..., 0].copy(),
    "floats": RGB / np.float32(255),
    "five": np.concatenate([RGB] * 2, 3)[..., :5].copy(),
}
MASKS = np.random.default_rng(0).integers(1, 9, (2, 9, 8), np.uint8).repeat(5, 1).repeat(8, 2)
ALL = list(FORMS)
PLAIN_JITTER = {"brightness": (1, 1), "contrast": (1, 1), "saturation": (1, 1), "hue": (0, 0)}


def both(name, arguments, images, backend="native"):
    """Our batch and the library's, each in a list."""
    compose = A.Compose([getattr(A, name)(**{"p": 1, **arguments})])
    ours = made([translate_by_keyword(compose, traced(images))], len(images), backend)
    compose.set_random_seed(0)
    return ours, [data.default_collate([compose(image=image)["image"].copy() for image in images])]


def twice(*values):
    return [(value, value) for value in values]


def hsv(*shifts):
    return dict(zip(("hue_shift_limit", "sat_shift_limit", "val_shift_limit"), twice(*shifts), strict=True))


@pytest.mark.parametrize(
    ("name", "arguments", "forms"),
    [
        ("RandomBrightnessContrast", {"brightness_limit": (0.13, 0.13), "contrast_limit": (0.3, 0.3)}, ALL),
        ("RandomBrightnessContrast", {"brightness_limit": (-0.2, -0.2), "contrast_limit": 0}, ALL),
        *(
            (
                "RandomBrightnessContrast",
                {"brightness_limit": by, "contrast_limit": by, "ensure_safe_range": True},
                ALL,
            )
            for by in twice(0.3, -0.3)
        ),
        *(("RandomGamma", {"gamma_limit": by}, ["rgb", "grey", "five"]) for by in twice(60, 100, 135)),
        *(
            ("HueSaturationValue", hsv(*by), ["rgb", "grey", "floats"])
            for by in [(17.6, 25.7, -11.6), (-80.3, -40.7, 30.9), (0, 0, 9), (0, 0, 0)]
        ),
        *(
            ("ColorJitter", PLAIN_JITTER | {part: by}, ["rgb", "grey", "floats"])
            for part in PLAIN_JITTER
            for by in (twice(-0.31, 0.07) if part == "hue" else twice(0, 0.8, 1.45))
        ),
        ("GaussNoise", {"std_range": (0, 0), "mean_range": (0.11, 0.11)}, ["rgb", "grey", "floats"]),
        *(("GaussianBlur", {"blur_limit": size, "sigma_limit": (1.7, 1.7)}, ALL) for size in twice(0, 3, 6)),
    ],
    ids=str,
)
def test_values_are_the_librarys(name, arguments, forms):
    for form in forms:
        for backend in "native", "torch":
            (ours,), (theirs,) = both(name, arguments, FORMS[form], backend=backend)
            assert ours.dtype == theirs.dtype
            assert levels(ours, theirs) < 0.4, (form, backend)


SHEARED = {"scale": {"x": (0.6, 0.6), "y": (1.2, 1.2)}, "rotate": (25, 25), "shear": {"x": (9, 9), "y": (-14, -14)}}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            ("Affine", SHEARED | {"border_mode": border, "interpolation": flag})
            for border in range(5)
            for flag in range(3)
        ),
        ("Affine", SHEARED | {"fit_output": True, "translate_px": {"x": (5, 5), "y": (-3, -3)}}),
        ("Affine", {"fit_output": True, "translate_px": (4, 4)}),
        ("Affine", {"translate_percent": {"x": (-0.13, -0.13), "y": (0.31, 0.31)}, "scale": 0.5}),
        (
            "ShiftScaleRotate",
            dict(zip(("shift_limit", "scale_limit", "rotate_limit"), twice(0.1, -0.2, 40), strict=True)),
        ),
        *(("Rotate", {"limit": by, "crop_border": crop}) for by in twice(0, 12, -50, 180) for crop in (False, True)),
        ("Rotate", {"limit": (90, 90)}),
        ("CoarseDropout", {"hole_height_range": (45, 99), "hole_width_range": (64, 64)}),
    ],
    ids=str,
)
def test_images_move_as_the_librarys(name, arguments):
    for form in FORMS:
        for backend in "native", "torch":
            [ours], [theirs] = both(name, {"fill": 1, **arguments}, FORMS[form], backend)
            assert ours.dtype == theirs.dtype
            assert levels(ours, theirs) < 0.4, (form, backend)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in ("RandomBrightnessContrast", "HueSaturationValue", "RandomGamma", "GaussNoise")),
        *(
            (name, {"p": 0.7})
            for name in ("ColorJitter", "GaussianBlur", "ShiftScaleRotate", "Rotate", "CoarseDropout")
        ),
        ("ColorJitter", {"brightness": 0.9, "contrast": 0.9, "hue": 0.1}),
        ("GaussNoise", {"std_range": (0, 0.1), "mean_range": (-0.2, 0.1), "per_channel": False}),
        ("GaussianBlur", {"blur_limit": 4, "sigma_limit": 2}),
        ("Affine", {"scale": (0.3, 1.2), "balanced_scale": True, "translate_px": (-2, 5), "shear": (-30, 10)}),
        ("Affine", {"scale": (0.5, 2), "keep_ratio": True, "translate_percent": (-0.3, 0.1), "rotate": (0, 200)}),
        ("CoarseDropout", {"num_holes_range": (2, 6), "hole_height_range": (1, 30), "hole_width_range": (2, 4)}),
        *(("CoarseDropout", {"hole_height_range": (0.5, 0.9), "fill": fill}) for fill in ("random", "random_uniform")),
    ],
    ids=str,
)
def test_random_steps_match_in_distribution(name, arguments):
    ours, theirs = both(name, arguments, photo(16, 20)[None].repeat(1000, 0))
    assert_images_distributed_alike(*(images.permute(0, 3, 1, 2) for (images,) in (ours, theirs)))


@pytest.mark.parametrize("per_channel", [True, False])
def test_noise_is_shared_between_channels_if_asked(per_channel):
    arguments = {"std_range": (0.1, 0.1), "per_channel": per_channel}
    ours, theirs = both("GaussNoise", arguments, np.full((2, 30, 30, 3), 128, np.uint8))
    assert_distributed_alike(*(images.reshape(-1, 3).numpy() - 128.0 for (images,) in (ours, theirs)))


def test_holes_are_painted_with_a_colour():
    arguments = {"num_holes_range": (1, 5), "fill": (1, 2, 3)}
    for [images] in both("CoarseDropout", arguments, np.zeros((9, 20, 30, 3), np.uint8)):
        assert images.flatten(0, 2).unique(dim=0).tolist() == [[0, 0, 0], [1, 2, 3]]


def test_a_swapped_dataset_takes_them_over():
    steps = [A.Rotate((20, 20), border_mode=4, p=1), A.RandomGamma((90, 90), p=1), A.Normalize(0.5, 1)]
    assert_like_stock(Stored(A.Compose(steps), "array"), True, 1 / 255)


class Segments(data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.transform(image=MASKS[index % 2, :, :, None].repeat(3, 2), mask=MASKS[index % 2].copy())


def test_a_swapped_datasets_mask_gets_its_images_warps_and_holes():
    warps = A.OneOf([A.ShiftScaleRotate(interpolation=0, border_mode=4), A.Rotate(interpolation=0)], p=1)
    loader = gpufeed.DataLoader(Segments(A.Compose([A.RandomGamma(p=1e-9), warps, A.CoarseDropout(fill_mask=0)])), 40)
    (batch,) = loader
    assert torch.equal(batch["image"][..., 0], batch["mask"]) and len(batch["mask"].unique(dim=0)) > 35


@pytest.mark.parametrize(
    ("step", "form", "cause"),
    [
        (A.RandomBrightnessContrast(brightness_by_max=False), "rgb", "brightness_by_max"),
        (A.RandomGamma(), "floats", "8-bit"),
        (A.GaussNoise(noise_scale_factor=0.5), "rgb", "noise_scale_factor"),
        (A.GaussianBlur(3, 0), "rgb", "sigma"),
        (A.Rotate(interpolation=4), "rgb", "INTER_CUBIC"),
        (A.Affine(fill=(1, 2)), "rgb", "`fill`"),
        (A.Rotate((90, 90), interpolation=0), "rgb", "right angle"),
        (A.CoarseDropout(fill="inpaint_ns"), "rgb", "inpaint_ns"),
        (A.Sequential([A.Normalize(), A.GaussianBlur()], p=1), "rgb", "outside 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_argument_without_an_equal_is_refused(step, form, cause):
    with pytest.raises(NotRecognised, match=cause):
        translate_by_keyword(step, traced(FORMS[form]))


def test_another_release_is_not_taken_for_this_one(monkeypatch):
    monkeypatch.setattr(A, "__version__", "2.0.0")
    with pytest.raises(NotRecognised, match=r"albumentations 2\.0\.8 has it"):
        translate_by_keyword(A.GaussianBlur(), traced(RGB))
