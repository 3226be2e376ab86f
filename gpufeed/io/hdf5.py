"""Find a dataset in an HDF5 file, and say how its values are stored and what its axes are called."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from gpufeed.base.process import process
from gpufeed.errors import DataError, GpufeedError
from gpufeed.io.axes import Axis, role_of

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NETCDF_EXTENSIONS = (".nc", ".nc4")


def has_signature(file: IO[bytes]) -> bool:
    """It may follow a block of the writer's own, as it does in MATLAB's files."""
    place, size = 0, file.seek(0, os.SEEK_END)
    while place < size:
        file.seek(place)
        if file.read(len(SIGNATURE)) == SIGNATURE:
            return True
        place = max(2 * place, 512)
    return False


@contextlib.contextmanager
def reading(name: str, library: str = "HDF5") -> Iterator[None]:
    """Around every use of h5py or netCDF4. They take one thread, and a child forked during a use could not use them."""
    try:
        with process.hdf5:
            yield
    except GpufeedError:
        raise
    except Exception as error:  # they raise nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0] or type(error).__name__
        in_use = "unable to lock" in reason or "already open" in reason
        fix = "Close it in the program that writes it" if in_use else "Check that it is whole, or save it again"
        raise DataError(f"{name}: {library} cannot read it ({reason}). {fix}.") from None


@contextlib.contextmanager
def opened(file: Path | IO[bytes], name: str) -> Iterator[Any]:
    import h5py

    with reading(name), h5py.File(file, "r") as root:
        yield root


def datasets(root: Any) -> dict[str, Any]:
    """By their paths, without NetCDF's dimensions that hold no values."""
    import h5py

    names: list[str] = []
    root.visit(names.append)
    return {name: item for name in names if isinstance(item := root[name], h5py.Dataset) and has_values(item)}


def has_values(dataset: Any) -> bool:
    return not dataset.is_scale or "not a netCDF variable" not in str(dataset.attrs.get("NAME"))


def is_netcdf(dataset: Any, name: str) -> bool:
    """Files from before version 4.4.1 of the library show it only on their dimensions, or by their `name`."""
    if name.lower().endswith(_NETCDF_EXTENSIONS) or "_NCProperties" in dataset.file.attrs:
        return True
    owners = [dataset, *(scale for scale in _scales(dataset) if scale is not None)]
    return any(key.startswith("_Netcdf4") for owner in owners for key in owner.attrs)


def lags_behind(dataset: Any) -> bool:
    """Whether another dataset has grown further along one of its axes. NetCDF counts the rest as never written."""
    if None not in dataset.maxshape:
        return False
    file = dataset.file
    for side, most, scale in zip(dataset.shape, dataset.maxshape, _scales(dataset), strict=True):
        if most is None and scale is not None:
            for reference, axis in [(scale.ref, 0), *scale.attrs.get("REFERENCE_LIST", ())]:
                with contextlib.suppress(IndexError, KeyError, ValueError):  # the other dataset has been deleted
                    if file[reference].shape[axis] > side:
                        return True
    return False


def axes_of(dataset: Any, with_values: bool) -> tuple[Axis, ...]:
    """From its axes' labels and scales. NetCDF stores its dimensions as scales."""
    axes = []
    labels = [axis.label for axis in dataset.dims] if "DIMENSION_LABELS" in dataset.attrs else [""] * dataset.ndim
    for label, scale, side in zip(labels, _scales(dataset), dataset.shape, strict=True):
        if scale is None:
            axes.append(Axis(label, role_of(label)))
            continue
        name = label or (scale.name or "").rpartition("/")[2]
        has_coordinate = with_values and scale.shape == (side,) and has_values(scale)
        axes.append(Axis(name, role_of(name, scale.attrs), scale[:] if has_coordinate else None))
    return tuple(axes)


def _scales(dataset: Any) -> list[Any]:
    """Each axis's first scale, or None. A dataset that was copied from another file has lost them."""
    import h5py

    scales: list[Any] = [None] * dataset.ndim
    if "DIMENSION_LIST" not in dataset.attrs:
        return [dataset] if dataset.ndim == 1 and dataset.is_scale else scales
    for axis, references in enumerate(dataset.attrs["DIMENSION_LIST"]):
        with contextlib.suppress(IndexError, KeyError, ValueError):
            found = h5py.h5r.dereference(references[0], dataset.id)
            if isinstance(found, h5py.h5d.DatasetID) and h5py.h5ds.is_scale(found):
                scales[axis] = h5py.Dataset(found)
    return scales


def filters(dataset: Any) -> list[tuple[int, str]]:
    """The number and the name of each, in the order in which they were applied."""
    settings = dataset.id.get_create_plist()
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return [(number, title.decode(errors="replace").partition(";")[0]) for number, _, _, title in found]


def lacking_filter(dataset: Any) -> str | None:
    """The name of a filter of the dataset that h5py does not have."""
    import h5py

    lacking = (
        title or f"the filter {number}" for number, title in filters(dataset) if not h5py.h5z.filter_avail(number)
    )
    return next(lacking, None)


def is_plain(dataset: Any) -> bool:
    """Whether the bytes of its values lie in its own file as NumPy would have them, apart from any filters."""
    import h5py

    own = not (dataset.is_virtual or dataset.external)
    return own and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
