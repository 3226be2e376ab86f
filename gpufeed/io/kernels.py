"""The kernels that read a batch's files and their headers. They run without the GIL."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gpufeed.base import c_calls
from gpufeed.base.c_calls import bytes_at, call_for_int, fetch_and_add, own_scratch, record_at
from gpufeed.base.numba_pipeline import lightly_optimised
from gpufeed.base.pointers import call, helper, longs_at, shifted
from gpufeed.io import file_batch, headers
from gpufeed.io.file_batch import LARGEST_BYTES, LONGEST_PATH, SCRATCH_BYTES, FileJob, WantedRange
from gpufeed.io.headers import ADDRESS, COLUMNS, FORMAT, JPEG, LENGTH, ODD, ORIENTATION, PNG

SOURCES = tuple(map(Path, (__file__, headers.__file__, file_batch.__file__, c_calls.__file__)))
_SLASH, _SEEK_END, _RANGE_BYTES = ord("/"), 2, 8 * len(WantedRange._fields)
#: From Linux's statx: relative to the working folder, asking for the size and the time, and where those then lie.
_HERE, _SIZE_AND_TIME, _SIZE, _SECONDS, _NANOSECONDS = -100, 0x240, 5, 14, 15
_job_at, _range_at = record_at(FileJob), record_at(WantedRange)

for _function in headers.FUNCTIONS:
    helper(_function)


@lightly_optimised
def parse_jpegs(table: int, count: int, turns: int) -> int:
    """The first half of `headers.parse`, for each row of the table. A file that has not been read has no address."""
    for place in range(count):
        row = shifted(longs_at(table), place * COLUMNS)
        if row[ADDRESS]:
            row[ORIENTATION] = 1
            row[FORMAT] = JPEG if headers.is_plain_jpeg(bytes_at(row[ADDRESS]), row, turns) else ODD
    return 1


@lightly_optimised
def parse_pngs(table: int, count: int, channels: int) -> int:
    """The second half. It is a kernel of its own, so that a folder of JPEGs does not wait for it to compile."""
    for place in range(count):
        row = shifted(longs_at(table), place * COLUMNS)
        if row[ADDRESS] and row[FORMAT] == ODD and headers.is_plain_png(bytes_at(row[ADDRESS]), row, channels):
            row[FORMAT] = PNG
    return 1


@lightly_optimised
def read_files(job_address: int, scratch: int) -> int:
    """Read files into the buffer until none is left. Any number of threads may do so.

    A file that gives any trouble is left without an address, so that Python reads it again and words the error.
    """
    job, path = _job_at(job_address), own_scratch(scratch, SCRATCH_BYTES)
    while True:
        number = fetch_and_add(job_address, 1)
        if number >= job.count:
            return 1
        wanted = _range_at(job.ranges + number * _RANGE_BYTES)
        file = call_for_int(job.open, (path, job.flags)) if _write_path(bytes_at(path), job, wanted) else -1
        if file < 0:
            continue
        length = call(job.lseek, (file, 0, _SEEK_END)) if wanted.length < 0 else wanted.length
        if 0 < length <= LARGEST_BYTES:
            row, start = shifted(longs_at(job.table), wanted.place * COLUMNS), fetch_and_add(job.used, length)
            row[LENGTH], target = length, job.buffer + start
            whole = start + length <= job.room and call(job.pread, (file, target, length, wanted.offset)) == length
            if whole and (not job.checksum or call(job.checksum, (target, length, wanted.seed)) == wanted.checksum):
                row[ADDRESS] = target
        call(job.close, (file,))


@lightly_optimised
def stamp_files(job_address: int, scratch: int) -> int:
    """Write into each file's row that it is there, its size, and when it was changed. Threads share it, as above."""
    job, path = _job_at(job_address), own_scratch(scratch, SCRATCH_BYTES)
    status = path + LONGEST_PATH
    while True:
        number = fetch_and_add(job_address, 1)
        if number >= job.count:
            return 1
        wanted = _range_at(job.ranges + number * _RANGE_BYTES)
        if (
            _write_path(bytes_at(path), job, wanted)
            and call_for_int(job.statx, (_HERE, path, 0, _SIZE_AND_TIME, status)) == 0
        ):
            row, found = shifted(longs_at(job.table), wanted.place * COLUMNS), longs_at(status)
            row[0], row[1], row[2], row[3] = 1, found[_SIZE], found[_SECONDS], found[_NANOSECONDS]


@helper
def _write_path(path: Any, job: Any, wanted: Any) -> bool:
    """Join the root and the name, as C wants them. An absolute name needs no root."""
    name, length = bytes_at(job.names + wanted.name_start), wanted.name_end - wanted.name_start
    if length < 1 or job.root_length + length >= LONGEST_PATH:
        return False
    start = 0 if name[0] == _SLASH else job.root_length
    for at in range(start + length):
        path[at] = bytes_at(job.root)[at] if at < start else name[at - start]
        if path[at] == 0:
            return False
    path[start + length] = 0
    return True
