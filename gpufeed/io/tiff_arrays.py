"""Read a TIFF as an array: all its bands or pages, with what its tags say about them."""

from __future__ import annotations

import contextlib
import logging
from typing import IO, Any

import numpy as np

from gpufeed.errors import DataError, GpufeedError
from gpufeed.io.packing import Packing
from gpufeed.io.pictures import Decoding, decode_with_pillow

_ORIENTATION, _GDAL_METADATA, _GDAL_NODATA = 274, 42112, 42113
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_LERC = 34887
_FLOAT_MAX = float(np.finfo(np.float32).max)
_SAVE_AGAIN = "Save it with Deflate or LZW, as with `gdal_translate -co COMPRESS=DEFLATE`."

# tifffile would complain of sound marks for no data, such as float32's lowest, each time that it opens a file.
logging.getLogger("tifffile").addFilter(lambda record: "parsing GDAL_NODATA" not in str(record.msg))


def read_bands(
    file: IO[bytes], name: str, unpack: bool | None, as_image: bool
) -> tuple[np.ndarray, Packing, tuple[int, ...] | None]:
    """Its values without previews, what GDAL's tags say of them, and the order of their axes if the file tells.

    `as_image` gives the colours that the values stand for.
    """
    import tifffile

    try:
        with tifffile.TiffFile(file, name="sample.tif") as tiff:
            first, *others = tiff.series
            if as_image and not _holds_colours(first.keyframe):
                return _as_shown(file, name, first.keyframe), Packing(), (2, 0, 1)
            parts = [first, *(one for one in others if not (one.keyframe.is_reduced or one.keyframe.is_mask))]
            if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
                raise DataError(f"{name}: its pages differ in shape or dtype. Save one array in each file.")
            pages = [_read(part, name) for part in parts]
            values, axes = (np.stack(pages), "C" + first.axes) if len(pages) > 1 else (pages[0], first.axes)
            packing = Packing() if unpack is False else _gdal_packing(tiff, values.shape, axes, name)
    except GpufeedError:
        raise
    except Exception as error:  # tifffile raises nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0] or type(error).__name__
        if isinstance(error, NotImplementedError | MemoryError):
            raise DataError(f"{name}: tifffile cannot read such a TIFF ({reason}). Convert it.") from None
        raise DataError(f"{name}: the TIFF is damaged or cut short ({reason}). Save it again.") from None
    return values, packing, _order(axes)


def _read(series: Any, name: str) -> np.ndarray:
    import tifffile

    first = series.keyframe
    if first.compression not in tifffile.TIFF.DECOMPRESSORS:
        compression = getattr(first.compression, "name", f"the compression {first.compression}")
        raise DataError(f"{name}: tifffile cannot decompress {compression}. {_SAVE_AGAIN}")
    for page in series.pages:  # tifffile would give zeros for what is missing
        if page is None:
            raise DataError(f"{name}: some of its pages are missing or lie in other files. Save it as one file.")
        if np.add(page.dataoffsets, page.databytecounts).max() > series.parent.filehandle.size:
            raise EOFError("some of its values are missing")
    if (nodata := first.tags.valueof(_GDAL_NODATA)) and 0 in first.databytecounts:
        with contextlib.suppress(ValueError, OverflowError):  # the tiles that a sparse file leaves out hold it
            first.nodata = first.dtype.type(_number(nodata))
    values = series.asarray(maxworkers=1)
    if first.compression == _LERC and values.dtype.kind == "f":
        for page, cells in zip(series.pages, values.reshape(-1, *first.shaped), strict=True):
            _restore_nan(page, cells, name)
    return values


def _restore_nan(page: Any, cells: np.ndarray, name: str) -> None:
    """LERC keeps NaN in a mask of each tile, which tifffile drops. `cells` has the five axes of the `page`."""
    import imagecodecs

    for data, index in page.parent.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        if not data or (valid := imagecodecs.lerc_decode(data, masks=True)[1]) is None:
            continue
        if valid.ndim != 2:
            raise DataError(
                f"{name}: tifffile cannot read LERC whose bands have NaN in different places. {_SAVE_AGAIN}"
            )
        _, (plane, depth, top, left, _), _ = page.keyframe.decode(None, index)
        tile = cells[plane, depth, top : top + valid.shape[0], left : left + valid.shape[1]]
        tile[~valid[: tile.shape[0], : tile.shape[1]]] = np.nan


