"""The readers. Each gives three planes' values at the rows `y` and the columns `x` of its result.

`red`, `green` and `blue` point to the planes. Every place is clamped into the image before it is read.
"""

import math

import triton
import triton.language as tl

from gpufeed.backends.triton.fields import at, code

#: Adding this and taking it away again rounds a float32 to the nearest whole number, and a tie to the even one.
_ROUNDING = tl.constexpr(12582912.0)
_THIRD_OF_PI, _LANCZOS_SCALE = tl.constexpr(math.pi / 3), tl.constexpr(3 / math.pi**2)


@triton.jit
def whole(value: tl.tensor) -> tl.tensor:
    return tl.clamp(tl.floor(value + 0.5), 0.0, 255.0)


@triton.jit
def nearest(value: tl.tensor) -> tl.tensor:
    return (value + _ROUNDING) - _ROUNDING


@triton.jit
def extended(place: tl.tensor, extent: tl.tensor, repeats_edge: tl.tensor) -> tl.tensor:
    """The pixel that a reflection shows at `place`."""
    period = tl.maximum(2 * (extent - 1 + repeats_edge), 1)
    place = tl.where(place < 0, -place - repeats_edge, place) % period
    return tl.where(place < extent, place, period - repeats_edge - place)


@triton.jit
def bordered(place: tl.tensor, extent: tl.tensor, border: tl.tensor) -> tl.tensor:
    """The pixel that a Border shows at `place`, or for a constant one the nearest."""
    if border == code("Border.WRAP"):
        place = (place % extent + extent) % extent
    elif border >= code("Border.REFLECT"):
        place = extended(place, extent, (border == code("Border.SYMMETRIC")).to(tl.int32))
    return tl.minimum(tl.maximum(place, 0), extent - 1)


@triton.jit
def cubic_weight(distance: tl.tensor, a: tl.tensor) -> tl.tensor:
    near = ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0
    far = a * (distance - 1.0) * (distance - 2.0) * (distance - 2.0)
    return tl.where(distance < 1.0, near, tl.where(distance < 2.0, far, 0.0))


@triton.jit
def sine(angle: tl.tensor) -> tl.tensor:
    """Within a quarter turn of 0. The library's needs a stack, for huge angles."""
    square = angle * angle
    return angle * (1.0 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * (1 / 362880)))))


@triton.jit
def _weight(distance: tl.tensor, mode: tl.tensor) -> tl.tensor:
    if (mode & code("Filter.LANCZOS")) != 0:
        third = sine(tl.minimum(distance, 3.0 - distance) * _THIRD_OF_PI)  # the sine of the whole follows from it
        weight = (3.0 - 4.0 * third * third) * (third / distance) * (third / distance) * _LANCZOS_SCALE
        # The sine would miss its zeros, and let a NaN through.
        weight = tl.where(
            (distance >= 3.0) | (distance == tl.floor(distance)), (distance == 0.0).to(tl.float32), weight
        )
    elif (mode & code("Filter.CUBIC")) != 0:
        weight = cubic_weight(distance, tl.where((mode & code("Filter.ANTIALIAS")) != 0, -0.5, -0.75))
    else:
        weight = tl.maximum(1.0 - distance, 0.0)
    return weight


