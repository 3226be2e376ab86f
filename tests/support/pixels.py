"""Made-up pixels, and transforms run on them without a loader."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from gpufeed import DataLoader
from gpufeed.backends import torch as kernels
from gpufeed.backends.torch.pixels import apart
from gpufeed.base.rng import Draws
from gpufeed.primitives import Boxes, Geometry
from gpufeed.runtime.maker import for_field
from gpufeed.transforms.base import lower_all


@pytest.fixture(autouse=True)
def one_thread():
    """On thousands of tiny operations, torch's threads spend their time waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def engine(request):
    """One of the names given to `on_engines`."""
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


def on_engines(*names):
    return pytest.mark.parametrize("engine", names, indirect=True)


def pictures(count, channels, height, width, dtype=torch.uint8, seed=0):
    """Coloured blobs with grain, so that both a shift and a wrong filter show."""
    generator = torch.Generator().manual_seed(seed)
    blobs = functional.interpolate(
        torch.rand(count, channels, 5, 6, generator=generator), (height, width), mode="bilinear"
    )
    values = 0.05 + 0.7 * blobs + 0.2 * torch.rand(blobs.shape, generator=generator)
    return (values * 255).to(dtype) if dtype == torch.uint8 else values.to(dtype)


def geometry(count, height, width, boxes=None, channels=3, eight_bit=True, **others):
    """`count` equal samples, each of which has all of `boxes`."""
    if boxes is not None:
        owner = np.arange(count).repeat(len(boxes))
        boxes = Boxes(np.tile(np.asarray(boxes, float), (count, 1)), owner, np.arange(len(owner)))
    return Geometry(np.tile([height, width], (count, 1)), channels, eight_bit, boxes, **others)


def lowered(transforms, batch, seed=0):
    """The primitives and the geometry after them, for a Geometry or for a tensor of images."""
    if isinstance(batch, torch.Tensor):
        batch = geometry(len(batch), *batch.shape[2:], None, batch.shape[1], batch.dtype == torch.uint8, classes=5)
    return lower_all(transforms, batch, Draws(seed, np.arange(len(batch))))


def off_the_cpu():
    """While this is active, the kernels take the branches that a GPU takes."""
    return mock.patch.object(torch.Tensor, "is_cpu", False, create=True)


def executed(steps, x, route="batched", kind="image", fill=0):
    """Each sample as (C, H, W), by one of ROUTES."""
    steps, given = for_field(steps, kind, fill), x.clone()
    if route.endswith("interleaved"):
        given = given.contiguous(memory_format=torch.channels_last)
    with off_the_cpu() if route.startswith("device") else contextlib.nullcontext():
        if route.startswith("singly"):
            results = [
                kernels.run([step.take(slice(row, row + 1)) for step in steps], given[row : row + 1])
                for row in range(len(x))
            ]
        else:
            results = apart(kernels.run(steps, given))
    torch.testing.assert_close(given, x, rtol=0, atol=0, equal_nan=True, msg="a kernel wrote to its input")
    return [result[0] for result in results]


ROUTES = [f"{way}{layout}" for way in ("batched", "singly", "device") for layout in ("", " interleaved")]


def levels(ours, theirs):
    """The mean difference in levels of 255. Floats have white at 1."""
    assert ours.shape == theirs.shape
    ours, theirs = (x.double() * (1 if x.dtype == torch.uint8 else 255) for x in (ours, theirs))
    return float((ours - theirs).abs().mean())


def assert_alike(ours, theirs, within=1.0, note=""):
    for row, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        assert own.dtype == other.dtype, note
        assert levels(own, other) <= within, f"sample {row} is {levels(own, other):.2f} levels off. {note}"


def one_batch(pipeline, engine="auto", seed=0, **options):
    """All the samples. The engine `dataset` stands for `pipeline[i]`."""
    if engine == "dataset":
        torch.manual_seed(seed)
        return pipeline.collate([pipeline[index] for index in range(len(pipeline))])
    with DataLoader(pipeline, batch_size=len(pipeline), engine=engine, seed=seed, device="cpu", **options) as loader:
        return next(iter(loader))
