"""The form in which the caches take and give samples of any kind."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

#: What a sample's values may be. The caches note a dtype by its place here.
DTYPES = (torch.uint8, torch.int32, torch.float32, torch.int64, torch.float64, torch.int16)
#: How many numbers describe a sample.
NUMBERS = 7


class Packed(NamedTuple):
    """Samples of any sizes and one dtype. Sample i is `lengths[i]` values of `buffers[homes[i]]`, from `offsets[i]`."""

    buffers: tuple[torch.Tensor, ...]
    homes: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    #: (N, NUMBERS) whole numbers within int32, whose meaning is up to the column: an image's size, say.
    numbers: np.ndarray

    @classmethod
    def in_order(cls, buffer: torch.Tensor, lengths: np.ndarray, numbers: np.ndarray) -> Packed:
        """Samples that follow each other in one buffer without gaps, as the caches take them."""
        return cls((buffer,), np.zeros(len(lengths), np.int64), lengths.cumsum() - lengths, lengths, numbers)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffers[0].dtype

    def take(self, rows: slice | np.ndarray) -> Packed:
        return Packed(self.buffers, self.homes[rows], self.offsets[rows], self.lengths[rows], self.numbers[rows])
