"""The fused backends against the torch backend, on random programs over images that lie among guard values."""

import random

import numpy as np
import pytest
import torch

from gpufeed import primitives
from gpufeed import transforms as T
from gpufeed.backends.base import Workspace, room_for, run_steps
from gpufeed.backends.choice import BACKENDS, led_by
from gpufeed.backends.images import ImageBatch
from gpufeed.primitives import Convert, Geometry, Window
from gpufeed.primitives.base import for_field
from gpufeed.primitives.fusion import fuse
from tests.support.pixels import FUSED, levels, lowered, pictures, run

GUARD = 64
SIDES = [1, 1, 2, 3, 7, 8, 9, 16, 23, 33, 41]
GEOMETRIC = [
    *(T.Resize(size, filter_) for size in ((1, 1), (5, 37), 19) for filter_ in ("bilinear", "bicubic", "nearest")),
    *(T.Resize((11, 9), filter_, antialias=False) for filter_ in ("bilinear", "bicubic", "nearest-exact")),
    *(T.Pad((2, 0, 11, 5), 1, mode) for mode in ("constant", "edge", "reflect", "symmetric")),
    *(T.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 9, filter_, fill=1) for filter_ in ("nearest", "bilinear")),
    *[T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomRotate90()] * 2,
    T.RandomResizedCrop((13, 17)),
    T.RandomCrop(9, 2, pad_if_needed=True, padding_mode="reflect"),
    T.CenterCrop((6, 12)),
    T.Letterbox(14, fill=1),
    T.RandomRotation(50, "bilinear", expand=True),
    T.RandomChoice([T.Pad(3), T.Resize((4, 21)), T.RandomApply([T.RandomRotate90(), T.CenterCrop(3)])]),
]
ANY_CHANNELS = [
    T.GaussianBlur((3, 7)),
    T.Blur((3, 9), p=0.8),
    T.MotionBlur(p=0.8),
    T.GaussianNoise(),
    T.RandomErasing(0.8),
]
COLOUR = [T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.ColorJitter(contrast=0.5), T.RandomGrayscale(0.5), T.Grayscale(3)]
# A threshold turns a difference in the last bit into a large one, so these only ever come first.
SENSITIVE = [T.TrivialAugmentWide(), T.TrivialAugmentWide(interpolation="bilinear", fill=1), T.Grayscale()]


def guarded(images, guard, interleaved, rng):
    """The images in one or two buffers, each between guard values, which must never show in a result."""
    homes, buffers = np.array([rng.randrange(2) for _ in images]), [[images[0].new_full((GUARD,), guard)] for _ in "ab"]
    offsets = []
    for image, home in zip(images, homes, strict=True):
        offsets.append(sum(map(len, buffers[home])))
        buffers[home] += [(image.permute(1, 2, 0) if interleaved else image).flatten(), buffers[home][0]]
    sizes, channels = np.array([image.shape[1:] for image in images]), len(images[0])
    strides = ImageBatch.packed(images[0], sizes, channels, interleaved).strides
    return ImageBatch(tuple(map(torch.cat, buffers)), homes, np.array(offsets), sizes, strides, channels)


def run_guarded(steps, images, backend, interleaved):
    """The results, after checking that nothing was written beside them."""
    like = room_for(steps, images, Workspace(), interleaved)
    memory = like.buffers[0].new_full((len(like.buffers[0]) + 2 * GUARD,), 77)
    out = ImageBatch.packed(memory[GUARD:-GUARD], like.sizes, like.channels, interleaved)
    run_steps(led_by(BACKENDS[backend]), steps, images, out, Workspace())
    assert memory[:GUARD].eq(77).all() and memory[-GUARD:].eq(77).all()
    return out.tensors()


def random_case(seed):
    rng = random.Random(seed)
    kind = rng.choice(["image"] * 4 + ["map", "mask"])
    channels = rng.choice([1, 3, 3, 3, 2, 4, 5, 20]) if kind != "map" else rng.randint(1, 20)
    dtypes = {"image": [torch.uint8, torch.float32], "map": [torch.float32], "mask": [torch.uint8, torch.int32]}
    dtype = rng.choice(dtypes[kind])
    sizes = [(rng.choice(SIDES), rng.choice(SIDES)) for _ in range(3)]
    sizes[0] = rng.choice([sizes[0], (3, 90), (70, 5)])
    images = [pictures(1, channels, *size, torch.float32, seed)[0] for size in sizes]
    images = [image if dtype == torch.float32 else (image * 255).to(dtype) for image in images]
    coloured = kind == "image" and channels in (1, 3)
    chain = [rng.choice(SENSITIVE)] if coloured and rng.random() < 0.4 else []
    chain += rng.choices(GEOMETRIC + ANY_CHANNELS * 2 + COLOUR * 3 * coloured, k=rng.randint(1, 4))
    if rng.random() < 0.3:
        chain += [T.Normalize([0.4], [0.9]), *rng.choices([*GEOMETRIC, T.RandomErasing(1, value="random")], k=1)]
    batch = Geometry(np.array(sizes), channels, dtype == torch.uint8, from_files=rng.random() < 0.5)
    last = Convert(torch.int64, scaling="none") if kind == "mask" else Convert()
    steps = [*for_field(lowered(chain, batch, seed)[0], kind, 5), last]
    return (
        images,
        fuse(steps) if rng.random() < 0.7 else steps,
        f"{kind} {dtype} {channels} {sizes} {[*map(str, chain)]}",
    )


