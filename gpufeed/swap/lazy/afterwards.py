"""Casts and changes of axes that no backend has a form for. They are noted, and torch does them to the made image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.values import TracedImage

_AXES = {"permute", "transpose", "swapaxes", "movedim", "moveaxis", "unsqueeze", "squeeze", "flatten", "__getitem__"}
_CASTS = {"double", "float", "half", "bfloat16", "long", "to", "type", "contiguous", "clone", "detach", "cpu"}


class Method(NamedTuple):
    """A call of a tensor's method."""

    name: str
    given: tuple[Any, ...]
    named: dict[str, Any]


def applied(methods: Sequence[Method], image: torch.Tensor) -> torch.Tensor:
    for name, given, named in methods:
        if name != "cpu" and not _goes_to_the_cpu(given, named):  # it was there already, as the user's code saw it
            image = getattr(image, name)(*given, **named)
    return image


def _goes_to_the_cpu(given: tuple[Any, ...], named: dict[str, Any]) -> bool:
    return [str(part) for part in (*given, *named.values())] == ["cpu"]


def example_after(methods: Sequence[Method], traced: TracedImage) -> torch.Tensor:
    """What they make of a small image, or NotRecognised if the last is not one of those that can wait."""
    name, given, named = methods[-1]
    keys = (given[0] if type(given[0]) is tuple else given) if name == "__getitem__" else ()
    arguments = (*given, *named.values())
    moves = any(isinstance(one, str | torch.device) or type(one).__name__ == "tensortype" for one in arguments)
    if name not in _AXES | _CASTS or (moves and not _goes_to_the_cpu(given, named)):
        raise NotRecognised
    if (traced.tv_type and name in _CASTS) or any(key not in (None, ..., 0, slice(None)) for key in keys):
        raise NotRecognised
    sides = [traced.channels if axis == "C" else 2 for axis in traced.axes]
    try:
        before = applied(methods[:-1], torch.empty(sides, dtype=traced.dtype, device="cpu"))
        after = applied(methods[-1:], before)
    except RuntimeError:
        raise NotRecognised from None
    # Floats that differ from the library's in their last bits may be cut down to another whole number.
    if not getattr(after, "is_cpu", False) or (before.is_floating_point() and not after.is_floating_point()):
        raise NotRecognised
    return after
