"""`gpufeed.compare`: the stock loader and ours, on any Dataset."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data as torch_data

from gpufeed.base.devices import CPU
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.config.load import load
from gpufeed.errors import ConfigError, DataError
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline
from gpufeed.planning.plan import Plan
from gpufeed.sources.base import Source
from gpufeed.tools.bench import contenders, run, terminal
from gpufeed.tools.bench.agreement import BATCHES, agreement
from gpufeed.tools.bench.findings import Comparison
from gpufeed.tools.bench.race import race
from gpufeed.tools.bench.timing import Contender
from gpufeed.tools.bench.workloads import Workload

_BATCH_SIZE, _STREAM_BATCHES, _WIDTH = 64, 100, 110
_OURS = ("device", "engine", "seed", "cache", "memory_budget", "on_error")
_SHARED = ("collate_fn", "worker_init_fn")


@dataclass(frozen=True)
class Outcome:
    """What `compare` found. Print it for the table.

    Attributes:
        speedup: gpufeed's samples a second, divided by those of the fastest stock loader. None if none could run.
        agree: Whether the batches are the same in every field that is not random. None if all are random.
        plan: The loader's `explain()`.
        text: The table, the agreement and the reasons.
    """

    speedup: float | None
    agree: bool | None
    plan: Plan
    text: str

    def __repr__(self) -> str:
        return self.text


def compare(data: Any, batch_size: int | None = None, *, seconds: float = 2.0, **arguments: Any) -> Outcome:
    """Time torch's DataLoader and gpufeed's on the same data, and check that their batches agree.

    For a Pipeline, torch's loader runs the same steps written with torchvision or albumentations. The first four
    batches are compared, in one fixed order. Pixels that gpufeed decodes or transforms may differ by 1 level in 255 on
    average, and all else must be equal. A field is random if three runs of torch's loader differ in it, and then only
    its shapes and types are compared. The global random generators are left as they are.

    Args:
        data: A Pipeline, any Dataset, a loader of either, or the path of a pipeline file.
        batch_size: The default is the loader's, or 64 for a Dataset.
        seconds: The measuring time for each contender.
        **arguments: Any of gpufeed.DataLoader's, such as `cache=True`, in place of the loader's own.
    """
    if not 0 < seconds < math.inf:
        raise ConfigError(f"`seconds` cannot be {seconds!r}. Give a number above 0.")
    with PrivateRandomness():
        loader = _loader(load(data) if isinstance(data, str | os.PathLike) else data, batch_size, arguments)
        plan, dataset, stream = loader.explain(), loader.dataset, isinstance(loader.dataset, torch_data.IterableDataset)
        shared = {name: getattr(loader, name) for name in _SHARED}
        own = {name: getattr(loader, name) for name in _OURS}
        if stream or loader.batch_sampler is None:
            order: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            fixed, size = dict(order), loader.batch_size or 1
        else:
            order = {"batch_size": 1, "batch_sampler": loader.batch_sampler}
            fixed = {"batch_sampler": [list(batch) for batch in itertools.islice(loader.batch_sampler, BATCHES)]}
            size = max(map(len, fixed["batch_sampler"]), default=0)
        if not size:
            raise DataError(
                "The loader gives no batch, so there is nothing to compare. Check `drop_last` and the data."
            )
        # Where gpufeed runs the Dataset's code in workers, that is part of what is checked.
        fixed |= shared | {"num_workers": loader.num_workers, "multiprocessing_context": loader.multiprocessing_context}
        agreed = agreement(
            lambda: torch_data.DataLoader(dataset, **fixed), lambda: DataLoader(dataset, **fixed, **own), plan
        )
        if isinstance(dataset, Pipeline) and isinstance(dataset.source, Source) and not plan.in_workers:
            comparison, name = _bench(loader, plan, size, own, seconds)
        else:
            comparison, name = _race(loader, plan, size, order | shared, own, seconds), "gpufeed"
    ours = next(result for result in comparison.results if result.name == name)
    taken = f"gpufeed takes over: {', '.join(plan.accelerated) or 'nothing'}."
    text = "\n".join([terminal.table(comparison, _WIDTH), "", agreed.text, taken, *plan.reasons])
    return Outcome(comparison.ratio(ours), agreed.holds, plan, text)


def _loader(data: Any, batch_size: int | None, arguments: dict[str, Any]) -> DataLoader[Any]:
    """Ours, with a given loader's arguments where the call names no others."""
    if not isinstance(data, torch_data.DataLoader):
        if not isinstance(data, torch_data.IterableDataset) and not hasattr(data, "__getitem__"):
            raise ConfigError(f"`data` cannot be a {type(data).__name__}. Give a Dataset, a loader or a pipeline file.")
        return DataLoader(data, 1 if "batch_sampler" in arguments else batch_size or _BATCH_SIZE, **arguments)
    names = [*_SHARED, "num_workers", "multiprocessing_context", *(_OURS if isinstance(data, DataLoader) else ())]
    given = {name: getattr(data, name) for name in names}
    # Copies, so that the script's own generator is not used up. The dataset within them stays the same object.
    kept = {id(data.dataset): data.dataset}
    if data.batch_size is None and data.batch_sampler is not None and batch_size is None:
        given["batch_sampler"] = copy.deepcopy(data.batch_sampler, kept)
    else:
        given |= {"batch_size": batch_size or data.batch_size, "drop_last": data.drop_last}
        if not isinstance(data.dataset, torch_data.IterableDataset) and "shuffle" not in arguments:
            given["sampler"] = copy.deepcopy(data.sampler, kept)
    return DataLoader(data.dataset, **given | arguments)


