"""Run a program on a batch, a bounded piece at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.backends.base import Backend
from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.backends.torch import colour, filters, overlay, resample, spatial, transfer, warp
from gpufeed.backends.torch.kernel import Kernel, fitted
from gpufeed.backends.torch.pieces import lying_down, pieces
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Branch, Mix, Primitive, Window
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
#: How many float32s' worth all temporaries of a piece may take together, which on a GPU is 896 MiB. A CPU wants its
#: work to stay in its caches, and a GPU wants few launches.
_HOST_PIECE, _DEVICE_PIECE = 3 * 2**20, 7 * 2**25
#: A small card gives them no more than this share of its memory.
_CARD_SHARE = 1 / 16


@dataclass(frozen=True)
class TorchBackend(Backend):
    name = "torch"

    def takes(self, steps: Sequence[Primitive]) -> int:
        for count, step in enumerate(map(leaf, steps)):
            if type(step) not in _KERNELS or (isinstance(step, Mix) and count):  # it cannot be cut into pieces
                return count
        return len(steps)

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        images, steps = images.after_views(steps)
        if steps and isinstance(first := steps[0], Window):  # only what it reads is gathered
            images, steps[0] = images.cropped(first.source), replace(first, source=whole_of(first.source[:, 2:]))
        images, steps = lying_down(images, steps)
        on_host, mixes = workspace.device == devices.CPU, any(isinstance(step, Mix) for step in steps)
        parts = [slice(None)] if mixes else list(pieces(steps, images, out, _budget(workspace.device)))

        def work(part: slice) -> None:
            own = steps if len(parts) == 1 else list(flattened(step.take(part) for step in steps))
            with torch.inference_mode(False), _full_precision(images.device):
                _run(own, images.take(part), out.take(part), workspace.device)

        # A GPU's work is queued on this thread's stream.
        list(workspace.map(work, parts) if on_host and len(parts) > 1 else map(work, parts))


def _budget(device: torch.device) -> int:
    """The bytes for one piece's temporaries."""
    budget = 4 * (_HOST_PIECE if device == devices.CPU else _DEVICE_PIECE)
    return min(budget, int(devices.total_bytes(device) * _CARD_SHARE)) if device.type == "cuda" else budget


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
            changed = apply(step, fitted(x, before.sizes).index_select(0, *chosen), before, *next(tensors))
            x = fitted(x, after.sizes)
            x[chosen[0], :, : changed.shape[2], : changed.shape[3]] = changed
            del changed
        else:
            x = apply(step, x, before, *next(tensors))
    transfer.scatter(x, out, *next(tensors))


def _full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """The loop may ask for a batch inside its own autocast block."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
