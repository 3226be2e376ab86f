"""What each part of a Dataset's samples is: as its user states it, or else as a few samples suggest."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from PIL import Image
from pydantic import ConfigDict, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from gpufeed.columns import Kind
from gpufeed.errors import ConfigError, suggest, warn
from gpufeed.sources.arrays.layout import Layout
from gpufeed.sources.datasets import positions
from gpufeed.sources.datasets.pixels import guess_layout, image_pixels, interleaved, looks_like_image, size_of
from gpufeed.sources.datasets.points import as_points
from gpufeed.sources.fetching import WrongSample
from gpufeed.sources.flip_pairs import FlipPairs, mirror_order

#: Each sample's parts, by their keys or positions.
Examples = list[dict[Any, Any]]

_TARGET_NAMES = re.compile("mask|label|seg|flow|depth|normal|heat", re.IGNORECASE)
# A mask seldom has more classes in one picture, and a photo seldom fewer levels.
_FEW_VALUES, _MANY_VALUES = 16, 64
_NO_PICTURES = ("value", "keypoints")


class Stated(TypedDict, total=False):
    __pydantic_config__ = ConfigDict(extra="forbid")  # type: ignore[misc]

    kind: Literal["value", "image", "map", "mask", "keypoints"]
    layout: Layout
    flip_pairs: FlipPairs


_STATED = TypeAdapter(Stated)


@dataclass(frozen=True)
class SamplePart:
    """Where a field lies in the dataset's samples, and how it is read."""

    name: str
    key: Any
    kind: Kind
    layout: Layout = "NHWC"
    channels: int = 1
    eight_bit: bool = True
    #: Whether its numbers are kept as they are. Otherwise they are an image's, of which 16-bit ones are scaled.
    raw: bool = False
    #: For keypoints: the shape of one sample's, and the order in which a mirror leaves them, if that is known.
    shape: tuple[int, ...] = ()
    mirrored: tuple[int, ...] | None = None


def stated_parts(fields: Any) -> dict[Any, Stated]:
    """A Pipeline's `fields` in their normal form."""
    example = "such as {1: 'mask'} or {'scan': {'kind': 'map', 'layout': 'NCHW'}}"
    if not isinstance(fields, Mapping | None):
        raise ConfigError(f"`fields` cannot be {fields!r}. Give a dict by position or key, {example}.")
    stated = {}
    for key, given in (fields or {}).items():
        try:
            stated[key] = _STATED.validate_python({"kind": given} if isinstance(given, str) else given)
        except ValidationError:
            raise ConfigError(
                f"`fields`: {key!r} cannot be {given!r}. Give its `kind` (image, map, mask, keypoints or value), "
                f"its `layout` (NCHW or NHWC) or its `flip_pairs`, {example}."
            ) from None
    return stated


