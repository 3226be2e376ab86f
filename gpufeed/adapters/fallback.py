"""Make a batch with the dataset's own code, where the fast path cannot."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from gpufeed.errors import warn
from gpufeed.execution.recipe import Recipe

#: Held while a user's code runs, which was not written for threads.
users_code = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=users_code._at_fork_reinit)  # type: ignore[attr-defined]

_QUIET_BATCHES = 2


class StockBatch:
    """The stock loader's batch for some indices. `recipe` is the one that it backs."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], recipe: Recipe) -> None:
        self.dataset, self.collate, self.recipe = dataset, collate, recipe
        self._made = 0

    def __call__(self, indices: list[Any], why: str | None = None) -> Any:
        with users_code:
            batch = self.collate([self.dataset[index] for index in indices])
        self._made += why is not None
        if why is not None and self._made == _QUIET_BATCHES + 1:
            warn(
                f"Several batches were made by the dataset's own code, without workers, which is slow. The last cause: "
                f"{why.split(' To train without')[0].rstrip('.')}. If most batches are like this, use engine='workers'."
            )
        return batch
