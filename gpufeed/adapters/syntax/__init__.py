"""Read a user's own code."""

from __future__ import annotations

from typing import Any

from gpufeed.adapters.opaque import Opaque, on_class, place_of
from gpufeed.adapters.translate import untranslated


def own_class(dataset: Any, length: int, stacker: Any) -> Any:
    raise Opaque(f"It has a `__getitem__` of its own{place_of(on_class(dataset, '__getitem__'))}.")


def unwrap(transform: Any, pixels: Any) -> Any:
    raise untranslated(transform)
