"""What a run has shown: what was taken over, and at which lines of the user's code something was in the way."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpufeed.swap.inspecting import is_installed, on_class
from gpufeed.swap.lazy.values import Value

_DECODES = (
    "It needs the pixels, so Pillow decodes the file there. To have that taken over, leave the image to a transform: "
    "`.size`, `.mode`, `.convert` and `.resize` need no pixels. Or give the loader cache=True, to decode it once."
)
_TRANSFORMS = (
    "It needs the transform's result, so the transform runs as it is. Move this before the transform, or into your "
    "loop. Only casts, `/ 255` and changes of axes can follow a transform that is taken over."
)


@dataclass(eq=False)
class Findings:
    taken: set[str] = field(default_factory=set)
    blockers: dict[str, None] = field(default_factory=dict)

    def merge(self, other: Findings) -> None:
        self.taken |= other.taken
        self.blockers |= other.blockers

    @property
    def accelerated(self) -> tuple[str, ...]:
        return tuple(name for name in ("decode", "transforms", "cache") if name in self.taken)


class Notes:
    """Puts each blocker into words, with the innermost line of the user's code that led to it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        #: By their reasons. A later step of a Compose is a better witness for one than an earlier step.
        self._found: dict[str, str] = {}
        #: Whether an opener was called whose results can be kept.
        self.opens = False

    @property
    def blockers(self) -> dict[str, None]:
        return dict.fromkeys(self._found.values())

    def looked_at(self, value: Value) -> None:
        if value.traced.steps or value.source.encoded:
            for frame in _frames():
                if frame.f_code.co_name in ("_for_real", "_settle_kept", "_detached"):  # these give their own reason
                    return
                if _is_users(frame):
                    place = _place(frame.f_code.co_filename, frame.f_lineno)
                    self._found[place] = f"{place}. {_TRANSFORMS if value.traced.steps else _DECODES}"
                    return

    def add(self, reason: str, about: Any = None) -> None:
        calling = ((frame.f_code.co_filename, frame.f_lineno) for frame in _frames() if _is_users(frame))
        found = (about is not None and self._built(type(about).__name__)) or next(calling, None) or self._defined()
        self._found[reason] = f"{_place(*found)}. {reason}" if found else reason

    def _defined(self) -> tuple[str, int] | None:
        """The dataset's `__getitem__` or, for a library's dataset, the line that builds it."""
        code = getattr(on_class(self._dataset, "__getitem__"), "__code__", None)
        if code is not None and not is_installed(code.co_filename):
            return code.co_filename, code.co_firstlineno
        return self._built(type(self._dataset).__name__)

    def _built(self, name: str) -> tuple[str, int] | None:
        """The line that calls this class, if only one does in the nearest of the user's files that has any."""
        frame: Any = sys._getframe()
        while frame is not None:
            if _is_users(frame):
                lines = enumerate(linecache.getlines(file := frame.f_code.co_filename), 1)
                if found := [number for number, line in lines if re.match(rf"(?!\s*class )[^#]*\b{name}\(", line)]:
                    return (file, found[0]) if len(found) == 1 else None
            frame = frame.f_back
        return None


def _frames() -> Iterator[Any]:
    """Those of the dataset's code, from the innermost."""
    frame: Any = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == "samples" and _is_ours(frame)):
        yield frame
        frame = frame.f_back


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").startswith("gpufeed.")


def _is_users(frame: Any) -> bool:
    return not (_is_ours(frame) or is_installed(frame.f_code.co_filename))


def _place(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f": `{text if len(text) <= 70 else text[:67] + '...'}`" if text else "")
