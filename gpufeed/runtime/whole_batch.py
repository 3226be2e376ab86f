"""The program for recipes that need all of a batch's images at once: for a mosaic, or to pad them to one size."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base.rng import Draws
from gpufeed.columns import Column, Loading
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.primitives import Convert, Geometry, Primitive, Warp
from gpufeed.primitives.enlarging import enlarged
from gpufeed.primitives.tiles import Tiles
from gpufeed.recipes.fetcher import Part
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.padding import padded_room
from gpufeed.runtime.program import Drawn, LoadedField, Piece, Program, sample_name
from gpufeed.runtime.targets import read_boxes


class WholeBatchProgram(Program):
    """A program whose `load` gives the whole batch as one piece.

    The steps before a mosaic need no other sample, so a plain program loads with those, a bounded piece at a time.
    """

    def __init__(self, recipe: Recipe, loading: Loading, stored: Stored) -> None:
        super().__init__(recipe, loading, stored)
        [self._group] = recipe.groups
        self._cut = self._group.drawn if self._group.mosaic is None else self._group.mosaic
        # With a view to follow, the images are left unfinished.
        self._head = replace(self._group, transforms=self._group.transforms[: self._cut], views=((),), ragged=True)
        self._head_program = Program(replace(recipe, groups=(self._head,)), loading, stored)

    def load(self, part: Part, request: BatchRequest) -> Iterator[Piece]:
        """Load all samples with the steps before any mosaic, put the mosaics together, and draw the other steps."""
        group, rows, draws = self._group, part.selection.rows, Draws(request.key, request.positions[part.places])
        head, fields = self._loaded(part, request, draws)
        tail = self._draw(group, head.views[0][1], draws, self._cut)
        steps = tail.rest
        if len(steps) > 1 and isinstance(steps[0], Tiles) and isinstance(steps[1], Warp):
            steps = [*steps[0].narrowed_to(steps[1]), *steps[2:]]
        for name, field in fields.items():
            ending = [] if group.views else self._ending(group, name, tail.views[0][1])
            if group.mosaic is None:
                fields[name] = field._replace(steps=[*field.steps, *ending])
            else:
                canvases = self._canvases(cast(Tiles, steps[0]), field)
                fields[name] = LoadedField(field.column, canvases, self._fused(name, steps[1:], ending))
        drawn = Drawn(head.start, head.same_each_epoch, [*head.rest, *steps], tail.views, tail.as_list)
        yield Piece(group, slice(0, len(rows)), rows, drawn, fields, part.columns)

    def _loaded(self, part: Part, request: BatchRequest, draws: Draws) -> tuple[Drawn, dict[str, LoadedField]]:
        """What is drawn for all samples before any mosaic, and their fields with what they still need of that."""
        pieces = []
        for piece in self._head_program.load(part, request):
            if len(piece.rows) == len(part.places):
                return piece.drawn, piece.fields
            # Its steps are run at once, as they mostly shrink it.
            done = {name: field._replace(images=self._result(field)) for name, field in piece.fields.items()}
            pieces.append(piece := piece._replace(fields=done))
        rows, leading = part.selection.rows, part.columns[self._recipe.leading_field(self._group)]
        sizes = np.concatenate([piece.drawn.start.sizes for piece in pieces])
        start = replace(pieces[0].drawn.start, sizes=sizes, name=functools.partial(sample_name, leading, rows))
        if (objects := self._recipe.objects(self._group)) is not None:
            start = replace(start, boxes=read_boxes(objects, rows, start))
        fields = {name: self._merged(pieces, name) for name in pieces[0].fields}
        return self._head_program._draw(self._head, start, draws), fields

    def _result(self, field: LoadedField) -> ImageBatch:
        return self._runner.result(field.steps, field.images, self._workspace, False) if field.steps else field.images

    def _merged(self, pieces: list[Piece], name: str) -> LoadedField:
        """One field's images from all pieces, as one batch."""
        parts = [(np.arange(one.places.start, one.places.stop), one.fields[name].images) for one in pieces]
        if len({images.dtype for _, images in parts}) > 1:  # masks, of which some need more than 8 bits
            wider = [Convert(torch.int32, scaling="none")]
            parts = [(places, self._runner.result(wider, images, self._workspace, False)) for places, images in parts]
        return LoadedField(pieces[0].fields[name].column, ImageBatch.merged(parts), [])

    def _canvases(self, tiles: Tiles, field: LoadedField) -> ImageBatch:
        """Put the mosaics together. Each tile is written straight to its place on its canvas, and all in one run."""
        images, column = self._result(field), field.column
        tiles = cast(Tiles, enlarged([tiles.on(column.role, column.fill)], column.scale)[0])
        shown = np.flatnonzero(tiles.area[:, 2:].all(axis=1))
        canvases = ImageBatch.empty(self._workspace, tiles.sizes, images.channels, images.dtype, False)
        places = canvases.take(tiles.canvas[shown]).cropped(tiles.area[shown])
        self._runner.run(tiles.steps(shown), images.take(tiles.source[shown]), places, self._workspace)
        return canvases

    def _output(
        self, name: str, column: Column, images: ImageBatch, steps: list[Primitive], piece: Piece, end: Geometry
    ) -> Any:
        """Run a field's last steps. For a padded batch, they write into the corners of one tensor."""
        if not self._group.targets.padded:
            return super()._output(name, column, images, steps, piece, end)
        last = cast(Convert, self._ending(self._group, name, end)[-1])
        size, count = end.sizes.max(axis=0), len(end)
        whole, places = padded_room(self._workspace, count, size, np.arange(count), end.sizes, end.channels, last)
        self._runner.run(steps, images, places, self._workspace)
        return whole.tensor()
