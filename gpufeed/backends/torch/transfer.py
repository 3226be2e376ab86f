"""Between flat buffers and the padded tensor that kernels work on."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.backends.torch.kernel import counting, picked
from gpufeed.primitives.base import all_equal


def gather_numbers(images: ImageBatch) -> list[np.ndarray]:
    if images.is_uniform:
        return [images.offsets]
    homes = range(len(images.buffers))
    return [*_places(images), *([np.flatnonzero(images.homes == home) for home in homes] if len(homes) > 1 else [])]


def gather(images: ImageBatch, *numbers: torch.Tensor) -> torch.Tensor:
    """A new (N, C, H, W) tensor. The padding repeats each image's edge, so nothing outside an image is read."""
    if len(numbers) == 1:
        starts, back = images.by_start()
        return starts.index_select(0, numbers[0]).permute(back)
    rows, columns, *members = numbers
    views = [_pixels(images, home) for home in range(len(images.buffers))]
    if not members:
        return _as_planes(views[0][rows + columns])
    x = views[0].new_empty((*rows.shape[:3], columns.shape[3], views[0].shape[1]))
    for view, chosen in zip(views, members, strict=True):
        x[chosen] = view[rows[chosen] + columns[chosen]]
    return _as_planes(x)


def planes_apart(images: ImageBatch) -> int | None:
    """The distance between an image's channels, if it is one for all. An index for each pixel is then enough."""
    apart = images.strides[:, 0]
    return int(apart[0]) if all_equal(apart) and apart[0] >= 0 else None


def _pixels(images: ImageBatch, home: int) -> torch.Tensor:
    """A view whose row i holds the channels of the pixel that starts at element i, or else just that element."""
    buffer, apart = images.buffers[home], planes_apart(images)
    if apart is None:
        return buffer[:, None]
    return buffer.as_strided((max(len(buffer) - (images.channels - 1) * apart, 0), images.channels), (1, apart))


def _as_planes(x: torch.Tensor) -> torch.Tensor:
    """From (N, C, H, W, 1) or (N, 1, H, W, C)."""
    return x[..., 0] if x.shape[4] == 1 else x[:, 0].permute(0, 3, 1, 2)


def scatter_numbers(out: ImageBatch) -> list[np.ndarray]:
    is_a_tensor = out.is_uniform and all_equal(np.diff(out.offsets))
    return [] if is_a_tensor else [*_places(out), *counting(out.sizes)]


def scatter(x: torch.Tensor, out: ImageBatch, *numbers: torch.Tensor) -> None:
    """Write each image to its place in `out`."""
    if not numbers:
        out.tensor().copy_(x)
        return
    rows, columns, *own = numbers
    # The padding lands on the edge, so it has to hold the edge's values.
    view, x = _pixels(out, 0), picked(x, *own).to(out.dtype)
    view[rows + columns] = x[..., None] if view.shape[1] == 1 else x.permute(0, 2, 3, 1)[:, None]


def _places(images: ImageBatch) -> list[np.ndarray]:
    """(N, C or 1, H, 1) and (N, 1, 1, W) numbers whose sums are the rows of `_pixels` that make up the images."""
    rows, columns = (numbers * images.strides[:, [axis]] for axis, numbers in enumerate(counting(images.sizes), 1))
    starts = (
        images.offsets[:, None]
        + np.arange(images.channels if planes_apart(images) is None else 1) * images.strides[:, :1]
    )
    return [starts[:, :, None, None] + rows[:, None, :, None], columns[:, None, None]]
