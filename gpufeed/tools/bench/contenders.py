"""The stock loader and ours, each set up to be timed."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import data

from gpufeed.base.machine import usable_cores
from gpufeed.base.nested import map_tensors
from gpufeed.base.units import counted
from gpufeed.loader import DataLoader
from gpufeed.runtime.prefetch import DEPTH
from gpufeed.runtime.read_ahead import SAMPLES_AHEAD, ReadAhead
from gpufeed.tools.bench.timing import Contender, Manner

# More would exhaust most machines' memory, and Windows cannot wait for more than 63 handles at once.
_MOST_CORES = 32 if sys.platform == "win32" else 48


def worker_counts() -> list[int]:
    """The counts that are tried for a stock loader."""
    cores = min(usable_cores(), _MOST_CORES)
    return sorted({0, cores // 2 if cores >= 4 else 0, cores, cores + cores // 2})


def stock(
    name: str,
    dataset: data.Dataset[Any],
    device: torch.device,
    batch_size: int,
    *,
    workers: Sequence[int] | None = None,
    after: Callable[[Any], Any] | None = None,
    **arguments: Any,
) -> list[Contender]:
    """torch's loader at each worker count, with persistent workers, and on a GPU pinned memory and the copy."""

    def build(count: int) -> Any:
        options = {"num_workers": count, "persistent_workers": count > 0, "pin_memory": device.type == "cuda"}
        loader = data.DataLoader(dataset, batch_size, **{**options, **arguments})
        return Delivered(loader, device, after) if after or device.type != "cpu" else loader

    def variant(count: int) -> Contender:
        manner = Manner(2 * count, max(count, 1), counted(count, "worker"))
        return Contender(name, functools.partial(build, count), batch_size, lambda loader: manner)

    return [variant(count) for count in (worker_counts() if workers is None else workers)]


def ours(
    name: str, dataset: data.Dataset[Any], device: torch.device | None, batch_size: int, **arguments: Any
) -> Contender:
    """gpufeed's loader. Its detail is the engine that ran, or its number of workers."""
    build = functools.partial(DataLoader, dataset, batch_size, device=device, **arguments)
    return Contender(name, build, batch_size, _manner, baseline=False, fills_cache=arguments.get("cache", False))


def _manner(loader: DataLoader[Any]) -> Manner:
    plan = loader.explain()
    in_workers = loader.num_workers * (loader.prefetch_factor or 2) if plan.in_workers else 0
    detail = counted(loader.num_workers, "worker") if plan.in_workers else plan.engine
    if plan.recipe is None:
        return Manner(in_workers + DEPTH, max(loader.num_workers, 1), detail)
    block = min(plan.block, len(loader))
    if not plan.threads:
        return Manner(block, block, detail)
    fetched = min(SAMPLES_AHEAD // (loader.batch_size or 1) + 1, len(loader)) if ReadAhead.suits(plan.recipe) else 0
    return Manner(in_workers + fetched + (DEPTH + 1) * block - 1, 2 * block, detail)  # two blocks are made at once


class Delivered:
    """A loader, and what a training loop does next: copy each batch to the device, and perhaps call a function."""

    def __init__(self, loader: Any, device: torch.device, after: Callable[[Any], Any] | None = None) -> None:
        self._loader, self._device, self._after = loader, device, after

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            batch = map_tensors(lambda tensor: tensor.to(self._device, non_blocking=True), batch)
            yield self._after(batch) if self._after else batch
