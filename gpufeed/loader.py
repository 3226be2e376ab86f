"""The DataLoader."""

from __future__ import annotations

import contextlib
import operator
import pickle
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal, TypeVar

import torch
from torch.utils import data

from gpufeed.backends.choice import forced_backend
from gpufeed.base import devices
from gpufeed.base.machine import rank_and_world
from gpufeed.base.process import process
from gpufeed.errors import ConfigError
from gpufeed.order import state
from gpufeed.order.epochs import EpochCounter, OrderOptions
from gpufeed.order.samplers import EpochWatch, InOrder, Shuffled
from gpufeed.order.sampling import NO_LENGTH, Sampling
from gpufeed.order.shards import Shard
from gpufeed.pipeline import Pipeline
from gpufeed.planning.explain import explained
from gpufeed.planning.named_samplers import named_sampler
from gpufeed.planning.options import Cache, Engine, LoaderOptions
from gpufeed.planning.plan import Plan
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.error_policy import BadSample
from gpufeed.runtime.iterator import EpochIterator
from gpufeed.runtime.own_state import restore_state, saved_state
from gpufeed.runtime.resources import LoaderResources
from gpufeed.runtime.stats import Stats
from gpufeed.sources.base import Source
from gpufeed.swap.pure.containers import require_pipelines_agree

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class _Overridable(Generic[T]):
    """A property that gives way to an attribute of its name, which a subclass of torch's loader is free to have."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self.__doc__ = function, function.__doc__

    def __get__(self, loader: Any, owner: type | None = None) -> T:
        return self if loader is None else self._function(loader)  # type: ignore[return-value]


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with batches made by the fastest engine that gives the same results.

    Args:
        dataset: A Pipeline, or any Dataset that torch's loader takes.
        batch_size: The number of samples in a batch. With None, each sample is a batch.
        shuffle: Whether each epoch has a new random order.
        sampler: Gives the indices in their order, or is "balanced" to sample every class equally often, or
            "by_length" for shuffled batches of sounds of similar length.
        batch_sampler: Gives the indices of each batch, in place of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: The number of processes on the `workers` engine, and of threads on the others, where 0 sizes them
            to the machine.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Whether batches that stay on the host are put in pinned memory.
        drop_last: Whether a short last batch is left out.
        timeout: The seconds after which waiting for a batch is an error, or 0 for no limit. It needs `num_workers`.
        worker_init_fn: Is called in each worker process with its number, before it reads anything.
        multiprocessing_context: How worker processes start: "fork", "forkserver", "spawn" or a context.
        generator: The random generator for the order and the workers' seeds, unless there is a `seed`.
        prefetch_factor: How many batches each worker process makes ahead. None is 2.
        persistent_workers: Whether worker processes are kept from one epoch to the next.
        pin_memory_device: Is deprecated in torch, and has no effect.
        in_order: With False, worker processes deliver each batch as soon as it is ready.
        device: Where batches arrive, or "auto". None is "auto" for a Pipeline, and torch's placement otherwise.
        engine: "auto", or one of "resident", "dali", "torch" and "workers".
        seed: With a number, the order and the augmentations depend only on it and the epoch. With None the order is
            torch's.
        cache: Declares the data constant, and keeps on the device what is the same in every epoch. With "disk",
            decoded pixels are also kept in files, for later runs and the machine's other ranks.
        memory_budget: The most that resident and cached data may take, in bytes or as text such as "4GiB".
        on_error: What becomes of an unreadable sample: "raise", "skip" or "replace".
        shard: Splits the data between distributed ranks: "even" for equal batch counts, "exact" for each sample once,
            and "fixed" for equal batch counts from a share that each rank keeps.

    A `seed` also reaches the random generators that a Dataset's own code uses. They are seeded from it, the epoch, the
    rank and the worker, in persistent workers too:

    - The global ones of torch, Python and NumPy, and in worker processes OpenCV's. For an IterableDataset with
      persistent workers and a `worker_init_fn`, that happens only when the workers start.
    - Those of albumentations.
    - Your own, in the attributes of the dataset and of `collate_fn`, and in the globals that their code names. One that
      is made during the pass is not found. In an IterableDataset, one that was made with a seed is left alone, as the
      workers may rely on it to agree on an order.

    With a `seed` and `num_workers=0`, your Dataset uses the process's global generators while it makes a batch. Two
    such loaders therefore take turns, and another thread that uses those generators meanwhile changes their numbers.
    Use workers to avoid both.

    A subclass may use names such as `self.device` or `self.stats` for its own ends. That has no effect on loading.
    """

    device: devices.DeviceLike | None
    engine: Engine
    seed: int | None
    cache: Cache
    memory_budget: int | str | None
    on_error: str
    shard: str | None
    __epochs: EpochCounter
    __shards_checked = False

    # Lightning builds the class again from the attributes that are named like these parameters.
    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | Literal["balanced", "by_length"] | None = None,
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
        cache: Cache = False,
        memory_budget: int | str | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        shard: Literal["even", "exact", "fixed"] | None = None,
    ) -> None:
        if isinstance(dataset, Source):
            raise ConfigError(f"{type(dataset).__name__} is a source, not a Dataset. Use DataLoader(Pipeline(source)).")
        require_pipelines_agree(dataset)
        iterable = isinstance(dataset, data.IterableDataset)
        # Frameworks that find `set_epoch` on the sampler skip the dataset's, so ours have it only where it counts.
        by_epoch = seed is not None or shard is not None
        if isinstance(sampler, str):
            sampler, shuffle = named_sampler(sampler, dataset, batch_size, generator, by_epoch), None
        if by_epoch and sampler is None and batch_sampler is None and not iterable:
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
        given = {"device": device, "engine": engine, "seed": seed, "cache": cache, "memory_budget": memory_budget}
        self.__given: dict[str, Any] = given | {"on_error": on_error, "shard": shard}
        self.__forced_backend = forced_backend()
        self.__set_up()
        for name, value in self.__given.items():
            if not hasattr(type(self), name):  # a subclass may have its own use for the name
                vars(self).setdefault(name, value)
        if device is not None:
            devices.check(device)
        if iterable and (shard or on_error != "raise" or cache):
            key = "shard" if shard else "cache" if cache else "on_error"
            raise ConfigError(f"`{key}` needs a map-style dataset, and this is an IterableDataset. Remove it.", key=key)
        if shard and any(isinstance(part, data.DistributedSampler) for part in self.__samplers()):
            raise ConfigError(
                "`shard` and a DistributedSampler would each split the data, so most of it would never be seen. Remove "
                "one. Lightning adds such a sampler itself unless you pass use_distributed_sampler=False.",
                key="shard",
            )
        if shard and (sampling := self.__order_options().sampling) and sampling.shard.fixed:
            sampling.check_shards(self.dataset)

    def __iter__(self) -> EpochIterator:  # type: ignore[override]
        """Start a pass over the data. It counts as an epoch once it has delivered a batch.

        Iterators on separate threads are independent, and each is an epoch of its own. Threads that share one iterator
        each get different batches. If a sampler raises, the batches before the error arrive first.

        If there is a `seed`, or nothing is random or replaced, a Pipeline makes the next epoch's first three batches
        ahead of time. They are made again if one of their files has changed since. Any other dataset does that only
        with `cache`, and arrays that stream from a memory-mapped file never do.

        Without workers, a batch shows the dataset as it is when the loop asks. Once an attribute, a transform or a list
        has changed, the dataset's own code makes the batches that this touches, until the next pass. With workers,
        arrays are copied now. If they do not fit `memory_budget`, worker processes make the batches instead. Memory
        maps and shared tensors are always read in place.
        """
        return self._get_iterator()

    def _get_iterator(self) -> EpochIterator:  # type: ignore[override]
        """Subclasses of torch's loader call this, or replace it."""
        # torch refuses these two only now, and with this type.
        if self.timeout and not self.num_workers:
            raise AssertionError("`timeout` needs num_workers > 0")
        if self.prefetch_factor == 0:
            raise AssertionError("`prefetch_factor` must be greater than 0")
        options = self.__order_options(self._resources.rank_and_world())
        if options.sampling and options.sampling.shard.world > 1 and not self.__shards_checked:
            options.sampling.check_shards(self.dataset)
            self.__shards_checked = True
        one = EpochIterator(self, self._resources, self.__epochs, options)
        with process.accounts:
            self.__passes.add(one)
        one.look_at_dataset()
        return one

    def __len__(self) -> int:
        sampling = self.__order_options().sampling if self._resources.options.shard else None
        return super().__len__() if sampling is None else sampling.batch_count()

    def explain(self) -> Plan:
        """What will run where, and why. Print it, or read its `engine`.

        If a Dataset's own code has to run, this reads up to eight samples from a copy of the dataset, or in a worker if
        that fails.
        """
        resources, options = self._resources, self.__order_options()
        return explained(
            resources.planner.plan(self, options.sampling), self, resources.options, resources.holdings, options
        )

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. It can be called until that pass's first `next()`."""
        try:
            epoch = operator.index(epoch)
        except TypeError:
            raise ConfigError(f"set_epoch takes a whole number, not {epoch!r}.") from None
        self.__epochs.watch.tell(epoch)
        self.__epochs.name(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The loader's position, as plain data that any rank can load. Its `version` is 1.

        It counts the batches that the loop has received, and not those that were made ahead. With nested loops, it
        describes the one that last got a batch, and the outer one once the inner has ended. An unfinished iterator
        that you keep counts as an outer loop.

        If the dataset or its iterator has `state_dict` and `load_state_dict`, its state is included as it is, so keep
        that plain if you store it as JSON. Each worker saves it after each batch. It is also saved between passes and
        before the first batch. A stream whose state takes over 2 ms to save is saved less often, and the batches since
        then are read again on resuming. A sampler's `state_dict` is not used.
        """
        options = self.__order_options()
        dumped = state.dump(self.__epochs, self.__identity(options), options.rank)
        if not self.__epochs.is_between_passes(self.persistent_workers):
            return dumped
        # A stream's `__iter__` may have changed its state already, and runs again on resuming.
        own = next((one.state_at_iter for one in self.__live() if one.state_at_iter), None) or saved_state(self.dataset)
        # A stream would take its state from the end of a pass for a place in that pass, so the bookmarks serve there.
        if own is None or (self.__epochs.current and own == self.__epochs.current.state_at_end):
            return dumped
        return dumped | {"dataset": {"state": pickle.loads(own), "rank": options.rank}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Let the next pass go on where `state_dict` was taken, or start the next epoch if nothing was left.

        Naming another epoch with `set_epoch` starts that one instead. A state from another dataset, batch size, kind of
        sampler, seed or number of ranks is refused. Datasets are told apart by their length and, unless the engine is
        `workers`, by eight of their samples.

        A custom sampler is run again, from the states that the global generators of torch, Python and NumPy had. If it
        then gives another order, the loader warns.

        A dataset's own state is loaded before its `__iter__`, and its iterator's after. One that was saved between
        passes is loaded at once. What the dataset leaves out of its state is not restored. Hugging Face's streams leave
        out their shuffle buffer, so a shuffled one is treated as having no state.

        An IterableDataset without a state is read up to its position again, with each worker's generators as they were
        when the epoch began. Values from each worker's first and last batch are compared with those before the
        checkpoint, and a difference raises a ConfigError. That happens if the stream makes an unseeded generator in
        `__iter__`. With `seed=None` and `num_workers=0`, it also happens if both the stream and your loop use the
        global generators. To use such a checkpoint anyway, set `state["pass"] = None`, which starts the next epoch, or
        `state["pass"]["workers"] = None`, which goes on without the check. A rank that loads another rank's state reads
        its own stream up to the position, also without the check.
        """
        options = self.__order_options()
        state.restore(self.__epochs, state_dict, self.__identity(options), options.rank, self.num_workers)
        if (own := state.own_state(state_dict, options.rank)) is not None:
            restore_state(self.dataset, own, seeded=options.seed is not None)
            self.__epochs.forget_carried_states()

    @_Overridable
    def bad_samples(self) -> list[BadSample]:
        """The samples that `on_error` has skipped or replaced, each with its `index` and its `error`."""
        return list(self._resources.bad_samples.values())

    @_Overridable
    def stats(self) -> Stats:
        """`batches`, `samples`, `samples_per_s` and `wait_share`, over all passes so far."""
        return sum((one.stats for one in self.__live()), self._resources.stats)

    def close(self) -> None:
        """End all passes, and free threads, workers and device memory. The loader can be iterated again.

        Any thread may call it. A loop that waits for a batch then gets a GpufeedError. If the loop's own thread is
        running your dataset, the error comes when that call returns.

        A script need not call it. One that ends in mid-pass waits, for at most 30 seconds, until each thread has
        finished the image that it is working on. It does not wait after Ctrl-C, or for a thread that is stuck on a
        file. A daemon thread that is still iterating ends at its next batch.
        """
        for one in self.__live():
            one.close()
        self._resources.close()

    def __enter__(self) -> DataLoader[T_co]:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        """In a subclass, an attribute with the name of one of our options is the subclass's own."""
        if type(self) is DataLoader and "_resources" in vars(self) and name in self.__given:
            raise ConfigError(f"`{name}` cannot be changed once the loader is built. Build another loader.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on with the next epoch, or with a loaded state that has not been used yet."""
        self.__epochs.notice_naming()
        running = ("_resources", "_DataLoader__passes", "_DataLoader__epochs")
        kept = {name: value for name, value in vars(self).items() if name not in running}
        return {**kept, "_position": (self.__epochs.resume, self.__epochs.next_epoch)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        position = vars(self).pop("_position")
        self.__set_up()
        self.__epochs.restore(*position)

    def check_worker_number_rationality(self) -> None:
        """Left to the `workers` engine, as the others start no process."""

    def __set_up(self) -> None:
        options = LoaderOptions(**self.__given)
        self._resources = LoaderResources(options, self.__forced_backend)
        self.__epochs = EpochCounter(EpochWatch(*self.__samplers()))
        if options.seed is not None or options.shard:
            self.__epochs.watch.count_calls()
        self.__passes: weakref.WeakSet[EpochIterator] = weakref.WeakSet()

    def __live(self) -> list[EpochIterator]:
        with process.accounts:
            return list(self.__passes)

    def __samplers(self) -> list[Any]:
        found = (self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return list({id(sampler): sampler for sampler in found if sampler is not None}.values())

    def __order_options(self, place: tuple[int, int] | None = None) -> OrderOptions:
        rank, world = place or rank_and_world()
        rank = next((part.rank for part in self.__samplers() if isinstance(part, data.DistributedSampler)), rank)
        seed, sharding, sampling = self._resources.options.seed, self._resources.options.shard, None
        if not isinstance(self.dataset, data.IterableDataset):
            shard = Shard(rank, world, sharding != "exact", sharding == "fixed") if sharding else Shard()
            lookahead = self.num_workers * (self.prefetch_factor or 2)
            sampling = Sampling.of(self.sampler, self.batch_sampler, shard, lookahead)
        seed = 0 if seed is None and sharding else seed
        pipe_seeds = 1 + bool(self.num_workers) if isinstance(self.dataset, data.IterDataPipe) else 0
        return OrderOptions(sampling, seed, self.generator, self.persistent_workers, rank, pipe_seeds)

    def __identity(self, options: OrderOptions) -> dict[str, Any]:
        samples, recipe, sampling = None, self._resources.planner.recipe(self), options.sampling
        with contextlib.suppress(*NO_LENGTH):
            samples = len(self.dataset)  # type: ignore[arg-type]
        worlds = (part.num_replicas for part in self.__samplers() if isinstance(part, data.DistributedSampler))
        return {
            "samples": samples,
            "batch_size": self.batch_size if sampling is None else sampling.size,
            "drop_last": self.drop_last if sampling is None else sampling.drop_last,
            "sampler": None if sampling is None else sampling.kind,
            "seed": options.seed,
            "shard": self._resources.options.shard,
            "world_size": next(worlds, 1 if sampling is None else sampling.shard.world),
            "data": recipe.marks() if isinstance(recipe, Recipe) else None,
        }


def _pipeline_collate(dataset: Any) -> Callable[[Any], Any] | None:
    """A Pipeline's own `collate`, also through Subsets, so that a loader that accelerate builds from ours is right."""
    while type(dataset) in (data.Subset, data.ConcatDataset):
        dataset = dataset.dataset if isinstance(dataset, data.Subset) else dataset.datasets[0]
    return dataset.collate if isinstance(dataset, Pipeline) else None
