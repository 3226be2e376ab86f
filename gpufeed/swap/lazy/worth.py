"""Whether putting images off saves more than it costs. It is worked out, and not timed, so that runs repeat."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from gpufeed.swap.lazy.samples import PendingImage, Sample
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import flatten

#: Rough microseconds of one core. What we spend on each image, and on each set of images that take the same steps:
_IMAGE, _PART = 70, 1200
#: What the libraries spend on a step that only moves or scales values, and on any other:
_LIGHT_STEP, _HEAVY_STEP = 25, 100
#: What we save on a byte of a file, and on a decoded value that is computed with, and what sending that value costs:
_FILE_BYTE, _VALUE, _SENT = 0.012, 0.003, 0.001
_LIGHT = ("Cast", "Channels", "Normalize", "Flip", "RandomCrop", "CenterCrop", "MiddleCrop", "Pad")
#: What a whole pass may lose, as nobody would notice it.
_UNNOTICED = 150_000

_VARIED = (
    "Each sample gets steps with other arguments, so they run as they are. Build the transform once, in `__init__`, "
    "and leave the sizes and the draws to its steps."
)
_SLIGHT = (
    "Its batches take so little work that they are made faster as they are. Raise `batch_size`, or move the random "
    "steps from your class into `Pipeline(dataset, transforms)` and give the loader cache=True."
)


def why_not_worth(samples: Sequence[Sample], batch_size: int, length: int) -> str | None:
    """For batches of samples like these, from a dataset of this `length`."""
    kinds = len({sample.kind for sample in samples})
    if kinds > max(7, len(samples) // 2):
        return _VARIED
    saved = sum(_saved(image) for sample in samples for image in sample.images) * batch_size / len(samples)
    return _SLIGHT if (_PART * kinds - saved) * length / batch_size > _UNNOTICED else None


def _saved(image: PendingImage) -> float:
    light, heavy, crops = _counted(image.traced)
    computes = heavy or (image.traced.dtype.is_floating_point and not crops)
    by_size = _FILE_BYTE if image.data.ndim == 1 else _VALUE * bool(computes) - _SENT
    return light * _LIGHT_STEP + heavy * _HEAVY_STEP + by_size * image.data.size - _IMAGE


@functools.lru_cache(maxsize=64)
def _counted(traced: TracedImage) -> tuple[int, int, bool]:
    """Its light steps, its heavy ones, and whether one crops."""
    names = [type(step).__name__ for step in flatten(traced.steps) if not step.children()]
    light = sum(any(word in name for word in _LIGHT) for name in names)
    return light, len(names) - light, any("Crop" in name for name in names)
