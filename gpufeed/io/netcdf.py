"""Open a variable with netCDF4, for the files that h5py cannot read as NetCDF means them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpufeed.errors import ConfigError, DataError
from gpufeed.io import hdf5
from gpufeed.io.axes import Axis, role_of

#: Of version 3, in its three formats. Version 4 is HDF5.
SIGNATURES = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
#: The library reads a header in blocks, which may reach this far past the end of a small file.
_READ_AHEAD = 2**14


def library() -> Any:
    try:
        import netCDF4
    except ImportError:
        raise ConfigError(
            "NetCDF files, and HDF5 files with NetCDF's attributes for packed or missing values, need the extra "
            '`netcdf`. Run `pip install netCDF4`, or in gpufeed\'s folder `pip install ".[netcdf]"`.'
        ) from None
    return netCDF4


@contextlib.contextmanager
def opened(file: Path | IO[bytes], name: str) -> Iterator[Any]:
    """The root group, whose variables give their stored numbers.

    It is read from memory or from a map. From a path, the library gives zeros for what a file that is cut short lacks.
    """
    netCDF4 = library()
    with hdf5.reading(name, "NetCDF"):
        if isinstance(file, Path):
            data: Any = np.memmap(file, mode="r")
        else:
            file.seek(0)
            data = file.read()
        try:
            root = netCDF4.Dataset("gpufeed", memory=data)
        except PermissionError:
            root = _small_file(bytes(data))
        with root:
            root.set_auto_maskandscale(False)
            _require_whole(root, name)
            yield root


def _small_file(data: bytes) -> Any:
    """Open it with some padding, which none of its values may come from."""
    with library().Dataset("gpufeed", memory=data + b"\x01" * _READ_AHEAD) as other:
        ends = _ends(other)
    root = library().Dataset("gpufeed", memory=data + bytes(_READ_AHEAD))
    if _ends(root) != ends:
        root.close()
        raise EOFError("it is cut short")
    return root


def _require_whole(root: Any, name: str) -> None:
    try:
        _ends(root)
    except RuntimeError:
        raise DataError(f"{name}: the file is cut short. Copy or save it again.") from None


def _ends(root: Any) -> list[bytes]:
    """The last value of the last variable with records, and of the last without. One of them ends a version 3 file."""
    if not root.data_model.startswith("NETCDF3"):
        return []
    root.set_auto_maskandscale(False)
    filled = [variable for variable in root.variables.values() if variable.size]
    last = {any(axis.isunlimited() for axis in variable.get_dims()): variable for variable in filled}
    return [np.asarray(variable[(-1,) * variable.ndim]).tobytes() for variable in last.values()]


def variables(group: Any) -> dict[str, Any]:
    """By their paths."""
    found = dict(group.variables)
    for name, inner in group.groups.items():
        found |= {f"{name}/{key}": variable for key, variable in variables(inner).items()}
    return found


def is_coordinate(variable: Any) -> bool:
    return variable.dimensions == (variable.name,)


def axes_of(variable: Any, with_values: bool) -> tuple[Axis, ...]:
    axes = []
    for dimension in variable.get_dims():
        coordinate = dimension.group().variables.get(dimension.name)
        if coordinate is None or not is_coordinate(coordinate):
            axes.append(Axis(dimension.name, role_of(dimension.name)))
        else:
            values = coordinate[:] if with_values else None
            axes.append(Axis(dimension.name, role_of(dimension.name, vars(coordinate)), values))
    return tuple(axes)
