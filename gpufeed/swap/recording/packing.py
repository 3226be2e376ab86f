"""Turn a batch's samples, which hold records, into arrays and one block of bytes.

This runs where the dataset's code does, so that the loop's process is left with no Python for each image.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import default_collate

from gpufeed.base import private
from gpufeed.base.nested import replaced
from gpufeed.primitives import Geometry, Primitive
from gpufeed.swap.recording.arrays import TORCH_DTYPES, may_be_reversed
from gpufeed.swap.recording.lowering import lowered, same_each_epoch, shared_steps
from gpufeed.swap.recording.records import Record
from gpufeed.swap.recording.sending import dumps, new_block
from gpufeed.swap.recording.steps import Pixels, PixelSource

#: Each group of images that run together costs as much as a few images do, so a batch may have only so many.
_FEW_GROUPS, _LEAST_IMAGES_A_GROUP = 6, 4
#: For each field, the record of each sample that has one there, by the sample's place.
Fields = list[dict[int, Record]]


class TooVaried(Exception):
    """The samples are better made by their own libraries. The message says why."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a recorded image in a sample, or for a field of them in a collated batch."""

    field: int


class View(NamedTuple):
    """What one field makes of a group's sources."""

    field: int
    #: The steps whose result a cache keeps, with each image's key there, and the other steps.
    leading: list[Primitive]
    keys: np.ndarray | None
    steps: list[Primitive]
    #: As in Pixels and in Record.
    floats: bool
    axes: str
    dtype: torch.dtype
    form: type
    #: What is pasted last: places among all the values of the (N, C, H, W) result, and what goes there.
    patches: tuple[np.ndarray, np.ndarray] | None


class SourceGroup(NamedTuple):
    """Sources that lie together in the block, and of which the same fields are made alike."""

    layout: str
    channels: int
    #: Their samples' places in the batch, their (N, 2) sizes, and where each starts in the block and the last ends.
    places: np.ndarray
    sizes: np.ndarray
    bounds: np.ndarray
    #: What messages call them, with a zero between each two.
    names: str
    views: list[View]


class RecordedBatch(NamedTuple):
    """All that is left to do for a batch, in a form that can leave a worker."""

    count: int  # type: ignore[assignment]
    #: The collated batch or, for a `collate_fn`, the samples, which are pickled to leave a worker. Either has Slots.
    outline: Any
    groups: list[SourceGroup]
    block: Any
    #: By field, the places and the stacked values of the samples that the dataset's own code has finished.
    finished: dict[int, tuple[np.ndarray, torch.Tensor]]


def with_images_made(value: Any) -> Any:
    """A copy of `value` in which each record has been made by its own library."""
    return replaced(value, lambda part: part.value() if type(part) is Record else part)


