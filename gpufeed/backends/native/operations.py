"""The operations on a strip's values, and the measurements that three of them need. See `passes.Operation`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpufeed.backends.native.driver import allocate
from gpufeed.backends.native.machine import clamp, floor, nearest, operation_at
from gpufeed.backends.native.readers import copy_run, line_of, whole
from gpufeed.backends.passes import OPERATION
from gpufeed.base.pointers import (
    bytes_of,
    doubles_at,
    floats_at,
    helper,
    larger,
    longs_at,
    set_bytes,
    shifted,
    smaller,
    unrolled,
)

f32 = np.float32
_OPERATION_BYTES = OPERATION.itemsize


@helper
def _limited(value: Any, white: Any) -> Any:
    """Like torchvision, this truncates to 8 bits."""
    value = clamp(value, f32(0), white)
    return floor(value) if white > 1 else value


@helper
def _luma(red: Any, green: Any, blue: Any, white: Any, rounding: Any) -> Any:
    luma = red * f32(0.299 if rounding else 0.2989) + green * f32(0.587) + blue * f32(0.114) + rounding
    return floor(luma) if white > 1 else luma


@helper
def _planes(strip: Any, job: Any) -> tuple[Any, Any, Any]:
    return strip, shifted(strip, job.capacity), shifted(strip, 2 * job.capacity)


@helper
def _terms(operation: Any, job: Any, channel: int) -> tuple[Any, Any]:
    terms = shifted(floats_at(job.constants), operation.at + channel)
    return terms[0], terms[operation.channels]


def scale(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    for channel in range(operation.channels):
        (a, b), plane = _terms(operation, job, channel), shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            plane[at] = plane[at] * a + b
    return 1


def divide(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    for channel in range(operation.channels):
        (a, b), plane = _terms(operation, job, channel), shifted(strip, channel * job.capacity)
        c = floats_at(job.constants)[operation.at + 2 * operation.channels + channel]
        for at in range(height * row.out_x if a != 1 else 0):
            plane[at] /= a
        for at in range(height * row.out_x if b != 0 or c != 1 else 0):
            plane[at] = (plane[at] - b) / c
    return 1


def blend(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    factor, dull, white = operation.numbers_0, operation.numbers_1, operation.white
    base = dull + operation.numbers_2
    for channel in range(operation.channels):
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            plane[at] = _limited((plane[at] - dull) * factor + base, white)
    return 1


def saturate(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    (reds, greens, blues), factor, white = _planes(strip, job), operation.numbers_0, operation.white
    offset, rounding = operation.numbers_2, operation.numbers_3
    for at in range(height * row.out_x):
        red, green, blue = reds[at], greens[at], blues[at]
        dull = _luma(red, green, blue, white, rounding)
        reds[at] = _limited((red - dull) * factor + (dull + offset), white)
        greens[at] = _limited((green - dull) * factor + (dull + offset), white)
        blues[at] = _limited((blue - dull) * factor + (dull + offset), white)
    return 1


@helper
def _hsv(red: Any, green: Any, blue: Any) -> tuple[Any, Any, Any]:
    """The highest value, the spread, and the hue in sixths of a turn times the spread."""
    highest = clamp(red, clamp(green, blue, f32(np.inf)), f32(np.inf))
    spread = highest - clamp(red, f32(-np.inf), clamp(green, f32(-np.inf), blue))
    sector = blue - red + f32(2) * spread if highest == green else red - green + f32(4) * spread
    return highest, spread, green - blue if highest == red else sector


@helper
def _turned(away: Any, highest: Any, spread: Any, white: Any, rounding: Any) -> Any:
    """A channel is highest within one sixth of a turn from its own hue, and lowest from two sixths away."""
    away = abs(away - f32(6) * nearest(away * f32(1 / 6)))
    value = highest - clamp(away - f32(1), f32(0), f32(1)) * spread
    return floor(value + f32(rounding)) if white > 1 else value


def hue(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    (reds, greens, blues), shift, white = _planes(strip, job), operation.numbers_0, operation.white
    as_pillow = operation.numbers_1 > 0
    for at in range(height * row.out_x):
        highest, spread, sector = _hsv(reds[at], greens[at], blues[at])
        sector = sector / clamp(spread, f32(1e-12), f32(np.inf))
        if as_pillow:
            level = floor((sector + f32(6) if sector < 0 else sector) * f32(42.5) + f32(1e-3)) + shift
            sector = (level - f32(256) * floor(level * f32(1 / 256))) * f32(6 / 255)
            spread = floor(f32(255) * spread / clamp(highest, f32(1), f32(255)) + f32(1e-3)) * highest * f32(1 / 255)
        else:
            sector += shift
        reds[at] = _turned(sector, highest, spread, white, 0.5)
        greens[at] = _turned(sector - f32(2), highest, spread, white, 0.5)
        blues[at] = _turned(sector - f32(4), highest, spread, white, 0.5)
    return 1


@helper
def _quotient(part: Any, unit: int, total: Any) -> Any:
    """part * unit / total, rounded as in OpenCV's fixed-point arithmetic."""
    return floor(nearest(f32(unit * 4096) / clamp(total, f32(1), f32(255))) * part * f32(1 / 4096) + f32(0.5))


