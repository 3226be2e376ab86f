"""Read an image file far enough to know its size, and choose its decoder.

Plain JPEGs and PNGs stay encoded for an engine's decoder. Everything else is decoded here by Pillow, so that odd
files give the same pixels on every engine.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, ClassVar, Literal

import numpy as np
from PIL import Image

from gpufeed.base.process import process
from gpufeed.errors import DataError
from gpufeed.io import formats, png, tiff
from gpufeed.io.depth import to_eight_bits

#: Above a 200-megapixel camera's frame.
MAX_PIXELS = 250_000_000

#: What a file may take besides its pixels, and for each of them.
_SPARE_BYTES, _PIXEL_BYTES = 1 << 28, 16

_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_CHUNKS_FOR_PILLOW = {b"eXIf", b"tRNS", b"acTL", b"iTXt", b"zTXt"}


@dataclass(frozen=True)
class Decoding:
    """How files become pixels."""

    mode: Literal["rgb", "gray"] = "rgb"
    exif: bool = True
    max_pixels: int = MAX_PIXELS
    #: Keep Pillow's own habits, as a swapped dataset must: it clips 16-bit grey, and has a size limit of its own.
    as_pillow: bool = False
    #: What the values of a picture's `load` are cast to, and whether they lie a channel at a time.
    dtype: str = "uint8"
    planar: bool = False
    #: False for arrays, to which Pillow's ways of rounding do not apply.
    from_images: ClassVar[bool] = True

    @property
    def channels(self) -> int:
        return 3 if self.mode == "rgb" else 1

    def judge(self, file: IO[bytes], name: str, size: int) -> None:
        """Refuse a large file from its header, before it is read whole."""
        if size > _SPARE_BYTES + _PIXEL_BYTES * self.max_pixels:  # Pillow reads all of a WebP file to open it
            raise DataError(f"{name}: its {size:,} bytes are above the limit for an image within `max_pixels`.")
        try:
            width, height = png.size(file) or _open(file, self).size
        except Exception as error:
            raise _unreadable(file, name, size, error) from None
        _check_size(height, width, name, self.max_pixels)
        if size > _SPARE_BYTES + _PIXEL_BYTES * width * height:
            raise DataError(
                f"{name}: its {size:,} bytes are above the limit for one image of {width}×{height} pixels. "
                "Save that image in a file of its own."
            )


@dataclass(slots=True)
class Picture:
    """One image or mask. Its size is the size as oriented."""

    name: str
    height: int
    width: int
    #: (H, W, C) and already oriented; or None while the picture is still `data` in `format`.
    pixels: np.ndarray | None = None
    data: bytearray | None = None
    format: Literal["jpeg", "png", ""] = ""
    #: The EXIF orientation that the decoder has to apply.
    orientation: int = 1
    #: For an array, in place of both: from a first row and a number of rows to their (C, H, W) values.
    load: Callable[[int, int], np.ndarray] | None = None

    def weight(self, how: Decoding) -> int:
        """The bytes that it takes while it is decoded."""
        if self.pixels is not None:
            return self.pixels.nbytes
        return len(self.data or b"") + self.height * self.width * how.channels * np.dtype(how.dtype).itemsize


def inspect(data: bytearray, name: str, how: Decoding) -> Picture:
    """The picture in `data`: still encoded if any decoder gives Pillow's pixels, and otherwise decoded."""
    if picture := still_encoded(data, name, how):
        return picture
    pixels = decode_with_pillow(data, name, how)
    return Picture(name, pixels.shape[0], pixels.shape[1], pixels)


def still_encoded(data: bytearray, name: str, how: Decoding) -> Picture | None:
    """The picture in `data` if it is a plain JPEG or PNG."""
    try:
        picture = _plain_jpeg(data, name, how.exif) or _plain_png(data, name, how.mode)
    except (IndexError, struct.error):
        picture = None
    if picture is None or not picture.height or not picture.width:
        return None
    _check_size(picture.height, picture.width, name, how.max_pixels)
    return picture


def decode_with_pillow(data: bytearray, name: str, how: Decoding) -> np.ndarray:
    """Oriented uint8 pixels, (H, W, C)."""
    image = load_with_pillow(data, name, how)
    try:
        image = image if how.as_pillow else to_eight_bits(image, name)
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")  # the same colours as the direct route, without its warning
        elif image.mode == "LAB":
            image = image.convert("RGB")  # Pillow has no direct route to grey
        mode = "RGB" if how.mode == "rgb" else "L"
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    except (ValueError, OSError) as error:
        raise DataError(f"{name}: cannot convert its {image.mode} pixels ({error}). Save it as RGB.") from None
    return pixels.reshape(image.height, image.width, how.channels)


def load_with_pillow(data: bytearray, name: str, how: Decoding) -> Image.Image:
    """The first frame, fully read and oriented, in the file's own mode."""
    if not data:
        raise DataError(f"{name}: the file is empty. Restore it or delete it.")
    try:
        try:
            return _load(data, name, how)
        except ValueError:
            if how.as_pillow or not data.startswith(png.START):
                raise
            return _load(png.without_metadata(data), name, how)
    except DataError:
        raise
    except Exception as error:  # Pillow's plugins raise nearly every type on damaged input
        raise _unreadable(io.BytesIO(data), name, len(data), error) from None


