"""Colour and tone. Like torchvision, these truncate to 8 bits rather than round."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.torch.kernel import Kernel, inside, no_numbers, per_sample, planes, white
from gpufeed.primitives import Blend, Convert, Geometry, Gray, Hue, Lookup, Reorder, ShiftHsv, Tone
from gpufeed.primitives.base import all_equal
from gpufeed.primitives.photometric import DULL


def _convert_numbers(step: Convert, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    return [part.terms(batch.eight_bit, batch.channels)[0][:, :, None, None] for part in step.parts(batch.eight_bit)]


def _convert(step: Convert, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    """The cast to a last step's dtype is left to the copy into the batch."""
    for part, (a, b, c) in zip(step.parts(batch.eight_bit), numbers, strict=True):
        if not part.terms(batch.eight_bit, batch.channels)[1]:
            x = torch.addcmul(b, x, a)
        else:
            x = x / a if part.mean is None else (x / a).sub_(b).div_(c)
    return x.to(step.dtype) if step.dtype in (torch.uint8, torch.float32) else x


CONVERT = Kernel(_convert_numbers, _convert)


def _luma(x: torch.Tensor, values: torch.Tensor, as_pillow: bool) -> torch.Tensor:
    """The grey of `x`, from its float copy `values`."""
    if x.shape[1] == 1:
        return values
    (red, green, blue), rounds = values.split(1, dim=1), as_pillow and x.dtype == torch.uint8
    luma = red.mul(0.299 if rounds else 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)
    return (luma.add_(0.5) if rounds else luma).floor_() if x.dtype == torch.uint8 else luma


def _own_pixels(batch: Geometry) -> list[np.ndarray]:
    """What keeps the padding out of an image's statistics, where there is any."""
    return [] if all_equal(batch.sizes) else inside(batch.sizes)


