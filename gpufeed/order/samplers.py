"""The loader's own samplers, and a way to notice `set_epoch` on anybody's."""

from __future__ import annotations

import contextlib
import functools
import inspect
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import RandomSampler, SequentialSampler, WeightedRandomSampler

from gpufeed.base.process import process


class TakesEpoch:
    """Lightning names the epoch on the sampler only."""

    epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class Shuffled(TakesEpoch, RandomSampler):
    pass


class InOrder(TakesEpoch, SequentialSampler):
    pass


class Weighted(TakesEpoch, WeightedRandomSampler):
    pass


@dataclass
class _Calls:
    count: int = 0


class EpochWatch:
    """Tells when `set_epoch` has given one of some samplers another epoch."""

    def __init__(self, *samplers: Any) -> None:
        self._samplers = [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]
        self._calls = [_Calls() for _ in self._samplers]
        self.counts_calls = False
        self._seen: list[tuple[Any, int] | None] = [None] * len(self._samplers)
        if not self.value:
            self.named()

    def count_calls(self) -> None:
        """From now on, also notice a call with the epoch that a sampler has already. That wraps its `set_epoch`."""
        if not self.counts_calls:
            self.counts_calls, self._calls = True, [_counted(sampler) for sampler in self._samplers]
            self._seen = [seen and (seen[0], calls.count) for seen, calls in zip(self._seen, self._calls, strict=True)]

    @property
    def value(self) -> int | None:
        """The samplers' epoch, if they have one."""
        epochs = (getattr(sampler, "epoch", None) for sampler in self._samplers)
        return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), None)

    def named(self) -> int | None:
        """The epoch that was named since the last call, if any."""
        result = None
        for number, (sampler, calls) in enumerate(zip(self._samplers, self._calls, strict=True)):
            epoch = getattr(sampler, "epoch", None)
            if isinstance(epoch, Integral) and (epoch, calls.count) != self._seen[number]:
                result, self._seen[number] = int(epoch), (epoch, calls.count)
                if isinstance(epoch, np.integer):  # DistributedSampler cannot seed with one
                    with contextlib.suppress(AttributeError):
                        sampler.epoch = result
        return result

    def tell(self, epoch: int) -> None:
        """Name the epoch on the samplers."""
        for sampler in self._samplers:
            sampler.set_epoch(epoch)
        self.named()


def _counted(sampler: Any) -> _Calls:
    """The calls are counted in the class, as anything that we left on the sampler would end up in checkpoints."""
    method = inspect.getattr_static(type(sampler), "set_epoch", None)
    if inspect.isfunction(method) and hasattr(sampler, "epoch") and not hasattr(method, "counted"):

        @functools.wraps(method)
        def set_epoch(self: Any, *arguments: Any, **keywords: Any) -> Any:
            _count(self)
            return method(self, *arguments, **keywords)

        set_epoch.counted = True  # type: ignore[attr-defined]
        type(sampler).set_epoch = set_epoch
    return process.namings.setdefault(id(sampler), _Calls())


def _count(sampler: Any) -> None:
    if (calls := process.namings.get(id(sampler))) is not None:
        calls.count += 1
