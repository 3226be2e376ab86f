"""Try gpufeed's loader on the script's own dataset."""

from __future__ import annotations

import time
import warnings
from typing import Any

from gpufeed.tools.doctor.record import Swap

_TRIAL_SECONDS = 0.5


def try_swap(arguments: dict[str, Any], ours: bool) -> Swap | None:
    """None where the dataset can no longer be read: a script that has ended may have removed its files."""
    try:
        from torch.utils.data import IterableDataset

        from gpufeed.loader import DataLoader

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with DataLoader(**{"device": "auto", **arguments}) as loader:
                plan = loader.explain()
            if ours or plan.engine == "workers":
                cacheable = not (loader.cache or isinstance(loader.dataset, IterableDataset))
                return Swap(plan.engine, plan.reasons, cacheable=cacheable)
            with DataLoader(**arguments, device="auto", shuffle=True, seed=0) as loader:
                return Swap(plan.engine, plan.reasons, _batch_seconds(loader))
    except Exception:
        return None


def _batch_seconds(loader: Any) -> float | None:
    """The first batch starts the engine, so the clock starts after it."""
    began, batches = None, 0
    while len(loader):
        for _ in loader:
            now = time.perf_counter()
            if began is None:
                began = now
                continue
            batches += 1
            if now - began > _TRIAL_SECONDS:
                return (now - began) / batches
    return None
