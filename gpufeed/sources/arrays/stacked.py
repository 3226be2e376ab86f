"""A field whose samples lie along the first axis of one array: in memory, in a NumPy file or in an HDF5 dataset."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import torch

from gpufeed.base.progress import progress
from gpufeed.base.units import size_text
from gpufeed.columns import Array
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io import hdf5, locations
from gpufeed.io.array_files import StoredArray, format_of
from gpufeed.io.hdf5_rows import Chunks, Hdf5Rows
from gpufeed.io.locations import Location
from gpufeed.io.npy import MappedFile, open_array
from gpufeed.io.urls import Url
from gpufeed.sources.arrays.column import ArrayFiles, files_column
from gpufeed.sources.arrays.fields import ArrayField, check_values, delivered_dtype
from gpufeed.sources.arrays.layout import channels_first

#: An HDF5 dataset of up to this size is read whole, unless it can be mapped.
SMALL_BYTES = 2**26
# A sample may cost this many times its own size before that counts as waste.
_WASTE = 2


def in_memory(name: str, field: ArrayField, notes: list[str]) -> Array:
    return _array(_as_array(field["path"], name), f"The field {name!r}", name, field, notes)


def in_one_file(path: Location, name: str, field: ArrayField, notes: list[str]) -> Array | ArrayFiles:
    try:
        with locations.open_file(path) as file:
            kind = format_of(file, str(path))
            if kind == "hdf5":
                return _dataset(path, path if isinstance(path, Path) else file, name, field, notes)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from None
    if kind == "tiff":
        raise ConfigError(f"{path} is a TIFF, which is one sample. Give its folder, or a glob.", key=("fields", name))
    data = open_array(_downloaded(path, notes), str(path), field.get("key"), name)
    if not isinstance(data, np.memmap):
        notes.append(f"{path} is compressed, so {name!r} is held in memory. Files of numpy.savez are read in place.")
    return _array(data, f"{path}: the field {name!r}", name, field, notes)


def _downloaded(path: Location, notes: list[str]) -> Path:
    if isinstance(path, Url):
        notes.append(f"{path} is downloaded to the cache folder once, and read there.")
    return locations.local_copy(path)


def _array(data: Any, place: str, name: str, field: ArrayField, notes: list[str]) -> Array:
    check_values(data, place, name, field)
    kind, ours = field.get("kind", "value"), isinstance(field["path"], Path | Url)
    if kind != "value":
        data = channels_first(data, name, kind, field.get("layout"), notes)
    mapped = MappedFile.under(data, written=not ours)
    return Array(data, kind, delivered_dtype(data, field), constant=ours, fill=field.get("fill", 0), mapped=mapped)


def _dataset(
    path: Location, file: Path | IO[bytes], name: str, field: ArrayField, notes: list[str]
) -> Array | ArrayFiles:
    """It is mapped where that can be done, and else read whole or row by row."""
    kind, unpack, place = field.get("kind", "value"), field.get("unpack"), f"{path}: the field {name!r}"
    with hdf5.opened(file, str(path)) as root:
        dataset = hdf5.dataset_in(root, str(path), field.get("key"), name)
        title = f"{path}[{dataset.name.lstrip('/')!r}]"
        said = hdf5.packing_of(dataset, title, unpack)
        said.mention(unpack, dataset.dtype, kind, title, notes)
        packing = said.chosen(unpack, dataset.dtype, kind)
        outline = np.broadcast_to(packing.apply(np.zeros((), dataset.dtype)), dataset.shape)
        check_values(outline, place, name, field)
        if isinstance(path, Path) and not packing and (data := _mapped(dataset)) is not None:
            return _array(data, place, name, field, notes)
        waste = dataset.chunks[0] if dataset.chunks and hdf5.filters(dataset) else 1
        if _is_read_whole(outline, waste):
            with contextlib.suppress(OSError):  # row by row, damage costs only the samples that it hits
                data = _whole(dataset, packing, outline, title)
                notes += [f"{title} is held in memory, which takes {size_text(data.nbytes)}."] * (waste > _WASTE)
                return _array(data, place, name, field, notes)
        elif waste > _WASTE:
            notes.append(
                f"{title} is compressed in chunks of {waste:,} samples, all of which are decompressed to read one. "
                f"Save it with chunks of {(1, *dataset.shape[1:])}, or keep what is read with `cache`."
            )
            warn(notes[-1])
        # The dataset may lie in another file, to which this one links.
        holder = Path(os.path.abspath(dataset.file.filename)) if isinstance(path, Path) else path
        key, stored, chunks = dataset.name.lstrip("/"), dataset.dtype, Chunks.of(dataset)
    where = locations.with_ranges(holder) if chunks else _downloaded(holder, notes)
    rows = Hdf5Rows(holder, where, locations.identity(holder), key, outline.shape, stored, packing, chunks)
    plain: Any = {setting: value for setting, value in field.items() if setting != "key"}
    return replace(files_column(rows, StoredArray(outline[0, ...]), title, name, plain, notes), by_name=False)


def _mapped(dataset: Any) -> np.ndarray | None:
    if dataset.chunks or not (hdf5.is_plain(dataset) and dataset.id.get_storage_size()):
        return None
    if (start := dataset.id.get_offset()) is None:
        return None
    return np.memmap(dataset.file.filename, np.dtype(dataset.dtype.str), "r", start, dataset.shape)


def _is_read_whole(outline: np.ndarray, waste: int) -> bool:
    if outline.nbytes <= SMALL_BYTES or outline.size == len(outline):
        return True
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return waste > _WASTE and outline.nbytes <= psutil.virtual_memory().available // (4 * ranks)


def _whole(dataset: Any, packing: Any, outline: np.ndarray, title: str) -> np.ndarray:
    data, rows = np.empty(outline.shape, outline.dtype.str), dataset.chunks[0] if dataset.chunks else 1
    rows *= max(2**24 // max(rows * outline[0].nbytes, 1), 1)
    with progress(f"Reading {title}", len(data)) as advance:
        for start in range(0, len(data), rows):
            data[start : start + rows] = packing.apply(dataset[start : start + rows])
            advance(min(rows, len(data) - start))
    return data


def _as_array(given: Any, name: str) -> np.ndarray | torch.Tensor:
    try:
        if isinstance(given, list | tuple) and given and all(isinstance(item, torch.Tensor) for item in given):
            given = torch.stack(list(given))
        if isinstance(given, torch.Tensor):
            return given.detach().as_subclass(torch.Tensor) if given.layout == torch.strided else given.to_dense()
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(
            f"The field {name!r} is not one array ({error}). Give all its samples the same shape.", key=("fields", name)
        ) from None
