"""Decode an image file with Pillow, which has the last word on every file, and word what is wrong with one.

A file above 1 MiB is judged by its header before it is read whole. A TIFF that says that 0 is white is inverted, except
as a mask without `colors`, where the stored values count. A TIFF's further pages or bands are left out, with a warning.
"""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass
from typing import IO, Literal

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


@dataclass(frozen=True)
class Decoding:
    """How files become pixels."""

    mode: Literal["rgb", "gray"] = "rgb"
    exif: bool = True
    max_pixels: int = MAX_PIXELS
    #: Keep Pillow's own habits, as a swapped dataset must: it clips 16-bit grey, and has a size limit of its own.
    as_pillow: bool = False
    #: Whether the grey of a colour JPEG is its Y plane, as in OpenCV and torchvision. Pillow works it out from RGB.
    y_plane: bool = False
    #: Whether a JPEG may be decoded at a reduced scale.
    draft: bool = False
    #: What the values of an array are cast to, and whether they lie a channel at a time.
    dtype: str = "uint8"
    planar: bool = False

    @functools.cached_property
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
        check_size(height, width, name, self.max_pixels)
        if size > _SPARE_BYTES + _PIXEL_BYTES * width * height:
            raise DataError(
                f"{name}: its {size:,} bytes are above the limit for one image of {width}×{height} pixels. "
                "Save that image in a file of its own."
            )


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


def decode_jpeg(data: bytearray, name: str, how: Decoding, factor: int) -> np.ndarray:
    """A plain JPEG's (H, W, C) pixels as they are stored, and as libjpeg gives them at 1 / `factor` of their size."""
    mode = "RGB" if how.mode == "rgb" else "L"
    try:
        image = _open(io.BytesIO(data), how)
        image.draft(mode if how.y_plane else None, (max(image.width // factor, 1), max(image.height // factor, 1)))
        image.load()
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except Exception as error:
        raise _unreadable(io.BytesIO(data), name, len(data), error) from None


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
    check_size(image.height, image.width, name, how.max_pixels)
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


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF counts as none, as it does in viewers."""
    try:
        value = image.getexif().get(_ORIENTATION_TAG, 1)
        return int(value) if value in range(1, 9) else 1
    except Exception:
        return 1


def check_size(height: int, width: int, name: str, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{name}: its header declares {width}×{height} pixels, above the limit of {max_pixels:,}. "
            "If the image is real, raise the source's `max_pixels`."
        )
