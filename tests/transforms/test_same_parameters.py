"""Given the same parameters, each transform gives torchvision's or albumentations' result, by every kernel."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from gpufeed import transforms as T
from gpufeed.transforms import auto_augment
from tests.support.pixels import assert_alike, executed, geometry, jitter_turns, lowered, pictures, routes

DTYPES = [torch.uint8, torch.float32]
SIZES = [(21, 30), (90, 75), (1, 1), (2, 5)]

GEOMETRIC = [
    ("Resize", {"size": 17}),
    ("Resize", {"size": 40, "max_size": 47}),
    ("Resize", {"size": None, "max_size": 33}),
    ("Resize", {"size": (100, 13), "antialias": False}),
    *(("Resize", {"size": (14, 45), "interpolation": name}) for name in ("nearest", "nearest-exact", "bicubic")),
    ("Resize", {"size": (33, 19), "interpolation": v2.InterpolationMode.BICUBIC, "antialias": False}),
    ("CenterCrop", {"size": 12}),
    ("CenterCrop", {"size": (26, 15)}),
    ("Pad", {"padding": 2}),
    ("Pad", {"padding": (1, 3), "fill": 1}),
    ("RandomHorizontalFlip", {"p": 1}),
    ("RandomVerticalFlip", {"p": 1}),
    ("RandomVerticalFlip", {"p": 0}),
    ("ScaleJitter", {"target_size": (49, 57), "scale_range": (1, 1)}),
    ("ScaleJitter", {"target_size": (64, 31), "scale_range": (0.7, 0.7)}),
    ("RandomRotation", {"degrees": (25, 25)}),
    ("RandomRotation", {"degrees": (-70, -70), "interpolation": "bilinear", "fill": 1}),
    ("RandomRotation", {"degrees": (33, 33), "center": (4, 7), "fill": 1}),
    *(("RandomRotation", {"degrees": (angle, angle), "expand": True}) for angle in (0, 17, 90, 131, 180, -90)),
    ("RandomAffine", {"degrees": (12, 12), "scale": (1.3, 1.3), "shear": (9, 9, -14, -14)}),
    ("RandomAffine", {"degrees": (-40, -40), "shear": (20, 20), "center": (3, 2), "interpolation": "bilinear"}),
]
PHOTOMETRIC = [
    *(("ColorJitter", {name: (by, by)}) for name in ("brightness", "contrast", "saturation") for by in (0, 0.6, 1.7)),
    *(("ColorJitter", {"hue": (by, by)}) for by in (-0.5, -0.13, 0.02, 0.4)),
    ("Grayscale", {}),
    ("Grayscale", {"num_output_channels": 3}),
    ("RandomGrayscale", {"p": 1}),
    ("GaussianNoise", {"mean": 0.2, "sigma": 0}),
]
# torchvision cannot reflect further than an image is wide, and refuses boxes with these paddings.
REFLECTING = [
    ("Pad", {"padding": (1, 2, 3, 0), "padding_mode": "edge"}),
    ("Pad", {"padding": (4, 1, 0, 6), "padding_mode": "reflect"}),
    ("Pad", {"padding": (4, 1, 0, 6), "padding_mode": "symmetric"}),
    ("GaussianBlur", {"kernel_size": 5, "sigma": 1.2}),
    ("GaussianBlur", {"kernel_size": (9, 1), "sigma": (2, 2)}),
]


def inputs(sizes=SIZES, count=2):
    for dtype, channels, size in itertools.product(DTYPES, (1, 3), sizes):
        yield pictures(count, channels, *size, dtype)


def torchvisions(name, **arguments):
    """Older releases take no text for an interpolation."""
    if "interpolation" in arguments:
        arguments["interpolation"] = v2.InterpolationMode(arguments["interpolation"])
    return getattr(v2, name)(**arguments)


def check(steps, x, expected, within=1.0):
    usual = x.shape[2:] == SIZES[0] and (x.dtype, x.shape[1]) == (torch.uint8, 3)
    for route in routes(usual or (x.shape[2:] == SIZES[3] and (x.dtype, x.shape[1]) == (torch.float32, 1))):
        assert_alike(executed(steps, x, route), expected, within, f"{route}, {x.dtype} {list(x.shape)}")


@pytest.mark.parametrize(("name", "arguments"), GEOMETRIC + PHOTOMETRIC + REFLECTING, ids=str)
def test_pixels_are_torchvisions(name, arguments):
    for x in inputs(SIZES[:2] if (name, arguments) in REFLECTING else SIZES):
        steps, _ = lowered([getattr(T, name)(**arguments)], x)
        check(steps, x, torchvisions(name, **arguments)(x))


@pytest.mark.parametrize("name", ["Invert", "Solarize", "Posterize", "Autocontrast", "Equalize", "AdjustSharpness"])
def test_tone_steps_are_torchvisions(name):
    for x, route in itertools.product(inputs(SIZES[:1]), ["torch", "native"]):
        threshold = 100 if x.dtype == torch.uint8 else 0.4
        arguments = {"Solarize": [threshold], "Posterize": [3], "AdjustSharpness": [1.8]}.get(name, [])
        ours, theirs = (getattr(module, f"Random{name}")(*arguments, p=1) for module in (T, v2))
        assert_alike(executed(lowered([ours], x)[0], x, route), theirs(x), 0.1)


def boxes_of(xyxy, size):
    return tv_tensors.BoundingBoxes(torch.tensor(xyxy), format="XYXY", canvas_size=size)


def assert_same_boxes(after, theirs, sample=0):
    kept = ((theirs[:, 2:] - theirs[:, :2]) > 1e-3).all(dim=1)
    np.testing.assert_allclose(after.boxes.xyxy[after.boxes.owner == sample], theirs[kept], atol=0.01)


@pytest.mark.parametrize(("name", "arguments"), GEOMETRIC, ids=str)
def test_boxes_and_masks_are_torchvisions(name, arguments):
    xyxy = [[9.5, 6.25, 20.0, 15.0], [0.0, 0.0, 30.0, 21.0], [12.0, 2.0, 29.0, 12.5]]
    steps, after = lowered([getattr(T, name)(**arguments)], geometry(2, 21, 30, xyxy))
    theirs = torchvisions(name, **(arguments | {"fill": 0} if "fill" in arguments else arguments))
    assert_same_boxes(after, theirs(boxes_of(xyxy, (21, 30))), sample=1)
    masks = torch.randint(9, (2, 2, 21, 30), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    exact = arguments.get("interpolation") == "nearest-exact"  # which older releases ignore for a Mask
    expected = theirs(masks if exact else tv_tensors.Mask(masks))
    dtypes = [torch.uint8, torch.int32, torch.int64, torch.float64]
    for dtype, route in [(one, way) for one in dtypes for way in routes(one == torch.int64)]:
        ours = torch.stack(executed(steps, masks.to(dtype), route, "mask"))
        assert ours.dtype == dtype
        assert (ours != expected).float().mean() < 0.003, (dtype, route)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "nearest-exact"])
def test_random_resized_crop_of_the_drawn_window(interpolation, antialias):
    for x, size in itertools.product(inputs(), [(16, 11), (80, 70)]):
        steps, _ = lowered([T.RandomResizedCrop(size, interpolation=interpolation, antialias=antialias)], x)
        mode = v2.InterpolationMode(interpolation)
        windows = zip(x, steps[0].source.tolist(), strict=True)
        check(steps, x, [F.resized_crop(image, *window, size, mode, antialias) for image, window in windows])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_random_crop_of_the_drawn_window(mode):
    arguments = {"size": (28, 20), "padding": (2, 1), "pad_if_needed": True, "fill": 1, "padding_mode": mode}
    for x in inputs(SIZES[:2]):
        steps, _ = lowered([T.RandomCrop(**arguments)], x)
        padded = F.pad(x, v2.RandomCrop(**arguments).make_params([x])["padding"], 1, mode)
        check(steps, x, [F.crop(image, *at) for image, at in zip(padded, steps[1].source.tolist(), strict=True)], 0)


def test_random_affine_shifts_by_the_drawn_pixels():
    xyxy = [[9.5, 6.25, 20.0, 15.0]]
    for x in inputs(SIZES[:1]):
        arguments = {"degrees": (20, 20), "scale": (0.8, 0.8), "interpolation": "bilinear"}
        steps, after = lowered([T.RandomAffine(translate=(0.2, 0.3), **arguments)], geometry(2, 21, 30, xyxy))
        shifts = (steps[0].matrix @ [15, 10.5, 1] - [15, 10.5]).round().tolist()
        moves = [functools.partial(F.affine, angle=20, translate=by, scale=0.8, shear=[0, 0]) for by in shifts]
        bilinear = v2.InterpolationMode.BILINEAR
        check(steps, x, [move(image, interpolation=bilinear, fill=0) for move, image in zip(moves, x, strict=True)])
        for row, move in enumerate(moves):
            assert_same_boxes(after, move(boxes_of(xyxy, (21, 30))), row)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_random_perspective_of_the_drawn_corners(interpolation):
    xyxy, start = [[9.5, 6.25, 20.0, 15.0]], np.array([[0, 0, 1], [29, 0, 1], [29, 20, 1], [0, 20, 1]])
    steps, after = lowered([T.RandomPerspective(0.6, 1, interpolation, 1)], geometry(2, 21, 30, xyxy))
    ends = start @ steps[0].steps[0].matrix.transpose(0, 2, 1)
    moves = [
        functools.partial(F.perspective, startpoints=start[:, :2].tolist(), endpoints=end.round().tolist())
        for end in ends[:, :, :2] / ends[:, :, 2:]
    ]
    mode = v2.InterpolationMode(interpolation)
    for x in inputs(SIZES[:1]):
        if interpolation != "bicubic":
            expected = [move(image, interpolation=mode, fill=1) for move, image in zip(moves, x, strict=True)]
        elif x.dtype == torch.uint8:  # only Pillow has it
            pairs = zip(moves, map(F.to_pil_image, x), strict=True)
            expected = [F.pil_to_tensor(move(image, interpolation=mode, fill=1)) for move, image in pairs]
        else:
            continue
        for route in "torch", "native":
            assert_alike(executed(steps, x, route), expected, 0.3)
    for row, move in enumerate(moves):
        assert_same_boxes(after, move(boxes_of(xyxy, (21, 30))), row)


def test_iou_crop_keeps_the_boxes_whose_centres_are_in_its_window():
    xyxy = np.array([[5.0, 5, 45, 35], [50, 30, 78, 58], [30, 20, 50, 40]])
    (_, window), after = lowered([T.RandomIoUCrop()], geometry(40, 60, 80, xyxy))
    centres = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    for row, (top, left, height, width) in enumerate(window.source.tolist()):
        inside = torch.tensor(((centres > [left, top]) & (centres < [left + width, top + height])).all(axis=1))
        params = {"top": top, "left": left, "height": height, "width": width, "is_within_crop_area": inside}
        assert_same_boxes(after, v2.RandomIoUCrop().transform(boxes_of(xyxy, (60, 80)), params), row)
    assert 40 < len(after.boxes.owner) < 120


def test_color_jitter_in_the_drawn_order():
    adjust = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
    for x in inputs(SIZES[:2], count=8):
        steps, _ = lowered([T.ColorJitter(0.4, 0.4, 0.4, 0.2)], x)
        expected = list(x)
        for row, turns in enumerate(jitter_turns(steps, len(x))):
            for kind, amount in turns:
                expected[row] = adjust[kind](expected[row], amount)
        check(steps, x, expected)


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize(
    ("interpolation", "fill"), [("nearest", None), ("bilinear", None), ("nearest", 1), ("bilinear", 1)]
)
def test_all_fourteen_operations(name, interpolation, fill, monkeypatch):
    drawn, operate = [], auto_augment.operate
    monkeypatch.setattr(auto_augment, "operate", lambda *given: drawn.append(given[1:3]) or operate(*given))
    theirs, seen = torchvisions(name, interpolation=interpolation, fill=fill), set()
    for seed, x in enumerate(inputs([(21, 30), (1, 1)], count=20)):
        drawn.clear()
        steps, _ = lowered([getattr(T, name)(interpolation=interpolation, fill=fill)], x, seed)
        expected = list(x)
        for choice, strength in drawn:
            for row, image in enumerate(expected):
                operation = auto_augment.OPERATIONS[choice[row]]
                magnitudes, signed = theirs._AUGMENTATION_SPACE[operation]
                magnitudes = magnitudes(31, *x.shape[2:])
                magnitude = 0.0 if magnitudes is None else float(magnitudes[round(abs(strength[row]) * 30)])
                magnitude *= -1 if signed and strength[row] < 0 else 1
                expected[row] = theirs._apply_image_or_video_transform(
                    image, operation, magnitude, theirs.interpolation, theirs._fill
                )
                seen |= {operation} if image.shape[-1] > 1 else set()
        check(steps, x, expected)
    assert seen == set(theirs._AUGMENTATION_SPACE)


@pytest.mark.parametrize("policy", list(v2.AutoAugmentPolicy), ids=lambda policy: policy.value)
def test_auto_augment_gives_each_outcome_of_torchvisions_as_often(policy):
    x, theirs, outcomes = pictures(1, 3, 20, 27), v2.AutoAugment(policy), []
    for pair in auto_augment.learned_pairs(policy.value):
        images = [(x[0], 1 / 25)]
        for name, chance, number in pair:
            magnitudes = theirs._AUGMENTATION_SPACE[name][0](10, 20, 27)
            size = 0.0 if magnitudes is None else float(magnitudes[number])
            sizes = (size, -size) if theirs._AUGMENTATION_SPACE[name][1] else (size, size)
            operated = functools.partial(theirs._apply_image_or_video_transform, fill=theirs._fill)
            images = [(image, share * (1 - chance)) for image, share in images] + [
                (operated(image, name, by, v2.InterpolationMode.NEAREST), share * chance / 2)
                for image, share in images
                for by in sizes
            ]
        outcomes += images
    known = torch.stack([image for image, _ in outcomes]).flatten(1).float()
    x = x.expand(3000, -1, -1, -1)
    ours = torch.stack(executed(lowered([T.AutoAugment(policy)], x)[0], x, "native")).flatten(1).float()
    distances = torch.cdist(ours, known, p=1) / known.shape[1]
    assert distances.amin(1).max() <= 1
    expected = np.bincount(torch.cdist(known, known, p=1).argmin(1), [share for _, share in outcomes], len(known))
    assert np.abs(np.bincount(distances.argmin(1), minlength=len(known)) / len(x) - expected).max() < 0.02


def test_erasing_paints_the_drawn_rectangle():
    for x in inputs():
        value = (1, 0, 1)[: x.shape[1]]
        steps, _ = lowered([T.RandomErasing(0.8, value=value)], x)
        paint = torch.tensor(value)[:, None, None]
        check(steps, x, [F.erase(image, *at, paint) for image, at in zip(x, steps[0].area.tolist(), strict=True)], 0)


def test_normalize_scales_eight_bits_first():
    for x, (mean, std) in itertools.product(inputs(), [((0.4, 0.5, 0.6), (0.2, 0.3, 0.25)), ((0.5,), (0.2, 0.3, 0.4))]):
        mean, std = mean[: x.shape[1]], std[: x.shape[1]]
        expected = F.normalize(F.to_dtype(x, torch.float32, scale=True), mean, std)
        check(lowered([T.Normalize(mean, std)], x)[0], x, expected, 1e-3)


def test_letterbox_is_a_resize_and_an_even_pad():
    for x in inputs([(20, 30)]):
        steps, after = lowered([T.Letterbox((45, 48), fill=1)], geometry(2, 20, 30, [[5, 5, 10, 15]]))
        check(steps, x, F.pad(F.resize(x, [32, 48]), [0, 6, 0, 7], 1))
        np.testing.assert_allclose(after.boxes.xyxy[0], [8, 14, 16, 30])


def with_albumentations(transform, x):
    images = [transform(image=image.permute(1, 2, 0).contiguous().numpy())["image"] for image in x]
    return [torch.from_numpy(image.copy()).permute(2, 0, 1) for image in images]


@pytest.mark.parametrize("size", [3, 7, 13])
def test_blur_is_albumentations(size):
    library = pytest.importorskip("albumentations")
    for x in inputs():
        check(
            lowered([T.Blur((size, size), p=1)], x)[0], x, with_albumentations(library.Blur((size, size), p=1), x), 0.1
        )


@pytest.mark.parametrize(
    ("size", "angle", "direction"), [(3, 0, 0), (5, 50, 0), (7, 160, 0.4), (9, 20, 0), (11, 290, -1)]
)
def test_motion_blur_is_albumentations(size, angle, direction):
    library = pytest.importorskip("albumentations")
    arguments = (size, size), False, (angle, angle), (direction, direction), 1
    for x in inputs():
        check(lowered([T.MotionBlur(*arguments)], x)[0], x, with_albumentations(library.MotionBlur(*arguments), x), 0.2)


@pytest.mark.parametrize("transform", [T.Blur((3, 13), p=0.8), T.MotionBlur(9, p=0.8), T.GaussianBlur(5)], ids=str)
def test_each_sample_gets_its_own_blur(transform):
    for x in inputs(count=6):
        steps, _ = lowered([transform], x)
        check(steps, x, executed(steps, x, "torch singly"), 0.01)


def test_rotate90_is_albumentations():
    library = pytest.importorskip("albumentations")
    turn_boxes = library.augmentations.geometric.functional.bboxes_rot90
    for x in inputs([(6, 6), (5, 8), (1, 1)], count=24):
        sides = np.array(x.shape[:1:-1] * 2)
        steps, after = lowered([T.RandomRotate90()], geometry(24, *x.shape[2:], [[0.1, 0.2, 0.5, 0.9] * sides]))
        turns = 2 * steps[0].horizontal + steps[0].transpose
        assert set(turns) == {0, 1, 2, 3}
        check(steps, x, [image.rot90(int(turn), (1, 2)) for image, turn in zip(x, turns, strict=True)], 0)
        expected = [turn_boxes(np.array([[0.1, 0.2, 0.5, 0.9]]), turn)[0] for turn in turns]
        np.testing.assert_allclose(after.boxes.xyxy, expected * after.sizes[:, [1, 0, 1, 0]], atol=0.01)
