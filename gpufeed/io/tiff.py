"""Read a TIFF's values as they are, and say what its tags mean where Pillow does not act on them."""

from __future__ import annotations

import contextlib
import re
from typing import IO, Any

import numpy as np
from PIL import Image, TiffImagePlugin

from gpufeed.base.process import process
from gpufeed.errors import DataError, GpufeedError, warn
from gpufeed.io.formats import TIFFS_AS_MAPS
from gpufeed.io.packing import Packing

_BITS, _COMPRESSION, _PHOTOMETRIC, _CHANNELS, _EXTRA, _NUMBERS = 258, 259, 262, 277, 338, 339
_PIECES = ((273, 279), (324, 325))  # where the strips, or the tiles, start and how long they are
#: None, fax, LZW, JPEG, Deflate and PackBits, which every build of Pillow has.
_USUAL_COMPRESSIONS = {1, 2, 3, 4, 5, 7, 8, 32773, 32946}
_KINDS = {1: "whole numbers", 2: "signed whole numbers", 3: "floats"}
_GDAL_METADATA, _GDAL_NODATA = 42112, 42113
_GDAL_ROLE = re.compile(r'role="(scale|offset)"[^>]*>([^<]*)<')


def read_bands(file: IO[bytes], name: str, unpack: bool | None) -> tuple[np.ndarray, Packing, int | None]:
    """All bands or pages, without previews. With them come what GDAL's tags say, and the bands' axis if it is known."""
    import tifffile

    try:
        with tifffile.TiffFile(file, name="sample.tif") as tiff:
            first, *others = tiff.series
            parts = [first, *(one for one in others if not (one.keyframe.is_reduced or one.keyframe.is_mask))]
            if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
                raise DataError(f"{name}: its pages differ in shape or dtype. Save one array in each file.")
            # tifffile would give zeros for what is missing.
            for page in (page for part in parts for page in part.pages):
                ends = None if page is None else np.add(page.dataoffsets, page.databytecounts)
                if ends is None or ends.max() > tiff.filehandle.size:
                    raise EOFError("some of its values are missing")
            values = [part.asarray(maxworkers=1) for part in parts]
            packing = Packing() if unpack is False else _gdal_packing(first.keyframe.tags, name)
    except GpufeedError:
        raise
    except Exception as error:  # tifffile raises nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0]
        if "imagecodecs" in reason:
            raise DataError(f"{name}: its compression needs a package ({reason}). Install imagecodecs.") from None
        raise DataError(f"{name}: the TIFF is damaged or cut short ({reason}). Save it again.") from None
    if len(values) > 1:
        return np.stack(values), packing, 0
    # tifffile writes an (H, W, C) array of many channels as H pages, so pages alone do not tell the axis.
    return values[0], packing, first.axes.index("S") if "S" in first.axes else None


def _gdal_packing(tags: Any, name: str) -> Packing:
    said, roles = {"_FillValue": tags.valueof(_GDAL_NODATA, ())}, _GDAL_ROLE.findall(tags.valueof(_GDAL_METADATA, ""))
    for key, role, default in ("scale_factor", "scale", 1.0), ("add_offset", "offset", 0.0):
        by_band = [float(text) for own, text in roles if own == role]
        said[key] = list({*by_band, *[default] * (tags.valueof(_CHANNELS, 1) - len(by_band))})
    return Packing.of(said, name, usual=False)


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
