"""Check that a source, transforms and an output fit together, and join them into a recipe."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed.columns import PIXEL_KINDS, Array, Column, Host, Lengths
from gpufeed.columns.sound import SoundFiles
from gpufeed.columns.video.column import VideoFiles
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest, warn
from gpufeed.io.files import Files
from gpufeed.primitives import Convert
from gpufeed.recipes.clips import Placed, take_clips, with_clips
from gpufeed.recipes.following import check_following
from gpufeed.recipes.normalizing import with_named_maps
from gpufeed.recipes.outline import outline
from gpufeed.recipes.output import Output, TargetForm
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.recipes.sound import SoundGroup, check_steps
from gpufeed.sources.fitted import settings_like
from gpufeed.sources.samples import Samples
from gpufeed.transforms import Normalize, OnBatch, Standardize, Views
from gpufeed.transforms.base import Transform, flatten, is_per_batch, moves_pixels

_TARGETS = ("target", "label")
_NEEDED = {
    "pixels": "an image, a map or a mask (in `arrays`, give the field a `kind`)",
    "image": "an image (in `arrays`, a field with `kind: image`)",
    "boxes": "boxes",
    "labels": "one image and its class, without masks or boxes",
    "features": "a table's features",
    "time": "sound or video",
    "sound": "sound",
}


def compile_recipe(
    samples: Samples, transforms: Sequence[Transform], output: Output, fitted: Mapping[str, Any] | None
) -> Recipe:
    """An error's `key` starts with "transforms" or "output"."""
    sound = next((name for name, column in samples.columns.items() if column.kind == "sound"), None)
    if sound is None:
        return _compiled(samples, transforms, output, fitted)
    recipe = _compiled(samples, [step for step in transforms if isinstance(step, OnBatch)], output, fitted)
    return _with_sound(recipe, sound, transforms, getattr(torch, output.dtype), fitted)


def _with_sound(
    recipe: Recipe, name: str, transforms: Sequence[Transform], dtype: torch.dtype, fitted: Mapping[str, Any] | None
) -> Recipe:
    """The rate is fitted, so that other splits cannot have another one unnoticed."""
    samples, column = recipe.samples, cast(SoundFiles, recipe.samples.columns[name])
    steps = tuple(step for step in transforms if not isinstance(step, OnBatch))
    group = SoundGroup(name, column.rate, column.channels, steps, dtype, _mixable(samples))
    group = replace(group, classes=recipe.class_count(group) if group.mixes else 0)
    check_steps(group, transforms)
    with _at("source"):
        samples = replace(samples, fitted=samples.fitted | settings_like({"sample_rate": column.rate}, fitted))
    return replace(recipe, samples=samples, sound=group if {name, "length"} & {*recipe.fields} else None)


def _compiled(
    samples: Samples, transforms: Sequence[Transform], output: Output, fitted: Mapping[str, Any] | None
) -> Recipe:
    fields = output.fields or samples.fields
    columns = _with_extras(samples, fields)
    _check_renamed(output, samples, fields)
    pixels = tuple(name for name, column in columns.items() if column.kind in PIXEL_KINDS)
    objects = next((name for name, column in columns.items() if column.kind == "objects"), None)
    points = tuple(name for name in fields if columns[name].kind == "keypoints")
    if objects is None:
        _refuse_target_form(output)
    labels = _mixable(samples)
    _check_needs(transforms, columns, labels)
    for warning in samples.if_moved if samples.if_moved and moves_pixels(transforms) else ():
        warn(warning)

    samples, transforms = with_named_maps(samples, transforms, fitted)
    columns |= samples.columns
    own_fit = dict(samples.fitted)
    for number, transform in enumerate(transforms):
        if isinstance(transform, Standardize):
            with _at("transforms", number):
                own_fit["standardize"] = _standardize(transform, columns, own_fit, fitted)
    if fitted is not None and "standardize" in fitted and "standardize" not in own_fit:
        raise ConfigError(
            "The training data is standardized, and this is not. Add `standardize` (in Python, "
            "`transforms.Standardize()`) to its transforms, with the same `columns`.",
            key="transforms",
        )
    dtype = getattr(torch, output.dtype)
    columns = {name: _cast_features(column, dtype) for name, column in columns.items()}

    shared, views = _on_pixels(transforms, bool(pixels))
    video = columns.get("video")
    clips = take_clips(shared, views) if isinstance(video, VideoFiles) else ()
    groups: tuple[FieldGroup, ...] = ()
    if {*pixels, *points, objects} & {*fields} or (isinstance(video, VideoFiles) and "length" in fields):
        images = [name for name in pixels if columns[name].kind == "image"]
        read = tuple(name for name in pixels if name in fields or name in images[:1])
        finish = Convert(dtype, channels_last=output.channels_last)
        group = FieldGroup(read, _steps(shared), finish, objects, labels, views=tuple(map(_steps, views)))
        groups = (replace(group, points=points, targets=output.targets),)
        if isinstance(video, VideoFiles):
            clipped, columns["video"] = with_clips(groups[0], video, clips)
            groups = (clipped,)
    recipe = Recipe(
        replace(samples, columns=columns, fitted=own_fit),
        fields,
        groups,
        functools.partial(_as_dict, output.keys(fields)) if output.dict else list,
        tuple(one.function for one in transforms if isinstance(one, OnBatch)),
        same_all_pass=not samples.in_workers,
    )
    for group in groups:
        for view, own in zip(group.each_view, views or [[]], strict=True):
            keys = [key for key, _ in shared + own]
            _try_group(recipe, view, keys)
            check_following(recipe, view, keys)
    return recipe


