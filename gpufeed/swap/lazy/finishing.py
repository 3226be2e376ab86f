"""From samples with slots to the recipes that make their images, and from those images to the batch."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from gpufeed.base.devices import CPU
from gpufeed.base.nested import replaced, send_tensors
from gpufeed.columns import Column, Decoded, Selection
from gpufeed.recipes.fetcher import Part, Uncollated
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.samples import Samples
from gpufeed.swap.lazy.afterwards import applied
from gpufeed.swap.lazy.samples import PendingImage, Sample, Slot
from gpufeed.swap.pure.assemble import group_of, in_axes
from gpufeed.swap.pure.openers import Named, Opened, pillow_decoding
from gpufeed.swap.values import TracedImage


def parts_of_batch(samples: Sequence[Sample]) -> list[Part]:
    alike: dict[Any, list[int]] = {}
    for place, sample in enumerate(samples):
        if sample.images:
            alike.setdefault(sample.kind, []).append(place)
    return [part_of(samples, places) for places in alike.values()]


def part_of(samples: Sequence[Sample], places: list[int]) -> Part:
    first, groups = samples[places[0]], []
    columns: dict[str, Column] = {}
    for slot, image in enumerate(first.images):
        name, twin = f"image {slot + 1}", first.first_alike(image)
        data = [samples[place].images[slot].data for place in places]
        columns[name] = _column(image, data) if twin == slot else columns[f"image {twin + 1}"]
        groups.append(group_of(name, image.traced, image.streams, ragged=True))
    recipe = Recipe(Samples(columns, tuple(columns), len(places)), tuple(columns), tuple(groups))
    return Part(recipe, columns, Selection.of(np.arange(len(places))), np.array(places))


def _column(image: PendingImage, data: list[np.ndarray]) -> Column:
    if image.data.ndim > 1:
        return Decoded(data)
    decoding = pillow_decoding("rgb" if image.traced.source.channels == 3 else "gray")
    return Opened(Named(dict(enumerate(data))), decoding)


def batch_of(
    samples: Sequence[Sample], made: list[tuple[Part, list[Any]]], collates: bool, device: torch.device
) -> Any:
    """`made` holds each part's fields. Unless it `collates` as torch does, the samples are left for a `collate_fn`."""
    plain = not any(image.methods for sample in samples for image in sample.images)
    if collates and plain and len(made) == 1 and len(made[0][0].places) == len(samples):
        fields = made[0][1]
        if all(isinstance(field, torch.Tensor) for field in fields):
            batch = _sent(default_collate([sample.shape for sample in samples]), device)
            with contextlib.suppress(LookupError):  # the samples number their slots differently
                return _filled(
                    batch,
                    [in_axes(field, one.traced.axes) for field, one in zip(fields, samples[0].images, strict=True)],
                )
    shapes = [sample.shape for sample in samples]
    for part, fields in made:
        for place, *images in zip(part.places.tolist(), *fields, strict=True):
            traced = [one.traced for one in samples[place].images]
            pairs = zip(images, samples[place].images, strict=True)
            images = [applied(one.methods, in_axes(image, one.traced.axes)) for image, one in pairs]
            images = images if collates else [_in_form(image, one) for image, one in zip(images, traced, strict=True)]
            shapes[place] = _with_images(shapes[place], images)
    if not collates:
        return Uncollated(shapes)
    # A sample that its own code has made is still on the host, and may hold arrays where the others hold tensors.
    return _sent(default_collate(_sent(default_convert(shapes), device)), device)


def _with_images(shape: Any, images: list[Any]) -> Any:
    return replaced(shape, lambda part: images[int(part)] if type(part) is Slot else part)


def _sent(batch: Any, device: torch.device) -> Any:
    return batch if device == CPU else send_tensors(batch, device)


def _in_form(image: torch.Tensor, traced: TracedImage) -> Any:
    if traced.form == "array":
        return image.cpu().numpy()
    return (
        image.as_subclass(getattr(sys.modules["torchvision.tv_tensors"], traced.tv_type)) if traced.tv_type else image
    )


def _filled(batch: Any, fields: list[torch.Tensor]) -> Any:
    """`default_collate` has gathered each field's slots in a tuple or a list."""
    if isinstance(batch, dict):
        for key, part in batch.items():
            batch[key] = _filled(part, fields)
    elif isinstance(batch, tuple | list) and batch:
        if any(type(part) is Slot for part in batch):
            if len(set(batch)) > 1:
                raise LookupError
            return fields[int(batch[0])]
        if not isinstance(batch[0], str | bytes):
            return getattr(type(batch), "_make", type(batch))([_filled(part, fields) for part in batch])
    return batch
