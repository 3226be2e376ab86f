"""Detection targets: boxes moved on the host, and sent to the device in one piece."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.backends import torch as kernels
from gpufeed.base.devices import send
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.primitives import Boxes, Geometry, Primitive
from gpufeed.runtime.executor import Executor
from gpufeed.sources.objects import Objects


def read_boxes(objects: Objects, rows: np.ndarray, batch: Geometry) -> Boxes:
    """The boxes of a batch, checked against its images."""
    found, reasons = [], {}
    for place, (row, (height, width)) in enumerate(zip(rows.tolist(), batch.sizes.tolist(), strict=True)):
        try:
            found.append(objects.boxes_on(row, height, width, batch.name(place)))
        except DataError as error:
            reasons[place] = str(error)
    if reasons:
        raise UnreadableSamples(reasons=reasons)
    owner = np.repeat(np.arange(len(rows)), [len(boxes) for boxes in found])
    return Boxes(np.concatenate(found), owner, np.arange(len(owner)))


def make_targets(
    objects: Objects, rows: np.ndarray, before: Geometry, after: Geometry, steps: list[Primitive], executor: Executor
) -> list[dict[str, torch.Tensor]]:
    """A dict for each image, as torchvision's detectors take it. `steps` are those for masks."""
    assert before.boxes is not None and after.boxes is not None
    kept = after.boxes
    numbers = np.concatenate([np.arange(objects.starts[row], objects.starts[row + 1]) for row in rows])[kept.number]
    area = _areas(kept.xyxy)
    if objects.area is not None:
        area = np.where(np.isclose(area, _areas(before.boxes.xyxy)[kept.number]), objects.area[numbers], area)
    iscrowd = np.zeros(len(numbers)) if objects.iscrowd is None else objects.iscrowd[numbers]
    counts = np.bincount(kept.owner, minlength=len(rows)).tolist()

    def per_image(values: np.ndarray, dtype: type) -> list[torch.Tensor]:
        return list(send(values.astype(dtype), executor.device).unsafe_split_with_sizes(counts))

    fields = {
        "boxes": per_image(kept.xyxy, np.float32),
        "labels": per_image(objects.labels[numbers], np.int64),
        "area": per_image(area, np.float32),
        "iscrowd": per_image(iscrowd, np.int64),
        "image_id": list(send(objects.image_id[rows].astype(np.int64), executor.device).unbind()),
    }
    if (draw := objects.mask) is not None:

        def drawn(place: int) -> np.ndarray:
            height, width = before.sizes[place].tolist()
            masks = [draw(number, height, width) for number in numbers[kept.owner == place].tolist()]
            return np.stack(masks or [np.zeros((height, width), np.uint8)])

        fields["masks"] = []
        for place, masks in enumerate(executor.each_sample(drawn, range(len(rows)))):
            own = [step.take(slice(place, place + 1)) for step in steps]
            moved = kernels.run(own, send(masks[None], executor.device))
            fields["masks"].append(moved[0][: counts[place]].contiguous())
    return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]


def _areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1)
