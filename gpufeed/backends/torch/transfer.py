"""Between flat buffers and the padded tensor that kernels work on."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.backends.torch.kernel import counting, picked


def gather_numbers(images: ImageBatch) -> list[np.ndarray]:
    if images.is_uniform:
        return [images.offsets]
    homes = np.unique(images.homes)
    return [*_places(images), *([np.flatnonzero(images.homes == home) for home in homes] if len(homes) > 1 else [])]


def gather(images: ImageBatch, *numbers: torch.Tensor) -> torch.Tensor:
    """A new (N, C, H, W) tensor. The padding repeats each image's edge, so nothing outside an image is read."""
    buffer = images.buffers[images.homes[0]]
    if len(numbers) == 1:
        starts, back = images.by_start()
        return starts.index_select(0, numbers[0]).permute(back)
    rows, columns, *members = numbers
    if not members:
        return buffer[rows + columns]
    x = buffer.new_empty((*rows.shape[:3], columns.shape[3]))
    for home, chosen in zip(np.unique(images.homes).tolist(), members, strict=True):
        x[chosen] = images.buffers[home][rows[chosen] + columns[chosen]]
    return x


def scatter_numbers(out: ImageBatch) -> list[np.ndarray]:
    return [] if out.is_uniform else [*_places(out), *counting(out.sizes)]


def scatter(x: torch.Tensor, out: ImageBatch, *numbers: torch.Tensor) -> None:
    """Write each image to its place in `out`, which is packed."""
    if not numbers:
        out.tensor().copy_(x)
        return
    rows, columns, *own = numbers
    # The padding lands on the edge, so it has to hold the edge's values.
    out.buffers[0][rows + columns] = picked(x, *own).to(out.dtype)


def _places(images: ImageBatch) -> list[np.ndarray]:
    """(N, C, H, 1) and (N, 1, 1, W) numbers whose sums are the places of all values in their buffers."""
    rows, columns = (numbers * images.strides[:, [axis]] for axis, numbers in enumerate(counting(images.sizes), 1))
    starts = images.offsets[:, None] + np.arange(images.channels) * images.strides[:, :1]
    narrow = max(map(len, images.buffers)) < 2**31  # the sums are as many as the values, so half their size counts
    places = starts[:, :, None, None] + rows[:, None, :, None], columns[:, None, None]
    return [numbers.astype(np.int32 if narrow else np.int64) for numbers in places]
