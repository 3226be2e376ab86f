"""A recipe made ready for a plan: it loads a part's samples, draws their steps, and transforms them.

All that is the same for each batch is worked out once: which fields share their pictures, what each column loads with,
and the steps that end each field. The plan's `Runner` does the same for fusing and for the choice of backends.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base.rng import Draws
from gpufeed.columns import Column, Lengths, Loading, Opened, Selection
from gpufeed.columns.base import LoadedOnce
from gpufeed.columns.keypoints import Keypoints
from gpufeed.errors import UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.primitives import Convert, Geometry, Primitive
from gpufeed.primitives.base import for_field
from gpufeed.primitives.enlarging import enlarged
from gpufeed.primitives.fusion import fuse
from gpufeed.recipes.fetcher import Part, Values
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.runtime.joining import Transformed, joined
from gpufeed.runtime.mixing import mix
from gpufeed.runtime.sizes import require_equal_sizes, require_same_size, require_sane_size
from gpufeed.runtime.sound import SoundProgram
from gpufeed.runtime.targets import Targets, read_boxes
from gpufeed.sources.detection.objects import Objects
from gpufeed.transforms.base import SAFE_SIDE, lower_all


class Drawn(NamedTuple):
    """A group's steps for some samples: those that are the `same_each_epoch`, and so can be cached, and the `rest`."""

    start: Geometry
    same_each_epoch: list[Primitive]
    rest: list[Primitive]
    #: Each view's own steps, and the geometry after them. A group without views has one with no steps.
    views: list[tuple[list[Primitive], Geometry]]
    #: Whether the samples arrive as a list, and so may differ in size.
    as_list: bool


class LoadedField(NamedTuple):
    """A pixel field's images on the device, and the steps that they still need."""

    column: Column
    images: ImageBatch
    steps: list[Primitive]


class Piece(NamedTuple):
    """Consecutive samples of a part, loaded for one group. Huge pictures make several pieces, and all others one."""

    group: FieldGroup
    #: Their places in the part, and their rows in the columns.
    places: slice
    rows: np.ndarray
    drawn: Drawn
    fields: dict[str, LoadedField]
    #: The part's columns, which hold the targets.
    columns: Mapping[str, Column]


class Span(NamedTuple):
    """Some consecutive samples of the opened pixel fields: their `places` in the part, and `within` the opened ones."""

    opened: list[Opened]
    places: slice
    within: slice


