"""Make the batches that a request orders: read, draw, transform and pack."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed.backends import torch as kernels
from gpufeed.backends.torch.overlay import mix_labels
from gpufeed.base.devices import CPU
from gpufeed.base.nested import send_tensors
from gpufeed.base.rng import Draws
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.planning.outline import leading_field
from gpufeed.planning.recipe import BatchRequest, FieldGroup, Recipe
from gpufeed.primitives import Convert, Geometry, Mix, Primitive
from gpufeed.primitives.base import all_equal
from gpufeed.primitives.fusion import fuse
from gpufeed.runtime.executor import Canvas, Executor, Input
from gpufeed.runtime.targets import make_targets, read_boxes
from gpufeed.sources.columns import Array, Column, Host
from gpufeed.sources.objects import Objects
from gpufeed.transforms.arguments import MAX_OUTPUT_PIXELS
from gpufeed.transforms.base import lower_all


def make_batches(recipe: Recipe, request: BatchRequest, executor: Executor) -> list[Any]:
    with torch.inference_mode(False):  # tensors made under it could never be trained on
        values = make_fields(recipe, request, executor)
        mix_fields(recipe, values, Draws(request.key, request.positions))
        parts = [_split(values[name], request) for name in recipe.fields]
    return list(map(recipe.pack, zip(*parts, strict=True)))


class _PerBatch(list[Any]):
    """A field's value for each batch of a request."""


def make_fields(recipe: Recipe, request: BatchRequest, executor: Executor) -> dict[str, Any]:
    """Each field for all the request's samples, before any step that mixes them."""
    keys = recipe.samples.rows_of(request.indices)
    columns, rows = request.columns or recipe.samples.columns_for(keys)
    values: dict[str, Any] = {}
    for number, group in enumerate(recipe.groups):
        draws = Draws(request.key, request.positions).step(number)
        inputs = {name: _open(name, columns[name], rows, keys, executor) for name in group.pixels}
        values |= _run_group(recipe, group, columns, rows, inputs, draws, executor)
    for name in recipe.fields:
        column = columns[name]
        if isinstance(column, Host):
            batches = [column.collate(rows[part]) for part in request.slices()]
            values[name] = _PerBatch(batches if executor.device == CPU else send_tensors(batches, executor.device))
        elif isinstance(column, Array) and name not in values:
            values[name] = executor.values(column, rows)
    return values


def mix_fields(recipe: Recipe, values: dict[str, Any], draws: Draws) -> None:
    """Apply each group's steps from the first that mixes samples."""
    for number, group in enumerate(recipe.groups):
        for name in group.pixels if group.mixes else ():
            images = values[name]
            sizes = np.broadcast_to(images.shape[2:], (len(images), 2))
            batch = Geometry(sizes, images.shape[1], False, classes=recipe.class_count(group))
            steps, batch = lower_all(group.transforms[group.per_sample :], batch, draws.step(number), group.per_sample)
            require_equal_sizes(batch)
            values[name] = kernels.run(fuse(for_field([*steps, group.finish], "image")), images)
            for step in steps:
                if isinstance(step, Mix) and group.labels in values:
                    values[group.labels] = mix_labels(step, values[group.labels])


def for_field(steps: Iterable[Primitive], kind: str, fill: float = 0) -> list[Primitive]:
    return [applied for step in steps if (applied := step.on(kind, fill)) is not None]


def last_step(group: FieldGroup, column: Column) -> Convert:
    """What gives a pixel field its dtype and layout."""
    if column.kind == "mask":
        stored = column.readable.dtype if isinstance(column, Array) else None
        floats = isinstance(stored, torch.dtype) and stored.is_floating_point
        return Convert(getattr(column, "dtype", None) or (stored if floats else torch.int64), scaling="none")  # type: ignore[arg-type]
    if column.kind == "map":
        return Convert(torch.float32, scaling="none", channels_last=group.finish.channels_last)
    if group.mixes:
        return replace(group.finish, dtype=torch.float32)
    # Only where nothing is drawn or decoded can a batch have the stock loader's very bits.
    return replace(group.finish, exact=True) if isinstance(column, Array) and not group.random else group.finish


