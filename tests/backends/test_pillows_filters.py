"""Lanczos and the blurs, against Pillow itself, pixel by pixel."""

import random

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as v1
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends.images import ImageBatch
from gpufeed.primitives import Branch
from gpufeed.primitives.pillow_blurs import box_blur, gaussian_blur
from tests.support.pixels import ON_THE_CPU, lowered, one_batch, run
from tests.support.programs import guarded

LANCZOS = Image.Resampling.LANCZOS


def noise(*sizes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (3, *size), dtype=torch.uint8, generator=generator) for size in sizes]


def assert_pillows(ours, images, operations, levels=1):
    """No value is further off than `levels`, and nearly all are equal."""
    off = []
    for own, image, operation in zip(ours, images, operations, strict=True):
        theirs = v2.functional.pil_to_tensor(operation(v2.functional.to_pil_image(image)))
        assert own.shape == theirs.shape
        off.append((own.int() - theirs).abs().flatten())
    assert torch.cat(off).max() <= levels and torch.cat(off).float().mean() < 0.01


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize("size", [(24, 19), (3, 50)])
def test_lanczos_is_pillows_up_and_down(backend, size):
    images = noise((61, 47), (24, 90), (7, 5), (1, 2))
    batch = guarded(images, 255, True, random.Random(0))
    steps = lowered([T.Resize(size, "lanczos", antialias=False)], batch.geometry)[0]

    def rows_first(image):  # Pillow 13 may take the columns first, which clips other overshoots of pure noise
        return image.resize((size[1], image.height), LANCZOS).resize(size[::-1], LANCZOS)

    assert_pillows(run(steps, batch, backend).tensors(), images, [rows_first] * 4)


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_lanczos_on_floats_is_pillows_and_keeps_a_nan_in_the_rows_that_it_leaves(backend):
    x = noise((9, 30))[0][None, :1] / 255
    theirs = torch.from_numpy(np.array(Image.fromarray(x[0, 0].numpy()).resize((17, 9), LANCZOS)))
    x[0, 0, 4, 0] = torch.nan
    ours = run(lowered([T.Resize((9, 17), LANCZOS)], x)[0], ImageBatch.of(x), backend).tensor()[0, 0]
    assert ours.isnan().any(dim=1).nonzero().tolist() == [[4]]
    assert (ours - theirs).nan_to_num().abs().max() < 1e-4


@pytest.mark.parametrize(
    "step",
    [
        v1.Resize(20, v1.InterpolationMode.LANCZOS),
        v2.RandomResizedCrop(20, (1, 1), (1, 1), v2.InterpolationMode.LANCZOS),
        timm.data.RandomResizedCropAndInterpolation(20, (1, 1), (1, 1), "lanczos"),
        timm.data.ResizeKeepRatio(20, interpolation="lanczos"),
    ],
    ids=lambda step: type(step).__name__,
)
def test_other_libraries_lanczos_is_translated(tmp_path, step):
    (image,) = noise((33, 33))
    v2.functional.to_pil_image(image).save(file := tmp_path / "0.png")
    ours = one_batch(Pipeline(sources.ImageFolder([file], labels=[0]), [step], output={"dtype": "uint8"}))[0]
    assert_pillows(ours, [image], [step])


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize(
    ("ours", "theirs"), [(gaussian_blur, ImageFilter.GaussianBlur), (box_blur, ImageFilter.BoxBlur)]
)
def test_the_blurs_are_pillows_with_a_radius_for_each_sample(backend, ours, theirs):
    radii = np.array([[1, 1.3], [0.1, 2], [4.7, 0], [3, 3], [0, 0], [0.5, 1]])[: 4 if backend == "triton" else None]
    images = noise((21, 30), (17, 9), (12, 40), (2, 1), (5, 5), (30, 30))[: len(radii)]
    blurred = run(ours(radii), guarded(images, 255, False, random.Random(0)), backend).tensors()
    filters = [lambda one, pair=pair: one.filter(theirs(tuple(pair))) for pair in radii.tolist()]
    assert_pillows(blurred, images, filters, levels=0)


def test_a_blur_takes_one_radius_for_both_axes_and_may_leave_samples_out():
    images, chosen = noise((20, 20), (20, 20)), np.array([False, True])
    blurred = run([Branch(chosen, gaussian_blur(np.array([1.7])))], ImageBatch.of(torch.stack(images)), "native")
    assert_pillows(blurred.tensors(), images, [lambda one: one, lambda one: one.filter(ImageFilter.GaussianBlur(1.7))])
