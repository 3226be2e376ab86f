"""Read a batch of array files on the host's threads: pixels with their crop, and plain values whole."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Loading, Opened, Selection
from gpufeed.errors import UnreadableSamples
from gpufeed.io.array_files import ArrayDecoding
from gpufeed.io.files import Files
from gpufeed.memory.cached_rows import CachedRows
from gpufeed.memory.packed import NUMBERS, Packed
from gpufeed.primitives import Convert, Flip, Primitive, Window


class OpenedArrays(Opened):
    """Arrays of pixels. If all have one size they are read only when they are loaded, and then only the rows needed."""

    def __init__(self, files: Files, how: ArrayDecoding, rows: np.ndarray, workspace: Workspace) -> None:
        self._files, self._how, self._rows, self._workspace = files, how, rows.tolist(), workspace
        self._whole: dict[int, np.ndarray] = {}
        if how.sides is not None:
            self.sizes = np.tile(np.array(how.sides, np.int64), (len(rows), 1))
        else:
            self._whole, failures, stop = workspace.read_within(
                lambda place: how.values(files, self._rows[place]), range(len(rows)), lambda values: values.nbytes
            )
            if failures:
                raise UnreadableSamples(reasons=failures)
            self.sizes = np.array([self._whole[place].shape[-2:] for place in range(stop or len(rows))], np.int64)
        self.weights = self.sizes.prod(axis=1) * how.channels * np.dtype(how.dtype).itemsize

    def _lines(self, place: int, top: int, height: int) -> np.ndarray:
        if place in self._whole:
            return self._how.lines_of(self._whole[place], top, height)
        return self._how.read_lines(self._files, self._rows[place], top, height)

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        """Each is cropped as it is copied, while it is in the core's cache."""
        how, sizes, workspace, dtype = self._how, self.sizes[part], self._workspace, getattr(torch, self._how.dtype)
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
            area = self._lines(part.start + place, top, height)[:, ::down, left : left + width]
            area = area if across > 0 else area[:, :, ::-1]
            area = area if planar else area.transpose(1, 2, 0)
            values[start : start + area.size].reshape(area.shape)[...] = area

        workspace.each_sample(read, range(len(rows)))
        return images.in_buffer(workspace.send(buffer)), steps


def _only_mirror(steps: list[Primitive], how: ArrayDecoding, dtype: torch.dtype) -> bool:
    """Whether the copy can be the batch. NumPy mirrors planes quickly, but not pixels of several channels."""
    flips, last = steps[:-1], steps[-1] if steps else None
    if not (isinstance(last, Convert) and last.mean is None and last.dtype == dtype):
        return False
    laid_out = how.channels == 1 or last.channels_last != how.planar
    return laid_out and all(isinstance(flip, Flip) and flip.transpose is None and how.planar for flip in flips)


def load_values(files: Files, how: ArrayDecoding, selection: Selection, loading: Loading) -> torch.Tensor:
    """The samples of a field of plain values, on the device: from its cache, or read now and then kept."""
    workspace, dtype, rows = loading.workspace, getattr(torch, how.held), selection.rows
    size = math.prod(how.whole_shape) * dtype.itemsize
    if loading.cache is None:
        return _read_bytes(files, how, rows, size, workspace).view(dtype).view(len(rows), *how.whole_shape)
    out, start = workspace.empty(len(rows) * size, torch.uint8).view(len(rows), size), 0
    while start < len(rows):
        cached = CachedRows(loading.cache, files, rows[start:], selection.keys[start:], workspace)
        found = list(cached.found)
        if count := len(cached.missing):
            try:
                fresh = _read_bytes(files, how, rows[start:][cached.missing], size, workspace)
            except UnreadableSamples as error:
                raise error.among((start + cached.missing).tolist()) from None
            found.append(
                (cached.missing, Packed.in_order(fresh, np.full(count, size), np.zeros((count, NUMBERS), int)))
            )
            cached.keep(*found[-1])
        for places, samples in found:
            _gather(samples, out, start + places, workspace)
        start += cached.count
    return out.view(dtype).view(len(rows), *how.whole_shape)


def _read_bytes(files: Files, how: ArrayDecoding, rows: np.ndarray, size: int, workspace: Workspace) -> torch.Tensor:
    buffer, listed = workspace.staging(len(rows) * size, torch.uint8), rows.tolist()
    values = buffer.numpy().view(how.held).reshape(len(rows), *how.whole_shape)

    def read(place: int) -> None:
        values[place] = how.read_whole(files, listed[place])

    workspace.each_sample(read, range(len(rows)))
    return workspace.send(buffer)


def _gather(samples: Packed, out: torch.Tensor, places: np.ndarray, workspace: Workspace) -> None:
    """Copy each sample's bytes to its row of `out`."""
    for home in set(samples.homes.tolist()):
        own, buffer, size = samples.homes == home, samples.buffers[home], out.shape[1]
        starts, rows = devices.send_together([samples.offsets[own], places[own]], workspace.device)
        by_start = buffer.as_strided((len(buffer) - size + 1, size), (1, 1))
        if len(rows) == len(out):
            torch.index_select(by_start, 0, starts, out=out)
        else:
            out.index_copy_(0, rows, by_start.index_select(0, starts))