def require_equal_sizes(batch: Geometry) -> None:
    if not all_equal(batch.sizes):
        other = int((batch.sizes != batch.sizes[0]).any(axis=1).argmax())
        first, second = (f"{batch.name(at)} gives {batch.widths[at]}×{batch.heights[at]}" for at in (0, other))
        raise DataError(
            f"The images of a batch differ in size: {first} and {second}. Add a step that fixes the size, such as "
            "`resize: {size: [224, 224]}`, `center_crop` or `random_resized_crop`."
        )


def _open(name: str, column: Any, rows: np.ndarray, keys: np.ndarray, executor: Executor) -> Input:
    if isinstance(column, Array):
        return executor.array_input(column, rows)
    return executor.picture_input(name, column, rows, keys)


def _run_group(
    recipe: Recipe,
    group: FieldGroup,
    columns: Mapping[str, Column],
    rows: np.ndarray,
    inputs: dict[str, Input],
    draws: Draws,
    executor: Executor,
) -> dict[str, Any]:
    leading = leading_field(group, columns)
    start = inputs[leading].geometry
    for name, other in inputs.items():
        if name != leading:
            _require_same_size(start, other.geometry)
    objects = columns[group.objects] if group.objects else None
    if isinstance(objects, Objects):
        start = replace(start, boxes=read_boxes(objects, rows, start))

    fixed, cacheable = lower_all(group.transforms[: group.fixed], start, draws)
    rest, end = lower_all(group.transforms[group.fixed : group.per_sample], cacheable, draws, group.fixed)
    require_sane_size(end)
    if objects is None:
        require_equal_sizes(end)

    values: dict[str, Any] = {}
    for name in (name for name in group.pixels if name in recipe.fields):
        column, own = columns[name], inputs[name].geometry
        fill = getattr(column, "fill", 0)
        head, tail = for_field(fixed, column.kind, fill), for_field(rest, column.kind, fill)
        channels = end.channels if column.kind == "image" and own.channels == start.channels else own.channels
        canvas = Canvas(end.sizes, channels, ragged=objects is not None)
        pixels = inputs[name].render(head, [*tail, last_step(group, column)], canvas)
        if isinstance(pixels, list):
            values[name] = [sample[0] for sample in pixels]
        else:
            flat = column.data.ndim == 3 if isinstance(column, Array) else column.kind == "mask"
            values[name] = pixels[:, 0] if flat and channels == 1 else pixels
    if isinstance(objects, Objects) and group.objects in recipe.fields:
        steps = fuse(for_field([*fixed, *rest], "mask")) if objects.mask else []
        values[group.objects] = make_targets(objects, rows, start, end, steps, executor)
    return values


def _require_same_size(image: Geometry, other: Geometry) -> None:
    reasons = {
        place: f"{other.name(place)} has {other.widths[place]}×{other.heights[place]} pixels, but its image "
        f"{image.name(place)} has {image.widths[place]}×{image.heights[place]}. Save both at one size and orientation."
        for place in np.flatnonzero((image.sizes != other.sizes).any(axis=1)).tolist()
    }
    if reasons:
        raise UnreadableSamples(reasons=reasons)


def require_sane_size(batch: Geometry) -> None:
    reasons = {
        place: f"{batch.name(place)}: it would grow to {batch.widths[place]}×{batch.heights[place]} pixels, "
        f"above the limit of {MAX_OUTPUT_PIXELS:,}. Give the resize a `max_size`."
        for place in np.flatnonzero(batch.heights * batch.widths > MAX_OUTPUT_PIXELS).tolist()
    }
    if reasons:
        raise UnreadableSamples(reasons=reasons)


def _split(values: Any, request: BatchRequest) -> Iterable[Any]:
    if isinstance(values, _PerBatch):
        return values
    if len(request.sizes) == 1:
        return [values]
    if isinstance(values, torch.Tensor):
        # The views of `split` share a version counter, so that editing one batch would break another's backward pass.
        return values.unsafe_split_with_sizes(request.sizes)
    return [values[part] for part in request.slices()]
