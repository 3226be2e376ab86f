"""What runs where the stock loader runs a dataset: in each of torch's workers, or else on the loop's thread."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from gpufeed.backends.running import Runner
from gpufeed.base import generators, private, randomness
from gpufeed.base.progress import seconds_compiling
from gpufeed.base.rng import derive
from gpufeed.columns import Loading
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.order.orders import PeersUnknown
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.recipes.fetcher import StockFetcher, Uncollated
from gpufeed.recipes.recipe import Recipe, stateful_part
from gpufeed.runtime.batch import BatchMaker, is_finished
from gpufeed.runtime.error_policy import BadSample
from gpufeed.sources.fetching import Fetched, StockBatches
from gpufeed.swap import NotRecognised, recognise


@dataclass(eq=False, slots=True)
class WorkerReport:
    """What a worker sends for each turn. A turn that is only for bookkeeping has no `size`."""

    worker: int
    batch: Any = None
    size: int | None = None
    #: Its `generators` and `states` are left out while they stay the same.
    bookmark: Bookmark | None = None
    bad: Sequence[BadSample] = ()
    #: Beside a fetched batch, the request as `on_error` has left it. Alone, a request that needs the pass's peers.
    request: BatchRequest | None = None
    #: Whether a stream that was read again gave other batches than before the checkpoint.
    differs: bool = False
    #: What the batch shows of a dataset whose code is recorded.
    findings: Any = None
    #: How long this process has compiled so far.
    compile_seconds: float = 0.0

    def pin_memory(self) -> WorkerReport:
        return replace(self, batch=private.pinned(self.batch))


class PassBegins(NamedTuple):
    """A worker's first message of a pass."""


class Requested(NamedTuple):
    """Asks a worker for a batch of the pass with this `number`.

    Under `on_error`, each worker is sent the pass's `peers` once. They are the indices that can replace a bad sample.
    """

    request: BatchRequest
    number: int
    peers: Any = None


class Task:
    """Base of what a worker runs, for map-style and iterable datasets. It seeds the generators for each pass."""

    def __init__(self, loader: data.DataLoader[Any], seeded: bool) -> None:
        self.dataset, self._collate, self._count = loader.dataset, loader.collate_fn, loader.num_workers
        self._seeded, self._worker = seeded, 0
        #: The seed of the pass. Persistent workers look here for each new one.
        self.seed = torch.zeros((), dtype=torch.int64, device="cpu")
        #: Whether the global generators need that seed, because torch has not just given it to them.
        self.reseeds = False
        #: What the first pass goes on from, and whether those bookmarks are of the pass before it.
        self.resumed: Bookmarks | None = None
        self.carried = False
        self._to_seed: list[generators.Generator] | None = None
        if loader.persistent_workers and seeded:
            self.seed.share_memory_()

    @property
    def to_seed(self) -> list[generators.Generator]:
        """The generators of the user's objects that the loader's `seed` reaches."""
        if self._to_seed is None:
            found = generators.held_by(self.dataset, self._collate) if self._seeded else {}
            self._to_seed = [one for one, augments in found.items() if augments or self._may_seed(one)]
        return self._to_seed

    def _may_seed(self, generator: generators.Generator) -> bool:
        return True

    def _seed_pass(self) -> None:
        """Seed the generators for this pass and this worker, as far as torch has not done so."""
        seed = int(self.seed.item()) % 2**64
        if self._count and (info := data.get_worker_info()):
            self._worker = info.id
            if self.reseeds:
                _seed_as_torch(info, seed)
            self.reseeds &= self._seeded
            if self._seeded:
                randomness.seed_all(derive(seed, info.id), self.to_seed, shared=False)
            if self._seeded and "cv2" in sys.modules:
                sys.modules["cv2"].setRNGSeed(derive(seed, info.id) % 2**31)
        elif self._seeded:
            randomness.seed_all(seed, self.to_seed)


