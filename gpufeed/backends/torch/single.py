"""Take large images through a program one at a time, on a CPU's threads.

One image fits a core's cache, and two do not. What then limits the speed is the interpreter: every call into torch,
even for a view, hands the GIL to another thread and has to win it back. So the numbers become plain lists once for the
batch, crops and flips are NumPy views, and only the work itself calls torch.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from gpufeed.backends.torch.convert import constants, is_scaled, normalise
from gpufeed.backends.torch.dispatch import run
from gpufeed.backends.torch.resample import torch_resizes
from gpufeed.primitives import Branch, Convert, Flip, Primitive, Window

#: From a sample's row and its (1, C, H, W) pixels to new pixels, or a view of them.
_Stage = Callable[[int, np.ndarray], np.ndarray]


def can_finish(last: Convert) -> bool:
    return last.dtype == torch.float32 and not last.channels_last


def one_at_a_time(steps: list[Primitive], last: Convert, count: int) -> Callable[[int, np.ndarray, np.ndarray], None]:
    """A function that takes the sample in a row through `steps` and `last`, into a contiguous float32 array."""
    stages: list[_Stage] = []
    nothing_follows = np.ones(count, bool)
    for step in reversed(steps):
        if isinstance(step, Flip):
            stages.insert(0, _flip(step, nothing_follows))
        else:
            stages.insert(0, _window(step) if isinstance(step, Window) else _by_kernel(step))
        nothing_follows = nothing_follows & (~step.chosen if isinstance(step, Branch) else False)

    shift, _, inverse = constants(last.mean or (0.0,), last.std or (1.0,), 255, 0)
    host_shift, host_inverse = shift.numpy(), inverse.numpy()

    def take_through(row: int, x: np.ndarray, out: np.ndarray) -> None:
        for stage in stages:
            x = stage(row, x)
        eight_bit = x.dtype == np.uint8
        if not eight_bit or last.scaling == "none" or last.exact:
            np.copyto(out, x)
            normalise(last, torch.from_numpy(out), is_scaled(last, eight_bit))
        elif last.mean is None:
            np.divide(x, np.float32(255), out=out)
        elif x.strides[3] == 1:
            np.multiply(np.subtract(x, host_shift, out=out), host_inverse, out=out)
        else:
            np.copyto(out, x)  # flips, turns and separates the channels as it goes
            torch.from_numpy(out).sub_(shift).mul_(inverse)

    return take_through


def _by_kernel(step: Primitive) -> _Stage:
    applies = step.chosen.tolist() if isinstance(step, Branch) else None

    def stage(row: int, x: np.ndarray) -> np.ndarray:
        if applies is not None and not applies[row]:
            return x
        result = run([step.take(slice(row, row + 1))], torch.from_numpy(x))
        assert isinstance(result, torch.Tensor)
        return result.numpy()

    return stage


def _flip(step: Flip, nothing_follows: np.ndarray) -> _Stage:
    """A view where the last copy can do the work. Tensors cannot have its negative strides."""
    flags = (step.transpose, step.vertical, step.horizontal)
    never = np.zeros_like(nothing_follows)
    rows = np.stack([nothing_follows, *(never if flag is None else flag for flag in flags)], axis=1).tolist()
    by_kernel = _by_kernel(step)

    def stage(row: int, x: np.ndarray) -> np.ndarray:
        is_last, transposed, vertical, horizontal = rows[row]
        if not (transposed or vertical or horizontal):
            return x
        if not is_last or (horizontal and not transposed and x.strides[3] == x.itemsize):
            return by_kernel(row, x)  # torch mirrors whole planes with vector instructions
        x = x.swapaxes(2, 3) if transposed else x
        return x[:, :, :: -1 if vertical else 1, :: -1 if horizontal else 1]

    return stage


def _window(step: Window) -> _Stage:
    if step.interpolation is not None and not (step.interpolates and torch_resizes(step, on_cpu=True)):
        return _by_kernel(step)
    rows = np.concatenate([step.source, step.scaled, step.crop], axis=1).tolist()

    def stage(row: int, x: np.ndarray) -> np.ndarray:
        top, left, height, width, new_height, new_width, *kept = rows[row]
        x = x[:, :, top : top + height, left : left + width]
        if (height, width) != (new_height, new_width):
            size, mode = (new_height, new_width), str(step.interpolation)
            x = functional.interpolate(torch.from_numpy(x), size, mode=mode, antialias=step.antialias).numpy()
        top, left, height, width = kept
        return x[:, :, top : top + height, left : left + width]

    return stage
