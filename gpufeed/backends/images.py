"""The one form in which images pass from a decoder, a cache or an array to the output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Flip, Geometry, Primitive, Window
from gpufeed.primitives.base import all_equal


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """Images of any sizes in flat memory, with a row of int64 numbers for each.

    Value (c, y, x) of image i is `buffers[homes[i]][offsets[i] + (c, y, x) @ strides[i]]`. Strides may be negative, so
    crops, flips and EXIF turns only change the numbers. There are several buffers where a cache has several slabs.
    """

    buffers: tuple[torch.Tensor, ...]
    homes: np.ndarray
    offsets: np.ndarray
    #: (N, 2) heights and widths.
    sizes: np.ndarray
    strides: np.ndarray
    channels: int

    @classmethod
    def of(cls, tensor: torch.Tensor, rows: np.ndarray | None = None) -> ImageBatch:
        """Some rows of an (N, C, H, W) tensor, or all, in place."""
        rows = np.arange(len(tensor)) if rows is None else rows
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        flat, (step, *strides), count = tensor.as_strided((span,), (1,)), tensor.stride(), len(rows)
        sizes, within = np.broadcast_to(tensor.shape[2:], (count, 2)), np.broadcast_to(strides, (count, 3))
        return cls((flat,), np.zeros(count, np.int64), rows * np.int64(step), sizes, within, tensor.shape[1])

    @classmethod
    def packed(cls, buffer: torch.Tensor, sizes: np.ndarray, channels: int, interleaved: bool) -> ImageBatch:
        """Images that follow each other in `buffer` without gaps, as HWC if `interleaved` and else as CHW."""
        areas, strides = sizes[:, 0] * sizes[:, 1], np.ones((len(sizes), 3), np.int64)
        if interleaved:
            strides[:, 1], strides[:, 2] = sizes[:, 1] * channels, channels
        else:
            strides[:, 0], strides[:, 1] = areas, sizes[:, 1]
        offsets = (areas.cumsum() - areas) * channels
        return cls((buffer,), np.zeros(len(sizes), np.int64), offsets, sizes, strides, channels)

    @classmethod
    def empty(
        cls, workspace: Workspace, sizes: np.ndarray, channels: int, dtype: torch.dtype, interleaved: bool
    ) -> ImageBatch:
        """Room for packed images on the device."""
        count = int(sizes[:, 0] @ sizes[:, 1]) * channels
        return cls.packed(workspace.empty(count, dtype), sizes, channels, interleaved)

    @classmethod
    def merged(cls, parts: Sequence[tuple[np.ndarray, ImageBatch]]) -> ImageBatch:
        """One batch from several of one dtype, each with its images' places in it. No pixel moves."""
        if len(parts) == 1:
            return parts[0][1]
        order, batches = np.concatenate([places for places, _ in parts]).argsort(), [batch for _, batch in parts]
        firsts = np.cumsum([0, *(len(batch.buffers) for batch in batches)])
        homes = np.concatenate([batch.homes + first for batch, first in zip(batches, firsts, strict=False)])
        offsets, sizes, strides = (
            np.concatenate([getattr(batch, name) for batch in batches])[order]
            for name in ("offsets", "sizes", "strides")
        )
        buffers = tuple(buffer for batch in batches for buffer in batch.buffers)
        return cls(buffers, homes[order], offsets, sizes, strides, batches[0].channels)

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffers[0].dtype

    @property
    def device(self) -> torch.device:
        return self.buffers[0].device

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.sizes, self.channels, self.dtype == torch.uint8)

    @property
    def volumes(self) -> np.ndarray:
        """The number of values in each image."""
        return self.sizes[:, 0] * self.sizes[:, 1] * self.channels

    @property
    def is_uniform(self) -> bool:
        """Whether all images lie in one buffer in one way that a tensor can express."""
        return all(map(all_equal, (self.homes, self.sizes, self.strides))) and bool(self.strides[0].min() >= 0)

    def addresses(self) -> np.ndarray:
        """Where each image's first value lies in the device's memory."""
        starts = np.array([buffer.data_ptr() for buffer in self.buffers], np.int64)
        return starts[self.homes] + self.offsets * self.dtype.itemsize

    def in_buffer(self, buffer: torch.Tensor) -> ImageBatch:
        """The same images in a copy of their one buffer."""
        return ImageBatch((buffer,), self.homes, self.offsets, self.sizes, self.strides, self.channels)

    def take(self, rows: slice | np.ndarray) -> ImageBatch:
        numbers = self.homes[rows], self.offsets[rows], self.sizes[rows], self.strides[rows]
        return ImageBatch(self.buffers, *numbers, self.channels)

    def cropped(self, rectangles: np.ndarray) -> ImageBatch:
        """The (top, left, height, width) of each image."""
        require_inside(rectangles, self.sizes)
        offsets = self.offsets + rectangles[:, 0] * self.strides[:, 1] + rectangles[:, 1] * self.strides[:, 2]
        return replace(self, offsets=offsets, sizes=rectangles[:, 2:])

    def flipped(self, step: Flip) -> ImageBatch:
        offsets, sizes, strides = self.offsets, self.sizes, self.strides.copy()
        if step.transpose is not None:
            sizes = np.where(step.transpose[:, None], sizes[:, ::-1], sizes)
            strides[:, 1:] = np.where(step.transpose[:, None], strides[:, :0:-1], strides[:, 1:])
        for axis, mirrored in enumerate((step.vertical, step.horizontal)):
            if mirrored is not None:
                offsets = offsets + mirrored * (sizes[:, axis] - 1) * strides[:, 1 + axis]
                strides[:, 1 + axis] *= 1 - 2 * mirrored
        return replace(self, offsets=offsets, sizes=sizes, strides=strides)

    def after_views(self, steps: Sequence[Primitive]) -> tuple[ImageBatch, list[Primitive]]:
        """The batch after the leading crops and flips, and the steps that are left."""
        images = self
        for done, step in enumerate(steps):
            if isinstance(step, Flip):
                images = images.flipped(step)
            elif isinstance(step, Window) and step.interpolation is None:
                images = images.cropped(step.source)
            else:
                return images, list(steps[done:])
        return images, []

    def by_start(self) -> tuple[torch.Tensor, list[int]]:
        """For a uniform batch: a view whose row i is the image at offset i, and how to permute its rows to NCHW.

        Its axes are in the order of the memory, so that gathering rows copies whole runs.
        """
        shape, strides = [self.channels, *self.sizes[0].tolist()], self.strides[0].tolist()
        axes = sorted(range(3), key=lambda axis: -strides[axis])
        view = self.buffers[self.homes[0]].as_strided(
            (int(self.offsets.max()) + 1, *(shape[axis] for axis in axes)), (1, *(strides[axis] for axis in axes))
        )
        return view, [0, *(1 + axes.index(axis) for axis in range(3))]

    def tensor(self) -> torch.Tensor:
        """(N, C, H, W), for a uniform batch whose images are evenly spaced."""
        buffer, size = self.buffers[self.homes[0]], self.sizes[0].tolist()
        step = int(self.offsets[1] - self.offsets[0]) if len(self) > 1 else self.channels * size[0] * size[1]
        start = buffer.storage_offset() + int(self.offsets[0])
        return buffer.as_strided((len(self), self.channels, *size), (step, *self.strides[0].tolist()), start)

    def on_host(self, place: int) -> np.ndarray:
        """A view of one image of a batch that lies on the host, as (H, W, C)."""
        values = self.buffers[self.homes[place]].numpy()
        start, strides = self.offsets[place] * values.itemsize, self.strides[place, [1, 2, 0]] * values.itemsize
        return np.ndarray((*self.sizes[place], self.channels), values.dtype, values, start, strides.tolist())

    def tensors(self) -> list[torch.Tensor]:
        """Each image of a packed batch as (C, H, W). Editing one does not count as an edit of the others."""
        parts = self.buffers[0].unsafe_split_with_sizes(self.volumes.tolist())
        rows = zip(parts, self.sizes.tolist(), self.strides.tolist(), strict=True)
        return [part.as_strided((self.channels, *size), strides) for part, size, strides in rows]


def require_inside(rectangles: np.ndarray, sizes: np.ndarray) -> None:
    """Kernels trust their numbers, so a window from a faulty transform must stop here."""
    corners, extents = rectangles[:, :2], rectangles[:, 2:]
    if min(corners.min(), extents.min() - 1, (sizes - corners - extents).min()) < 0:
        raise ValueError("A Window is empty, or reaches outside its image. Pad the image first.")
