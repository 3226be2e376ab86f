"""The list of other libraries' functions that hand out lazy values, or that a run has to know about."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from gpufeed.base.process import process
from gpufeed.swap.inspecting import origin
from gpufeed.swap.lazy import kept, pillow
from gpufeed.swap.lazy.arrays import TENSOR_MAKERS
from gpufeed.swap.lazy.hooks import Hook, Hooks, running
from gpufeed.swap.lazy.run import LazyRun
from gpufeed.swap.lazy.tensors import making_tensor
from gpufeed.swap.lazy.transforms import call_transform
from gpufeed.swap.translate import transform_classes

_latest: tuple[int, Hooks] | None = None


def hooks() -> Hooks:
    """For the libraries that have been imported by now."""
    global _latest
    with process.setting_up, running(None):
        if _latest is None or (_latest[0] != len(sys.modules) and not _latest[1].users):
            _latest = len(sys.modules), Hooks(list(_hooks()))
        return _latest[1]


def _hooks() -> Iterator[Hook]:
    for kind in dict.fromkeys(map(_caller, transform_classes())):
        yield Hook.of(kind, "__call__", call_transform)
    if origin(Image.open) == "PIL.Image.open":  # some packages put their own in its place
        yield Hook.of(Image, "open", pillow.open_image)
    yield Hook.of(ImageOps, "exif_transpose", pillow.exif_transpose)
    if column := getattr(sys.modules.get("datasets.features.image"), "Image", None):
        yield Hook.of(column, "decode_example", pillow.decode_example)
    if hasattr(cv2 := sys.modules.get("cv2"), "imread"):
        yield Hook.of(cv2, "imread", kept.imread)
    if hasattr(functional := sys.modules.get("torchvision.transforms.functional"), "to_tensor"):
        yield Hook.of(functional, "to_tensor", making_tensor("torchvision.transforms.functional.to_tensor"))
    for name in TENSOR_MAKERS if "albumentations" in sys.modules else ():
        yield Hook.of(torch, name, making_tensor(f"torch.{name}"))
    for module in (torch, torch.random):
        yield from _seeding("torch", module, "manual_seed", "get_rng_state", "set_rng_state")
    if "timm" in sys.modules:  # it alone draws from these
        yield from _seeding("python", random, "seed", "getstate", "setstate")
        yield from _seeding("numpy", np.random, "seed", "get_state", "set_state")


def _caller(kind: type) -> type:
    """The class whose `__call__` it runs, or else the one just below torch's Module."""
    own = [base for base in kind.__mro__ if base not in torch.nn.Module.__mro__]
    return next((base for base in own if "__call__" in vars(base)), own[-1])


def _seeding(generator: str, module: Any, *names: str) -> Iterator[Hook]:
    return (Hook.of(module, name, functools.partial(_seeds, generator)) for name in names)


def _seeds(generator: str, run: LazyRun, original: Callable[..., Any], *given: Any, **named: Any) -> Any:
    run.seeded.add(generator)
    return original(*given, **named)
