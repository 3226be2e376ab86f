"""Follow an HDF5 dataset into the other files that hold its values: by links, virtual sources and external storage.

HDF5 gives the fill value for a virtual source that is gone, other bytes for one that is too short, and zeros for
external storage that is cut short.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import posixpath
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpufeed.errors import DataError

#: As many links and sources as HDF5 follows in a row.
_DEEPEST = 16


class Part(NamedTuple):
    """A file that holds some of a dataset's values."""

    path: str
    #: The first and the last cell of the box that it fills, or None if it may fill any.
    bounds: tuple[tuple[int, ...], tuple[int, ...]] | None = None


class _Source(NamedTuple):
    """A dataset from which a virtual one takes values, and all the files behind it."""

    paths: list[str]
    shape: tuple[int, ...]


def found_at(root: Any, key: str, name: str, depth: int = 0) -> Any:
    """What lies at `key` in the file `name`, or None. A link to a file that cannot be had is a DataError."""
    import h5py

    steps = [step for step in key.split("/") if step]
    if not steps or depth > _DEEPEST:
        return None
    found = root
    for step in steps:
        link = found.get(step, getlink=True) if isinstance(found, h5py.Group) else None
        if link is None:
            return None
        if isinstance(link, h5py.ExternalLink):
            _path_of(link.filename, found.file, name, "HDF5_EXT_PREFIX")
        if isinstance(link, h5py.SoftLink):
            found = found_at(found.file, posixpath.join(found.name, link.path), name, depth + 1)
        else:
            found = found.get(step)
    return found


def parts_of(dataset: Any, name: str, depth: int = 0) -> Iterator[Part]:
    """The files besides its own that hold the dataset's values, or a DataError if some of them cannot be had.

    Call it before asking for the shape. In a file object, HDF5 would look for numbered sources without end.
    """
    if depth > _DEEPEST:
        raise DataError(f"{name}: its virtual datasets take their values from each other. Correct their sources.")
    yield from _external_storage(dataset, name)
    if not dataset.is_virtual:
        return
    settings, sources = dataset.id.get_create_plist(), dict[tuple[str, str], list[_Source]]()
    for number in range(settings.get_virtual_count()):
        file, key = settings.get_virtual_filename(number), settings.get_virtual_dsetname(number)
        if (file, key) not in sources:
            sources[file, key] = list(_sources(dataset.file, file, key, name, depth))
        box, bounds = settings.get_virtual_vspace(number), None
        if not _is_endless(box):
            bounds = box.get_select_bounds()
            if not all(_fills(box, settings.get_virtual_srcspace(number), one.shape) for one in sources[file, key]):
                raise DataError(f"{name}: its values lie in {key!r} of {file}, which has too few. Restore it.")
        yield from (Part(path, bounds) for one in sources[file, key] for path in one.paths)


def _is_endless(space: Any) -> bool:
    """Whether a selection grows with its source."""
    import h5py

    is_regular = space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()
    return is_regular and any(h5py.h5s.UNLIMITED in numbers for numbers in space.get_regular_hyperslab())


def _fills(box: Any, taken: Any, shape: tuple[int, ...]) -> bool:
    """Whether a source of this `shape` has the cells that are `taken` from it for the `box`."""
    import h5py

    if taken.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return math.prod(shape) >= box.get_select_npoints()
    lasts = taken.get_select_bounds()[1]
    return len(lasts) == len(shape) and all(last < side for last, side in zip(lasts, shape, strict=True))


def _sources(holder: Any, file: str, key: str, name: str, depth: int) -> Iterator[_Source]:
    """The dataset `key` of `file`. Names with `%b` stand for as many numbered ones as there are."""
    import h5py

    is_series = "%b" in file + key
    for number in itertools.count() if is_series else [0]:
        own_file, own_key = (text.replace("%b", str(number)).replace("%%", "%") for text in (file, key))
        if number and own_file != "." and _find(own_file, holder, "HDF5_VDS_PREFIX") is None:
            return
        with contextlib.ExitStack() as stack:
            root = holder
            if own_file != ".":
                root = stack.enter_context(h5py.File(_path_of(own_file, holder, name, "HDF5_VDS_PREFIX"), "r"))
            source = found_at(root, own_key, name)
            if number and source is None:
                return
            if not isinstance(source, h5py.Dataset):
                place = "this file" if own_file == "." else own_file
                raise DataError(f"{name}: its values lie in {own_key!r} of {place}, which is not there. Restore it.")
            paths = [os.path.abspath(one.filename) for one in (root, source.file) if one != holder]
            paths += [part.path for part in parts_of(source, name, depth + 1)]
            yield _Source(paths, source.shape)


def _external_storage(dataset: Any, name: str) -> Iterator[Part]:
    left = dataset.nbytes if dataset.external else 0
    for file, start, size in dataset.external or ():
        if not (size := min(size, left)):
            continue
        _require_on_disk(file, dataset.file, name)
        path = os.path.abspath(os.path.join(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()), file))
        if not os.path.isfile(path):
            raise DataError(
                f"{name}: its values lie in {file}, which is not there. HDF5 looks for it from the working "
                "directory. To look beside this file, set the environment variable HDF5_EXTFILE_PREFIX to ${ORIGIN}."
            )
        if os.path.getsize(path) < start + size:
            raise DataError(f"{name}: its values lie in {path}, which is cut short. Copy or save it again.")
        left -= size
        yield Part(path)


def _path_of(file: str, holder: Any, name: str, variable: str) -> str:
    _require_on_disk(file, holder, name)
    if (path := _find(file, holder, variable)) is None:
        raise DataError(f"{name}: its values lie in {file}, which is not there. Put it beside this file.")
    return path


def _find(file: str, holder: Any, variable: str) -> str | None:
    """Where HDF5 finds the `file` that `holder` names. The environment `variable` lists folders to look in first."""
    beside = os.path.dirname(os.path.abspath(holder.filename))
    folders = [one.replace("${ORIGIN}", beside) for one in os.environ.get(variable, "").split(os.pathsep) if one]
    folders += [beside, "", os.path.dirname(os.path.realpath(holder.filename))]
    end = os.path.basename(file) if os.path.isabs(file) else file
    places = [file] if os.path.isabs(file) else []
    return next(filter(os.path.isfile, [*places, *(os.path.join(folder, end) for folder in folders)]), None)


def _require_on_disk(file: str, holder: Any, name: str) -> None:
    if holder.driver == "fileobj":
        raise DataError(
            f"{name}: its values lie in {file}, and only a file of many samples on this machine is followed into "
            "others. Give the file that holds the values, or copy them into this one."
        )
