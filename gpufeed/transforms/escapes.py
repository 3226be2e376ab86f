"""The two ways to use what gpufeed lacks."""

from __future__ import annotations

import dataclasses
import inspect
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.primitives import Geometry, HostCall, Primitive
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class OnBatch(Transform):
    """Call a function on each finished batch, on the device. Python only.

    It must be the last step, and runs on the training loop's thread.

    Args:
        function: It gets the batch, and returns what the loop gets.
    """

    function: Callable[[Any], Any]
    needs = "nothing"


@dataclass(frozen=True)
class Albumentations(Transform):
    """Apply a pixel-level transform of albumentations, on host threads.

    It follows the loader's seed. `p` has the library's default, which is mostly 0.5.

    Args:
        name: The name of its class. It has to keep the image's shape and dtype.
        args: The keyword arguments of that class, `p` among them.
    """

    name: str
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    random = True

    def _check(self) -> None:
        self.build()
        vars(self)["_tried"] = set()

    def build(self) -> Any:
        library = import_albumentations()
        known = {
            name: value
            for name, value in vars(library).items()
            if isinstance(value, type)
            and issubclass(value, library.ImageOnlyTransform)
            and name != "ImageOnlyTransform"
        }
        if self.name not in known:
            moves = isinstance(getattr(library, self.name, None), type)
            hint = "It may move pixels, which boxes and masks would not follow." if moves else suggest(self.name, known)
            raise ConfigError(f"albumentations: {self.name!r} is no pixel-level transform. {hint}", key="name")
        accepted = inspect.signature(known[self.name]).parameters.keys()
        for key in self.args.keys() - accepted:  # albumentations itself would only warn
            raise ConfigError(
                f"albumentations: {self.name} has no {key!r}. {suggest(key, accepted)}", key=("args", key)
            )
        try:
            return known[self.name](**self.args)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"albumentations: {self.name} refuses its `args`: {error}", key="args") from None

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        self._try_on(batch.channels, batch.eight_bit)
        keys = draws.bits()
        return [HostCall(_Call(self, lambda key: batch.name(keys.tolist().index(key))), keys)]

    def _try_on(self, channels: int, eight_bit: bool) -> None:
        """The library does not declare which images a transform takes, so it is run once on a made-up one."""
        tried = vars(self)["_tried"]
        if (channels, eight_bit) in tried:
            return
        pixels = np.random.default_rng(0).integers(0, 256, (256, 256, channels), np.uint8)
        transform = self.build()
        transform.p = 1.0
        try:
            self._apply(transform, pixels if eight_bit else pixels / np.float32(255), 0)
        except DataError as error:
            raise ConfigError(f"{error} Remove the step.") from None
        tried.add((channels, eight_bit))

    def _apply(self, transform: Any, pixels: np.ndarray, key: int) -> np.ndarray:
        transform.set_random_seed(key)
        try:
            result = transform(image=pixels)["image"]
        except Exception as error:
            raise DataError(f"{self} fails on a {pixels.dtype} image of shape {pixels.shape} ({error}).") from error
        if result.size != pixels.size or result.dtype != pixels.dtype:
            raise ConfigError(
                f"{self} turns a {pixels.dtype} image of shape {pixels.shape} into {result.dtype} {result.shape}. "
                "Only transforms that keep both can be used: see `normalize` and `grayscale`."
            )
        return result.reshape(pixels.shape)


class _Call(threading.local):
    """An albumentations transform keeps its generator and its last parameters, so each thread builds its own."""

    def __init__(self, spec: Albumentations, name_of_key: Callable[[int], str]) -> None:
        self._spec, self._name_of_key = spec, name_of_key
        self._transform: Any = None

    def __call__(self, pixels: np.ndarray, key: int) -> np.ndarray:
        if self._transform is None:
            self._transform = self._spec.build()
        try:
            return self._spec._apply(self._transform, pixels, key)
        except DataError as error:
            raise DataError(f"{self._name_of_key(key)}: {error} Resize first, or change its `args`.") from error


def import_albumentations() -> Any:
    """The library, without its call to the network."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    try:
        import albumentations
    except ImportError as error:
        raise ConfigError(f"albumentations cannot be imported ({error}). Run `pip install albumentations`.") from None
    return albumentations
