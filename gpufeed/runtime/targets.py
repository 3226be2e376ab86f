"""Targets that follow the pixels: boxes, moved on the host and sent in one piece, and their masks."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.backends.running import Runner
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.primitives import Boxes, Geometry, Primitive
from gpufeed.sources.detection.objects import Objects


def read_boxes(objects: Objects, rows: np.ndarray, batch: Geometry) -> Boxes:
    """The boxes of a batch, checked against its images."""
    numbers, owner = objects.numbers_of(rows)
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


def make_targets(
    objects: Objects,
    rows: np.ndarray,
    before: Geometry,
    after: Geometry,
    steps: list[Primitive],
    runner: Runner,
    workspace: Workspace,
) -> list[dict[str, torch.Tensor]]:
    """A dict for each image, as torchvision's detectors take it. `steps` are those for masks."""
    assert before.boxes is not None and after.boxes is not None
    kept = after.boxes
    numbers, area = objects.numbers_of(rows)[0][kept.number], _areas(kept.xyxy)
    if objects.area is not None:
        area = np.where(np.isclose(area, _areas(before.boxes.xyxy)[kept.number]), objects.area[numbers], area)
    iscrowd = np.zeros(len(numbers)) if objects.iscrowd is None else objects.iscrowd[numbers]
    counts = np.bincount(kept.owner, minlength=len(rows))
    on_host = {
        "boxes": kept.xyxy.astype(np.float32),
        "labels": objects.labels[numbers].astype(np.int64),
        "area": area.astype(np.float32),
        "iscrowd": iscrowd.astype(np.int64),
        "image_id": objects.image_id[rows].astype(np.int64),
    }
    sent = list(on_host.values())
    tensors = (
        map(torch.from_numpy, sent)
        if workspace.device == devices.CPU
        else devices.send_together(sent, workspace.device)
    )
    fields: dict[str, Sequence[torch.Tensor]] = {
        name: tensor.unbind() if name == "image_id" else tensor.unsafe_split_with_sizes(counts.tolist())
        for name, tensor in zip(on_host, tensors, strict=True)
    }
    if objects.mask is not None:
        moved = workspace.empty(0, torch.uint8)
        if len(numbers):  # each object's mask is an image of its own, which takes its owner's steps
            masks = _drawn_masks(objects, numbers, kept.owner, before.sizes[kept.owner], workspace)
            own = [step.take(kept.owner) for step in steps]
            moved = runner.result(own, masks, workspace, interleaved=False).buffers[0]
        shapes = np.column_stack([counts, after.sizes])
        parts = moved.unsafe_split_with_sizes(shapes.prod(axis=1).tolist())
        fields["masks"] = [part.view(shape) for part, shape in zip(parts, shapes.tolist(), strict=True)]
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _drawn_masks(
    objects: Objects, numbers: np.ndarray, owner: np.ndarray, sizes: np.ndarray, workspace: Workspace
) -> ImageBatch:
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
