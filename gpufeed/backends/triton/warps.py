"""Affine maps and perspectives. `further` points to the constants of `Reader.WARP`."""

import triton
import triton.language as tl

from gpufeed.backends.triton.fields import at, code
from gpufeed.backends.triton.readers import bordered, cubic_weight, whole

#: Beyond this, `nearest` no longer rounds.
_FAR = tl.constexpr(2.0**22)


@triton.jit
def _bounded(place: tl.tensor) -> tl.tensor:
    """Even a NaN becomes a number."""
    return tl.where(place > -_FAR, tl.minimum(place, _FAR), -_FAR)


@triton.jit
def warp_places(row: tl.tensor, further: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Where each pixel comes from."""
    numbers = row.to(tl.pointer_type(tl.float32)) + at("numbers_0")
    height, width = tl.load(row + at("size_y")).to(tl.float32), tl.load(row + at("size_x")).to(tl.float32)
    down = y.to(tl.float32) - (tl.load(row + at("out_y")) - 1).to(tl.float32) * 0.5
    across = x.to(tl.float32) - (tl.load(row + at("out_x")) - 1).to(tl.float32) * 0.5
    divisor = tl.load(further + 1) * down + tl.load(further + 2) + tl.load(further) * across
    v = tl.div_rn(tl.load(numbers + 1) * down + tl.load(numbers + 2) + tl.load(numbers) * across, divisor)
    u = tl.div_rn(tl.load(numbers + 4) * down + tl.load(numbers + 5) + tl.load(numbers + 3) * across, divisor)
    return _bounded((u + 1.0) * (height * 0.5) - 0.5), _bounded((v + 1.0) * (width * 0.5) - 0.5)


@triton.jit
def _tap(place: tl.tensor, offset: tl.tensor, side: tl.tensor, border: tl.tensor, a: tl.tensor) -> tl.tuple:
    """Its pixel, whether the fill stands in for that, and its weight."""
    tap = tl.floor(place).to(tl.int32) + offset
    shown, distance = bordered(tap, side, border), tl.abs(tap.to(tl.float32) - place)
    weight = cubic_weight(distance, a) if a != 0.0 else 1.0 - distance
    return shown, (shown != tap) & (border == code("Border.CONSTANT")), weight


@triton.jit
def _finished(
    value: tl.tensor, share: tl.tensor, fill: tl.tensor, mode: tl.tensor, eight_bit: tl.constexpr
) -> tl.tensor:
    if mode == code("Edge.HARD"):
        value = tl.where(share > 0.0, value - (0.499 if eight_bit else 0.0), fill)
    elif mode == code("Edge.FADING"):  # its taps have met the fill where torchvision's meet zeros
        value = tl.where(share == 1.0, value, fill + (value - fill * (2.0 - share)) * share)
    return whole(value) if eight_bit else value


@triton.jit
def warp_interpolated(
    row: tl.tensor, further: tl.tensor, planes: tl.tuple, y: tl.tensor, x: tl.tensor, fills: tl.tuple
) -> tl.tuple:
    longs, mode = row.to(tl.pointer_type(tl.int64)), tl.load(row + at("mode"))
    down, across = tl.load(longs + at("strides_y")), tl.load(longs + at("strides_x"))
    height, width = tl.load(row + at("size_y")), tl.load(row + at("size_x"))
    border, a = tl.load(further + 3).to(tl.int32), tl.load(further + 4)
    u, v = warp_places(row, further, y, x)
    zero, first = tl.full(y.shape, 0.0, tl.float32), tl.where(a != 0.0, -1, 0)
    r, g, b, i = zero, zero, zero, first
    while i < 2 - first:
        line, above_or_below, line_weight = _tap(u, i, height, border, a)
        j = first
        while j < 2 - first:
            column, beside, weight = _tap(v, j, width, border, a)
            place, filled, weight = line * down + column * across, above_or_below | beside, line_weight * weight
            r += weight * tl.where(filled, fills[0], tl.load(planes[0] + place).to(tl.float32))
            g += weight * tl.where(filled, fills[1], tl.load(planes[1] + place).to(tl.float32))
            b += weight * tl.where(filled, fills[2], tl.load(planes[2] + place).to(tl.float32))
            j += 1
        i += 1
    beyond_y = tl.abs(u - tl.clamp(u, 0.0, height.to(tl.float32) - 1.0))
    beyond_x = tl.abs(v - tl.clamp(v, 0.0, width.to(tl.float32) - 1.0))
    share = tl.maximum(1.0 - beyond_y, 0.0) * tl.maximum(1.0 - beyond_x, 0.0)
    if mode == code("Edge.HARD"):
        share = tl.where((beyond_y <= 0.5) & (beyond_x <= 0.5), 1.0, 0.0)
    eight_bit: tl.constexpr = planes[0].dtype.element_ty == tl.uint8
    r, g = _finished(r, share, fills[0], mode, eight_bit), _finished(g, share, fills[1], mode, eight_bit)
    return r, g, _finished(b, share, fills[2], mode, eight_bit)