def _bench(
    loader: DataLoader[Any], plan: Plan, size: int, own: dict[str, Any], seconds: float
) -> tuple[Comparison, str]:
    """A stock loader over `pipeline[i]` would be no fair rival, so its steps are written with the usual libraries."""
    dataset: Any = loader.dataset
    shuffled = not isinstance(loader.sampler, torch_data.SequentialSampler)
    arguments = own | {"batch_size": size, "shuffle": shuffled, "num_workers": loader.num_workers}
    workload = Workload("Pipeline", f"{len(dataset):,} samples", dataset, arguments, keeps_batch_size=True)
    (comparison,) = run.comparisons(workload, None, plan.device or CPU, seconds)
    cached = "from disk" if own["cache"] == "disk" else "cached"
    return comparison, f"gpufeed {cached if own['cache'] and dataset._recipe.files else plan.engine}"


def _race(
    loader: DataLoader[Any], plan: Plan, size: int, shared: dict[str, Any], own: dict[str, Any], seconds: float
) -> Comparison:
    dataset, device = loader.dataset, plan.device or CPU
    stream = isinstance(dataset, torch_data.IterableDataset)
    # Each worker of a stream may give all of it, so there another count could be other work.
    counts = [loader.num_workers] if stream else sorted({loader.num_workers, *contenders.worker_counts()})
    rivals = contenders.stock("DataLoader", dataset, device, workers=counts, **shared)
    for count in counts if plan.in_workers else [loader.num_workers]:
        workers: dict[str, Any] = {"num_workers": count, "persistent_workers": count > 0}
        rivals.append(contenders.ours("gpufeed", dataset, **shared, **own, **workers))
    if stream or not _has_length(loader):
        rivals = [replace(one, build=functools.partial(_Limited, one)) for one in rivals]
    outcome = race([replace(one, batch_size=size) for one in rivals], device, seconds)
    results = tuple(outcome.results.values())
    return Comparison(type(dataset).__name__, "as it is given", False, size, results, tuple(outcome.notes))


def _has_length(loader: DataLoader[Any]) -> bool:
    try:
        return len(loader) > 0
    except (TypeError, NotImplementedError):
        return False


class _Limited:
    """The first batches of a loader without a length, as one with a length."""

    def __init__(self, contender: Contender) -> None:
        self._loader = contender.build()
        self._length = sum(1 for _ in itertools.islice(self._loader, _STREAM_BATCHES))
        if not self._length:
            raise DataError("The loader gives no batch, so there is nothing to compare. Check the data.")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._loader, self._length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
