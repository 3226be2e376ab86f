"""The parser of headers agrees with Pillow, compiled or not, and never reads outside its file."""

import ctypes
import io
import mmap
import sys
import warnings

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from gpufeed.base.workspace import Workspace
from gpufeed.decoders.base import Pictures
from gpufeed.decoders.host import LibjpegDecoder
from gpufeed.io import headers
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.pictures import Decoding
from tests.support.opened import damaged


def examples():
    image, text = (
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8)),
        PngImagePlugin.PngInfo(),
    )
    text.add_text("Comment", "plain")
    yield image, "PNG", {"pnginfo": text}
    yield image, "JPEG", {"xmp": b'<x tiff:Orientation="1"/>', "progressive": True}
    for order in "<>":
        exif = Image.Exif()
        exif.endian, exif[0x010F], exif[0x0112], exif[0x011A] = order, "a maker", 6, 72.0
        yield image, "JPEG", {"exif": exif}


def files(count):
    """Sound files, and copies with damage that is mostly in their headers."""
    rng = np.random.default_rng(0)
    for seed, (image, kind, options) in enumerate(examples()):
        image.save(file := io.BytesIO(), kind, **options)
        data = file.getvalue()
        yield data
        for head in damaged(data[:130], count, seed):
            yield head + data[130:]
        for _ in range(count):
            copy = bytearray(data)
            copy[rng.integers(min(len(data), 260))] = rng.choice([0, 1, 3, 8, 0x7F, 0xFF])
            yield bytes(copy)
        yield from (data[:end] + data[-8:] for end in range(0, 60))


def test_a_plain_file_has_the_size_and_orientation_that_pillow_finds():
    plain = 0
    for data in files(300):
        row = headers.header_of(data, turns=True)
        if row[headers.FORMAT] == headers.ODD:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                image = Image.open(io.BytesIO(data))
                turn = image.getexif().get(0x0112, 1) if image.format == "JPEG" else 1
        except Exception:  # so does the decoder
            continue
        plain += 1
        assert (row[headers.WIDTH], row[headers.HEIGHT]) == image.size
        assert row[headers.ORIENTATION] == (turn if turn in range(1, 9) else 1)
    assert plain > 500


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize("side", ["start", "end"])
def test_compiled_code_stays_within_a_file_whatever_its_header_claims(side):
    """The file touches a page that cannot be read, so one byte too far would end the process."""
    memory = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
    for page in (0, 2):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
            == 0
        )
    decoded = 0
    for data in files(300):
        start = mmap.PAGESIZE if side == "start" else 2 * mmap.PAGESIZE - len(data)
        memory[start : start + len(data)] = np.frombuffer(data, np.uint8)
        batch = FileBatch.empty(1)
        batch.table[0, :2] = memory.ctypes.data + start, len(data)
        batch.parse_headers(True, 3)
        assert batch.table[0, 1:].tolist() == headers.header_of(data, turns=True)[1:]
        sizes = batch.table[:, [headers.HEIGHT, headers.WIDTH]]
        pictures = Pictures(batch, sizes, None, {}, Decoding(), str)
        if LibjpegDecoder().accepts(pictures).all() and sizes.prod() < 10**5:
            decoded += LibjpegDecoder().run(pictures, [], False, Workspace()).done is None
    assert decoded > 100
