"""Number a loader's passes, give each its order and seeds, and remember how far each has come."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.rng import derive
from gpufeed.errors import warn
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.order.orders import Order
from gpufeed.order.samplers import EpochWatch
from gpufeed.order.sampling import NO_LENGTH, Record, Sampling, draw_seed

_ORDER, _DRAWS, _WORKERS = range(3)


@dataclass(frozen=True, eq=False)
class OrderOptions:
    """The loader's arguments as they bear on one pass."""

    #: None for an IterableDataset.
    sampling: Sampling | None
    seed: int | None
    generator: torch.Generator | None
    persistent: bool
    rank: int
    #: How many seeds torch draws for a DataPipe when it starts a pass with new workers or none.
    pipe_seeds: int = 0

    @property
    def length(self) -> int | None:
        with contextlib.suppress(*NO_LENGTH):
            return None if self.sampling is None else self.sampling.batch_count()
        return None


@dataclass(eq=False, slots=True)
class Epoch:
    """One pass: what it starts from, and how far it has come."""

    number: int
    base_seed: int
    record: Record
    sampler_epoch: int | None
    length: int | None
    delivered: int = 0
    #: Whether the loop has seen the pass end, and not merely its last batch.
    ended: bool = False
    #: The last delivered batch's checksum. It is read from `order` while there is one.
    checksum: int | None = None
    order: Order | None = None
    #: torch's workers take their seeds from a generator with this device and state, or else with this seed.
    generator_state: tuple[torch.device, torch.Tensor] | None = None
    workers_key: int = 0
    #: With a seed: what a user's code on the loop's own thread draws from.
    randomness_key: int | None = None
    #: The epoch that was last named when it began. A loader that is cycled through makes several passes under one.
    named: int | None = None
    #: How far each worker has come, and those of the pass before if this one is the first after a checkpoint.
    bookmarks: Bookmarks | None = None
    carried: Bookmarks | None = None
    #: The delivered batches of a stream that no bookmark covers, and that have to be read and dropped.
    unread: int = 0
    #: A resumed stream only finds out by reading whether anything was left. If not, the next epoch takes its place.
    gives_way: bool = False
    #: The pickled state in which the pass has left a stream that is read in this process.
    state_at_end: bytes | None = None
    #: How many states had been loaded when it began, and whether it goes on from the last.
    loads: tuple[int, bool] = (0, False)

    @property
    def generator(self) -> torch.Generator:
        """A new generator, from which torch's workers take their seeds."""
        if self.generator_state is None:
            return torch.Generator().manual_seed(self.workers_key)
        device, state = self.generator_state
        return torch.Generator(device).set_state(state)

    @property
    def complete(self) -> bool:
        return self.ended or self.delivered == self.length


@dataclass(eq=False)
class IterDraws:
    """What `iter()` draws when the order is the stock loader's."""

    base_seed: int
    #: The device and state of a generator that would draw `base_seed` again, for torch's workers.
    generator_state: tuple[torch.device, torch.Tensor]
    #: A custom sampler's iterator, and the generators' states before it.
    started: tuple[Iterator[Any], PrivateRandomness] | tuple[None, None]
    sampler_epoch: int | None
    drawn: tuple[Order, Record] | None = None


