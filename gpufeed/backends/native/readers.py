"""The simpler readers. Like all readers, each fills one strip after another, and passes it on to be finished."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpufeed.backends.native.driver import allocate, extended, finish, shown, strip_height
from gpufeed.backends.native.machine import clamp, copy_eight, floor, prefetch
from gpufeed.backends.passes import Reader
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
_PICK = int(Reader.PICK)


@helper
def copy_run(target: Any, source: Any, stride: int, count: int) -> None:
    """Planes and RGB pixels, forwards and backwards, go by eights, of which the last overlaps the one before."""
    if count < 8 or (abs(stride) != 1 and abs(stride) != 3):
        for at in range(count):
            target[at] = source[at * stride]
        return
    for start in range(0, count, 8):
        at = smaller(start, count - 8)
        if stride == 1:
            copy_eight(target, at, source, at, 1)
        elif stride == -1:
            copy_eight(target, at, source, -at, -1)
        elif stride == 3:
            copy_eight(target, at, source, 3 * at, 3)
        else:
            copy_eight(target, at, source, -3 * at, -3)


@helper
def line_of(row: Any, source: Any, channel: int, y: int) -> Any:
    return shifted(source, row.offset + channel * row.strides_c + y * row.strides_y)


@helper
def whole(value: Any) -> Any:
    return clamp(floor(value + f32(0.5)), f32(0), f32(255))


def copy(row: Any, source: Any, strip: Any, job: Any) -> int:
    rows, columns, width, across = longs_at(job.rows), longs_at(job.columns), np.int64(row.out_x), row.strides_x
    first, end = shown(row.origin_x, row.step_x, row.low_x, row.extent_x, width) if row.border else (0, width)
    if row.reader == _PICK:
        picks, first, end = shifted(floats_at(job.constants), row.at), 0, 0
        for y in range(row.out_y):
            rows[y] = picks[rows[y]]
        for x in range(width):
            columns[x] = picks[np.int64(row.numbers_0) + columns[x]]
    for top in range(0, row.out_y, strip_height(row, job)):
        height = smaller(strip_height(row, job), row.out_y - top)
        for channel in range(row.channels):
            for y in range(height):
                line, out = (
                    line_of(row, source, channel, rows[top + y]),
                    shifted(strip, channel * job.capacity + y * width),
                )
                if abs(across) == 1 and top + y + height < row.out_y:
                    later = line_of(row, source, channel, rows[top + y + height])
                    for x in range(first, end, 64 // bytes_of(source)):
                        prefetch(later, columns[x] * across)
                for x in range(first):
                    out[x] = line[columns[x] * across]
                if first < end:
                    copy_run(
                        shifted(out, first), shifted(line, columns[first] * across), across * row.step_x, end - first
                    )
                for x in range(end, width):
                    out[x] = line[columns[x] * across]
        finish(row, strip, job, top, height)
    return 1


@helper
def _margined(out: Any, row: Any, source: Any, channel: int, y: int, margin: int) -> None:
    """A row of the source with a margin on either side. `row.mode` says what lies beyond the image."""
    line, width = line_of(row, source, channel, extended(y, row.size_y, row.mode)), row.size_x
    copy_run(shifted(out, margin), line, row.strides_x, width)
    for x in range(1, margin + 1):
        out[margin - x] = out[margin + extended(-x, width, row.mode)]
        out[margin + width - 1 + x] = out[margin + extended(width - 1 + x, width, row.mode)]


@functools.cache
def filtering(kind: Any, pointer_at: Any) -> Any:
    """The kernel whose sums are of this `kind`. Each source row is made float once, and kept while weights reach it."""

    def filtered(row: Any, source: Any, strip: Any, job: Any) -> int:
        width, tall, wide = np.int64(row.out_x), np.int64(row.numbers_0), np.int64(row.numbers_1)
        weights, factor, eight_bit = shifted(floats_at(job.constants), row.at), row.numbers_2, row.eight_bit
        length, sums = width + wide - 1, pointer_at(allocate(job, 8 * width))
        ring = floats_at(allocate(job, 4 * row.channels * tall * length))
        for top in range(0, row.out_y, strip_height(row, job)):
            height = smaller(strip_height(row, job), row.out_y - top)
            for channel in range(row.channels):
                kept = shifted(ring, channel * tall * length)
                for y in range(top, top + height):
                    for new in range(y + tall - 1 if y else 0, y + tall):
                        _margined(shifted(kept, new % tall * length), row, source, channel, new - tall // 2, wide // 2)
                    set_bytes(sums, width, 0)
                    for i in range(tall):
                        for j in range(wide):
                            weight, line = kind(weights[i * wide + j]), shifted(kept, (y + i) % tall * length + j)
                            for x in range(width if weight else 0):
                                sums[x] += weight * line[x]
                    out = shifted(strip, channel * job.capacity + (y - top) * width)
                    for x in range(width):
                        value = sums[x] * factor
                        out[x] = f32(np.int32(clamp(value + f32(0.5), f32(0), f32(255)))) if eight_bit else f32(value)
            finish(row, strip, job, top, height)
        return 1

    return filtered


def sharpen(row: Any, source: Any, strip: Any, job: Any) -> int:
    """A blend with Pillow's SMOOTH filter, which leaves the border as it is."""
    width, factor, eight_bit = np.int64(row.out_x), row.numbers_0, row.eight_bit
    above, white = floats_at(allocate(job, 16 * width)), f32(255 if eight_bit else 1)
    below, sums, dull = shifted(above, width), shifted(above, 2 * width), shifted(above, 3 * width)
    for top in range(0, row.out_y, strip_height(row, job)):
        height = smaller(strip_height(row, job), row.out_y - top)
        for channel in range(row.channels):
            for y in range(top, top + height):
                out = shifted(strip, channel * job.capacity + (y - top) * width)
                for line, at in ((above, larger(y - 1, 0)), (out, y), (below, smaller(y + 1, row.out_y - 1))):
                    copy_run(line, line_of(row, source, channel, at), row.strides_x, width)
                for x in range(width):
                    sums[x], dull[x] = above[x] + out[x] + below[x], out[x]
                for x in range(1, width - 1 if 0 < y < row.out_y - 1 else 0):
                    smooth = (sums[x - 1] + sums[x] + sums[x + 1] + f32(4) * out[x]) / f32(13)
                    dull[x] = whole(smooth) if eight_bit else smooth
                for x in range(width):
                    value = clamp((out[x] - dull[x]) * factor + dull[x], f32(0), white)
                    out[x] = floor(value) if eight_bit else value
        finish(row, strip, job, top, height)
    return 1


def mix(row: Any, source: Any, strip: Any, job: Any) -> int:
    width, share, other = np.int64(row.out_x), row.numbers_0, like(source, row.other)
    left, right = clamp(np.int64(row.numbers_2), 0, width), clamp(np.int64(row.numbers_2 + row.numbers_4), 0, width)
    theirs = floats_at(allocate(job, 4 * width))
    for top in range(0, row.out_y, strip_height(row, job)):
        height = smaller(strip_height(row, job), row.out_y - top)
        for channel in range(row.channels):
            for y in range(top, top + height):
                out = shifted(strip, channel * job.capacity + (y - top) * width)
                copy_run(out, line_of(row, source, channel, y), row.strides_x, width)
                if row.numbers_1 <= y < row.numbers_1 + row.numbers_3:
                    copy_run(theirs, line_of(row, other, channel, y), row.strides_x, width)
                    for x in range(left, right):
                        out[x] = theirs[x] + (out[x] - theirs[x]) * share if share else theirs[x]
        finish(row, strip, job, top, height)
    return 1