def find_parts(examples: Examples, stated: Mapping[Any, Stated], moves: bool) -> tuple[SamplePart, ...]:
    """`moves` says whether some step moves pixels."""
    first, kinds = examples[0], {key: own["kind"] for key, own in stated.items() if "kind" in own}
    _check_stated(first, stated)
    pictures = [key for key, value in first.items() if looks_like_image(value) and kinds.get(key) not in _NO_PICTURES]
    if not pictures:
        found = ", ".join(type(value).__name__ for value in first.values())
        raise ConfigError(f"The dataset's samples hold no image, only: {found}. Return a Pillow image or an array.")
    layouts, unsure = _layouts(first, pictures, stated)
    guessed = {key: _kind(first[key], layouts[key]) for key in pictures}
    leading = min(
        pictures, key=lambda key: (kinds.get(key, guessed[key]) != "image", kinds.get(key, "image") != "image")
    )
    sizes = {key: [size_of(one.get(key), layouts[key]) for one in examples] for key in pictures}
    size = sizes[leading][0]
    assert size is not None

    parts = []
    for key in first:
        if kinds.get(key) == "keypoints":
            parts.append(_keypoints(key, examples, stated[key].get("flip_pairs")))
            continue
        follows = key in pictures and sizes[key] == sizes[leading]
        kind = kinds.get(key) or ("image" if key == leading else guessed[key] if follows else "value")
        if kind != "value" and not follows:
            raise ConfigError(
                f"The part {key!r} of the dataset's samples has not the size of the part {leading!r}, so one draw "
                "cannot move both. Check each one's `layout` in `fields`, or resize one in the dataset."
            )
        if kind == "value" and key not in kinds:
            _require_unmoved(key, [one.get(key) for one in examples], size, moves)
        elif kind != "value" and key in unsure:
            _warn_of_layout(key, first[key], layouts[key])
        part = SamplePart("", key, kind, layouts.get(key, "NHWC"), raw=kinds.get(key) == "map")
        parts.append(_with_form(part, examples) if kind in ("image", "map") else part)
    values = [part.key for part in parts if part.kind == "value"]
    if moves and (named := positions.named_as_positions(values)) and not kinds.keys() & named:
        _warn_of_coordinates(named[-1])
    parts = _named(parts)
    if len({(part.channels, part.eight_bit) for part in parts if part.kind == "image"}) > 1:
        parts = [
            replace(part, kind="map") if part.kind == "image" and part.key not in (leading, *kinds) else part
            for part in parts
        ]
    for part in parts:
        if part.kind != "value" and part.key not in (leading, *kinds):
            _question_kind(part, first[part.key], first[leading], layouts[leading])
    return tuple(parts)


def _check_stated(first: Mapping[Any, Any], stated: Mapping[Any, Stated]) -> None:
    for key, own in stated.items():
        if key not in first:
            hint = suggest(key, first) if isinstance(next(iter(first), ""), str) else "Count a tuple's parts from 0."
            raise ConfigError(f"`fields`: the dataset's samples have no part {key!r}. {hint}")
        if "flip_pairs" in own and own.get("kind") != "keypoints":
            raise ConfigError(f"`fields`: the part {key!r} has `flip_pairs`. Give it the `kind` keypoints too.")
        if own.get("kind", "value") not in _NO_PICTURES and not looks_like_image(first[key]):
            raise ConfigError(
                f"`fields`: the part {key!r} cannot be of the kind {own['kind']}. Return it as a Pillow image, or as "
                "an array of two or three dimensions."
            )


def _keypoints(key: Any, examples: Examples, pairs: FlipPairs | None) -> SamplePart:
    """Its shape is that of most examples, so that an odd one is refused when it is read."""
    shapes, problem = [], None
    for example in examples:
        try:
            shapes.append(as_points(example.get(key), str(key)).shape)
        except WrongSample as error:
            problem = error
    if problem and not shapes:
        raise problem
    axes, count = Counter((len(shape), shape[-2]) for shape in shapes).most_common(1)[0][0]
    order = mirror_order(pairs, count)
    mirrored = None if order is None else tuple(order.tolist())
    return SamplePart("", key, "keypoints", shape=(0, count, 3)[-axes:], mirrored=mirrored)


def _layouts(
    first: Mapping[Any, Any], pictures: list[Any], stated: Mapping[Any, Stated]
) -> tuple[dict[Any, Layout], set[Any]]:
    """Each picture's layout, and those that are in doubt. A size that another picture surely has settles one."""
    guesses = {key: guess_layout(first[key]) for key in pictures}
    guesses |= {key: (own["layout"], True) for key, own in stated.items() if "layout" in own and key in pictures}
    known = {size_of(first[key], layout) for key, (layout, sure) in guesses.items() if sure}
    both: tuple[Layout, ...] = ("NCHW", "NHWC")
    for key, (_, sure) in guesses.items():
        if not sure and len(fitting := [one for one in both if size_of(first[key], one) in known]) == 1:
            guesses[key] = fitting[0], True
    return {key: layout for key, (layout, _) in guesses.items()}, {key for key in guesses if not guesses[key][1]}


