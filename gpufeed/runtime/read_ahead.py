"""Ask for the remote files of the coming samples, long before their batches are made."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

from gpufeed.io import remote
from gpufeed.io.downloads import DownloadedFiles, Downloads, Wanted
from gpufeed.io.files import FilesThrough
from gpufeed.io.kept_files import KeptFiles
from gpufeed.memory.disk import DiskCache
from gpufeed.order.orders import Order
from gpufeed.planning.store import Stored
from gpufeed.recipes.recipe import Recipe

#: The samples that are asked for beyond the batches under way. One slow reply then leaves no connection idle.
SAMPLES_AHEAD = 4 * remote.REQUESTS


class _Undecoded(FilesThrough):
    """Remote files, of which only those are fetched whose pixels are not on disk. The others read as empty.

    Finding that out may take a request.
    """

    #: For each field that is made from these files.
    disks: Mapping[str, DiskCache | None] = MappingProxyType({})

    def read(self, row: int) -> bytearray:
        is_decoded = self.disks and all(disk and disk.holds(self.inner, row) for disk in self.disks.values())
        return bytearray() if is_decoded else self.inner.read(row)


class _Downloaded(DownloadedFiles):
    """Reads the files that have been downloaded ahead."""

    inner: _Undecoded

    def read(self, row: int) -> bytearray:
        """The file's bytes. One that was skipped is fetched after all, as its pixels on disk have proved damaged."""
        return super().read(row) or self.inner.inner.read(row)


class ReadAhead:
    """Downloads a recipe's remote files ahead of their batches.

    Its `recipe` is the one that it was `given`, but reads those downloads. With `keeps`, they are also stored on disk.
    """

    def __init__(self, given: Recipe, keeps: bool) -> None:
        self.given, self._downloads = given, Downloads()
        self.close = weakref.finalize(self, self._downloads.close)
        self._files: dict[str, _Undecoded] = {}
        columns: dict[int, Any] = {}  # views of one image are one column, and must stay so
        for name, files in given.files.items():
            if files.remote:
                column: Any = given.columns[name]
                if id(column) not in columns:
                    downloaded = _Downloaded(_Undecoded(KeptFiles(files) if keeps else files), self._downloads)
                    columns[id(column)] = replace(column, files=downloaded)
                self._files[name] = columns[id(column)].files.inner
        every = {name: columns.get(id(column), column) for name, column in given.samples.columns.items()}
        self.recipe = replace(given, samples=replace(given.samples, columns=every))

    @staticmethod
    def suits(recipe: Recipe) -> bool:
        """Whether a recipe has remote files whose names are known beforehand."""
        return recipe.samples.reader is None and any(files.remote for files in recipe.files.values())

    def expect(self, batches: Iterable[Any], order: Order, stored: Stored) -> None:
        """Tell the downloads which files come next: those of the `batches`, and then of the rest of the `order`.

        `batches` are the indices of all that has been taken from the order, and has not been handed over.
        """
        samples, batches = self.given.samples, [*batches, order.coming(SAMPLES_AHEAD)]
        rows = samples.rows_of(np.concatenate([_valid_indices(indices, len(samples)) for indices in batches]))
        for name, files in self._files.items():
            files.disks = {**files.disks, name: stored.disk(name)}
        lacking = [(files, stored.lacks(name, rows).tolist()) for name, files in self._files.items()]
        wanted: list[Wanted] = [
            (files, row) for place, row in enumerate(rows.tolist()) for files, lacks in lacking if lacks[place]
        ]
        self._downloads.want(wanted)


def _valid_indices(indices: Any, length: int) -> np.ndarray:
    """The valid indices among those that a sampler gave. What is wrong with the others is said with their batch."""
    try:
        indices = np.asarray(indices, np.int64)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return np.empty(0, np.int64)
    return indices[(-length <= indices) & (indices < length)] % length
