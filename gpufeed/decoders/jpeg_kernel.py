"""The kernel that decodes regions of JPEGs through libjpeg-turbo's C interface. It runs without the GIL."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gpufeed.base import c_calls
from gpufeed.base.c_calls import (
    bytes_at,
    call_for_int,
    fetch_and_add,
    ints_at,
    jump_back,
    own_scratch,
    record_at,
    set_jump,
)
from gpufeed.base.pointers import call, helper, longs_at, shifted
from gpufeed.decoders import host
from gpufeed.decoders.host import SCRATCH_BYTES, DecodeJob, WantedRegion
from gpufeed.io import headers
from gpufeed.io.headers import ADDRESS, CHANNELS, COLUMNS, HEIGHT, LENGTH, SCAN, WIDTH

SOURCES = tuple(map(Path, (__file__, headers.__file__, host.__file__, c_calls.__file__)))
_job_at, _region_at, _REGION_BYTES = record_at(DecodeJob), record_at(WantedRegion), 8 * len(WantedRegion._fields)

# From jpeglib.h, which keeps these places in every version of the 64-bit interface. A decompressor's pointers:
_ERRORS, _CLIENT_DATA = 0, 3
# Its 32-bit numbers:
_IMAGE_WIDTH, _IMAGE_HEIGHT, _OUT_COLOR_SPACE, _SCALE_NUM, _SCALE_DENOM = 12, 13, 16, 17, 18
_OUTPUT_WIDTH, _OUTPUT_HEIGHT, _OUTPUT_COMPONENTS = 34, 35, 37
# The pointers of its error manager, and two colour spaces:
_ERROR_EXIT, _OUTPUT_MESSAGE = 0, 2
_GRAYSCALE, _RGB = 1, 2

# A thread's scratch memory holds the decompressor, and from these places on the rest. A row takes under 2**18 bytes.
_MANAGER, _JUMP, _ARGUMENTS, _ROW = 1024, 2048, 3072, 4096
#: Colour is interpolated from its neighbours, so the pixels this close to a cut would differ from the whole image's.
_MARGIN = 4


def give_up(decompressor: int) -> int:
    """libjpeg calls it for each error and warning, in place of printing it. It goes back to `decode_regions`."""
    jump_back(longs_at(decompressor)[_CLIENT_DATA])
    return 0


def decode_regions(job_address: int, shared: int) -> int:
    """Decode images until none is left. Any number of threads may do so.

    Each image gets a new decompressor, as an old one would lend its tables to a file that lacks them.
    """
    job, scratch = _job_at(job_address), own_scratch(shared, SCRATCH_BYTES)
    pointers = longs_at(scratch)
    while True:
        number = fetch_and_add(job_address, 1)
        if number >= job.count:
            return 1
        file, region = shifted(longs_at(job.files), COLUMNS * number), _region_at(job.regions + number * _REGION_BYTES)
        pointers[_ERRORS], pointers[_CLIENT_DATA] = call(job.std_error, (scratch + _MANAGER,)), scratch + _JUMP
        manager = longs_at(scratch + _MANAGER)
        manager[_ERROR_EXIT], manager[_OUTPUT_MESSAGE] = job.give_up, job.give_up
        if set_jump(scratch + _JUMP) == 0:
            call(job.create, (scratch, job.version, job.struct_size))
            region.done = _decode(job, scratch, file, region)
        call(job.destroy, (scratch,))


@helper
def _decode(job: Any, jpeg: int, file: Any, region: Any) -> int:
    """Write one region to its address, and give 1. Nothing is written unless libjpeg's own sizes hold the region."""
    top, left, height, width, target = region.top, region.left, region.height, region.width, region.target
    fields, channels = ints_at(jpeg), 3 if file[CHANNELS] == 3 and not job.y_plane else job.channels
    call(job.mem_src, (jpeg, file[ADDRESS], file[LENGTH]))
    call(job.read_header, (jpeg, 1))
    if fields[_IMAGE_HEIGHT] != file[HEIGHT] or fields[_IMAGE_WIDTH] != file[WIDTH]:
        return 0
    # A file with several scans is read to its end at the start, so libjpeg meets all damage itself.
    one_scan = call_for_int(job.has_multiple_scans, (jpeg,)) == 0
    if one_scan and _has_stray_marker(job.memchr, file[ADDRESS] + file[SCAN], file[ADDRESS] + file[LENGTH]):
        return 0
    fields[_OUT_COLOR_SPACE] = _RGB if channels == 3 else _GRAYSCALE
    fields[_SCALE_NUM], fields[_SCALE_DENOM] = 1, region.factor
    call(job.start, (jpeg,))
    whole_width = fields[_OUTPUT_WIDTH]
    if top + height > fields[_OUTPUT_HEIGHT] or left + width > whole_width or fields[_OUTPUT_COMPONENTS] != channels:
        return 0

    span, row = ints_at(jpeg + _ARGUMENTS), longs_at(jpeg + _ARGUMENTS + 8)
    span[0], row[0] = left - _MARGIN if one_scan and left > _MARGIN else 0, jpeg + _ROW
    if one_scan:
        span[1] = (left + width + _MARGIN if left + width + _MARGIN < whole_width else whole_width) - span[0]
        call(
            job.crop_scanline, (jpeg, jpeg + _ARGUMENTS, jpeg + _ARGUMENTS + 4)
        )  # it moves the start back to a block's
    if top and call_for_int(job.skip_scanlines, (jpeg, top)) != top:
        return 0
    for y in range(height):
        if call_for_int(job.read_scanlines, (jpeg, jpeg + _ARGUMENTS + 8, 1)) != 1:
            return 0
        line, out = row[0] + (left - span[0]) * channels, target + y * width * job.channels
        if channels == job.channels:
            call(job.memcpy, (out, line, width * channels))
        else:
            _to_grey(bytes_at(out), bytes_at(line), width)
    return 1


@helper
def _to_grey(grey: Any, rgb: Any, count: int) -> None:
    """With Pillow's weights."""
    for x in range(count):
        grey[x] = (rgb[3 * x] * 19595 + rgb[3 * x + 1] * 38470 + rgb[3 * x + 2] * 7471 + 0x8000) >> 16


@helper
def _has_stray_marker(memchr: int, at: int, end: int) -> bool:
    """Whether the scan ends in anything but the end of the image. Pillow may refuse that, even below the region."""
    while True:
        found = call(memchr, (at, 0xFF, end - 1 - at))
        if found == 0:
            return True
        code = bytes_at(found)[1]
        if code != 0 and not 0xD0 <= code <= 0xD7:
            return code != 0xD9
        at = found + 1