class Program:
    """Loads, transforms and collates the samples of one recipe. Any number of threads may use one."""

    def __init__(self, recipe: Recipe, loading: Loading, stored: Stored) -> None:
        self._recipe, self._runner, self._workspace = recipe, loading.runner, loading.workspace
        self._loadings = {name: stored.loading(loading, name, column) for name, column in recipe.columns.items()}
        grouped = {name for group in recipe.groups for name in group.fields}
        grouped |= {name for name, column in recipe.columns.items() if isinstance(column, Lengths)}
        self._sound = None if recipe.sound is None else SoundProgram(recipe.sound, loading.workspace.device)
        grouped |= {recipe.sound.field} if recipe.sound else set()
        self._plain = [name for name in recipe.fields if name not in grouped]
        #: The groups, with those together that start from the same pictures, which are then decoded only once.
        self._sharing: dict[Any, list[FieldGroup]] = {}
        for group in recipe.groups:
            columns = [recipe.columns[name] for name in group.pixels]
            alone = any(one.data is not None for one in columns) or stored.caches.keys() & set(group.pixels)
            self._sharing.setdefault(group if alone else tuple(map(id, columns)), []).append(group)
        self._with_views = {name for group in recipe.groups if group.views for name in group.fields}
        self._roles = {name: column.role for name, column in recipe.columns.items()}
        self._endings: dict[Any, list[Primitive]] = {}

    def load(self, part: Part, request: BatchRequest) -> Iterator[Piece]:
        """Open the fields that steps apply to, draw for their sizes, and load them, a bounded piece at a time."""
        for groups in self._sharing.values():
            for span in self._spans(part, groups[0]):
                draws = Draws(request.key, request.positions[part.places[span.places]])
                try:
                    if len(groups) > 1:
                        span = span._replace(opened=[LoadedOnce(one) for one in span.opened])
                    for group in groups:
                        drawn = self._draw(group, self._geometry(part, group, span), draws)
                        yield Piece(
                            group,
                            span.places,
                            part.selection.rows[span.places],
                            drawn,
                            self._load_fields(part, group, span, drawn),
                            part.columns,
                        )
                except UnreadableSamples as error:
                    raise error.among(range(span.places.start, span.places.stop)) from None
                del span  # before the next one is read

    def transform(self, piece: Piece) -> Transformed:
        """Run the steps that are left, into each field's result for each view."""
        group, drawn, values = piece.group, piece.drawn, dict[str, list[Any]]()
        for name, (column, images, steps) in piece.fields.items():
            if not group.views:
                values[name] = [self._output(name, column, images, steps, piece, drawn.views[0][1])]
                continue
            if steps:
                images = self._runner.result(steps, images, self._workspace, interleaved=True)
            values[name] = []
            for own, end in drawn.views:
                steps = self._fused(name, own, self._ending(group, name, end))
                values[name].append(self._output(name, column, images, steps, piece, end))
        for name in (*group.points, group.objects) if group.objects in self._recipe.fields else group.points:
            try:
                values[name] = [self._targets(piece, name, *view) for view in drawn.views]
            except UnreadableSamples as error:
                raise error.among(range(piece.places.start, piece.places.stop)) from None
        fields = {name: views if group.views else views[0] for name, views in values.items()}
        return Transformed(group, [end for _, end in drawn.views], fields)

    def collate(self, part: Part, request: BatchRequest, pieces: list[Transformed], mixes: bool = True) -> Values:
        """Join the pieces, load the fields that no step applies to, and apply the steps that mix samples."""
        whole = pieces[0].fields if len(pieces) == 1 else joined(pieces) if pieces else {}
        values = {
            name: self._split(value, part.selection.sizes, name in self._with_views) for name, value in whole.items()
        }
        for name in self._plain:
            values[name] = part.columns[name].load(self._selection(part, name), self._loadings[name])
        if self._sound is not None:  # it is made one batch at a time
            values |= self._sound.make(part, values, self._loadings, Draws(request.key, request.positions), mixes)
        elif mixes and self._recipe.mixes:  # such a recipe is made one batch at a time
            batch = {name: value[0] for name, value in values.items()}
            mix(self._recipe, batch, Draws(request.key, request.positions), self._runner, self._workspace, part)
            values = {name: [value] for name, value in batch.items()}
        return values

    def _selection(self, part: Part, name: str) -> Selection:
        """The rows of one field for a part. They differ from the part's own if the field has a table of indices."""
        picks = self._recipe.picks.get(name)
        return part.selection if picks is None else part.selection._replace(rows=picks[part.selection.rows])

    def _spans(self, part: Part, group: FieldGroup) -> Iterator[Span]:
        """Open the part's samples, and split them into spans that each fill about one piece.

        A span ends with the sample that takes it past the bytes of a piece. A column may open only some samples at
        once.
        """
        start = 0
        while start < len(part.places):
            opened, stop = [], len(part.places)
            for name in group.pixels:
                rows, keys, _ = self._selection(part, name)
                try:
                    selection = Selection(rows[start:stop], keys[start:stop], [stop - start])
                    opened.append(part.columns[name].open(selection, self._loadings[name]))
                except UnreadableSamples as error:
                    raise error.among(range(start, stop)) from None
                stop = start + len(opened[-1].sizes)
            totals, first = np.cumsum(sum(one.weights[: stop - start] for one in opened)), 0
            while first < len(totals):
                limit = self._workspace.piece_bytes + (totals[first - 1] if first else 0)
                end = min(int(totals.searchsorted(limit, "right")) + 1, len(totals))
                yield Span(opened, slice(start + first, start + end), slice(first, end))
                first = end
            start = stop

    def _geometry(self, part: Part, group: FieldGroup, span: Span) -> Geometry:
        """The sizes, channels and boxes that the transforms start from. It checks that all fields have those sizes."""
        found = {}
        for name, opened in zip(group.pixels, span.opened, strict=True):
            column, rows = part.columns[name], self._selection(part, name).rows[span.places]
            spec, named = column.spec, functools.partial(sample_name, column, rows)
            assert spec is not None
            sizes, eight_bit = opened.sizes[span.within], spec.dtype == torch.uint8
            found[name] = Geometry(sizes, spec.channels, eight_bit, from_files=column.from_images, name=named)
        start = found.pop(leading := self._recipe.leading_field(group))
        for name, other in found.items():
            require_same_size(start, other, part.columns[leading].scale, part.columns[name].scale)
        if (scale := part.columns[leading].scale) > 1:
            start = replace(start, sizes=start.sizes // scale)
        if (objects := self._recipe.objects(group)) is not None:
            start = replace(start, boxes=read_boxes(objects, part.selection.rows[span.places], start))
        return start

    def _draw(self, group: FieldGroup, start: Geometry, draws: Draws, first: int = 0) -> Drawn:
        """Draw the parameters of the group's transforms, from the one at `first`, and check the resulting sizes."""
        draws = draws.step(self._recipe.groups.index(group) if group.draw_numbers is None else 0)
        same_each_epoch: list[Primitive] = []
        rest: list[Primitive] = []
        batch = start
        for place, transform in enumerate(group.transforms[first : group.drawn], first):
            steps, batch = lower_all([transform], batch, draws, group.numbers[place])
            (same_each_epoch if place < group.same_each_epoch else rest).extend(steps)
        numbered = enumerate(group.views, len(group.transforms))
        views = [lower_all(view, batch, draws.step(number)) for number, view in numbered] or [([], batch)]
        as_list = start.boxes is not None or (group.ragged and bool((batch.sizes != batch.sizes[0]).any()))
        for _, end in views:
            if end.sizes.max() > SAFE_SIDE:
                require_sane_size(end)
            if not as_list and (end.sizes != end.sizes[0]).any():
                require_equal_sizes(end)
        return Drawn(start, same_each_epoch, rest, views, as_list)

    def _load_fields(self, part: Part, group: FieldGroup, span: Span, drawn: Drawn) -> dict[str, LoadedField]:
        """Decode each pixel field of a span, or take it from its cache, and work out the steps that are left."""
        fields = {}
        for name, opened in zip(group.pixels, span.opened, strict=True):
            if name not in self._recipe.fields:
                continue
            ending = [] if group.views else self._ending(group, name, drawn.views[0][1])
            if self._loadings[name].cache is None:
                steps = self._fused(name, [*drawn.same_each_epoch, *drawn.rest], ending)
                images, steps = opened.load(span.within, steps, not (drawn.as_list or group.views))
            else:
                steps = self._fused(name, drawn.rest, ending)
                images = opened.load_cached(span.within, self._fused(name, drawn.same_each_epoch), steps)
            fields[name] = LoadedField(part.columns[name], images, steps)
        return fields

    def _fused(self, name: str, steps: Sequence[Primitive], ending: Sequence[Primitive] = ()) -> list[Primitive]:
        """The steps as they apply to one field."""
        column = self._recipe.columns[name]
        own = self._runner.fused(steps, self._roles[name], column.fill, name, ending)
        return own if column.scale == 1 else enlarged(own, column.scale)

    def _ending(self, group: FieldGroup, name: str, batch: Geometry) -> list[Primitive]:
        """The field's last steps, which are alike for all samples. They end in its dtype and layout."""
        key = group, name, batch.channels, batch.eight_bit, batch.from_files
        if key not in self._endings:
            column, closing = self._recipe.columns[name], group.transforms[group.drawn : group.per_sample]
            steps = for_field(lower_all(closing, batch, Draws(0, np.arange(0)))[0], column.role, column.fill, name)
            self._endings[key] = fuse([*steps, self._recipe.last_step(group, name)])
        return self._endings[key]

    def _output(
        self, name: str, column: Column, images: ImageBatch, steps: list[Primitive], piece: Piece, end: Geometry
    ) -> Any:
        """Run a field's last steps into a tensor, or a list of them. Without steps, a decoder has finished it."""
        spec = column.spec
        assert spec is not None
        if steps:
            last = cast(Convert, self._ending(piece.group, name, end)[-1])
            follows = self._roles[name] == "image" and spec.channels == piece.drawn.start.channels
            sizes, channels = end.sizes * column.scale, end.channels if follows else spec.channels
            out = ImageBatch.empty(self._workspace, sizes, channels, last.dtype, last.channels_last)
            images = self._runner.run(steps, images, out, self._workspace)
        if piece.drawn.as_list:
            return images.tensors()
        return images.tensor()[:, 0] if len(spec.shape) == 2 and images.channels == 1 else images.tensor()

    def _targets(self, piece: Piece, name: str, own: list[Primitive], end: Geometry) -> Any:
        """The field of objects or of keypoints, after the shared steps and one view's `own`."""
        drawn, column = piece.drawn, piece.columns[name]
        steps = [*drawn.same_each_epoch, *drawn.rest, *own]
        targets = Targets(piece.rows, drawn.start, end, steps, self._runner, self._workspace)
        if isinstance(column, Keypoints):
            return targets.of_keypoints(column)
        return targets.of_objects(cast(Objects, column), piece.group.targets)

    def _split(self, value: Any, sizes: Sequence[int], has_views: bool = False) -> list[Any]:
        """A field's value for each batch."""
        if len(sizes) == 1:
            return [value]
        if has_views:
            return list(map(list, zip(*(self._split(view, sizes) for view in value), strict=True)))
        if isinstance(value, torch.Tensor):
            return self._workspace.split(value, sizes)
        return [value[end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def sample_name(column: Column, rows: np.ndarray, place: int) -> str:
    """What messages call the sample at a place of the batch."""
    return column.name(int(rows[place]))
