"""The kernels that write a finished strip to its place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpufeed.backends.native.machine import bits_of, clamp, load, store_past_caches
from gpufeed.base.pointers import helper, shifted, smaller


@helper
def _runs(row: Any, height: int) -> tuple[int, int, int]:
    """How many runs of pixels a strip is written in, their length, and how far apart the target's rows start."""
    rows = height if row.row_gap else 1
    return rows, height // rows * row.out_x, row.out_x + row.row_gap


@helper
def planes(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    runs, count, width = _runs(row, height)
    for channel in range(row.out_channels):
        for run in range(runs):
            plane = shifted(strip, channel * job.capacity + run * count)
            out = shifted(target, channel * (row.out_y * width + row.plane_gap) + (top + run) * width)
            for at in range(count):
                out[at] = plane[at]
    return 1


@helper
def interleaved(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    runs, count, width = _runs(row, height)
    channels, apart = row.out_channels, job.capacity
    for run in range(runs):
        own, out = shifted(strip, run * count), shifted(target, channels * (top + run) * width)
        if channels == 3:
            for at in range(count):
                out[3 * at], out[3 * at + 1], out[3 * at + 2] = own[at], own[apart + at], own[2 * apart + at]
            continue
        for channel in range(channels):
            for at in range(count):
                out[at * channels + channel] = own[channel * apart + at]
    return 1


def large_planes(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    """Planes of floats, in a batch that no cache holds. A plain store would first read what it overwrites."""
    count = height * row.out_x
    for channel in range(row.out_channels):
        plane, start = shifted(strip, channel * job.capacity), (channel * row.out_y + top) * row.out_x
        out, head = shifted(target, start), smaller(-(row.target // 4 + start) % 8, count)
        tail = count - (count - head) % 8
        for at in range(head):
            out[at] = plane[at]
        for at in range(head, tail, 8):
            store_past_caches(out, at, load(plane, at))
        for at in range(tail, count):
            out[at] = plane[at]
    return 1


@functools.cache
def with_half_floats(bits: Any, store: Any) -> Any:
    """A kernel like `store` for 16-bit floats. Numba has none, so each first becomes the number that has its `bits`."""

    def half_floats(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
        for channel in range(row.out_channels):
            plane = shifted(strip, channel * job.capacity)
            for at in range(height * row.out_x):
                plane[at] = bits(plane[at])
        return store(row, strip, target, job, top, height)

    return half_floats


@helper
def float16_bits(value: Any) -> Any:
    """Ties go to the even one."""
    size = np.int32(bits_of(abs(value)))
    normal = np.int32(size - 0x38000000 + 0xFFF + np.int32(size >> 13 & 1)) >> 13
    tiny = np.int32(bits_of(abs(value) + np.float32(0.5)) - 0x3F000000)  # the addition does the rounding
    bits = np.int32(tiny if size < 0x38800000 else 0x7E00 if value != value else clamp(normal, 0, 0x7C00))
    return np.int32(bits | bits_of(value) >> 16 & 0x8000)


@helper
def bfloat16_bits(value: Any) -> Any:
    bits = np.uint32(bits_of(value) + 0x7FFF + (bits_of(value) >> 16 & 1)) >> 16
    return np.int32(0x7FC0 if value != value else bits)
