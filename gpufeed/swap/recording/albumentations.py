"""What is recorded of albumentations: a step's `apply` on the image, once the step has drawn its parameters.

Masks, boxes and keypoints are left to the library. Each function takes the recorded pixels, the step and those
parameters.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gpufeed.base.nested import replaced
from gpufeed.swap.recording import steps
from gpufeed.swap.recording.array_uses import may_give_array, takes_arrays
from gpufeed.swap.recording.arrays import RecordedArray, real_array
from gpufeed.swap.recording.calls import described, handle_for
from gpufeed.swap.recording.hooks import Hook, recording_in
from gpufeed.swap.recording.methods import frozen
from gpufeed.swap.recording.opencv import ARRAY, need_channels_last, resized
from gpufeed.swap.recording.records import Recording
from gpufeed.swap.recording.steps import Pixels, need

#: The release whose parameters these functions read.
_RELEASE = "2.0.8"
_CONTAINERS = ("Compose", "Sequential", "OneOf", "SomeOf", "RandomOrder", "OneOrOther")
#: NumPy's names for OpenCV's borders.
_BORDERS = {0: "constant", 1: "edge", 2: "symmetric", 3: "wrap", 4: "reflect"}
_LEVELS = np.arange(256, dtype=np.uint8).reshape(16, 16)
Params = dict[str, Any]


def _resize(pixels: Pixels, step: Any, height: int, width: int) -> Pixels:
    need(step.area_for_downscale is None)
    return resized(pixels, height, width, step.interpolation)


def _scale(pixels: Pixels, step: Any, params: Params) -> Pixels:
    return _resize(pixels, step, *(max(round(side * params["scale"]), 1) for side in (pixels.height, pixels.width)))


def _inside(pixels: Pixels, left: int, top: int, right: int, bottom: int) -> Pixels:
    need(0 <= left < right <= pixels.width and 0 <= top < bottom <= pixels.height)
    return steps.crop(pixels, int(top), int(left), int(bottom - top), int(right - left))


def _pad(pixels: Pixels, step: Any, params: Params) -> Pixels:
    """Record padding, with the margins that the step has worked out."""
    margins = [params[f"pad_{side}"] for side in ("left", "top", "right", "bottom")]
    return steps.pad(pixels, margins, step.fill, _BORDERS[step.border_mode])


def _crop(pixels: Pixels, step: Any, params: Params) -> Pixels:
    if params.get("pad_params") is not None:
        pixels = _pad(pixels, step, params["pad_params"])
    return _inside(pixels, *params["crop_coords"])


def _quarter_turns(pixels: Pixels, step: Any, params: Params) -> Pixels:
    turns = params["factor"] % 4
    return steps.flip(pixels, turns > 1, turns in (1, 2), turns % 2 == 1)


def _warp(pixels: Pixels, step: Any, params: Params) -> Pixels:
    """Record an affine step. OpenCV's matrix leads forwards, and counts from the first pixel's centre."""
    need(step.interpolation == 1 and not getattr(step, "crop_border", False))
    forwards = np.vstack([params["matrix"][:2], [0, 0, 1]]).astype(np.float64)
    forwards[:2, 2] += 0.5 - forwards[:2, :2].sum(axis=1) / 2
    height, width = (int(np.round(side)) for side in (params.get("output_shape") or params["shape"])[:2])
    need(not np.allclose(forwards, np.eye(3)))  # the library then keeps the size too
    backwards = np.linalg.inv(forwards)[:2].ravel().tolist()
    return steps.warp(pixels, backwards, height, width, "bilinear", step.fill, border=_BORDERS[step.border_mode])


def _by_table(pixels: Pixels, step: Any, params: Params) -> Pixels:
    """Record a step that maps each value by itself, as the table that it makes of all 256 values."""
    need(not pixels.floats)
    levels = _LEVELS.copy() if pixels.channels == 1 else np.dstack([_LEVELS] * 3)
    with recording_in(None):
        tables = type(step).apply(step, levels, **params).reshape(256, -1)
    need(tables.dtype == np.uint8 and (tables == tables[:, :1]).all())
    return steps.lookup(pixels, tables[:, 0].tobytes())


def _normalize(pixels: Pixels, step: Any, params: Params) -> Pixels:
    need(step.normalization == "standard" and {step.mean_np.size, step.denominator.size} <= {1, pixels.channels})
    centred = steps.calculate(steps.cast(pixels, torch.float32), "-", step.mean_np.ravel().tolist())
    return steps.calculate(centred, "*", step.denominator.ravel().tolist())


def _to_float(pixels: Pixels, step: Any, params: Params) -> Pixels:
    need(not pixels.floats and step.max_value in (None, 255))
    return steps.calculate(steps.cast(pixels, torch.float32), "/", [255])


_STEPS: dict[str, Callable[[Pixels, Any, Params], Pixels]] = {
    "HorizontalFlip": lambda pixels, step, params: steps.flip(pixels, horizontal=True),
    "VerticalFlip": lambda pixels, step, params: steps.flip(pixels, vertical=True),
    "Transpose": lambda pixels, step, params: steps.flip(pixels, transpose=True),
    "RandomRotate90": _quarter_turns,
    "Resize": lambda pixels, step, params: _resize(pixels, step, step.height, step.width),
    "RandomResizedCrop": lambda pixels, step, params: _resize(_crop(pixels, step, params), step, *step.size),
    **dict.fromkeys(("SmallestMaxSize", "LongestMaxSize"), _scale),
    **dict.fromkeys(("RandomCrop", "CenterCrop"), _crop),
    "PadIfNeeded": _pad,
    **dict.fromkeys(("Affine", "ShiftScaleRotate", "Rotate"), _warp),
    **dict.fromkeys(("RandomBrightnessContrast", "RandomGamma", "Posterize", "Solarize", "InvertImg"), _by_table),
    "Normalize": _normalize,
    "ToFloat": _to_float,
    "ToTensorV2": lambda pixels, step, params: pixels._replace(axes="CHW"),
}


def _is_librarys(step: Any) -> bool:
    """Whether the step, and each inside it, is of one of the library's own classes, with that class's methods."""
    kind = type(step)
    if not kind.__module__.startswith("albumentations.") or any(map(callable, _overrides(step))):
        return False
    if hasattr(step, "transforms"):
        return kind.__name__ in _CONTAINERS and all(map(_is_librarys, step.transforms))
    return kind.__call__ is sys.modules["albumentations"].BasicTransform.__call__


def _overrides(step: Any) -> list[Any]:
    return [value for name, value in vars(step).items() if name.startswith(("apply", "get_params"))]


def _call_compose(recording: Recording, original: Callable[..., Any], compose: Any, *given: Any, **data: Any) -> Any:
    """Run a Compose, whose steps may pass a recorded array to each other.

    The image leaves it as a recorded array only where that is safe.
    """
    if recording.in_compose:
        return original(compose, *given, **data)
    image, known = data.get("image"), _is_librarys(compose)
    data = {name: value if known and name == "image" else replaced(value, real_array) for name, value in data.items()}
    recording.in_compose = known and image is not None
    try:
        result = original(compose, *replaced(given, real_array), **data)
    finally:
        recording.in_compose = False
    if type(result) is dict and type(result.get("image")) is RecordedArray and not may_give_array():
        result["image"] = real_array(result["image"])
    return result


def _call_step(recording: Recording, original: Callable[..., Any], step: Any, *given: Any, **data: Any) -> Any:
    """Run one step. Unless it is a known one in a Compose, it gets real arrays.

    A step that we do not know may look at the pixels even to draw, or call the user's own code.
    """
    if recording.in_compose and type(step).__name__ in _STEPS:
        return original(step, *given, **data)
    with _outside_compose(recording):
        return original(step, *replaced(given, real_array), **replaced(data, real_array))


@contextlib.contextmanager
def _outside_compose(recording: Recording) -> Iterator[None]:
    before, recording.in_compose = recording.in_compose, False
    try:
        yield
    finally:
        recording.in_compose = before


def _apply(recording: Recording, original: Callable[..., Any], step: Any, params: Any, *given: Any, **data: Any) -> Any:
    """Record a step's work on the image, with the parameters that it has drawn. Its other targets run as usual."""

    def describe(pixels: Pixels) -> Pixels:
        need_channels_last(pixels)
        return _STEPS[type(step).__name__](pixels, step, params)

    found = described(recording, data.get("image"), ARRAY, describe) if recording.in_compose else None
    if found is None:
        return original(step, params, *given, **replaced(data, real_array))
    as_it_is_now, drawn = object.__new__(type(step)), frozen(params)
    vars(as_it_is_now).update(vars(step))

    def replay(real: np.ndarray) -> Any:
        made = type(step).apply(as_it_is_now, np.ascontiguousarray(real), **drawn)
        return np.ascontiguousarray(made) if isinstance(made, np.ndarray) else made

    form = torch.Tensor if type(step).__name__ == "ToTensorV2" else np.ndarray
    image = handle_for(found[0].then(found[1], form, replay, shares=True))
    return original(step, params, *given, **data | {"image": None}) | {"image": image}


def _library() -> Any:
    module = sys.modules.get("albumentations")
    return module if getattr(module, "__version__", None) == _RELEASE else None


def hooks() -> Iterator[Hook]:
    """The hooks for albumentations, if the right release has been imported."""
    if library := _library():
        yield Hook(library.Compose, "__call__", takes_arrays(_call_compose, gives_one=True))
        yield Hook(library.BasicTransform, "__call__", _call_step)
        yield Hook(library.BasicTransform, "apply_with_params", _apply)


def bypassed() -> list[Any]:
    """The classes and modules whose functions get a recorded array, or would have been run by a recorded call."""
    if not (library := _library()):
        return []
    homes = library, sys.modules.get("albumentations.pytorch")
    kinds = [getattr(home, name) for home in homes for name in (*_STEPS, *_CONTAINERS) if hasattr(home, name)]
    bases = {base for kind in kinds for base in kind.__mro__ if base.__module__.startswith("albumentations.")}
    names = (f"albumentations.augmentations.{part}.functional" for part in ("geometric", "crops", "pixel"))
    return [*bases, *map(sys.modules.__getitem__, names)]
