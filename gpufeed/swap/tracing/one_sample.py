"""Run a user's code for one sample: paths and labels are real, and each image is only described."""

from __future__ import annotations

import contextlib
import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.lists import listed
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import allowed, images
from gpufeed.swap.tracing.proxies import WRITES, Handler, NoMatch, Proxy, handler_of
from gpufeed.swap.tracing.trace import Trace
from gpufeed.swap.tracing.varying import Varying
from gpufeed.swap.values import Rows, Unknown

COMPUTED = Unknown()
_OTHER_OPENERS = {"imread", "read_image", "decode_image"}


@dataclass(frozen=True)
class File:
    """What the code has opened as an image: a path with the file's size and time, or the file's bytes."""

    content: str | bytearray
    stamp: tuple[int, int] | None = None


class Sample(NamedTuple):
    """What the code has returned."""

    #: Its structure, with a description for each image, and COMPUTED for each other part. It is the same for all.
    shape: Any
    #: For each of those: the File, the row of a stored array, or the real value.
    parts: list[Any]


class SampleTrace(Trace):
    """Runs a `__getitem__` for one sample at a time, with the real index.

    The n-th operation on an image gives the same description for every sample that asks for the same there.

    Args:
        channels: By the number of a call that opens a file without converting it, the channels to assume.
        in_memory: Whether the stored arrays that the code indexes are its images.
        copies: Whether the code reads copies of the dataset's data, so that later edits do not reach it.
    """

    symbolic = False

    def __init__(
        self, length: int, stacker: Stacker, channels: Callable[[int], int], in_memory: bool, copies: bool
    ) -> None:
        super().__init__(length, stacker)
        self._channels, self._in_memory, self._copies = channels, in_memory, copies
        self._results: dict[Any, tuple[Any, Any]] = {}
        #: Of the sample that is being read: its index, and the operations and the files so far.
        self._index = self._steps = self._files = 0
        #: The mode about which that sample has asked, and the answer that it gets.
        self._asked_mode: Any = None
        self._has_mode = False
        self.sees_images = self.sees_arrays = False

    def sample(self, method: Any, index: int) -> Sample:
        """Trace the sample at `index`.

        Code that asks for a file's mode runs with both answers, and has to give the same either way.
        """
        self._index, self._asked_mode = index, None
        sample = self._sample(method, has_mode=False)
        if self._asked_mode is not None and not are_equal(sample, self._sample(method, has_mode=True)):
            raise NotRecognised("What it returns depends on the mode of a file.")
        return sample

    def step(self, subject: Any, operation: Any, compute: Callable[[], Any]) -> Any:
        """The description after an operation, which is computed only for the first sample that asks for it."""
        self._steps += 1
        place = self._steps, id(subject), repr(operation)
        if (known := self._results.get(place)) is None:
            self.sees_images = True
            known = self._results[place] = subject, compute()  # holding it keeps its id from being used again
        return known[1]

    def contents_of(self, value: Any) -> Any:
        return allowed.copied(value, self._in_memory) if self._copies else value

    def looked_up(self, stored: Any, contents: Any, key: Any) -> Any:
        """`stored[key]`. If the images are in memory, one of those is described in place of being read."""
        found = contents[key]
        if not allowed.may_be_an_image(found):
            return self.found(found)
        self.sees_arrays = True
        if not self._in_memory:
            return self.found(found)
        is_list = type(stored) in (list, tuple)
        if not isinstance(key, (int, np.integer)) or key < 0 or (is_list and key != self._index):
            raise NoMatch
        rows = self.step(stored, "rows", lambda: self.stacker.rows(listed(stored)) if is_list else Rows.of(stored))
        return self.varying(rows, int(key))

    def action_for(self, function: Any) -> Callable[..., Any]:
        return SampleTrace._read_file if allowed.reads_files(function) else super().action_for(function)

    def _read_file(self, function: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self.note_reading()
        given, named = self.real(given), self.real(named)
        if function is open and any(mode not in ("r", "rb", "rt") for mode in (*given[1:2], named.get("mode", "r"))):
            raise NotRecognised(WRITES)
        return self.made(function(*given, **named))

    def note_reading(self) -> None:
        """Refuse code that reads files itself, unless it has an opener whose decoding only tracing takes over."""
        if all(_OTHER_OPENERS.isdisjoint(function.__code__.co_names) for function in self.functions):
            raise NotRecognised("It reads files by itself, which may be slow, so that has to run in workers.")

    def open(self, name: str, given: tuple[Any, ...], named: dict[str, Any]) -> Proxy:
        """Describe the image that an opener would give, and note its file without reading it."""
        site, (opened, *more), named = self._files, self.real(given), self.real(named)
        self._files += 1

        def compute() -> Any:
            return images.OPENERS[name](images.OpenerCall(site, "pillow", self._channels(site), False), *more, **named)

        return self.varying(self.step(None, (name, more, named), compute), self._file(opened))

    def mode_of(self, image: Varying) -> Any:
        if image.value.opened and not image.value.source.converts:
            return Proxy(_Mode(self.weakly, image))
        return super().mode_of(image)

    def has_mode(self, image: Varying, mode: Any) -> bool:
        """Answer `image.mode == mode`. An image that has a mode is what converting it to that mode would give."""
        if self._asked_mode not in (None, mode):
            raise NoMatch("It tells several modes apart.")
        self._asked_mode = mode
        if self._has_mode:
            image.value = handler_of(self.apply(".convert", image, (mode,), {})).value
        return self._has_mode

    def _sample(self, method: Any, has_mode: bool) -> Sample:
        self._steps, self._files, self._has_mode = 0, 0, has_mode
        parts: list[Any] = []
        shape = self._shape(self.run(method, self._index), parts)
        if self._files and len({id(part) for part in parts if type(part) is File}) < self._files:
            raise NotRecognised("It opens an image that it does not return. Remove that.")
        return Sample(shape, parts)

    def _shape(self, value: Any, parts: list[Any]) -> Any:
        """The structure of what the code has returned. The file, row or value of each part is added to `parts`."""
        if type(value) not in allowed.SIMPLE:
            if type(handler := handler_of(value)) is Varying:
                parts.append(handler.tag)
                return handler.current()
            if handler is None and _holds_images(value):
                if type(value) is dict:
                    return {key: self._shape(part, parts) for key, part in value.items()}
                return getattr(type(value), "_make", tuple)([self._shape(part, parts) for part in value])
            value = allowed.copied(self.real(value)) if self.watch.checks_rows else self.real(value)
        parts.append(value)
        return COMPUTED

    def _file(self, given: Any) -> File:
        """The File for an opener's argument: a path, an open file, or a tensor of bytes."""
        if isinstance(given, torch.Tensor):
            return File(bytearray(given.numpy()))
        if not isinstance(given, str | bytes | os.PathLike):
            given.seek(0)  # as Pillow does
            return File(bytearray(given.read()))
        file = File(os.fsdecode(given))
        if self.watch.checks_rows:
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(given)
                return replace(file, stamp=(status.st_size, status.st_mtime_ns))
        return file


class _Mode(Handler):
    """The mode of a file that has not been read. The code may only ask whether it is a certain one."""

    def __init__(self, trace: Any, image: Varying) -> None:
        self._trace, self._image = trace, image

    def operate(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        if function not in (operator.eq, operator.ne) or type(operands[1]) is not str:
            raise NoMatch
        return self._trace.has_mode(self._image, operands[1]) == (function is operator.eq)


def _holds_images(value: Any) -> bool:
    for part in value.values() if type(value) is dict else value if isinstance(value, (tuple, list)) else ():
        if type(handler_of(part)) is Varying if type(part) is Proxy else _holds_images(part):
            return True
    return False


def are_equal(first: Any, second: Any) -> bool:
    """Whether two samples, or parts of them, have the same types and values."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Mapping):
        return are_equal(list(first.items()), list(second.items()))
    if isinstance(first, tuple | list):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if isinstance(first, np.ndarray | torch.Tensor):
        alike = first.dtype == second.dtype and first.shape == second.shape
        return bool(alike and ((first == second) | (first != first) & (second != second)).all())
    return bool(first == second or (first != first and second != second))  # NaN equals nothing
