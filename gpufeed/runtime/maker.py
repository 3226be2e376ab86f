"""Make the batches that a request asks for: read, draw, decode, transform and pack."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed.backends.base import Backend, Decoder, Workspace, room_for, run_steps
from gpufeed.backends.host_decoder import HostDecoder
from gpufeed.backends.images import ImageBatch
from gpufeed.base.devices import CPU
from gpufeed.base.nested import send_tensors
from gpufeed.base.rng import Draws
from gpufeed.errors import Declined, GpufeedError, UnreadableSamples
from gpufeed.memory.store import Stored
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.recipe import FieldGroup, Recipe
from gpufeed.primitives import Convert, Geometry, Mix, Primitive, Window
from gpufeed.primitives.base import all_equal, for_field
from gpufeed.primitives.fusion import fuse
from gpufeed.runtime.reading import FieldRows, array_images, gather_rows, read_pieces
from gpufeed.runtime.sizes import require_equal_sizes, require_same_size, require_sane_size
from gpufeed.runtime.targets import make_targets, mix_labels, read_boxes, require_classes
from gpufeed.sources.columns import Array, Column
from gpufeed.sources.fetching import Fetched, Known
from gpufeed.swap.lazy import finishing
from gpufeed.transforms.base import lower_all


class _PerBatch(list[Any]):
    """A field's value for each batch of a request."""


class _PerView(list[Any]):
    """A field's value for each view."""


