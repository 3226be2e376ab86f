"""Paint one cell of the preview, and lay the cells out."""

from __future__ import annotations

import colorsys
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpufeed.errors import plain

CELL = 224
_GAP, _LINE, _TAG, _DOT = 6, 18, 14, 3
# More names would hide the picture. The boxes' colours still tell the classes apart.
_MOST_TAGS = 20
_PAPER, _INK = (244, 244, 244), (20, 20, 20)
_TINT = 0.45
# From dark blue to yellow, with brightness rising all the way.
_RAMP = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])

Colour = tuple[int, int, int]


@dataclass
class Cell:
    """Pixels, and what to draw on them."""

    #: (H, W, 3) uint8.
    pixels: np.ndarray
    caption: str
    #: Each an (H, W) region and its colour.
    regions: list[tuple[np.ndarray, Colour]] = field(default_factory=list)
    #: Each with xyxy corners, a name and a colour.
    boxes: list[tuple[list[float], str, Colour]] = field(default_factory=list)
    #: Each a (K, 3) set of x, y and visibility. A point has the colour of its number, so a wrong swap shows.
    keypoints: list[np.ndarray] = field(default_factory=list)

    def painted(self) -> Image.Image:
        """Lines and text are drawn after scaling, so that they are sharp at any image size."""
        pixels = self.pixels.copy()
        for region, tint in self.regions:
            pixels[region] = (1 - _TINT) * pixels[region] + _TINT * np.array(tint)
        height, width = pixels.shape[:2]
        scale = CELL / max(height, width)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        resample = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
        image = Image.fromarray(pixels).resize(size, resample)
        draw = ImageDraw.Draw(image)
        for corners, _, tint in self.boxes:
            left, top, right, bottom = (value * scale for value in corners)
            draw.rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), outline=tint, width=2)
        tags: list[tuple[float, float, float]] = []
        for corners, name, tint in self.boxes[:_MOST_TAGS]:
            text = _fitting(name, size[0])
            length = _font().getlength(text) + 4
            left, top = max(min(corners[0] * scale, size[0] - length), 0), max(corners[1] * scale - _TAG, 0)
            if any(left < end and start < left + length and abs(top - other) < _TAG for start, end, other in tags):
                top += _TAG
            tags.append((left, left + length, top))
            draw.rectangle((left, top, left + length, top + _TAG), fill=tint)
            draw.text((left + 2, top), text, _INK, _font())
        for points in self.keypoints:
            for number in np.flatnonzero(points[:, 2]).tolist():
                x, y = (points[number, :2] * scale).tolist()
                draw.ellipse((x - _DOT, y - _DOT, x + _DOT, y + _DOT), colour(number), _INK)
        return image


def colour(label: int) -> Colour:
    """Steps of the golden angle keep neighbouring labels far apart in hue."""
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb((label * 0.618034 + 0.5) % 1, 0.65, 1))
    return red, green, blue


def as_rgb(values: np.ndarray, low: float, high: float, is_image: bool) -> np.ndarray:
    """(C, H, W) to (H, W, 3) uint8. Of anything but a grey or colour image, the first channel is shown on a ramp."""
    shares = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1)
    if is_image and len(values) in (1, 3, 4):
        return np.rint(255 * np.broadcast_to(shares[:3], (3, *shares.shape[1:]))).astype(np.uint8).transpose(1, 2, 0)
    stops = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(shares[0], stops, channel) for channel in _RAMP.T], axis=2).astype(np.uint8)


def grid(headings: Sequence[str], rows: Sequence[Sequence[Cell]], legend: Sequence[tuple[str, Colour]]) -> Image.Image:
    step, painted = CELL + _GAP, [[cell.painted() for cell in row] for row in rows]
    heights = [max(image.height for image in row) + _LINE + _GAP for row in painted]
    legend_height = -(-len(legend) // len(headings)) * _LINE
    sheet = Image.new("RGB", (_GAP + step * len(headings), 2 * _GAP + _LINE + sum(heights) + legend_height), _PAPER)
    draw, top = ImageDraw.Draw(sheet), _GAP + _LINE
    for column, heading in enumerate(headings):
        draw.text((_GAP + column * step, _GAP), heading, _INK, _font())
    for row, images, height in zip(rows, painted, heights, strict=True):
        for column, (cell, image) in enumerate(zip(row, images, strict=True)):
            sheet.paste(image, (_GAP + column * step, top))
            draw.text((_GAP + column * step, top + image.height + 1), _fitting(cell.caption, CELL), _INK, _font())
        top += height
    for number, (name, tint) in enumerate(legend):
        x, y = _GAP + number % len(headings) * step, top + number // len(headings) * _LINE
        draw.rectangle((x, y + 2, x + 12, y + 14), fill=tint, outline=_INK)
        draw.text((x + 18, y), _fitting(name, CELL - 18), _INK, _font())
    return sheet


@functools.cache
def _font() -> Any:
    """matplotlib's font, as Pillow's own has no letters with accents."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 11)


def _fitting(text: str, width: int) -> str:
    text = whole = plain(" ".join(text[:200].split()))
    while whole and _font().getlength(text) > width:
        whole = whole[:-1]
        text = f"{whole}..."
    return text
