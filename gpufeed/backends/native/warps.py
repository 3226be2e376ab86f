"""Affine maps and perspectives.

To interpolate, the source is first copied with a margin that holds its border, and with four channels side by side. One
vector then holds two neighbouring pixels, and no tap needs a test.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpufeed.backends.native.driver import allocate, extended, finish, strip_height
from gpufeed.backends.native.machine import floor, nearest, plus_times, store, zeros
from gpufeed.backends.native.readers import copy_run, line_of, whole
from gpufeed.backends.native.resample import out_of_lanes
from gpufeed.backends.passes import Border, Edge
from gpufeed.base.pointers import (
    bytes_of,
    doubles_at,
    floats_at,
    helper,
    larger,
    like,
    longs_at,
    set_bytes,
    shifted,
    smaller,
    unrolled,
)

f32 = np.float32
_CONSTANT, _REFLECT, _WRAP = map(int, (Border.CONSTANT, Border.REFLECT, Border.WRAP))
#: A place is kept within two pixels of the image, and its taps reach two further.
_MARGIN = 4
_FAR = 2.0**22


@helper
def _places(row: Any, further: Any, y: int, xs: Any, ys: Any) -> None:
    """Where the pixels of one output row lie in the source."""
    down, middle = f32(y) - f32(row.out_y - 1) / f32(2), f32(row.out_x - 1) / f32(2)
    row_x, row_y = row.numbers_1 * down + row.numbers_2, row.numbers_4 * down + row.numbers_5
    step_x, step_y, half_x, half_y = row.numbers_0, row.numbers_3, f32(row.size_x / 2), f32(row.size_y / 2)
    step, first = further[0], further[1] * down + further[2]
    for x in range(row.out_x):
        across = f32(np.int32(x)) - middle
        u, v = row_y + step_y * across, row_x + step_x * across
        if step != 0 or first != 1:
            u, v = u / (first + step * across), v / (first + step * across)
            u, v = u if u == u else f32(-_FAR), v if v == v else f32(-_FAR)  # on the horizon
        xs[x], ys[x] = (v + f32(1)) * half_x - f32(0.5), (u + f32(1)) * half_y - f32(0.5)


@helper
def _fold(places: Any, count: int, side: int, border: int) -> None:
    """Bring places from a repetition of the image to where they show the same."""
    period = f32(larger(side if border == _WRAP else 2 * side - 2 if border == _REFLECT else 2 * side, 1))
    mirror = f32(np.inf if border == _WRAP else period if border == _REFLECT else period - 1)
    for x in range(count if border >= _REFLECT else 0):
        place = places[x] - floor(places[x] / period) * period
        places[x] = smaller(place, mirror - place)


@helper
def _within(place: Any, side: int, margin: int) -> Any:
    """Even a NaN ends up inside."""
    return smaller(place, f32(side - 1 + margin)) if place > f32(-margin) else f32(-margin)


@unrolled
def nearest_pixels(row: Any, source: Any, strip: Any, job: Any) -> int:
    width, fills = np.int64(row.out_x), shifted(doubles_at(job.fills), row.fill)
    further, xs = shifted(floats_at(job.constants), row.at), floats_at(allocate(job, 12 * width))
    ys, inside, places = shifted(xs, width), shifted(xs, 2 * width), longs_at(allocate(job, 8 * width))
    border = np.int64(further[3])
    size_y, size_x, down, across = row.size_y, row.size_x, row.strides_y, row.strides_x
    for top in range(0, row.out_y, strip_height(row, job)):
        height = smaller(strip_height(row, job), row.out_y - top)
        for y in range(height):
            _places(row, further, top + y, xs, ys)
            for x in range(width):
                xs[x], ys[x] = nearest(xs[x]), nearest(ys[x])
            _fold(xs, width, size_x, border)
            _fold(ys, width, size_y, border)
            for x in range(width):
                u, v = _within(ys[x], size_y, 0), _within(xs[x], size_x, 0)
                places[x] = np.int32(u) * down + np.int32(v) * across
                inside[x] = ((u == ys[x]) & (v == xs[x])) | (border != _CONSTANT)
            for channel in range(row.channels):
                plane, out = line_of(row, source, channel, 0), shifted(strip, channel * job.capacity + y * width)
                out[0] = fills[channel]
                fill = out[0]  # in the strip's type, so that a wide mask's values never pass through a float
                for x in range(width):
                    out[x] = plane[places[x]]
                for x in range(width):
                    out[x] = out[x] if inside[x] else fill
        finish(row, strip, job, top, height)
    return 1


@helper
def _with_margin(copy: Any, lines: Any, row: Any, source: Any, first: int, fills: Any, border: int) -> None:
    """The four channels from `first`. `lines` has room for a row of each."""
    width, wide = np.int64(row.size_x), np.int64(row.size_x + 2 * _MARGIN)
    for y in range(-_MARGIN, row.size_y + _MARGIN):
        shown = extended(y, row.size_y, border)
        for channel in range(first, smaller(first + 4, row.channels)):
            line, fill = shifted(lines, (channel - first) * wide + _MARGIN), f32(fills[channel])
            copy_run(line, line_of(row, source, channel, shown), row.strides_x, width)
            for x in range(width if border == _CONSTANT and shown != y else 0):
                line[x] = fill
            for x in range(_MARGIN):
                line[-1 - x] = fill if border == _CONSTANT else line[extended(-1 - x, width, border)]
                line[width + x] = fill if border == _CONSTANT else line[extended(width + x, width, border)]
        out = shifted(copy, 4 * (y + _MARGIN) * wide)
        for x in range(wide):
            out[4 * x], out[4 * x + 1] = lines[x], lines[wide + x]
            out[4 * x + 2], out[4 * x + 3] = lines[2 * wide + x], lines[3 * wide + x]


@helper
def _weights(weights: Any, apart: int, fractions: Any, count: int, a: Any) -> None:
    """A row for each tap: four of the cubic with the parameter `a`, or with 0 two linear ones."""
    if not a:
        for x in range(count):
            weights[x], weights[apart + x] = f32(1) - fractions[x], fractions[x]
        return
    for x in range(count):
        t, rest = fractions[x], f32(1) - fractions[x]
        weights[x], weights[3 * apart + x] = a * t * rest * rest, a * rest * t * t
    for x in range(count):
        t, rest = fractions[x], f32(1) - fractions[x]
        weights[apart + x] = ((a + f32(2)) * t - (a + f32(3))) * t * t + f32(1)
        weights[2 * apart + x] = ((a + f32(2)) * rest - (a + f32(3))) * rest * rest + f32(1)


@helper
def _down(sums: Any, copy: Any, starts: Any, count: int, stride: int, weights: Any, apart: int, cubic: bool) -> None:
    """For each output pixel, a vector with two neighbouring columns of taps, each summed."""
    for x in range(count):
        at = starts[x]
        total = plus_times(zeros(), weights[x], copy, at)
        total = plus_times(total, weights[apart + x], copy, at + stride)
        if cubic:
            total = plus_times(total, weights[2 * apart + x], copy, at + 2 * stride)
            total = plus_times(total, weights[3 * apart + x], copy, at + 3 * stride)
        store(sums, 8 * x, total)


@helper
def _across(out: Any, taps: Any, weights: Any, count: int, apart: int, cubic: bool) -> None:
    """One channel, whose rows of summed taps lie among those of the three others."""
    for x in range(count):
        out[x] = taps[x] * weights[x] + taps[4 * apart + x] * weights[apart + x]
    for x in range(count if cubic else 0):
        out[x] += taps[8 * apart + x] * weights[2 * apart + x] + taps[12 * apart + x] * weights[3 * apart + x]


@helper
def _folded(shares: Any, xs: Any, ys: Any, row: Any, border: int) -> None:
    _fold(xs, row.out_x, row.size_x, border)
    _fold(ys, row.out_x, row.size_y, border)


@helper
def _plain(value: Any, share: Any, fill: Any, eight_bit: bool) -> Any:
    return value


@helper
def _beyond(place: Any, side: int) -> Any:
    return abs(place - _within(place, side, 0))


@helper
def _hard_shares(shares: Any, xs: Any, ys: Any, row: Any, border: int) -> None:
    size_y, size_x = row.size_y, row.size_x
    for x in range(row.out_x):
        shares[x] = f32((_beyond(ys[x], size_y) <= f32(0.5)) & (_beyond(xs[x], size_x) <= f32(0.5)))


@helper
def _hard(value: Any, share: Any, fill: Any, eight_bit: bool) -> Any:
    return value - f32(0.499 if eight_bit else 0.0) if share else fill


@helper
def _fading_shares(shares: Any, xs: Any, ys: Any, row: Any, border: int) -> None:
    size_y, size_x = row.size_y, row.size_x
    for x in range(row.out_x):
        shares[x] = larger(f32(1) - _beyond(ys[x], size_y), f32(0)) * larger(f32(1) - _beyond(xs[x], size_x), f32(0))


@helper
def _fading(value: Any, share: Any, fill: Any, eight_bit: bool) -> Any:
    """The taps have met the fill where torchvision's meet zeros."""
    return value if share == f32(1) else fill + (value - fill * (f32(2) - share)) * share


