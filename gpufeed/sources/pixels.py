"""Pillow images, arrays and tensors from a user's code, as (H, W, C) pixels of our own."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.sources.fetching import WrongSample

_MOST_COLOURS = 4


def looks_like_image(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        numeric = isinstance(value, torch.Tensor) or value.dtype.kind in "buif"
        return numeric and value.ndim in (2, 3) and 0 not in value.shape and type(value).__name__ != "BoundingBoxes"
    return isinstance(value, Image.Image)


def size_of(value: Any) -> tuple[int, int] | None:
    """(height, width)."""
    if not looks_like_image(value):
        return None
    if isinstance(value, Image.Image):
        return value.height, value.width
    return tuple(value.shape[1:] if _channels_lead(value) else value.shape[:2])


def _channels_lead(value: Any) -> bool:
    """Tensors are CHW and arrays HWC, unless only the other end is short enough to be colours."""
    if value.ndim == 2:
        return False
    first, last = value.shape[0] <= _MOST_COLOURS, value.shape[2] <= _MOST_COLOURS
    return first if first != last else isinstance(value, torch.Tensor)


def _interleaved(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return np.atleast_3d(np.asarray(value))
    lead = _channels_lead(value)
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.moveaxis(value, 0, 2) if lead else np.atleast_3d(value)


def image_pixels(value: Any) -> np.ndarray:
    """uint8, or float32. Pillow's other modes become RGB, as image files do."""
    if isinstance(value, Image.Image) and value.mode not in ("L", "RGB", "F") and not value.mode.startswith("I"):
        value = value.convert("L") if value.mode in ("1", "LA") else value.convert("RGBA").convert("RGB")
    pixels = _interleaved(value)
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return pixels.astype(np.float32, order="C") / np.float32(65535)
    if pixels.dtype != np.uint8 and pixels.dtype.kind != "f":
        raise WrongSample(f"its image is {pixels.dtype}, whose white is unknown. Return uint8, uint16 or floats.")
    return np.array(pixels, np.uint8 if pixels.dtype == np.uint8 else np.float32, order="C")


def plane_pixels(value: Any) -> np.ndarray:
    """A mask's class indices, as uint8 or int32."""
    pixels = _interleaved(value)
    narrow = np.array(pixels, np.uint8 if pixels.dtype in (np.uint8, np.bool_) else np.int32, order="C")
    if pixels.shape[2] != 1 or (pixels.dtype != narrow.dtype and not np.array_equal(pixels, narrow)):
        raise WrongSample("its mask is not one plane of whole numbers within int32. Return class indices.")
    return narrow
