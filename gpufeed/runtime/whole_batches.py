"""Make a recipe's batches inside torch's workers, so that a `collate_fn` runs where torch would run it."""

from __future__ import annotations

import contextlib
from typing import Any

from torch.utils import data

from gpufeed.base.workspace import Workspace
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.plan import Plan
from gpufeed.recipes.recipe import Uncollated
from gpufeed.runtime.maker import BatchMaker
from gpufeed.runtime.making import Made, fall_back, falls_back, make
from gpufeed.swap import Opaque, recognise


class WholeBatches:
    """Each worker has a copy."""

    def __init__(self, loader: data.DataLoader[Any], plan: Plan) -> None:
        self._dataset, self._collate, self._backends = loader.dataset, loader.collate_fn, plan.backends
        self._recipe, self._workspace = plan.recipe, Workspace()

    def __getstate__(self) -> dict[str, Any]:
        """A recipe's arrays are views of the dataset's. Pickled beside them, they would become copies."""
        return vars(self) | {"_recipe": self._recipe if self._recipe and self._recipe.lazy else None}

    def ready(self) -> bool:
        """False if the dataset has come to this worker as one that has no recipe."""
        if self._recipe is None:
            with contextlib.suppress(Opaque):
                self._recipe = recognise(self._dataset, self._collate)
        return self._recipe is not None

    def make(self, request: BatchRequest, action: str) -> tuple[Made, Any]:
        """The collated batch, and what it shows of a lazy recipe."""
        recipe: Any = self._recipe
        maker, fetched, why = BatchMaker(recipe, self._backends, workspace=self._workspace), None, None
        if recipe.lazy:
            fetched = maker.fetch(request, None if action == "raise" else {})  # type: ignore[arg-type]
        try:
            made = make(maker, request, fetched, action, None, hands_back=True)
        except Exception as error:
            if not falls_back(error, recipe, action):
                raise
            why = str(error)
        if why is not None:
            made = fall_back(maker, request, why, action)
        if type(made.batches[0]) is Uncollated:
            made.batches = [self._collate(list(made.batches[0]))]
        return made, fetched and fetched.findings