def _load(data: bytearray, name: str, how: Decoding) -> Image.Image:
    image = _open(io.BytesIO(data), how)
    _check_size(image.height, image.width, name, how.max_pixels)
    if not how.as_pillow:
        tiff.mention_unread(image, name)
    image.load()
    if how.exif and (orientation := _orientation(image)) != 1:
        # ImageOps.exif_transpose also writes the other tags out again, which fails on odd ones.
        stored, image = image, image.transpose(_TURNS[orientation])
        image.format = stored.format
    return image


def _unreadable(file: IO[bytes], name: str, size: int, error: Exception) -> DataError:
    if kind := tiff.unreadable_kind(file, size, error):
        return DataError(f"{name}: Pillow cannot read a TIFF of {kind}. To read it, {formats.TIFFS_AS_MAPS}.")
    file.seek(0)
    found = formats.identify(file.read(formats.SIGNATURE_BYTES))
    # Once its plug-in is there, a failure has another cause.
    if found and not (
        found.name.endswith("image") and found.extensions.partition(" ")[0] in Image.registered_extensions()
    ):
        return DataError(f"{name}: this is {found.name}, which Pillow cannot read. {found.fix}")
    if isinstance(error, Image.UnidentifiedImageError):
        return DataError(f"{name}: not an image in any format that Pillow reads. Convert it, restore it or remove it.")
    return DataError(f"{name}: the image is damaged or cut short ({error}). Restore it or delete it.")


def _open(file: IO[bytes], how: Decoding) -> Image.Image:
    try:
        return Image.open(file)
    except Image.DecompressionBombError:
        if how.as_pillow:
            raise
    # Pillow's limit is a global with no override per call. Ours is checked right after the header is read.
    with process.setting_up:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(file)
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def _orientation(holder: Image.Image | bytes) -> int:
    """The orientation in an image, or in an EXIF block. Damaged EXIF counts as none, as it does in viewers."""
    try:
        if isinstance(holder, bytes):
            exif = Image.Exif()
            exif.load(holder)
        else:
            exif = holder.getexif()
        value = exif.get(_ORIENTATION_TAG, 1)
        return int(value) if value in range(1, 9) else 1
    except Exception:
        return 1


def _check_size(height: int, width: int, name: str, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{name}: its header declares {width}×{height} pixels, above the limit of {max_pixels:,}. "
            "If the image is real, raise the source's `max_pixels`."
        )


def _plain_jpeg(data: bytearray, name: str, exif: bool) -> Picture | None:
    # GPU decoders fill in a truncated file without a word, so a file with no end marker is left to Pillow.
    if not data.startswith(b"\xff\xd8") or not data.endswith(b"\xff\xd9"):
        return None
    at, frame, metadata = 2, None, []
    while data[at] == 0xFF and (marker := data[at + 1]) != 0xDA:
        end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker in (0xC0, 0xC1, 0xC2) and frame is None:
            frame = struct.unpack_from(">BHHB", data, at + 4)
        elif marker == 0xE1:
            metadata.append((at, end))
        elif not (0xE0 <= marker <= 0xEF or marker in (0xC4, 0xDB, 0xDD, 0xFE)):
            return None
        at = end
    if data[at] != 0xFF or frame is None:
        return None
    (bits, height, width, components), orientation = frame, 1
    if bits != 8 or components not in (1, 3):
        return None
    if exif and metadata:
        packets = [bytes(data[start + 4 : end]) for start, end in metadata]
        orientation = _orientation(b"".join(packet[6:] for packet in packets if packet.startswith(b"Exif\0\0")))
        if orientation == 1 and any(map(_xmp_rotates, packets)):
            return None
        data = _with_only(orientation, data, metadata)
    if orientation >= 5:
        height, width = width, height
    return Picture(name, height, width, data=data, format="jpeg", orientation=orientation)


def _with_only(orientation: int, data: bytearray, metadata: list[tuple[int, int]]) -> bytearray:
    """The JPEG with one plain orientation tag in place of its `metadata`. DALI and Pillow read odd EXIF differently."""
    edges, view = [0, *(edge for span in metadata for edge in span), len(data)], memoryview(data)
    head, *rest = (view[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    tag = b"\xff\xe1\0\x22Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, _ORIENTATION_TAG, 3, 1, orientation, 0, 0)
    return bytearray().join([head, tag if orientation > 1 else b"", *rest])


def _xmp_rotates(packet: bytes) -> bool:
    _, found, rest = packet.partition(b"tiff:Orientation")
    return bool(found) and not rest.startswith((b'="1"', b">1<"))


def _plain_png(data: bytearray, name: str, mode: str) -> Picture | None:
    if not data.startswith(png.HEADER) or not data.endswith(png.END):
        return None
    width, height, bits, colour, _, _, interlaced = struct.unpack_from(">IIBBBBB", data, 16)
    # libpng has weights of its own for turning colour to grey.
    if bits != 8 or colour not in ((0, 2) if mode == "rgb" else (0,)) or interlaced:
        return None
    for kind, at, _ in png.chunks(data):
        again = kind == b"IHDR" and at > len(png.START)
        if again or kind in _PNG_CHUNKS_FOR_PILLOW or data.startswith(b"Raw profile type exif", at + 8):
            return None
    return Picture(name, height, width, data=data, format="png")
