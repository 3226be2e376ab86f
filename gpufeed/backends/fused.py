"""What each primitive adds to the table of passes, and so which steps the fused backends take."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.backends import noise
from gpufeed.backends.base import Backend
from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.backends.passes import Border, Edge, Filter, Measure, Operation, PassTable, Reader
from gpufeed.backends.scheduling import Rows, Schedule
from gpufeed.base.devices import CPU
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Branch, Convert, Mix, Primitive, Reorder
from gpufeed.primitives.base import all_equal, leaf
from gpufeed.primitives.photometric import DULL

_ALL = slice(None)


@dataclass(frozen=True)
class FusedBackend(Backend):
    """A backend that runs a table of passes."""

    #: A resize with more taps for each pixel is made in two passes.
    most_taps: ClassVar[float] = math.inf

    def takes(self, steps: Sequence[Primitive]) -> int:
        for count, step in enumerate(map(leaf, steps)):
            if type(step) not in _ADDERS or (isinstance(step, Reorder) and len(set(np.diff(step.order))) > 1):
                return count
            if isinstance(step, Mix) and step.share != 1 and count:  # it reads other samples, which must be finished
                return count
            if isinstance(step, Convert) and step.dtype != torch.float32:
                return count + 1
        return len(steps)

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        schedule = Schedule(images, workspace.device == CPU, self.most_taps)
        for step in steps:
            if isinstance(step, Branch):
                _ADDERS[type(step.steps[0])](schedule, step.steps[0], step.chosen.nonzero()[0])
            else:
                _ADDERS[type(step)](schedule, step, _ALL)
        self.launch(schedule.table(out), workspace)

    def launch(self, table: PassTable, workspace: Workspace) -> None:
        raise NotImplementedError


def _window(schedule: Schedule, step: primitives.Window, rows: Rows) -> None:
    schedule.crop(rows, step.source)
    if step.interpolation is None:
        return
    require_inside(step.crop, step.scaled)
    if step.interpolates:
        _resample(schedule, step, rows)
    else:
        down, across = step.picks(0), step.picks(1)
        picks = schedule.own(np.concatenate([down, across], axis=1))
        schedule.read(rows, Reader.PICK, [down.shape[1]], step.crop[:, 2:], at=picks)


def _resample(schedule: Schedule, step: primitives.Window, rows: Rows) -> None:
    (start, scale), radius = step.grid(), step.radius
    stretch = np.maximum(scale, 1) if step.antialias else np.ones_like(scale)
    mode = Filter.CUBIC * (radius == 2) + Filter.LANCZOS * (radius == 3) + Filter.ANTIALIAS * step.antialias
    numbers = np.concatenate([start + scale / 2, scale, stretch], axis=1)
    if (steep := stretch[:, 0] * stretch[:, 1] * (2 * radius) ** 2 > schedule.most_taps).any():
        # One pass along the rows and one down the columns. On its other axis, each has one tap on a pixel's centre.
        along = numbers[steep]
        along[:, 0::2] = numbers[steep, 1::2] = 0.5, 1, 0.5 / radius
        narrow = np.column_stack([step.source[steep, 2], step.crop[steep, 3]])
        schedule.read(schedule.among(rows, steep), Reader.RESAMPLE, along, narrow, mode=mode)
    schedule.read(rows, Reader.RESAMPLE, numbers, step.crop[:, 2:], mode=mode)


def _flip(schedule: Schedule, step: primitives.Flip, rows: Rows) -> None:
    if step.transpose is not None:
        schedule.transpose(schedule.among(rows, step.transpose))
    for axis, mirrored in enumerate((step.vertical, step.horizontal)):
        if mirrored is not None:
            schedule.mirror(rows, axis, mirrored)


def _pad(schedule: Schedule, step: primitives.Pad, rows: Rows) -> None:
    before, after = step.margins[:, 1::-1], step.margins[:, :1:-1]
    schedule.pad(rows, before, after, Border[step.mode.upper()], schedule.fill(step.fill))


def _warp(schedule: Schedule, step: primitives.Warp, rows: Rows) -> None:
    edge, border = Edge.PLAIN if step.border or step.fill is None else Edge.FADING, step.border or "constant"
    if step.interpolation == "nearest":
        edge = Edge.NEAREST
    elif step.has_hard_edge(schedule.eight_bit):
        edge, border = Edge.HARD, "edge"
    backwards = step.backwards(schedule.sizes(rows))
    further = np.tile([0, 0, 1, Border[border.upper()], step.cubic], (len(backwards), 1))
    if backwards.shape[1] == 3:
        further[:, :3] = backwards[:, 2]
    fields = {"mode": edge, "at": schedule.own(further), "fill": schedule.fill(step.fill)}
    schedule.read(rows, Reader.WARP, backwards[:, :2].reshape(-1, 6), step.sizes, True, **fields)


def _filter(
    schedule: Schedule, rows: Rows, weights: np.ndarray, factor: Any = 1, exact: bool = False, **fields: Any
) -> None:
    numbers, fields = np.empty((len(weights), 3)), {"mode": Border.REFLECT, **fields}
    numbers[:, :2], numbers[:, 2] = weights.shape[1:], factor
    reader = Reader.EXACT_FILTER if exact and schedule.eight_bit else Reader.FILTER
    schedule.read(rows, reader, numbers, final=True, at=schedule.own(weights), **fields)


def _separable(
    schedule: Schedule, rows: Rows, down: np.ndarray, across: np.ndarray, factor: Any = 1, **fields: Any
) -> None:
    _filter(schedule, rows, down[:, :, None], eight_bit=False, **fields)
    schedule.close(rows, torch.float32)
    _filter(schedule, rows, across[:, None], factor, **fields)


def _convolve(schedule: Schedule, step: primitives.Convolve, rows: Rows) -> None:
    down, across, border = step.vertical, step.horizontal, Border[step.border.upper()]
    if down is not None and across is not None:
        _separable(schedule, rows, down, across, mode=border)
    elif down is not None:
        _filter(schedule, rows, down[:, :, None], exact=step.exact, mode=border)
    elif across is not None:
        _filter(schedule, rows, across[:, None], exact=step.exact, mode=border)


def _average(schedule: Schedule, step: primitives.Average, rows: Rows) -> None:
    down, across, counts = step.support.max(axis=2), step.support.max(axis=1), step.support.sum(axis=(1, 2))
    boxes = (down.sum(axis=1) * across.sum(axis=1) == counts) & (counts > 25)
    if boxes.any():
        _separable(schedule, schedule.among(rows, boxes), down[boxes], across[boxes], 1 / counts[boxes])
    if not boxes.all():
        _filter(schedule, schedule.among(rows, ~boxes), step.support[~boxes], 1 / counts[~boxes])


def _mix(schedule: Schedule, step: primitives.Mix, rows: Rows) -> None:
    if step.share != 1:
        passes = schedule.open
        if not (all_equal(passes["size"]) and all_equal(passes["strides"])):
            raise ValueError("Only images of one size can be mixed.")
        numbers = [step.share, 0, 0, *passes["size"][0]] if step.area is None else [0, *step.area]
        schedule.read(rows, Reader.MIX, numbers, final=True, other=np.roll(passes["source"], step.distance))


def _convert(schedule: Schedule, step: primitives.Convert, rows: Rows) -> None:
    for terms, divides in _conversions(step, schedule.eight_bit, schedule.channels):
        schedule.apply(rows, Operation.DIVIDE if divides else Operation.SCALE, at=schedule.shared(terms))
    schedule.dtype = step.dtype


@functools.lru_cache(maxsize=64)
def _conversions(step: primitives.Convert, eight_bit: bool, channels: int) -> list[tuple[np.ndarray, bool]]:
    """A plan ends each batch with the very same step."""
    return [part.terms(eight_bit, channels) for part in step.parts(eight_bit)]


def _blend(schedule: Schedule, step: primitives.Blend, rows: Rows) -> None:
    if step.sharpens:
        schedule.read(rows, Reader.SHARPEN, step.factor[:, None], final=True)
        return
    to_mean, to_gray = step.kinds == DULL.index("mean"), step.kinds == DULL.index("gray")
    if to_mean.any():
        schedule.measure(schedule.among(rows, to_mean), Measure.MEAN)
    offset = 0 if step.offset is None else step.offset * schedule.white
    others = 0, offset, 0.5 * (step.as_pillow and schedule.eight_bit)
    if schedule.channels == 1:  # it is its own grey, and is only clipped
        schedule.apply(rows, Operation.BLEND, np.where(to_gray, 1, step.factor), *others)
    else:
        schedule.apply(rows, np.where(to_gray, Operation.SATURATE.value, Operation.BLEND.value), step.factor, *others)


def _hue(schedule: Schedule, step: primitives.Hue, rows: Rows) -> None:
    if schedule.channels > 1:
        schedule.apply(
            rows, Operation.HUE, np.trunc(255 * step.shift) if step.as_pillow else 6 * step.shift, step.as_pillow
        )


def _shift_hsv(schedule: Schedule, step: primitives.ShiftHsv, rows: Rows) -> None:
    schedule.apply(rows, Operation.HSV, *step.shifts.T)


def _gray(schedule: Schedule, step: primitives.Gray, rows: Rows) -> None:
    if schedule.channels > 1:
        rounds = step.as_pillow and schedule.eight_bit
        schedule.apply(rows, Operation.GRAY, 0.299 if rounds else 0.2989, 0.587, 0.114, 0.5 * rounds)
        schedule.channels = 1 if step.channels == 1 else schedule.channels
    if step.channels != schedule.channels:
        schedule.pick_channels(rows, 0, 0, step.channels)


def _reorder(schedule: Schedule, step: primitives.Reorder, rows: Rows) -> None:
    order = [range(schedule.channels)[channel] for channel in step.order]
    schedule.pick_channels(rows, order[0], order[1] - order[0] if len(order) > 1 else 0, len(order))


def _tone(schedule: Schedule, step: primitives.Tone, rows: Rows) -> None:
    if step.curve == "solarize":
        schedule.apply(
            rows, Operation.SOLARIZE, np.ceil(step.amount * 255 - 1e-4) if schedule.eight_bit else step.amount
        )
    elif step.curve == "posterize":
        levels = 2.0**step.amount
        per_unit = levels / 256 if schedule.eight_bit else levels
        schedule.apply(rows, Operation.POSTERIZE, per_unit, levels - 1, 1 / per_unit)
    else:
        equalizes = step.curve == "equalize"
        room = schedule.own(np.zeros((len(step.amount), schedule.channels * (256 if equalizes else 2)), np.float32))
        schedule.measure(rows, Measure.HISTOGRAM if equalizes else Measure.RANGE)
        schedule.apply(rows, Operation.LOOKUP if equalizes else Operation.STRETCH, 256, at=room)


def _lookup(schedule: Schedule, step: primitives.Lookup, rows: Rows) -> None:
    schedule.apply(rows, Operation.LOOKUP, at=schedule.own(step.table if schedule.eight_bit else step.table / 255))


def _keys(schedule: Schedule, keys: np.ndarray, sizes: np.ndarray, channels: int, uniform: bool = False) -> np.ndarray:
    if not schedule.on_host:
        return keys.view(np.int64)
    values, starts = noise.drawn_on_host(keys, sizes.prod(axis=1, dtype=np.int64) * channels, uniform)
    schedule.memory.append(values)
    return values.data_ptr() + starts * values.itemsize


def _noise(schedule: Schedule, step: primitives.Noise, rows: Rows) -> None:
    keys = _keys(schedule, step.keys, schedule.sizes(rows), schedule.channels if step.per_channel else 1)
    numbers = step.mean * schedule.white, step.sigma * schedule.white, step.clip, step.per_channel
    schedule.apply(rows, Operation.NOISE, *numbers, key=keys, placed=True)


def _erase(schedule: Schedule, step: primitives.Erase, rows: Rows) -> None:
    erased = (step.area[:, 2] > 0) & (step.area[:, 3] > 0)
    if not erased.any():
        return
    rows, step = schedule.among(rows, erased), step.take(erased)
    if step.value is None:
        keys = _keys(schedule, step.keys, step.area[:, 2:], schedule.channels, step.uniform)
        schedule.apply(rows, Operation.ERASE_WITH_NOISE, *step.area.T, at=step.uniform, key=keys, placed=True)
    else:
        paint = schedule.own(np.broadcast_to(step.value, (len(rows), schedule.channels)))
        schedule.apply(rows, Operation.ERASE, *step.area.T, at=paint, placed=True)


_ADDERS: dict[type[Primitive], Callable[[Schedule, Any, Rows], None]] = {
    primitives.Average: _average,
    primitives.Blend: _blend,
    primitives.Convert: _convert,
    primitives.Convolve: _convolve,
    primitives.Erase: _erase,
    primitives.Flip: _flip,
    primitives.Gray: _gray,
    primitives.Hue: _hue,
    primitives.Lookup: _lookup,
    primitives.Mix: _mix,
    primitives.Noise: _noise,
    primitives.Pad: _pad,
    primitives.Reorder: _reorder,
    primitives.ShiftHsv: _shift_hsv,
    primitives.Tone: _tone,
    primitives.Warp: _warp,
    primitives.Window: _window,
}
