"""From a recorded batch to the parts that our backends make, and from those to the finished batch."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.base.nested import replaced, send_tensors
from gpufeed.base.rng import Draws
from gpufeed.columns import Column, Selection
from gpufeed.primitives import Convert, Geometry, Primitive
from gpufeed.recipes.fetcher import Part, Uncollated, Values
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.sources.samples import Samples
from gpufeed.swap.pure.unbinding import rows_of
from gpufeed.swap.recording.columns import SourceColumn
from gpufeed.swap.recording.kept import DeviceImages
from gpufeed.swap.recording.packing import RecordedBatch, Slot, SourceGroup, View
from gpufeed.swap.recording.steps import shape_of
from gpufeed.transforms.base import Transform


@dataclass(frozen=True, eq=False)
class _RecordedSteps(Transform):
    """A transform that gives the primitives which were recorded for the samples at these `positions` of the epoch."""

    steps: Any
    positions: Any

    def lower(self, batch: Geometry, draws: Draws) -> Sequence[Primitive]:
        if len(batch) == len(self.positions):
            return self.steps
        order = self.positions.argsort()
        rows = order[self.positions.searchsorted(draws.positions, sorter=order)]  # huge images come a piece at a time
        return [step.take(rows) for step in self.steps]


@dataclass(frozen=True, eq=False)
class _RandomSteps(_RecordedSteps):
    """Recorded primitives that differ from one epoch to the next, and so cannot be cached."""

    random = True


def part_of(group: SourceGroup, block: np.ndarray, positions: np.ndarray, kept: DeviceImages | None) -> Part:
    """The part that makes one group's images, with a recipe of its own.

    Views that no cache keeps share their column, so that each source is decoded once.
    """
    shared, positions = SourceColumn.of(group, block), positions[group.places]
    columns: dict[str, Column] = {}
    groups, caches = [], {}
    for view in group.views:
        name = str(view.field)
        columns[name] = shared
        # The host has kept decoded pixels already.
        is_news = kept is not None and (group.layout == "jpeg" or view.leading or not kept.is_on_host)
        if kept is not None and view.keys is not None and is_news:
            columns[name], caches[name] = SourceColumn.of(group, block, kept.rows(view.keys)), kept.cache
        channels_last = "C" in view.axes.upper().partition("H")[2]
        dtype, exact = torch.float32 if view.floats else torch.uint8, group.layout != "jpeg"
        finish = Convert(dtype, scaling="none", channels_last=channels_last, exact=exact)
        steps = _RecordedSteps(view.leading, positions), _RandomSteps(view.steps, positions)
        groups.append(FieldGroup((name,), steps, finish, ragged=True))
    recipe = Recipe(Samples(columns, tuple(columns), len(positions)), tuple(columns), tuple(groups))
    return Part(recipe, columns, Selection.of(np.arange(len(positions))), group.places, caches)


def batch_of(batch: RecordedBatch, made: Sequence[Values], collates: bool, device: torch.device) -> Any:
    """Put the finished images into their slots of the batch. `made` holds each group's fields.

    Unless it `collates` as torch does, the result is a list of samples for a `collate_fn`.
    """
    results = [
        (group.places, view, values[str(view.field)][0])
        for group, values in zip(batch.groups, made, strict=True)
        for view in group.views
    ]
    if not collates:
        return Uncollated(_samples(batch.outline, results))
    pieces: dict[int, list[tuple[np.ndarray, torch.Tensor]]] = {}
    for places, view, images in results:
        pieces.setdefault(view.field, []).append((places, _as_recorded(images, view)))
    for field, (places, values) in batch.finished.items():
        pieces[field].append((places, devices.send(values, device)))
    outline = batch.outline if device == devices.CPU else send_tensors(batch.outline, device)
    return replaced(outline, lambda part: _joined(pieces[part.field], batch.count) if type(part) is Slot else part)


def _as_recorded(images: torch.Tensor, view: View) -> torch.Tensor:
    """(N, C, H, W) images, with the patches, the axes and the dtype that the user's code has given them."""
    if view.patches is not None:
        places, values = (devices.send(torch.from_numpy(part), images.device) for part in view.patches)
        images = images.put_(places, values)
    order = [1 + "CHW".index(axis) for axis in view.axes.upper() if axis != "1"]
    shape = shape_of(view.axes, *images.shape[1:])
    images = images.permute(0, *([] if 1 in order else [1]), *order).to(view.dtype).contiguous()
    return images.view(len(images), *shape)


def _joined(pieces: list[tuple[np.ndarray, torch.Tensor]], count: int) -> torch.Tensor:
    """Join pieces, each of which has some places of the batch, into one tensor."""
    if len(pieces) == 1:
        return pieces[0][1]
    whole = pieces[0][1].new_empty(count, *pieces[0][1].shape[1:])
    for places, images in pieces:
        whole.index_copy_(0, devices.send(torch.from_numpy(places), whole.device), images)
    return whole


def _samples(outline: Any, results: list[tuple[np.ndarray, View, Any]]) -> list[Any]:
    """The single samples, each with its finished images in their slots."""
    samples = pickle.loads(outline) if isinstance(outline, bytes) else outline
    images: list[dict[int, Any]] = [{} for _ in samples]
    for places, view, made in results:
        if isinstance(made, torch.Tensor):
            each = rows_of(_as_recorded(made, view))
        else:  # they differ in size
            each = tuple(rows_of(_as_recorded(image[None], view))[0] for image in made)
        for place, image in zip(places.tolist(), each, strict=True):
            images[place][view.field] = _in_form(image, view.form)
    return list(map(_filled, samples, images))


def _in_form(image: torch.Tensor, form: type) -> Any:
    if form is np.ndarray:
        return image.cpu().numpy()
    return image if form is torch.Tensor else image.as_subclass(form)


def _filled(sample: Any, images: dict[int, Any]) -> Any:
    return replaced(sample, lambda part: images[part.field] if type(part) is Slot else part)
