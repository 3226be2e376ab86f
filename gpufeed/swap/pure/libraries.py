"""Check that the image libraries are as we know them. Our steps stand for their code, which then never runs."""

from __future__ import annotations

import functools
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpufeed.base import private
from gpufeed.swap.inspecting import NotRecognised, origin, place_of

#: The modules whose code our steps replace, with their submodules.
_MODULES = {
    "PIL": (
        *("PIL.Image", "PIL.ImageOps", "PIL.ImageEnhance", "PIL.ImageFilter"),
        *("PIL.ImageFile", "PIL.JpegImagePlugin", "PIL.PngImagePlugin"),
    ),
    "torchvision": ("torchvision.transforms", "torchvision.datasets.folder"),
    "albumentations": ("albumentations.augmentations", "albumentations.core", "albumentations.pytorch"),
    "timm": ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing"),
}
#: How the versions start whose random steps have been compared with ours.
_TESTED = {"torchvision": ("0.26.", "0.27.", "0.28.", "0.29."), "albumentations": ("2.0.8",), "timm": ("1.0.",)}
#: The functions from which those steps draw.
_DRAWING = {
    "torch": ("rand", "randint", "randn", "randperm", "multinomial", "empty"),
    "random": ("random", "uniform", "randint", "choice", "gauss"),
    "numpy.random": ("choice",),
}
#: The packages from which these libraries take functions. gpufeed's own hooks change no result.
_TRUSTED = {
    *(*_MODULES, "torch", "numpy", "cv2", "scipy", "albucore", "pydantic", "pydantic_core", "typing_extensions"),
    *("annotated_types", "defusedxml", "huggingface_hub", "gpufeed", *(sys.stdlib_module_names - {"unittest"})),
}
#: By module: its namespaces and those of its classes, and what they held when they were last found unpatched.
_unpatched: dict[str, tuple[list[Any], list[Any]]] = {}
_unpatched_collation: list[Any] = []


def require_as_known(libraries: Iterable[str], draws: bool) -> None:
    """Refuse patched libraries and, if the steps are random, versions whose distributions may be others."""
    for library in libraries:
        for name in _loaded_modules(library, len(sys.modules)):
            _require_unpatched(name)
        if draws and library in _TESTED:
            version = sys.modules[library].__version__
            if not version.startswith(_TESTED[library]):
                raise NotRecognised(f"gpufeed has not been compared with the random steps of {library} {version}.")
    for module, names in _DRAWING.items() if draws else ():
        for name in names:
            if _is_foreign(function := getattr(sys.modules.get(module), name, None)):
                raise NotRecognised(f"`{module}.{name}` was replaced{place_of(function)}, so the library has to draw.")


def require_default_collate() -> None:
    """Refuse a `default_collate` that has been taught to treat numbers, arrays or tensors in another way."""
    functions = private.collate_functions()
    if list(functions.items()) == _unpatched_collation:
        return
    for kind, function in functions.items():
        basic = isinstance(kind, tuple) or kind.__module__ in ("builtins", "torch", "numpy")
        if basic and not origin(function).startswith("torch."):
            raise NotRecognised(f"torch's `default_collate_fn_map` has a new entry{place_of(function)}. Remove it.")
    _unpatched_collation[:] = functions.items()


@functools.lru_cache(len(_MODULES))
def _loaded_modules(library: str, module_count: int) -> list[str]:
    """The library's imported modules that our steps replace. A new `module_count` makes it look again."""
    prefixes = tuple(f"{name}." for name in _MODULES[library])
    return [name for name in list(sys.modules) if f"{name}.".startswith(prefixes)]


def _require_unpatched(module: str) -> None:
    """Refuse a module in which a function or a method comes from outside the libraries."""
    namespaces, before = _unpatched.get(module, ([], []))
    now = _values(namespaces)
    if namespaces and len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    owners = dict(_owners(module))
    for owner, namespace in owners.items():
        for name, member in list(namespace.items()):
            # Several packages replace `Image.open`, which matters only where files are opened.
            replaced = _is_foreign(member) or _is_another(member, module, f"{owner}.{name}"[len(module) + 1 :])
            if replaced and (owner, name) != ("PIL.Image", "open"):
                place = place_of(getattr(member, "__func__", member))
                raise NotRecognised(f"`{owner}.{name}` was replaced{place}, so the library's code has to run.")
    _unpatched[module] = list(owners.values()), _values(owners.values())


def _values(namespaces: Iterable[Any]) -> list[Any]:
    values: list[Any] = []
    for namespace in namespaces:
        values += namespace.values()
    return values


def _owners(module: str) -> Iterator[tuple[str, Any]]:
    """The names and namespaces of a module and of the classes that it defines."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    yield module, members
    for name, member in list(members.items()):
        if isinstance(member, type) and member.__module__ == module:
            yield f"{module}.{name}", vars(member)


def _is_another(member: Any, module: str, name: str) -> bool:
    """Whether the module defines a function of this qualified name, in whose place stands one of another name."""
    function = getattr(member, "__func__", member) if isinstance(member, staticmethod | classmethod) else member
    if not isinstance(function, types.FunctionType) or function.__qualname__ == name:
        return False
    if "<locals>" in function.__qualname__:  # a library's wrapper round its own function
        return False
    text = "".join(linecache.getlines(getattr(sys.modules[module], "__file__", None) or ""))
    owner, _, own_name = name.rpartition(".")
    if not owner:
        return f"\ndef {name}(" in text
    body = re.search(rf"^class {re.escape(owner)}\b.*?(?=^[^\s)#]|\Z)", text, re.MULTILINE | re.DOTALL)
    return body is not None and f"\n    def {own_name}(" in body[0]


def _is_foreign(member: Any) -> bool:
    """Whether it can be called, and comes from outside the libraries: a user's function, a partial or a mock."""
    if isinstance(member, staticmethod | classmethod | types.MethodType):
        member = member.__func__
    if isinstance(member, functools.partial | functools.partialmethod):
        return True
    if isinstance(member, type) or not callable(member):
        return False
    is_cython = type(member).__name__ == "cython_function_or_method"  # whose class has no module of its own
    source = origin(member) or str((member if is_cython else type(member)).__module__)
    return source.partition(".")[0] not in _TRUSTED and not source.startswith("namedtuple_")
