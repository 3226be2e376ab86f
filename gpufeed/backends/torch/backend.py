"""Run a program on a batch, a bounded piece at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from gpufeed import primitives
from gpufeed.backends.base import Backend
from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.backends.torch import colour, filters, overlay, resample, spatial, transfer, warp
from gpufeed.backends.torch.kernel import Kernel
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Branch, Geometry, Mix, Primitive, Window
from gpufeed.primitives.base import flattened, leaf
from gpufeed.primitives.spatial import whole_of

_KERNELS: dict[type[Primitive], Kernel] = {
    primitives.Average: filters.AVERAGE,
    primitives.Blend: colour.BLEND,
    primitives.Convert: colour.CONVERT,
    primitives.Convolve: filters.CONVOLVE,
    primitives.Erase: overlay.ERASE,
    primitives.Flip: spatial.FLIP,
    primitives.Gray: colour.GRAY,
    primitives.Hue: colour.HUE,
    primitives.Lookup: colour.LOOKUP,
    primitives.Mix: overlay.MIX,
    primitives.Noise: overlay.NOISE,
    primitives.Pad: spatial.PAD,
    primitives.Reorder: colour.REORDER,
    primitives.ShiftHsv: colour.SHIFT_HSV,
    primitives.Tone: colour.TONE,
    primitives.Warp: warp.WARP,
    primitives.Window: resample.WINDOW,
}
#: The most values in one temporary. A CPU wants its work to stay in its caches, and a GPU wants few launches.
_HOST_PIECE, _DEVICE_PIECE = 2**20, 2**28
#: A few float temporaries are alive at once, so a piece has this many of the card's bytes for each value.
_CARD_BYTES_PER_VALUE = 64


@dataclass(frozen=True)
class TorchBackend(Backend):
    name = "torch"

    def takes(self, steps: Sequence[Primitive]) -> int:
        return len(list(itertools.takewhile(lambda step: type(leaf(step)) in _KERNELS, steps)))

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        images, steps = images.after_views(steps)
        if steps and isinstance(first := steps[0], Window):  # only what it reads is gathered
            images, steps[0] = images.cropped(first.source), replace(first, source=whole_of(first.source[:, 2:]))
        stages = list(itertools.accumulate(steps, lambda batch, step: step.move(batch), initial=images.geometry))
        on_host, mixes = workspace.device == devices.CPU, any(isinstance(step, Mix) for step in steps)
        pieces = [slice(None)] if mixes else list(_pieces(stages, _piece_values(workspace.device)))

        def work(part: slice) -> None:
            own = steps if len(pieces) == 1 else list(flattened(step.take(part) for step in steps))
            with torch.inference_mode(False), _full_precision(images.device):
                _run(own, images.take(part), out.take(part), workspace.device)

        # A GPU's work is queued on this thread's stream.
        list(workspace.map(work, pieces) if on_host and len(pieces) > 1 else map(work, pieces))


def _piece_values(device: torch.device) -> int:
    if device.type == "cuda":
        return min(_DEVICE_PIECE, devices.total_bytes(device) // _CARD_BYTES_PER_VALUE)
    return _HOST_PIECE if device == devices.CPU else _DEVICE_PIECE


def _pieces(stages: list[Geometry], limit: int) -> Iterator[slice]:
    """Runs of samples that stay within `limit` values when they are padded to their largest, or single ones."""
    sizes, start = np.max([stage.sizes for stage in stages], axis=0), 0
    channels = max(stage.channels for stage in stages)
    while start < len(sizes):
        rest = sizes[start : start + limit // (int(sizes[start].prod()) * channels) + 1]
        padded = np.maximum.accumulate(rest).prod(axis=1) * np.arange(1, len(rest) + 1) * channels
        end = start + max(int((padded <= limit).sum()), 1)
        yield slice(start, end)
        start = end


def _run(steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, device: torch.device) -> None:
    batch, stages, numbers = images.geometry, [], [transfer.gather_numbers(images)]
    for step in steps:
        inner = leaf(step)
        own, rows = (
            (batch.part(step.chosen), np.flatnonzero(step.chosen)) if isinstance(step, Branch) else (batch, None)
        )
        if isinstance(inner, Window):
            require_inside(inner.source, own.sizes)
        batch = step.move(batch)
        stages.append((inner, own, batch))
        numbers += [[] if rows is None else [rows], [*_KERNELS[type(inner)].numbers(inner, own, device)]]
    numbers.append(transfer.scatter_numbers(out))
    sent = iter(devices.send_together([array for arrays in numbers for array in arrays], device))
    tensors = (list(itertools.islice(sent, len(arrays))) for arrays in numbers)

    x = transfer.gather(images, *next(tensors))
    for step, before, after in stages:
        chosen, apply = next(tensors), _KERNELS[type(step)].apply
        if chosen:
            changed = apply(step, _fitted(x, before).index_select(0, *chosen), before, *next(tensors))
            x = _fitted(x, after)
            x[chosen[0], :, : changed.shape[2], : changed.shape[3]] = changed
        else:
            x = apply(step, x, before, *next(tensors))
    transfer.scatter(x, out, *next(tensors))


def _fitted(x: torch.Tensor, batch: Geometry) -> torch.Tensor:
    """As large as the largest image of `batch`."""
    height, width = batch.sizes.max(axis=0).tolist()
    if x.shape[2:] == (height, width):
        return x
    if height <= x.shape[2] and width <= x.shape[3]:
        return x[:, :, :height, :width]
    return functional.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))


def _full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The loop may ask for a batch inside its own autocast block."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