@triton.jit
def resample(row: tl.tensor, red: tl.tensor, green: tl.tensor, blue: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tuple:
    """As Pillow does it: along each row first, with 8-bit values rounded in between."""
    longs, numbers = row.to(tl.pointer_type(tl.int64)), row.to(tl.pointer_type(tl.float32)) + at("numbers_0")
    last_y, last_x = tl.load(row + at("size_y")).to(tl.float32) - 1.0, tl.load(row + at("size_x")).to(tl.float32) - 1.0
    down, across, mode = tl.load(longs + at("strides_y")), tl.load(longs + at("strides_x")), tl.load(row + at("mode"))
    # Antialiasing drops the taps beyond the edge, where plain interpolation repeats the edge.
    repeats = (mode & code("Filter.ANTIALIAS")) == 0
    radius = tl.where((mode & code("Filter.LANCZOS")) != 0, 3.0, tl.where((mode & code("Filter.CUBIC")) != 0, 2.0, 1.0))
    eight_bit: tl.constexpr = red.dtype.element_ty == tl.uint8
    centre_y = tl.load(numbers) + y.to(tl.float32) * tl.load(numbers + 2) - 0.5
    centre_x = tl.load(numbers + 1) + x.to(tl.float32) * tl.load(numbers + 3) - 0.5
    stretch_y, stretch_x = tl.load(numbers + 4), tl.load(numbers + 5)
    top, left = tl.floor(centre_y - radius * stretch_y + 1.0), tl.floor(centre_x - radius * stretch_x + 1.0)
    tall, wide, shrink_y, shrink_x = (
        2.0 * radius * stretch_y,
        2.0 * radius * stretch_x,
        1.0 / stretch_y,
        1.0 / stretch_x,
    )
    zero = tl.full(y.shape, 0.0, tl.float32)
    r, g, b, total, i = zero, zero, zero, zero, 0.0
    while i < tall:
        tap_y = top + i
        inner_y = tl.clamp(tap_y, 0.0, last_y)
        line, line_r, line_g, line_b, line_total, j = inner_y.to(tl.int32) * down, zero, zero, zero, zero, 0.0
        while j < wide:
            tap = left + j
            inner, distance = tl.clamp(tap, 0.0, last_x), tl.abs(tap - centre_x) * shrink_x
            weight = _weight(distance, mode)
            weight = tl.where(repeats | (inner == tap), weight, 0.0)
            place, counts = line + inner.to(tl.int32) * across, weight != 0.0  # zero times a NaN is a NaN
            line_r = tl.fma(weight, tl.load(red + place, counts, 0).to(tl.float32), line_r)
            line_g = tl.fma(weight, tl.load(green + place, counts, 0).to(tl.float32), line_g)
            line_b = tl.fma(weight, tl.load(blue + place, counts, 0).to(tl.float32), line_b)
            line_total += weight
            j += 1.0
        distance_y, share = tl.abs(tap_y - centre_y) * shrink_y, 1.0 / line_total
        line_weight = _weight(distance_y, mode)
        line_weight = tl.where(repeats | (inner_y == tap_y), line_weight, 0.0)
        line_r, line_g, line_b = line_r * share, line_g * share, line_b * share
        if eight_bit:
            line_r, line_g, line_b = whole(line_r), whole(line_g), whole(line_b)
        else:
            unread = line_weight == 0.0
            line_r, line_g, line_b = (
                tl.where(unread, 0.0, line_r),
                tl.where(unread, 0.0, line_g),
                tl.where(unread, 0.0, line_b),
            )
        r, g, b = tl.fma(line_weight, line_r, r), tl.fma(line_weight, line_g, g), tl.fma(line_weight, line_b, b)
        total += line_weight
        i += 1.0
    r, g, b = r / total, g / total, b / total
    if eight_bit:
        r, g, b = whole(r), whole(g), whole(b)
    return r, g, b


@triton.jit
def filtered(
    row: tl.tensor, planes: tl.tuple, y: tl.tensor, x: tl.tensor, constants: tl.tensor, exact: tl.constexpr
) -> tl.tuple:
    """`exact` sums are whole numbers of 2**24ths."""
    kind: tl.constexpr = tl.uint32 if exact else tl.float32
    longs, numbers = row.to(tl.pointer_type(tl.int64)), row.to(tl.pointer_type(tl.float32)) + at("numbers_0")
    height, width, weights = (
        tl.load(row + at("size_y")),
        tl.load(row + at("size_x")),
        constants + tl.load(row + at("at")),
    )
    down, across = tl.load(longs + at("strides_y")), tl.load(longs + at("strides_x"))
    tall, wide, zero = (
        tl.load(numbers).to(tl.int32),
        tl.load(numbers + 1).to(tl.int32),
        tl.full(y.shape, 0, kind),
    )
    r, g, b, i, border = zero, zero, zero, 0, tl.load(row + at("mode"))
    while i < tall:
        line, j = bordered(y + i - tall // 2, height, border) * down, 0
        while j < wide:
            weight = tl.load(weights + i * wide + j)
            if weight != 0.0:
                share = (weight * (16777216.0 if exact else 1.0)).to(kind)
                place = line + bordered(x + j - wide // 2, width, border) * across
                r += share * tl.load(planes[0] + place).to(kind)
                g += share * tl.load(planes[1] + place).to(kind)
                b += share * tl.load(planes[2] + place).to(kind)
            j += 1
        i += 1
    if exact:
        r, g, b = (r + 0x800000) >> 24, (g + 0x800000) >> 24, (b + 0x800000) >> 24
    factor = tl.load(numbers + 2)
    red, green, blue = r.to(tl.float32) * factor, g.to(tl.float32) * factor, b.to(tl.float32) * factor
    if tl.load(row + at("eight_bit")):
        red, green, blue = whole(red), whole(green), whole(blue)
    return red, green, blue


@triton.jit
def sharpened(row: tl.tensor, plane: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """One plane's blend with Pillow's SMOOTH filter, which leaves the border as it is."""
    longs, factor = row.to(tl.pointer_type(tl.int64)), tl.load(row.to(tl.pointer_type(tl.float32)) + at("numbers_0"))
    down, across = tl.load(longs + at("strides_y")), tl.load(longs + at("strides_x"))
    inner = (y > 0) & (x > 0) & (y < tl.load(row + at("size_y")) - 1) & (x < tl.load(row + at("size_x")) - 1)
    middle = plane + (y * down + x * across)
    value = tl.load(middle).to(tl.float32)
    total, tap = 4.0 * value, 0
    while tap < 9:
        total += tl.load(middle + ((tap // 3 - 1) * down + (tap % 3 - 1) * across), inner, 0).to(tl.float32)
        tap += 1
    eight_bit = tl.load(row + at("eight_bit")) != 0
    dull = tl.where(inner, tl.where(eight_bit, whole(total / 13.0), total / 13.0), value)
    value = tl.clamp((value - dull) * factor + dull, 0.0, tl.where(eight_bit, 255.0, 1.0), tl.PropagateNan.ALL)
    return tl.where(eight_bit, tl.floor(value), value)


@triton.jit
def mixed(row: tl.tensor, own: tl.tensor, pointers: tl.tensor, y: tl.tensor, x: tl.tensor) -> tl.tensor:
    """One plane's values `own`, which lie at `pointers`, mixed with the other image's."""
    longs, numbers = row.to(tl.pointer_type(tl.int64)), row.to(tl.pointer_type(tl.float32)) + at("numbers_0")
    apart = (tl.load(longs + at("other")) - tl.load(longs + at("source"))) // (
        pointers.dtype.element_ty.primitive_bitwidth // 8
    )
    down, across = y.to(tl.float32) - tl.load(numbers + 1), x.to(tl.float32) - tl.load(numbers + 2)
    inside = (down >= 0.0) & (down < tl.load(numbers + 3)) & (across >= 0.0) & (across < tl.load(numbers + 4))
    theirs, share = tl.load(pointers + apart, inside, 0).to(tl.float32), tl.load(numbers)
    return tl.where(inside, tl.where(share == 0.0, theirs, theirs + (own - theirs) * share), own)
