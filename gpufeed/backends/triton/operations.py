"""The operations on a pixel's values. See `passes.Operation`."""

import math

import triton
import triton.language as tl

from gpufeed.backends import noise
from gpufeed.backends.triton.fields import code, in_operation
from gpufeed.backends.triton.readers import nearest, sine, whole

_FIRST, _SECOND, _ANGLE_BITS = map(tl.constexpr, (noise.FIRST, noise.SECOND, noise.ANGLE_BITS))
_ANGLES, _RADIUS_MASK = tl.constexpr(2**noise.ANGLE_BITS), tl.constexpr(2 ** (32 - noise.ANGLE_BITS) - 1)
_RADIUS_UNIT, _ANGLE_UNIT = (
    tl.constexpr(2.0 ** (noise.ANGLE_BITS - 32)),
    tl.constexpr(2 * math.pi / 2**noise.ANGLE_BITS),
)


@triton.jit
def _limited(value: tl.tensor, white: tl.tensor) -> tl.tensor:
    """Like torchvision, this truncates to 8 bits."""
    value = tl.clamp(value, 0.0, white, tl.PropagateNan.ALL)
    return tl.where(white > 1.0, tl.floor(value), value)


@triton.jit
def luma(r: tl.tensor, g: tl.tensor, b: tl.tensor, white: tl.tensor, rounding: tl.tensor) -> tl.tensor:
    grey = r * tl.where(rounding > 0.0, 0.299, 0.2989) + g * 0.587 + b * 0.114 + rounding
    return tl.where(white > 1.0, tl.floor(grey), grey)


@triton.jit
def level(value: tl.tensor, white: tl.tensor) -> tl.tensor:
    """From 0 to 255, even for a NaN."""
    value = tl.where(white > 1.0, value, value * 255.999)
    return tl.where(value > 0.0, tl.minimum(value, 255.0), 0.0).to(tl.int32)