def _order(axes: str) -> tuple[int, ...] | None:
    """Where the bands, the rows and the columns lie.

    tifffile writes an (H, W, C) array of many channels as H pages, so pages without a name (I, Q) tell nothing.
    """
    bands = axes.replace("Y", "", 1).replace("X", "", 1)
    if len(axes) - len(bands) != 2 or len(bands) > 1 or bands in ("I", "Q"):
        return None
    return tuple(map(axes.index, bands + "YX"))


def _holds_colours(page: Any) -> bool:
    """Whether its values are the upright image: no palette, inversion, alpha or other colours, and no odd depth."""
    has_alpha = any(page.extrasamples) and page.samplesperpixel in (2, 4)
    fills_dtype = page.dtype is None or page.bitspersample == 8 * page.dtype.itemsize
    upright = page.tags.valueof(_ORIENTATION, 1) == 1
    return page.photometric in (_BLACK_IS_ZERO, _RGB) and fills_dtype and upright and not has_alpha


def _as_shown(file: IO[bytes], name: str, page: Any) -> np.ndarray:
    """As the image sources decode it, but grey stays one channel."""
    file.seek(0)
    grey = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    return decode_with_pillow(bytearray(file.read()), name, Decoding("gray" if grey else "rgb"))


def _gdal_packing(tiff: Any, shape: tuple[int, ...], axes: str, name: str) -> Packing:
    page = tiff.series[0].keyframe
    nodata, metadata = page.tags.valueof(_GDAL_NODATA), page.tags.valueof(_GDAL_METADATA)
    masked = _masked(tiff, page, axes, name)
    if nodata is None and metadata is None and masked is None:
        return Packing()
    band_axis = max(axes.find("S"), 0)
    bands = shape[band_axis] if len(shape) > 2 else 1
    try:
        scale, offset = _by_band(metadata, page.samplesperpixel, bands)
        return Packing(scale, offset, band_axis, _marks(nodata), masked)
    except (ValueError, SyntaxError, IndexError) as error:
        raise DataError(
            f"{name}: GDAL's scale, offset or mark for no data cannot be read ({error}). Correct it, or set the "
            "field's `unpack` to false to get the stored numbers."
        ) from None


def _by_band(metadata: str | None, samples: int, bands: int) -> list[tuple[float, ...]]:
    """The scales and the offsets. Those of a page's only band hold for all pages."""
    from defusedxml import ElementTree

    found = {"scale": [1.0] * bands, "offset": [0.0] * bands}
    if metadata and ("scale" in metadata or "offset" in metadata):
        items = [item for item in ElementTree.fromstring(metadata) if item.get("role") in found]
        for item in items:
            found[item.get("role")][int(item.get("sample", 0))] = float(item.text or "")
        if samples == 1 and not any(int(item.get("sample", 0)) for item in items):
            return [tuple(numbers[:1]) for numbers in found.values()]
    return [tuple(numbers if len({*numbers}) > 1 else numbers[:1]) for numbers in found.values()]


def _marks(nodata: str | None) -> tuple[float, ...]:
    """Writers often print float32's extreme with too few digits, and GDAL still takes it for that."""
    if not (nodata or "").strip() or (mark := _number(nodata)) != mark:
        return ()
    if abs(abs(mark) / _FLOAT_MAX - 1) < 1e-5:
        return tuple({float(mark), _FLOAT_MAX if mark > 0 else -_FLOAT_MAX})
    return (mark,)


def _number(text: Any) -> float:
    """A whole number keeps all its digits. Some writers use their locale's comma, or their C library's word for NaN."""
    if "nan" in text.lower():
        return np.nan
    return int(text) if text.strip().lstrip("-").isdigit() else float(text.replace(",", "."))


def _masked(tiff: Any, page: Any, axes: str, name: str) -> np.ndarray | None:
    """The cells that a mask in the file leaves out, with an axis of one for the bands."""
    sides = page.imagelength, page.imagewidth
    mask = next((one for one in tiff.series[1:] if one.keyframe.is_mask and one.shape == sides), None)
    if mask is None:
        return None
    return np.expand_dims(_read(mask, name) == 0, [at for at, letter in enumerate(axes) if letter not in "YX"])
