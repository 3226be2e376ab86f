"""Read a dataset once, through torch's workers, into copies that nobody else holds."""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from gpufeed.base import private
from gpufeed.base.nested import leaves, map_tensors, mapped
from gpufeed.sources.fetching import WORKER_ARGUMENTS, Known, WorkerTask, read_samples, stock_samples, unchanged
from gpufeed.swap.caching.drawing import DrawWatch
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.isolation import isolated_copy
from gpufeed.swap.pure.lists import listed
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.recording.sending import dumps
from gpufeed.swap.values import Listed, Rows

_MOST_ROWS = 256
#: A sample is cheap if it takes less than so many copies of itself, and these seconds.
_CHEAP, _CHEAP_S = 2, 2e-6


@dataclass(eq=False)
class Chunk:
    """The copies of some consecutive samples.

    If they are alike, they are `stacked`: in the samples' structure, with Rows for numbers and Texts for strings.
    Otherwise they are the `samples` as they came.
    """

    count: int
    samples: list[Any]
    stacked: Any
    #: Why each unreadable row is so. These are not among the samples.
    bad: dict[int, str]
    drew: bool
    #: Whether the samples took little longer to make than to copy.
    is_cheap: bool = False

    def single_samples(self) -> list[Any]:
        """The samples one by one, in a form that `default_collate` treats as it treats the original ones."""
        if self.stacked is None:
            return self.samples
        return [mapped(self.stacked, lambda leaf, at=at: _item(leaf, at)) for at in range(self.count)]  # type: ignore[misc]

    def form(self) -> Any:
        """The structure, shapes and dtypes of the stacked samples. Chunks with equal ones can be joined."""
        return self.stacked is not None and [
            (way, (leaf.data.shape[1:], leaf.data.dtype, leaf.data.device) if isinstance(leaf, Rows) else None)
            for way, leaf, _ in leaves(self.stacked)
        ]

    @property
    def size(self) -> int:
        return _size(self.samples if self.stacked is None else self.stacked)


@dataclass(frozen=True, eq=False)
class Texts:
    """One string of each sample in a chunk."""

    items: list[Any]


def _item(leaf: Rows | Texts, at: int) -> Any:
    if isinstance(leaf, Texts):
        return leaf.items[at]
    return leaf.data[at].numpy() if leaf.form == "array" else leaf.data[at]


def _size(value: Any) -> int:
    """About how many bytes a sample takes."""
    if isinstance(value, Rows | Texts):
        return _size(value.data if isinstance(value, Rows) else value.items)
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.numel() * value.itemsize if isinstance(value, torch.Tensor) else value.nbytes
    if isinstance(value, Image.Image):
        return value.width * value.height * 4
    if isinstance(value, str | bytes | int | float | None):
        return sys.getsizeof(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(dumps(value))


def own_copy(value: Any) -> Any:
    """Copy a sample. Unlike a deep copy, this takes only the part of a tensor's storage that the tensor shows."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    return map_tensors(_own_tensor, value, copy.deepcopy)


def _own_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor.clone()


def _differ(first: Any, second: Any) -> bool:
    with contextlib.suppress(Exception):  # they do not pickle
        return dumps(first) != dumps(second)
    return False


class _RowReader:
    """Reads a sample and copies it, and counts the seconds that each takes."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.reading, self.copying = dataset, 0.0, 0.0

    def __call__(self, row: int) -> Any:
        began = time.perf_counter()
        [sample] = stock_samples(self._dataset, [row])
        read = time.perf_counter()
        sample = own_copy(sample)
        self.reading, self.copying = self.reading + read - began, self.copying + time.perf_counter() - read
        return sample


def _read_chunk(dataset: Any, stacks: bool, copies: dict[int, Any], rows: range) -> Chunk | bytes:
    """Read and copy some samples, and notice whether the dataset draws. In a worker, the chunk is pickled.

    Code that seeds a generator has to give the same sample again, from a copy that all chunks share in `copies`.
    """

    def first_of(source: Any) -> Known:
        return read_samples(_RowReader(source), rows[:1], {}).known

    watch = DrawWatch(dataset)
    with watch:
        first = first_of(dataset)
    if watch.drew or (watch.seeds and _differ(first, first_of(isolated_copy(dataset, copies)))):
        return Chunk(0, [], None, {}, True)
    fetched = read_samples(reader := _RowReader(dataset), rows, first)
    samples, bad = list(fetched.known.values()), {rows[place]: why for place, why in fetched.failures.items()}
    chunk = Chunk(
        len(samples),
        samples,
        None,
        bad,
        watch.drew,
        is_cheap=reader.reading < _CHEAP * reader.copying + _CHEAP_S * len(rows),
    )
    with contextlib.suppress(NotRecognised, RecursionError):
        if stacks and samples:
            stacked = Stacker().spread(listed(samples))
            chunk.stacked = mapped(stacked, lambda leaf: Texts(list(leaf.items)) if isinstance(leaf, Listed) else leaf)
            chunk.samples = []
    return dumps(chunk) if data.get_worker_info() else chunk


def read_chunks(dataset: Any, loader: data.DataLoader[Any], stacks: bool) -> Iterator[Chunk]:
    """Read the whole dataset in order, with the loader's workers. `stacks` asks for arrays where possible."""
    length, step = len(dataset), min(max(loader.batch_size or 1, 32), _MOST_ROWS)
    ranges = [range(start, min(start + step, length)) for start in range(0, length, step)]
    arguments = {name: getattr(loader, name) for name in WORKER_ARGUMENTS}
    task = WorkerTask(dataset, functools.partial(_read_chunk, dataset, stacks, {}))
    chunks = iter(data.DataLoader(task, None, sampler=ranges, collate_fn=unchanged, **arguments))
    try:
        for chunk in chunks:
            yield pickle.loads(chunk) if isinstance(chunk, bytes) else chunk
    finally:
        if loader.num_workers:
            private.end_workers(chunks)
