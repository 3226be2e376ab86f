"""The DataLoader."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch.utils import data

from gpufeed.backends.choice import forced_backend
from gpufeed.base import devices
from gpufeed.base.machine import rank_and_world
from gpufeed.errors import ConfigError
from gpufeed.order import state
from gpufeed.order.epochs import EpochCounter, OrderOptions
from gpufeed.order.samplers import EpochWatch, InOrder, Shuffled
from gpufeed.order.sampling import Sampling
from gpufeed.order.shards import Shard
from gpufeed.pipeline import Pipeline
from gpufeed.planning.explain import explained
from gpufeed.planning.options import Engine, LoaderOptions
from gpufeed.planning.plan import Plan
from gpufeed.planning.recipe import Recipe
from gpufeed.runtime.error_policy import BadSample
from gpufeed.runtime.iterator import EpochIterator
from gpufeed.runtime.resources import LoaderResources
from gpufeed.runtime.stats import Stats

T_co = TypeVar("T_co", covariant=True)

_OPTIONS = tuple(field.name for field in dataclasses.fields(LoaderOptions))


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with batches made by the fastest engine that gives the same results.

    It takes all of torch's arguments, and these:

    device: where batches arrive, or "auto". None is "auto" for a Pipeline, and torch's placement for other datasets.
    engine: "auto", "resident", "dali", "torch" or "workers".
    seed: with a number, the order and all draws depend on it and the epoch alone. With None the order is torch's.
    cache: declares the data constant, and keeps on the device what is the same in every epoch.
    memory_budget: the most that resident and cached data may take, in bytes or as "4GiB".
    on_error: for an unreadable sample, "raise", "skip" or "replace".
    shard: split the order between distributed ranks: "even" for equal batch counts, "exact" for each sample once.
    """

    # Lightning builds the class again from the attributes that are named like these parameters.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: devices.DeviceLike | None = None,
        engine: Engine = "auto",
        seed: int | None = None,
        cache: bool = False,
        memory_budget: int | str | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        shard: Literal["even", "exact"] | None = None,
    ) -> None:
        iterable = isinstance(dataset, data.IterableDataset)
        if sampler is None and batch_sampler is None and not iterable:
            sampler = Shuffled(dataset, generator=generator) if shuffle else InOrder(dataset)  # type: ignore[arg-type]
            shuffle = None
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = _pipeline_collate(dataset)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.device, self.engine, self.seed, self.cache = device, engine, seed, cache
        self.memory_budget, self.on_error, self.shard = memory_budget, on_error, shard
        self._forced_backend = forced_backend()
        self._set_up()
        if device is not None:
            devices.check(device)
        if iterable and (shard or on_error != "raise" or cache):
            key = "shard" if shard else "cache" if cache else "on_error"
            raise ConfigError(f"`{key}` needs a map-style dataset, and this is an IterableDataset. Remove it.", key=key)
        if shard and any(isinstance(part, data.DistributedSampler) for part in self._samplers()):
            raise ConfigError(
                "`shard` and a DistributedSampler would each split the data, so most of it would never be seen. Remove "
                "one. Lightning adds such a sampler itself unless you pass use_distributed_sampler=False.",
                key="shard",
            )

    def __iter__(self) -> EpochIterator:  # type: ignore[override]
        # torch refuses these two only now, and with this type.
        if self.timeout and not self.num_workers:
            raise AssertionError("`timeout` needs num_workers > 0")
        if self.prefetch_factor == 0:
            raise AssertionError("`prefetch_factor` must be greater than 0")
        options = self._order_options()
        one = EpochIterator(self, self._resources, self._epochs, options)
        self._passes.add(one)
        if options.sampling is None and options.seed is None and not self._epochs.resume:
            one.start()  # torch calls an IterableDataset's `__iter__` now, and it may draw
        return one

    def __len__(self) -> int:
        sampling = self._order_options().sampling if self.shard else None
        return super().__len__() if sampling is None else sampling.batch_count()

    def explain(self) -> Plan:
        """What will run where, and why. Print it, or read its `engine`."""
        return explained(
            self._resources.plan(self), self, self._resources.options, self._resources.holdings, self._order_options()
        )

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch of the next pass."""
        try:
            epoch = operator.index(epoch)
        except TypeError:
            raise ConfigError(f"set_epoch takes a whole number, not {epoch!r}.") from None
        self._epochs.watch.tell(epoch)
        self._epochs.name(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position in the pass that last delivered a batch, as plain data that any rank can load."""
        options = self._order_options()
        return state.dump(self._epochs, self._identity(options), options.rank)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Let the next pass go on where `state_dict` was taken."""
        options = self._order_options()
        state.restore(self._epochs, state_dict, self._identity(options), options.rank)

    @property
    def bad_samples(self) -> list[BadSample]:
        """The samples that `on_error` has skipped or replaced, each with its `index` and its `error`."""
        return list(self._resources.bad_samples.values())

    @property
    def stats(self) -> Stats:
        """`batches`, `samples`, `samples_per_s` and `wait_share`, over all passes so far."""
        return sum((one.stats for one in list(self._passes)), self._resources.stats)

    def close(self) -> None:
        """End all passes, and free threads, workers and device memory. The loader can be iterated again."""
        for one in list(self._passes):
            one.close()
        self._resources.close()

    def __enter__(self) -> DataLoader[T_co]:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS and "_resources" in vars(self):
            raise ConfigError(f"`{name}` cannot be changed once the loader is built. Build another loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on with the next epoch, or with a loaded state that has not been used yet."""
        self._epochs.notice_naming()
        kept = {name: value for name, value in vars(self).items() if name not in ("_resources", "_passes", "_epochs")}
        return {**kept, "_position": (self._epochs.resume, self._epochs.next_epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        position = vars(self).pop("_position")
        self._set_up()
        self._epochs.restore(*position)

    def check_worker_number_rationality(self) -> None:
        """Left to the `workers` engine, as the others start no process."""

    def _set_up(self) -> None:
        self._resources = LoaderResources(
            LoaderOptions(**{name: getattr(self, name) for name in _OPTIONS}), self._forced_backend
        )
        self._epochs = EpochCounter(EpochWatch(*self._samplers()))
        self._passes: weakref.WeakSet[EpochIterator] = weakref.WeakSet()

    def _samplers(self) -> list[Any]:
        found = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return list({id(sampler): sampler for sampler in found if sampler is not None}.values())

    def _order_options(self) -> OrderOptions:
        rank, world = rank_and_world()
        rank = next((part.rank for part in self._samplers() if isinstance(part, data.DistributedSampler)), rank)
        seed, sampling = self._resources.options.seed, None
        if not isinstance(self.dataset, data.IterableDataset):
            shard = Shard(rank, world, self.shard == "even") if self.shard else Shard()
            lookahead = self.num_workers * (self.prefetch_factor or 2)
            sampling = Sampling.of(self.sampler, self.batch_sampler, shard, lookahead)
        return OrderOptions(
            sampling, 0 if seed is None and self.shard else seed, self.generator, self.persistent_workers, rank
        )

    def _identity(self, options: OrderOptions) -> dict[str, Any]:
        samples, recipe, sampling = None, self._resources.recipe(self), options.sampling
        with contextlib.suppress(TypeError, NotImplementedError):
            samples = len(self.dataset)  # type: ignore[arg-type]
        worlds = (part.num_replicas for part in self._samplers() if isinstance(part, data.DistributedSampler))
        return {
            "samples": samples,
            "batch_size": self.batch_size if sampling is None else sampling.size,
            "drop_last": self.drop_last if sampling is None else sampling.drop_last,
            "sampler": None if sampling is None else sampling.kind,
            "seed": options.seed,
            "shard": self.shard,
            "world_size": next(worlds, 1 if sampling is None else sampling.shard.world),
            "data": recipe.marks() if isinstance(recipe, Recipe) else None,
        }


def _pipeline_collate(dataset: Any) -> Callable[[Any], Any] | None:
    """A Pipeline's own `collate`, also through Subsets, so that a loader that accelerate builds from ours is right."""
    while type(dataset) in (data.Subset, data.ConcatDataset):
        dataset = dataset.dataset if isinstance(dataset, data.Subset) else dataset.datasets[0]
    return dataset.collate if isinstance(dataset, Pipeline) else None
