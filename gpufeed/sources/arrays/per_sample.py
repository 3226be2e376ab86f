"""A field with one file for each sample."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.columns import Array
from gpufeed.errors import GpufeedError, Unreachable
from gpufeed.io.array_files import ArrayDecoding, StoredArray, opened, read_array
from gpufeed.io.axes import Axis
from gpufeed.io.files import Files
from gpufeed.io.overlap import overlapped
from gpufeed.io.packing import Packing
from gpufeed.sources.arrays.column import ArrayFiles, files_column
from gpufeed.sources.arrays.fields import ArrayField
from gpufeed.sources.arrays.labels import is_named_like_labels

R = TypeVar("R")

_PROBES = 7


def in_files(
    files: Files, name: str, field: ArrayField, same_size: bool, notes: list[str]
) -> tuple[ArrayFiles, tuple[Axis, ...]]:
    """The field's column, and its axes if the files name them.

    Only a few files are read. Most of them decide the shape, so that an odd first one does not condemn the rest.
    """
    kind, unpack = field.get("kind", "value"), field.get("unpack")
    how = ArrayDecoding(field_name=name, kind=kind, key=field.get("key"), unpack=unpack, layout=field.get("layout"))
    probes = _probes(files, how, field["path"])
    if kind in ("map", "value") and len({probe.packing.left_out(unpack) for probe in probes.values()}) > 1:
        unpack = True  # stored numbers with different scales cannot be compared
    packings = {row: one.packing.chosen(unpack, one.values.dtype, kind) for row, one in probes.items()}
    dtypes = {row: _dtype(packings[row], one.values, name) for row, one in probes.items()}
    if floats := [dtype for row, dtype in dtypes.items() if packings[row] and dtype.kind == "f"]:
        dtypes = dict.fromkeys(probes, np.result_type(*floats))  # each file may be packed in a way of its own
    forms = {row: (one.values.shape, dtypes[row].name) for row, one in probes.items()}
    row = max(forms, key=lambda row: Counter(forms.values())[forms[row]])
    model, (shape, dtype) = probes[row], forms[row]
    model.packing.mention(unpack, model.values.dtype, kind, files.name(row), notes)
    outline = model._replace(values=np.broadcast_to(np.zeros((), dtype), shape))
    column = files_column(files, outline, files.name(row), name, field, notes, same_size)
    left_out = model.packing.left_out(unpack)
    decoding = replace(column.decoding, unpack=unpack, packed=bool(floats), left_out=left_out)
    return replace(column, decoding=decoding), (Axis(), *model.axes)


def _probes(files: Files, how: ArrayDecoding, where: object) -> dict[int, StoredArray]:
    """Some files from all over the list, by row, without those that cannot be read."""

    def probe(row: int) -> StoredArray:
        with opened(files, row) as file:
            return read_array(file, files.name(row), how, with_coordinates=True)

    rows = np.unique(np.linspace(0, len(files) - 1, _PROBES).astype(np.int64)).tolist()
    found = dict(zip(rows, attempts(probe, rows, where), strict=True))
    if not (readable := {row: one for row, one in found.items() if not isinstance(one, GpufeedError)}):
        raise cast(GpufeedError, found[0])
    return readable


def _dtype(packing: Packing, stored: np.ndarray, name: str) -> np.dtype:
    """That of a field of files like this one. A label stays a whole number, so a missing one is a bad sample."""
    found = packing.apply(stored).dtype
    if not stored.ndim and is_named_like_labels(name):
        return found
    return found if found.kind == "f" else packing.dtype(stored.dtype)


def read_whole(column: ArrayFiles, name: str, where: object) -> tuple[Array, bool]:
    """For fields of one number a sample, and whether all could be read. The others get a neighbour's number."""
    data, readable = np.zeros((len(column), *column.decoding.shape), column.decoding.held), np.ones(len(column), bool)  # type: ignore[type-var]
    with progress(f"Reading {name!r} of every sample", len(column)) as advance:
        for row, found in enumerate(attempts(column.values, range(len(column)), where)):
            readable[row] = not isinstance(found, GpufeedError)
            data[row] = found if readable[row] else 0
            advance(1)
    data[~readable] = data[readable.argmax()]
    return Array(data, never_changes=True), bool(readable.all())


def attempts(read: Callable[[int], R], rows: Sequence[int], where: object) -> Iterator[R | GpufeedError]:
    """What each row gives, or what is wrong with it."""
    return overlapped(functools.partial(_attempt, read), rows, where)


def _attempt(read: Callable[[int], R], row: int) -> R | GpufeedError:
    try:
        return read(row)
    except Unreachable:
        raise
    except GpufeedError as error:
        return error