@dataclass(eq=False)
class EpochCounter:
    """Which epoch comes next, and which one a checkpoint describes."""

    watch: EpochWatch
    next_epoch: int = 0
    #: The pass that a checkpoint describes, the passes under way, and the one to take up again.
    current: Epoch | None = None
    live: list[Epoch] = field(default_factory=list)
    resume: Epoch | None = None
    #: Counts the times that an epoch was named, so that a pass can tell whether one was named under it.
    namings: int = 0
    #: The epochs of passes that wait for their first batch, which a pass on another thread must not take.
    starting: set[int] = field(default_factory=set)
    _loads: int = 0
    _named: int | None = None
    _named_on_sampler: bool = False
    _resume_named: bool = False
    _carried: Bookmarks | None = None
    _persistent_seed: int | None = None

    def name(self, epoch: int, on_sampler: bool = False) -> None:
        """Lightning names its own epoch on the sampler, and that is not the number of a pass that it has cycled to."""
        self.namings, self._named, self._named_on_sampler = self.namings + 1, epoch, on_sampler
        resume = self.resume
        self._resume_named = False
        if resume is not None and not resume.ended:
            by_number = resume.number == epoch and not (on_sampler and resume.named is not None)
            self._resume_named = by_number or resume.named == epoch
        if not self._resume_named:
            self.resume, self.next_epoch = None, epoch

    def restore(self, epoch: Epoch | None, next_epoch: int, sampler_epoch: int | None = None) -> None:
        self.watch.named()
        if epoch is not None:
            self.watch.count_calls()  # naming its epoch again means "go on with it"
        if sampler_epoch and not self.watch.value:  # an epoch that the user has named already stays
            self.watch.tell(sampler_epoch)
        self.current = self.resume = epoch
        self.next_epoch, self.live, self._resume_named = next_epoch, [], False
        self._named, self._named_on_sampler = epoch.named if epoch else None, False
        self._carried = epoch.bookmarks if epoch and epoch.complete else None
        self._persistent_seed = epoch and epoch.base_seed  # type: ignore[assignment]
        self.namings, self._loads = self.namings + 1, self._loads + 1

    def is_between_passes(self, persistent: bool) -> bool:
        """Whether the next pass starts from the dataset as this process has it, and not from a bookmark."""
        epoch = self.current
        if epoch is None:
            return True
        # Until the next pass has caught up with a loaded bookmark, the dataset itself is behind.
        waiting = self._carried is not None and self._carried.have_states and not self._carried.count
        return epoch.complete and not (persistent or waiting)

    def forget_carried_states(self) -> None:
        """The dataset has been given its state already, so the next pass takes only generators from the last one."""
        if self._carried is not None:
            workers = tuple(Bookmark(one.generators, ended=True) for one in self._carried.workers)
            self._carried = replace(self._carried, workers=workers)

    def notice_naming(self) -> None:
        if (named := self.watch.named()) is not None:
            self.name(named, on_sampler=True)

    def open(self, options: OrderOptions) -> IterDraws | None:
        """Consume generators as the stock loader's `iter()` does. A pass that resumes has consumed them before."""
        self.notice_naming()
        return None if options.seed is not None or self._resumed() else self._open(options)

    def start(self, options: OrderOptions, draws: IterDraws | None) -> Epoch:
        """Bind a pass to its epoch, at its first `next()`. One that has to start at `iter()` is confirmed then."""
        self.notice_naming()
        resumed, sampling, number = self._resumed(), options.sampling, self._due_number(options)
        if resumed and resumed.sampler_epoch not in (None, self.watch.value):
            self.watch.tell(resumed.sampler_epoch)  # type: ignore[arg-type]
        record: Record = dict
        if options.seed is not None:
            base_seed, order = options.seed, self.seeded_order(options, number)
        elif resumed:
            base_seed, record = resumed.base_seed, resumed.record
            order = Order() if sampling is None else sampling.replayed(record())
        else:
            draws = draws or self._open(options)
            if draws.sampler_epoch != self.watch.value and sampling and sampling.kind in ("custom", "distributed"):
                draws.started, draws.drawn = _started(sampling), None  # the epoch was named after `iter()`
            base_seed = draws.base_seed
            order, record = draws.drawn or _draw(sampling, draws)
        order.key = derive(base_seed, number, _DRAWS, options.rank)
        epoch = Epoch(number, base_seed, record, self.watch.value, options.length, order=order)
        epoch.named, epoch.loads = self._last_named, (self._loads, bool(resumed))
        if resumed:
            _catch_up(epoch, order, resumed)
            epoch.gives_way = sampling is None and not self._resume_named
        elif self._carried and (options.persistent or not self._carried.count):  # new workers would start afresh
            epoch.carried = self._carried
        key = derive(base_seed, number, _WORKERS, options.rank)
        epoch.generator_state = draws.generator_state if draws and not resumed else None
        epoch.workers_key = key
        epoch.randomness_key = None if options.seed is None else key
        return epoch

    def confirm(self, epoch: Epoch, options: OrderOptions) -> bool:
        """Whether a pass that was started at `iter()` gives the epoch that is due now, whose number it then takes."""
        self.notice_naming()
        if epoch.loads != (self._loads, bool(self._resumed())):
            return False
        follows_sampler = options.sampling is not None and options.sampling.kind in ("custom", "distributed")
        if follows_sampler and epoch.sampler_epoch != self.watch.value:
            return False
        number = self._due_number(options)
        if options.seed is not None and number != epoch.number:
            return False
        epoch.number, epoch.named, epoch.sampler_epoch = number, self._last_named, self.watch.value
        return True

    def seeded_order(self, options: OrderOptions, epoch: int) -> Order:
        assert options.seed is not None
        order = Order() if options.sampling is None else options.sampling.seeded(derive(options.seed, epoch, _ORDER))
        order.key = derive(options.seed, epoch, _DRAWS, options.rank)
        return order

    def foresee(self, options: OrderOptions, epoch: int) -> Order | None:
        """The order of `epoch`, if it can be known without touching anybody's state."""
        kind = options.sampling.kind if options.sampling else "custom"
        if options.seed is not None and kind not in ("custom", "distributed"):
            return self.seeded_order(options, epoch)
        return options.sampling.seeded(0) if options.sampling and kind in ("sequential", "listed") else None

    def count(self, epoch: Epoch, namings: int) -> None:
        """The pass has used up its epoch, unless another was named since it began at `namings`."""
        self._carried = None
        if namings == self.namings:
            self.resume, self._resume_named = None, False
            self.next_epoch = max(self.next_epoch, epoch.number + 1)

    def leave(self, epoch: Epoch) -> None:
        """A pass is over. If it was nested, checkpoints describe the enclosing pass again."""
        if epoch.order is not None:
            epoch.checksum, epoch.order = epoch.order.checksum(epoch.delivered), None
        place = self.live.index(epoch) if epoch in self.live else 0
        enclosing = [other for other in self.live[:place] if not other.complete]
        self.live = [other for other in self.live if other is not epoch]
        if self.current is epoch and enclosing:
            self.current = enclosing[-1]

    @property
    def _last_named(self) -> int | None:
        """Where calls are not counted, naming the epoch that a sampler starts with leaves no other trace."""
        return self.watch.value if self._named is None and not self.watch.counts_calls else self._named

    def _due_number(self, options: OrderOptions) -> int:
        if resumed := self._resumed():
            return resumed.number
        # The sampler may have been told its epoch again. Only persistent workers need another number to draw anew.
        if self._named_on_sampler and not (self.watch.counts_calls or options.persistent):
            return cast(int, self._named)
        return next(number for number in itertools.count(self.next_epoch) if number not in self.starting)

    def _resumed(self) -> Epoch | None:
        """A pass with nothing left is only taken up again if its epoch is asked for by name."""
        return self.resume if self.resume and (self._resume_named or not self.resume.complete) else None

    def _open(self, options: OrderOptions) -> IterDraws:
        sampling = options.sampling
        # The stock loader starts a batch sampler before its base seed, once more with workers, and a sampler after.
        early = sampling is not None and sampling.size is None
        started = _started(sampling) if early else (None, None)
        source = options.generator or torch.default_generator
        generator_state = source.device, source.get_state()
        reused = options.persistent and self._persistent_seed is not None
        for _ in range(min(options.pipe_seeds, 1) if reused else options.pipe_seeds):
            draw_seed(options.generator)
        base_seed = self._persistent_seed if reused else draw_seed(options.generator)
        assert base_seed is not None
        self._persistent_seed = base_seed
        draws = IterDraws(base_seed, generator_state, started, self.watch.value)
        if sampling is not None and sampling.lookahead:
            if early and not reused:
                draws.started = _started(sampling)
            draws.drawn = _draw(sampling, draws)
            draws.drawn[0].advance(0)
        return draws


