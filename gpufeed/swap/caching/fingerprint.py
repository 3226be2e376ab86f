"""Tell whether a dataset is still what it was: the same transforms, indices, settings and code."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import sys
import types
from multiprocessing import sharedctypes
from typing import Any

import numpy as np
import torch
import xxhash

from gpufeed.base import generators
from gpufeed.swap.inspecting import is_installed, on_class, package_of

#: Of a larger array, only this many rows are read. `cache=True` declares the data itself constant.
_ROWS, _LARGE_BYTES = 64, 2**26
_BY_VALUE = ("collections", "pathlib", "datetime", "decimal", "fractions", "re", "numpy", "pandas")


def fingerprint(dataset: Any) -> dict[str, bytes]:
    """A digest of each of the dataset's attributes and all that it leads to, under its name for messages."""
    own = {f"`{name}`": value for name, value in _fields(dataset).items()}
    items = {"its items": dataset} if isinstance(dataset, list | tuple) else {}
    return {name: _digest(value, dataset) for name, value in {**own, **items, "its class": type(dataset)}.items()}


def _digest(value: Any, dataset: Any) -> bytes:
    """Hash a value and all that it leads to, except the dataset itself."""
    digest = hashlib.sha1(usedforsecurity=False)
    try:
        _Describer(types.SimpleNamespace(write=digest.update), dataset).dump(value)
    except Exception:  # it is nested too deeply, or a library refuses
        digest.update(str(id(value)).encode())
    return digest.digest()


class _Describer(pickle.Pickler):
    """A pickler whose output only describes objects, and is hashed and never loaded.

    Pickling walks millions of records quickly. This runs none of the user's code.
    """

    def __init__(self, file: Any, dataset: Any) -> None:
        super().__init__(file, 5)
        self._dataset = dataset

    def reducer_override(self, thing: Any) -> Any:
        """Pickle plain values as usual, and any other object as its class's name and its parts."""
        kind = type(thing)
        package = package_of(kind)
        if package == "pandas" and any(base.__name__ == "ArrowExtensionArray" for base in kind.__mro__):
            return str, (kind.__qualname__,), (_arrow_parts(thing.__arrow_array__()),)
        if thing is str or (package in _BY_VALUE and not issubclass(kind, generators.Generator | np.ndarray)):
            return NotImplemented
        if kind is np.ndarray and thing.nbytes <= _LARGE_BYTES:
            return NotImplemented
        # The parts are given as its state, which is written once the thing is known, so that cycles end.
        return str, (kind.__qualname__,), None if thing is self._dataset else (_parts(thing),)


def _parts(thing: Any) -> Any:
    """What describes an object: its values, its attributes or its code, or failing those its identity."""
    kind = type(thing)
    if issubclass(kind, np.ndarray | torch.Tensor):
        return _array_parts(thing)
    if issubclass(kind, generators.Generator):
        return None  # its state moves on by itself
    if kind is types.FunctionType:
        code = thing.__code__
        return code.co_filename, hash(code), list(generators.used_by(thing))
    if kind is types.MethodType:
        return thing.__func__, thing.__self__
    if issubclass(kind, functools.partial):
        return thing.func, thing.args, thing.keywords
    if issubclass(kind, type):
        file = getattr(sys.modules.get(thing.__module__), "__file__", None)
        own = thing.__module__ == "__main__" or (file and not is_installed(file))
        members = {name: part for name, part in vars(thing).items() if name[:2] != "__" or callable(part)}
        return (members, thing.__bases__) if own else (thing.__module__, thing.__qualname__)
    if issubclass(kind, sharedctypes.SynchronizedBase):  # as where the loop tells the workers its epoch
        return bytes(thing.get_obj())
    if any(package_of(base) == "_ctypes" for base in kind.__mro__):
        return bytes(thing)
    if kind is types.ModuleType or package_of(kind) in sys.stdlib_module_names:
        return _fields(thing) if kind.__name__.endswith("Namespace") else id(thing)
    items = list(thing.items()) if issubclass(kind, dict) else list(thing) if issubclass(kind, list | tuple) else None
    return kind, items, _fields(thing) or (items is None and not hasattr(thing, "__dict__") and id(thing))


def _arrow_parts(column: Any) -> Any:
    """A hash of each buffer of an Arrow column, in which pandas keeps text.

    To pickle such a column, pandas makes a new one, which would count as a change.
    """
    return [
        (chunk.offset, len(chunk), [xxhash.xxh3_64_intdigest(buffer) for buffer in chunk.buffers() if buffer])
        for chunk in column.chunks
    ]


def _array_parts(array: Any) -> Any:
    """What describes an array: its values or, if it is large, its identity and a sample of them."""
    if array.nbytes > _LARGE_BYTES:
        return id(array), tuple(array.shape), _corner(array[:: -(-len(array) // _ROWS)]).tolist()
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    return str(array.dtype), tuple(array.shape), array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _corner(rows: Any) -> Any:
    return rows[(slice(None), *[slice(2)] * (rows.ndim - 1))]


def _fields(thing: Any) -> dict[str, Any]:
    """An object's attributes, with those in slots, read without running any of its code."""
    fields = {}
    for name in (name for base in type(thing).__mro__ for name in vars(base).get("__slots__", ())):
        with contextlib.suppress(AttributeError):
            fields[name] = on_class(thing, name).__get__(thing)
    with contextlib.suppress(AttributeError):
        fields |= object.__getattribute__(thing, "__dict__")
    return fields
