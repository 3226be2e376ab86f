"""The backend for steps that call another library on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from gpufeed.backends.base import Backend
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Branch, HostCall, Primitive
from gpufeed.primitives.base import leaf


@dataclass(frozen=True)
class HostCalls(Backend):
    """On a GPU the images make a round trip. A step follows it, so its `out` has their dtype."""

    name = "host"

    def takes(self, steps: Sequence[Primitive]) -> int:
        return int(isinstance(leaf(steps[0]), HostCall))

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        (step,), call = steps, cast(HostCall, leaf(steps[0]))
        rows = np.flatnonzero(step.chosen) if isinstance(step, Branch) else np.arange(len(images))
        keys = dict(zip(rows.tolist(), call.keys.tolist(), strict=True))
        on_host = workspace.device == devices.CPU
        images = images if on_host else _by_themselves(images, workspace)
        result = out.buffers[0] if on_host else workspace.staging(len(out.buffers[0]), out.dtype)
        given, made = [buffer.cpu().numpy() for buffer in images.buffers], result.numpy()

        def work(row: int) -> None:
            pixels = _view(given[images.homes[row]], images, row)
            _view(made, out, row)[...] = call.function(pixels.copy(), keys[row]) if row in keys else pixels

        workspace.map(work, range(len(images)))
        if not on_host:
            out.buffers[0].copy_(result, non_blocking=True)


def _by_themselves(images: ImageBatch, workspace: Workspace) -> ImageBatch:
    """The images in buffers that hold nothing else. Those of a cache hold the whole dataset."""
    if sum(map(len, images.buffers)) <= images.volumes.sum():
        return images
    packed = ImageBatch.empty(workspace, images.sizes, images.channels, images.dtype, interleaved=True)
    TorchBackend().run([], images, packed, workspace)
    return packed


def _view(values: np.ndarray, images: ImageBatch, row: int) -> np.ndarray:
    """One image as (H, W, C)."""
    start, strides = images.offsets[row] * values.itemsize, images.strides[row, [1, 2, 0]] * values.itemsize
    return np.ndarray((*images.sizes[row], images.channels), values.dtype, values, start, strides.tolist())
