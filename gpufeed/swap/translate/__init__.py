"""Other libraries' transforms as ours, where the results are the same."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpufeed.errors import ConfigError
from gpufeed.swap.inspecting import NotRecognised, on_class, origin, place_of, require_unpatched
from gpufeed.swap.translate import albumentations, forms, timm, vision
from gpufeed.swap.translate.choices import Translate
from gpufeed.swap.values import TracedImage

#: Follows a user's own object that is called with an image, or raises NotRecognised.
Unwrap = Callable[[Any, TracedImage], TracedImage]

_ENTRY_POINTS = ("__call__", "forward", "transform", "make_params", "apply")
_TABLES: dict[str | None, Any] = {
    "torchvision": vision.TABLE,
    "albumentations": albumentations.TABLE,
    "timm": timm.TABLE,
}
#: Where the classes of each table are found.
_MODULES: dict[str, Any] = {
    "torchvision.transforms": vision.TABLE,
    "torchvision.transforms.v2": vision.TABLE,
    "torchvision.transforms._presets": vision.TABLE,
    "albumentations": albumentations.TABLE,
    "albumentations.pytorch": albumentations.TABLE,
    **dict.fromkeys(["timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing"], timm.TABLE),
}


def library_of(transform: Any) -> str | None:
    """The library whose own class this is an instance of. A user's subclass belongs to none."""
    module = str(type(transform).__module__)  # Cython's metaclasses have a descriptor there
    if module.startswith("torchvision.transforms.") or type(transform) in (torch.nn.Sequential, torch.nn.Identity):
        return "torchvision"
    if module.startswith("timm.data."):
        return "timm"
    return "albumentations" if module.startswith("albumentations.") else None


def has_row(transform: Any) -> bool:
    return type(transform).__name__ in _TABLES.get(library_of(transform), ())


def require_as_shipped(transform: Any) -> None:
    """Refuse a transform that has a hook, or one of whose methods has been replaced."""
    require_unpatched(transform)
    hooks = getattr(transform, "__dict__", {})
    if hooks.get("_forward_hooks") or hooks.get("_forward_pre_hooks"):
        raise NotRecognised(f"The transform {type(transform).__name__} has a hook. Remove it.")
    for name in _ENTRY_POINTS if library_of(transform) else ():
        method = on_class(transform, name)
        if method is not None and not origin(method).startswith(
            ("torch.", "torchvision.", "albumentations.", "albucore.", "timm.")
        ):
            raise NotRecognised(f"{type(transform).__name__}.{name} was replaced{place_of(method)}. Remove the patch.")


def by_table(transform: Any, pixels: TracedImage, inner: Translate, forced: bool = False) -> TracedImage:
    """The image after a transform that has a row. `inner` translates the steps inside it."""
    require_as_shipped(transform)
    try:
        if library_of(transform) == "albumentations":
            return albumentations.apply(transform, pixels, inner, forced)
        if library_of(transform) == "timm":
            return timm.apply(transform, pixels)
        return vision.apply(transform, pixels, inner)
    except (ConfigError, AttributeError, TypeError) as error:
        name = type(transform).__name__
        raise NotRecognised(f"The transform {name} has arguments that gpufeed does not translate. {error}") from None


def translate(transform: Any, value: Any, unwrap: Unwrap | None = None) -> TracedImage:
    """The image after `transform(value)`."""
    pixels, name = forms.as_pixels(value), type(transform).__name__
    if library_of(transform) is None and unwrap is not None:
        require_as_shipped(transform)
        return unwrap(transform, pixels)
    if library_of(transform) == "albumentations":
        raise NotRecognised(f"albumentations' {name} is called without `image=`, which it refuses.")
    if library_of(transform) and name in vision.NEED_MORE:
        raise NotRecognised(f"The transform {name} needs {vision.NEED_MORE[name]}. Use it in a Pipeline.")
    if not has_row(transform):
        raise untranslated(transform)
    return by_table(transform, pixels, functools.partial(translate, unwrap=unwrap))


def without_effect(transform: Any, value: Any, unwrap: Unwrap) -> TracedImage:
    """As `translate`, but refuse a transform that would write into `value` itself."""
    pixels = forms.as_pixels(value)
    after = translate(transform, replace(pixels, borrowed=True), unwrap)
    if after.overwrites:
        raise NotRecognised("With inplace=True a transform writes into the image that it is given. Remove `inplace`.")
    return replace(after, borrowed=after.borrowed and pixels.borrowed)


def translate_by_keyword(transform: Any, pixels: TracedImage, forced: bool = False) -> TracedImage:
    """The image in `transform(image=pixels)`, for albumentations. `forced` applies it whatever its `p`."""
    if library_of(transform) != "albumentations" or not has_row(transform):
        raise untranslated(transform)
    return by_table(transform, pixels, translate_by_keyword, forced)


def steps_of(transform: Any) -> list[Any]:
    """The steps that a call of `transform` runs in turn."""
    composes = library_of(transform) and type(transform).__name__ in ("Compose", "Sequential")
    if not composes or getattr(transform, "p", 1) < 1:
        return [transform]
    try:
        require_as_shipped(transform)
    except NotRecognised:
        return [transform]
    if getattr(transform, "processors", None) or getattr(transform, "save_applied_params", False):
        return [transform]
    inner = transform if isinstance(transform, torch.nn.Sequential) else transform.transforms
    return [step for one in inner for step in steps_of(one)]


def untranslated(transform: Any) -> NotRecognised:
    """The refusal for a transform that has no translation."""
    inner = getattr(transform, "lambd", transform)
    name = getattr(transform, "__name__", type(transform).__name__)
    place = "" if inner is transform and library_of(transform) else place_of(inner)
    return NotRecognised(f"The transform {name}{place} has no translation.")
