"""Images behind a cache, which holds them as they are after the steps that never change."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.columns.base import Loading, Opened, Selection
from gpufeed.errors import UnreadableSamples
from gpufeed.io.files import Files
from gpufeed.memory.cached_rows import CachedRows, within
from gpufeed.memory.packed import Packed
from gpufeed.primitives import Convert, Primitive, Window

#: The numbers that are kept with an image: its strides, its size, and its size before the steps.
_STRIDES, _SIZE, _ORIGINAL = slice(0, 3), slice(3, 5), slice(5, 7)


class CachedImages(Opened):
    """Files that the cache holds are not read. `open_files` opens the others."""

    def __init__(
        self, files: Files, open_files: Callable[[np.ndarray, Loading], Opened], selection: Selection, loading: Loading
    ) -> None:
        assert loading.cache is not None
        self._loading = loading
        self._rows = cached = CachedRows(loading.cache, files, selection.rows, selection.keys, loading.workspace)
        self.sizes, self.weights = np.empty((cached.count, 2), np.int64), np.zeros(cached.count, np.int64)
        for places, samples in cached.found:
            self.sizes[places] = samples.numbers[:, _ORIGINAL]
        self._missing = cached.missing
        if len(cached.missing):
            try:
                self._opened = opened = open_files(selection.rows[cached.missing], loading)
            except UnreadableSamples as error:
                raise error.among(cached.missing.tolist()) from None
            self._missing, later = np.split(cached.missing, [len(opened.sizes)])
            self.sizes[self._missing], self.weights[self._missing] = opened.sizes, opened.weights
            if len(later):
                self.sizes, self.weights = self.sizes[: later[0]], self.weights[: later[0]]

    def load_cached(self, part: slice, fixed: list[Primitive], rest: list[Primitive]) -> ImageBatch:
        """The images after the `fixed` steps. Those that are new are kept, laid out as suits the `rest`."""
        runner, workspace, found = self._loading.runner, self._loading.workspace, self._rows.found
        if part.stop - part.start < self._rows.count:
            found = within(found, part)
        parts = [(places, _as_images(samples)) for places, samples in found]
        own = slice(*self._missing.searchsorted([part.start, part.stop]).tolist())
        if len(missing := self._missing[own]):
            places = missing - part.start
            try:
                images, steps = self._opened.load(own, [step.take(places) for step in fixed], False)
            except UnreadableSamples as error:
                raise error.among(places.tolist()) from None
            images = runner.result(steps, images, workspace, _wants_interleaved(rest))
            numbers = np.concatenate([images.strides, images.sizes, self.sizes[missing]], axis=1)
            self._rows.keep(missing, Packed.in_order(images.buffers[0], images.volumes, numbers))
            parts.append((places, images))
        if len({images.dtype for _, images in parts}) > 1:  # masks, of which some need more than 8 bits
            wider = [Convert(torch.int32, scaling="none")]
            parts = [(places, runner.result(wider, images, workspace, False)) for places, images in parts]
        return ImageBatch.merged(parts)


def _as_images(samples: Packed) -> ImageBatch:
    sizes = samples.numbers[:, _SIZE]
    channels = int(samples.lengths[0]) // int(sizes[0, 0] * sizes[0, 1])
    return ImageBatch(samples.buffers, samples.homes, samples.offsets, sizes, samples.numbers[:, _STRIDES], channels)


def _wants_interleaved(steps: list[Primitive]) -> bool:
    """A resize reads a pixel's channels together. All else reads best what lies as the output does."""
    if not steps or not isinstance(steps[-1], Convert):  # views follow, which mostly resize
        return True
    return steps[-1].channels_last or any(isinstance(step, Window) and step.interpolates for step in steps)
