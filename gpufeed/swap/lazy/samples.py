"""What crosses from a dataset's code to our backends: samples, with a slot for each image that is still to be made."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpufeed.swap.lazy.afterwards import Method
from gpufeed.swap.values import TracedImage


class Slot(str):
    """The number of an image in its sample. `default_collate` gathers strings, and leaves them as they are."""

    __slots__ = ()


class PendingImage(NamedTuple):
    #: A file's bytes, or (H, W, C) pixels. Images that start from the same share this object.
    data: np.ndarray
    traced: TracedImage
    streams: tuple[int, ...]
    #: What the user's code has done to the result of those steps.
    methods: tuple[Method, ...] = ()


class Sample(NamedTuple):
    """What the dataset gave, with a Slot for each of the `images`."""

    shape: Any
    images: tuple[PendingImage, ...] = ()

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for samples whose images can be made together."""
        return tuple([(image.traced, image.streams, self.first_alike(image)) for image in self.images])

    def first_alike(self, image: PendingImage) -> int:
        """The first slot whose image starts from the same pixels."""
        if image is self.images[0]:
            return 0
        alike = (one.data is image.data and _channels(one) == _channels(image) for one in self.images)
        return list(alike).index(True)


def _channels(image: PendingImage) -> int:
    return image.traced.source.channels
