"""A field whose samples lie along an axis of one array in a NumPy, HDF5 or NetCDF file."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from gpufeed.base.machine import local_ranks
from gpufeed.base.progress import progress
from gpufeed.base.units import size_text
from gpufeed.columns import Array
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io import hdf5, locations, variables
from gpufeed.io.array_files import StoredArray, format_of
from gpufeed.io.axes import Axis
from gpufeed.io.hdf5_rows import Chunks
from gpufeed.io.locations import Location
from gpufeed.io.npy import open_array
from gpufeed.io.urls import Url
from gpufeed.io.variable_rows import Selection, VariableRows, Versions
from gpufeed.io.variables import Variable
from gpufeed.sources.arrays.column import ArrayFiles, files_column
from gpufeed.sources.arrays.fields import ArrayField, check_values
from gpufeed.sources.arrays.memory import array_column
from gpufeed.sources.arrays.named_axes import arrangement

#: A variable of up to this size is read whole, unless it can be mapped.
SMALL_BYTES = 2**26
# A sample may cost this many times its own size before that counts as waste.
_WASTE = 2
# Reading a smaller sample by itself costs mostly Python.
_SMALL_SAMPLE_BYTES = 2**16
_BLOCK_BYTES = 2**24

_Opened = tuple[Array | ArrayFiles, tuple[Axis, ...]]


def in_one_file(path: Location, name: str, field: ArrayField, windowed: bool, notes: list[str]) -> _Opened:
    """The field's column, and its axes if the file names them."""
    path = locations.pinned(path)
    download = functools.partial(_downloaded, path, notes)
    try:
        with locations.open_file(path) as file:
            stored_as = format_of(file, str(path))
            if stored_as in ("hdf5", "netcdf3"):
                where, key = path if isinstance(path, Path) else file, field.get("key")
                with variables.opened(where, stored_as == "hdf5", str(path), key, name, download) as variable:
                    return _of_variable(path, variable, name, field, windowed, notes)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None
    if stored_as == "tiff":
        raise ConfigError(f"{path} is a TIFF, which is one sample. Give its folder, or a glob.", key=("fields", name))
    data = open_array(download(), str(path), field.get("key"), name)
    if not isinstance(data, np.memmap):
        notes.append(f"{path} is compressed, so {name!r} is held in memory. Files of numpy.savez are read in place.")
    return array_column(data, f"{path}: the field {name!r}", name, field, notes), ()


def _downloaded(path: Location, notes: list[str]) -> Path:
    if isinstance(path, Url):
        notes.append(f"{path} is downloaded to the cache folder once, and read there.")
    return locations.local_copy(path)


def _of_variable(
    path: Location, variable: Variable, name: str, field: ArrayField, windowed: bool, notes: list[str]
) -> _Opened:
    """It is mapped where that can be done, and else read whole or row by row."""
    kind, unpack = field.get("kind", "value"), field.get("unpack")
    title, place = f"{path}[{variable.key!r}]", f"{path}: the field {name!r}"
    said = variable.packing(title, unpack)
    said.mention(unpack, variable.dtype, kind, title, notes)
    packing, axes = said.chosen(unpack, variable.dtype, kind), variable.axes(with_values=True)
    order, field = arrangement(axes, field, windowed, title, notes)
    outline = np.broadcast_to(np.zeros((), packing.dtype(variable.dtype)), variable.stored.shape).transpose(order)
    check_values(outline, place, name, field)
    selection = Selection(variable.key, order, packing, outline.shape, outline.dtype, variable.dtype)
    first, *others = (axes[at] for at in order)
    if first.values is None and (times := variable.times_beside(len(outline))) is not None:
        first = Axis("time", first.role, times)

    mapped = _mapped(variable.stored) if isinstance(path, Path) and variable.in_h5py and not order[0] else None
    if mapped is not None and _means_what_is_stored(mapped, selection, title):
        data: np.ndarray | None = mapped.transpose(order)
    else:
        data = _in_memory(variable, selection, mapped is not None or not variable.in_h5py, title, notes)
    if data is not None:
        return array_column(data, place, name, field, notes), (first, *others)
    plain: Any = {setting: value for setting, value in field.items() if setting != "key"}
    column = files_column(
        _rows(path, variable, selection, notes), StoredArray(outline[0, ...]), title, name, plain, notes
    )
    return replace(column, by_name=False), (first, *others)


