"""What a kernel is, and what they all need.

Kernels work on one (N, C, H, W) tensor that is as large as the largest image, with each image in its top left corner.
They own it, and may overwrite it. No kernel loops over samples or waits for the device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from gpufeed.primitives import Geometry


class Kernel(NamedTuple):
    """`numbers` are worked out on the host for all steps first, so that they reach the device in one upload."""

    #: From the primitive, the geometry before it and the device.
    numbers: Callable[[Any, Geometry, torch.device], Sequence[np.ndarray]]
    #: From the primitive, the images, the geometry before it, and its numbers as tensors.
    apply: Callable[..., torch.Tensor]


def no_numbers(step: Any, batch: Geometry, device: torch.device) -> list[np.ndarray]:
    return []


def per_sample(values: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """One number for each sample, shaped to broadcast over the images."""
    return values.astype(dtype).reshape(-1, 1, 1, 1)


def per_channel(values: Sequence[float] | None) -> np.ndarray:
    """One number for each channel, or one for all. float64 holds the fill of any mask."""
    return np.array(values or (0,), np.float64).reshape(1, -1, 1, 1)


def inside(sizes: np.ndarray) -> list[np.ndarray]:
    """Which rows and which columns belong to each image, shaped to broadcast over the images."""
    rows, columns = (np.arange(side.max()) < side[:, None] for side in sizes.T)
    return [rows[:, None, :, None], columns[:, None, None, :]]


def counting(sizes: np.ndarray) -> list[np.ndarray]:
    """(N, H) and (N, W): each image's row and column numbers, with the last repeated up to the largest size."""
    return [np.minimum(np.arange(side.max()), side[:, None] - 1) for side in sizes.T]


def picked(x: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The (N, H) `rows` and (N, W) `columns` of each image. Indexing would make three int64s a pixel on CUDA."""
    x = x.gather(2, rows[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3]))
    return x.gather(3, columns[:, None, None].expand(*x.shape[:3], -1))


def fitted(x: torch.Tensor, sizes: np.ndarray) -> torch.Tensor:
    """Cut or padded to the largest of `sizes`."""
    height, width = sizes.max(axis=0).tolist()
    if height <= x.shape[2] and width <= x.shape[3]:
        return x[:, :, :height, :width]
    return functional.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))


def planes(x: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """With each channel in one piece, which arithmetic across channels needs to be fast."""
    return x.to(dtype, memory_format=torch.contiguous_format)


def white(x: torch.Tensor) -> float:
    return 255.0 if x.dtype == torch.uint8 else 1.0


def rounded_like(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Float `values`, which it may overwrite, in the dtype of `x`."""
    return values.add_(0.5).clamp_(0, 255).to(torch.uint8) if x.dtype == torch.uint8 else values
