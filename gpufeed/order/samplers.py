"""The loader's own samplers, and a way to notice `set_epoch` on anybody's."""

from __future__ import annotations

import contextlib
from numbers import Integral
from typing import Any

from torch.utils.data import RandomSampler, SequentialSampler


class _TakesEpoch:
    """Lightning names the epoch on the sampler only."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Shuffled(_TakesEpoch, RandomSampler):
    pass


class InOrder(_TakesEpoch, SequentialSampler):
    pass


class _Seen(int):
    """An epoch that has been read. `set_epoch` overwrites it with a plain int, which shows even a repeated call."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class EpochWatch:
    """Tells when `set_epoch` has been called on one of some samplers."""

    def __init__(self, *samplers: Any) -> None:
        self._samplers = [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]
        self._seen: list[int | None] = [None] * len(self._samplers)
        if not self.value:
            self.named()

    @property
    def value(self) -> int | None:
        """The samplers' epoch, if they have one."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self._samplers)
        return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), None)

    def named(self) -> int | None:
        """The epoch that was named since the last call, if any."""
        result = None
        for number, sampler in enumerate(self._samplers):
            epoch = getattr(sampler, "epoch", None)
            if not isinstance(epoch, Integral) or epoch is self._seen[number]:
                continue
            result = int(epoch)
            if type(epoch) is not _Seen:
                with contextlib.suppress(AttributeError):
                    sampler.epoch = _Seen(result)
            self._seen[number] = sampler.epoch
        return result

    def tell(self, epoch: int) -> None:
        """Name the epoch on the samplers."""
        for sampler in self._samplers:
            sampler.set_epoch(epoch)
        self.named()
