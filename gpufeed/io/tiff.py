"""Say what a TIFF's tags mean where Pillow does not act on them."""

from __future__ import annotations

import contextlib
from typing import IO, Any

from PIL import Image, TiffImagePlugin

from gpufeed.base.process import process
from gpufeed.errors import warn
from gpufeed.io.formats import TIFFS_AS_MAPS

_BITS, _COMPRESSION, _PHOTOMETRIC, _CHANNELS, _EXTRA, _NUMBERS = 258, 259, 262, 277, 338, 339
_PIECES = ((273, 279), (324, 325))  # where the strips, or the tiles, start and how long they are
#: None, fax, LZW, JPEG, Deflate and PackBits, which every build of Pillow has.
_USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 7, 8, 32773, 32946}
_KINDS = {1: "whole numbers", 2: "signed whole numbers", 3: "floats"}


def _first(tags: Any, tag: int, default: int) -> int:
    value = tags.get(tag, default)
    return value[0] if isinstance(value, tuple) else value


def bits(image: Image.Image, default: int) -> int:
    return _first(getattr(image, "tag_v2", {}), _BITS, default)


def is_signed(image: Image.Image) -> bool:
    return _first(getattr(image, "tag_v2", {}), _NUMBERS, 1) == 2


def is_inverted(image: Image.Image) -> bool:
    """Whether 0 is white. Pillow turns such values round if they have up to 8 bits, and leaves deeper ones."""
    return _first(getattr(image, "tag_v2", {}), _PHOTOMETRIC, 1) == 0


def mention_unread(image: Image.Image, name: str) -> None:
    """Warn, for the first such file, of bands that are not alpha and of pages that are not previews."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile) or "tiff" in process.said:
        return
    part = "bands" if 0 in image.tag_v2.get(_EXTRA, ()) else ""
    if image.is_animated:
        size = image.size
        with contextlib.suppress(Exception):  # a damaged second page does not spoil the first
            image.seek(1)
            part = "pages" if image.size == size else part
        image.seek(0)
    if part:
        process.said.add("tiff")
        warn(f"{name}: its further {part} are left out, as are those of any other TIFF. To keep them, {TIFFS_AS_MAPS}.")


def unreadable_kind(file: IO[bytes], size: int, error: Exception) -> str | None:
    """What a TIFF holds, if it is complete and its kind explains why Pillow failed with `error`."""
    try:
        file.seek(0)
        start = file.read(16)
        tags: Any = TiffImagePlugin.ImageFileDirectory_v2(start if b"+" in start[2:4] else start[:8])
        file.seek(tags.next)
        tags.load(file)
        ends = [
            sum(piece) for at, length in _PIECES for piece in zip(tags.get(at, ()), tags.get(length, ()), strict=True)
        ]
        channels, compression = _first(tags, _CHANNELS, 1), _first(tags, _COMPRESSION, 1)
        values = f"{_first(tags, _BITS, 1)}-bit {_KINDS.get(_first(tags, _NUMBERS, 1), 'complex numbers')}"
        complete = max(ends) <= size
    except Exception:
        return None
    usual = compression in _USUAL_COMPRESSIONS
    if not complete or (usual and not isinstance(error, Image.UnidentifiedImageError | ValueError)):
        return None
    return f"{values} in {channels} channel{'s' * (channels > 1)}" + (
        "" if usual else f", with compression {compression}"
    )
