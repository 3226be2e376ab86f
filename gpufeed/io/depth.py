"""From deep pixels to 8 bits, on a scale that the file's format fixes and its content never does."""

from __future__ import annotations

import numpy as np
from PIL import Image

from gpufeed.errors import DataError
from gpufeed.io import tiff
from gpufeed.io.formats import AS_MAP, TIFFS_AS_MAPS


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_eight_bits(image: Image.Image, name: str) -> Image.Image:
    """`image` itself if it has no more than 8 bits in a channel."""
    as_map = TIFFS_AS_MAPS if image.format == "TIFF" else AS_MAP
    # Pillow holds a 16-bit PNG or PGM in its 32-bit mode too.
    if tiff.is_signed(image) or (image.mode == "I" and image.format not in ("PNG", "PPM")):
        raise DataError(
            f"{name}: its values are signed or have 32 bits, so it is not known which is black and which is white. "
            f"Save it with 8 or 16 bits and no sign, or {as_map}."
        )
    if not is_deep(image):
        return image
    white = 1 if image.mode == "F" else 2 ** tiff.bits(image, 16) - 1
    with np.errstate(over="ignore", invalid="ignore"):
        levels = np.rint(np.asarray(image, np.float32) * np.float32(255 / white))
    if (outside := ~((levels >= 0) & (levels <= 255))).any():
        raise DataError(
            f"{name}: it holds the value {np.asarray(image)[outside][0]:g}, but an image goes from 0 (black) to "
            f"{white} (white). Scale it to that, or {as_map}."
        )
    return Image.fromarray((255 - levels if tiff.is_inverted(image) else levels).astype(np.uint8))
