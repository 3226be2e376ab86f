"""The boxes of a detection set, for all its images in flat arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from gpufeed.columns import Column
from gpufeed.columns.keypoints import Keypoints
from gpufeed.errors import DataError


@dataclass(frozen=True, eq=False)
class Objects(Column):
    """Image i owns the boxes `starts[i]` to `starts[i + 1]`. The callables must pickle."""

    starts: np.ndarray
    #: (M, 4) xyxy: pixels, or with `relative` shares of the image's sides. A source refuses swapped corners itself.
    boxes: np.ndarray
    labels: np.ndarray
    #: (N,) int64.
    image_id: np.ndarray
    #: From a box's number to its place in the user's files, such as "labels.csv, row 12".
    place: Callable[[int], str]
    relative: bool = False
    #: (M,) where the annotations give them.
    area: np.ndarray | None = None
    iscrowd: np.ndarray | None = None
    #: (N, 2) height and width as the annotations declare them, 0 where they do not, and each image's place there.
    declared: np.ndarray | None = None
    declared_place: Callable[[int], str] | None = None
    #: From a box's number and the image's height and width to its (H, W) uint8 instance mask.
    mask: Callable[[int, int, int], np.ndarray] | None = None
    #: With a row for each box.
    keypoints: Keypoints | None = None
    #: By image, what is wrong with its keypoints. That is raised when its batch is made, so that `on_error` covers it.
    faults: Mapping[int, list[str]] = field(default_factory=dict)
    kind = "objects"

    def __len__(self) -> int:
        return len(self.starts) - 1

    def clipped(
        self, rows: np.ndarray, numbers: np.ndarray, owner: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`boxes_on` for a whole batch, and the places of the images for which that would raise."""
        sides = sizes[owner][:, [1, 0, 1, 0]].astype(np.float64)
        boxes = (self.boxes[numbers] * (sides if self.relative else 1.0)).clip(0, sides)
        wrong = np.zeros(len(rows), bool)
        if self.declared is not None:
            wrong = self.declared[rows].all(axis=1) & (self.declared[rows] != sizes).any(axis=1)
        wrong[owner[(boxes[:, 2:] <= boxes[:, :2]).any(axis=1)]] = True
        if self.faults:
            wrong |= [row in self.faults for row in rows.tolist()]
        return boxes, np.flatnonzero(wrong)

    def boxes_on(self, row: int, height: int, width: int, image: str) -> np.ndarray:
        """The boxes of one image in pixels, clipped to its real size, or a DataError if they cannot belong to it."""
        if row in self.faults:
            raise DataError(self.faults[row][0])
        if self.declared is not None and self.declared[row].all() and tuple(self.declared[row]) != (height, width):
            declared_height, declared_width = self.declared[row]
            turned = (declared_width, declared_height) == (height, width)
            raise DataError(
                f"{self.declared_place(row) if self.declared_place else image}: the annotation is for "
                f"{declared_width}×{declared_height} pixels, but {image} has {width}×{height}. "
                + ("Try the other value of the source's `exif`." if turned else "Was the image resized afterwards?")
            )
        sides = np.array([width, height, width, height], np.float64)
        boxes = self.boxes[self.starts[row] : self.starts[row + 1]] * (sides if self.relative else 1.0)
        clipped = boxes.clip(0, sides)
        outside = np.flatnonzero((clipped[:, 2:] <= clipped[:, :2]).any(axis=1))
        if len(outside):
            raise DataError(
                f"{self.place(int(self.starts[row] + outside[0]))}: the box {boxes[outside[0]].round(2).tolist()} "
                f"lies wholly outside {image}, which has {width}×{height} pixels. Correct the box or remove it."
            )
        return clipped
