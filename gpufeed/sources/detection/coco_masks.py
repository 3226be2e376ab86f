"""COCO's instance masks: kept as the file has them, and drawn to pycocotools' exact pixels when needed."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.files import Strings

# COCO traces outlines on a grid this many times finer than the pixels.
_FINE = 5
_LONGEST_OUTLINE = 1_000_000


class InstanceMasks:
    """The `segmentation` of each annotation, with no Python object for any."""

    def __init__(self, place: Callable[[int], str]) -> None:
        self._place = place
        # An annotation has parts, and a part has numbers: one polygon's coordinates, or plain run lengths.
        self._numbers = array("d")
        self._part_ends = array("q", [0])
        self._annotation_ends = array("q", [0])
        self._packed_runs = Strings()
        # Height and width for run lengths, zeros for polygons.
        self._sizes = array("q")

    def append(self, segmentation: Any) -> None:
        """Add the next annotation's, or raise a ValueError that says what is wrong with it."""
        packed, size = "", (0, 0)
        if not segmentation:
            raise ValueError("it has no `segmentation`. Add one, or set `masks: false`")
        try:
            if isinstance(segmentation, Mapping):
                height, width = size = int(segmentation["size"][0]), int(segmentation["size"][1])
                counts = segmentation["counts"]
                counts = counts.decode() if isinstance(counts, bytes) else counts
                packed, parts = (counts, []) if isinstance(counts, str) else ("", [counts])
                valid = height > 0 and width > 0
            else:
                parts = [segmentation] if isinstance(segmentation[0], int | float | str) else segmentation
                valid = not any(len(part) % 2 for part in parts)
            numbers, sides = [array("d", map(float, part)) for part in parts], array("q", size)
        except (TypeError, ValueError, LookupError, OverflowError):
            valid = False
        if not valid:
            raise ValueError("its `segmentation` is neither lists of x, y pairs nor `size` and `counts`. Correct it")
        for part in numbers:
            self._numbers.extend(part)
            self._part_ends.append(len(self._numbers))
        self._sizes.extend(sides)
        self._packed_runs.append(packed)
        self._annotation_ends.append(len(self._part_ends) - 1)

    def __call__(self, annotation: int, height: int, width: int) -> np.ndarray:
        ends = self._part_ends[self._annotation_ends[annotation] : self._annotation_ends[annotation + 1] + 1]
        parts = [np.array(self._numbers[ends[part] : ends[part + 1]]) for part in range(len(ends) - 1)]
        size = tuple(self._sizes[2 * annotation : 2 * annotation + 2])
        try:
            if size == (0, 0):
                by_column = np.zeros(height * width, np.uint8)
                for polygon in parts:
                    by_column |= _paint(_polygon_runs(polygon.reshape(-1, 2), height, width), height * width)
            elif size == (height, width):
                by_column = _paint(parts[0] if parts else _unpack(self._packed_runs[annotation]), height * width)
            else:
                raise ValueError(f"is for {size[1]}×{size[0]} pixels, but the image has {width}×{height}")
        except ValueError as error:
            raise DataError(f"{self._place(annotation)}: its mask {error}. Correct its `segmentation`.") from None
        return np.ascontiguousarray(by_column.reshape(width, height).T)


def _paint(runs: np.ndarray, pixels: int) -> np.ndarray:
    """From lengths of alternate runs, of 0 first, to pixels."""
    if not ((runs >= 0) & (runs <= pixels) & (runs == np.floor(runs))).all() or runs.sum() != pixels:
        raise ValueError(f"has run lengths that do not add up to the image's {pixels:,} pixels")
    return np.repeat((np.arange(len(runs)) & 1).astype(np.uint8), runs.astype(np.int64))


def _unpack(text: str) -> np.ndarray:
    """Run lengths from COCO's text: signed numbers of five bits a character, with a sixth bit for "more follows"."""
    codes = np.frombuffer(text.encode("utf-8", "replace"), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or ((codes < 0) | (codes > 63)).any() or codes[-1] & 32:
        raise ValueError("has damaged `counts`")
    last = np.flatnonzero((codes & 32) == 0)
    first = np.concatenate([[0], last[:-1] + 1])
    digits = np.arange(len(codes)) - np.repeat(first, last - first + 1)
    values = codes & 31
    values[last] -= 2 * (values[last] & 16)
    runs = np.add.reduceat(values << (5 * digits.clip(max=12)), first)
    # From the fourth on, each is the difference from the last run of the same colour.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs


def _polygon_runs(points: np.ndarray, height: int, width: int) -> np.ndarray:
    """Run lengths, down the columns, of a polygon's inside."""
    if not (np.abs(points) <= _LONGEST_OUTLINE).all():
        raise ValueError("has a point that is not a number, or lies far outside the image")
    start = (points * _FINE + 0.5).astype(np.int64)
    end = np.roll(start, -1, axis=0)
    spans = np.abs(end - start)
    steps = spans.max(axis=1)
    if steps.sum() > _FINE * _LONGEST_OUTLINE:
        raise ValueError(f"has an outline longer than the limit of {_LONGEST_OUTLINE:,} pixels")

    # Each edge is measured from its lower end on its longer axis, so that both directions round alike.
    backwards = np.where(spans[:, 0] >= spans[:, 1], start[:, 0] > end[:, 0], start[:, 1] > end[:, 1])
    low, high = np.where(backwards[:, None], end, start), np.where(backwards[:, None], start, end)
    edge = np.repeat(np.arange(len(steps)), steps + 1)
    along = np.arange(len(edge)) - ((steps + 1).cumsum() - steps - 1)[edge]
    along = np.where(backwards[edge], steps[edge] - along, along)
    slopes = (high - low) / steps.clip(min=1)[:, None]
    x, y = (low[edge] + slopes[edge] * along[:, None] + 0.5).astype(np.int64).T

    # Inside and outside swap wherever the outline crosses the middle of a column.
    moved = np.flatnonzero(x[1:] != x[:-1])
    column, remainder = np.divmod(x[moved + 1] - (x[moved + 1] > x[moved]) - _FINE // 2, _FINE)
    row = np.ceil(((np.minimum(y[moved], y[moved + 1]) + 0.5) / _FINE - 0.5).clip(0, height)).astype(np.int64)
    swaps = np.sort((column * height + row)[(remainder == 0) & (column >= 0) & (column < width)])
    return np.diff(swaps, prepend=0, append=height * width)
