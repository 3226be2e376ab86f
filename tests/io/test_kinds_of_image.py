"""Deep, inverted and foreign files keep their meaning, or are refused with the way to read them."""

import io
import os
import struct
import tarfile
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from gpufeed import DataError, Pipeline, sources
from gpufeed.base.process import process
from gpufeed.io.one_file import SMALL_BYTES
from tests.io.test_pictures import PHOTO, encoded, exif_of, png_chunk

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def tiff(values, inverted=False, bits=None, packed=None):
    """An uncompressed grey TIFF, of kinds that Pillow does not write."""
    data, (height, width) = packed or values.tobytes(), values.shape
    tags = {256: width, 257: height, 258: bits or 8 * values.itemsize, 259: 1, 262: int(not inverted), 273: 8}
    tags |= {277: 1, 278: height, 279: len(data), 339: {"i": 2, "f": 3}.get(values.dtype.kind, 1)}
    entries = b"".join(struct.pack("<HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "a.png").write_bytes(data)
        return Pipeline(sources.ImageFolder(tmp_path, **options), output={"dtype": "uint8"})[0][0].numpy()

    return read


@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("values", [RAMP, RAMP * np.uint16(257), RAMP / np.float32(255)], ids=["8", "16", "float"])
def test_the_scale_is_the_formats_and_not_the_contents(read, values, inverted):
    for rows in slice(None), slice(2):
        assert (read(tiff(values[rows], inverted))[0] == (255 - RAMP if inverted else RAMP)[rows]).all()


def test_twelve_bits_are_white_at_4095(read):
    data = tiff(np.zeros((1, 2), np.uint16), bits=12, packed=b"\xff\xf8\x00")
    assert read(data)[0].tolist() == [[255, 128]]


@pytest.mark.parametrize(
    "values",
    [
        *(np.full((2, 2), value, np.float32) for value in (1.01, 200, -0.5, np.nan, np.inf)),
        *(RAMP.astype(dtype) for dtype in ("i1", "i2", "i4", "u4", "f2", "f8")),
    ],
    ids=lambda values: f"{values.dtype} {values[0, 1]}",
)
def test_values_without_a_known_white_are_sent_to_arrays(read, values):
    with pytest.raises(DataError, match=r"a\.png: .*`arrays` source with `kind: map`") as caught:
        read(tiff(values))
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (tiff(RAMP, inverted=True), RAMP),
        (tiff(RAMP.view(np.int8)), RAMP.view(np.int8)),
        (tiff(RAMP[:1, :8], True, 1, b"\xc0"), [[1, 1, 0, 0, 0, 0, 0, 0]]),
    ],
    ids=["inverted", "signed", "inverted bits"],
)
def test_a_mask_holds_its_stored_values(tmp_path, data, expected):
    (tmp_path / "mask.tif").write_bytes(data)
    Image.new("RGB", np.shape(expected)[::-1]).save(tmp_path / "a.png")
    mask = Pipeline(sources.Segmentation([tmp_path / "a.png"], [tmp_path / "mask.tif"]))[0][1]
    np.testing.assert_array_equal(mask, expected)


def test_the_further_pages_of_a_tiff_are_mentioned(read, monkeypatch):
    monkeypatch.setattr(process, "said", set())
    with pytest.warns(UserWarning, match="further pages are left out"):
        pixels = read(encoded(Image.fromarray(RAMP), "TIFF", save_all=True, append_images=[Image.new("L", (16, 16))]))
    assert (pixels == RAMP).all()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (cv2.imencode(".tif", np.ones((4, 4, 3), np.float32))[1].tobytes(), "TIFF of 32-bit floats in 3 channels"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "pillow-heif"),
        (b"\xff\x0a" + bytes(99), "pillow-jxl-plugin"),
        (bytes(128) + b"DICM\x02\0", "pydicom"),
        (b"\x93NUMPY\x01\0", "`arrays`"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "`arrays` source reads it"),
        (encoded(PHOTO, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "more than 8 bits"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_not_called_damaged(read, data, words):
    with pytest.raises(DataError, match=words) as caught:
        read(data)
    assert not {"damaged", "delete"} & set(str(caught.value).split())


def test_a_folder_of_foreign_files_names_their_source(tmp_path):
    np.save(tmp_path / "a.npy", RAMP)
    with pytest.raises(DataError, match=r"holds no images.*a\.npy.*`arrays`"):
        Pipeline(sources.ImageFolder(tmp_path))


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
@pytest.mark.parametrize("holder", ["profile", "zTXt", "iTXt", "xmp"])
def test_large_png_metadata_costs_neither_the_image_nor_its_orientation(read, mode, holder):
    info, text = PngImagePlugin.PngInfo(), "x" * 3_000_000
    if holder != "profile":
        add = info.add_text if holder == "zTXt" else info.add_itxt
        add("XML:com.adobe.xmp" if holder == "xmp" else "Comment", text, zip=True)
    options = {"pnginfo": info, "icc_profile": text.encode() if holder == "profile" else None}
    upright = np.asarray(PHOTO).transpose(2, 0, 1)
    assert (read(encoded(PHOTO.convert(mode), "PNG", **options)) == upright).all()
    assert (read(encoded(PHOTO.convert(mode), "PNG", exif=exif_of(3), **options)) == upright[:, ::-1, ::-1]).all()


HUGE_PNG = b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", struct.pack(">IIBBBBB", 30_000, 30_000, 8, 0, 0, 0, 0))


@pytest.mark.parametrize("place", ["folder", "shard", "mask"])
@pytest.mark.parametrize(
    ("head", "words"),
    [(HUGE_PNG, "declares 30000×30000"), (b"", "not an image"), (encoded(PHOTO, "JPEG"), "one image of 93×70")],
    ids=["huge", "zeros", "long tail"],
)
def test_a_large_file_is_judged_by_its_header(tmp_path, place, head, words):
    file, member = tmp_path / "large", tarfile.TarInfo("a.png")
    member.size = 1 << 29
    file.write_bytes(member.tobuf() * (place == "shard") + head)
    os.truncate(file, member.size + 1024)
    PHOTO.save(tmp_path / "a.png")
    source = {
        "folder": sources.ImageFolder([file]),
        "shard": sources.WebDataset(file),
        "mask": sources.Segmentation([tmp_path / "a.png"], [file]),
    }[place]
    pipeline = Pipeline(source)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=words):
            pipeline[0]
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "BMP"])
def test_a_large_sound_file_passes_the_judge(read, tmp_path, format):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8))
    data = encoded(noise, format, **({"quality": 100, "subsampling": 0} if format == "JPEG" else {}))
    assert len(data) > SMALL_BYTES
    expected = np.asarray(Image.open(io.BytesIO(data))).transpose(2, 0, 1)
    assert (read(data) == expected).all()
    with tarfile.open(tmp_path / "a.tar", "w") as shard:
        shard.add(tmp_path / "a.png", "a.png")
    assert (Pipeline(sources.WebDataset(tmp_path / "a.tar"), output={"dtype": "uint8"})[0][0].numpy() == expected).all()
