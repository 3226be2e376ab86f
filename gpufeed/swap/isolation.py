"""A copy of a dataset that can be run without changing the original, as a worker's copy can."""

from __future__ import annotations

import collections
import copy
import enum
import sys
import types
from typing import Any, Generic

import numpy as np
import torch

from gpufeed.base import generators
from gpufeed.swap.inspecting import is_installed, is_written_in_python
from gpufeed.swap.translate import library_of

#: The items of a longer container, and the values of a larger array, are shared.
_FEW, _SMALL_BYTES = 256, 2**20


def isolated_copy(value: Any, made: dict[int, Any] | None = None) -> Any:
    """Copy the user's objects, their generators and their small containers. All else is shared, as a database is."""
    made, kind = {} if made is None else made, type(value)
    if id(value) in made:
        return made[id(value)]
    if kind is types.MethodType:
        return types.MethodType(value.__func__, isolated_copy(value.__self__, made))
    if kind is tuple and len(value) <= _FEW:
        return tuple(isolated_copy(part, made) for part in value)
    if kind is np.ndarray or (kind is torch.Tensor and value.layout == torch.strided and not value.requires_grad):
        small = value.nbytes <= _SMALL_BYTES
        new = made[id(value)] = value if not small else value.copy("K") if kind is np.ndarray else value.clone()
    elif issubclass(kind, generators.Generator) and kind.__name__ != "SystemRandom":
        new = made[id(value)] = copy.deepcopy(value)
    elif kind.__module__ in ("builtins", "collections") and issubclass(kind, list | dict | set | collections.deque):
        new = made[id(value)] = copy.copy(value)
        if len(new) <= _FEW and kind is not set:
            for key in list(new) if isinstance(new, dict) else range(len(new)):
                new[key] = isolated_copy(new[key], made)
    elif _is_plain_object(value):
        # What the original frees when it goes is not the copy's to free.
        careful = type(kind.__name__, (kind,), {"__del__": lambda self: None}) if hasattr(kind, "__del__") else kind
        new = made[id(value)] = object.__new__(careful)
        new.__dict__.update({name: isolated_copy(part, made) for name, part in vars(value).items()})
    else:
        return value
    return new


def _is_plain_object(value: Any) -> bool:
    """Whether an object is nothing but its attributes, and is the user's, a dataset or a transform."""
    kind = type(value)
    own_bases = (base for base in kind.__mro__ if base not in (object, Generic))
    if any(not is_written_in_python(base) or vars(base).get("__slots__") for base in own_bases):
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    own = issubclass(kind, torch.utils.data.Dataset) or library_of(value) or not is_installed(file)
    # An object without attributes, like the member of an Enum, is known by its identity.
    return bool(own and getattr(value, "__dict__", None)) and not issubclass(kind, type | enum.Enum)
