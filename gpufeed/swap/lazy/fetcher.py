"""Fetch samples with the dataset's own code, and leave in each a slot for every image that is still to be made."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base.nested import parts_of, replaced
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.rng import derive
from gpufeed.errors import Declined, GpufeedError, UnreadableSamples, warn
from gpufeed.order.requests import BatchRequest
from gpufeed.order.sampling import draw_seed
from gpufeed.recipes.fetcher import Fetcher, Part, Values
from gpufeed.sources.fetching import (
    ColumnReader,
    Fetched,
    Known,
    StockBatches,
    WorkerTask,
    fetches_batches,
    read_samples,
    stock_samples,
    unchanged,
)
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.isolation import twin
from gpufeed.swap.lazy.exact_types import exact_type_test
from gpufeed.swap.lazy.findings import Findings, Notes
from gpufeed.swap.lazy.finishing import batch_of, parts_of_batch
from gpufeed.swap.lazy.hooks import running
from gpufeed.swap.lazy.intercepts import hooks
from gpufeed.swap.lazy.kept import KeptImages
from gpufeed.swap.lazy.parcel import Parcel
from gpufeed.swap.lazy.run import LazyRun
from gpufeed.swap.lazy.samples import PendingImage, Sample, Slot
from gpufeed.swap.lazy.values import StartOver, Value, value_of
from gpufeed.swap.lazy.worth import SLIGHT, Worth
from gpufeed.swap.pure.assemble import group_of

#: After this many samples in a row of which nothing was worth putting off, batches are tried ever more rarely.
_PATIENCE, _FIRST_PAUSE, _RETRIED = 32, 64, 4
_QUIET_BATCHES = 8


class LazyFetcher(Fetcher):
    """It takes the sampler's own indices. A batch in which nothing was put off is collated at once, as torch does."""

    has_pictures = decodes_images = follows_torch = True

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[Any], Any],
        worth: Worth,
        workers: dict[str, Any] | None,
        kept: KeptImages | None,
    ) -> None:
        """`workers` is None unless the user has asked for some, so that this process's dataset is to stay as it is.

        It holds the arguments that start them if they have a `worker_init_fn`, and is empty otherwise.
        """
        self._dataset, self._collate, self._workers = dataset, collate, workers
        self.collate_fn = None if collate is data.default_collate else collate
        self.run, self._worth = LazyRun(kept), worth
        #: Whether its samples have to leave a worker.
        self.sends = False
        self._idle_samples = self._idle_batches = self._next_try = self._handed_back = 0
        self._twin: Any = None
        blocker = exact_type_test(dataset)
        self._is_first, self._may_defer = True, blocker is None
        self.run.defers = self._may_defer
        #: What the batches that have arrived show.
        self.findings = Findings(blockers={blocker: None} if blocker else {})
        #: Whether the pass's draws have come from torch's global generator, which must move on if any are used.
        self.owes_draw = False

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._dataset, self._collate, self._worth, self._workers, self.run.kept
        return type(self), arguments, {"sends": self.sends}

    @property
    def _is_beside_workers(self) -> bool:
        return self._workers is not None and not data.get_worker_info()

    @property
    def dataset(self) -> Any:
        if self._is_beside_workers and self._twin is None:
            self._twin = twin(self._dataset)
        return self._twin if self._is_beside_workers else self._dataset

    @property
    def is_idle(self) -> bool:  # type: ignore[override]
        """Whether it leaves the dataset as it is for now."""
        return self.run.kept is None and (self._idle_samples >= _PATIENCE or not self._may_defer)

    def as_it_is(self, rows: Any, known: Known | None = None) -> Fetched:
        self._idle_batches += 1
        return StockBatches(self.dataset, self._collate).fetch(rows, known)

    def as_written(self, indices: list[Any]) -> Any:
        return self.as_it_is(indices).batch

    def share_torchs_draws(self) -> None:
        self.owes_draw = True

    def parts(self, request: BatchRequest, fetched: Fetched) -> list[Part]:
        return parts_of_batch([fetched.known[place] for place in range(len(fetched.known))])

    def collate(self, fetched: Fetched, made: Sequence[tuple[Part, Values]], device: torch.device) -> list[Any]:
        samples = [fetched.known[place] for place in range(len(fetched.known))]
        fields = [(part, [values[name][0] for name in part.recipe.fields]) for part, values in made]
        return [batch_of(samples, fields, self.collate_fn is None, device)]

    def falls_back(self, error: Exception, fetched: Fetched | None, raises: bool) -> bool:
        pending = fetched is not None and not fetched.failures and any(one.images for one in fetched.known.values())
        return pending and isinstance(error, GpufeedError | Declined)

    def fall_back(self, error: Exception, request: BatchRequest, fetched: Fetched | None, raises: bool) -> Fetched:
        assert fetched is not None
        everyone = [place for place, sample in fetched.known.items() if sample.images]
        return self.again(
            request, fetched.known, error.reasons if isinstance(error, UnreadableSamples) else everyone, raises
        )

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        run, rows = self.run, request.listed()
        if known is not None and self.sends and self._is_beside_workers:  # the stand-ins for samples that failed late
            return read_samples(self._as_written, rows, known)
        run.defers = self._may_defer and (self._idle_samples < _PATIENCE or self._idle_batches >= self._next_try)
        if not run.defers and run.kept is None and not known:
            return self.as_it_is(rows, known)
        with self.noting() if self._is_first else hooks() as notes:
            self._is_first = False
            if known is not None:
                read = read_samples(self._sample, rows, known)
                if read.failures:
                    return read
                samples: Any = list(read.known.values())
            elif fetches_batches(self.dataset):
                samples = self.samples(rows)
            else:
                samples = self._one_by_one(rows)
        if type(samples) is Sample:
            return Fetched(batch=self._collate(samples.shape))
        findings = self.found_in(samples, notes)
        if "transforms" in findings.taken:
            self._idle_samples = self._idle_batches = 0
        else:
            self._idle_samples, self._idle_batches = self._idle_samples + len(rows), self._idle_batches + 1
            self._next_try = max(_FIRST_PAUSE, 2 * self._idle_batches) if run.defers else self._next_try
        if not any(sample.images for sample in samples):
            return Fetched(batch=self._collate([sample.shape for sample in samples]), findings=findings)
        if self.owes_draw and any(image.streams for sample in samples for image in sample.images):
            self.owes_draw = False
            draw_seed(None)
        if not self.sends:
            return Fetched(known=dict(enumerate(samples)), findings=findings)
        with contextlib.suppress(Exception):
            return Fetched(known=Parcel(dict(enumerate(samples))), findings=findings)  # type: ignore[arg-type]
        self._may_defer = False  # only what the `collate_fn` makes of them can leave the worker
        return self.fetch(request, None if known is None else {})

    def _one_by_one(self, rows: Any) -> list[Sample]:
        """Once its patience is used up, a few samples of which nothing is put off decide for the rest."""
        samples: list[Sample] = []
        for place, index in enumerate(rows):
            if place == max(_PATIENCE - self._idle_samples, _RETRIED) and self._finds_nothing(samples):
                with running(None):
                    return samples + list(map(Sample, stock_samples(self.dataset, list(rows[place:]))))
            samples += self.samples([index])
        return samples

    def _finds_nothing(self, samples: list[Sample]) -> bool:
        return self.run.kept is None and not any(sample.images for sample in samples)

    @contextlib.contextmanager
    def noting(self) -> Iterator[Notes]:
        self.run.notes = Notes(self._dataset)
        try:
            with hooks():
                yield self.run.notes
        finally:
            self.run.notes = None

    def found_in(self, samples: list[Sample], notes: Notes | None) -> Findings:
        images = [image for sample in samples for image in sample.images]
        if images and (reason := self._worth.why_not(samples)):
            images = []
            notes and notes.add(reason)  # type: ignore[func-returns-value]
        taken = {
            "decode": any(image.data.ndim == 1 for image in images),
            "transforms": bool(images),
            "cache": self.run.kept is not None and bool(notes and notes.opens),
        }
        return Findings({name for name in taken if taken[name]}, notes.blockers if notes else {})

    def again(self, request: BatchRequest, known: Known, places: Collection[int], raises: bool) -> Fetched:
        """Hand the samples at `places` back to the dataset, whose own `except` may know what to do."""
        indices, self._handed_back = request.listed(), self._handed_back + 1
        if self._handed_back == _QUIET_BATCHES:
            warn(
                f"Samples of {type(self._dataset).__name__} keep failing after their images were put off, as "
                f"dataset[{indices[min(places)]!r}] did, and are then made again by its own code, one by one. If "
                "most batches are like this, use engine='workers'."
            )

        key = derive(request.key, request.positions[0])
        with PrivateRandomness.seeded(key) if self._is_beside_workers else contextlib.nullcontext():
            if raises:
                return Fetched(known={**known, **{place: self._as_written(indices[place]) for place in places}})
            others = {place: known[place] for place in known if place not in places}
            return read_samples(self._as_written, indices, others)

    def _as_written(self, index: Any) -> Sample:
        """If a `worker_init_fn` may have given the dataset what it needs, a worker is started for this."""
        if not (self._is_beside_workers and self._workers):
            return _stock_sample(self.dataset, index)
        task = WorkerTask(self._dataset, functools.partial(_stock_sample, self._dataset))
        arguments: Any = self._workers | {"num_workers": 1, "collate_fn": unchanged}
        arguments["generator"] = torch.Generator().set_state(torch.get_rng_state())
        [sample] = data.DataLoader(task, None, sampler=[index], **arguments)
        return sample

    def samples(self, indices: list[Any]) -> Any:
        """A Sample for each index, or one for all if a `__getitems__` has made something else than a list."""
        run = self.run
        run.begin()
        try:
            with running(run):
                made = self._detached(indices)
            if not run.failed:
                return made
        except StartOver:
            pass
        except Exception as error:
            if not (run.failed or (run.values and re.search("Lazy(Tensor|Image|Array)", str(error)))):
                raise
        finally:
            _release(run)
        made = stock_samples(self.dataset, indices)
        return list(map(Sample, made)) if _is_list_of(made, indices) else Sample(made)

    def _sample(self, index: Any) -> Sample:
        if type(made := self.samples([index])) is Sample:
            raise TypeError("`__getitems__` gives no list of samples, which `on_error` needs")
        return made[0]

    def _detached(self, indices: list[Any]) -> Any:
        run, made = self.run, stock_samples(self.dataset, indices)
        if not run.values:
            return list(map(Sample, made)) if _is_list_of(made, indices) else Sample(made)
        made = replaced(made, lambda part: value_of(part) or part)
        _settle_kept(run)  # the sample has let go of its lazy objects
        if not _is_list_of(made, indices):
            return Sample(replaced(made, lambda part: part.real() if type(part) is Value else part))
        if any(type(part) is Value and part.traced.opened for part in parts_of(made)):
            made = _with_opened_files(made)
        owners: dict[int, int] = {}
        for place, shape in enumerate(made):
            for value in parts_of(shape):
                if type(value) is Value and value.pending:
                    shares = any(owners.setdefault(draw, place) != place for draw in value.draws)
                    unfit = run.remembered((value.traced, "ends"), functools.partial(group_of, "", value.traced, ()))
                    if shares or isinstance(unfit, NotRecognised):
                        run.note("Two samples share the result of a random transform." if shares else unfit)
                        value.real()
        values = [value for value in parts_of(made) if type(value) is Value]
        pending = [value for value in values if value.pending]
        if pending and self._worth.is_slight(((value.traced, value.source.data) for value in pending), len(made)):
            run.note(SLIGHT)
            for value in pending:
                value.real()
        returned = {value.source for value in values}
        for value in run.values:
            if value.users and value.source.encoded and value.source not in returned:
                value.users[0].outputs[0].real()  # nobody else would find out that the file is damaged
        return list(map(_with_slots, made))


