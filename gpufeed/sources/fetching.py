"""Samples that are read on demand, mostly by a user's code: rows go in, and columns or failures come out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from gpufeed.base.process import process
from gpufeed.columns import Column
from gpufeed.errors import DataError

#: The arguments of a loader that say how its workers start.
WORKER_ARGUMENTS = ("num_workers", "timeout", "worker_init_fn", "multiprocessing_context")
#: Samples by their place in a batch.
Known = Mapping[int, Any]


@dataclass(frozen=True, eq=False)
class Fetched:
    """A batch's samples: they lie at `rows` of `columns`, unless there are `failures`."""

    columns: Mapping[str, Column] = field(default_factory=dict)
    rows: Any = None
    #: Why each unreadable sample is so, by its place in the batch.
    failures: dict[int, str] = field(default_factory=dict)
    #: What the user's code gave for the others, so that it need not run for them again.
    known: Known = field(default_factory=dict)
    #: In place of columns: the finished batch, where the loader's `collate_fn` has made it.
    batch: Any = None
    #: From a fetcher that finds out as it goes what can be taken over.
    findings: Any = None


class ColumnReader:
    """Makes the columns of each batch, where a source cannot hold them all."""

    #: Whether it is slow user code, to be run in torch's worker processes. It and its results must then pickle.
    in_workers = False
    #: Whether a user's `__getitem__` runs for each sample.
    runs_users_code = False

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        """`known` is what an earlier attempt at this batch has read."""
        raise NotImplementedError


class UserCode(ColumnReader):
    """A fetcher that calls a user's code for each sample, on one thread at a time."""

    runs_users_code = True

    def read(self, row: int) -> Any:
        raise NotImplementedError

    def columns_of(self, samples: list[Any], rows: np.ndarray) -> Fetched:
        raise NotImplementedError

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        with process.users_code:
            read = read_samples(self.read, rows.tolist(), known)
        return read if read.failures else self.columns_of(list(read.known.values()), rows)


class WrongSample(DataError):
    """The user's code gave a sample that we cannot take. The message follows the sample's name."""


def read_samples(read: Callable[[Any], Any], indices: Sequence[Any], known: Known) -> Fetched:
    """Run a user's code for each index whose place is not `known`. Nothing else catches and words what it raises."""
    samples, failures = {}, {}
    for place, index in enumerate(indices):
        try:
            samples[place] = known[place] if place in known else read(index)
        except WrongSample as error:
            failures[place] = f"dataset[{index!r}]: {error}"
        except Exception as error:
            failures[place] = f"dataset[{index!r}] raised {type(error).__name__}: {error}"
    return Fetched(failures=failures, known=samples)


def stock_samples(dataset: Any, indices: list[Any]) -> Any:
    """The samples, as the stock loader asks for them."""
    together = getattr(dataset, "__getitems__", None)
    return together(indices) if together else [dataset[index] for index in indices]


def fetches_batches(dataset: Any) -> bool:
    """Whether it has a `__getitems__` that does more than ask for each sample."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


@dataclass(frozen=True, eq=False)
class StockBatches:
    """Fetches finished batches, as the stock loader makes them. If it is not `batched`, each is one sample."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool = True

    def fetch(self, indices: list[Any], known: Known | None) -> Fetched:
        """With None for `known`, the dataset's exceptions are its own to raise."""
        if known is None:
            return Fetched(
                batch=self.collate(stock_samples(self.dataset, indices) if self.batched else self.dataset[indices[0]])
            )
        if self.batched and not known and fetches_batches(self.dataset):
            with contextlib.suppress(Exception):  # the samples are then asked for one by one
                return Fetched(batch=self.collate(stock_samples(self.dataset, indices)))
        one = (lambda index: stock_samples(self.dataset, [index])[0]) if self.batched else self.dataset.__getitem__
        read = read_samples(one, indices, known)
        return (
            read
            if read.failures
            else Fetched(batch=self.collate([*read.known.values()] if self.batched else read.known[0]))
        )


@dataclass(frozen=True)
class WorkerTask(Dataset[Any]):
    """What torch's workers are given in place of the user's `dataset`: they call `function` on each request."""

    dataset: Any
    function: Callable[[Any], Any]

    def __getitem__(self, request: Any) -> Any:
        return self.function(request)

    def __getattr__(self, name: str) -> Any:
        """A `worker_init_fn` looks for the user's attributes on the worker's dataset."""
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


def unchanged(value: Any) -> Any:
    """The `collate_fn` for a WorkerTask."""
    return value


def worker_arguments(loader: DataLoader[Any]) -> dict[str, Any]:
    """How the loader's workers start, for a stock loader over one of our tasks."""
    arguments = {name: getattr(loader, name) for name in WORKER_ARGUMENTS}
    return arguments | {"worker_init_fn": functools.partial(_start_worker, loader.dataset, loader.worker_init_fn)}


def _start_worker(dataset: Any, own: Callable[[int], None] | None, worker: int) -> None:
    """From here on, `get_worker_info()` shows the user's dataset and not our task, which holds the same copy."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if own is not None:
        own(worker)