class MapTask(Task, data.Dataset[WorkerReport]):
    """Runs the plan's fetcher and, if the plan says so, the other stages too."""

    def __init__(self, loader: data.DataLoader[Any], seeded: bool, action: str, plan: Plan) -> None:
        super().__init__(loader, seeded)
        self._fetcher, self._backends, self._whole, self._action = plan.fetcher, plan.backends, plan.whole, action
        self.stateful = stateful_part(loader.dataset)
        self._peers: tuple[int, Any] = (-1, None)
        self._compiled_before: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A recipe's arrays are views of the dataset's, and would become copies if they were pickled beside them."""
        state = {name: value for name, value in vars(self).items() if name != "_maker"}
        return state | {"_fetcher": None} if self._whole and isinstance(self._fetcher, Recipe) else state

    def __getitem__(self, message: Any) -> WorkerReport:
        if type(message) is list:
            report = self._make_listed(message)
        elif type(message) is Requested:
            report = self._make(message)
        else:
            report = self._open() if type(message) is PassBegins else WorkerReport(self._worker)
        if self.stateful is not None:
            report.bookmark = Bookmark(states=pickled_states(self.stateful))
        return report

    @functools.cached_property
    def _maker(self) -> BatchMaker:
        """This worker's own BatchMaker.

        A worker that got no recipe recognises the dataset again, or else lets it run as it is.
        """
        fetcher = self._fetcher
        if fetcher is None:
            try:
                fetcher = recognise(self.dataset, self._collate)
            except NotRecognised:
                fetcher = StockFetcher(StockBatches(self.dataset, self._collate))
        loading = Loading(runner=Runner(self._backends))
        return BatchMaker(fetcher, loading, on_error=self._action, only_fetches=not self._whole)

    def _open(self) -> WorkerReport:
        """Begin a pass: seed the generators, and restore the dataset's own state if the pass is resumed."""
        self._seed_pass()
        resumed, self.resumed = self.resumed, None
        if resumed is not None:
            load_state(self.stateful, resumed.workers[self._worker].states, 0)
            if self.carried:  # the state is from before this pass was seeded
                self._seed_pass()
        return WorkerReport(self._worker)

    def _make_listed(self, indices: list[Any]) -> WorkerReport:
        """Make the batch for a bare list of indices, which is all that a dataset needs whose own code draws."""
        request = BatchRequest(indices, [len(indices)], np.arange(len(indices)), 0)
        fetched = self._maker.fetcher.fetch(request, None)
        if is_finished(fetched):
            return WorkerReport(self._worker, fetched.batch, len(indices), findings=fetched.findings)
        return self._make(Requested(request, -1), fetched)

    def _make(self, message: Requested, fetched: Fetched | None = None) -> WorkerReport:
        """Make or only fetch a request's batch, as the plan says, and put the result into a report."""
        if message.peers is not None:
            self._peers = message.number, message.peers

        def peers() -> Any:
            if self._peers[0] != message.number:
                raise PeersUnknown
            return self._peers[1]

        if self._compiled_before is None:
            self._compiled_before = seconds_compiling()
        try:
            request = replace(message.request, peers=peers) if self._count else message.request
            made = self._maker.make(request, fetched)
        except PeersUnknown:
            return WorkerReport(self._worker, request=message.request)
        report = WorkerReport(self._worker, size=made.request.sizes[0], bad=made.bad, findings=made.fetched.findings)
        if self._count:
            report.compile_seconds = seconds_compiling() - self._compiled_before
        if not self._whole:
            report.batch, report.request = made.fetched, replace(made.request, peers=tuple)
        else:
            [batch] = made.batches
            report.batch = self._collate(list(batch)) if type(batch) is Uncollated else batch
        return report


def pickled_states(*parts: Any) -> bytes | None:
    """The `state_dict` of each part, pickled together.

    None if no part has a state, or one cannot give it: some libraries' `state_dict` takes arguments.
    """
    with contextlib.suppress(Exception):
        states = tuple(None if own is None else own.state_dict() for own in map(stateful_part, parts))
        return pickle.dumps(states) if any(state is not None for state in states) else None
    return None


def load_state(part: Any, states: bytes | None, place: int) -> Any:
    """Give `part` its state, which lies at `place` of `states`, and return that."""
    state = pickle.loads(states)[place] if states else None
    if state is not None:
        part.load_state_dict(state)
    return state


def _seed_as_torch(info: Any, base_seed: int) -> None:
    """Leave a worker as torch leaves one that it has just started with this seed."""
    object.__setattr__(info, "seed", base_seed + info.id)
    randomness.seed_all(info.seed, ())
    np.random.seed(np.random.SeedSequence([info.id, base_seed % 2**32, base_seed >> 32, 0]).generate_state(4))
