"""Make a batch with the dataset's own code, where the fast path cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpufeed.errors import warn
from gpufeed.planning.recipe import Recipe
from gpufeed.sources.samples import users_code

_QUIET_BATCHES = 2


def fetch(dataset: Any, indices: list[Any]) -> Any:
    """The samples, as the stock loader asks for them."""
    batched = getattr(dataset, "__getitems__", None)
    return batched(indices) if batched else [dataset[index] for index in indices]


class StockBatch:
    """The stock loader's batch for some indices. `recipe` is the one that it backs."""

    def __init__(self, dataset: Any, collate: Callable[..., Any], recipe: Recipe, batched: bool = True) -> None:
        self.dataset, self.collate, self.recipe = dataset, collate, recipe
        self._batched, self._made = batched, 0

    def __call__(self, indices: list[Any], why: str | None = None) -> Any:
        with users_code:
            batch = self.collate(fetch(self.dataset, indices) if self._batched else [self.dataset[indices[0]]])
        self._made += why is not None
        if why is not None and self._made == _QUIET_BATCHES + 1:
            warn(
                f"Several batches were made by the dataset's own code, without workers, which is slow. The last cause: "
                f"{why.split(' To train without')[0].rstrip('.')}. If most batches are like this, use engine='workers'."
            )
        return batch
