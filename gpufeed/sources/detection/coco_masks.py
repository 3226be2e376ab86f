"""COCO's instance masks: kept as the file has them, and drawn by pycocotools when needed.

That library trusts its input: it leaves pixels unset where runs are too short, and takes memory for any outline. So
all is checked first.
"""

from __future__ import annotations

import itertools
import re
from array import array
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.files import Strings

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
        """The annotation's mask, as (H, W) uint8."""
        try:
            return self._drawn(annotation, height, width)
        except ValueError as error:
            raise DataError(f"{self._place(annotation)}: its mask {error}. Correct its `segmentation`.") from None

    def _drawn(self, annotation: int, height: int, width: int) -> np.ndarray:
        from pycocotools import mask

        ends = self._part_ends[self._annotation_ends[annotation] : self._annotation_ends[annotation + 1] + 1]
        parts = [np.array(self._numbers[start:end]) for start, end in itertools.pairwise(ends)]
        size = tuple(self._sizes[2 * annotation : 2 * annotation + 2])
        if size == (0, 0):
            # Fewer than three points enclose nothing, and pycocotools would take two for a box.
            polygons = [part for part in parts if len(part) >= 6]
            if not polygons:
                return np.zeros((height, width), np.uint8)
            for polygon in polygons:
                _check_outline(polygon.reshape(-1, 2))
            return mask.decode(mask.merge(mask.frPyObjects(polygons, height, width)))
        if size != (height, width):
            raise ValueError(f"is for {size[1]}×{size[0]} pixels, but the image has {width}×{height}")
        if parts:
            _check_runs(parts[0], height * width)
            return mask.decode(mask.frPyObjects({"size": size, "counts": parts[0]}, height, width))
        _check_runs(_run_lengths(self._packed_runs[annotation]), height * width)
        return mask.decode({"size": size, "counts": self._packed_runs[annotation]})


def _check_outline(points: np.ndarray) -> None:
    if not (np.abs(points) <= _LONGEST_OUTLINE).all():
        raise ValueError("has a point that is not a number, or lies far outside the image")
    if np.abs(np.diff(points, axis=0, append=points[:1])).max(axis=1).sum() > _LONGEST_OUTLINE:
        raise ValueError(f"has an outline longer than the limit of {_LONGEST_OUTLINE:,} pixels")


def _check_runs(runs: np.ndarray, pixels: int) -> None:
    if not ((runs >= 0) & (runs <= pixels) & (runs == np.floor(runs))).all() or runs.sum() != pixels:
        raise ValueError(f"has run lengths that do not add up to the image's {pixels:,} pixels")


def _run_lengths(text: str) -> np.ndarray:
    """The numbers in packed `counts`, which pycocotools has no call to give or to check.

    They are signed, with five bits in a character and a sixth for "more follows".
    """
    if not re.fullmatch("([P-o]{0,6}[0-O])+", text):
        raise ValueError("has damaged `counts`")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    last = np.flatnonzero(codes < 32)
    first = np.concatenate([[0], last[:-1] + 1])
    values = codes & 31
    values[last] -= 2 * (values[last] & 16)
    runs = np.add.reduceat(values << 5 * (np.arange(len(codes)) - np.repeat(first, last - first + 1)), first)
    # From the fourth on, each is the difference from the last run of the same colour.
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
