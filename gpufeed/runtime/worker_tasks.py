"""What runs where the stock loader runs a dataset: in each of torch's workers, or else on the loop's thread."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import generators, private, randomness
from gpufeed.base.rng import derive
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.order.orders import PeersUnknown
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.recipes.recipe import RecipeDataset
from gpufeed.runtime.error_policy import BadSample, mend
from gpufeed.runtime.whole_batches import WholeBatches
from gpufeed.sources.fetching import Fetched, Known, StockBatches


@dataclass(eq=False, slots=True)
class WorkerReport:
    """What a worker sends for each turn. A turn that is only for bookkeeping has no `size`."""

    worker: int
    batch: Any = None
    size: int | None = None
    #: Its `generators` and `states` are left out while they stay the same.
    bookmark: Bookmark | None = None
    bad: Sequence[BadSample] = ()
    #: With fetched columns for a batch, the request as it was mended. Without, one that needs the pass's peers.
    request: BatchRequest | None = None
    #: Whether a stream that was read again gave other batches than before the checkpoint.
    differs: bool = False
    #: What the batch shows of a lazy recipe, and whether the worker finds nothing to put off.
    findings: Any = None
    idle: bool | None = None

    def pin_memory(self) -> WorkerReport:
        return replace(self, batch=private.pinned(self.batch))


class PassBegins(NamedTuple):
    """A worker's first message of a pass."""


class Mendable(NamedTuple):
    """A request under `on_error`. Each worker is sent the pass's peers once, with the `number` of the pass."""

    request: BatchRequest
    number: int
    peers: Any = None


class Task:
    """The part that maps and streams share: seeding, and the dataset's own state."""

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
    """Fetches for the plan's recipe, makes its whole batches, or makes the dataset's own."""

    def __init__(self, loader: data.DataLoader[Any], seeded: bool, action: str, plan: Plan) -> None:
        super().__init__(loader, seeded)
        recipe, self._whole = plan.recipe, WholeBatches(loader, plan) if plan.recipe and not plan.fetches else None
        self._batches = StockBatches(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
        self._action = action
        self._lazy: Any = recipe.samples.fetcher if recipe and recipe.lazy else None
        self._samples = recipe.samples if recipe and plan.fetches else None
        self.stateful = stateful_part(loader.dataset)
        self._peers: tuple[int, Any] = (-1, None)

    def __getitem__(self, message: Any) -> WorkerReport:
        if type(message) is list:
            fetched = self._lazy.as_it_is(message) if self._lazy else self._fetch(message, None)
            report = WorkerReport(self._worker, fetched.batch, len(message))
        elif type(message) is Mendable:
            report = self._mended(message)
            report.idle = self._lazy and self._lazy.is_idle
        else:
            report = self._open() if type(message) is PassBegins else WorkerReport(self._worker)
        if self.stateful is not None:
            report.bookmark = Bookmark(states=pickled_states(self.stateful))
        return report

    def _open(self) -> WorkerReport:
        self._seed_pass()
        resumed, self.resumed = self.resumed, None
        if resumed is not None:
            load_state(self.stateful, resumed.workers[self._worker].states, 0)
            if self.carried:  # the state is from before this pass was seeded
                self._seed_pass()
        return WorkerReport(self._worker)

    def _fetch(self, indices: list[Any], known: Known | None) -> Fetched:
        if self._samples is None:
            return self._batches.fetch(indices, known)
        if self._lazy:  # it takes the sampler's indices, and lets the dataset raise as torch does
            return self._lazy.fetch(indices, known)
        return self._samples.fetch(self._samples.rows_of(np.array(indices)), known or {})

    def _mended(self, message: Mendable) -> WorkerReport:
        if message.peers is not None:
            self._peers = message.number, message.peers

        def peers() -> Any:
            if self._peers[0] != message.number:
                raise PeersUnknown
            return self._peers[1]

        request = replace(message.request, peers=peers) if self._count else message.request
        self._whole = self._whole if self._whole and self._whole.ready() else None
        try:
            if self._whole is not None:
                made, findings = self._whole.make(request, self._action)
                return WorkerReport(self._worker, made.batches[0], made.sizes[0], bad=made.bad, findings=findings)
            if self._action == "raise":
                fetched, bad = self._fetch(request.listed(), None), list[BadSample]()
            else:
                fetched, request, bad = mend(
                    self._action,
                    request,
                    lambda request, known: self._fetch(request.listed(), known),
                    lambda request, fetched: fetched,
                )
        except PeersUnknown:
            return WorkerReport(self._worker, request=message.request)
        if self._samples is None:
            return WorkerReport(self._worker, fetched.batch, request.sizes[0], bad=bad)
        request = replace(request, peers=tuple)
        return WorkerReport(
            self._worker, fetched, request.sizes[0], bad=bad, request=request, findings=fetched.findings
        )


def stateful_part(dataset: Any) -> Any:
    """The user's dataset if it saves a state of its own, as torchdata's protocol has it, or else None."""
    dataset = dataset.source if isinstance(dataset, RecipeDataset) else dataset
    saves = all(callable(getattr(type(dataset), name, None)) for name in ("state_dict", "load_state_dict"))
    # A module's state is its weights, and one without its shuffle buffer would lose samples.
    return (
        dataset if saves and not (isinstance(dataset, torch.nn.Module) or private.has_shuffle_buffer(dataset)) else None
    )


def pickled_states(*parts: Any) -> bytes | None:
    """None if no part has a state, or one cannot give it: some libraries' `state_dict` takes arguments."""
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
