"""Know a transform by its settings. The user's code may edit one at any time, or build it anew for each sample."""

from __future__ import annotations

import contextlib
import enum
import types
from typing import Any

import numpy as np
import torch

from gpufeed.base import private
from gpufeed.swap.translate import library_of, steps_of
from gpufeed.swap.translate.albumentations import is_seeded

_ATOMS = {bool, int, float, str, type(None)}
#: Attributes that change by themselves, or that say nothing about a transform's result.
_UNSET = {"params", "random_generator", "py_random", *private.UNUSED_BY_TRANSFORMS}


class WatchedSteps:
    """A transform's steps as they are now. `keys` are equal for steps that translate alike."""

    def __init__(self, transform: Any) -> None:
        #: Each dict and list that it holds with a shallow copy, and each array with its values.
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []
        #: The attributes of albumentations' steps, which note their last draws there.
        self._noting: list[tuple[Any, Any]] = []
        self._keys: dict[int, Any] = {}
        self._transform, self.steps = transform, steps_of(transform)
        self._key(transform)
        self.keys = tuple(map(self._key, self.steps))

    @property
    def are_current(self) -> bool:
        """Far quicker than finding the keys again."""
        for own, copy in self._noting:
            copy["params"] = own.get("params")
        with contextlib.suppress(ValueError, RuntimeError):  # an array has been replaced
            return self._containers == self._copies and all(array.tolist() == old for array, old in self._arrays)
        return False

    def _key(self, value: Any) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is tuple:
            return tuple(map(self._key, value))
        if kind is list or issubclass(kind, dict):
            self._watch(value)
            return tuple(map(self._key, value if kind is list else value.items()))
        if kind in (np.ndarray, torch.Tensor):
            self._arrays.append((value, value.tolist()))
            return repr(value.tolist())
        if library_of(value):
            return self._keys.get(id(value)) or self._keys.setdefault(id(value), self._key_of_step(value))
        if issubclass(kind, type | types.FunctionType | torch.dtype | enum.Enum):
            return value
        return kind if callable(value) else repr(value)

    def _key_of_step(self, step: Any) -> Any:
        self._watch(own := vars(step))
        if "params" in own:
            self._noting.append((own, self._copies[-1]))
        seeded = "random_generator" in own and is_seeded(step)
        return type(step), seeded, *(self._key(own[name]) for name in own if name not in _UNSET)

    def _watch(self, container: Any) -> None:
        self._containers.append(container)
        self._copies.append(container.copy())
