"""Time every DataLoader, of any subclass, at the line that asks it for a batch."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from gpufeed.tools.doctor.record import LoaderSite, Place
from gpufeed.tools.doctor.watch.places import PACKAGE, Places
from gpufeed.tools.doctor.watch.timeline import Timeline, Visit

# A dataset that is drawn anew each epoch has ever new lengths, and is still one source.
_MOST_LENGTHS = 4
_SHARED_ARGUMENTS = ("batch_size", "collate_fn", "drop_last")


@dataclass
class _Built:
    """Where a loader comes from. `rank` tells apart those that one line builds together, as in a comprehension."""

    stack: tuple[Place, ...]
    rank: int = 0
    seconds: float = 0.0
    source: LoaderSite | None = None


class Loaders:
    """`on_step` is called before each batch is fetched, and stops the script by raising."""

    def __init__(self, timeline: Timeline, places: Places, on_step: Callable[[Visit], None]) -> None:
        self.active = True
        #: The main thread is within a loader, so any loader or tensor method that it meets is part of that wait.
        self.inside = False
        #: What a request for a batch does once the script has been stopped.
        self.instead: Callable[[], None] | None = None
        #: For each source, how to build gpufeed's loader for it. Holding the loader would keep its workers alive.
        self.arguments: dict[LoaderSite, dict[str, Any]] = {}
        self._timeline, self._places, self._on_step = timeline, places, on_step
        self._thread = threading.get_ident()
        self._built: weakref.WeakKeyDictionary[Any, _Built] = weakref.WeakKeyDictionary()
        self._built_together: dict[tuple[Place, ...], int] = {}
        self._sources: dict[tuple[tuple[Place, ...], int], dict[int | None, LoaderSite]] = {}

    @property
    def watching(self) -> bool:
        return self.active and not self.inside and threading.get_ident() == self._thread

    def install(self, base: Any) -> None:
        """Wrap torch's DataLoader, and each subclass that iterates in its own way, now or later."""

        def init_subclass(cls: Any, **keywords: Any) -> None:
            super(base, cls).__init_subclass__(**keywords)
            self._wrap_iter(cls)

        self._wrap_init(base)
        classes = [base]
        for cls in classes:
            self._wrap_iter(cls)
            classes += cls.__subclasses__()
        base.__init_subclass__ = classmethod(init_subclass)

    def fetch(self, iterator: Iterator[Any], visit: Visit) -> Any:
        if not self.watching:
            if threading.get_ident() != self._thread:
                self._timeline.recording.other_threads |= self.active and not self.inside
            elif self.instead:
                self.instead()
            return next(iterator)
        self._built_together.clear()
        self._timeline.ask(visit, self._places.stack(sys._getframe(2)), perf_counter())
        self._on_step(visit)
        self.inside = True
        asked = perf_counter()
        if visit.delivered:
            visit.step.began = asked  # our own bookkeeping is no wait
        try:
            batch = next(iterator)
        except StopIteration:
            self._timeline.exhaust(visit, perf_counter())
            raise
        finally:
            self.inside = False
        now = perf_counter()
        self._timeline.deliver(visit, _samples(batch), now)
        return batch

    def _wrap_init(self, cls: Any) -> None:
        original = cls.__init__

        @functools.wraps(original)
        def init(loader: Any, *args: Any, **keywords: Any) -> None:
            began = perf_counter()
            original(loader, *args, **keywords)
            if self.watching:
                seconds, stack = perf_counter() - began, self._places.stack(sys._getframe(1))
                rank = self._built_together[stack] = self._built_together.get(stack, -1) + 1
                with contextlib.suppress(TypeError):  # a subclass need not be hashable
                    self._built[loader] = _Built(stack, rank, seconds)

        cls.__init__ = init

    def _wrap_iter(self, cls: Any) -> None:
        original = vars(cls).get("__iter__")
        if original is None:
            return

        @functools.wraps(original)
        def iterate(loader: Any) -> Any:
            caller = sys._getframe(1)
            if not self.watching or caller.f_code.co_filename.startswith(PACKAGE):
                if self.instead and threading.get_ident() == self._thread:
                    self.instead()
                if self.active and not self.inside and threading.get_ident() != self._thread:
                    self._timeline.recording.other_threads |= not caller.f_code.co_filename.startswith(PACKAGE)
                return original(loader)
            self.inside, began = True, perf_counter()
            try:
                iterator = original(loader)
                opening = perf_counter() - began
                source = self._source(loader, self._places.stack(caller))
                # Asking an iterable dataset's loader for its length makes torch hold the dataset to it.
                length = None if getattr(loader, "_dataset_kind", 0) else _length(loader)
                visit = Visit(source, length, opening, _starts_late(loader, source))
            finally:
                self.inside = False
            return _Watched(iterator, visit, self)

        cls.__iter__ = iterate

    def _source(self, loader: Any, stack: tuple[Place, ...]) -> LoaderSite:
        built = _Built(stack)
        with contextlib.suppress(TypeError):
            built = self._built.setdefault(loader, built)
        if built.source is None:
            dataset = getattr(loader, "dataset", None)
            by_length, length = self._sources.setdefault((built.stack, built.rank), {}), _length(dataset)
            if length not in by_length and len(by_length) >= _MOST_LENGTHS:
                length = next(reversed(by_length))
            built.source = by_length.setdefault(length, _describe(loader, built.stack[0]))
            built.source.build_seconds += built.seconds if built.source.loaders else 0
            built.source.loaders += 1
            self.arguments[built.source] = _arguments(loader, built.source.ours)
        return built.source