def hsv(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    (reds, greens, blues), up, down = _planes(strip, job), f32(255) / operation.white, operation.white / f32(255)
    p, q, r = operation.numbers_0, operation.numbers_1, operation.numbers_2
    for at in range(height * row.out_x):
        highest, spread, sector = _hsv(whole(reds[at] * up), whole(greens[at] * up), whole(blues[at] * up))
        saturation, sector = _quotient(spread, 255, highest), (_quotient(sector, 30, spread) + p) * f32(1 / 30)
        highest = clamp(highest + r, f32(0), f32(255))
        spread = clamp(saturation + q, f32(0), f32(255)) * highest * f32(1 / 255) if saturation > 0 else f32(0)
        reds[at] = _turned(sector, highest, spread, 255, 1e-4) * down
        greens[at] = _turned(sector - f32(2), highest, spread, 255, 1e-4) * down
        blues[at] = _turned(sector - f32(4), highest, spread, 255, 1e-4) * down
    return 1


def gray(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    (reds, greens, blues), white = _planes(strip, job), operation.white
    p, q, r, s = operation.numbers_0, operation.numbers_1, operation.numbers_2, operation.numbers_3
    for at in range(height * row.out_x):
        luma = reds[at] * p + greens[at] * q + blues[at] * r + s
        reds[at] = greens[at] = blues[at] = floor(luma) if white > 1 else luma
    return 1


def posterize(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    p, q, r = operation.numbers_0, operation.numbers_1, operation.numbers_2
    for channel in range(operation.channels):
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            plane[at] = clamp(floor(plane[at] * p), f32(0), q) * r
    return 1


def solarize(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    threshold, white = operation.numbers_0, operation.white
    for channel in range(operation.channels):
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            plane[at] = white - plane[at] if plane[at] >= threshold else plane[at]
    return 1


def stretch(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    white = operation.white
    for channel in range(operation.channels):
        (a, b), plane = _terms(operation, job, channel), shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            plane[at] = _limited((plane[at] - a) / b, white)
    return 1


@helper
def _level(value: Any, white: Any) -> Any:
    """From 0 to 255, even for a NaN."""
    value = value if white > 1 else value * f32(256 - 1e-3)
    return np.int32(clamp(value, f32(0), f32(255)) if value > 0 else f32(0))


@unrolled
def lookup(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    white = operation.white
    for channel in range(operation.channels):
        curve = shifted(floats_at(job.constants), operation.at + np.int64(operation.numbers_0) * channel)
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):  # apart, as only this loop can go by vectors
            plane[at] = _level(plane[at], white)
        for at in range(height * row.out_x):
            plane[at] = curve[np.int32(plane[at])]
    return 1


def noise(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    mean, sigma, clips, white = operation.numbers_0, operation.numbers_1, operation.numbers_2, operation.white
    for channel in range(operation.channels):
        drawn = shifted(
            floats_at(operation.key), ((channel if operation.numbers_3 else 0) * row.out_y + top) * row.out_x
        )
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            value = drawn[at] * sigma + mean + plane[at]
            plane[at] = whole(value) if white > 1 else clamp(value, f32(0), white) if clips else value
    return 1


@helper
def _area(operation: Any) -> tuple[Any, ...]:
    corner = np.int64(operation.numbers_0), np.int64(operation.numbers_1)
    return corner[0], corner[1], np.int64(operation.numbers_2), np.int64(operation.numbers_3)


def erase(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    first, left, tall, wide = _area(operation)
    for channel in range(operation.channels):
        paint = floats_at(job.constants)[operation.at + channel]
        for y in range(larger(first, top), smaller(first + tall, top + height)):
            line = shifted(strip, channel * job.capacity + (y - top) * row.out_x)
            for x in range(larger(left, 0), smaller(left + wide, row.out_x)):
                line[x] = paint
    return 1


def erase_with_noise(operation: Any, strip: Any, row: Any, job: Any, top: int, height: int) -> int:
    (first, left, tall, wide), levels = _area(operation), operation.at == 1 and operation.white > 1
    for channel in range(operation.channels):
        for y in range(larger(first, top), smaller(first + tall, top + height)):
            line = shifted(strip, channel * job.capacity + (y - top) * row.out_x)
            drawn = shifted(floats_at(operation.key), (channel * tall + y - first) * wide - left)
            for x in range(larger(left, 0), smaller(left + wide, row.out_x)):
                line[x] = floor(drawn[x] * f32(256)) if levels else drawn[x]
    return 1


@helper
def _first_operation(row: Any, job: Any) -> Any:
    return operation_at(job.operations + row.first_operation * _OPERATION_BYTES)


def measure_mean(row: Any, source: Any, job: Any) -> int:
    operation, width = _first_operation(row, job), np.int64(row.size_x)
    lines, sums = floats_at(allocate(job, 12 * width)), doubles_at(allocate(job, 8 * width))
    white, rounding, total = operation.white, operation.numbers_3, 0.0
    set_bytes(sums, width, 0)
    for y in range(row.size_y):
        for channel in range(smaller(row.channels, 3)):
            copy_run(shifted(lines, channel * width), line_of(row, source, channel, y), row.strides_x, width)
        for x in range(width if row.channels > 1 else 0):
            lines[x] = _luma(lines[x], lines[width + x], lines[2 * width + x], white, rounding)
        for x in range(width):
            sums[x] += lines[x]
    for x in range(width):
        total += sums[x]
    mean = total / (width * row.size_y)
    operation.numbers_1 = np.int64(mean + rounding) if rounding else mean
    return 1


def measure_range(row: Any, source: Any, job: Any) -> int:
    operation, width = _first_operation(row, job), np.int64(row.size_x)
    terms, line = shifted(floats_at(job.constants), operation.at), floats_at(allocate(job, 12 * width))
    lows, highs = shifted(line, width), shifted(line, 2 * width)
    for channel in range(row.channels):
        for y in range(row.size_y):
            copy_run(line, line_of(row, source, channel, y), row.strides_x, width)
            for x in range(width if y == 0 else 0):
                lows[x] = highs[x] = line[x]
            for x in range(width):
                lows[x], highs[x] = smaller(lows[x], line[x]), larger(highs[x], line[x])
        lowest, highest = lows[0], highs[0]
        for x in range(width):
            lowest, highest = smaller(lowest, lows[x]), larger(highest, highs[x])
        spread = (highest - lowest) * (f32(1) / operation.white)
        terms[channel], terms[row.channels + channel] = (lowest, spread) if spread else (f32(0), f32(1))
    return 1


@unrolled
def measure_histogram(row: Any, source: Any, job: Any) -> int:
    """Pillow's curve for equalising."""
    operation, across = _first_operation(row, job), row.strides_x
    white, counts = operation.white, longs_at(allocate(job, 8 * (4 * 256 + 257)))
    below = shifted(counts, 4 * 256)
    for channel in range(row.channels):
        set_bytes(counts, 4 * 256 + 1, 0)
        for y in range(row.size_y):
            line = line_of(row, source, channel, y)
            for x in range(row.size_x):  # four histograms: neighbours are alike, and would wait for each other's count
                value = line[x * across]
                counts[256 * (x & 3) + (np.int64(value) if bytes_of(source) == 1 else _level(f32(value), white))] += 1
        step = 0
        for level in range(256):
            count = counts[level] + counts[256 + level] + counts[512 + level] + counts[768 + level]
            below[level + 1] = below[level] + count
            step = below[level] // 255 if count else step  # without the brightest level
        curve = shifted(floats_at(job.constants), operation.at + 256 * channel)
        for level in range(256):
            value = f32(smaller((below[level] + step // 2) // step, 255) if step else level)
            curve[level] = value if white > 1 else value * f32(1 / 255)
    return 1
