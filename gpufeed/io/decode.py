"""Decode one picture on the host, into memory that the caller has."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import numpy as np
import simplejpeg
from PIL import Image

from gpufeed.errors import DataError
from gpufeed.io.pictures import Decoding, Picture, decode_with_pillow


def decode_into(out: np.ndarray, picture: Picture, how: Decoding, reduction: int = 1) -> None:
    """Fill the contiguous (H, W, C) `out` with the pixels as stored, before any EXIF turn.

    A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, rounded up. Pillow has the last word on any file about which
    libjpeg-turbo complains.
    """
    pixels = picture.pixels
    if picture.data is not None:
        if picture.format == "jpeg":
            least = {"min_height": out.shape[0], "min_width": out.shape[1], "min_factor": reduction}
            with contextlib.suppress(ValueError):
                made = simplejpeg.decode_jpeg(picture.data, how.mode, buffer=out, **(least if reduction > 1 else {}))
                if made.shape == out.shape:
                    return
        pixels = decode_with_pillow(picture.data, picture.name, replace(how, exif=False))
        if reduction > 1:
            image = Image.fromarray(pixels if how.channels > 1 else pixels[:, :, 0])
            pixels = np.atleast_3d(np.asarray(image.reduce(reduction)))
    if pixels is None or pixels.shape != out.shape:
        raise DataError(f"{picture.name}: its pixels do not have the size in its header. Restore it or delete it.")
    out[...] = pixels


def check_decodes(picture: Picture, how: Decoding) -> None:
    """Raise what decoding the whole picture would raise."""
    if picture.data is not None:
        sides = (picture.width, picture.height) if picture.orientation >= 5 else (picture.height, picture.width)
        decode_into(np.empty((*sides, how.channels), np.uint8), picture, how)