class _Watched:
    """Stands in for a loader's iterator, also to `isinstance`."""

    __slots__ = ("__weakref__", "_iterator", "_loaders", "_visit")

    def __init__(self, iterator: Iterator[Any], visit: Visit, loaders: Loaders) -> None:
        for name, value in (("_iterator", iterator), ("_visit", visit), ("_loaders", loaders)):
            object.__setattr__(self, name, value)

    def __iter__(self) -> _Watched:
        return self

    def __next__(self) -> Any:
        return self._loaders.fetch(self._iterator, self._visit)

    def __len__(self) -> int:
        return len(self._iterator)

    def __bool__(self) -> bool:
        return bool(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._iterator, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._iterator)

    def __del__(self, clock: Callable[[], float] = perf_counter) -> None:  # at exit, globals may be gone
        self._visit.dropped = clock()


def _describe(loader: Any, place: Place) -> LoaderSite:
    ours = any(cls.__module__ == "gpufeed.loader" for cls in type(loader).__mro__)
    return LoaderSite(
        place,
        type(getattr(loader, "dataset", loader)).__name__,
        ours,
        getattr(loader, "num_workers", 0),
        getattr(loader, "persistent_workers", False),
        cpu_chosen=ours and str(loader.device) == "cpu",
    )


def _arguments(loader: Any, ours: bool) -> dict[str, Any]:
    names = ("dataset", *_SHARED_ARGUMENTS, *(("device", "engine", "cache", "memory_budget") if ours else ()))
    arguments = {name: getattr(loader, name) for name in names if hasattr(loader, name)}
    if arguments.get("batch_size") is None and getattr(loader, "batch_sampler", None) is not None:
        arguments["batch_size"] = getattr(loader.batch_sampler, "batch_size", 0)
    return arguments


def _starts_late(loader: Any, source: LoaderSite) -> bool:
    if source.ours or not source.workers:
        return source.ours
    context = getattr(loader, "multiprocessing_context", None)
    method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
    return method != "fork"


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception:
        return None


def _samples(batch: Any) -> int:
    """The length of a batch's first field, or 0 if it has none."""
    if isinstance(batch, Mapping):
        batch = next(iter(batch.values()), None)
    elif isinstance(batch, list | tuple) and batch:
        batch = batch[0]
    return _length(batch) or 0