def _kind(value: Any, layout: Layout) -> Kind:
    """What a picture is if it is not the first."""
    if isinstance(value, Image.Image):
        if value.mode in ("1", "L", "P") or value.mode.startswith("I"):
            return "mask"
        return "map" if value.mode == "F" else "image"
    if value.ndim == 3 and value.shape[0 if layout == "NCHW" else 2] > 1:
        return "image"
    return "map" if "float" in str(value.dtype) else "mask"


def _with_form(part: SamplePart, examples: Examples) -> SamplePart:
    values = [one[part.key] for one in examples if looks_like_image(one.get(part.key))]
    forms = [image_pixels(value, part.layout, part.raw) for value in values]
    return replace(part, channels=max(pixels.shape[2] for pixels in forms), eight_bit=forms[0].dtype == np.uint8)


def _named(parts: list[SamplePart]) -> list[SamplePart]:
    counts, named = Counter[str](), []
    for part in parts:
        counts[part.kind] += 1
        usual = ("label" if part.kind == "value" else part.kind) + str(counts[part.kind]) * (counts[part.kind] > 1)
        named.append(replace(part, name=part.key if isinstance(part.key, str) else usual))
    return named


def _require_unmoved(key: Any, values: list[Any], size: tuple[int, int], moves: bool) -> None:
    found = {sign for value in values for sign in positions.signs(key, value, size)} if moves else set()
    if "sure" in found or isinstance(values[0], Image.Image):
        raise ConfigError(
            f"The part {key!r} of the dataset's samples holds boxes, points or pixels that cannot follow the "
            "image's geometry. Return a mask or a map at the top level and in the image's size, give points the kind "
            "keypoints in `fields`, use a detection source for boxes, or move the geometric steps into the dataset. If "
            f"it is an array that is not tied to the image, say so with `fields={{{key!r}: 'value'}}`."
        )
    if found:
        _warn_of_coordinates(key)


def _warn_of_coordinates(key: Any) -> None:
    warn(
        f"The part {key!r} of the dataset's samples may hold coordinates, which would not follow the geometric steps. "
        f"If it does, move those steps into the dataset. If not, say so with `fields={{{key!r}: 'value'}}`."
    )


def _warn_of_layout(key: Any, value: Any, layout: Layout) -> None:
    warn(
        f"The part {key!r} of the dataset's samples, of shape {tuple(value.shape)}, is taken to have its channels "
        f"{'first' if layout == 'NCHW' else 'last'}. Confirm or correct that with "
        f"`fields={{{key!r}: {{'layout': {layout!r}}}}}`: NCHW is first, and NHWC is last."
    )


def _question_kind(part: SamplePart, value: Any, image: Any, layout: Layout) -> None:
    """Warn where a picture's values, or its name, suggest another kind than its type does."""
    pixels = interleaved(value, part.layout)
    count = _distinct(pixels)
    flat = count <= _FEW_VALUES < _distinct(interleaved(image, layout))
    if part.kind == "mask":
        doubt = count > _MANY_VALUES and f"it has {count:,} different values, as an image or a map has"
    elif part.kind == "map":
        indices = pixels.shape[2] == 1 and pixels.max() > 1 and not (pixels % 1).any()
        doubt = flat and indices and "it holds a few whole numbers, which interpolation would blend"
    else:
        named = isinstance(part.key, str) and _TARGET_NAMES.search(part.key)
        doubt = (flat or bool(named)) and "it may be a target, which colour steps and scaling would change"
    if doubt:
        warn(
            f"The part {part.key!r} of the dataset's samples is taken to be of the kind {part.kind}, but {doubt}. "
            f"Confirm or correct that with `fields={{{part.key!r}: {part.kind!r}}}`: the kinds are image, map and mask."
        )


def _distinct(pixels: np.ndarray) -> int:
    return len(np.unique(pixels[:: len(pixels) // 128 + 1, :: pixels.shape[1] // 128 + 1]))
