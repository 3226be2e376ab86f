"""Parameters are distributed as torchvision's and albumentations' are."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import tv_tensors
from torchvision.transforms import v2

from gpufeed import transforms as T
from gpufeed.transforms import auto_augment
from tests.support.distributions import UNLIKELY, assert_distributed_alike, assert_shares
from tests.support.pixels import ROUTES, executed, geometry, jitter_turns, lowered

COUNT, HEIGHT, WIDTH = 1000, 60, 90


def ours(transform, height=HEIGHT, width=WIDTH, boxes=None):
    return lowered([transform], geometry(COUNT, height, width, boxes))[0]


def theirs(transform, keys, height=HEIGHT, width=WIDTH, others=(), default=None):
    torch.manual_seed(0)
    sample = [torch.empty(3, height, width), *others]
    drawn = [transform.make_params(sample) or default for _ in range(COUNT)]
    return np.array([np.hstack([params[key] for key in keys]) for params in drawn], float)


RECTANGLE = ("top", "left", "height", "width")


@pytest.mark.parametrize("size", [(60, 90), (10, 200), (200, 10), (3, 4)])
@pytest.mark.parametrize("arguments", [{}, {"scale": (0.7, 1), "ratio": (0.5, 0.9)}], ids=str)
def test_random_resized_crop(size, arguments):
    (window,) = ours(T.RandomResizedCrop(8, **arguments), *size)
    assert_distributed_alike(window.source, theirs(v2.RandomResizedCrop(8, **arguments), RECTANGLE, *size))


@pytest.mark.parametrize(
    "arguments", [{"size": (58, 87)}, {"size": (64, 90), "padding": (2, 1), "pad_if_needed": True}]
)
def test_random_crop(arguments):
    assert_distributed_alike(ours(T.RandomCrop(**arguments))[-1].source, theirs(v2.RandomCrop(**arguments), RECTANGLE))


def test_random_iou_crop():
    xyxy = [[5.0, 5, 45, 35], [50, 30, 88, 58]]
    boxes = tv_tensors.BoundingBoxes(xyxy, format="XYXY", canvas_size=(HEIGHT, WIDTH))
    whole = dict(zip(RECTANGLE, (0, 0, HEIGHT, WIDTH), strict=True))
    arguments = {"sampler_options": [0.1, 0.4, 0.7, 1.0], "trials": 3}
    expected = theirs(v2.RandomIoUCrop(**arguments), RECTANGLE, others=[boxes], default=whole)
    assert_distributed_alike(ours(T.RandomIoUCrop(**arguments), boxes=xyxy)[1].source, expected)


def test_random_erasing():
    expected = theirs(v2.RandomErasing(), "ijhw")
    assert_distributed_alike(ours(T.RandomErasing(p=1))[0].area, expected[expected[:, 2] < HEIGHT])


def test_scale_jitter():
    assert_distributed_alike(ours(T.ScaleJitter((70, 50)))[0].scaled, theirs(v2.ScaleJitter((70, 50)), ["size"]))


def test_random_rotation():
    matrix = ours(T.RandomRotation((-20, 70)))[0].matrix
    angles = np.degrees(np.arctan2(matrix[:, 0, 1], matrix[:, 0, 0]))
    assert_distributed_alike(angles, theirs(v2.RandomRotation((-20, 70)), ["angle"]))


@pytest.mark.parametrize("shear", [None, 15, (-5, 20, 0, 10)])
def test_random_affine(shear):
    arguments = {"degrees": 30, "translate": (0.1, 0.05), "scale": (0.7, 1.2), "shear": shear}
    drawn = theirs(v2.RandomAffine(**arguments), ["angle", "translate", "scale", "shear"])
    forward = v2.functional._geometry._get_inverse_affine_matrix
    expected = [forward([45, 30], angle, [x, y], scale, slant, inverted=False) for angle, x, y, scale, *slant in drawn]
    assert_distributed_alike(ours(T.RandomAffine(**arguments))[0].matrix, expected)


@pytest.mark.parametrize("scale", [0.1, 0.7])
def test_random_perspective(scale):
    back = np.linalg.inv(ours(T.RandomPerspective(scale, 1))[0].steps[0].matrix).reshape(-1, 9)
    expected = theirs(v2.RandomPerspective(scale), ["coefficients"])
    assert_distributed_alike((back[:, :8] / back[:, 8:]).round(5), expected.round(5))


def test_gaussian_blur():
    taps = ours(T.GaussianBlur(3, (0.5, 2)))[0].vertical
    sigma = np.sqrt(0.5 / np.log(taps[:, 1] / taps[:, 0]))
    assert_distributed_alike(sigma, theirs(v2.GaussianBlur(3, (0.5, 2)), ["sigma"])[:, 0])


def test_color_jitter():
    drawn = jitter_turns(ours(T.ColorJitter(0.4, (0.5, 0.7), 1.5, 0.1)), COUNT)
    amounts, turns = np.array([sorted(sample) for sample in drawn])[:, :, 1], np.array(drawn)[:, :, 0]
    keys = [f"{name}_factor" for name in ("brightness", "contrast", "saturation", "hue")]
    assert_distributed_alike(amounts, theirs(v2.ColorJitter(0.4, (0.5, 0.7), 1.5, 0.1), keys))
    assert_shares(np.unique(turns, axis=0, return_counts=True)[1], [1] * 24)


@pytest.mark.parametrize(
    ("transform", "happened"),
    [
        (T.RandomHorizontalFlip(0.3), lambda steps: steps[0].horizontal),
        (T.RandomVerticalFlip(0.3), lambda steps: steps[0].vertical),
        (T.RandomRotate90(0.6), lambda steps: steps[0].transpose),
        (T.RandomGrayscale(0.3), lambda steps: steps[0].chosen),
        (T.RandomErasing(0.3), lambda steps: steps[0].area[:, 2] > 0),
        (T.RandomEqualize(0.3), lambda steps: steps[0].chosen),
        (T.Blur(p=0.3), lambda steps: steps[0].chosen),
        (T.MotionBlur(p=0.3), lambda steps: steps[0].chosen),
        (T.RandomApply([T.Pad(1)], 0.3), lambda steps: steps[1].chosen),
        (T.RandomChoice([T.Pad(1), T.Pad(2), T.Pad(3)], [0, 3, 7]), lambda steps: steps[1].chosen),
    ],
    ids=lambda value: getattr(value, "tag", ""),
)
def test_probabilities(transform, happened):
    assert stats.binomtest(int(happened(ours(transform)).sum()), COUNT, 0.3).pvalue > UNLIKELY


def test_steps_draw_independently_of_each_other_and_of_their_container():
    flip = T.RandomHorizontalFlip()
    first, second, _, inside = lowered([flip, flip, T.RandomApply([flip])], geometry(COUNT, 4, 4))[0]
    assert_shares(np.bincount(first.horizontal + 2 * second.horizontal + 4 * inside.chosen), [1] * 8)
    assert_shares(np.bincount(inside.steps[0].horizontal + 2 * first.horizontal[inside.chosen]), [1] * 4)


def test_trivial_augment(monkeypatch):
    drawn = []
    monkeypatch.setattr(auto_augment, "operate", lambda *given: drawn.extend(given[1:3]) or [])
    ours(T.TrivialAugmentWide(num_magnitude_bins=4))
    assert_shares(np.bincount(drawn[0]), [1] * 14)
    assert_shares(np.unique(drawn[1], return_counts=True)[1], [1, 1, 1, 2, 1, 1, 1])


@pytest.mark.parametrize(("name", "key"), [("MixUp", "lam"), ("CutMix", "lam_adjusted")])
def test_mixing_shares(name, key):
    transform, batch = getattr(T, name)(alpha=0.6), geometry(2, HEIGHT, WIDTH, classes=3)
    shares = [lowered([transform], batch, seed)[0][-1].share for seed in range(600)]
    assert_distributed_alike(shares, theirs(getattr(v2, name)(alpha=0.6, num_classes=3), [key]))


def test_blur_kernels():
    library = pytest.importorskip("albumentations")

    def describe(kernel):
        places = np.argwhere(kernel) - len(kernel) // 2
        return [len(places), *places.mean(axis=0), *np.ptp(places, axis=0)]

    motion = library.MotionBlur()
    motion.set_random_seed(0)
    expected = [describe(motion.get_params()["kernel"]) for _ in range(COUNT)]
    assert_distributed_alike(list(map(describe, ours(T.MotionBlur(p=1))[0].steps[0].support)), expected)
    sizes, counts = np.unique(ours(T.Blur(p=1))[0].steps[0].support.sum(axis=(1, 2)), return_counts=True)
    assert sizes.tolist() == [9, 25, 49]
    assert_shares(counts, [1, 1, 1])


@pytest.mark.parametrize("route", ROUTES)
def test_noise(route):
    torch.manual_seed(0)
    grey = torch.full((4, 3, 12, 12), 0.8)
    for x, arguments in [(grey, (0.1, 0.2)), (grey, (0, 0.5, False)), ((grey * 255).byte(), (-0.1, 0.3))]:
        noisy = torch.stack(executed(lowered([T.GaussianNoise(*arguments)], x)[0], x, route))
        assert_distributed_alike(noisy.flatten().numpy(), v2.GaussianNoise(*arguments)(x).flatten().numpy())
        assert not torch.equal(noisy[0], noisy[1])
    erased = torch.stack(executed(lowered([T.RandomErasing(1, (0.3, 0.4), value="random")], grey)[0], grey, route))
    assert 0.25 < (erased != grey).float().mean() < 0.45
    assert stats.kstest(erased[erased != grey].numpy(), "norm").pvalue > UNLIKELY
