"""The hooks for all the libraries that have been imported, unless the user's code has patched what they would skip."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from gpufeed.base.process import process
from gpufeed.swap.recording import albumentations, images, opencv, openers, pillow, tensors, vision
from gpufeed.swap.recording.hooks import Hook, Hooks, recording_in

_LIBRARIES = {"PIL", "numpy", "torch", "torchvision", "albumentations", "albucore", "cv2", "gpufeed", "scipy"}
_LIBRARIES |= {"pydantic", "pydantic_core", "typing_extensions", "defusedxml", *sys.stdlib_module_names} - {"unittest"}
#: The file that `Image.open` gives is all that we look at, so anybody may replace that.
_FREE = ("open",)


class Intercepts:
    """The hooks for the libraries as they were at one moment.

    Attributes:
        patched: The name of a function that somebody has replaced, if any. Only files are then kept.
    """

    def __init__(self) -> None:
        self._modules = len(sys.modules)
        owners = [*pillow.BYPASSED, *vision.bypassed(), *albumentations.bypassed()]
        self._spaces = [owner if isinstance(owner, dict) else vars(owner) for owner in owners]
        self.patched = next(_patches(owners), None)
        hooks = [*openers.hooks()]
        if self.patched is None:
            hooks += [*pillow.hooks(), *vision.hooks(), *opencv.hooks(), *albumentations.hooks()]
        self.hooks = Hooks([hook for hook in hooks if _is_as_shipped(hook)], [images.MISSING_PIXELS, tensors.REAL_DATA])
        self._seen = [list(space.values()) for space in self._spaces]

    @property
    def are_current(self) -> bool:
        """Whether no module has been imported, and no function replaced, since it was made."""
        pairs = zip(self._spaces, self._seen, strict=True)
        same = (len(space) == len(seen) and all(map(operator.is_, space.values(), seen)) for space, seen in pairs)
        return self._modules == len(sys.modules) and all(same)


_latest: Intercepts | None = None


def intercepts() -> Intercepts:
    """The hooks for the libraries as they are now. They are made again only if something has changed."""
    global _latest
    with process.setting_up, recording_in(None):
        if _latest is None or not (_latest.hooks.users or _latest.are_current):
            _latest = Intercepts()
        return _latest


def _package(value: Any) -> str:
    """Where a function, a class or an object that is called comes from. `functools.wraps` cannot hide that."""
    while isinstance(value, staticmethod | classmethod | property | functools.partial | functools.partialmethod):
        value = getattr(value, "__func__", None) or getattr(value, "fget", None) or getattr(value, "func", None)
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0]
    kind = value if isinstance(value, type) else type(value) if callable(value) else object
    return str(kind.__module__).partition(".")[0]


def _patches(owners: list[Any]) -> Iterator[str]:
    """The names of the functions in `owners` that come from outside the libraries."""
    for owner in owners:
        for name, value in list((owner if isinstance(owner, dict) else vars(owner)).items()):
            # A kernel for a class of the user's own never gets a recorded image.
            own_kernel = isinstance(name, type) and _package(name) not in _LIBRARIES
            if name not in _FREE and not own_kernel and _package(value) not in _LIBRARIES:
                yield "a kernel of torchvision" if isinstance(owner, dict) else f"`{owner.__name__}.{name}`"


def _is_as_shipped(hook: Hook) -> bool:
    """Whether the function is its library's own of that name, and not another in its place."""
    if isinstance(hook.owner, dict):
        return _package(hook.original) in _LIBRARIES
    own = _package(hook.original) in _LIBRARIES | openers.LIBRARIES and not isinstance(hook.original, functools.partial)
    return own and getattr(hook.original, "__name__", None) == hook.name
