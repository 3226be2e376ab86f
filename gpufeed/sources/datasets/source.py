"""A user's map-style Dataset as a source: its code gives pixels and labels, and our transforms follow.

Keypoints that come without a visibility get 1, and those with a NaN get 0.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, default_collate

from gpufeed.base.randomness import PrivateRandomness
from gpufeed.columns import PIXEL_KINDS, Array, Column, Decoded, Host, Kind
from gpufeed.errors import ConfigError, DataError
from gpufeed.sources.datasets.parts import SamplePart, Stated, find_parts
from gpufeed.sources.datasets.pixels import image_pixels, looks_like_image, plane_pixels
from gpufeed.sources.datasets.points import as_points, points_column
from gpufeed.sources.fetching import Fetched, UserCode, WrongSample
from gpufeed.sources.samples import Samples

_LOOKED_AT = 4


@dataclass(frozen=True, eq=False)
class Prepared:
    """The dataset's samples as tuples of (H, W, C) pixels and of labels."""

    dataset: Any
    parts: tuple[SamplePart, ...]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[Any, ...]:
        return self.prepare(self.dataset[row])

    def prepare(self, sample: Any) -> tuple[Any, ...]:
        found = _by_key(sample)
        if found.keys() != {part.key for part in self.parts}:
            raise WrongSample("it has other parts than the first sample. Give all samples one structure.")
        return tuple(_prepared(found[part.key], part) for part in self.parts)


@dataclass(frozen=True, eq=False)
class DatasetReader(UserCode):
    """`prepared` gives the samples by row, as Prepared does."""

    prepared: Any
    parts: tuple[SamplePart, ...]
    in_workers: bool = True

    def read(self, row: int) -> tuple[Any, ...]:
        return self.prepared[row]

    def columns_of(self, samples: list[Any], rows: np.ndarray) -> Fetched:
        columns = _columns(self.parts, samples, rows.tolist())
        return Fetched({"index": Array(rows.copy()), **columns}, np.arange(len(rows)))


def open_dataset(dataset: Any, stated: Mapping[Any, Stated], moves: bool) -> tuple[Samples, bool]:
    """The samples, and whether they are dicts. `moves` says whether some step moves pixels."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise ConfigError(f"{type(dataset).__name__} is not a map-style Dataset with a length, which a Pipeline needs.")
    examples = _examples(dataset)
    try:
        parts = find_parts([_by_key(example) for example in examples], stated, moves)
        prepared = Prepared(dataset, parts)
        columns = _columns(parts, [_first_sound(prepared, examples)], [0])
    except WrongSample as error:
        raise DataError(f"A sample of {type(dataset).__name__}: {error}") from None
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", ())
    notes = tuple(
        f"`{part.name}` has the image's size, so it follows the geometry as {'an' if part.kind == 'image' else 'a'} "
        f"{part.kind}."
        for part in [part for part in parts if part.kind in PIXEL_KINDS][1:]
    )
    samples = Samples(columns, tuple(columns), len(prepared), notes=notes, reader=DatasetReader(prepared, parts))
    if isinstance(classes, list | tuple) and "label" in columns:
        plain = all(type(name) in (str, int) for name in classes)
        samples = replace(samples, classes=tuple(classes), fitted={"classes": list(classes)} if plain else {})
    return samples, isinstance(examples[0], Mapping)


def _examples(dataset: Any) -> list[Any]:
    """A few samples, read without using up the global generators."""
    count, examples = len(dataset), []
    if not count:
        raise DataError(f"{type(dataset).__name__} has no samples. Check its paths and filters.")
    rows = np.unique(np.linspace(0, count - 1, min(count, _LOOKED_AT)).astype(np.int64)).tolist()
    with PrivateRandomness():
        for row in rows:
            with contextlib.suppress(Exception):
                examples.append(dataset[row])
        return examples or [dataset[0]]


def _first_sound(prepared: Prepared, examples: list[Any]) -> tuple[Any, ...]:
    """The first example that is as the others are. An odd one is left to `on_error`."""
    for example in examples:
        with contextlib.suppress(WrongSample):
            return prepared.prepare(example)
    return prepared.prepare(examples[0])


def _by_key(sample: Any) -> dict[Any, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    return dict(enumerate(sample)) if isinstance(sample, tuple | list) else {0: sample}


def _prepared(value: Any, part: SamplePart) -> Any:
    if part.kind == "value":
        return value
    if part.kind == "keypoints":
        return as_points(value, part.name, part.shape)
    if not looks_like_image(value):
        raise WrongSample(f"its `{part.name}` is a {type(value).__name__}, not an image. Return one in every sample.")
    if part.kind == "mask":
        return plane_pixels(value, part.layout)
    pixels = image_pixels(value, part.layout, part.raw)
    if isinstance(value, Image.Image) and (pixels.shape[2], part.channels) == (1, 3):
        pixels = pixels.repeat(3, axis=2)
    if (pixels.shape[2], pixels.dtype == np.uint8) != (part.channels, part.eight_bit):
        raise WrongSample(
            f"its `{part.name}` has {pixels.shape[2]} channels of {pixels.dtype}, unlike the samples that were read "
            "first. Convert all images to one form, as with `.convert('RGB')`."
        )
    return pixels


def _columns(parts: Sequence[SamplePart], samples: list[tuple[Any, ...]], rows: list[int]) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for part, values in zip(parts, map(list, zip(*samples, strict=True)), strict=True):
        if part.kind == "value":
            columns[part.name] = _labels(part.name, values)
            continue
        if part.kind == "keypoints":
            columns[part.name] = points_column(values, part.mirrored)
            continue
        if len({pixels.dtype for pixels in values}) > 1:  # masks, of which some need more than 8 bits
            values = [pixels.astype(np.int32) for pixels in values]
        columns[part.name] = _Packed(values, [f"`{part.name}` of dataset[{row}]" for row in rows], part.kind)
    return columns


def _labels(name: str, values: list[Any]) -> Column:
    try:
        batch = default_collate(values)
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise DataError(f"`{name}` cannot be stacked into a batch: {error}. Give it one type and shape.") from None
    return Array(batch) if isinstance(batch, torch.Tensor) else Host(_Ready(batch))


@dataclass(frozen=True, eq=False)
class _Ready:
    batch: Any

    def __call__(self, rows: np.ndarray) -> Any:
        return self.batch


class _Packed(Decoded):
    """It leaves a worker as one tensor, which torch sends through shared memory and not through a pipe."""

    def __reduce__(self) -> tuple[Any, ...]:
        values = torch.from_numpy(np.concatenate([array.reshape(-1) for array in self.pixels]))
        return _unpacked, (values, [array.shape for array in self.pixels], self.titles, self.kind)


def _unpacked(values: torch.Tensor, shapes: list[tuple[int, int, int]], names: list[str], kind: Kind) -> _Packed:
    ends = list(itertools.accumulate(height * width * channels for height, width, channels in shapes))
    arrays = (part.reshape(shape) for part, shape in zip(np.split(values.numpy(), ends[:-1]), shapes, strict=True))
    return _Packed(list(arrays), names, kind)