def _on_pixels(transforms: Sequence[Transform], has_pixels: bool) -> tuple[list[Placed], list[list[Placed]]]:
    """The steps before `views`, and for each view its own steps and those that follow."""
    placed: list[Placed] = [
        (("transforms", number), one)
        for number, one in enumerate(transforms)
        if not isinstance(one, Standardize | OnBatch)
    ]
    found = [(at, key, one) for at, (key, one) in enumerate(placed) if isinstance(one, Views)]
    if not found:
        return placed, []
    at, key, step = found[0]
    if not has_pixels:
        raise ConfigError(f"views needs {_NEEDED['pixels']}, but the source has none. Remove the step.", key=key)
    views = [
        [*(((*key, "views", number, place), one) for place, one in enumerate(view)), *placed[at + 1 :]]
        for number, view in enumerate(step.views)
    ]
    for key, one in itertools.chain(placed[:at], *views):
        if is_per_batch(one):
            raise ConfigError(f"{one.tag} mixes labels, which all views share. Remove it, or mix in OnBatch.", key=key)
        if isinstance(one, Views):
            raise ConfigError("views is listed twice. List all the views in one step.", key=key)
        if isinstance(one, Standardize | OnBatch):
            raise ConfigError(f"views cannot hold {one.tag}. Move it out.", key=key)
    return placed[:at], views


def _steps(placed: list[Placed]) -> tuple[Transform, ...]:
    return tuple(step for _, step in placed)


def _as_dict(fields: tuple[str, ...], values: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(fields, values, strict=True))


def _names(files: Files, rows: np.ndarray) -> list[str]:
    return [files.name(row) for row in rows.tolist()]


@contextlib.contextmanager
def _at(*key: str | int) -> Iterator[None]:
    try:
        yield
    except GpufeedError as error:
        error.key = (*key, *error.key)
        raise


def _with_extras(samples: Samples, fields: tuple[str, ...]) -> dict[str, Column]:
    """The source's columns, with `index`, `path` and `length` if they are wanted."""
    columns = dict(samples.columns)
    in_files = sorted((column for column in columns.values() if column.files), key=lambda one: one.kind != "image")
    files = in_files[0].files if in_files else None
    timed = any(column.timed for column in columns.values())
    for name in fields:
        if name == "index" and name not in columns:
            columns[name] = Array(np.arange(samples.length), never_changes=True)
        elif name == "path" and name not in columns and files is not None:
            columns[name] = Host(functools.partial(_names, files))
        elif name == "length" and timed:
            columns[name] = Lengths()
        elif name not in columns:
            hint = suggest(name, [*samples.columns, "index", *([] if files is None else ["path"]), *["length"] * timed])
            raise ConfigError(f"output: the source has no field {name!r}. {hint}", key=("output", "fields"))
    return columns


def _check_renamed(output: Output, samples: Samples, fields: tuple[str, ...]) -> None:
    """A split without labels shares its `output` with those that have them."""
    unlabelled = () if {*_TARGETS} & {*samples.fields} else _TARGETS
    for name in output.rename or ():
        if name not in {*fields, *samples.fields, *unlabelled}:
            hint = suggest(name, fields)
            raise ConfigError(f"output: there is no field {name!r} to rename. {hint}", key=("output", "rename"))


