"""The kernels that write a finished strip to its place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gpufeed.backends.native.machine import bits_of, clamp, load, store_past_caches
from gpufeed.base.pointers import helper, shifted, smaller


@helper
def planes(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    for channel in range(row.out_channels):
        plane, out = shifted(strip, channel * job.capacity), shifted(target, (channel * row.out_y + top) * row.out_x)
        for at in range(height * row.out_x):
            out[at] = plane[at]
    return 1


@helper
def interleaved(row: Any, strip: Any, target: Any, job: Any, top: int, height: int) -> int:
    count, channels, apart = height * row.out_x, row.out_channels, job.capacity
    out = shifted(target, channels * top * row.out_x)
    if channels == 3:
        for at in range(count):
            out[3 * at], out[3 * at + 1], out[3 * at + 2] = strip[at], strip[apart + at], strip[2 * apart + at]
        return 1
    for channel in range(channels):
        for at in range(count):
            out[at * channels + channel] = strip[channel * apart + at]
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
