"""Whether putting images off saves more than it costs. It is worked out, and not timed, so that runs repeat."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from gpufeed.order.sampling import NO_LENGTH
from gpufeed.swap.lazy.run import ANY_SIZE, lowered
from gpufeed.swap.lazy.samples import Sample
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import flatten

#: All figures are rough microseconds of one core. benchmarks/never_slower.py has cases on both sides of the line.
#: What we spend on each image, on each decoded value that is sent, and on each set of images with the same steps:
_IMAGE, _SENT, _PART = 130, 0.0005, 2500
#: What the libraries spend on each float that they write, and on opening a file and on each of its bytes:
_FLOAT, _FILE, _FILE_BYTE = 0.001, 60, 0.007
#: The allocator takes a batch of more floats than this from the system each time, which doubles their cost.
_REUSED_FLOATS = 2**23
#: What a whole pass may lose, as nobody would notice it.
_UNNOTICED = 200_000


class _Costs(NamedTuple):
    """Of a step that only moves or scales values, of any other, and of the latter for each value of the image."""

    light: float
    heavy: float
    value: float


#: By the form of the decoded image. Arrays go to albumentations, and so to OpenCV.
_COSTS = {"pillow": _Costs(45, 100, 0.0015), "tensor": _Costs(45, 100, 0.0004), "array": _Costs(15, 30, 0.0004)}
_LIGHT = ("Cast", "Channels", "Normalize", "Flip", "RandomCrop", "CenterCrop", "MiddleCrop", "Pad")
_VALUES_IN_A_BYTE, _USUAL_BATCH = 4, 32

_VARIED = (
    "Each sample gets steps with other arguments, so they run as they are. Build the transform once, in `__init__`, "
    "and leave the sizes and the draws to its steps."
)
SLIGHT = (
    "Its batches take so little work that they are made faster as they are. Raise `batch_size`, or move the random "
    "steps from your class into `Pipeline(dataset, transforms)` and give the loader cache=True."
)


@dataclass(frozen=True)
class Worth:
    """For passes over a dataset of this `length`."""

    batch_size: int
    workers: int
    length: int

    @classmethod
    def of(cls, dataset: Any, loader: DataLoader[Any]) -> Worth:
        batch_size, length = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None), 1
        with contextlib.suppress(*NO_LENGTH):
            length = len(dataset)
        return cls(batch_size or _USUAL_BATCH, loader.num_workers, length)

    def is_slight(self, images: Iterable[tuple[TracedImage, np.ndarray]], samples: int, parts: int = 1) -> bool:
        """Whether samples like those that hold the `images`, each with its data, are better made as they are."""
        saved = sum(_saved(traced, data, self.batch_size) for traced, data in images) / samples
        # Our work on a part is mostly under one GIL, while the work that it saves is spread over the workers.
        spent = _PART * parts * (1 + max(self.workers, 1)) / 2
        return (spent / self.batch_size - saved) * self.length > _UNNOTICED

    def why_not(self, samples: Sequence[Sample]) -> str | None:
        kinds = len({sample.kind for sample in samples})
        if kinds > max(7, len(samples) // 2):
            return _VARIED
        images = ((image.traced, image.data) for sample in samples for image in sample.images)
        return SLIGHT if self.is_slight(images, len(samples), kinds) else None


def _saved(traced: TracedImage, data: np.ndarray, batch_size: int) -> float:
    is_file = data.ndim == 1
    values = data.size * _VALUES_IN_A_BYTE if is_file else data.size
    fixed, for_each_value, written = _spent(traced, "pillow" if is_file else traced.source.form)
    floats = (written or values) * traced.dtype.is_floating_point
    writing = floats * _FLOAT * (2 if floats * batch_size > _REUSED_FLOATS else 1)
    start = _FILE + _FILE_BYTE * data.size if is_file else -_SENT * values
    return start + fixed + for_each_value * values + writing - _IMAGE


@functools.lru_cache(maxsize=64)
def _spent(traced: TracedImage, form: str) -> tuple[float, float, int | None]:
    """What a library spends on the steps and on each value, and the result's values unless they follow the image's."""
    names = [type(step).__name__ for step in flatten(traced.steps) if not step.children()]
    light, costs = sum(any(word in name for word in _LIGHT) for name in names), _COSTS[form]
    heavy = len(names) - light
    pixels = int(lowered(traced, ANY_SIZE, 1)[1].sizes.prod())
    written = pixels * traced.channels if pixels < math.prod(ANY_SIZE) // 4 else None
    return light * costs.light + heavy * costs.heavy, heavy * costs.value, written