def packed(samples: list[Any], collates: bool, leaves_process: bool, caches: bool) -> RecordedBatch:
    """Pack samples that hold records into a RecordedBatch. With `collates`, the rest is collated as torch does."""
    fields: Fields = []
    finished: dict[int, tuple[np.ndarray, torch.Tensor]] = {}
    outline: Any = _collated(samples, fields, finished) if collates else _with_slots(samples, fields)
    if leaves_process and not collates:
        try:
            outline = dumps(outline)
        except Exception:
            raise TooVaried(
                "Its samples do not pickle, so only what the `collate_fn` makes can leave a worker."
            ) from None
    alike = _alike(fields)
    if len(alike) > max(_FEW_GROUPS, len(fields), sum(map(len, fields)) // _LEAST_IMAGES_A_GROUP):
        raise TooVaried("Its images are scaled or converted with other numbers each, so they cannot run together.")
    size = sum(source.data.nbytes for members in alike.values() for _, source in members)
    block, groups, end = new_block(size, leaves_process and size > 0), [], 0
    for (layout, channels, *views), members in alike.items():
        places, sources = [place for place, _ in members], [source for _, source in members]
        bounds = np.cumsum([end, *(source.data.nbytes for source in sources)])
        _write(sources, np.asarray(block), bounds.tolist())
        sizes, end = np.array([(source.height, source.width) for source in sources]), int(bounds[-1])
        start, names = Geometry(sizes, channels, True), "\0".join(source.name for source in sources)
        views = [_view(field, [fields[field][place] for place in places], start, caches) for field, *_ in views]
        groups.append(SourceGroup(layout, channels, np.array(places), sizes, bounds, names, views))
    return RecordedBatch(len(samples), outline, groups, block, finished)


def _write(sources: Sequence[PixelSource], block: np.ndarray, bounds: list[int]) -> None:
    for source, start, end in zip(sources, bounds, bounds[1:], strict=False):
        block[start:end].reshape(source.data.shape)[...] = source.data


def _collated(samples: list[Any], fields: Fields, finished: dict[int, Any]) -> Any:
    """As `default_collate`, but with a Slot for each field that has records."""
    theirs = private.collate_functions()

    def collate_images(values: Sequence[Any], **_: Any) -> Any:
        records = {place: value for place, value in enumerate(values) if type(value) is Record}
        # Unless they are alike, torch promotes them or raises its error, as it does for a negative stride.
        if not records or len(set(map(_stacking_key, values))) > 1 or any(map(may_be_reversed, records.values())):
            return default_collate(with_images_made(values) if records else values)  # type: ignore[arg-type]
        if others := [place for place in range(len(values)) if place not in records]:
            finished[len(fields)] = np.array(others), default_collate([values[place] for place in others])
        fields.append(records)
        return Slot(len(fields) - 1)

    return private.collated(samples, {**theirs, **dict.fromkeys((Record, torch.Tensor, np.ndarray), collate_images)})


def _stacking_key(value: Any) -> Any:
    """A key that is equal for values that stack into one tensor of their own dtype."""
    if type(value) is Record:
        return value.form is np.ndarray, value.pixels.shape, value.pixels.dtype  # type: ignore[union-attr]
    if type(value) is np.ndarray:
        return True, value.shape, TORCH_DTYPES.get(value.dtype)
    plain = isinstance(value, torch.Tensor) and value.is_cpu and not (value.requires_grad or value.is_nested)
    return (False, tuple(value.shape), value.dtype) if plain else None


def _with_slots(samples: list[Any], fields: Fields) -> list[Any]:
    """The samples with a Slot for each record. A sample's first record is added to the first field, and so on."""

    def with_slots(place: int, sample: Any) -> Any:
        numbers: dict[Record, int] = {}  # one that is there twice stays one object

        def slot(part: Any) -> Any:
            if type(part) is not Record:
                return part
            if (field := numbers.setdefault(part, len(numbers))) == len(fields):
                fields.append({})
            fields[field][place] = part
            return Slot(field)

        return replaced(sample, slot)

    return [with_slots(place, sample) for place, sample in enumerate(samples)]


def _alike(fields: Fields) -> dict[tuple[Any, ...], list[tuple[int, PixelSource]]]:
    """Group the sources, each with its sample's place, by what has to be equal for them to run together."""
    views = collections.defaultdict(list)
    for field, records in enumerate(fields):
        has_patches = any(record.pixels.patch for record in records.values())  # type: ignore[union-attr]
        for place, record in records.items():
            pixels: Any = record.pixels
            ending = pixels.axes, pixels.dtype, record.form, has_patches and pixels.shape
            views[place, pixels.source, pixels.first_channels].append((field, shared_steps(pixels), *ending))
    alike = collections.defaultdict(list)
    for (place, source, channels), own in views.items():
        alike[(source.layout, channels, *own)].append((place, source))
    return {kind: sorted(members, key=lambda member: member[0]) for kind, members in alike.items()}


def _view(field: int, records: list[Record], start: Geometry, caches: bool) -> View:
    """Lower one field's records to primitives. With `caches`, the leading steps that can be kept come separately."""
    images: list[Any] = [record.pixels for record in records]
    counts, keys = [0] * len(images), None
    if caches and all(one.source.key for one in images):
        counts = same_each_epoch(images)
        keys = np.array([_key(one, count) for one, count in zip(images, counts, strict=True)], np.uint64)
    leading, middle = lowered([one.steps[:count] for one, count in zip(images, counts, strict=True)], start)
    steps, _ = lowered([one.steps[count:] for one, count in zip(images, counts, strict=True)], middle)
    first = images[0]
    return View(field, leading, keys, steps, first.floats, first.axes, first.dtype, records[0].form, _patches(images))


def _key(pixels: Pixels, count: int) -> int:
    """An image's key in the cache, from its file and its first `count` steps."""
    return xxhash.xxh3_64_intdigest(repr((pixels.source.key, pixels.first_channels, pixels.steps[:count])).encode())


def _patches(images: Sequence[Pixels]) -> tuple[np.ndarray, np.ndarray] | None:
    """The places and the values of all that is pasted on the finished images, or None if there is nothing."""
    places, values = [], []
    for row, one in enumerate(images):
        if one.patch is not None:
            channels, ys, xs = np.ix_(*map(range, one.patch.values.shape))
            lines = (row * one.channels + channels) * one.height + one.patch.top + ys
            places.append((lines * one.width + one.patch.left + xs).ravel())
            values.append(one.patch.values.ravel())
    return (np.concatenate(places), np.concatenate(values)) if places else None
