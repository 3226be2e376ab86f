"""Other libraries' transforms as ours, where the results are the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from gpufeed.errors import ConfigError
from gpufeed.swap.opaque import Opaque, on_class, origin, place_of, require_unpatched
from gpufeed.swap.translate import albumentations, forms, vision
from gpufeed.swap.values import TracedImage

#: Follows a user's own object that is called with an image, or raises Opaque.
Unwrap = Callable[[Any, TracedImage], TracedImage]

_ENTRY_POINTS = ("__call__", "forward", "transform", "make_params", "apply")


def library_of(transform: Any) -> str | None:
    """The library whose own class this is an instance of. A user's subclass belongs to none."""
    module = type(transform).__module__
    if module.startswith("torchvision.transforms.") or type(transform) in (torch.nn.Sequential, torch.nn.Identity):
        return "torchvision"
    return "albumentations" if module.startswith("albumentations.") else None


def require_as_shipped(transform: Any) -> None:
    require_unpatched(transform)
    hooks = getattr(transform, "__dict__", {})
    if hooks.get("_forward_hooks") or hooks.get("_forward_pre_hooks"):
        raise Opaque(f"The transform {type(transform).__name__} has a hook. Remove it.")
    for name in _ENTRY_POINTS if library_of(transform) else ():
        method = on_class(transform, name)
        if method is not None and not origin(method).startswith(
            ("torch.", "torchvision.", "albumentations.", "albucore.")
        ):
            raise Opaque(f"{type(transform).__name__}.{name} was replaced{place_of(method)}. Remove the patch.")


def translate(transform: Any, value: Any, unwrap: Unwrap) -> TracedImage:
    """The image after `transform(value)`."""
    pixels, name = forms.as_pixels(value), type(transform).__name__
    require_as_shipped(transform)
    again = functools.partial(translate, unwrap=unwrap)
    if library_of(transform) is None:
        return unwrap(transform, pixels)
    if type(transform) is torch.nn.Sequential:
        return functools.reduce(lambda so_far, step: again(step, so_far), transform, pixels)
    if library_of(transform) == "albumentations":
        raise Opaque(f"albumentations' {name} is called without `image=`, which it refuses.")
    if name in vision.NEED_MORE:
        raise Opaque(f"The transform {name} needs {vision.NEED_MORE[name]}. Use gpufeed's own, in a Pipeline.")
    if name not in vision.TABLE:
        raise untranslated(transform)
    try:
        return vision.TABLE[name](transform, pixels, again)
    except (ConfigError, AttributeError, TypeError) as error:
        raise Opaque(f"The transform {name} has arguments that gpufeed does not translate. {error}") from None


def translate_by_keyword(transform: Any, pixels: TracedImage, forced: bool = False) -> TracedImage:
    """The image in `transform(image=pixels)`, for albumentations. `forced` applies it whatever its `p`."""
    name = type(transform).__name__
    if library_of(transform) != "albumentations" or name not in albumentations.TABLE:
        raise untranslated(transform)
    require_as_shipped(transform)
    try:
        return albumentations.apply(transform, pixels, translate_by_keyword, forced)
    except (ConfigError, AttributeError, TypeError) as error:
        raise Opaque(f"The transform {name} has arguments that gpufeed does not translate. {error}") from None


def untranslated(transform: Any) -> Opaque:
    inner = getattr(transform, "lambd", transform)
    name = getattr(transform, "__name__", type(transform).__name__)
    place = "" if inner is transform and library_of(transform) else place_of(inner)
    return Opaque(
        f"The transform {name}{place} has no translation. Replace it, or keep it in the dataset and give the steps "
        "after it to Pipeline(dataset, transforms)."
    )