def _refuse_target_form(output: Output) -> None:
    for key, default in TargetForm()._asdict().items():
        if getattr(output, key) != default:
            raise ConfigError(f"output: `{key}` is for a source of boxes. Remove it.", key=("output", key))


def _mixable(samples: Samples) -> str | None:
    """The field of classes, or of weights for each class, if the source is plain classification."""
    kinds = [column.kind for column in samples.columns.values() if column.kind != "value"]
    name = samples.label_field or "label"
    column = samples.columns.get(name)
    if kinds not in (["image"], ["sound"]) or column is None:
        return None
    if column.spec and len(column.spec.shape) != column.spec.dtype.is_floating_point:
        return None
    return name


def _check_needs(transforms: Sequence[Transform], columns: Mapping[str, Column], labels: str | None) -> None:
    kinds = {column.kind for column in columns.values()}
    has = {
        "pixels": bool(kinds & set(PIXEL_KINDS)),
        "image": "image" in kinds,
        "boxes": "objects" in kinds,
        "labels": labels is not None,
        "features": "features" in kinds,
        "time": any(column.timed for column in columns.values()),
        "sound": False,  # its steps have checks of their own
        "nothing": True,
    }
    for number, transform in enumerate(transforms):
        key = ("transforms", number)
        if number and isinstance(transforms[number - 1], OnBatch) and not isinstance(transform, OnBatch):
            raise ConfigError(f"{transform.tag} follows OnBatch, which sees finished batches. Move it up.", key=key)
        for part in flatten([transform]):
            if not has[part.needs]:
                listed = ", ".join(f"{name} ({column.kind})" for name, column in columns.items())
                fix = (
                    "Name a map as its `field`" if isinstance(part, Normalize) and "map" in kinds else "Remove the step"
                )
                raise ConfigError(
                    f"{part.tag} needs {_NEEDED[part.needs]}, but the source has: {listed}. {fix}.", key=key
                )


def _standardize(
    transform: Standardize, columns: Mapping[str, Column], own: Mapping[str, Any], given: Mapping[str, Any] | None
) -> dict[str, Any]:
    if "standardize" in own:
        raise ConfigError("standardize is listed twice. Name all its columns in one step.")
    if given is not None and "standardize" not in given:
        raise ConfigError(
            "standardize has no statistics to use, as the training data is not standardized. Add it there."
        )
    features = next((column for column in columns.values() if column.kind == "features"), None)
    target = next((columns[name] for name in _TARGETS if getattr(columns.get(name), "names", ())), None)
    return transform.apply(features, target, given and given["standardize"])


def _cast_features(column: Column, dtype: torch.dtype) -> Column:
    if column.kind != "features" or dtype == torch.float32:
        return column
    if not dtype.is_floating_point:
        raise ConfigError("output: a table's features cannot be uint8. Use a float `dtype`.", key=("output", "dtype"))
    largest = max(np.fmax.reduce(column.data, axis=None), -np.fmin.reduce(column.data, axis=None))
    if torch.finfo(dtype).max < largest < np.inf:
        raise ConfigError(
            f"output: a feature reaches {largest:g}, which {dtype} would turn into infinity. Add `standardize`.",
            key=("output", "dtype"),
        )
    return replace(cast(Array, column), dtype=dtype)


def _try_group(recipe: Recipe, group: FieldGroup, keys: list[tuple[str | int, ...]]) -> None:
    """Lower ever more of the group, so that an error belongs to the transform added last."""
    images = [column for name in group.pixels if (column := recipe.columns[name]).kind == "image"]
    forms = {(spec.channels, spec.dtype == torch.uint8) for image in images if (spec := image.spec) and spec.size}
    for count, (key, transform) in enumerate(zip(keys, group.transforms, strict=True), 1):
        with _at(*key):
            if len(forms) > 1 and any(part.needs == "image" for part in flatten([transform])):
                raise ConfigError(
                    f"{transform.tag} would apply to `image` fields that differ in channels or dtype. "
                    "Give the others the kind `map`."
                )
            try:
                outline(recipe, replace(group, transforms=group.transforms[:count]))
            except DataError as error:
                if forms or not images:  # an array's size is known, so no sample could pass
                    raise ConfigError(str(error)) from None
                return
    if images and group.finish.dtype == torch.uint8 and not outline(recipe, group).stages[-1].eight_bit:
        raise ConfigError(
            "output: `dtype` is uint8, but the images are floats by then. Remove `normalize` and the mixing steps, or "
            "use a float `dtype`.",
            key=("output", "dtype"),
        )
