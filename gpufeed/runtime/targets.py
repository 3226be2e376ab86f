"""Targets that follow the pixels: boxes and keypoints, moved on the host and sent in one piece, and masks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.backends.running import Runner
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.columns.keypoints import Keypoints
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.primitives import Boxes, Convert, Geometry, Primitive
from gpufeed.primitives.base import for_field
from gpufeed.primitives.keypoints import moved_keypoints
from gpufeed.primitives.tiles import Tiles, members
from gpufeed.recipes.output import TargetForm
from gpufeed.runtime.padding import padded_room, padding_of, pixel_mask
from gpufeed.sources.detection.objects import Objects


def read_boxes(objects: Objects, rows: np.ndarray, batch: Geometry) -> Boxes:
    """The boxes of a batch, checked against its images."""
    numbers, owner = members(objects.starts, rows)
    boxes, suspects = objects.clipped(rows, numbers, owner, batch.sizes)
    reasons = {}
    for place in suspects.tolist():
        try:
            objects.boxes_on(int(rows[place]), int(batch.heights[place]), int(batch.widths[place]), batch.name(place))
        except DataError as error:
            reasons[place] = str(error)
    if reasons:
        raise UnreadableSamples(reasons=reasons)
    return Boxes(boxes, owner, np.arange(len(owner)))


@dataclass(frozen=True, eq=False)
class Targets:
    """Makes the targets of the samples at `rows`, which `steps` have taken from `before` to `after`."""

    rows: np.ndarray
    before: Geometry
    after: Geometry
    steps: list[Primitive]
    runner: Runner
    workspace: Workspace

    def of_keypoints(self, column: Keypoints) -> torch.Tensor | list[torch.Tensor]:
        """The moved keypoints: (N, K, 3), or for each sample (sets, K, 3) if they may have several."""
        sets, owner = self.rows, np.arange(len(self.rows))
        if column.starts is not None:
            sets, owner = members(column.starts, self.rows)
        sizes, steps = self.before.sizes[owner], [step.take(owner) for step in for_field(self.steps, "mask")]
        [points] = self._sent([moved_keypoints(column.in_pixels(sets, sizes), sizes, steps, column.mirrored)])
        counts = np.bincount(owner, minlength=len(self.rows)).tolist()
        return points if column.starts is None else list(points.unsafe_split_with_sizes(counts))

    def of_objects(self, objects: Objects, form: TargetForm) -> Any:
        """A dict for each image, as torchvision's detectors take it, or one dict of padded tensors."""
        numbers, origins = (values[self._kept.number] for values in members(objects.starts, self.rows))
        counts, sizes = np.bincount(self._kept.owner, minlength=len(self.rows)), self.after.sizes
        on_host = self._for_each_object(objects, numbers, origins, form)
        held = np.arange(counts.max()) < counts[:, None]
        if form.padded:
            on_host = {key: _padded(values, held, padding_of(key)) for key, values in on_host.items()}
        on_host["image_id"] = objects.image_id[self.rows].astype(np.int64)
        if form.pixel_mask:  # it is made on the device, from the sizes
            on_host["pixel_mask"] = np.ascontiguousarray(sizes)
        target = dict(zip(on_host, self._sent(list(on_host.values())), strict=True))
        if form.pixel_mask:
            target["pixel_mask"] = pixel_mask(target["pixel_mask"], *sizes.max(axis=0).tolist())
        if form.padded:
            if objects.mask is not None:
                target["masks"] = self._padded_masks(objects, numbers, origins, held)
            return target
        fields = {key: self._for_each_image(key, tensor, counts) for key, tensor in target.items()}
        if objects.mask is not None:
            fields["masks"] = self._listed_masks(objects, numbers, origins, counts)
        return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]

    def _for_each_image(self, key: str, values: torch.Tensor, counts: np.ndarray) -> Sequence[torch.Tensor]:
        if key == "pixel_mask":  # for samples that are padded later
            return [mask[:height, :width] for mask, (height, width) in zip(values, self.after.sizes, strict=True)]
        return values.unbind() if key == "image_id" else values.unsafe_split_with_sizes(counts.tolist())

    @property
    def _kept(self) -> Boxes:
        assert self.after.boxes is not None
        return self.after.boxes

    def _for_each_object(
        self, objects: Objects, numbers: np.ndarray, origins: np.ndarray, form: TargetForm
    ) -> dict[str, np.ndarray]:
        """The boxes, labels, areas and keypoints of the objects that are left, on the host.

        `numbers` are those of these objects, and `origins` the samples that they were annotated on.
        """
        assert self.before.boxes is not None
        kept, area = self._kept, _areas(self._kept.xyxy)
        if objects.area is not None:
            area = np.where(np.isclose(area, _areas(self.before.boxes.xyxy)[kept.number]), objects.area[numbers], area)
        iscrowd = np.zeros(len(numbers)) if objects.iscrowd is None else objects.iscrowd[numbers]
        sides = self.after.sizes[kept.owner, ::-1] if form.relative else np.ones(2)
        low, high = kept.xyxy[:, :2] / sides, kept.xyxy[:, 2:] / sides
        first = (low + high) / 2 if form.box_format == "cxcywh" else low
        values = {
            "boxes": np.hstack([first, high if form.box_format == "xyxy" else high - low]).astype(np.float32),
            "labels": objects.labels[numbers].astype(np.int64),
            "area": area.astype(np.float32),
            "iscrowd": iscrowd.astype(np.int64),
        }
        if objects.keypoints is not None:
            sizes, steps = self.before.sizes[origins], self._by_object(for_field(self.steps, "mask"))
            points = objects.keypoints.in_pixels(numbers, sizes)
            values["keypoints"] = moved_keypoints(points, sizes, steps, objects.keypoints.mirrored)
            values["keypoints"][..., :2] /= sides[..., None, :]
        return values

    def _by_object(self, steps: list[Primitive]) -> list[Primitive]:
        """The steps with a row for each object. One on a mosaic is first a part of the sample that it comes from."""
        own: list[Primitive] = []
        owner, tile = self._kept.owner, self._kept.tile
        for step in reversed(steps):
            if isinstance(step, Tiles) and tile is not None:
                own[:0], owner = step.steps(tile, on_canvas=True), step.source[tile]
            else:
                own.insert(0, step.take(owner))
        return own

    def _listed_masks(
        self, objects: Objects, numbers: np.ndarray, origins: np.ndarray, counts: np.ndarray
    ) -> list[torch.Tensor]:
        """The objects' masks, as one (M, H, W) tensor for each image."""
        room = ImageBatch.empty(self.workspace, self.after.sizes[self._kept.owner], 1, torch.uint8, False)
        self._write_masks(objects, numbers, origins, room)
        shapes = np.column_stack([counts, self.after.sizes])
        parts = room.buffers[0].unsafe_split_with_sizes(shapes.prod(axis=1).tolist())
        return [part.view(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]

    def _padded_masks(
        self, objects: Objects, numbers: np.ndarray, origins: np.ndarray, held: np.ndarray
    ) -> torch.Tensor:
        """The objects' masks as one (N, M, H, W) tensor, with a mask wherever `held` is true."""
        size, sizes = self.after.sizes.max(axis=0), self.after.sizes[self._kept.owner]
        if not held.size:
            return self.workspace.empty(0, torch.uint8).view(*held.shape, *size)
        whole, room = padded_room(self.workspace, held.size, size, np.flatnonzero(held), sizes, 1, Convert(torch.uint8))
        self._write_masks(objects, numbers, origins, room)
        return whole.buffers[0].view(*held.shape, *size)

    def _write_masks(self, objects: Objects, numbers: np.ndarray, origins: np.ndarray, room: ImageBatch) -> None:
        """Rasterise the objects' masks, and transform them into `room`.

        Each mask is an image of its own. It is rasterised once, however many mosaics show it.
        """
        if not len(numbers):
            return
        _, first, copies = np.unique(self._kept.number, return_index=True, return_inverse=True)
        masks = _rasterised_masks(
            objects, numbers[first], origins[first], self.before.sizes[origins[first]], self.workspace
        )
        steps = self._by_object(self.runner.fused(self.steps, "mask", 0, ""))
        self.runner.run(steps, masks.take(copies), room, self.workspace)

    def _sent(self, arrays: list[np.ndarray]) -> list[torch.Tensor]:
        device = self.workspace.device
        return list(map(torch.from_numpy, arrays)) if device == devices.CPU else devices.send_together(arrays, device)


def _padded(values: np.ndarray, held: np.ndarray, padding: int) -> np.ndarray:
    whole = np.full((*held.shape, *values.shape[1:]), padding, values.dtype)
    whole[held] = values
    return whole


def _rasterised_masks(
    objects: Objects, numbers: np.ndarray, owner: np.ndarray, sizes: np.ndarray, workspace: Workspace
) -> ImageBatch:
    """Rasterise the objects' masks on the host's threads, and send them to the device together."""
    buffer, draw = workspace.staging(int(sizes.prod(axis=1).sum()), torch.uint8), objects.mask
    values, starts = buffer.numpy(), ImageBatch.packed(buffer, sizes, 1, False).offsets.tolist()
    assert draw is not None

    def fill(place: int) -> None:
        for at in np.flatnonzero(owner == place).tolist():
            height, width = sizes[at].tolist()
            values[starts[at] : starts[at] + height * width].reshape(height, width)[...] = draw(
                int(numbers[at]), height, width
            )

    workspace.each_sample(fill, sorted(set(owner.tolist())))
    return ImageBatch.packed(devices.send(buffer, workspace.device), sizes, 1, False)


def _areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
