"""What traced code may call for real, if it is to run in our threads and ahead of the loop.

All of it is quick, draws nothing, and changes nothing. Code that uses anything else runs where torch would run it.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import io
import itertools
import pathlib
import re
import sys
import types
from typing import Any

import numpy as np
import torch

from gpufeed.swap.inspecting import origin, package_of
from gpufeed.swap.pure.openers import is_rgb_loader
from gpufeed.swap.tracing import arrays, images

UNKNOWN = "It is not among the operations that are known to draw nothing and to change nothing."


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FUNCTIONS = {
    "builtins": "bool bytes float int pow str",
    "os": "fspath",
    "os.path": "abspath basename dirname expanduser join normpath relpath split splitext",
    "pathlib": "Path PurePath",
    "io": "BytesIO",
    "math": "ceil cos exp floor isnan log log10 log1p log2 radians sin sqrt",
    "re": "findall fullmatch match search split sub",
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
READING_METHODS = _words("exists is_file read read_text readline readlines")
#: Methods of the types that `is_data` admits.
METHODS = READING_METHODS | _words(
    "all any argmax as_posix astype bool clone copy count decode detach double encode endswith fillna find flatten "
    "float format get group groups half index int isdigit item items join joinpath keys long lower lstrip max mean min "
    "numpy partition relative_to removeprefix removesuffix replace reshape rfind rpartition rsplit rstrip size split "
    "squeeze startswith strip sum to to_dict to_numpy tolist type unsqueeze upper values view with_name with_suffix "
    "zfill capitalize clamp clip isalpha isnumeric ravel round splitlines title transpose"
)
#: These read files, in one thread. That is allowed only beside an opener whose decoding no other way takes over.
_READERS = {"builtins": "open", "os.path": "exists isfile", "json": "load"}
#: Methods that change their object, which has to be one that the function has made itself.
CHANGES = _words("append extend insert update add pop sort fill_ scatter_")
#: Functions and methods whose result is such an object. A tensor's `float()` is none, as it may give the tensor itself.
MAKERS = _words(
    "split tolist to_dict zeros ones full zeros_like tensor array copy clone astype OrderedDict BytesIO loads "
    "literal_eval findall readlines"
)
WRITING_KEYWORDS = _words("out inplace copy key")

#: The code gets values of these types as they are, as nothing that it can do to them matters.
SIMPLE = frozenset({bool, int, float, complex, str, bytes, range, type(None), type(...)})
IMMUTABLE = (np.number, np.bool_, np.str_, np.dtype, torch.dtype, torch.device, torch.Size, enum.Enum)
_ARRAYS = (np.ndarray, np.memmap, torch.Tensor)
_DICTS = (dict, collections.OrderedDict)
_DATA = {*_ARRAYS, *_DICTS, list, tuple, set, frozenset, bytearray, re.Pattern, re.Match}
_FULL_NAMES: dict[str, list[str]] = {}
for _name in {**arrays.PATTERNS, **images.PATTERNS, **images.OPENERS}:
    _FULL_NAMES.setdefault(_name.rpartition(".")[2], []).append(_name)


def pattern_name(function: Any) -> str | None:
    """The name of a function's pattern, or None. A function is known by its identity, and not by its spelling."""
    if is_rgb_loader(function):
        return "rgb_loader"
    dispatcher = type(function).__module__ == "numpy"
    if not dispatcher and not isinstance(function, types.FunctionType | types.BuiltinFunctionType | type):
        return None
    for name in _FULL_NAMES.get(getattr(function, "__name__", ""), ()):
        module, _, short = name.rpartition(".")
        # Some packages replace Image.open or cv2.imread with a function of their own.
        patched = origin(function) and origin(function).partition(".")[0] != module.partition(".")[0]
        if getattr(sys.modules.get(module), short, None) is function and not patched:
            return name
    return None


def is_allowed(function: Any) -> bool:
    """Whether it is on the list, or is the class of a NumPy number or of one of Python's exceptions."""
    if isinstance(function, type):
        raised = issubclass(function, Exception) and function.__module__ == "builtins"
        if raised or issubclass(function, np.generic):
            return True
    return id(function) in _functions(tuple(filter(sys.modules.__contains__, _FUNCTIONS)))


def is_named_tuple(kind: Any) -> bool:
    """Whether it is such a class, and making one or reading its fields runs nobody's code."""
    if not isinstance(kind, type) or kind.__bases__ != (tuple,) or not hasattr(kind, "_fields"):
        return False
    return all(name.startswith("_") or name in kind._fields for name in vars(kind)) and "__getitem__" not in vars(kind)


def reads_files(function: Any) -> bool:
    """Whether it is one of the functions that read or look at files."""
    named = ((module, name) for module, names in _READERS.items() for name in _words(names))
    return any(getattr(sys.modules.get(module), name, None) is function for module, name in named)


@functools.cache
def _functions(modules: tuple[str, ...]) -> dict[int, Any]:
    found = (getattr(sys.modules[module], name, None) for module in modules for name in _words(_FUNCTIONS[module]))
    return {id(function): function for function in found if function is not None}


def is_data(value: Any) -> bool:
    """Whether it is of a type whose METHODS are meant, and no object with attributes of the user's choosing."""
    kind: Any = type(value)
    return _is_data(kind)


@functools.lru_cache(256)
def _is_data(kind: type) -> bool:
    of_a_library = package_of(kind) == "pandas" or issubclass(kind, pathlib.PurePath | io.IOBase)
    return kind in _DATA or of_a_library or is_named_tuple(kind)


def may_be_an_image(value: Any) -> bool:
    return type(value) in _ARRAYS and value.ndim >= 2


def copied(value: Any, but_images: bool = False) -> Any:
    """A copy of stored data as it is now, so that the loop can go on to edit the original. Memory maps are shared."""
    kind = type(value)
    if kind in (np.ndarray, torch.Tensor):
        return value if but_images and value.ndim >= 2 else value.copy() if kind is np.ndarray else value.clone()
    if kind in (list, tuple):
        return value[:] if _are_immutable(value) else kind([_copied_item(part, but_images) for part in value])
    if kind in _DICTS:
        simple = SIMPLE.issuperset(map(type, value.values()))
        return value.copy() if simple else kind((key, _copied_item(part, but_images)) for key, part in value.items())
    return value.copy() if kind in (set, bytearray) or kind.__name__ in ("DataFrame", "Series") else value


def _copied_item(value: Any, but_images: bool) -> Any:
    """A copy of one item of stored data, which may be a record such as a dataclass."""
    if isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__dataclass_fields__"):
        return copy.copy(value)
    return copied(value, but_images)


def _are_immutable(items: Any) -> bool:
    """Whether none of the items can change.

    It looks at a level at a time, as a list may hold millions of pairs of a path and a label.
    """
    kinds = {kind for kind in set(map(type, items)) - SIMPLE if not issubclass(kind, (*IMMUTABLE, pathlib.PurePath))}
    if kinds == {tuple}:
        return _are_immutable(list(itertools.chain.from_iterable(item for item in items if type(item) is tuple)))
    return not kinds
