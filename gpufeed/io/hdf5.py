"""Find a dataset in an HDF5 or NetCDF-4 file, and say how its values are stored."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from gpufeed.base.process import process
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest
from gpufeed.io.packing import Packing

#: The signature may follow a block of the writer's own, as it does in MATLAB's files.
SIGNATURE, SIGNATURE_PLACES = b"\x89HDF\r\n\x1a\n", (0, 512, 1024, 2048)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Around every use of h5py. A child that was forked during one could never use it."""
    try:
        with process.hdf5:
            yield
    except GpufeedError:
        raise
    except Exception as error:  # h5py raises nearly every type on damaged input
        reason = str(error)[:200].partition("\n")[0]
        fix = "Close it in the program that writes it" if "lock" in reason else "If it is damaged, save it again"
        raise DataError(f"{name}: HDF5 cannot read it ({reason}). {fix}.") from None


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
    found = {name: item for name in names if isinstance(item := root[name], h5py.Dataset)}
    return {name: item for name, item in found.items() if "not a netCDF variable" not in str(item.attrs.get("NAME"))}


def dataset_in(root: Any, name: str, key: str | None, field: str) -> Any:
    """The dataset `key`, else the one named like the `field`, else the only one."""
    import h5py

    wanted, on_disk = field if key is None else key, root.driver != "fileobj"
    parts = wanted.strip("/").split("/")
    for end in range(1, len(parts) + 1):
        link = root.get("/".join(parts[:end]), getlink=True) if parts[0] else None
        if isinstance(link, h5py.ExternalLink):
            _require_parts(name, [link.filename], on_disk)
    dataset = root.get(wanted) if wanted else None
    if not isinstance(dataset, h5py.Dataset):
        found = datasets(root)
        if key is not None or len(found) != 1:
            raise ConfigError(
                f"{name} has no dataset {wanted!r}. Give the field {field!r} a `key`. {suggest(wanted, found)}",
                key=("fields", field),
            )
        (dataset,) = found.values()
    if dataset.is_virtual:  # HDF5 would give the fill value for a part that is gone
        _require_parts(name, sorted({part.file_name for part in dataset.virtual_sources()} - {"."}), on_disk)
    if dataset.shape is None or dataset.dtype.hasobject or dataset.dtype.subdtype:
        raise DataError(
            f"{name}: {dataset.name} holds text, records or lists of varying length. Choose a dataset of numbers.",
            key=("fields", field),
        )
    for number, title in filters(dataset):
        if not h5py.h5z.filter_avail(number):
            raise DataError(
                f"{name}: {dataset.name} is compressed with {title or f'the filter {number}'}, which h5py lacks. "
                "Install hdf5plugin, and import it before you build the pipeline.",
                key=("fields", field),
            )
    return dataset


def _require_parts(name: str, parts: list[str], on_disk: bool) -> None:
    for part in parts:
        if not on_disk:
            raise DataError(f"{name}: its values lie in {part}. Give that file, or copy both to this machine.")
        places = (part, *(os.path.join(os.path.dirname(name), end) for end in (part, os.path.basename(part))))
        if "%b" not in part and not any(map(os.path.isfile, places)):
            raise DataError(f"{name}: its values lie in {part}, which is not there. Put it beside this file.")


def filters(dataset: Any) -> list[tuple[int, str]]:
    """The number and the name of each, in the order in which they were applied."""
    settings = dataset.id.get_create_plist()
    found = map(settings.get_filter, range(settings.get_nfilters()))
    return [(number, title.decode(errors="replace").partition(";")[0]) for number, _, _, title in found]


def packing_of(dataset: Any, name: str, unpack: bool | None) -> Packing:
    netcdf = "_NCProperties" in dataset.file.attrs or any(key.startswith("_Netcdf4") for key in dataset.attrs)
    return Packing() if unpack is False else Packing.of(dataset.attrs, name, netcdf)


def is_plain(dataset: Any) -> bool:
    """Whether the bytes of its values lie in its own file as NumPy would have them, apart from any filters."""
    import h5py

    own = not (dataset.is_virtual or dataset.external)
    return own and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
