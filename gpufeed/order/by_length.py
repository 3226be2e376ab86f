"""An order in which the samples of a batch are of like length, so that little of it is padding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import Sampler

from gpufeed.base.devices import CPU
from gpufeed.order.samplers import TakesEpoch

#: Lengths are stretched by a random share up to this before they are sorted, so that batches differ between epochs.
_JITTER = 0.04


class ByLength(TakesEpoch, Sampler[int]):
    """Gives indices that make shuffled batches of like length, once they are cut into batches of `batch_size`."""

    def __init__(self, lengths: np.ndarray, batch_size: int, generator: torch.Generator | None) -> None:
        self.lengths, self.batch_size, self.generator = lengths, batch_size, generator

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        yield from by_length(self.lengths, self.batch_size, 1, self.generator).tolist()


def by_length(lengths: np.ndarray, size: int, ranks: int, generator: torch.Generator | None) -> np.ndarray:
    """The order, to be dealt out to `ranks`. Their batches of one step are alike too, so that no rank waits."""
    device, step = CPU if generator is None else generator.device, size * ranks
    steps, rest = divmod(len(lengths), step)
    stretch = torch.rand(len(lengths), dtype=torch.float64, generator=generator, device=device).cpu().numpy()
    order = np.argsort(lengths * (1 + _JITTER * stretch), kind="stable")
    turns = torch.randperm(steps + 1, generator=generator, device=device).cpu().numpy()
    # The incomplete step has to come last. It is cut from anywhere, or `drop_last` would always drop the longest.
    incomplete = slice(turns[-1] * step, turns[-1] * step + rest)
    whole = np.delete(order, incomplete).reshape(steps, ranks, size)[turns[turns < steps]]
    return np.concatenate([whole.transpose(0, 2, 1).reshape(-1), order[incomplete]])
