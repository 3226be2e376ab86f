"""The samples of a large HDF5 or NetCDF variable, read one by one."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpufeed.io import hdf5, locations, netcdf, npy
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files
from gpufeed.io.hdf5_parts import Part
from gpufeed.io.hdf5_rows import Chunks
from gpufeed.io.locations import Location
from gpufeed.io.packing import Packing, not_whole
from gpufeed.io.urls import Url


@dataclass(frozen=True)
class Selection:
    """How a variable becomes a field."""

    key: str
    #: The variable's axes in the field's order, so the first counts the samples.
    order: tuple[int, ...]
    packing: Packing
    #: The shape and the dtype of the field, and the dtype in the file.
    shape: tuple[int, ...]
    dtype: np.dtype
    stored: np.dtype

    def read(self, variable: Any, start: int, stop: int) -> np.ndarray:
        """Some samples of h5py's or netCDF4's `variable`, unpacked."""
        stored = np.asarray(variable[(*[slice(None)] * self.order[0], slice(start, stop))])
        return self.packing.apply(stored).transpose(self.order)


class Versions:
    """What the files that hold a variable were like when it was opened."""

    def __init__(self, holder: Location, parts: Sequence[Part], selection: Selection) -> None:
        axis, everywhere = selection.order[0], (0, selection.shape[0] - 1)
        self._places = [holder, *(Path(part.path) for part in parts)]
        spans = [everywhere if part.bounds is None else (part.bounds[0][axis], part.bounds[1][axis]) for part in parts]
        self._firsts, self._lasts = np.array([everywhere, *spans]).T
        self._identities = {place: locations.identity(place) for place in dict.fromkeys(self._places)}
        known = list(self._identities.values())
        #: Stands for all the values, in any run.
        self.identity = None if None in known else digest(known, selection)

    def require_unchanged(self, row: int) -> None:
        """Only the local files that hold this row are looked at, as there may be thousands."""
        for place in {self._places[at] for at in np.flatnonzero((self._firsts <= row) & (row <= self._lasts))}:
            if isinstance(place, Path) and locations.identity(place) != self._identities[place]:
                raise npy.changed(place)


@dataclass(eq=False)
class VariableRows(Files):
    """Each sample of a variable, unpacked, as the bytes of a `.npy` file."""

    #: The file as the user names it, and where it is read.
    given: Location
    place: Location
    versions: Versions
    selection: Selection
    in_h5py: bool
    #: Where the values lie, if they can be read without h5py.
    chunks: Chunks | None
    _dataset: Any = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.remote = isinstance(self.place, Url)

    def __len__(self) -> int:
        return self.selection.shape[0]

    def name(self, row: int) -> str:
        return f"{self.given}[{self.selection.key!r}][{row}]"

    def holder(self, row: int) -> str:
        return str(self.given)

    def identity(self, row: int) -> bytes | None:
        return self.versions.identity and digest(self.versions.identity, int(row))

    def read(self, row: int) -> bytearray:
        self.versions.require_unchanged(row)
        values = self._unpacked(int(row))[0, ...]
        if values.dtype.kind == "f" and self.selection.dtype.kind != "f":
            raise not_whole(self.name(row))
        return npy.as_bytes(values.astype(self.selection.dtype, copy=False))

    def _unpacked(self, row: int) -> np.ndarray:
        """The sample, along an axis of one."""
        how = self.selection
        if self.chunks is not None:
            out = np.empty((1, *(how.shape[how.order.index(axis)] for axis in range(1, len(how.order)))), how.stored)
            # HDF5 has the last word on a chunk that seems damaged.
            with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
                self.chunks.row(self.place, row, out[0, ...])
                return how.packing.apply(out).transpose(how.order)
            with locations.open_file(self.place) as file, hdf5.opened(file, self.name(row)) as root:
                return how.read(root[how.key], row, row + 1)
        assert isinstance(self.place, Path)
        if self.in_h5py:
            return self._through_h5py(row)
        with netcdf.opened(self.place, self.name(row)) as root:
            return how.read(root[how.key], row, row + 1)

    def _through_h5py(self, row: int) -> np.ndarray:
        """The dataset stays open, which keeps HDF5's index of its chunks and its cache of them."""
        import h5py

        with hdf5.reading(self.name(row)):
            if self._dataset is None:
                self._dataset = h5py.File(self.place, "r")[self.selection.key]
            return self.selection.read(self._dataset, row, row + 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}
