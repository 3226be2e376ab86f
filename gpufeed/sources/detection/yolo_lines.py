"""The lines of YOLO label files: boxes, polygons, oriented boxes, and boxes with keypoints."""

from __future__ import annotations

import math
from array import array
from typing import Literal

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.sources import faults
from gpufeed.sources.detection.base import PlaceInFiles

LongLines = Literal["polygons", "keypoints"]

# As shares of the image's sides.
_SLACK = 0.02
#: A box may overhang its image, but a number beyond this is in pixels or per cent.
LARGEST_SHARE = 2


class Lines:
    """What has been read so far. Of a long line both readings are kept, as only all lines together tell which holds."""

    def __init__(self, keeps_points: bool = False) -> None:
        self._after_boxes = array("f") if keeps_points else None
        self.image, self.numbers = array("q"), array("q")
        #: For each line: how many numbers follow the class, its first five numbers, and the box round its points.
        self._counts, self._heads, self._hulls = array("q"), array("d"), array("d")
        self._lengths: set[int] = set()
        self._flagged = self._parallelograms = True
        self._points = self._points_in_box = 0

    def add(self, row: int, file: str, text: str) -> None:
        for number, line in enumerate(text.splitlines(), 1):
            words = line.partition("#")[0].split()
            if not words:
                continue
            try:
                values = list(map(float, words))
            except ValueError:
                values = []
            if len(values) < 5 or len(values) == 6:
                message = (
                    f"{file}, line {number}: {line.strip()[:80]!r} is not five numbers. Write the class, the centre's "
                    "x and y, the width and the height, such as `0 0.5 0.5 0.2 0.1`, or the class and a polygon."
                    + (" Remove the score, the angle or the id at its end." if len(values) == 6 else "")
                )
                faults.report("annotation", [message])
                continue
            self.image.append(row)
            self.numbers.append(number)
            self._counts.append(len(values) - 1)
            self._heads.extend(values[:5])
            if self._after_boxes is not None:
                self._after_boxes.extend(values[5:])
            elif len(values) > 5:
                self._add_long(values[1:])

    def _add_long(self, values: list[float]) -> None:
        xs, ys = values[::2], values[1::2]
        self._hulls.extend((min(xs), min(ys), max(xs), max(ys)) if math.isfinite(sum(values)) else [math.nan] * 4)
        self._lengths.add(len(values))
        if len(self._lengths) > 1:  # every pose has as many points as the others
            return
        x, y, width, height, *rest = values
        self._flagged &= len(rest) % 3 == 0 and {*rest[2::3]} <= {0, 1, 2}
        self._parallelograms &= len(values) == 8 and all(abs(v[0] - v[1] + v[2] - v[3]) < _SLACK / 4 for v in (xs, ys))
        self._points += len(ys) - 2
        if abs(x - 0.5) + width / 2 < 0.5 + _SLACK and abs(y - 0.5) + height / 2 < 0.5 + _SLACK:
            self._points_in_box += sum(
                max(across, down) <= 0 or max(abs(across - x) - width / 2, abs(down - y) - height / 2) < _SLACK
                for across, down in zip(xs[2:], ys[2:], strict=False)
            )

    @property
    def long(self) -> np.ndarray:
        """The places of the lines that have more than a box."""
        return np.flatnonzero(np.array(self._counts) > 4)

    def after_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """If it keeps points: all numbers that follow a box, and how many each line has."""
        return np.array(self._after_boxes), np.array(self._counts) - 4

    def guess(self, place: PlaceInFiles) -> LongLines:
        if len(self._lengths) != 1 or self._parallelograms:
            return "polygons"
        if self._flagged:
            return "keypoints"
        if min(self._lengths) % 2 == 0 and self._points_in_box >= 0.75 * self._points:
            raise ConfigError(
                f"{place(self.long[0])}: this could be a polygon, or a box and the keypoints in it, as could the other "
                "long lines. Set `long_lines` to polygons or to keypoints.",
                key="long_lines",
            )
        return "polygons"

    def boxes(self, long_lines: LongLines, place: PlaceInFiles) -> tuple[np.ndarray, np.ndarray]:
        """Each line's class, centre and sides, and a mask of the lines that can be read."""
        numbers, odd = np.array(self._heads).reshape(-1, 5), np.array(self._counts) % 2 == 1
        if long_lines == "keypoints":
            return numbers, np.ones_like(odd)
        low, high = np.hsplit(np.array(self._hulls).reshape(-1, 4), 2)
        numbers[self.long, 1:] = np.hstack([(low + high) / 2, high - low])
        messages = (
            f"{place(line)}: the {self._counts[line]} numbers after the class are not a polygon's pairs of x and y. "
            "Remove any score at the end or, if they are a box and its keypoints, set `long_lines: keypoints`."
            for line in np.flatnonzero(odd).tolist()
        )
        faults.report("annotation", messages)
        return numbers, ~odd
