"""Pillow images, arrays and tensors from a user's code, as (H, W, C) pixels of our own."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from gpufeed.sources.arrays.layout import Layout
from gpufeed.sources.fetching import WrongSample

_MOST_COLOURS = 4


def looks_like_image(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        numeric = isinstance(value, torch.Tensor) or value.dtype.kind in "buif"
        return numeric and value.ndim in (2, 3) and 0 not in value.shape and type(value).__name__ != "BoundingBoxes"
    return isinstance(value, Image.Image)


def size_of(value: Any, layout: Layout) -> tuple[int, int] | None:
    """(height, width)."""
    if not looks_like_image(value):
        return None
    if isinstance(value, Image.Image):
        return value.height, value.width
    return tuple(value.shape[-2:] if layout == "NCHW" else value.shape[:2])


def guess_layout(value: Any) -> tuple[Layout, bool]:
    """Where a picture's channels are, and whether that is plain. Failing other signs, tensors have them first."""
    if isinstance(value, Image.Image) or value.ndim == 2:
        return "NHWC", True
    first, middle, last = value.shape
    usual: Layout = "NCHW" if isinstance(value, torch.Tensor) else "NHWC"
    if (first <= _MOST_COLOURS) != (last <= _MOST_COLOURS):
        return "NCHW" if first <= _MOST_COLOURS else "NHWC", True
    if last <= _MOST_COLOURS:
        return usual, True
    if (first == middle) != (middle == last):
        square: Layout = "NHWC" if first == middle else "NCHW"
        return square, square == usual or 2 * (last if first == middle else first) < middle
    for layout, channels, side in ("NCHW", first, last), ("NHWC", last, first):
        if channels < min(side, middle) and (layout == usual or 2 * channels < min(side, middle)):
            return cast(Layout, layout), layout == usual
    return usual, False


def interleaved(value: Any, layout: Layout) -> np.ndarray:
    """(H, W, C), perhaps as a view."""
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.asarray(value))
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.moveaxis(value, 0, 2) if layout == "NCHW" and value.ndim == 3 else np.atleast_3d(value)


def image_pixels(value: Any, layout: Layout, raw: bool = False) -> np.ndarray:
    """uint8, or float32. Pillow's other modes become RGB, as image files do. `raw` keeps the numbers, as float32."""
    if raw:
        return np.array(interleaved(value, layout), np.float32, order="C")
    if isinstance(value, Image.Image) and value.mode not in ("L", "RGB", "F") and not value.mode.startswith("I"):
        value = value.convert("L") if value.mode in ("1", "LA") else value.convert("RGBA").convert("RGB")
    pixels = interleaved(value, layout)
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return pixels.astype(np.float32, order="C") / np.float32(65535)
    if pixels.dtype != np.uint8 and pixels.dtype.kind != "f":
        raise WrongSample(
            f"its image is {pixels.dtype}, whose white is unknown. Return uint8, uint16 or floats, or give it the kind "
            "map in the Pipeline's `fields`."
        )
    return np.array(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32, order="C")


def plane_pixels(value: Any, layout: Layout) -> np.ndarray:
    """A mask's class indices, as uint8 or int32."""
    pixels = interleaved(value, layout)
    narrow = np.array(pixels, np.uint8 if pixels.dtype in (np.uint8, np.bool_) else np.int32, order="C")
    if pixels.shape[2] != 1 or (pixels.dtype != narrow.dtype and not np.array_equal(pixels, narrow)):
        raise WrongSample(
            "its mask is not one plane of whole numbers within int32. Return class indices, or give it the kind map in "
            "the Pipeline's `fields`."
        )
    return narrow
