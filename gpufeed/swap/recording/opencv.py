"""What is recorded of OpenCV, and the ways from a Pillow image to an array and from there to a tensor.

OpenCV itself only ever gets real arrays. Each function takes the recorded pixels and then the library's own arguments.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.io.file_batch import LARGEST_BYTES
from gpufeed.swap.recording import arrays, openers, steps
from gpufeed.swap.recording.array_uses import may_give_array, takes_arrays
from gpufeed.swap.recording.arrays import RecordedArray, real_array
from gpufeed.swap.recording.calls import handle_for, recorder
from gpufeed.swap.recording.hooks import Hook
from gpufeed.swap.recording.images import is_pillows
from gpufeed.swap.recording.jpeg import jpeg_source
from gpufeed.swap.recording.records import Record, Recording
from gpufeed.swap.recording.steps import Pixels, need

ARRAY = (np.ndarray,)
#: By OpenCV's numbers.
_FILTERS = {0: "opencv-nearest", 1: "bilinear", 2: "bicubic"}
#: In levels. OpenCV resizes in fixed point.
_RESIZE_ERROR = 0.3
_IMREAD_COLOR, _SWAP_RED_AND_BLUE = 1, 4


def need_channels_last(pixels: Pixels) -> None:
    need((pixels.axes, pixels.channels) in (("HW", 1), ("HWC", 3)) and pixels.dtype in (torch.uint8, torch.float32))


def resized(pixels: Pixels, height: int, width: int, interpolation: int) -> Pixels:
    need(not (pixels.floats and _FILTERS[interpolation] == "bicubic"))
    return steps.resize(pixels, height, width, _FILTERS[interpolation], antialias=False, error=_RESIZE_ERROR)


def _resize(pixels: Pixels, dsize: Any, *, interpolation: int = 1) -> Pixels:
    need_channels_last(pixels)
    need(type(dsize) in (tuple, list) and len(dsize) == 2 and all(type(side) is int for side in dsize))
    return resized(pixels, dsize[1], dsize[0], interpolation)


def _cvt_color(pixels: Pixels, code: int) -> Pixels:
    need_channels_last(pixels)
    need(code == _SWAP_RED_AND_BLUE and pixels.channels == 3)
    return steps.reorder(pixels, (2, 1, 0))


def _imread(recording: Recording, original: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
    """The intercept for `cv2.imread`. It uses the cache if there is one, and otherwise records a plain JPEG."""
    recording.opens, content = True, b""
    if recording.kept is not None or (recording.notes is not None and recording.notes.caches):
        return openers.kept_result("cv2", recording, original, path, *given, **named)
    if type(path) is str and not named and list(given) in ([], [_IMREAD_COLOR]) and may_give_array():
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            if file.peek(2).startswith(b"\xff\xd8") and os.fstat(file.fileno()).st_size <= LARGEST_BYTES:
                content = file.read()
    source = jpeg_source(recording, content, path, upright=True)
    if source is None:
        recording.note("OpenCV decodes the file there, in each epoch. With cache=True it does so only once.")
        return original(path, *given, **named)
    pixels = steps.reorder(Pixels.of(source)._replace(first_channels=3, channels=3), (2, 1, 0))

    def replay(_: None) -> np.ndarray:
        return sys.modules["cv2"].imdecode(np.frombuffer(content, np.uint8), _IMREAD_COLOR)

    return handle_for(Record(recording, pixels, np.ndarray, replay))


def _image_to_array(pixels: Pixels, dtype: Any = None, *, copy: bool | None = None) -> Pixels:
    need(copy is not False)
    pixels = pixels._replace(axes="HW" if pixels.channels == 1 else "HWC")
    return pixels if dtype is None else arrays.astype(pixels, dtype)


def _to_array(shares: bool) -> Callable[..., Any]:
    """Make the intercept for `np.array` or `np.asarray`, which passes on all that is not an image."""
    of_image = recorder(_image_to_array, (Image.Image,), np.ndarray)
    of_array = recorder(
        lambda pixels, dtype=None: pixels if dtype is None else arrays.astype(pixels, dtype), ARRAY, None, shares
    )

    def intercept(recording: Recording, original: Any, thing: Any, /, *given: Any, **named: Any) -> Any:
        if type(thing) is RecordedArray:
            return of_array(recording, original, thing, *given, **named)
        if is_pillows(thing):
            return of_image(recording, original, thing, *given, **named)
        return original(thing, *given, **named)

    return takes_arrays(intercept, gives_one=True)


def _as_tensor(pixels: Pixels, *, dtype: torch.dtype | None = None) -> Pixels:
    return pixels if dtype is None else steps.cast(pixels, dtype)


def _to_tensor(shares: bool) -> Callable[..., Any]:
    """Make the intercept for a function of torch that turns an array into a tensor."""
    record = recorder(_as_tensor, ARRAY, torch.Tensor, shares)

    def intercept(recording: Recording, original: Any, thing: Any, /, *given: Any, **named: Any) -> Any:
        # torch refuses an array with a negative stride, and has to say so itself.
        if (
            type(thing) is RecordedArray
            and not arrays.may_be_reversed(thing.record)
            and torch.get_default_device().type == "cpu"
        ):
            return record(recording, original, thing, *given, **named)
        return original(real_array(thing), *given, **named)

    return takes_arrays(intercept, gives_one=False)


def hooks() -> Iterator[Hook]:
    """The hooks for the conversions of NumPy and torch, and for OpenCV if it has been imported."""
    yield Hook(np, "array", _to_array(shares=False))
    yield Hook(np, "asarray", _to_array(shares=True))
    for name in ("from_numpy", "as_tensor", "tensor"):
        yield Hook(torch, name, _to_tensor(shares=name != "tensor"))
    if hasattr(cv2 := sys.modules.get("cv2"), "imread"):
        yield Hook(cv2, "imread", _imread)
        yield Hook(cv2, "resize", takes_arrays(recorder(_resize, ARRAY), gives_one=True))
        yield Hook(cv2, "cvtColor", takes_arrays(recorder(_cvt_color, ARRAY), gives_one=True))
