"""A field with one file for each sample."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.columns import Array
from gpufeed.errors import GpufeedError, Unreachable
from gpufeed.io.array_files import StoredArray, opened, read_array
from gpufeed.io.files import Files
from gpufeed.io.overlap import overlapped
from gpufeed.sources.arrays.column import ArrayFiles, files_column
from gpufeed.sources.arrays.fields import ArrayField

R = TypeVar("R")

_PROBES = 7


def in_files(files: Files, name: str, field: ArrayField, same_size: bool, notes: list[str]) -> ArrayFiles:
    """Only a few files are read. Most of them decide the shape, so that an odd first one does not condemn the rest."""

    def probe(row: int) -> StoredArray:
        with opened(files, row) as file:
            return read_array(file, files.name(row), field.get("key"), name, field.get("unpack"))

    rows = np.unique(np.linspace(0, len(files) - 1, _PROBES).astype(np.int64)).tolist()
    models: dict[object, tuple[int, StoredArray]] = {}
    votes, errors = Counter[object](), []
    for row, found in zip(rows, attempts(probe, rows, field["path"]), strict=True):
        if isinstance(found, GpufeedError):
            errors.append(found)
            continue
        form = found.values.shape, found.values.dtype.name
        models.setdefault(form, (row, found))
        votes[form] += 1
    if not votes:
        raise errors[0]
    row, model = models[votes.most_common(1)[0][0]]
    return files_column(files, model, files.name(row), name, field, notes, same_size)


def read_whole(column: ArrayFiles, name: str, where: object) -> tuple[Array, bool]:
    """For fields of one number a sample, and whether all could be read. The others get a neighbour's number."""
    data, readable = np.zeros((len(column), *column.decoding.shape), column.decoding.held), np.ones(len(column), bool)  # type: ignore[type-var]
    with progress(f"Reading {name!r} of every sample", len(column)) as advance:
        for row, found in enumerate(attempts(column.values, range(len(column)), where)):
            readable[row] = not isinstance(found, GpufeedError)
            data[row] = found if readable[row] else 0
            advance(1)
    data[~readable] = data[readable.argmax()]
    return Array(data, constant=True), bool(readable.all())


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
