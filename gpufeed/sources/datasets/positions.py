"""Tell the labels that may be tied to places in an image, which a geometric step would leave behind."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

Sign = Literal["sure", "possible"]

_SURE_NAMES = re.compile(r"(^|_)(b?box(es)?|bndbox|keypoints?|landmarks?|segmentation|polygons?)($|_)", re.IGNORECASE)
_POSSIBLE_NAMES = re.compile(
    r"(^|_)([xy]_?(min|max)|c[xy]|cent(er|re)s?|points?|coord(inate)?s?|joints|kpts?|corners)($|_|\[)",
    re.IGNORECASE,
)
# A row of a class, a box and a score, or of four corners.
_LONGEST_ROW = 9
# Beyond this, a matrix is more likely a sequence of embeddings than a picture.
_WIDEST_PICTURE = 4


def named_as_positions(names: Iterable[Any]) -> list[str]:
    """Those of some keys or columns that are called as coordinates are: `xmin`, or `nose_y` beside `nose_x`."""
    texts = [name for name in names if isinstance(name, str)]
    ys = {y for text in texts if (y := re.sub(r"(?<![a-z])x(?![a-z])", "y", text.lower())) != text.lower()}
    return [text for text in texts if text.lower() in ys or _SURE_NAMES.search(text) or _POSSIBLE_NAMES.search(text)]


def signs(key: Any, value: Any, size: tuple[int, int]) -> Iterator[Sign]:
    """What suggests that a label holds boxes, points or pixels. `size` is its image's."""
    if isinstance(value, str | bytes):
        return
    if isinstance(key, str) and _SURE_NAMES.search(key):
        yield "sure"
    if type(value).__name__ in ("BoundingBoxes", "KeyPoints", "Mask") or isinstance(value, Image.Image):
        yield "sure"
    inner = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(inner, Mapping):
        if named_as_positions(inner):
            yield "possible"
        for name, part in inner.items():
            yield from signs(name, part, size)
    elif (numbers := _numbers(value)) is not None:
        yield from _signs_in(numbers, size)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from signs(None, part, size)


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether one sample of this shape may be pixels, or rows of boxes or points."""
    sides = [side for side in shape if side != 1]
    if len(sides) == 2:
        return sides[1] <= _LONGEST_ROW or min(sides) * _WIDEST_PICTURE >= max(sides)
    return len(sides) > 2 or (len(shape) > 1 and shape[-1] in (2, 4, 5))


def _numbers(value: Any) -> np.ndarray | None:
    try:
        numbers = value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    return numbers if numbers.dtype.kind in "buif" else None


def _signs_in(numbers: np.ndarray, size: tuple[int, int]) -> Iterator[Sign]:
    if is_picture(numbers.shape) or size in (numbers.shape[-2:], numbers.shape[:2]):
        yield "sure"
    elif numbers.squeeze().ndim > 1:
        yield "possible"
    elif numbers.size > 1 and not np.isin(numbers, (0, 1)).all():  # zeros and ones are classes
        are_ids = numbers.dtype.kind != "f" and np.abs(numbers).max() > 2 * max(size)
        if not are_ids:
            yield "possible"
