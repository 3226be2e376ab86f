"""Read a batch of arrays on the host's threads. Each is cropped as it is copied, while it is in the core's cache."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Convert, Flip, Primitive, Window


def read_arrays(
    pictures: list[Picture], how: Decoding, steps: list[Primitive], finishes: bool, workspace: Workspace
) -> tuple[ImageBatch, list[Primitive]]:
    """As `Decoder.run`, for pictures that have a `load`."""
    sizes, dtype = np.array([(picture.height, picture.width) for picture in pictures]), getattr(torch, how.dtype)
    areas, directions = np.concatenate([0 * sizes, sizes], axis=1), np.ones_like(sizes)
    if steps and isinstance(window := steps[0], Window):
        require_inside(window.source, sizes)
        areas, rest = window.source, replace(window, source=window.source * [0, 0, 1, 1])
        steps = steps[1:] if window.interpolation is None else [rest, *steps[1:]]
    if finishes and _only_mirror(steps, how, dtype):
        for flip in (step for step in steps if isinstance(step, Flip)):
            for axis, mirrored in enumerate((flip.vertical, flip.horizontal)):
                directions[:, axis] *= 1 if mirrored is None else 1 - 2 * mirrored
        steps = []
    channels, planar = how.channels, how.planar
    buffer = workspace.staging(int(areas[:, 2:].prod(axis=1).sum()) * channels, dtype)
    images = ImageBatch.packed(buffer, areas[:, 2:], channels, not planar)
    values, rows = buffer.numpy(), np.column_stack([images.offsets, areas, directions]).tolist()

    def read(place: int) -> None:
        start, top, left, height, width, down, across = rows[place]
        area = pictures[place].load(top, height)[:, ::down, left : left + width]  # type: ignore[misc]
        area = area if across > 0 else area[:, :, ::-1]
        area = area if planar else area.transpose(1, 2, 0)
        values[start : start + area.size].reshape(area.shape)[...] = area

    workspace.each_sample(read, range(len(pictures)))
    return replace(images, buffers=(devices.send(buffer, workspace.device),)), steps


def _only_mirror(steps: list[Primitive], how: Decoding, dtype: torch.dtype) -> bool:
    """Whether the copy can be the batch. NumPy mirrors planes quickly, but not pixels of several channels."""
    flips, last = steps[:-1], steps[-1] if steps else None
    if not (isinstance(last, Convert) and last.mean is None and last.dtype == dtype):
        return False
    laid_out = how.channels == 1 or last.channels_last != how.planar
    return laid_out and all(isinstance(flip, Flip) and flip.transpose is None and how.planar for flip in flips)
