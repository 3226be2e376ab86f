"""Try gpufeed's loader on the script's own dataset."""

from __future__ import annotations

import time
import warnings
from typing import Any

from gpufeed.base.progress import seconds_compiling
from gpufeed.tools.doctor.record import Swap

_TRIAL_SECONDS = 0.5


def try_swap(arguments: dict[str, Any], ours: bool) -> Swap | None:
    """None where the dataset can no longer be read: a script that has ended may have removed its files."""
    try:
        from torch.utils.data import IterableDataset

        from gpufeed.base import devices
        from gpufeed.loader import DataLoader

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # DALI is not started for a script that does without it: its crash would pass for the script's.
            with DataLoader(**{"device": "cpu", **arguments}) as loader:
                plan = loader.explain()
            cacheable = not (loader.cache or isinstance(loader.dataset, IterableDataset))
            swap = Swap(plan.engine, plan.reasons, None, cacheable, plan.accelerated)
            if ours or not plan.accelerated:
                return swap
            without_dali = plan.engine == "torch" and "decode" in plan.accelerated and devices.gpu_count() > 0
            engine: Any = "torch" if without_dali else "auto"
            with DataLoader(**arguments, device="auto", engine=engine, shuffle=True, seed=0) as loader:
                seconds, plan = _batch_seconds(loader), loader.explain()
            return Swap(plan.engine, plan.reasons, seconds, cacheable, plan.accelerated, without_dali)
    except Exception:
        return None


def _batch_seconds(loader: Any) -> float | None:
    """The first batch starts the engine, so the clock starts after it."""
    began, batches = None, 0
    while len(loader):
        for _ in loader:
            now = time.perf_counter() - seconds_compiling()
            if began is None:
                began = now
                continue
            batches += 1
            if now - began > _TRIAL_SECONDS:
                return (now - began) / batches
    return None
