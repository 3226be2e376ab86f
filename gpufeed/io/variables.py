"""Open one array of an HDF5 or NetCDF file, with what the file says about it.

NetCDF-4 is HDF5, whose chunks can be read by many threads and in ranges. So h5py opens it, and netCDF4 opens version 3
and what h5py would not see as NetCDF does.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io import hdf5, hdf5_parts, netcdf
from gpufeed.io.axes import Axis
from gpufeed.io.netcdf_packing import NetcdfPacking
from gpufeed.io.packing import Packing

#: How NetCDF-4 stores a variable that has a dimension's name without being its coordinate.
_RENAMED = "_nc4_non_coord_"


@dataclass(frozen=True)
class Variable:
    """An array of an open file. Indexing its `stored` gives the numbers as they are stored."""

    key: str
    stored: Any
    is_netcdf: bool
    #: Whether `stored` is h5py's Dataset, and not netCDF4's Variable.
    in_h5py: bool
    #: The other files that hold its values.
    parts: tuple[hdf5_parts.Part, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.stored.dtype)

    @property
    def compressed_chunks(self) -> tuple[int, ...] | None:
        """The shape of the chunks, if each has to be read whole."""
        if self.in_h5py:
            return self.stored.chunks if hdf5.filters(self.stored) else None
        return tuple(self.stored.chunking()) if any((self.stored.filters() or {}).values()) else None

    def packing(self, title: str, unpack: bool | None) -> Packing:
        """What its attributes say. They are not looked at if nothing is to be unpacked, as they may be wrong."""
        if unpack is False:
            return Packing()
        attributes = self.stored.attrs if self.in_h5py else vars(self.stored)
        return NetcdfPacking.of(attributes, self.dtype, title, self.is_netcdf)

    def axes(self, with_values: bool = False) -> tuple[Axis, ...]:
        return (hdf5 if self.in_h5py else netcdf).axes_of(self.stored, with_values)

    def times_beside(self, length: int) -> np.ndarray | None:
        """The values of an array called `time` in its group, if it has this `length`."""
        import h5py

        if self.in_h5py:
            link = self.stored.parent.get("time", getlink=True)
            times = self.stored.parent["time"] if isinstance(link, h5py.HardLink) else None
        else:
            times = self.stored.group().variables.get("time")
        return times[:] if times is not None and getattr(times, "shape", ()) == (length,) else None


@contextlib.contextmanager
def opened(
    file: Path | IO[bytes],
    is_hdf5: bool,
    name: str,
    key: str | None,
    field: str,
    download: Callable[[], Path] | None = None,
) -> Iterator[Variable]:
    """The array `key` of the file `name`, else the one named like the `field`, else the only one.

    netCDF4 needs the whole file. `download` spares reading that into memory.
    """
    if is_hdf5:
        with hdf5.opened(file, name) as root:
            variable = _in_hdf5(root, name, key, field)
            if not variable.is_netcdf or not (
                hdf5.lacking_filter(variable.stored) or hdf5.lags_behind(variable.stored)
            ):
                yield variable
                return
            key = variable.key.replace(_RENAMED, "")
    with netcdf.opened(download() if download else file, name) as root:
        found = netcdf.variables(root)
        key = _chosen(found, [key for key, one in found.items() if not netcdf.is_coordinate(one)], name, key, field)
        if not isinstance(found[key].dtype, np.dtype) or found[key].dtype.kind == "S":
            raise _not_numbers(name, key, field)
        yield Variable(key, found[key], is_netcdf=True, in_h5py=False)


@contextlib.contextmanager
def listed(file: Path | IO[bytes], is_hdf5: bool, name: str) -> Iterator[list[Variable]]:
    """The arrays of a file, without the coordinates of their axes."""
    if not is_hdf5:
        with netcdf.opened(file, name) as root:
            found = netcdf.variables(root).items()
            yield [Variable(key, one, True, False) for key, one in found if not netcdf.is_coordinate(one)]
        return
    with hdf5.opened(file, name) as root:
        kept = {key: one for key, one in hdf5.datasets(root).items() if not one.is_scale}
        parts = {key: tuple(hdf5_parts.parts_of(one, name)) for key, one in kept.items()}
        yield [
            Variable(key, one, hdf5.is_netcdf(one, name), True, parts[key])
            for key, one in kept.items()
            if one.shape is not None
        ]


def _in_hdf5(root: Any, name: str, key: str | None, field: str) -> Variable:
    import h5py

    wanted = field if key is None else key
    dataset = hdf5_parts.found_at(root, wanted, name)
    if isinstance(dataset, h5py.Dataset) and dataset.is_scale:
        dataset = dataset.parent.get(_RENAMED + wanted.rpartition("/")[2], dataset)
    if not isinstance(dataset, h5py.Dataset) or not hdf5.has_values(dataset):
        found = hdf5.datasets(root)
        dataset = found[_chosen(found, [key for key, one in found.items() if not one.is_scale], name, key, field)]
    parts = tuple(hdf5_parts.parts_of(dataset, name))
    if dataset.shape is None or dataset.dtype.hasobject or dataset.dtype.subdtype:
        raise _not_numbers(name, dataset.name, field)
    is_netcdf = hdf5.is_netcdf(dataset, name)
    if not is_netcdf and (lacking := hdf5.lacking_filter(dataset)):
        raise DataError(
            f"{name}: {dataset.name} is compressed with {lacking}, which h5py lacks. "
            "Install hdf5plugin, and import it before you build the pipeline.",
            key=("fields", field),
        )
    return Variable(dataset.name.lstrip("/"), dataset, is_netcdf, True, parts)


def _chosen(found: Mapping[str, Any], main: list[str], name: str, key: str | None, field: str) -> str:
    """`main` are those of the `found` that are not coordinates."""
    wanted = (field if key is None else key).strip("/")
    if wanted in found:
        return wanted
    if key is None and len(only := main or list(found)) == 1:
        return only[0]
    raise ConfigError(
        f"{name} has no dataset {wanted!r}. Give the field {field!r} a `key`. {suggest(wanted, found)}",
        key=("fields", field),
    )


def _not_numbers(name: str, key: str, field: str) -> DataError:
    return DataError(
        f"{name}: {key} holds text, records or lists of varying length. Choose a dataset of numbers.",
        key=("fields", field),
    )