#: For each edge, what it does with a row's places, and with each interpolated value. `shares` pass from the first to
#: the second, and say how much of each pixel the image covers.
_EDGES = {Edge.PLAIN: (_folded, _plain), Edge.HARD: (_hard_shares, _hard), Edge.FADING: (_fading_shares, _fading)}


@functools.cache
def interpolating(edge: Edge) -> Any:
    """The kernel for one kind of edge, so that the others are not compiled."""
    prepare, at_edge = _EDGES[edge]

    def interpolated(row: Any, source: Any, strip: Any, job: Any) -> int:
        width, fills, eight_bit = np.int64(row.out_x), shifted(doubles_at(job.fills), row.fill), bytes_of(source) == 1
        further, size_y, size_x = shifted(floats_at(job.constants), row.at), row.size_y, row.size_x
        border, a, padded = np.int64(further[3]), further[4], -(-width // 8) * 8
        stride, lead = 4 * np.int64(size_x + 2 * _MARGIN), _MARGIN - (1 if a else 0)
        volume, starts = stride * (size_y + 2 * _MARGIN), longs_at(allocate(job, 8 * width))
        copy = like(source, allocate(job, (row.channels + 3) // 4 * volume * bytes_of(source)))
        xs = floats_at(allocate(job, 4 * larger(stride, 35 * padded)))
        set_bytes(xs, larger(stride, 35 * padded), 0)
        ys, shares, by_row = shifted(xs, padded), shifted(xs, 2 * padded), shifted(xs, 3 * padded)
        by_column, sums, taps = shifted(xs, 7 * padded), shifted(xs, 11 * padded), shifted(xs, 19 * padded)
        for first in range(0, row.channels, 4):
            _with_margin(shifted(copy, first // 4 * volume), xs, row, source, first, fills, border)

        for top in range(0, row.out_y, strip_height(row, job)):
            height = smaller(strip_height(row, job), row.out_y - top)
            for y in range(height):
                _places(row, further, top + y, xs, ys)
                prepare(shares, xs, ys, row, border)
                for x in range(width):
                    u, v = _within(ys[x], size_y, 2), _within(xs[x], size_x, 2)
                    starts[x] = (np.int32(floor(u)) + lead) * stride + 4 * (np.int32(floor(v)) + lead)
                    ys[x], xs[x] = u - floor(u), v - floor(v)
                _weights(by_row, padded, ys, width, a)
                _weights(by_column, padded, xs, width, a)
                for channel in range(row.channels):
                    for half in range(0 if channel % 4 else 2 if a else 1):
                        own = shifted(copy, channel // 4 * volume + 8 * half)
                        _down(sums, own, starts, width, stride, by_row, padded, a != 0)
                        out_of_lanes(shifted(taps, 8 * half * padded), padded, sums, width)
                    out, own_taps = (
                        shifted(strip, channel * job.capacity + y * width),
                        shifted(taps, channel % 4 * padded),
                    )
                    _across(out, own_taps, by_column, width, padded, a != 0)
                    fill = f32(fills[channel])
                    for x in range(width):
                        value = at_edge(out[x], shares[x], fill, eight_bit)
                        out[x] = whole(value) if eight_bit else value
            finish(row, strip, job, top, height)
        return 1

    return interpolated
