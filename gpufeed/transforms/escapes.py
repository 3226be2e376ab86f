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

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.primitives import Geometry, HostCall, Primitive
from gpufeed.rng import Draws
from gpufeed.transforms.base import Transform


@dataclass(frozen=True)
class OnBatch(Transform):
    """Call `function(batch)` on each finished batch, on the device, and deliver what it returns. Python only."""

    function: Callable[[Any], Any]
    needs = "nothing"


@dataclass(frozen=True)
class Albumentations(Transform):
    """Apply the pixel-level albumentations transform `name`, built with `args`, on host threads."""

    name: str
    args: dict[str, Any] = dataclasses.field(default_factory=dict)
    random = True

    def _check(self) -> None:
        self.build()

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
        accepted = inspect.signature(known[self.name].__init__).parameters.keys() - {"self"}  # type: ignore[misc]
        for key in self.args.keys() - accepted:  # albumentations itself would only warn
            raise ConfigError(
                f"albumentations: {self.name} has no {key!r}. {suggest(key, accepted)}", key=("args", key)
            )
        try:
            return known[self.name](**self.args)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"albumentations: {self.name} refuses its `args`: {error}", key="args") from None

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        return [HostCall(_Call(self), draws.bits())]


class _Call(threading.local):
    """An albumentations transform keeps its generator and its last parameters, so each thread builds its own."""

    def __init__(self, spec: Albumentations) -> None:
        self._spec = spec
        self._transform: Any = None

    def __call__(self, pixels: np.ndarray, key: int) -> np.ndarray:
        if self._transform is None:
            self._transform = self._spec.build()
        self._transform.set_random_seed(key)
        try:
            result = self._transform(image=pixels)["image"]
        except Exception as error:
            raise DataError(
                f"{self._spec} failed on a {pixels.dtype} image of shape {pixels.shape}: {error}"
            ) from error
        if result.size != pixels.size or result.dtype != pixels.dtype:
            raise ConfigError(
                f"{self._spec} turned a {pixels.dtype} image of shape {pixels.shape} into {result.dtype} "
                f"{result.shape}. Only transforms that keep both can be used: see `normalize` and `grayscale`."
            )
        return result.reshape(pixels.shape)


def import_albumentations() -> Any:
    """The library, without its call to the network."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    try:
        import albumentations
    except ImportError as error:
        raise ConfigError(f"albumentations cannot be imported ({error}). Run `pip install albumentations`.") from None
    return albumentations