@dataclass(frozen=True, eq=False)
class Keeping(ColumnReader):
    """For a Pipeline over a Dataset that draws: its openers' results are kept, and nothing is put off."""

    inner: ColumnReader
    kept: KeptImages
    in_workers = runs_users_code = True

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        run = LazyRun(self.kept)
        run.defers = False
        try:
            with hooks(), running(run):
                return self.inner.fetch(rows, known)
        except StartOver:
            return self.inner.fetch(rows, known)
        finally:
            _release(run)


def _stock_sample(dataset: Any, index: Any) -> Sample:
    return Sample(stock_samples(dataset, [index])[0])


def _with_opened_files(made: Any) -> Any:
    """A sample may hold an opened file beside a tensor of it, as Hugging Face's do. Pillow need not decode that."""
    values = [part for part in parts_of(made) if type(part) is Value and part.pending]
    decoded = {value.source for value in values if value.traced.form != "pillow"}

    def opened(part: Any) -> Any:
        untouched = type(part) is Value and part.pending and part.call and not part.call.inputs and part.source.encoded
        return part.source.header if untouched and part.source in decoded else part

    return replaced(made, opened)


def _with_slots(shape: Any) -> Sample:
    values: list[Value] = []

    def slot(part: Any) -> Any:
        if type(part) is not Value:
            return part
        if not part.pending:
            return part.real()
        values.append(part)
        return Slot(len(values) - 1)

    shape = replaced(shape, slot)
    draws = sorted({draw for value in values for draw in value.draws})
    images = (
        PendingImage(one.source.data, one.traced, tuple(map(draws.index, one.draws)), one.methods) for one in values
    )
    return Sample(shape, tuple(images))


def _settle_kept(run: LazyRun) -> None:
    for value in run.values:
        if (lazy := value.lazy()) is not None:
            if value.pending:
                run.note(
                    "Your code keeps an image beyond its sample, or returns it inside an object of its own, so it is "
                    "made at once. Return it in a tuple, a dict or a dataclass, and leave the keeping to cache=True."
                )
            type(lazy)._settle(lazy)


def _release(run: LazyRun) -> None:
    """After an exception some may still be lazy. Values and calls refer to each other, and hold whole files."""
    whole = True
    for value in run.values:
        if (lazy := value.lazy()) is not None:
            try:
                type(lazy)._settle(lazy)
            except Exception:
                whole = False  # it raises again whenever it is used
    for value in run.values if whole else ():
        value.call, value.users = None, []
    run.values = []


def _is_list_of(made: Any, indices: list[Any]) -> bool:
    return type(made) is list and len(made) == len(indices)
