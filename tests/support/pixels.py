"""Made-up pixels, and transforms run on them without a loader."""

import importlib.util
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from gpufeed import DataLoader, transforms
from gpufeed.backends.base import room_for
from gpufeed.backends.choice import BACKENDS, led_by
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.running import Runner
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Boxes, Geometry, Hue
from gpufeed.primitives.base import flattened, for_field, leaf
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


def only(backend):
    """A backend that fails where it would otherwise let the torch backend stand in."""
    return led_by(replace(BACKENDS[backend], required=True))


def run(steps, images, backend="torch", workspace=None, interleaved=False):
    """The ImageBatch that one backend makes of another."""
    workspace = workspace or Workspace(images.device)
    out = room_for(steps, images, workspace, interleaved)
    return Runner(only(backend)).run(steps, images, out, workspace)


def executed(steps, x, route="torch", kind="image", fill=0):
    """Each sample as (C, H, W), by one of ROUTES."""
    steps, given, backend = for_field(steps, kind, fill), x.clone(), route.split()[0]
    if route.endswith("interleaved"):
        given = given.contiguous(memory_format=torch.channels_last)
    parts = [slice(row, row + 1) for row in range(len(x))] if "singly" in route else [slice(None)]
    batches = (run([step.take(part) for step in steps], ImageBatch.of(given[part]), backend) for part in parts)
    results = [image for batch in batches for image in batch.tensors()]
    torch.testing.assert_close(given, x, rtol=0, atol=0, equal_nan=True, msg="a kernel wrote to its input")
    return results


INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None
needs_the_interpreter = pytest.mark.skipif(not INTERPRETS, reason="it needs Triton, with TRITON_INTERPRET=1")
FUSED = ["native", pytest.param("triton", marks=needs_the_interpreter)]
ON_THE_CPU = ["torch", *FUSED]
ROUTES = ["torch", "torch singly", "torch interleaved", "native", "native interleaved"]
ROUTES += ["triton interleaved"] * INTERPRETS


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


def jitter_turns(steps, count):
    """For each sample, the adjustments that ColorJitter drew, in order: brightness is 0 and hue is 3."""
    turns = [[] for _ in range(count)]
    for step in flattened(steps):
        rows, inner = np.flatnonzero(getattr(step, "chosen", np.ones(count))), leaf(step)
        drawn = (
            zip([3] * len(rows), inner.shift, strict=True)
            if isinstance(inner, Hue)
            else zip(inner.kinds, inner.factor, strict=True)
        )
        for row, (kind, amount) in zip(rows, drawn, strict=True):
            turns[row].append((int(kind), float(amount)))
    return turns


#: The exported transforms, without their base class.
TRANSFORM_NAMES = [name for name in transforms.__all__ if name != "Transform"]


def routes(with_triton):
    """Triton's interpreter takes some 40 ms for each pass of each image, so it only gets some of a test's cases."""
    return [route for route in ROUTES if with_triton or "triton" not in route]
