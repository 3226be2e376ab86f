"""Decode one picture on the host: into memory that the caller has, or at a reduced scale."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np
import simplejpeg

from gpufeed.errors import DataError
from gpufeed.io.pictures import Decoding, Picture, decode_with_pillow

#: A reduced image keeps at least this many pixels for each of the output's, along both axes.
LEAST_ROOM = 2
# Bytes for each pixel. Such a file is mostly too rough for the least room, and costs nearly as much at any scale, so a
# wasted attempt would double its time.
_DENSE = 0.25
# The rows on which an image's roughness is measured. A prime meets no pattern of the blocks or of a page's lines.
_EVERY = 11


def stored_size(picture: Picture) -> tuple[int, int]:
    """The height and width before any EXIF turn."""
    return (picture.width, picture.height) if picture.orientation >= 5 else (picture.height, picture.width)


def decode_into(out: np.ndarray, picture: Picture, how: Decoding) -> None:
    """Fill the contiguous (H, W, C) `out` with the pixels as stored.

    Pillow has the last word on any file about which libjpeg-turbo complains.
    """
    pixels = picture.pixels
    if picture.data is not None:
        with contextlib.suppress(ValueError):
            if (
                picture.format == "jpeg"
                and simplejpeg.decode_jpeg(picture.data, how.mode, buffer=out).shape == out.shape
            ):
                return
        pixels = decode_with_pillow(picture.data, picture.name, replace(how, exif=False))
    if pixels is None or pixels.shape != out.shape:
        raise DataError(f"{picture.name}: its pixels do not have the size in its header. Restore it or delete it.")
    out[...] = pixels


def check_decodes(picture: Picture, how: Decoding) -> None:
    """Raise what decoding the whole picture would raise."""
    if picture.data is not None:
        decode_into(np.empty((*stored_size(picture), how.channels), np.uint8), picture, how)


def decode_reduced(picture: Picture, how: Decoding, shrink: float) -> tuple[int, np.ndarray | None]:
    """A JPEG that will be made `shrink` times smaller, at 1/8, 1/4 or 1/2 of its size, rounded up, and that factor.

    It is the largest factor that should keep the result within a level, or else 1 with no pixels.
    """
    pixels, dense = None, len(picture.data or b"") > _DENSE * picture.height * picture.width
    least = LEAST_ROOM * (2 if dense else 1)
    for factor in (8, 4, 2):
        room = shrink / factor
        if room < least or (pixels is not None and _levels_off(pixels, room) > 1):
            continue
        height, width = (-(-side // factor) for side in stored_size(picture))
        try:
            pixels = simplejpeg.decode_jpeg(
                picture.data, how.mode, min_height=height, min_width=width, min_factor=factor
            )
        except ValueError:
            break
        if pixels.shape[:2] == (height, width) and _levels_off(pixels, room) <= 1:
            return factor, pixels
    return 1, None


def _levels_off(pixels: np.ndarray, room: float) -> float:
    """About the most by which a resize of reduced `pixels`, to 1 / `room` of their size, differs from the original's.

    Reducing averages over boxes, which lets fine detail through that the resize would have removed, and keeps colour
    edges sharper than a whole decode does. The weights are fitted to photographs, noise, print and flat colours.
    """
    middle, above, below = (pixels[start : len(pixels) - 2 + start : _EVERY].astype(np.int16) for start in (1, 0, 2))
    bends = np.stack([middle[:, :-2] + middle[:, 2:], (above + below)[:, 1:-1]]) - 2 * middle[:, 1:-1]
    if not bends.size:
        return np.inf
    colour = np.abs(bends[..., 0] - bends[..., -1]).mean()
    return float(0.3 + 0.25 * np.abs(bends).mean() / room**2 + 0.18 * colour / room)