@dataclass(frozen=True, eq=False)
class BatchMaker:
    """Runs a recipe on the calling thread, with a plan's parts. Any number of threads may call it."""

    recipe: Recipe
    backends: Sequence[Backend]
    decoder: Decoder = field(default_factory=HostDecoder)
    workspace: Workspace = field(default_factory=Workspace)
    stored: Stored = field(default_factory=Stored)

    def fetch(self, request: BatchRequest, known: Known) -> Fetched:
        samples = self.recipe.samples
        rows: Any = request.listed() if self.recipe.lazy else samples.rows_of(request.indices)
        return samples.fetch(rows, known)

    def batches(self, request: BatchRequest, fetched: Fetched) -> list[Any]:
        with torch.inference_mode(False):  # tensors made under it could never be trained on
            if self.recipe.lazy:
                return [self._lazy_batch(request, fetched)]
            values = self._fields(request, fetched)
            self.mix(values, Draws(request.key, request.positions), fetched)
            parts = [_split(values[name], request) for name in self.recipe.fields]
        return list(map(self.recipe.pack, zip(*parts, strict=True)))

    def unmixed(self, request: BatchRequest) -> dict[str, Any]:
        """Each field for the request's samples, before any step that mixes them."""
        fetched = self.fetch(request, {})
        if fetched.failures:
            raise UnreadableSamples(reasons=fetched.failures)
        with torch.inference_mode(False):
            return self._fields(request, fetched)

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
                out = self.workspace.images(batch.sizes, batch.channels, group.finish.dtype, group.finish.channels_last)
                values[name] = self._run(fuse(for_field([*steps, group.finish], "image")), images, out).tensor()

    def _lazy_batch(self, request: BatchRequest, fetched: Fetched) -> Any:
        """Each part of the batch has a recipe of its own."""
        if not fetched.known:
            return fetched.batch if self.workspace.device == CPU else send_tensors(fetched.batch, self.workspace.device)
        samples = [fetched.known[place] for place in range(len(fetched.known))]

        def made(part: finishing.Part) -> list[Any] | None:
            rows = np.arange(len(part.places))
            own = BatchRequest(rows, [len(rows)], request.positions[part.places], request.key)
            with contextlib.suppress(GpufeedError, Declined):
                values = replace(self, recipe=part.recipe)._fields(own, Fetched(part.recipe.columns, rows))
                return [values[name] for name in part.recipe.fields]
            return None

        parts = [(part, made(part)) for part in finishing.parts_of_batch(samples)]
        if failed := [place for part, fields in parts if fields is None for place in part.places]:
            raise finishing.HandedBack(
                [at for at in failed if made(finishing.part_of(samples, [at])) is None] or failed
            )
        return finishing.batch_of(samples, parts, self.recipe.collate is None, self.workspace.device)  # type: ignore[arg-type]

    def _sharing(self) -> Iterable[list[FieldGroup]]:
        """The groups, with those together that start from the same pictures, which are then decoded only once."""
        together: dict[Any, list[FieldGroup]] = {}
        for group in self.recipe.groups:
            columns = [self.recipe.columns[name] for name in group.pixels]
            alone = any(one.data is not None for one in columns) or self.stored.caches.keys() & set(group.pixels)
            together.setdefault(group if alone else tuple(map(id, columns)), []).append(group)
        return together.values()

    def _fields(self, request: BatchRequest, fetched: Fetched) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for groups in self._sharing():
            keys = self.recipe.samples.rows_of(request.indices)
            values |= self._groups(groups, fetched, keys, Draws(request.key, request.positions))
        for name in self.recipe.fields:
            if name in values:
                continue
            column, device = fetched.columns[name], self.workspace.device
            if column.data is None:
                batches = [column.read_batch(fetched.rows[part]) for part in request.slices()]
                values[name] = _PerBatch(batches if device == CPU else send_tensors(batches, device))
            else:
                rows = self.recipe.rows_in(name, fetched.rows)
                batch = gather_rows(self.stored.array(cast(Array, column)), rows, self.workspace)
                values[name] = batch if column.dtype is None else batch.to(column.dtype)
        return values

    def _groups(self, groups: list[FieldGroup], fetched: Fetched, keys: np.ndarray, draws: Draws) -> dict[str, Any]:
        """A batch of huge pictures is made in pieces, and only the results are joined."""
        columns = {name: fetched.columns[name] for name in groups[0].pixels}
        pieces: dict[str, list[Any]] = {}
        firsts: dict[FieldGroup, list[Geometry]] = {}
        for part, fields in read_pieces(columns, fetched.rows, keys, self.stored.caches, self.workspace):
            try:
                shared = [self._decoded(columns[name], fields[name], [], False)[0] for name in columns if groups[1:]]
                for group in groups:
                    own = draws.take(part).step(self.recipe.groups.index(group) if group.streams is None else 0)
                    named = (
                        dict(zip(group.pixels, one, strict=False))
                        for one in (columns.values(), fields.values(), shared)
                    )
                    values, ends = self._piece(group, *named, fetched.rows[part], own)  # type: ignore[call-arg,arg-type]
                    if (first := firsts.setdefault(group, ends)) is not ends and not (group.objects or group.ragged):
                        _require_equal_pieces(first, ends)
                    for name, value in values.items():
                        pieces.setdefault(name, []).append(value)
            except UnreadableSamples as error:
                raise error.among(range(part.start, part.stop)) from None
            fields.clear()  # before the next piece is read
            shared.clear()
        return {name: _joined(parts) for name, parts in pieces.items()}

    def _decoded(
        self, column: Column, own: FieldRows, steps: list[Primitive], finishes: bool
    ) -> tuple[ImageBatch, list[Primitive]]:
        decoder = HostDecoder() if column.files is None else self.decoder
        return decoder.run(list(own.pictures.values()), column.decoding, steps, finishes, self.workspace)

    def _piece(
        self,
        group: FieldGroup,
        columns: Mapping[str, Column],
        fields: Mapping[str, FieldRows],
        decoded: Mapping[str, ImageBatch],
        rows: np.ndarray,
        draws: Draws,
    ) -> tuple[dict[str, Any], list[Geometry]]:
        recipe, objects = self.recipe, self.recipe.objects(group)
        start = fields[recipe.leading_field(group)].geometry
        for other in fields.values():
            require_same_size(start, other.geometry)
        if objects is not None:
            start = replace(start, boxes=read_boxes(objects, rows, start))
        fixed, cacheable = _lowered(group, range(group.fixed), start, draws)
        rest, end = _lowered(group, range(group.fixed, group.per_sample), cacheable, draws)
        numbered = enumerate(group.views, len(group.transforms))
        views = [lower_all(view, end, draws.step(number)) for number, view in numbered]
        apart = objects is not None or (group.ragged and not all_equal(end.sizes))
        for _, after in views or [([], end)]:
            require_sane_size(after)
            if not apart:
                require_equal_sizes(after)

        values: dict[str, Any] = {}
        for name in (name for name in group.pixels if name in recipe.fields):
            column, own, last = columns[name], fields[name], recipe.last_step(group, name)
            head, tail = (for_field(steps, column.kind, column.fill) for steps in (fixed, rest))
            tail = tail if views else [*tail, last]
            if column.data is not None:
                base = self.stored.array(cast(Array, column))
                images, steps = array_images(
                    base, column, recipe.rows_in(name, rows), fuse([*head, *tail]), self.workspace
                )
            elif name in decoded:
                images, steps = decoded[name], fuse([*head, *tail])
            elif own.cached is not None:
                images, steps = self._through_cache(column, own, head, tail), fuse(tail)
            else:
                images, steps = self._decoded(column, own, fuse([*head, *tail]), not (apart or views))
            if views and steps:
                images = self._run(steps, images, room_for(steps, images, self.workspace, interleaved=True))
            follows = column.kind == "image" and own.geometry.channels == start.channels
            made = []
            for more, after in views or [([], end)]:
                result = images
                if steps := fuse([*for_field(more, column.kind, column.fill), last]) if views else steps:
                    channels = after.channels if follows else own.geometry.channels
                    out = self.workspace.images(after.sizes, channels, last.dtype, last.channels_last)
                    result = self._run(steps, images, out)
                flat = column.spec is not None and len(column.spec.shape) == 2 and result.channels == 1
                made.append(result.tensors() if apart else result.tensor()[:, 0] if flat else result.tensor())
            values[name] = _PerView(made) if views else made[0]
        if objects is not None and group.objects in recipe.fields:
            targets = []
            for more, after in views or [([], end)]:
                steps = fuse(for_field([*fixed, *rest, *more], "mask")) if objects.mask else []
                targets.append(make_targets(objects, rows, start, after, steps, self.backends, self.workspace))
            values[group.objects] = _PerView(targets) if views else targets[0]
        return values, [after for _, after in views] or [end]

    def _through_cache(
        self, column: Column, own: FieldRows, head: list[Primitive], tail: list[Primitive]
    ) -> ImageBatch:
        """The images after the steps that never change: from the cache, or decoded now and then kept if they fit."""
        assert own.cached is not None
        parts, missing = own.cached.images(), np.array(list(own.pictures), np.int64)
        if own.pictures:
            pictures, steps = list(own.pictures.values()), fuse(step.take(missing) for step in head)
            try:
                images, steps = self.decoder.run(pictures, column.decoding, steps, False, self.workspace)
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


