"""The loop over passes, and what every reader does with a strip once it has filled it.

A strip is some whole rows of a pass's output, with a plane of `job.capacity` values for each channel.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpufeed.backends.native.machine import (
    bits_of,
    clamp,
    fence,
    job_at,
    load,
    operation_at,
    pass_at,
    prefetch,
    store_past_caches,
)
from gpufeed.backends.passes import DTYPES, OPERATION, PASS, Border, Reader
from gpufeed.base.pointers import call, doubles_at, helper, longs_at, shifted

_PASS_BYTES, _OPERATION_BYTES = PASS.itemsize, OPERATION.itemsize
_NONE, _CONSTANT, _EDGE, _SYMMETRIC = map(int, (Border.NONE, Border.CONSTANT, Border.EDGE, Border.SYMMETRIC))
_WRAP, _COPY = int(Border.WRAP), int(Reader.COPY)
_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
#: Readers may write this many values past a row's end.
SLACK = 32


def run_passes(passes: int, kernels: int, count: int, job_address: int, strip: int) -> int:
    """`kernels` holds four addresses for each pass: to measure, read, finish and store."""
    job = job_at(job_address)
    for number in range(count):
        row, own = pass_at(passes + number * _PASS_BYTES), shifted(longs_at(kernels), 4 * number)
        job.finish, job.store = own[2], own[3]
        _frame(longs_at(job.rows), row.out_y, row.origin_y, row.step_y, row.border, row.low_y, row.extent_y)
        _frame(longs_at(job.columns), row.out_x, row.origin_x, row.step_x, row.border, row.low_x, row.extent_x)
        if number + 1 < count:
            _ask_early(pass_at(passes + (number + 1) * _PASS_BYTES), job)
        if own[0] and not call(own[0], (row, row.source, job)):
            return 0
        if not call(own[1], (row, row.source, strip, job)):
            return 0
    fence()
    return 1


@helper
def _ask_early(row: Any, job: Any) -> None:
    """Ask for the first strip of the next copy. A shuffled sample is in no cache, and a small one is all waiting."""
    if row.reader != _COPY or not 0 < row.strides_x <= row.channels:
        return
    size = _ITEMSIZES[row.reads]
    left = clamp(min(row.origin_x, row.origin_x + row.step_x * (row.out_x - 1)), 0, row.size_x - 1)
    length = min(row.out_x, row.size_x - left) * row.strides_x * size
    for channel in range(row.channels if row.strides_x == 1 else 1):
        for y in range(min(strip_height(row, job), row.out_y)):
            line = channel * row.strides_c + clamp(row.origin_y + row.step_y * y, 0, row.size_y - 1) * row.strides_y
            start = row.source + (row.offset + line + left * row.strides_x) * size
            for address in range(start & -64, start + length, 64):
                prefetch(longs_at(address), 0)


@helper
def _frame(places: Any, count: int, origin: int, step: int, border: int, low: int, extent: int) -> None:
    """Which of the reader's rows or columns each of the output's shows."""
    for at in range(count):
        places[at] = origin + step * at
    if border != _NONE:
        for at in range(count):
            places[at] = low + extended(places[at] - low, extent, border)


@helper
def extended(place: int, extent: int, border: int) -> int:
    if 0 <= place < extent or border in (_CONSTANT, _EDGE):
        return clamp(place, 0, extent - 1)
    if border == _WRAP:
        return place % extent
    repeats_edge = 1 if border == _SYMMETRIC else 0
    period = max(2 * (extent - 1 + repeats_edge), 1)
    place %= period
    return place if place < extent else period - repeats_edge - place


@helper
def strip_height(row: Any, job: Any) -> int:
    return (job.capacity - SLACK) // row.out_x


@helper
def shown(origin: int, step: int, low: int, extent: int, count: int) -> tuple[int, int]:
    """The run of a padded frame's rows or columns that is no padding."""
    first = low - origin if step > 0 else origin - low - extent + 1
    return clamp(first, 0, count), clamp(first + extent, 0, count)


def finish(row: Any, strip: Any, job: Any, top: int, height: int) -> int:
    """Paint the padding, apply the operations, and store."""
    if row.border == _CONSTANT:
        first_y, end_y = shown(row.origin_y, row.step_y, row.low_y, row.extent_y, row.out_y)
        first_x, end_x = shown(row.origin_x, row.step_x, row.low_x, row.extent_x, row.out_x)
        for channel in range(row.channels):
            fill = doubles_at(job.fills)[row.fill + channel]
            for y in range(height):
                line = shifted(strip, channel * job.capacity + y * row.out_x)
                for x in range(first_x if first_y <= top + y < end_y else row.out_x):
                    line[x] = fill
                for x in range(end_x, row.out_x):
                    line[x] = fill
    for number in range(row.first_operation, row.end_operation):
        operation = operation_at(job.operations + number * _OPERATION_BYTES)
        call(longs_at(job.functions)[operation.code], (operation, strip, row, job, top, height))
    return call(job.store, (row, strip, row.target, job, top, height))


@helper
def _store(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    count, start, channels, apart = height * row.out_x, top * row.out_x, row.out_channels, job.capacity
    if row.interleaved and channels == 3:
        out = shifted(target, 3 * start)
        for at in range(count):
            out[3 * at], out[3 * at + 1], out[3 * at + 2] = strip[at], strip[apart + at], strip[2 * apart + at]
        return 1
    for channel in range(channels):
        plane = shifted(strip, channel * apart)
        if row.interleaved:
            for at in range(count):
                target[(start + at) * channels + channel] = plane[at]
        else:
            out = shifted(target, channel * row.out_y * row.out_x + start)
            for at in range(count):
                out[at] = plane[at]
    return 1


def store(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    return _store(row, strip, target, job, top, height)


def store_large(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    """Planes of floats, in a batch that no cache holds. A plain store would first read what it overwrites."""
    count = height * row.out_x
    for channel in range(row.out_channels):
        plane, start = shifted(strip, channel * job.capacity), (channel * row.out_y + top) * row.out_x
        out, head = shifted(target, start), min(-(row.target // 4 + start) % 8, count)
        tail = count - (count - head) % 8
        for at in range(head):
            out[at] = plane[at]
        for at in range(head, tail, 8):
            store_past_caches(out, at, load(plane, at))
        for at in range(tail, count):
            out[at] = plane[at]
    return 1


def store_float16(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    """Numba has no such type, so each value becomes the number that has its bits. Ties go to the even one."""
    for channel in range(row.out_channels):
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            value = plane[at]
            size = np.int32(bits_of(abs(value)))
            normal = np.int32(size - 0x38000000 + 0xFFF + np.int32(size >> 13 & 1)) >> 13
            tiny = np.int32(bits_of(abs(value) + np.float32(0.5)) - 0x3F000000)  # the addition does the rounding
            bits = np.int32(tiny if size < 0x38800000 else 0x7E00 if value != value else clamp(normal, 0, 0x7C00))
            plane[at] = np.int32(bits | bits_of(value) >> 16 & 0x8000)
    return _store(row, strip, target, job, top, height)


def store_bfloat16(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    for channel in range(row.out_channels):
        plane = shifted(strip, channel * job.capacity)
        for at in range(height * row.out_x):
            value = plane[at]
            bits = np.uint32(bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16
            plane[at] = np.int32(0x7FC0 if value != value else bits)
    return _store(row, strip, target, job, top, height)
