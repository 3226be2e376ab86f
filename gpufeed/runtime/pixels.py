"""Make the fields that steps apply to: read, draw, decode and transform."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from gpufeed.backends.base import Backend, Decoder, room_for, run_steps
from gpufeed.backends.images import ImageBatch
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Array, Column
from gpufeed.decoders.host import HostDecoder
from gpufeed.errors import UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.primitives import Convert, Geometry, Mix, Primitive, Window
from gpufeed.primitives.base import for_field
from gpufeed.primitives.fusion import fuse
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.runtime.drawing import Drawn, Ending, draw
from gpufeed.runtime.reading import FieldRows, array_images, read_pieces
from gpufeed.runtime.sizes import require_equal_sizes, require_same_size
from gpufeed.runtime.targets import make_targets, mix_labels, read_boxes, require_classes
from gpufeed.sources.fetching import Fetched
from gpufeed.transforms.base import lower_all


class PerView(list[Any]):
    """A field's value for each view."""


class _Input(NamedTuple):
    """Some `rows` of a pixel column. They are `decoded` already if several groups start from them."""

    column: Column
    read: FieldRows
    rows: np.ndarray
    decoded: ImageBatch | None = None


@dataclass(frozen=True, eq=False)
class PixelMaker:
    """The part of a BatchMaker that runs a recipe's field groups."""

    recipe: Recipe
    backends: Sequence[Backend]
    decoder: Decoder
    workspace: Workspace
    stored: Stored

    def fields(self, request: BatchRequest, fetched: Fetched) -> dict[str, Any]:
        """Each grouped field, before any step that mixes samples, and each field of values in files."""
        values: dict[str, Any] = {}
        for groups in self._sharing():
            keys = self.recipe.samples.rows_of(request.indices)
            values |= self._in_pieces(groups, fetched, keys, Draws(request.key, request.positions))
        for name in self.recipe.value_files:
            values[name] = self._values(name, fetched, self.recipe.samples.rows_of(request.indices))
        return values

    def _values(self, name: str, fetched: Fetched, keys: np.ndarray) -> torch.Tensor:
        """Their bytes are read and cached as grey pictures."""
        column, pieces = fetched.columns[name], []
        assert column.spec is not None
        for part, read in read_pieces({name: column}, fetched.rows, keys, self.stored.caches, self.workspace):
            try:
                if read[name].cached is None:
                    images, _ = self._decoded(column, read[name], [], False)
                else:
                    kept = self._through_cache(column, read[name], [], [])
                    images = self._run([], kept, room_for([], kept, self.workspace, False))
            except UnreadableSamples as error:
                raise error.among(range(part.start, part.stop)) from None
            pieces.append(images.buffers[0].view(column.spec.dtype).view(len(images), *column.spec.shape))  # type: ignore[arg-type]
        return _joined(pieces)

    @torch.inference_mode(False)
    def mix(self, values: dict[str, Any], draws: Draws, fetched: Fetched | None = None) -> None:
        """Apply each group's steps from the first that mixes samples. `fetched` holds the labels on the host."""
        for number, group in enumerate(self.recipe.groups):
            for name in group.pixels if group.mixes else ():
                images, first = ImageBatch.of(values[name]), group.per_sample
                batch = replace(images.geometry, classes=self.recipe.class_count(group))
                steps, batch = lower_all(group.transforms[first:], batch, draws.step(number), first)
                require_equal_sizes(batch)
                for step in steps:
                    if isinstance(step, Mix) and (field := group.labels) in values:
                        stored = fetched and fetched.columns[field].data
                        require_classes(step, values[field] if stored is None else stored[fetched.rows])  # type: ignore[union-attr,index]
                        values[field], fetched = mix_labels(step, values[field]), None
                out = ImageBatch.empty(
                    self.workspace, batch.sizes, batch.channels, group.finish.dtype, group.finish.channels_last
                )
                values[name] = self._run(fuse(for_field([*steps, group.finish], "image")), images, out).tensor()

    def _sharing(self) -> Iterable[list[FieldGroup]]:
        """The groups, with those together that start from the same pictures, which are then decoded only once."""
        together: dict[Any, list[FieldGroup]] = {}
        for group in self.recipe.groups:
            columns = [self.recipe.columns[name] for name in group.pixels]
            alone = any(one.data is not None for one in columns) or self.stored.caches.keys() & set(group.pixels)
            together.setdefault(group if alone else tuple(map(id, columns)), []).append(group)
        return together.values()

    def _in_pieces(self, groups: list[FieldGroup], fetched: Fetched, keys: np.ndarray, draws: Draws) -> dict[str, Any]:
        """A batch of huge pictures is made in pieces, and only the results are joined."""
        columns = {name: fetched.columns[name] for name in groups[0].pixels}
        pieces: dict[str, list[Any]] = {}
        firsts: dict[FieldGroup, list[Ending]] = {}
        for part, read in read_pieces(columns, fetched.rows, keys, self.stored.caches, self.workspace):
            try:
                inputs = [_Input(columns[name], read[name], fetched.rows[part]) for name in columns]
                if len(groups) > 1:
                    inputs = [one._replace(decoded=self._decoded(one.column, one.read, [], False)[0]) for one in inputs]
                for group in groups:
                    own = draws.take(part).step(self.recipe.groups.index(group) if group.streams is None else 0)
                    values, endings = self._piece(group, dict(zip(group.pixels, inputs, strict=True)), own)
                    if firsts.setdefault(group, endings) is not endings and not (group.objects or group.ragged):
                        _require_equal_pieces(firsts[group], endings)
                    for name, value in values.items():
                        pieces.setdefault(name, []).append(value)
            except UnreadableSamples as error:
                raise error.among(range(part.start, part.stop)) from None
            read.clear()  # before the next piece is read
            inputs.clear()
        return {name: _joined(parts) for name, parts in pieces.items()}

    def _piece(
        self, group: FieldGroup, inputs: Mapping[str, _Input], draws: Draws
    ) -> tuple[dict[str, Any], list[Ending]]:
        recipe, objects, leading = self.recipe, self.recipe.objects(group), inputs[self.recipe.leading_field(group)]
        start, rows = leading.read.geometry, leading.rows
        for other in inputs.values():
            if other is not leading:
                require_same_size(start, other.read.geometry)
        if objects is not None:
            start = replace(start, boxes=read_boxes(objects, rows, start))
        drawn = draw(group, start, draws)
        made = {name: self._field(group, name, one, drawn) for name, one in inputs.items() if name in recipe.fields}
        if objects is not None and group.objects in recipe.fields:
            targets = made[group.objects] = []
            for more, end in drawn.endings:
                steps = fuse(for_field([*drawn.fixed, *drawn.rest, *more], "mask")) if objects.mask else []
                targets.append(make_targets(objects, rows, start, end, steps, self.backends, self.workspace))
        return {name: PerView(views) if group.views else views[0] for name, views in made.items()}, drawn.endings

    def _field(self, group: FieldGroup, name: str, given: _Input, drawn: Drawn) -> list[Any]:
        """One pixel field's value for each ending."""
        (column, own, rows, decoded), last = given, self.recipe.last_step(group, name)
        head, tail = (for_field(steps, column.kind, column.fill, name) for steps in (drawn.fixed, drawn.rest))
        tail = tail if group.views else [*tail, last]
        if column.data is not None:
            base, rows = self.stored.array(cast(Array, column)), self.recipe.rows_in(name, rows)
            images, steps = array_images(base, column, rows, fuse([*head, *tail]), self.workspace)
        elif decoded is not None:
            images, steps = decoded, fuse([*head, *tail])
        elif own.cached is not None:
            images, steps = self._through_cache(column, own, head, tail), fuse(tail)
        else:
            images, steps = self._decoded(column, own, fuse([*head, *tail]), not (drawn.apart or group.views))
        if group.views and steps:
            images = self._run(steps, images, room_for(steps, images, self.workspace, interleaved=True))

        follows, made = column.kind == "image" and own.geometry.channels == drawn.start.channels, []
        for more, end in drawn.endings:
            result = images
            if steps := fuse([*for_field(more, column.kind, column.fill, name), last]) if group.views else steps:
                channels = end.channels if follows else own.geometry.channels
                out = ImageBatch.empty(self.workspace, end.sizes, channels, last.dtype, last.channels_last)
                result = self._run(steps, images, out)
            flat = column.spec is not None and len(column.spec.shape) == 2 and result.channels == 1
            made.append(result.tensors() if drawn.apart else result.tensor()[:, 0] if flat else result.tensor())
        return made

    def _decoded(
        self, column: Column, own: FieldRows, steps: list[Primitive], finishes: bool
    ) -> tuple[ImageBatch, list[Primitive]]:
        decoder = HostDecoder() if column.files is None else self.decoder
        return decoder.run(list(own.pictures.values()), column.decoding, steps, finishes, self.workspace)

    def _through_cache(
        self, column: Column, own: FieldRows, head: list[Primitive], tail: list[Primitive]
    ) -> ImageBatch:
        """The images after the steps that never change: from the cache, or decoded now and then kept if they fit."""
        assert own.cached is not None
        parts, missing = own.cached.images(), np.array(list(own.pictures), np.int64)
        if own.pictures:
            steps = fuse(step.take(missing) for step in head)
            try:
                images, steps = self._decoded(column, own, steps, False)
            except UnreadableSamples as error:
                raise error.among(missing.tolist()) from None
            fresh = self._run(steps, images, room_for(steps, images, self.workspace, _wants_interleaved(tail)))
            own.cached.keep(missing, own.geometry.sizes[missing], fresh)
            parts.append((missing, fresh))
        if len({images.dtype for _, images in parts}) > 1:  # masks, of which some need more than 8 bits
            wider = [Convert(torch.int32, scaling="none")]
            parts = [(at, self._run(wider, one, room_for(wider, one, self.workspace, False))) for at, one in parts]
        return ImageBatch.merged(parts)

    def _run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch) -> ImageBatch:
        return run_steps(self.backends, steps, images, out, self.workspace)


def _wants_interleaved(steps: list[Primitive]) -> bool:
    """A resize reads a pixel's channels together. All else reads best what lies as the output does."""
    if not steps or not isinstance(steps[-1], Convert):  # views follow, which mostly resize
        return True
    return steps[-1].channels_last or any(isinstance(step, Window) and step.interpolates for step in steps)


def _require_equal_pieces(firsts: list[Ending], others: list[Ending]) -> None:
    for (_, first), (_, other) in zip(firsts, others, strict=True):
        sizes, names = np.stack([first.sizes[0], other.sizes[0]]), (first.name(0), other.name(0))
        require_equal_sizes(Geometry(sizes, 0, False, name=names.__getitem__))


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], PerView):
        return PerView(_joined(list(view)) for view in zip(*parts, strict=True))
    alike = all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
    return torch.cat(parts) if alike else [sample for part in parts for sample in part]