def follow_torchs_generator(epoch: Epoch, options: OrderOptions) -> bool:
    """Let a swapped dataset's draws follow from the generator that its own transforms would use, and from no count.

    True means that this is torch's global one and nothing has been drawn from it yet, so the caller has to draw.
    """
    assert epoch.order is not None
    if options.seed is not None or options.sampling is None:
        return False
    owes = options.generator is not None and not options.sampling.lookahead and not epoch.delivered
    if owes:  # `generator` reaches the transforms only through the seeds of workers
        epoch.base_seed = draw_seed(torch.Generator().set_state(torch.get_rng_state()))
    # As under torch, ranks that were seeded alike draw alike.
    epoch.order.key = derive(epoch.base_seed, epoch.number * options.persistent, _DRAWS, 0)
    return owes


def _started(sampling: Sampling | None) -> tuple[Iterator[Any], PrivateRandomness] | tuple[None, None]:
    if sampling is None or sampling.kind != "custom":
        return None, None
    before = PrivateRandomness()
    return iter(sampling.sampler), before


def _draw(sampling: Sampling | None, draws: IterDraws) -> tuple[Order, Record]:
    if sampling is None:
        return Order(), dict
    return sampling.as_stock(*(_started(sampling) if draws.started[0] is None else draws.started))


def _catch_up(epoch: Epoch, order: Order, resumed: Epoch) -> None:
    order.skip(resumed.delivered)
    epoch.delivered, epoch.bookmarks, epoch.unread = resumed.delivered, resumed.bookmarks, resumed.unread
    if resumed.checksum is not None and order.checksum(resumed.delivered) != resumed.checksum:
        warn(
            "the sampler gave another order than before the checkpoint, so the rest of this epoch may repeat or miss "
            "samples. Let it draw from the global generators and give the loader a `seed`, or derive its order from "
            "the number in `set_epoch`."
        )
