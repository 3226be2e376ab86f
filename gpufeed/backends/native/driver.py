"""The loop over passes, and what every reader does with a strip once it has filled it.

A strip is some whole rows of a pass's output, with a plane of `job.capacity` values for each channel.
"""

from __future__ import annotations

from typing import Any

from gpufeed.backends.native.machine import KERNELS, clamp, fence, job_at, kernels_at, operation_at, pass_at, prefetch
from gpufeed.backends.passes import DTYPES, OPERATION, PASS, Border
from gpufeed.base.pointers import call, doubles_at, free, helper, larger, longs_at, malloc, shifted, smaller

_PASS_BYTES, _OPERATION_BYTES, _KERNELS_BYTES = PASS.itemsize, OPERATION.itemsize, KERNELS.itemsize
_EDGE, _SYMMETRIC, _WRAP = map(int, (Border.EDGE, Border.SYMMETRIC, Border.WRAP))
_ITEMSIZES = tuple(dtype.itemsize for dtype in DTYPES)
#: Readers may write this many values past a row's end.
SLACK = 32


def run_passes(passes: int, kernels: int, count: int, job_address: int, strip: int) -> int:
    """`kernels` holds a record of addresses for each pass."""
    job = job_at(job_address)
    job.allocated = 0
    for number in range(count):
        job.kernels = kernels + number * _KERNELS_BYTES
        row, own = pass_at(passes + number * _PASS_BYTES), kernels_at(job.kernels)
        _count(longs_at(job.rows), row.out_y, row.origin_y, row.step_y)
        _count(longs_at(job.columns), row.out_x, row.origin_x, row.step_x)
        following = kernels_at(job.kernels + _KERNELS_BYTES)
        if number + 1 < count and following.ask_early:
            call(following.ask_early, (pass_at(passes + (number + 1) * _PASS_BYTES), job))
        if own.extend_frame:
            call(own.extend_frame, (row, job))
        done = call(own.measure, (row, row.source, job)) if own.measure else 1
        if done:
            done = call(own.read, (row, row.source, strip, job))
        while job.allocated:
            block = job.allocated
            job.allocated = longs_at(block)[0]
            free(block)
        if not done:
            return 0
    fence()
    return 1


@helper
def allocate(job: Any, size: int) -> int:
    """The address of `size` bytes that last until the pass ends. It is a multiple of 64."""
    block = malloc(size + 72)
    if not block:
        raise MemoryError
    longs_at(block)[0] = job.allocated  # a chain, which `run_passes` frees
    job.allocated = block
    return (block + 72) & -64


@helper
def _count(places: Any, count: int, origin: int, step: int) -> None:
    """Which of the reader's rows or columns each of the output's shows."""
    for at in range(count):
        places[at] = origin + step * at


def ask_early(row: Any, job: Any) -> int:
    """Ask for the first strip of the next copy. A shuffled sample is in no cache, and a small one is all waiting."""
    if not 0 < row.strides_x <= row.channels:
        return 1
    size = _ITEMSIZES[row.reads]
    left = clamp(smaller(row.origin_x, row.origin_x + row.step_x * (row.out_x - 1)), 0, row.size_x - 1)
    length = smaller(row.out_x, row.size_x - left) * row.strides_x * size
    for channel in range(row.channels if row.strides_x == 1 else 1):
        for y in range(smaller(strip_height(row, job), row.out_y)):
            line = channel * row.strides_c + clamp(row.origin_y + row.step_y * y, 0, row.size_y - 1) * row.strides_y
            start = row.source + (row.offset + line + left * row.strides_x) * size
            for address in range(start & -64, start + length, 64):
                prefetch(longs_at(address), 0)
    return 1


def extend_frame(row: Any, job: Any) -> int:
    """Let the rows and columns of a padded frame show what its border says."""
    rows, columns, border = longs_at(job.rows), longs_at(job.columns), row.border
    for y in range(row.out_y):
        rows[y] = row.low_y + extended(rows[y] - row.low_y, row.extent_y, border)
    for x in range(row.out_x):
        columns[x] = row.low_x + extended(columns[x] - row.low_x, row.extent_x, border)
    return 1


@helper
def extended(place: int, extent: int, border: int) -> int:
    if 0 <= place < extent or border <= _EDGE:
        return clamp(place, 0, extent - 1)
    if border == _WRAP:
        return place % extent
    repeats_edge = 1 if border == _SYMMETRIC else 0
    period = larger(2 * (extent - 1 + repeats_edge), 1)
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


def paint(row: Any, strip: Any, job: Any, top: int, height: int) -> int:
    """Fill the padding of a frame with a constant border."""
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
    return 1


@helper
def finish(row: Any, strip: Any, job: Any, top: int, height: int) -> None:
    """Paint the padding, apply the operations, and store."""
    own = kernels_at(job.kernels)
    if own.paint:
        call(own.paint, (row, strip, job, top, height))
    for number in range(row.first_operation, row.end_operation):
        operation = operation_at(job.operations + number * _OPERATION_BYTES)
        call(longs_at(job.functions)[operation.code], (operation, strip, row, job, top, height))
    call(own.store, (row, strip, row.target, job, top, height))
