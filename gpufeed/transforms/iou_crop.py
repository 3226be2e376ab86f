"""SSD's crop, which looks at the boxes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import DropBoxes, Geometry, Primitive, Window
from gpufeed.primitives.spatial import whole_of
from gpufeed.transforms.arguments import Positive, Probabilities, Probability, Side
from gpufeed.transforms.base import Transform

_OPTIONS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)
_ROUNDS = 100  # torchvision tries for ever, which hangs where no option can be met


@dataclass(frozen=True)
class RandomIoUCrop(Transform):
    """Keep a random window that overlaps some box enough. Boxes whose centres fall outside it are dropped.

    It needs a source of boxes. An image stays whole if it has no box, or if no window is found in 100 rounds, where
    torchvision would try for ever.

    Args:
        min_scale: The window's lowest share of each side.
        max_scale: Its highest share of each side.
        min_aspect_ratio: Its lowest width over height.
        max_aspect_ratio: Its highest width over height.
        sampler_options: The least overlaps (IoU), of which one is drawn. 1 leaves the image whole. By default 0, 0.1,
            0.3, 0.5, 0.7, 0.9 and 1.
        trials: How many windows are tried before another overlap is drawn.
    """

    min_scale: Probability = 0.3
    max_scale: Probability = 1.0
    min_aspect_ratio: Positive = 0.5
    max_aspect_ratio: Positive = 2.0
    sampler_options: Probabilities | None = None
    trials: Side = 40
    tag = "random_iou_crop"
    needs = "boxes"
    random = True

    def _check(self) -> None:
        if self.min_scale > self.max_scale or self.min_aspect_ratio > self.max_aspect_ratio:
            raise ConfigError("random_iou_crop: a `min_` argument is above its `max_` argument. Swap them.")

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        assert batch.boxes is not None
        windows, kept = whole_of(batch.sizes), np.ones(len(batch.boxes.owner), bool)
        for place, key in enumerate(draws.bits().tolist()):
            own = batch.boxes.owner == place
            found = self._search(batch.boxes.xyxy[own], batch.sizes[place, ::-1], key) if own.any() else None
            if found is not None:
                (left, top, right, bottom), kept[own] = found
                windows[place] = top, left, bottom - top, right - left
        return [DropBoxes(kept), Window.cropping(windows)]

    def _search(self, boxes: np.ndarray, sides: np.ndarray, key: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A window as xyxy and which boxes it keeps, or None to leave the image whole."""
        options = self.sampler_options or _OPTIONS
        centres, areas = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        for attempt in range(_ROUNDS):
            draws = Draws(key, attempt * self.trials + np.arange(self.trials))
            least = options[draws.integers(len(options))[0]]
            if least >= 1:
                break
            shape = (sides * draws.uniform(self.min_scale, self.max_scale, 2)).astype(np.int64).clip(1)
            low = draws.integers(sides - shape, 2)[:, None]
            high = low + shape[:, None]
            inside = ((low < centres) & (centres < high)).all(axis=2)
            shared = (np.minimum(high, boxes[:, 2:]) - np.maximum(low, boxes[:, :2])).clip(0).prod(axis=2)
            overlap = shared / (areas + shape.prod(axis=1, keepdims=True) - shared)
            aspect = shape[:, 0] / shape[:, 1]
            good = (self.min_aspect_ratio <= aspect) & (aspect <= self.max_aspect_ratio)
            good &= (inside & (overlap >= least)).any(axis=1)
            if good.any():
                trial = good.argmax()
                return np.concatenate([low[trial, 0], high[trial, 0]]), inside[trial]
        return None
