"""Make a batch with the dataset's own code, where the fast path cannot."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.base.process import process
from gpufeed.errors import DataError, warn
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.fetching import Fetched, Known, StockBatches
from gpufeed.sources.samples import Samples

_QUIET_BATCHES = 2


@dataclass(eq=False)
class StockFallback:
    """Makes batches as the stock loader would, in place of a `recipe` that cannot."""

    batches: StockBatches
    recipe: Recipe
    _made: int = 0

    def fetch(self, indices: list[Any], why: str, known: Known | None) -> Fetched:
        """Make one batch with the dataset's own code. If that keeps happening, warn once and say `why`."""
        with process.users_code:
            fetched = self.batches.fetch(indices, known)
        self._made += not fetched.failures
        if not fetched.failures and self._made == _QUIET_BATCHES + 1:
            warn(
                f"Several batches were made by the dataset's own code, without workers, which is slow. The last cause: "
                f"{why.split(' To train without')[0].rstrip('.')}. If most batches are like this, use engine='workers'."
            )
        return fetched


@dataclass(frozen=True, eq=False)
class OwnException:
    """The fallback of a Pipeline over a Dataset. It raises that dataset's own exception, or else a DataError."""

    dataset: Any
    samples: Samples

    def fetch(self, indices: list[Any], why: str, known: Known | None) -> Fetched:
        with process.users_code:
            for row in self.samples.rows_of(np.array(indices)).tolist():
                self.dataset[row]
        raise DataError(why)
