"""Make the batches that a request asks for: fetch, load, transform and collate, and try again if that can help."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gpufeed.backends import choice
from gpufeed.backends.running import Runner
from gpufeed.base import devices, private
from gpufeed.base.nested import send_tensors
from gpufeed.columns import Loading
from gpufeed.errors import NeedsLoopThread, UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.fetcher import Fetcher, Part
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.clips import ClipProgram
from gpufeed.runtime.error_policy import BadSample, Repairs
from gpufeed.runtime.program import Program
from gpufeed.runtime.whole_batch import WholeBatchProgram
from gpufeed.sources.fetching import Fetched

#: After a lack of memory, a batch is made in pieces that are this many times smaller.
_SMALLER = 8


@dataclass(eq=False)
class Made:
    """The result of a request: its batches, the request as `on_error` has left it, and its unreadable samples."""

    batches: list[Any]
    request: BatchRequest
    bad: Sequence[BadSample]
    #: Of the last attempt.
    fetched: Fetched
    #: Stands for the work on the device, if another stream than the loop's has it.
    mark: Any = None


@dataclass(frozen=True, eq=False)
class BatchMaker:
    """Makes batches with a plan's parts, on the calling thread. Any number of threads may call it."""

    fetcher: Fetcher
    loading: Loading = field(default_factory=Loading)
    stored: Stored = field(default_factory=Stored)
    on_error: str = "raise"
    #: The accelerator for which batches that stay on the host are pinned.
    pin: torch.device | None = None
    #: A worker that leaves the other stages to the loop's process stops after the first.
    only_fetches: bool = False

    def make(self, request: BatchRequest, fetched: Fetched | None = None, runs_users_code: bool = True) -> Made:
        """Make a request's batches, and try again where that can help. A worker may have `fetched` them already.

        After a lack of memory, it tries once more in smaller pieces. After an unreadable sample, it applies `on_error`.
        After any other failure of a swapped dataset, it lets that dataset's own code make the batch. A thread that may
        not run the user's code raises NeedsLoopThread instead.
        """
        maker, fetcher, raises = self, self.fetcher, self.on_error == "raise"
        repairs, known = Repairs(self.on_error), dict[int, Any]()
        fell_back: Exception | None = None
        while True:
            try:
                if fell_back is not None:
                    fetched, fell_back = fetcher.fall_back(fell_back, request, fetched, raises), None
                elif fetched is None:
                    request = fetcher.checked(request)
                    fetched = fetcher.fetch(request, None if raises else known)
                batches = [] if self.only_fetches and not fetched.failures else maker.stages(request, fetched)
                return Made(batches, request, repairs.bad, fetched)
            except _NoMemory as error:
                if maker is not self:
                    raise _out_of_memory(error, request, self.loading.workspace.device) from None
                maker = self._with_less_memory()
            except Exception as error:
                if fell_back is not None or len(request.sizes) > 1:  # a block's batches are then made one by one
                    raise
                if fetcher.falls_back(error, fetched, raises):
                    if not runs_users_code:
                        raise NeedsLoopThread from None
                    fell_back = error.with_traceback(None)
                elif isinstance(error, UnreadableSamples):
                    request, known = repairs.apply_error_policy(
                        request, error.reasons, fetched.known if fetched else {}
                    )
                    fetched = None
                else:
                    raise
            if maker is not self:  # out here, the traceback no longer holds the last attempt's tensors
                devices.release_cached(self.loading.workspace.device)

    def stages(self, request: BatchRequest, fetched: Fetched) -> list[Any]:
        """Load, transform and collate what has been fetched, once."""
        device = self.loading.workspace.device
        if fetched.failures:
            raise UnreadableSamples(reasons=fetched.failures)
        try:
            with torch.inference_mode(False):  # tensors made under it could never be trained on
                if is_finished(fetched):
                    batches = [fetched.batch if device == devices.CPU else send_tensors(fetched.batch, device)]
                else:
                    made = []
                    for part in self.fetcher.parts(request, fetched):
                        program = self._program if part.recipe is self.fetcher else self._program_for(part)
                        try:
                            pieces = list(map(program.transform, program.load(part, request)))
                            made.append((part, program.collate(part, request, pieces)))
                        except UnreadableSamples as error:
                            raise error.among(part.places.tolist()) from None
                    batches = self.fetcher.collate(fetched, made, device)
            if self.pin is not None:
                with devices.using(self.pin):
                    batches = private.pinned(batches)
        except (RuntimeError, MemoryError) as error:
            if devices.is_out_of_memory(error):
                raise _NoMemory(str(error)) from None
            raise
        return batches

    def unmixed(self, request: BatchRequest) -> dict[str, Any]:
        """Each field of a recipe for one batch, before any step that mixes its samples. Nothing is tried again."""
        fetched = self.fetcher.fetch(request, {})
        if fetched.failures:
            raise UnreadableSamples(reasons=fetched.failures)
        [part], program = self.fetcher.parts(request, fetched), self._program
        with torch.inference_mode(False):
            values = program.collate(part, request, list(map(program.transform, program.load(part, request))), False)
        return {name: value for name, [value] in values.items()}

    @functools.cached_property
    def _program(self) -> Program:
        """The program for the fetcher's recipe, of the kind that its steps need."""
        assert isinstance(self.fetcher, Recipe)
        if any(group.needs_whole_batch for group in self.fetcher.groups):
            return WholeBatchProgram(self.fetcher, self.loading, self.stored)
        has_clips = any(isinstance(group, ClipGroup) for group in self.fetcher.groups)
        return (ClipProgram if has_clips else Program)(self.fetcher, self.loading, self.stored)

    def _program_for(self, part: Part) -> Program:
        """The program for a part that brings a recipe of its own, as a recorded batch does."""
        return Program(part.recipe, self.loading, Stored(caches=part.caches) if part.caches else self.stored)

    def _with_less_memory(self) -> BatchMaker:
        """Free the decoders' memory, and return a maker that works in smaller pieces."""
        for decoder in self.loading.decoders:
            decoder.release()
        workspace = self.loading.workspace
        smaller = replace(workspace, piece_bytes=max(workspace.piece_bytes // _SMALLER, 1))
        return replace(self, loading=replace(self.loading, workspace=smaller))


def is_finished(fetched: Fetched) -> bool:
    """Whether the dataset's own code has made the whole batch."""
    return fetched.rows is None and not (fetched.known or fetched.failures)


def on_the_cpu(recipe: Recipe) -> BatchMaker:
    """A maker that runs a recipe on the CPU, for work outside a loader such as `pipeline[i]`."""
    return BatchMaker(recipe, Loading(runner=Runner(choice.on_the_cpu() if recipe.groups else ())))


class _NoMemory(Exception):
    """One of our own stages has run out of memory.

    A user's code never raises this, as it must not run a second time for it.
    """


def _out_of_memory(error: Exception, request: BatchRequest, device: torch.device) -> devices.OutOfMemory:
    cause = " ".join(str(error).partition(". GPU")[0].partition("C++ context")[0].split())[-300:]
    return devices.OutOfMemory(
        f"{device} has no memory left for a batch of {request.sizes[0]}, even after freeing torch's cache. "
        f"Lower `batch_size`, or `memory_budget` to keep less data there. ({cause})"
    )
