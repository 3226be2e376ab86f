"""What the rest of a user's function may call and hold, if it is to run in our threads and ahead of the loop.

All of it is quick, draws nothing, and changes nothing. Code that uses anything else runs where torch would run it.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import itertools
import operator
import pathlib
import re
import sys
import types
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from gpufeed.swap.inspecting import NotRecognised, is_written_in_python, package_of
from gpufeed.swap.translate import library_of


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUNCTIONS = {
    "builtins": "abs all any bool bytes chr dict divmod enumerate float format frozenset int isinstance len list max "
    "min ord pow range repr reversed round set slice sorted str sum tuple zip",
    "os": "fspath",
    "os.path": "abspath basename dirname expanduser join normpath relpath split splitext",
    "pathlib": "Path PurePath",
    "io": "BytesIO",
    "math": "ceil cos exp floor isnan log log10 log1p log2 radians sin sqrt",
    "re": "findall fullmatch match search split sub",
    "ast": "literal_eval",
    "json": "loads",
    "collections": "OrderedDict",
    "numpy": "abs arange argmax array asarray clip concatenate cos exp expand_dims eye full hstack isnan log log1p max "
    "mean min nan_to_num ndarray ones reshape round sin sqrt squeeze stack sum vstack where zeros zeros_like",
    "torch": "DoubleTensor FloatTensor IntTensor LongTensor Tensor arange argmax as_tensor cat clamp eye from_numpy "
    "full is_tensor log ones squeeze stack tensor unsqueeze zeros zeros_like",
    "torch.nn.functional": "one_hot",
    "torchvision.io": "read_file",
    "pandas": "isna notna",
}
#: Methods of the types that `own_copy` admits.
METHODS = _words(
    "all any argmax as_posix astype bool clone copy count decode detach double encode endswith fillna find flatten "
    "float format get group groups half index int isdigit item items join joinpath keys long lower lstrip max mean min "
    "numpy partition relative_to removeprefix removesuffix replace reshape rfind rpartition rsplit rstrip size split "
    "squeeze startswith strip sum to to_dict to_numpy tolist type unsqueeze upper values view with_name with_suffix "
    "zfill capitalize clamp clip isalpha isnumeric ravel round splitlines title transpose"
)
#: These read files, in one thread. That is allowed only beside an opener whose decoding no other way takes over.
_READERS = {"builtins": "open", "os.path": "exists isfile", "json": "load"}
READING_METHODS = _words("exists is_file read read_text readline readlines")
#: Methods that change their object, which has to be one that the function has made itself.
CHANGES = _words("append extend insert update add pop sort fill_ scatter_")
#: Functions and methods whose result is such an object.
MAKERS = _words(
    "list dict set int float str len sorted split join tolist to_dict item zeros ones full zeros_like tensor array "
    "copy clone astype OrderedDict"
)

_ATOMS = (
    *(bool, int, float, complex, str, bytes, bytearray, range, type(None), np.generic, np.dtype, torch.dtype),
    *(enum.Enum, pathlib.PurePath, re.Pattern),
)
_ARRAYS = (np.ndarray, np.memmap, torch.Tensor)
_DICTS = (dict, collections.OrderedDict)
_LISTS = (list, tuple, set, frozenset)
#: What a dataclass or a named tuple defines.
_OF_RECORDS = {
    *("__init__", "__post_init__", "__new__", "__getnewargs__", "__repr__", "__eq__", "__hash__", "__setattr__"),
    *("__delattr__", "__replace__", "__getstate__", "__setstate__"),
}
_FEW, _DEEPEST = 64, 6


def is_allowed(function: Any) -> bool:
    """Whether it is on the list, or is the class of a NumPy number, a named tuple or one of Python's exceptions."""
    if isinstance(function, type):
        named = issubclass(function, tuple) and hasattr(function, "_fields") and _is_record(function)
        raised = issubclass(function, Exception) and function.__module__ == "builtins"
        if named or raised or issubclass(function, np.generic):
            return True
    return id(function) in _functions(tuple(filter(sys.modules.__contains__, _FUNCTIONS)))


def reads_files(function: Any) -> bool:
    named = ((module, name) for module, names in _READERS.items() for name in _words(names))
    return any(getattr(sys.modules.get(module), name, None) is function for module, name in named)


@functools.cache
def _functions(modules: tuple[str, ...]) -> dict[int, Any]:
    found = (getattr(sys.modules[module], name, None) for module in modules for name in _words(_FUNCTIONS[module]))
    return {id(function): function for function in found if function is not None}


def is_data(value: Any) -> bool:
    """Whether it is of a type whose METHODS are meant, and no object with attributes of the user's choosing."""
    return isinstance(value, _ATOMS) or type(value) in (*_ARRAYS, *_DICTS, *_LISTS) or _is_table(type(value))


def own_copy(value: Any) -> Any:
    """Stored data as it is now, so that the loop can go on to edit the original. Arrays are shared."""
    _require_plain([value], _DEEPEST)
    return _copied(value)


def _copied(value: Any) -> Any:
    if isinstance(value, _ATOMS) or type(value) in _ARRAYS or library_of(value):
        return value
    if _is_table(type(value)):
        return value.copy()
    if type(value) in (list, tuple) and len(value) <= _FEW:
        return type(value)(map(_copied, value))
    if type(value) in _DICTS and len(value) <= _FEW:
        return type(value)((key, _copied(part)) for key, part in value.items())
    return copy.copy(value)


def _require_plain(values: Collection[Any], depth: int) -> None:
    """A level at a time, as a list may hold millions of records."""
    kinds = set(map(type, values))
    for kind in kinds:
        if issubclass(kind, _ATOMS) or kind in _ARRAYS or _is_table(kind):
            continue
        alike: Any = values if len(kinds) == 1 else [value for value in values if type(value) is kind]
        if library_of(next(iter(alike))):
            continue
        if not depth or not (kind in (*_DICTS, *_LISTS) or _is_record(kind)):
            raise NotRecognised(f"It uses a {kind.__name__}, whose code may do anything.")
        if not issubclass(kind, _LISTS):
            alike = list(map(operator.methodcaller("values"), alike if kind in _DICTS else map(_fields, alike)))
        _require_plain(list(itertools.chain.from_iterable(alike)), depth - 1)


def _is_table(kind: type) -> bool:
    return package_of(kind) == "pandas" and kind.__name__ in ("DataFrame", "Series", "Index")


def _fields(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return vars(record)
    return {name: getattr(record, name, None) for name in record.__slots__}


def _is_record(kind: type) -> bool:
    """Whether reading a field of it, or calling one of the METHODS, runs nobody's code."""
    own = [base for base in kind.__mro__ if base not in (object, tuple, types.SimpleNamespace)]
    for name, member in itertools.chain.from_iterable(vars(base).items() for base in own):
        if isinstance(member, property | functools.cached_property):
            return False
        special = name.startswith("__") and name not in _OF_RECORDS
        if callable(member) and (special or name in METHODS | CHANGES | READING_METHODS):
            return False
    return all(map(is_written_in_python, own))
