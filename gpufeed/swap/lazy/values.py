"""A value that has been put off: how our backends would make it, and how the user's own objects would."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.swap.lazy.hooks import running, this_thread
from gpufeed.swap.values import TracedImage

_PENDING: Any = object()


class StartOver(BaseException):
    """A call that was put off has failed, perhaps outside the `try` that was meant for it. It is no Exception."""


@dataclass(frozen=True, eq=False)
class Original:
    """What a value starts from: a file's bytes along one axis, or (H, W, C) pixels that nobody else can reach."""

    data: np.ndarray
    size: tuple[int, int]
    #: For an image that Pillow has opened: one with its mode and tags, but without pixels.
    header: Any = None

    @property
    def encoded(self) -> bool:
        return self.data.ndim == 1


@dataclass(frozen=True)
class DecodedKind:
    """What all decoded sources of one kind have in common."""

    form: str
    channels: int
    eight_bit: bool


@functools.cache
def decoded(form: Any, axes: Any, channels: int, dtype: torch.dtype = torch.uint8, tv_type: Any = "") -> TracedImage:
    return TracedImage(DecodedKind(form, channels, dtype == torch.uint8), form, axes, channels, dtype, tv_type=tv_type)


class Value:
    """`source` after the steps of `traced`. `draws` holds a number for each random one, which others may share."""

    __slots__ = ("_real", "call", "draws", "handle", "methods", "source", "traced", "users")

    def __init__(self, source: Original, traced: TracedImage, draws: tuple[int, ...] = ()) -> None:
        self.source, self.traced, self.draws = source, traced, draws
        #: What is done to it after those steps, as `afterwards` allows. No step can follow these.
        self.methods: tuple[Any, ...] = ()
        self.call: Call | None = None
        self.users: list[Call] = []
        #: The object that stands for it in the user's code.
        self.handle: weakref.ref[Any] | None = None
        self._real = _PENDING

    @property
    def pending(self) -> bool:
        return self._real is _PENDING

    def lazy(self) -> Any:
        """The object that stands for it, while anything holds that."""
        return None if self.handle is None else self.handle()

    def real(self) -> Any:
        """What the user's code would have had. From here on that code may change it."""
        if self._real is _PENDING:
            assert self.call is not None
            if (run := this_thread.run) is not None:
                run.looked_at(self)
            try:
                with running(None):
                    self.call.make()
            except Exception:
                if run is None:
                    raise
                run.failed = True
                raise StartOver from None
        return self._real


class Call:
    """A call that was put off. `compute` takes the real `inputs`, and gives the real `outputs`."""

    __slots__ = ("compute", "inputs", "outputs", "wanted")

    def __init__(self, compute: Callable[..., Sequence[Any]], inputs: list[Value], outputs: list[Value]) -> None:
        self.compute, self.inputs, self.outputs, self.wanted = compute, inputs, outputs, False
        for value in inputs:
            value.users.append(self)
        for value in outputs:
            value.call = self

    def make(self) -> None:
        """What was derived from a real value becomes real too, as it may share that one's memory or its draws."""
        self.wanted = True
        for value in self.inputs:
            if value.pending and value.call is not None:
                value.call.make()
        if not self.outputs[0].pending:
            return
        results = self.compute(*(value._real for value in self.inputs))
        for value, result in zip(self.outputs, results, strict=True):
            value._real = result
        for value in self.outputs:
            for user in value.users:
                if not user._keeps_apart(value):
                    user.make()

    def _keeps_apart(self, real: Value) -> bool:
        """A tensor shares nothing with the Pillow image that it is made of, so a copy of that image will do."""
        apart = real.traced.form == "pillow" and all(value.traced.form != "pillow" for value in self.outputs)
        if self.wanted or real.draws or not apart:
            return False
        private = Value(real.source, real.traced)
        private._real = real._real.copy()
        self.inputs = [private if value is real else value for value in self.inputs]
        return True


class Lazy:
    """What stands for a Value in the user's code."""

    _value: Value

    def _settle(self) -> None:
        """Turn into the real thing, as the user's code has kept this object."""
        self._value.real()


def value_of(thing: Any) -> Value | None:
    """Without `isinstance`, which would ask a stranger for its `__class__`."""
    return object.__getattribute__(thing, "_value") if issubclass(type(thing), Lazy) else None


def real_of(thing: Any) -> Any:
    return thing if (value := value_of(thing)) is None else value.real()
