"""The fused backends against the torch backend, on random programs over images that lie among guard values."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

from gpufeed import primitives
from gpufeed import transforms as T
from gpufeed.backends.base import room_for
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.native.backend import NativeBackend
from gpufeed.backends.running import Runner
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Convert, Window
from gpufeed.primitives.base import for_field
from tests.support.pixels import FUSED, ON_THE_CPU, levels, lowered, needs_the_interpreter, only, pictures, run
from tests.support.programs import CURVES, GUARD, PAINTS, WARPS, guarded, random_case


def run_guarded(steps, images, backend, interleaved):
    """The results, after checking that nothing was written beside them."""
    like = room_for(steps, images, Workspace(), interleaved)
    memory = like.buffers[0].new_full((len(like.buffers[0]) + 2 * GUARD,), 77)
    out = ImageBatch.packed(memory[GUARD:-GUARD], like.sizes, like.channels, interleaved)
    Runner(only(backend)).run(steps, images, out, Workspace())
    assert memory[:GUARD].eq(77).all() and memory[-GUARD:].eq(77).all()
    return out.tensors()


@pytest.mark.parametrize(
    ("backend", "count"), [("torch", 60), ("native", 600), pytest.param("triton", 30, marks=needs_the_interpreter)]
)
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


@pytest.mark.parametrize("interleaved", [False, True])
def test_small_images_that_are_only_converted_keep_their_places(interleaved):
    whole = pictures(5, 3, 9, 14)
    last = whole.contiguous(memory_format=torch.channels_last)
    views = whole, last, whole[:, :, 2:7], whole[..., 3:9], last[..., ::2], whole.transpose(2, 3), whole[..., :1]
    for view in views:
        images, steps = ImageBatch.of(view), [Convert(torch.float32)]
        out = room_for(steps, images, Workspace(), interleaved)
        NativeBackend().run(steps, images, out, Workspace())
        assert torch.equal(out.tensor(), view / 255)


def test_a_large_batch_is_stored_as_a_small_one_is(monkeypatch):
    cases = [random_case(seed)[:2] for seed in range(60)]
    cases = [(guarded(images, 0, True, random.Random(0)), steps) for images, steps in cases]
    expected = [run_guarded(steps, images, "native", False) for images, steps in cases]
    monkeypatch.setattr("gpufeed.backends.native.backend._LARGE", 0)
    found = [run_guarded(steps, images, "native", False) for images, steps in cases]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert sum(images[0].dtype == torch.float32 for images in found) > 20


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("step", WARPS + PAINTS + CURVES, ids=lambda step: step.tag)
def test_each_warp_paint_and_curve_agrees_by_itself(backend, step):
    """Few random programs can run on Triton's interpreter."""
    cases = [("image", torch.uint8), ("image", torch.float32), ("mask", torch.int32)]
    for kind, dtype in cases if backend == "native" else [cases[0], cases[1 + (step in PAINTS[:1] + WARPS[::2])]]:
        image = pictures(1, 3, 9, 14, torch.float32 if dtype == torch.float32 else torch.uint8).to(dtype)
        steps = for_field(lowered([step], image)[0], kind, -5)
        images = guarded(list(image), 255, True, random.Random(0))
        (ours,), (theirs,) = (run_guarded(steps, images, name, False) for name in (backend, "torch"))
        assert levels(ours, theirs) <= 0.05 * (kind == "image"), dtype


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_steep_reduction_reads_every_pixel(backend, interpolation):
    for size, after in [((150, 3), (5, 3)), ((2, 70), (2, 2)), ((60, 70), (6, 5))]:
        images = ImageBatch.of(pictures(1, 3, *size))
        steps = lowered([T.Resize(after, interpolation)], images.geometry)[0]
        assert levels(run(steps, images, backend).tensor(), run(steps, images).tensor()) <= 0.5


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_offsets_beyond_32_bits_are_read(backend):
    memory, x = torch.empty(2**32 + 4096, dtype=torch.uint8), pictures(1, 3, 9, 11)  # only its last page is touched
    memory[-x.numel() :] = x.flatten()
    near = ImageBatch.of(x)
    far = ImageBatch((memory,), near.homes, near.offsets + len(memory) - x.numel(), near.sizes, near.strides, 3)
    steps = lowered([T.RandomHorizontalFlip(1), T.Resize((5, 6))], near.geometry)[0]
    assert torch.equal(run(steps, far, backend).tensor(), run(steps, near, backend).tensor())


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize("window", [[-1, 0, 4, 4], [0, 5, 4, 4], [0, 0, 9, 4], [2, 2, 0, 1]])
@pytest.mark.parametrize("first", [[], [primitives.Hue(np.zeros(1))]])
def test_a_window_outside_its_image_is_refused(backend, window, first):
    with pytest.raises(ValueError, match="outside its image"):
        run([*first, Window.cropping(np.array([window]))], ImageBatch.of(pictures(1, 3, 8, 8)), backend)


@pytest.mark.parametrize("backend", ON_THE_CPU)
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


@pytest.mark.parametrize("backend", ["torch", FUSED[1]])
def test_a_gpus_uniform_noise_has_all_levels_equally(backend):
    gpu_like, images = Workspace(torch.device("cpu", 0)), ImageBatch.of(pictures(1, 3, 60, 70))
    step = primitives.Erase(np.array([[0, 0, 60, 70]]), None, np.array([5], np.uint64), uniform=True)
    counts = run([step], images, backend, gpu_like).tensor().flatten().bincount(minlength=256)
    assert stats.chisquare(counts.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("backend", ["torch", FUSED[1]])
def test_a_gpus_noise_is_normal_and_depends_on_each_samples_own_key(backend):
    gpu_like, images = Workspace(torch.device("cpu", 0)), ImageBatch.of(torch.zeros(4, 3, 40, 50))
    step = lowered([T.GaussianNoise(0, 1, clip=False)], images.geometry)[0][-1]
    noise = run([step], images, backend, gpu_like).tensor()
    assert stats.kstest(noise.flatten().numpy(), "norm").pvalue > 1e-3
    neighbours = torch.stack([noise[0], noise[1], noise[0].roll(1, 0), noise[0].roll(1, 1), noise[0].roll(1, 2)])
    assert (neighbours.flatten(1).corrcoef() - torch.eye(5)).abs().max() < 0.05
    alone = run([step.take(slice(2, 3))], images.take(slice(2, 3)), "torch", gpu_like).tensor()
    torch.testing.assert_close(alone[0], noise[2], atol=1e-3, rtol=0)