def _lowered(group: FieldGroup, places: range, batch: Geometry, draws: Draws) -> tuple[list[Primitive], Geometry]:
    steps = []
    for place in places:
        more, batch = lower_all([group.transforms[place]], batch, draws, group.numbers[place])
        steps += more
    return steps, batch


def _wants_interleaved(steps: list[Primitive]) -> bool:
    """A resize reads a pixel's channels together. All else reads best what lies as the output does."""
    if not steps or not isinstance(steps[-1], Convert):  # views follow, which mostly resize
        return True
    return steps[-1].channels_last or any(isinstance(step, Window) and step.interpolates for step in steps)


def _require_equal_pieces(firsts: list[Geometry], others: list[Geometry]) -> None:
    for first, other in zip(firsts, others, strict=True):
        sizes, names = np.stack([first.sizes[0], other.sizes[0]]), (first.name(0), other.name(0))
        require_equal_sizes(Geometry(sizes, 0, False, name=names.__getitem__))


def _joined(parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], _PerView):
        return _PerView(_joined(list(view)) for view in zip(*parts, strict=True))
    alike = all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
    return torch.cat(parts) if alike else [sample for part in parts for sample in part]


def _split(values: Any, request: BatchRequest) -> Iterable[Any]:
    if isinstance(values, _PerBatch):
        return values
    if isinstance(values, _PerView):
        return map(list, zip(*(_split(view, request) for view in values), strict=True))
    if len(request.sizes) == 1:
        return [values]
    if isinstance(values, torch.Tensor):
        # The views of `split` share a version counter, so that editing one batch would break another's backward pass.
        return values.unsafe_split_with_sizes(request.sizes)
    return [values[part] for part in request.slices()]