@triton.jit
def _hsv(r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tuple:
    """The highest value, the spread, and the hue in sixths of a turn times the spread."""
    highest = tl.maximum(tl.maximum(r, g), b)
    spread = highest - tl.minimum(tl.minimum(r, g), b)
    sector = tl.where(highest == g, b - r + 2.0 * spread, r - g + 4.0 * spread)
    return highest, spread, tl.where(highest == r, g - b, sector)


@triton.jit
def _turned(
    away: tl.tensor, highest: tl.tensor, spread: tl.tensor, white: tl.tensor, rounding: tl.constexpr
) -> tl.tensor:
    """A channel is highest within one sixth of a turn from its own hue, and lowest from two sixths away."""
    away = tl.abs(away - 6.0 * nearest(away * (1.0 / 6.0)))
    value = highest - tl.clamp(away - 1.0, 0.0, 1.0) * spread
    return tl.where(white > 1.0, tl.floor(value + rounding), value)


@triton.jit
def _quotient(part: tl.tensor, unit: tl.constexpr, total: tl.tensor) -> tl.tensor:
    """part * unit / total, rounded as in OpenCV's fixed-point arithmetic."""
    return tl.floor(nearest(tl.div_rn(unit * 4096.0, tl.maximum(total, 1.0))) * part * (1.0 / 4096.0) + 0.5)


@triton.jit
def across_channels(operation: tl.tensor, r: tl.tensor, g: tl.tensor, b: tl.tensor) -> tl.tuple:
    """For SATURATE, HUE, HSV and GRAY."""
    kind, floats = tl.load(operation + in_operation("code")), operation.to(tl.pointer_type(tl.float32))
    numbers, white = floats + in_operation("numbers_0"), tl.load(floats + in_operation("white"))
    p = tl.load(numbers)
    if kind == code("Operation.SATURATE"):
        dull = luma(r, g, b, white, tl.load(numbers + 3))
        base = dull + tl.load(numbers + 2)
        r, g = _limited((r - dull) * p + base, white), _limited((g - dull) * p + base, white)
        b = _limited((b - dull) * p + base, white)
    elif kind == code("Operation.HUE"):
        highest, spread, sector = _hsv(r, g, b)
        sector = sector / tl.maximum(spread, 1e-12)
        if tl.load(numbers + 1) > 0.0:  # as Pillow
            sector = tl.floor(tl.where(sector < 0.0, sector + 6.0, sector) * 42.5 + 1e-3) + p
            sector = (sector - 256.0 * tl.floor(sector * (1.0 / 256.0))) * (6.0 / 255.0)
            spread = tl.floor(255.0 * spread / tl.maximum(highest, 1.0) + 1e-3) * highest * (1.0 / 255.0)
        else:
            sector = sector + p
        r = _turned(sector, highest, spread, white, 0.5)
        g = _turned(sector - 2.0, highest, spread, white, 0.5)
        b = _turned(sector - 4.0, highest, spread, white, 0.5)
    elif kind == code("Operation.HSV"):
        up, down = tl.where(white > 1.0, 1.0, 255.0), tl.where(white > 1.0, 1.0, 1.0 / 255.0)
        highest, spread, sector = _hsv(whole(r * up), whole(g * up), whole(b * up))
        saturation, sector = _quotient(spread, 255, highest), (_quotient(sector, 30, spread) + p) * (1.0 / 30.0)
        saturation = tl.where(saturation > 0.0, tl.clamp(saturation + tl.load(numbers + 1), 0.0, 255.0), 0.0)
        highest = tl.clamp(highest + tl.load(numbers + 2), 0.0, 255.0)
        spread = saturation * highest * (1.0 / 255.0)
        r = _turned(sector, highest, spread, white * up, 1e-4) * down
        g = _turned(sector - 2.0, highest, spread, white * up, 1e-4) * down
        b = _turned(sector - 4.0, highest, spread, white * up, 1e-4) * down
    else:
        grey = r * p + g * tl.load(numbers + 1) + b * tl.load(numbers + 2) + tl.load(numbers + 3)
        grey = tl.where(white > 1.0, tl.floor(grey), grey)
        r, g, b = grey, grey, grey
    return r, g, b


@triton.jit
def _noise(operation: tl.tensor, places: tl.tensor, wanted: tl.tensor, drawn: tl.constexpr) -> tl.tensor:
    """`noise.hashed`, or on the CPU the noise that has been drawn."""
    if drawn:
        address = tl.load(operation.to(tl.pointer_type(tl.int64)) + in_operation("key"))
        value = tl.load(address.to(tl.pointer_type(tl.float32)) + places, wanted, 0.0)
    else:
        bits = places + tl.load(operation + 2 * in_operation("key"))
        bits = ((bits ^ ((bits >> 16) & 0xFFFF)) * _FIRST) ^ tl.load(operation + 2 * in_operation("key") + 1)
        bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * _SECOND
        bits = bits ^ ((bits >> 16) & 0xFFFF)
        uniform = (((bits >> _ANGLE_BITS) & _RADIUS_MASK).to(tl.float32) + 0.5) * _RADIUS_UNIT
        normal = tl.sqrt(-2.0 * tl.log(uniform)) * _cosine(bits & (_ANGLES - 1))
        value = tl.where(tl.load(operation + in_operation("at")) == 1, uniform, normal)
    return value


@triton.jit
def _cosine(steps: tl.tensor) -> tl.tensor:
    """As the sine of an angle within a quarter turn."""
    return sine((tl.abs(steps - _ANGLES // 2) - _ANGLES // 4).to(tl.float32) * _ANGLE_UNIT)


@triton.jit
def erased(operation: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Which pixels lie in the operation's area."""
    area = operation.to(tl.pointer_type(tl.float32)) + in_operation("numbers_0")
    down, across = y - tl.load(area).to(tl.int32), x - tl.load(area + 1).to(tl.int32)
    return (
        (down >= 0)
        & (down < tl.load(area + 2).to(tl.int32))
        & (across >= 0)
        & (across < tl.load(area + 3).to(tl.int32))
    )


@triton.jit
def on_channel(
    operation: tl.tensor,
    constants: tl.tensor,
    value: tl.tensor,
    channel: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    drawn: tl.constexpr,
) -> tl.tensor:
    """For all other operations."""
    kind, floats = tl.load(operation + in_operation("code")), operation.to(tl.pointer_type(tl.float32))
    numbers, white = floats + in_operation("numbers_0"), tl.load(floats + in_operation("white"))
    channels, terms = tl.load(operation + in_operation("channels")), constants + tl.load(operation + in_operation("at"))
    channel, p, q = tl.minimum(channel, channels - 1), tl.load(numbers), tl.load(numbers + 1)
    if kind == code("Operation.SCALE"):
        value = value * tl.load(terms + channel) + tl.load(terms + channels + channel)
    elif kind == code("Operation.BLEND"):
        value = _limited((value - q) * p + (q + tl.load(numbers + 2)), white)
    elif kind == code("Operation.DIVIDE"):
        value = tl.div_rn(value, tl.load(terms + channel)) - tl.load(terms + channels + channel)
        value = tl.div_rn(value, tl.load(terms + 2 * channels + channel))
    elif kind == code("Operation.POSTERIZE"):
        value = tl.clamp(tl.floor(value * p), 0.0, q, tl.PropagateNan.ALL) * tl.load(numbers + 2)
    elif kind == code("Operation.SOLARIZE"):
        value = tl.where(value >= p, white - value, value)
    elif kind == code("Operation.STRETCH"):
        value = _limited(tl.div_rn(value - tl.load(terms + channel), tl.load(terms + channels + channel)), white)
    elif kind == code("Operation.LOOKUP"):
        value = tl.load(terms + p.to(tl.int32) * channel + level(value, white))
    elif kind == code("Operation.NOISE"):
        value += (
            _noise(operation, (channel * tl.load(numbers + 3).to(tl.int32) * height + y) * width + x, y >= 0, drawn) * q
            + p
        )
        clipped = tl.where(tl.load(numbers + 2) != 0.0, tl.clamp(value, 0.0, white, tl.PropagateNan.ALL), value)
        value = tl.where(white > 1.0, whole(value), clipped)
    elif kind == code("Operation.ERASE"):
        value = tl.where(erased(operation, y, x), tl.load(terms + channel), value)
    else:
        tall, wide, inside = (
            tl.load(numbers + 2).to(tl.int32),
            tl.load(numbers + 3).to(tl.int32),
            erased(operation, y, x),
        )
        paint = _noise(operation, (channel * tall + y - p.to(tl.int32)) * wide + x - q.to(tl.int32), inside, drawn)
        levels = (tl.load(operation + in_operation("at")) == 1) & (white > 1.0)
        value = tl.where(inside, tl.where(levels, tl.floor(paint * 256.0), paint), value)
    return value
