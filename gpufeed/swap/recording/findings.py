"""What a recording has shown: what was taken over, and at which lines of the user's code something was in the way."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpufeed.swap.inspecting import is_installed, on_class
from gpufeed.swap.recording.steps import Pixels

_NEEDS_PIXELS = "It needs the pixels, so their own library makes them there."
_DECODES_ONCE = " With cache=True, the file is decoded only once."
_KEPT = (
    "Your code keeps an image beyond its sample, or returns it as a Pillow image or inside an object of its own, so "
    "its own library makes it. Tuples, lists, dicts and dataclasses can hold recorded tensors."
)


@dataclass(eq=False)
class Findings:
    """What recorded batches have `taken` over, and the `blockers`. The dicts are sets that keep their order."""

    taken: set[str] = field(default_factory=set)
    blockers: dict[str, None] = field(default_factory=dict)
    #: The names of the recorded steps.
    steps: dict[str, None] = field(default_factory=dict)

    #: Whether any others have been merged in, as those of a batch are.
    has_merged: bool = False

    def merge(self, other: Findings) -> None:
        self.has_merged = True
        self.taken |= other.taken
        self.blockers |= other.blockers
        self.steps |= other.steps

    @property
    def accelerated(self) -> tuple[str, ...]:
        return tuple(name for name in ("decode", "transforms", "cache") if name in self.taken)


class Notes:
    """Puts each blocker into words, with the innermost line of the user's code that led to it."""

    def __init__(self, dataset: Any, caches: bool) -> None:
        self._dataset, self.caches = dataset, caches
        self._found: dict[str, str] = {}

    @property
    def blockers(self) -> dict[str, None]:
        return dict.fromkeys(self._found.values())

    def looked_at(self, pixels: Pixels) -> None:
        """Note that a recorded image is being made after all."""
        callers = {frame.f_code.co_name for frame in _frames()}
        if "_make_all_held" in callers:
            self.add(_KEPT)
        elif "stock_samples" in callers:
            decodes = pixels.source.layout == "jpeg" and not self.caches
            place = self._place()
            self._found[place] = place + _NEEDS_PIXELS + _DECODES_ONCE * decodes

    def add(self, reason: str) -> None:
        if reason not in self._found:
            self._found[reason] = self._place() + reason

    def _place(self) -> str:
        """The user's line that is running, or else the dataset's own `__getitem__`, or else nothing."""
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in _frames() if _is_users(frame)]
        code = getattr(on_class(self._dataset, "__getitem__"), "__code__", None)
        if code is not None and not is_installed(code.co_filename):
            places.append((code.co_filename, code.co_firstlineno))
        if not places:
            return ""
        file, line = places[0]
        text = linecache.getline(file, line).strip()
        return f"{file}:{line}" + (f": `{text if len(text) <= 70 else text[:67] + '...'}`. " if text else ". ")


def _frames() -> Iterator[Any]:
    """Those below the fetcher's, from the innermost."""
    frame: Any = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == "record" and _is_ours(frame)):
        yield frame
        frame = frame.f_back


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("gpufeed.")


def _is_users(frame: Any) -> bool:
    return not (_is_ours(frame) or is_installed(frame.f_code.co_filename))
