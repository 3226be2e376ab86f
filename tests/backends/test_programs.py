"""Whole programs: fused or not, on every backend."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

from gpufeed import transforms as T
from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Convert, Flip, HostCall, Mix, Window
from gpufeed.primitives.base import for_field
from gpufeed.primitives.fusion import fuse
from gpufeed.runtime.mixing import mix_labels
from tests.support.pixels import ROUTES, assert_alike, executed, geometry, lowered, pictures, routes, run
from tests.support.programs import CURVES, PAINTS, WARPS

FUSABLE = [
    T.Resize((19, 23)),
    T.Resize(31, "bicubic"),
    T.Resize((24, 15), antialias=False),
    T.Resize((18, 18), "nearest"),
    T.CenterCrop((13, 16)),
    T.RandomCrop(12, pad_if_needed=True),
    T.RandomResizedCrop((17, 20)),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomRotate90(),
    T.Normalize([0.4], [0.9]),
]


def test_fused_programs_equal_unfused_ones():
    rng, saved = random.Random(0), 0
    for seed in range(200):
        x, chain = pictures(4, 3, 26, 26, seed=seed), rng.choices(FUSABLE, k=rng.randint(2, 5))
        batch = geometry(4, 26, 26, from_files=seed % 2 == 0)
        steps = lowered(chain, batch, seed)[0]
        for kind, last, within in [("image", [Convert()], 0.3), ("mask", [], 0)]:
            program = for_field([*steps, *last], kind)
            saved += len(program) - len(fuse(program))
            assert_alike(executed(fuse(program), x), executed(program, x), within, f"{kind}: {list(map(str, chain))}")
    assert saved > 200


def test_flip_resize_crop_and_normalize_become_three_steps():
    chain = [
        T.RandomHorizontalFlip(),
        T.Resize(16),
        T.Normalize([0.5], [0.2]),
        T.CenterCrop(12),
        T.RandomVerticalFlip(),
    ]
    fused = fuse([*lowered(chain, geometry(2, 30, 40))[0], Convert(torch.float16)])
    assert [type(step) for step in fused] == [Window, Flip, Convert]


def test_two_resamplings_stay_apart():
    assert len(fuse(lowered([T.Resize(8), T.Resize(32)], geometry(2, 30, 40))[0])) == 2


EVERY_KERNEL = [
    T.RandomCrop(14, padding=2, fill=(1, 0, 1)),
    T.RandomCrop(14, padding=2, padding_mode="reflect"),
    T.Resize((20, 9)),
    T.RandomResizedCrop(12),
    T.RandomResizedCrop(12, interpolation="bicubic"),
    T.RandomResizedCrop(12, interpolation="nearest"),
    T.Letterbox((20, 30), fill=1),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomRotate90(),
    T.RandomRotation(30, "bilinear"),
    T.RandomAffine(10, (0.1, 0.1), fill=1),
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.RandomGrayscale(0.5),
    T.GaussianBlur(5),
    T.Blur(),
    T.MotionBlur(),
    T.RandomErasing(),
    T.TrivialAugmentWide(),
    T.RandAugment(),
    T.RandomChoice([T.RandomVerticalFlip(), T.RandomApply([T.Grayscale(3)])]),
    T.Normalize([0.1, 0.2, 0.3], [0.5]),
]


def test_random_programs_agree_on_every_route():
    rng = random.Random(1)
    for seed in range(60):
        chain = [step for step in rng.choices(EVERY_KERNEL[:-4], k=2) if not isinstance(step, T.RandomCrop)]
        chain = [rng.choice(EVERY_KERNEL), *chain]
        x = pictures(5, 3, 16, 16, [torch.uint8, torch.float32][seed % 2], seed)
        steps = lowered(chain, x, seed)[0]
        expected = executed(steps, x, "torch singly")
        for route in routes(seed < 6):
            assert_alike(executed(steps, x, route), expected, 1, f"{route}: {list(map(str, chain))}")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize(
    "transform",
    [
        *EVERY_KERNEL,
        *WARPS,
        *PAINTS,
        *CURVES,
        T.GaussianNoise(),
        T.RandomErasing(value="random"),
        T.MixUp(),
        T.CutMix(),
    ],
    ids=str,
)
def test_a_device_runs_no_more_operations_for_more_samples(transform, dtype):
    """The meta device holds no values, so anything that would wait for a GPU fails here."""
    counts = []
    for count in (300, 900):
        x = torch.empty(count, 3, 16, 16, dtype=dtype, device="meta")
        steps, after = lowered([transform], x)
        with Operations() as operations:
            result = run(for_field(steps, "image"), ImageBatch.of(x)).tensor()
        assert (result.device.type, result.shape) == ("meta", (count, after.channels, *after.sizes[0]))
        counts.append(len(operations.names))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_last_step_casts_and_lays_out(dtype, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for size, (mean, std) in itertools.product([(5, 7), (1, 1)], [(None, None), ((0.1, 0.5, 0.9), (0.3,))]):
        x = pictures(2, 3, *size)
        expected = x / 255 if mean is None else v2.functional.normalize(x / 255, mean, std)
        step = Convert(dtype, mean, std, channels_last=channels_last)
        for backend in dict.fromkeys(route.split()[0] for route in ROUTES):
            result = run([step], ImageBatch.of(x), backend, interleaved=channels_last).tensor()
            assert result.is_contiguous(memory_format=layout)
            torch.testing.assert_close(result, expected.to(dtype))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "nearest-exact"])
def test_thin_and_tied_resizes_are_pillows(interpolation):
    """torch's own resize is wrong for one column, and its nearest pixel is not Pillow's at a tie."""
    filter_ = getattr(Image.Resampling, interpolation.removesuffix("-exact").upper())
    sizes = [(1, 1), (9, 1), (1, 9), (30, 64), (45, 20), (80, 96)]
    for before, after in itertools.permutations(sizes, 2):
        x = pictures(2, 3, *before)
        resized = [v2.functional.to_pil_image(image).resize(after[::-1], filter_) for image in x]
        steps = lowered([T.Resize(after, interpolation)], geometry(2, *before, from_files=True))[0]
        for route in routes(max(*before, *after) < 10 or (before, after) == ((30, 64), (45, 20))):
            within = 0 if "nearest" in interpolation else 1
            assert_alike(
                executed(steps, x, route), map(v2.functional.pil_to_tensor, resized), within, f"{before} {after}"
            )


def test_a_nan_in_a_map_reaches_its_neighbours_only():
    x = pictures(3, 2, 24, 24, torch.float32)
    x[:, 0, 12, 12] = torch.nan
    steps = lowered([T.RandomResizedCrop(16, scale=(0.7, 1))], x)[0]
    for route in ROUTES:
        for sample in executed(steps, x, route, "map"):
            assert 0 < sample[0].isnan().sum() <= 9
            assert not sample[1].isnan().any()


@pytest.mark.parametrize(("dtype", "value", "fill"), [(torch.int64, 2**40 + 1, 2**31 - 1), (torch.float64, 0.1, -0.3)])
def test_wide_masks_keep_their_values_and_their_fill(dtype, value, fill):
    x = torch.full((3, 1, 12, 12), value, dtype=dtype)
    steps = lowered([T.RandomResizedCrop(9), T.Pad(1), T.RandomRotation((20, 40), "bilinear")], x)[0]
    for route in ROUTES:
        assert set(torch.stack(executed(steps, x, route, "mask", fill)).unique().tolist()) == {value, fill}


def test_labels_mix_on_a_device_without_being_read():
    labels, step = torch.tensor([2, 0, 1]), Mix(0.25, 4)
    assert mix_labels(step, labels.to("meta")).shape == (3, 4)
    torch.testing.assert_close(mix_labels(step, labels), v2.MixUp(num_classes=4)._mixup_label(labels, lam=0.25))


def test_host_calls_of_a_ragged_batch_are_shared_out_together():
    shared = []

    class Sharing(Workspace):
        def map(self, function, rows):
            shared.append(len(rows))
            return super().map(function, rows)

    images = ImageBatch.packed(torch.zeros(120, dtype=torch.uint8), np.array([[4, 2], [4, 3], [4, 5]]), 3, True)
    result = run([HostCall(lambda pixels, key: pixels + key, np.arange(3))], images, workspace=Sharing()).tensors()
    assert shared == [3]
    assert [(image.shape[2], image.unique().item()) for image in result] == [(2, 0), (3, 1), (5, 2)]
