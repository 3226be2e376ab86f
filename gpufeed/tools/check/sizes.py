"""Take every sample's size through the transforms, without its pixels."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.primitives import Geometry
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.runtime.sizes import require_equal_sizes, require_sane_size
from gpufeed.runtime.targets import read_boxes
from gpufeed.tools.check.report import Finding
from gpufeed.transforms.base import flatten, lower_all

_CHUNK = 4096
# A random step may fail on a sample only for some draws, so small sets are drawn many times.
_DRAWS, _FEWEST_EPOCHS, _MOST_EPOCHS = 100_000, 2, 50


@dataclass(frozen=True)
class Sized:
    """Samples by their index in the split."""

    recipe: Recipe
    #: (N, 2) heights and widths before the transforms.
    sizes: np.ndarray
    name: Callable[[int], str]

    def faults(self, indices: np.ndarray, batch_size: int, shuffled: bool) -> tuple[list[Finding], list[Finding]]:
        """What goes wrong for these samples: the findings that `on_error` covers, and those that it does not."""
        errors: dict[int, DataError] = {}
        unequal, views = None, self.recipe.groups[0].each_view
        epochs = min(max(_DRAWS // len(indices), _FEWEST_EPOCHS), _MOST_EPOCHS) if self.recipe.random else 1
        for epoch, group in itertools.product(range(epochs), views):
            ends = np.zeros_like(self.sizes)
            for part in np.split(indices, range(_CHUNK, len(indices), _CHUNK)):
                self._move(group, part, epoch, ends, errors)
            indices = indices[ends[indices].all(axis=1)]
            if not group.objects and batch_size > 1:
                unequal = unequal or self._unequal(
                    indices, ends, np.zeros_like(indices) if shuffled else indices // batch_size
                )
        covered: list[Finding] = []
        uncovered = [Finding("batch", unequal, True)] if unequal else []
        for index, error in sorted(errors.items()):
            (covered if isinstance(error, UnreadableSamples) else uncovered).append(
                Finding("transform", str(error), True, index)
            )
        return covered, uncovered

    def _move(
        self, group: FieldGroup, indices: np.ndarray, epoch: int, ends: np.ndarray, errors: dict[int, DataError]
    ) -> None:
        """Fill in the final sizes. An error names one sample, so a part that fails is halved until all are found."""
        if not len(indices):
            return
        start = outline(self.recipe, replace(group, transforms=()), self.sizes[:1]).stages[0]
        batch = replace(start, sizes=self.sizes[indices], name=lambda place: self.name(int(indices[place])))
        try:
            if group.objects and any(step.needs == "boxes" for step in flatten(group.transforms)):
                rows = self.recipe.samples.rows_of(indices)
                batch = replace(batch, boxes=read_boxes(self.recipe.columns[group.objects], rows, batch))  # type: ignore[arg-type]
            _, batch = lower_all(group.transforms[: group.per_sample], batch, Draws(epoch, indices))
            require_sane_size(batch)
            ends[indices] = batch.sizes
        except DataError as error:
            if len(indices) == 1:
                errors[int(indices[0])] = error
            else:
                for half in np.array_split(indices, 2):
                    self._move(group, half, epoch, ends, errors)

    def _unequal(self, indices: np.ndarray, ends: np.ndarray, batches: np.ndarray) -> str | None:
        sizes = ends[indices]
        for at in np.flatnonzero((sizes[1:] != sizes[:-1]).any(axis=1) & (batches[1:] == batches[:-1]))[:1]:
            pair = indices[at : at + 2].tolist()
            try:
                require_equal_sizes(
                    Geometry(ends[pair], 0, False, name=[self.name(index) for index in pair].__getitem__)
                )
            except DataError as error:
                return str(error)
        return None
