"""One worker's run of a dataset's code: the values of the sample at hand, and what it has learnt about each call."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpufeed.base.rng import Draws
from gpufeed.errors import GpufeedError
from gpufeed.primitives import Branch, Geometry, Primitive
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.lazy.afterwards import Method, example_after
from gpufeed.swap.lazy.hooks import running
from gpufeed.swap.lazy.settings import WatchedSteps
from gpufeed.swap.lazy.values import Call, Original, Value
from gpufeed.swap.tracing.images import PATTERNS, divided, part
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import lower_all

if TYPE_CHECKING:
    from gpufeed.swap.lazy.findings import Notes
    from gpufeed.swap.lazy.kept import KeptImages

#: A dataset that builds its transforms anew from random numbers never repeats a call.
_MOST_REMEMBERED, _MOST_TRANSFORMS = 4096, 64
_TRIED_DRAWS = 64
ANY_SIZE = (8192, 8192)
_OPERATIONS: dict[str, Callable[..., TracedImage]] = {**PATTERNS, "/": divided, "[]": part}
#: What a pattern raises where the user's own call would fail, or has other arguments than the pattern knows.
_MISFITS = (NotRecognised, GpufeedError, TypeError, ValueError, LookupError)
_PLAIN = (int, float, str, type, type(None), type(...), slice, enum.Enum, torch.dtype, torch.device, np.dtype)


class LazyRun:
    def __init__(self, kept: KeptImages | None) -> None:
        self.kept = kept
        self.notes: Notes | None = None
        #: Whether anything is put off. Without, only `kept` is used.
        self.defers = True
        self.values: list[Value] = []
        #: Whether a call that was put off has failed, and whose generators the sample's code has seeded or saved.
        self.failed = False
        self.seeded: set[str] = set()
        self.torch_seed = 0
        self._draws = itertools.count()
        self._remembered: dict[Hashable, Any] = {}
        self._steps: dict[int, WatchedSteps] = {}

    def begin(self) -> None:
        self.values, self.failed, self.seeded, self.torch_seed = [], False, set(), torch.initial_seed()

    def remembered(self, key: Hashable, work_out: Callable[[], Any]) -> Any:
        """Its result, or the NotRecognised that it raised."""
        found = self._remembered.get(key, self)
        if found is self:
            if len(self._remembered) > _MOST_REMEMBERED:
                self._remembered.clear()
            try:
                with running(None):  # a translation checks that the library is as it was shipped
                    found = work_out()
            except _MISFITS as error:
                found = NotRecognised(str(error))
            self._remembered[key] = found
        return found

    def steps_of(self, transform: Any) -> WatchedSteps:
        if (steps := self._steps.get(id(transform))) is None or not steps.are_current:
            if len(self._steps) > _MOST_TRANSFORMS:
                self._steps.clear()
            steps = self._steps[id(transform)] = WatchedSteps(transform)
        return steps

    def shared(self, traced: TracedImage) -> TracedImage:
        """One object for all that are equal, so that their samples are made together."""
        self._sizes(traced, ANY_SIZE, 1)  # a step that cannot take these images says so now
        fields = {**vars(traced), "source": traced.source and vars(traced.source), "draws": None}
        return self.remembered(repr(fields), lambda: traced)

    def start(self, source: Original, traced: TracedImage, compute: Callable[[], Any]) -> Value:
        self.values.append(value := Value(source, traced))
        Call(lambda: [compute()], [], [value])
        return value

    def call(self, compute: Callable[..., Any], inputs: list[Value], traced: Sequence[TracedImage]) -> list[Value]:
        """Each of the `inputs` becomes its `traced`, with the same new draws."""
        draws = tuple(itertools.islice(self._draws, len(traced[0].draws) - len(inputs[0].draws)))
        outputs = [Value(old.source, new, old.draws + draws) for old, new in zip(inputs, traced, strict=True)]
        Call(compute, inputs, outputs)
        self.values += outputs
        return outputs

    def operation(self, value: Value, name: str, given: Any, named: Any, function: Callable[..., Any]) -> Value | None:
        """`function(value, *given, **named)`, put off if the pattern of that `name` covers it."""
        if value.methods or name not in _OPERATIONS or not self._may_wait(value, given, named):
            return None

        def work_out() -> TracedImage:
            after = _OPERATIONS[name](replace(value.traced, borrowed=True), *given, **named)
            return self.shared(after if name in (".to", ".clone") else replace(after, tv_type=""))

        traced = self.remembered((value.traced, name, repr(given), repr(named)), work_out)
        if isinstance(traced, NotRecognised):
            return None
        return self.call(lambda real: [function(real, *given, **named)], [value], [traced])[0]

    def afterwards(self, value: Value, method: Method, function: Callable[..., Any]) -> Value | None:
        """Like `operation`, for a tensor's `method` that can be called on the image once that is made."""
        if not self._may_wait(value, method.given, method.named):
            return None
        traced, methods = value.traced, (*value.methods, method)

        def work_out() -> TracedImage:
            example_after(methods, traced)
            return self.shared(replace(traced, tv_type="")) if traced.tv_type else traced

        if isinstance(found := self.remembered((traced, repr(methods)), work_out), NotRecognised):
            return None
        [after] = self.call(lambda real: [function(real, *method.given, **method.named)], [value], [found])
        after.methods = methods
        return after

    def _may_wait(self, value: Value, given: Any, named: Any) -> bool:
        return self.defers and value.pending and _is_plain([given, *named.values()])

    def overwrite(self, lazy: Any, after: Value) -> Any:
        """Let `lazy` stand for the result of a call that works in place. It `owns_memory`, so nothing else changes."""
        traced = after.traced
        after.traced = self.remembered(
            (traced, "own"), lambda: self.shared(replace(traced, borrowed=False, overwrites=False))
        )
        lazy._value.handle, lazy._value, after.handle = None, after, weakref.ref(lazy)
        return lazy

    def size(self, value: Value) -> tuple[int, int] | None:
        """The height and the width, unless they depend on the draws."""
        traced, size = value.traced, value.source.size
        if not traced.steps:
            return size
        found = self.remembered((traced, size), lambda: self._sizes(traced, size, _TRIED_DRAWS if value.draws else 1))
        return None if isinstance(found, NotRecognised) else found

    def _sizes(self, traced: TracedImage, size: tuple[int, int], count: int) -> tuple[int, int] | None:
        steps, end = lowered(traced, size, count)
        unsure = any(map(_has_untried_move, steps)) or (end.sizes != end.sizes[0]).any()
        return None if unsure else tuple(end.sizes[0].tolist())

    def looked_at(self, value: Value) -> None:
        if self.notes is not None:
            self.notes.looked_at(value)

    def opens(self) -> None:
        if self.notes is not None:
            self.notes.opens = True

    def note(self, reason: str | NotRecognised, about: Any = None) -> None:
        """Say why a call, or the step that it is `about`, runs as it is, if anybody listens."""
        if self.notes is not None:
            self.notes.add(str(reason), about)


def lowered(traced: TracedImage, size: tuple[int, int], count: int) -> tuple[Sequence[Primitive], Geometry]:
    """Its steps for `count` images of one size, with fixed draws, and what they make of those images."""
    start = Geometry(np.tile(size, (count, 1)), traced.source.channels, traced.source.eight_bit)
    return lower_all(traced.steps, start, Draws(0, np.arange(count)))


def owns_memory(value: Value) -> bool:
    return value.pending and not (value.traced.borrowed or value.users or value.methods)


def _has_untried_move(step: Primitive) -> bool:
    if not isinstance(step, Branch):
        return False
    moves = any(type(inner).move is not Primitive.move for inner in step.steps)
    return (moves and not step.chosen.any()) or any(map(_has_untried_move, step.steps))


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, torch.Size):
        return all(map(_is_plain, value))
    return issubclass(type(value), _PLAIN)