def _blend_numbers(step: Blend, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    if step.sharpens:
        rows, columns = inside(batch.sizes)
        return [per_sample(step.factor), rows[:, :, 2:], columns[..., 2:]]
    offset = np.zeros(len(batch)) if step.offset is None else step.offset * (255 if batch.eight_bit else 1)
    to_mean, to_gray = (per_sample(step.kinds == DULL.index(kind), bool) for kind in ("mean", "gray"))
    areas = per_sample(batch.sizes.prod(axis=1))
    return [per_sample(step.factor), per_sample(offset), to_mean, to_gray, areas, *_own_pixels(batch)]


def _blend(step: Blend, x: torch.Tensor, batch: Geometry, factor: torch.Tensor, *numbers: torch.Tensor) -> torch.Tensor:
    values = planes(x)
    if step.sharpens:
        dull = _smoothed(x, values, *numbers)
    elif x.shape[1] not in (1, 3):  # it has no grey, and can only go towards black
        dull = torch.zeros_like(factor)
    else:
        _, to_mean, to_gray, area, *own = numbers
        luma = _luma(x, values, step.as_pillow)
        mean = (torch.where(own[0] & own[1], luma, 0) if own else luma).sum((2, 3), keepdim=True).div_(area)
        mean = mean.add_(0.5).floor_() if step.as_pillow and x.dtype == torch.uint8 else mean
        dull = torch.where(to_gray, luma, torch.where(to_mean, mean, 0))
        del luma
    values.sub_(dull).mul_(factor).add_(dull if step.offset is None or step.sharpens else dull.add_(numbers[0]))
    return values.clamp_(0, white(x)).to(x.dtype)


def _smoothed(x: torch.Tensor, values: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Pillow's SMOOTH filter, which leaves the border as it is. `rows` and `columns` say what is no border."""
    smooth = values.clone()
    if min(x.shape[2:]) > 2:
        lines, middle = values[:, :, :-2] + values[:, :, 1:-1] + values[:, :, 2:], smooth[:, :, 1:-1, 1:-1]
        inner = (lines[..., :-2] + lines[..., 1:-1] + lines[..., 2:]).add_(middle, alpha=4).div_(13)
        middle.copy_(torch.where(rows & columns, inner.round_() if x.dtype == torch.uint8 else inner, middle))
    return smooth


BLEND = Kernel(_blend_numbers, _blend)


def _hue_numbers(step: Hue, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    """The shift in sixths of a turn, less each channel's own hue, plus half a turn."""
    sixths = np.zeros_like(step.shift) if step.as_pillow else 6 * step.shift
    numbers = [(sixths[:, None] - [0, 2, 4] + 3).astype(np.float32)[:, :, None, None]]
    return [*numbers, per_sample(np.trunc(255 * step.shift))] if step.as_pillow else numbers


def _hue(step: Hue, x: torch.Tensor, batch: Geometry, shift: torch.Tensor, *levels: torch.Tensor) -> torch.Tensor:
    if x.shape[1] == 1:
        return x
    # Small whole numbers hold 8-bit values' sums exactly, in half the memory of floats.
    highest, spread, sector = _hsv(planes(x, torch.int16 if x.dtype == torch.uint8 else torch.float32))
    if step.as_pillow:
        level = (sector / spread.clamp(min=1)).remainder_(6).mul_(42.5).add_(1e-3).floor_().add_(levels[0])
        spread = (spread / highest.clamp(min=1)).mul_(255).add_(1e-3).floor_().mul_(highest).div_(255)
        hues = torch.add(shift, level.remainder_(256), alpha=6 / 255)
    else:
        hues = torch.addcdiv(shift, sector, spread.clamp(min=1e-12))
    del sector
    turned = _rgb(hues, highest, spread)  # a rotation changes neither the highest value nor the spread
    return turned.add_(0.5).to(x.dtype) if x.dtype == torch.uint8 else turned


def _hsv(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The highest value, the spread, and the hue in sixths of a turn times the spread."""
    (red, green, blue), highest = values.split(1, dim=1), values.amax(1, keepdim=True)
    spread = highest - values.amin(1, keepdim=True)
    sector = torch.where(highest == green, (blue - red).add_(spread, alpha=2), (red - green).add_(spread, alpha=4))
    return highest, spread, torch.where(highest == red, green - blue, sector)


def _rgb(hues: torch.Tensor, highest: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
    """Each channel is highest within one sixth of its own hue, and lowest from two sixths away."""
    away = hues.remainder_(6).sub_(3).abs_()
    return torch.addcmul(highest, away.sub_(1).clamp_(0, 1), spread, value=-1, out=hues)


HUE = Kernel(_hue_numbers, _hue)


def _shift_hsv_numbers(step: ShiftHsv, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    return [*_hue_numbers(Hue(step.shifts[:, 0] / 180), batch, device), *map(per_sample, step.shifts.T[1:])]


def _shift_hsv(step: ShiftHsv, x: torch.Tensor, batch: Geometry, *shifts: torch.Tensor) -> torch.Tensor:
    values = planes(x) if x.dtype == torch.uint8 else planes(x).mul_(255).add_(0.5).floor_().clamp_(0, 255)
    highest, spread, sector = _hsv(values)
    saturation, hue = _quotient(spread, 255, highest), _quotient(sector, 30, spread)
    saturation = torch.where(saturation > 0, (saturation + shifts[1]).clamp_(0, 255), 0)
    highest.add_(shifts[2]).clamp_(0, 255)
    values = _rgb(hue.div_(30) + shifts[0], highest, saturation.mul_(highest).div_(255)).add_(1e-4).floor_()
    return values.to(x.dtype) if x.dtype == torch.uint8 else values.div_(255)


def _quotient(part: torch.Tensor, unit: int, whole: torch.Tensor) -> torch.Tensor:
    """part * unit / whole, rounded as in OpenCV's fixed-point arithmetic."""
    return torch.div(unit * 4096, whole.clamp(min=1)).round_().mul_(part).div_(4096).add_(0.5).floor_()


SHIFT_HSV = Kernel(_shift_hsv_numbers, _shift_hsv)


def _gray(step: Gray, x: torch.Tensor, batch: Geometry) -> torch.Tensor:
    return _luma(x, planes(x), step.as_pillow).to(x.dtype).repeat(1, step.channels, 1, 1)


GRAY = Kernel(no_numbers, _gray)


def _reorder(step: Reorder, x: torch.Tensor, batch: Geometry) -> torch.Tensor:
    return torch.stack([x[:, channel] for channel in step.order], dim=1)


REORDER = Kernel(no_numbers, _reorder)


def _tone_numbers(step: Tone, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    if step.curve == "solarize":
        return [per_sample(np.ceil(step.amount * 255 - 1e-4) if batch.eight_bit else step.amount)]
    if step.curve == "posterize":
        return [per_sample(256 - 2 ** (8 - step.amount), np.uint8) if batch.eight_bit else per_sample(2**step.amount)]
    return _own_pixels(batch)


def _tone(step: Tone, x: torch.Tensor, batch: Geometry, *numbers: torch.Tensor) -> torch.Tensor:
    if step.curve == "solarize":
        return torch.where(x >= numbers[0], ~x if batch.eight_bit else 1 - x, x)
    if step.curve == "posterize":
        (levels,) = numbers
        return x & levels if batch.eight_bit else (x * levels).floor_().clamp_(min=0).minimum(levels - 1).div_(levels)
    own = numbers[0] & numbers[1] if numbers else None
    return _equalized(x, own) if step.curve == "equalize" else _stretched(x, own)


def _stretched(x: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
    values = x.float() if own is None else torch.where(own, x, x[:, :, :1, :1]).float()
    lowest = values.amin((2, 3), keepdim=True)
    spread = (values.amax((2, 3), keepdim=True) - lowest).mul_(1 / white(x))
    flat = spread == 0
    return values.sub_(lowest.masked_fill_(flat, 0)).div_(spread.masked_fill_(flat, 1)).clamp_(0, white(x)).to(x.dtype)


def _levels(x: torch.Tensor) -> torch.Tensor:
    """(N, C, pixels) numbers from 0 to 255."""
    return (x if x.dtype == torch.uint8 else (x * (256 - 1e-3)).nan_to_num_().clamp_(0, 255)).long().flatten(2)


def _equalized(x: torch.Tensor, own: torch.Tensor | None) -> torch.Tensor:
    """Pillow's curve, on 256 levels for floats too."""
    levels = _levels(x)
    counted = levels.new_ones(()) if own is None else own.long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, counted.expand_as(levels))
    below = counts.cumsum(2).sub_(counts)
    step = (below * (counts > 0)).amax(2, keepdim=True) // 255  # the brightest level's pixels do not count
    curve = ((below + step // 2) // step.clamp(min=1)).clamp_(max=255)
    curve = torch.where(step > 0, curve, torch.arange(256, device=x.device)).to(x.dtype)
    return (curve if x.dtype == torch.uint8 else curve.mul_(1 / 255)).gather(2, levels).view(x.shape)


TONE = Kernel(_tone_numbers, _tone)


def _lookup_numbers(step: Lookup, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    return [step.table.astype(np.uint8) if batch.eight_bit else (step.table / 255).astype(np.float32)]


def _lookup(step: Lookup, x: torch.Tensor, batch: Geometry, table: torch.Tensor) -> torch.Tensor:
    return table.gather(1, _levels(x).flatten(1)).view(x.shape)


LOOKUP = Kernel(_lookup_numbers, _lookup)
