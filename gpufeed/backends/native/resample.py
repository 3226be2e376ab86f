"""Resize as Pillow does: along the rows first, into the source's own dtype, and then down the columns.

Along a row, every output pixel has weights of its own, which no vector can share. So eight rows are transposed into
the lanes of one vector, resized together, and transposed back.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpufeed.backends.native.driver import SLACK, allocate, finish, strip_height
from gpufeed.backends.native.machine import (
    clamp,
    floor,
    plus_tap,
    plus_times,
    prefetch,
    rounded,
    store,
    transpose,
    zeros,
)
from gpufeed.backends.passes import Filter
from gpufeed.base.numba_pipeline import lightly_optimised
from gpufeed.base.pointers import (
    bytes_of,
    floats_at,
    helper,
    larger,
    like,
    longs_at,
    set_bytes,
    shifted,
    smaller,
)

f32 = np.float32
_CUBIC, _ANTIALIAS, _LANCZOS = map(int, (Filter.CUBIC, Filter.ANTIALIAS, Filter.LANCZOS))
_THIRD_OF_PI, _LANCZOS_SCALE = f32(math.pi / 3), f32(3 / math.pi**2)
#: Where eight vectors start that follow each other.
_PACKED = tuple(range(0, 64, 8))


@helper
def _radius(mode: int) -> Any:
    return f32(3 if mode & _LANCZOS else 2 if mode & _CUBIC else 1)


@helper
def _tap_count(stretch: Any, side: int, mode: int) -> int:
    return smaller(-np.int64(floor(stretch * f32(-2) * _radius(mode))), side)


@helper
def _weight(distance: Any, mode: int) -> Any:
    if mode & _LANCZOS:
        if distance >= 3 or distance == floor(distance):  # the sine would miss its zeros, and let a NaN through
            return f32(distance == 0)
        sine = math.sin(distance * _THIRD_OF_PI)  # that of three times the angle follows from it
        return (f32(3) - f32(4) * sine * sine) * (sine / distance) * (sine / distance) * _LANCZOS_SCALE
    if not mode & _CUBIC:
        return larger(f32(1) - distance, f32(0))
    a = f32(-0.5 if mode & _ANTIALIAS else -0.75)
    near = ((a + f32(2)) * distance - (a + f32(3))) * distance * distance + f32(1)
    far = a * (distance - f32(1)) * (distance - f32(2)) * (distance - f32(2))
    return near if distance < 1 else far if distance < 2 else f32(0)


@helper
def _taps(places: Any, count: int, weights: Any, first: Any, scale: Any, stretch: Any, side: int, mode: int) -> None:
    """Give each of `places` its weights, and replace it by its first tap. All taps lie inside the image."""
    taps, reach = _tap_count(stretch, side, mode), stretch * _radius(mode)
    shrink = f32(1) / stretch
    set_bytes(weights, count * taps, 0)
    for at in range(count):
        centre, own, total = first + f32(places[at]) * scale, shifted(weights, at * taps), f32(0)
        lowest = np.int64(floor(centre - reach + f32(0.5)))
        places[at] = start = clamp(lowest, 0, side - taps)
        # Antialiasing drops the taps beyond the edge, where plain interpolation repeats the edge.
        begin, end = (start, start + taps) if mode & _ANTIALIAS else (lowest, lowest + 2 * np.int64(reach))
        for tap in range(begin, end):
            weight = _weight(abs(f32(tap) - centre + f32(0.5)) * shrink, mode)
            own[clamp(tap, 0, side - 1) - start] += weight
            total += weight
        for tap in range(taps):
            own[tap] /= total


@helper
def _into_lanes(lanes: Any, source: Any, starts: Any, count: int, stride: int) -> None:
    """`count` values of each of the eight rows at `starts`."""
    if stride != 1 or count < 8:
        for at in range(8 * count):
            lanes[at] = source[starts[at & 7] + (at >> 3) * stride]
        return
    lines = starts[0], starts[1], starts[2], starts[3], starts[4], starts[5], starts[6], starts[7]
    for start in range(0, count, 8):
        at = smaller(start, count - 8)
        transpose(shifted(lanes, 8 * at), 8, shifted(source, at), lines)


@helper
def out_of_lanes(out: Any, apart: int, lanes: Any, count: int) -> None:
    """Each lane of `count` vectors becomes a row. The count is rounded up to a multiple of eight."""
    for x in range(0, count, 8):
        transpose(shifted(out, x), apart, shifted(lanes, 8 * x), _PACKED)


@helper
def _along(out: Any, lanes: Any, columns: Any, count: int, weights: Any, taps: int, across: int, careful: bool) -> None:
    """One channel of eight rows, four outputs at a time. Zero times a NaN is a NaN, so floats must be `careful`."""
    for x in range(0, count, 4):
        w0, w1 = shifted(weights, x * taps), shifted(weights, (x + 1) * taps)
        w2, w3 = shifted(weights, (x + 2) * taps), shifted(weights, (x + 3) * taps)
        p0, p1 = shifted(lanes, columns[x] * across), shifted(lanes, columns[x + 1] * across)
        p2, p3 = shifted(lanes, columns[x + 2] * across), shifted(lanes, columns[x + 3] * across)
        a = b = c = d = zeros()
        for tap in range(taps):
            at = tap * across
            a, b = plus_tap(a, w0[tap], p0, at, careful), plus_tap(b, w1[tap], p1, at, careful)
            c, d = plus_tap(c, w2[tap], p2, at, careful), plus_tap(d, w3[tap], p3, at, careful)
        store(out, 8 * x, a)
        store(out, 8 * x + 8, b)
        store(out, 8 * x + 16, c)
        store(out, 8 * x + 24, d)


@helper
def _down(out: Any, narrow: Any, slots: Any, count: int, weights: Any, taps: int, eight_bit: bool) -> None:
    """One channel of one output row, from the rows at `slots`."""
    for x in range(0, count, 32):
        a = b = c = d = zeros()
        for tap in range(taps):
            weight, line = weights[tap], shifted(narrow, slots[tap] + x)
            if eight_bit or weight != 0:
                a, b = plus_times(a, weight, line, 0), plus_times(b, weight, line, 8)
                c, d = plus_times(c, weight, line, 16), plus_times(d, weight, line, 24)
        store(out, x, rounded(a, eight_bit))
        store(out, x + 8, rounded(b, eight_bit))
        store(out, x + 16, rounded(c, eight_bit))
        store(out, x + 24, rounded(d, eight_bit))


@lightly_optimised
def resample(row: Any, source: Any, strip: Any, job: Any) -> int:
    rows, columns, channels, mode = longs_at(job.rows), longs_at(job.columns), np.int64(row.channels), row.mode
    eight_bit, width, padded = bytes_of(source) == 1, np.int64(row.out_x), -(-row.out_x // SLACK) * SLACK
    tall, wide = _tap_count(row.numbers_4, row.size_y, mode), _tap_count(row.numbers_5, row.size_x, mode)
    down, across = floats_at(allocate(job, 4 * row.out_y * tall)), floats_at(allocate(job, 4 * padded * wide))
    for x in range(width, padded):
        columns[x] = columns[width - 1]
    _taps(rows, row.out_y, down, row.numbers_0, row.numbers_2, row.numbers_4, row.size_y, mode)
    _taps(columns, padded, across, row.numbers_1, row.numbers_3, row.numbers_5, row.size_x, mode)

    # Only the source's rows and columns that some tap reads are touched.
    left, right, length = columns[0], columns[0], channels * padded
    for x in range(width):
        left, right = smaller(left, columns[x]), larger(right, columns[x])
    span = right + wide - left
    slots = longs_at(allocate(job, 16 * row.size_y + 64))
    starts, needed = shifted(slots, row.size_y), 0
    set_bytes(slots, row.size_y, 255)  # -1
    for y in range(row.out_y):
        for line in range(rows[y], rows[y] + tall):
            if slots[line] < 0:
                slots[line], starts[needed] = needed * length, line * row.strides_y
                needed += 1
    for spare in range(8):
        starts[needed + spare] = starts[needed - 1]

    # A run is the lowest stretch of memory that holds a row: all its channels if they lie side by side, else each.
    pixel, plane = row.strides_x, row.strides_c
    together = abs(pixel) == channels and (abs(plane) == 1 or channels == 1)
    by_pixel, by_plane = (pixel, plane) if together else (-1 if pixel < 0 else 1, 0)
    lowest = smaller((span - 1) * by_pixel, 0) + smaller((channels - 1) * by_plane, 0)
    run = shifted(source, row.offset + left * pixel + (lowest if together else lowest * abs(pixel)))
    lanes = floats_at(allocate(job, 32 * (span * channels + padded)))
    sums, narrow = (
        shifted(lanes, 8 * span * channels),
        like(source, allocate(job, (needed + 7) * length * bytes_of(source))),
    )
    for first in range(0, needed, 8):
        for channel in range(channels):
            if channel == 0 or not together:
                count, stride = (span * channels, 1) if together else (span, abs(pixel))
                _into_lanes(lanes, shifted(run, channel * plane), shifted(starts, first), count, stride)
            if together:  # short runs, far apart, which the processor does not foresee
                for line in range(first + 8 + channel, smaller(first + 16, needed), channels):
                    for at in range(0, span * channels + 63, 64 // bytes_of(source)):
                        prefetch(run, starts[line] + at)
            own = shifted(lanes, 8 * (channel * by_plane - left * by_pixel - lowest))
            _along(sums, own, columns, padded, across, wide, 8 * by_pixel, not eight_bit)
            out_of_lanes(shifted(narrow, first * length + channel * padded), length, sums, padded)

    for top in range(0, row.out_y, strip_height(row, job)):
        height = smaller(strip_height(row, job), row.out_y - top)
        for y in range(top, top + height):
            for channel in range(channels):
                out, planes = (
                    shifted(strip, channel * job.capacity + (y - top) * width),
                    shifted(narrow, channel * padded),
                )
                _down(out, planes, shifted(slots, rows[y]), width, shifted(down, y * tall), tall, eight_bit)
        finish(row, strip, job, top, height)
    return 1
