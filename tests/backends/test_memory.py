"""What the backends that are not fused take of a GPU's memory, and copy from it."""

import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpufeed import transforms as T
from gpufeed.backends.base import room_for
from gpufeed.backends.host_calls import HostCalls
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import HostCall
from gpufeed.primitives.base import flattened, for_field
from gpufeed.primitives.fusion import fuse
from tests.support.pixels import levels, lowered, pictures, run
from tests.support.programs import guarded

CROP, NORMALIZE, JITTER = T.RandomResizedCrop(224), T.Normalize([0.5], [0.2]), T.ColorJitter(0.4, 0.4, 0.4, 0.1)


class Peak(TorchDispatchMode):
    """The most bytes that were alive at once on the meta device."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta:
            memory = result.untyped_storage()
            if id(memory) not in self.alive and not any(
                torch.is_tensor(x) and x.untyped_storage() is memory for x in args
            ):
                self.alive[id(memory)] = memory.nbytes()
                weakref.finalize(memory, self.alive.pop, id(memory))
                self.most = max(self.most, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(
    "chain",
    [
        [JITTER, CROP, T.TrivialAugmentWide(), NORMALIZE, T.RandomErasing(value="random")],
        [T.RandomHorizontalFlip(), T.Resize(480), NORMALIZE],
        [CROP, T.RandomRotation(30, "bicubic")],
        [T.RandomRotation(30, "bilinear"), T.RandomRotate90(), T.Pad(9)],
        [T.GaussianBlur(9), T.GaussianNoise(), T.RandomEqualize(1), T.RandomAdjustSharpness(2, 1), CROP],
    ],
    ids=lambda chain: chain[0].tag,
)
def test_the_torch_backend_stays_within_900_mib(chain):
    workspace, sizes = Workspace(torch.device("meta")), np.random.default_rng(0).integers(250, 500, (200, 2))
    images = ImageBatch.empty(workspace, sizes, 3, torch.uint8, True)
    steps = list(flattened(fuse(for_field(lowered(chain, images.geometry)[0], "image"))))
    out = room_for(steps, images, workspace, False)
    with Peak() as peak:
        TorchBackend().run(steps, images, out, workspace)
    assert 400 * 2**20 < peak.most <= 900 * 2**20


def test_upright_and_wide_images_get_the_colours_that_they_get_alone():
    singles = [pictures(1, 3, *size, seed=size[0])[0] for size in [(20, 31), (33, 18), (25, 25), (40, 9)]]
    images = guarded(singles, 255, True, random.Random(0))
    steps = fuse(lowered([JITTER, T.RandomAutocontrast(1), T.RandomResizedCrop((12, 14))], images.geometry)[0])
    for row, together in enumerate(run(steps, images).tensors()):
        own = slice(row, row + 1)
        assert levels(together, run([step.take(own) for step in steps], images.take(own)).tensor()[0]) == 0


def test_a_host_call_copies_only_the_batchs_own_images(monkeypatch):
    cache, rows, copied = pictures(50, 3, 9, 14), np.array([41, 3, 7]), []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda self: copied.append(self.nbytes) or self)
    gpu_like, images = Workspace(torch.device("cpu", 0)), ImageBatch.of(cache, rows)
    steps = [HostCall(lambda pixels, key: 255 - pixels, np.zeros(3, np.uint64))]
    out = room_for(steps, images, gpu_like, True)
    HostCalls().run(steps, images, out, gpu_like)
    assert torch.equal(out.tensor(), 255 - cache[rows])
    assert sum(copied) == cache[rows].nbytes