def _mapped(dataset: Any) -> np.ndarray | None:
    if dataset.chunks or not (hdf5.is_plain(dataset) and dataset.id.get_storage_size()):
        return None
    if (start := dataset.id.get_offset()) is None:
        return None
    return np.memmap(dataset.file.filename, np.dtype(dataset.dtype.str), "r", start, dataset.shape)


def _means_what_is_stored(mapped: np.ndarray, how: Selection, title: str) -> bool:
    """Whether unpacking changes nothing. Most NetCDF files may have gaps but have none, so those are looked for."""
    if not how.packing:
        return True
    keeps_dtype = how.packing.kind == "map" or how.dtype.name == how.stored.name
    if how.packing.scales or not keeps_dtype or not _fits(mapped.nbytes):
        return False
    blocks = np.array_split(mapped.reshape(-1), mapped.nbytes // _BLOCK_BYTES + 1)
    with progress(f"Looking for missing values in {title}", len(blocks)) as advance:
        for block in blocks:
            meant = how.packing.apply(block)
            if not (np.may_share_memory(meant, block) or np.array_equal(meant, block, equal_nan=True)):
                return False
            advance(1)
    return True


def _fits(size: int) -> bool:
    return size <= psutil.virtual_memory().available // (4 * local_ranks())


def _in_memory(variable: Variable, how: Selection, is_flat: bool, title: str, notes: list[str]) -> np.ndarray | None:
    """All its samples, if it is small, or if it fits and would be slow to read row by row.

    `is_flat` says that it is on this machine and has no chunks, as what is otherwise mapped.
    """
    length, axis, chunks = how.shape[0], how.order[0], variable.compressed_chunks
    size = math.prod(how.shape) * how.dtype.itemsize
    waste = chunks[axis] if chunks else 1
    is_small = size <= SMALL_BYTES or size == length * how.dtype.itemsize
    is_slow = waste > _WASTE or axis > 0 or (is_flat and size <= length * min(_SMALL_SAMPLE_BYTES, SMALL_BYTES))
    if is_small or (is_slow and _fits(size)):
        with contextlib.suppress(OSError):  # row by row, damage costs only the samples that it hits
            data = _whole(variable, how, is_small, waste, title)
            if waste > _WASTE or not is_small:
                notes.append(f"{title} is held in memory, which takes {size_text(data.nbytes)}.")
            return data
    elif waste > _WASTE:
        best = tuple(1 if at == axis else side for at, side in enumerate(variable.stored.shape))
        notes.append(
            f"{title} is compressed in chunks of {waste:,} samples, all of which are decompressed to read one. "
            f"Save it with chunks of {best}, or keep what is read with `cache`."
        )
        warn(notes[-1])
    return None


def _whole(variable: Variable, how: Selection, is_small: bool, chunk: int, title: str) -> np.ndarray:
    """Whole numbers stay whole if none is missing, but only where that does not depend on the machine's memory."""
    length = how.shape[0]
    data = np.empty(how.shape, (how.packing.without_gaps().dtype(how.stored) if is_small else how.dtype).str)
    rows = chunk * max(_BLOCK_BYTES // max(chunk * data[:1].nbytes, 1), 1)
    with progress(f"Reading {title}", length) as advance:
        for start in range(0, length, rows):
            block = how.read(variable.stored, start, start + rows)
            if block.dtype.kind == "f" and data.dtype.kind != "f":
                data = data.astype(block.dtype)
            data[start : start + rows] = block
            advance(len(block))
    return data


def _rows(path: Location, variable: Variable, selection: Selection, notes: list[str]) -> VariableRows:
    holder, chunks = path, None
    if variable.in_h5py:
        chunks = None if selection.order[0] else Chunks.of(variable.stored)
        if isinstance(path, Path):  # the dataset may lie in another file, to which this one links
            holder = Path(os.path.abspath(variable.stored.file.filename))
    place = locations.with_ranges(holder) if chunks else _downloaded(holder, notes)
    return VariableRows(holder, place, Versions(holder, variable.parts, selection), selection, variable.in_h5py, chunks)