@pytest.mark.parametrize(("backend", "count"), [("torch", 60), ("native", 600), ("triton", 40)])
def test_random_programs_agree_and_stay_inside_their_images(backend, count):
    for seed in range(count):
        images, steps, note = random_case(seed)
        rng, layout = random.Random(seed), seed % 2 == 0
        expected = run_guarded(steps, guarded(images, 0, not layout, rng), "torch", False)
        guard = torch.nan if images[0].is_floating_point() else 255
        found = run_guarded(steps, guarded(images, guard, layout, rng), backend, seed % 3 == 0)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == theirs.dtype
            within = max(0.25, 3 / ours.numel()) if ours.is_floating_point() else 0
            assert levels(ours, theirs) <= min(within, 2), f"{seed}: {note}"


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_steep_reduction_reads_every_pixel(backend, interpolation):
    for size, after in [((150, 3), (5, 3)), ((2, 70), (2, 2)), ((60, 70), (6, 5))]:
        images = ImageBatch.of(pictures(1, 3, *size))
        steps = lowered([T.Resize(after, interpolation)], images.geometry)[0]
        assert levels(run(steps, images, backend).tensor(), run(steps, images).tensor()) <= 0.5


@pytest.mark.parametrize("backend", BACKENDS)
def test_offsets_beyond_32_bits_are_read(backend):
    memory, x = torch.empty(2**32 + 4096, dtype=torch.uint8), pictures(1, 3, 9, 11)  # only its last page is touched
    memory[-x.numel() :] = x.flatten()
    near = ImageBatch.of(x)
    far = ImageBatch((memory,), near.homes, near.offsets + len(memory) - x.numel(), near.sizes, near.strides, 3)
    steps = lowered([T.RandomHorizontalFlip(1), T.Resize((5, 6))], near.geometry)[0]
    assert torch.equal(run(steps, far, backend).tensor(), run(steps, near, backend).tensor())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [[-1, 0, 4, 4], [0, 5, 4, 4], [0, 0, 9, 4], [2, 2, 0, 1]])
@pytest.mark.parametrize("first", [[], [primitives.Hue(np.zeros(1))]])
def test_a_window_outside_its_image_is_refused(backend, window, first):
    with pytest.raises(ValueError, match="outside its image"):
        run([*first, Window.cropping(np.array([window]))], ImageBatch.of(pictures(1, 3, 8, 8)), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("order", [(2, 1, 0), (1, 0, 2), (1,), (0, 0, 0)])
def test_channels_are_picked_before_and_after_other_steps(backend, order):
    x = pictures(2, 3, 12, 15).contiguous(memory_format=torch.channels_last)
    resize, pick = lowered([T.Resize((9, 20))], x)[0][0], primitives.Reorder(order)
    expected = run([resize], ImageBatch.of(x)).tensor()[:, list(order)]
    for steps in ([pick, resize], [resize, pick]):
        assert levels(run(steps, ImageBatch.of(x), backend).tensor(), expected) <= 0.05


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_round_as_torch_rounds_them(backend, dtype):
    scales = 2.0 ** torch.arange(-28, 20)[:, None]
    values = torch.randn(48, 64, generator=torch.Generator().manual_seed(0)) * scales
    values[0, :8] = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 65519, 65520, 1 + 2**-11, 1 + 2**-8])
    found = run([Convert(dtype)], ImageBatch.of(values[None, None]), backend).tensor()
    torch.testing.assert_close(found[0, 0], values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_gpus_noise_is_normal_and_depends_on_each_samples_own_key(backend):
    from scipy import stats

    gpu_like, images = Workspace(torch.device("cpu", 0)), ImageBatch.of(torch.zeros(4, 3, 40, 50))
    step = lowered([T.GaussianNoise(0, 1, clip=False)], images.geometry)[0][-1]
    noise = run([step], images, backend, gpu_like).tensor()
    assert stats.kstest(noise.flatten().numpy(), "norm").pvalue > 1e-3
    neighbours = torch.stack([noise[0], noise[1], noise[0].roll(1, 0), noise[0].roll(1, 1), noise[0].roll(1, 2)])
    assert (neighbours.flatten(1).corrcoef() - torch.eye(5)).abs().max() < 0.05
    alone = run([step.take(slice(2, 3))], images.take(slice(2, 3)), "torch", gpu_like).tensor()
    torch.testing.assert_close(alone[0], noise[2], atol=1e-3, rtol=0)
