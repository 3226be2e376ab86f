"""Preview a Dataset that does not say what its fields are."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from gpufeed.base.nested import Way, leaves
from gpufeed.base.rng import scramble
from gpufeed.errors import ConfigError, DataError, plain
from gpufeed.tools.preview.drawing import Cell, as_rgb, colour, grid

_ROWS, _READS, _SMALLEST_SIDE, _MOST_REGIONS, _VALUES_SHOWN = 8, 4, 8, 256, 8

#: A sample's parts, with arrays for its tensors and images.
Parts = dict[Way, Any]


def some_samples(dataset: Any) -> dict[int, list[Parts]]:
    """By index, several reads of each of a few samples. A stream gives its first ones, once."""
    if isinstance(dataset, IterableDataset):
        found = {index: [_parts(sample)] for index, sample in enumerate(itertools.islice(dataset, _ROWS))}
    elif hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"):
        count = len(dataset)
        spread = range(count) if count <= _ROWS else (scramble(0, np.arange(4 * _ROWS)) % np.uint64(count)).tolist()
        indices = sorted(list(dict.fromkeys(spread))[:_ROWS])
        found = {index: [_parts(dataset[index]) for _ in range(_READS)] for index in indices}
    else:
        raise ConfigError(f"`data` cannot be a {type(dataset).__name__}. Give a Dataset, a loader or a pipeline file.")
    if not found:
        raise DataError("The dataset has no samples, so there is nothing to show.")
    return found


def draw_samples(samples: dict[int, list[Parts]], classes: Any) -> Image.Image | None:
    """A row for each image of each sample, or None if they have none. Reads that are all alike are drawn once."""
    names = classes if isinstance(classes, Sequence) else ()
    rows = [
        [_cell(parts, way, names) for parts in reads if _is_image(parts.get(way))]
        for reads in samples.values()
        for way in _image_ways(reads[0])
    ]
    if not rows:
        return None
    if all(np.array_equal(cell.pixels, row[0].pixels) for row in rows for cell in row):
        return grid(["as delivered"], [row[:1] for row in rows], [])
    return grid([f"augmentation {number + 1}" for number in range(_READS)], rows, [])


def describe_samples(samples: dict[int, list[Parts]]) -> str:
    lines = []
    for index, (parts, *_) in samples.items():
        lines.append(f"sample {index}")
        lines += [f"  {''.join(f'[{key!r}] ' for key in way)}{_text(value)}" for way, value in parts.items()]
    return plain("\n".join(lines))


def _parts(sample: Any) -> Parts:
    parts: Parts = {}
    for way, value, _ in leaves(dict(sample) if isinstance(sample, Mapping) else sample):
        if isinstance(value, Image.Image):
            value = np.asarray(
                value if value.mode in ("L", "P", "F") or value.mode.startswith("I") else value.convert("RGB")
            )
        elif isinstance(value, torch.Tensor):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        parts[way] = value.copy() if isinstance(value, np.ndarray) else value  # a dataset may fill one buffer again
    return parts


def _planes(value: np.ndarray) -> np.ndarray:
    """(C, H, W), with the channels taken to be the shorter end."""
    if value.ndim == 2:
        return value[None]
    return value if value.shape[0] <= value.shape[2] else value.transpose(2, 0, 1)


def _is_image(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3) or value.dtype.kind not in "biuf":
        return False
    return min(_planes(value).shape[1:]) >= _SMALLEST_SIDE


def _image_ways(parts: Parts) -> list[Way]:
    """The first image, and any other that is no mask."""
    ways = [way for way, value in parts.items() if _is_image(value)]
    return ways[:1] + [way for way in ways[1:] if not _is_mask(way, parts[way], parts[ways[0]])]


def _is_mask(way: Way, value: Any, image: np.ndarray) -> bool:
    if not _is_image(value) or value is image or _planes(value).shape[1:] != _planes(image).shape[1:]:
        return False
    return way[-1] == "masks" or (len(_planes(value)) == 1 and value.dtype.kind != "f")


def _cell(parts: Parts, way: Way, names: Sequence[Any]) -> Cell:
    image = _planes(parts[way])
    finite = image[np.isfinite(image)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    white = 255 if image.dtype == np.uint8 else 1
    stretched = low < 0 or high > white  # as after a normalisation

    def name(label: int) -> str:
        return str(names[label] if 0 <= label < len(names) else label)

    label = next((value for value in parts.values() if np.ndim(value) == 0 and value is not None), "")
    words = [
        name(int(label)) if np.asarray(label).dtype.kind in "iu" else str(label),
        f"{image.shape[2]}x{image.shape[1]}",
    ]
    caption = ", ".join(filter(None, [*words, f"{low:.3g} to {high:.3g}" * stretched]))
    low, high = (low, high) if stretched else (0, white)
    cell = Cell(as_rgb(image.astype(np.float32), low, high, True), caption)
    for other, value in parts.items():
        if _is_mask(other, value, parts[way]) and other[-1] == "masks":
            cell.regions += [(mask > 0, colour(at + 1)) for at, mask in enumerate(value.reshape(-1, *image.shape[1:]))]
        elif _is_mask(other, value, parts[way]):
            mask = _planes(value)[0]
            cell.regions += [(mask == at, colour(at)) for at in np.unique(mask)[:_MOST_REGIONS].tolist() if at]
        elif other[-1:] == ("boxes",) and np.ndim(value) == 2 and value.shape[1] == 4:
            labels = np.resize(parts.get((*other[:-1], "labels"), 1), len(value)).tolist()
            cell.boxes = [(box, name(at), colour(at)) for box, at in zip(value.tolist(), labels, strict=True)]
    return cell


def _text(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return textwrap.shorten(repr(value), 100, placeholder=" ...")
    shown = np.array2string(value.reshape(-1)[:_VALUES_SHOWN], precision=4, max_line_width=200).strip("[]")
    return f"{value.dtype} {list(value.shape)}: {shown}{' ...' if value.size > _VALUES_SHOWN else ''}"
