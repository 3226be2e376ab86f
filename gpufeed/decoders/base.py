"""What a decoder is, what it is given, and what it gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from gpufeed.backends.base import PlanPart
from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.pictures import Decoding
from gpufeed.primitives import Flip, Primitive

#: By EXIF orientation: whether the rows, and whether the columns, are reversed. From 5 on, the axes are swapped first.
MIRRORED = np.array([[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)


@dataclass(frozen=True, eq=False)
class Pictures:
    """Image files whose sizes are known. Plain JPEGs and PNGs are still encoded."""

    files: FileBatch
    #: The (N, 2) heights and widths once they are upright, and the EXIF orientations. None if all are upright.
    sizes: np.ndarray
    orientations: np.ndarray | None
    #: By place, the upright (H, W, C) pixels of all other files.
    pixels: dict[int, np.ndarray]
    how: Decoding
    name: Callable[[int], str]

    def take(self, places: np.ndarray) -> Pictures:
        listed = places.tolist()
        return Pictures(
            self.files.take(places),
            self.sizes[places],
            None if self.orientations is None else self.orientations[places],
            {new: self.pixels[old] for new, old in enumerate(listed) if old in self.pixels},
            self.how,
            lambda place: self.name(listed[place]),
        )


class DecodedImages(NamedTuple):
    """What a decoder has made of some pictures."""

    #: On the device, and the steps that they still need.
    images: ImageBatch
    steps: list[Primitive]
    #: Which it has decoded, if not all. The pixels of the others mean nothing.
    done: np.ndarray | None = None


@dataclass(frozen=True)
class Decoder(PlanPart):
    """Decodes the pictures that it can, and may run the leading steps as it does. The next decoder gets the rest."""

    #: What `explain()` says of it, with a place for the device.
    description: ClassVar[str]

    def accepts(self, pictures: Pictures) -> np.ndarray:
        """A flag for each picture that it is worth trying."""
        raise NotImplementedError

    def takes(self, steps: Sequence[Primitive], finishes: bool) -> int:
        """How many of the leading steps it runs. Unless it `finishes` the batch, that is at most the first."""
        return 0

    def run(
        self, pictures: Pictures, steps: list[Primitive], finishes: bool, workspace: Workspace
    ) -> DecodedImages | None:
        """None if it has decoded none."""
        raise NotImplementedError

    def others_succeeded(self, device: torch.device) -> None:
        """Called once later decoders have decoded all that this one left."""

    def release(self) -> None:
        """Free the memory that `run` has kept. It can still be used."""


def as_stored(rectangles: np.ndarray, sizes: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Where rectangles (top, left, height, width) on upright images of these sizes lie in the images as stored."""
    corners, extents = rectangles[:, :2], rectangles[:, 2:]
    corners = np.where(MIRRORED[orientations], sizes - corners - extents, corners)
    both = np.concatenate([corners, extents], axis=1)
    return np.where(orientations[:, None] >= 5, both[:, [1, 0, 3, 2]], both)


def upright(images: ImageBatch, orientations: np.ndarray) -> ImageBatch:
    """Images that were decoded as stored. No pixel moves."""
    mirrored = MIRRORED[orientations]
    return images.flipped(Flip(mirrored[:, 1], mirrored[:, 0], orientations >= 5))
