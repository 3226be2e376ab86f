"""The classes that torch's loaders take on once they are swapped."""

from __future__ import annotations

import functools
from typing import Any, SupportsIndex

from torch.utils import data

from gpufeed.loader import DataLoader

_STATE = ("state_dict", "load_state_dict")


class Swapped(DataLoader[Any]):
    """Like torch's loader, it has no state to save.

    Lightning would put one into checkpoints that plain `python` cannot resume, and accelerate would ask for it at
    every batch. The first tests for None, and the second for the attribute.
    """

    state_dict = load_state_dict = None  # type: ignore[assignment]
    #: The class that the script named.
    _named: type = data.DataLoader

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if value is None and name in _STATE:
            raise AttributeError(f"A swapped loader has no {name}, as torch's has none. Use gpufeed.DataLoader for it.")
        return value

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _blank, (self._named,), self.__getstate__()


def can_swap(cls: type) -> bool:
    """A subclass that makes its own iterators has no use for ours."""
    return not issubclass(cls, DataLoader) and cls._get_iterator is data.DataLoader._get_iterator  # type: ignore[attr-defined]


@functools.cache
def swapped_class(named: type) -> type:
    """It has the name and the methods of `named`, whose `super()` then leads to ours."""
    bases = (Swapped,) if named is data.DataLoader else (named, Swapped)
    module = __name__ if named is data.DataLoader else named.__module__
    return type(named.__name__, bases, {"__module__": module, "__qualname__": named.__qualname__, "_named": named})


def _blank(named: type) -> Any:
    return object.__new__(swapped_class(named))
