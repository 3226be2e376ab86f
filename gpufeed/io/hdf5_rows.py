"""Read the rows of a large HDF5 dataset from its chunks.

h5py lets one thread in at a time. So it is only asked where the chunks lie, and the usual kinds are read and
decompressed here, by any number of threads, from a disk or a server.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.io import hdf5, remote
from gpufeed.io.locations import Location
from gpufeed.io.urls import Url

_DEFLATE, _SHUFFLE = 1, 2
#: Chunks that lie closer than this are fetched together.
_SHORT_GAP = 2**16


@dataclass(frozen=True, eq=False)
class Chunks:
    """Where a dataset's values lie in its file. One without chunks counts as having one for each row."""

    shape: tuple[int, ...]
    filters: tuple[int, ...]
    #: For each place in the grid of chunks: the first byte, the size, and the bits of the filters that were skipped.
    #: A chunk that was never written has the size 0.
    table: np.ndarray
    fill: Any

    @classmethod
    def of(cls, dataset: Any) -> Chunks | None:
        """None if only h5py can read them."""
        filters = tuple(number for number, _ in hdf5.filters(dataset))
        if not hdf5.is_plain(dataset) or not {*filters} <= {_DEFLATE, _SHUFFLE}:
            return None
        if dataset.chunks is None:
            if (start := dataset.id.get_offset()) is None or not dataset.id.get_storage_size():
                return None
            size, table = dataset.nbytes // len(dataset), np.zeros((len(dataset), 3), np.int64)
            table[:, 0], table[:, 1] = start + size * np.arange(len(dataset)), size
            return cls((1, *dataset.shape[1:]), (), table, 0)
        # Versions of HDF5 disagree on whether a chunk's address counts a user block.
        if dataset.file.userblock_size or not hasattr(dataset.id, "chunk_iter"):
            return None
        # In the newest format, HDF5 reports the chunks in wrong places if the one unlimited axis is not the first.
        if dataset.maxshape[0] is not None and dataset.maxshape.count(None) == 1:
            return None
        shape = dataset.chunks
        table = np.zeros((*(-(-side // step) for side, step in zip(dataset.shape, shape, strict=True)), 3), np.int64)

        def note(chunk: Any) -> None:
            place = tuple(start // step for start, step in zip(chunk.chunk_offset, shape, strict=True))
            with contextlib.suppress(IndexError):  # a writer has not yet grown the dataset to include it
                table[place] = chunk.byte_offset, chunk.size, chunk.filter_mask

        dataset.id.chunk_iter(note)
        return cls(shape, filters, table, dataset.fillvalue)

    def row(self, place: Location, row: int, out: np.ndarray) -> None:
        table, within = self.table[row // self.shape[0]], row % self.shape[0]
        entries, size = table.reshape(-1, 3).copy(), math.prod(self.shape[1:]) * out.itemsize
        if not self.filters:  # the other rows of the chunk need not be read
            entries[:, 0] += within * size
            entries[:, 1] = np.minimum(entries[:, 1], size)
        pieces = _read_ranges(place, entries[:, :2].tolist())
        spans = (
            [slice(start, start + step) for start in range(0, side, step)]
            for side, step in zip(out.shape, self.shape[1:], strict=True)
        )
        for area, piece, skipped in zip(itertools.product(*spans), pieces, entries[:, 2].tolist(), strict=True):
            part = out[area] if area else out
            if not len(piece):
                part[...] = self.fill
                continue
            values = self._unfiltered(piece, skipped, out.itemsize)
            values = values[within * size : (within + 1) * size] if self.filters else values
            part[...] = values.view(out.dtype).reshape(self.shape[1:])[tuple(map(slice, part.shape))]

    def _unfiltered(self, piece: Any, skipped: int, itemsize: int) -> np.ndarray:
        size, data = math.prod(self.shape) * itemsize, np.frombuffer(piece, np.uint8)
        for number in reversed([number for at, number in enumerate(self.filters) if not skipped >> at & 1]):
            if number == _DEFLATE:
                data = np.frombuffer(zlib.decompress(data.data, bufsize=size), np.uint8)
            else:
                whole = len(data) // itemsize * itemsize
                planes, data = data[:whole].reshape(itemsize, -1), data.copy()
                for byte, plane in enumerate(planes):  # several times as fast as a transposed copy
                    data[byte:whole:itemsize] = plane
        if self.filters and len(data) != size:
            raise ValueError(f"a chunk has {len(data):,} bytes and not {size:,}")
        return data


def _read_ranges(place: Location, ranges: list[list[int]]) -> list[memoryview]:
    pieces, runs = [memoryview(b"")] * len(ranges), list[list[int]]()
    for at in sorted((at for at, (_, size) in enumerate(ranges) if size), key=ranges.__getitem__):
        if runs and ranges[at][0] - sum(ranges[runs[-1][-1]]) < _SHORT_GAP:
            runs[-1].append(at)
        else:
            runs.append([at])
    for run in runs:
        first = ranges[run[0]][0]
        data = memoryview(_read_range(place, first, sum(ranges[run[-1]]) - first))
        for at in run:
            pieces[at] = data[ranges[at][0] - first : sum(ranges[at]) - first]
    return pieces


def _read_range(place: Location, start: int, size: int) -> bytes:
    if isinstance(place, Url):
        return remote.read(place, start, size)
    with open(place, "rb") as file:
        file.seek(start)
        if len(data := file.read(size)) < size:
            raise EOFError("it is cut short")
    return data
