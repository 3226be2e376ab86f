"""From a mask file to class indices, or to an error where they cannot be told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from gpufeed.errors import DataError
from gpufeed.io import tiff
from gpufeed.io.depth import is_deep
from gpufeed.io.pictures import Decoding, load_with_pillow


@dataclass(frozen=True, eq=False)
class MaskDecoder:
    """Gives (H, W) uint8 or int32."""

    decoding: Decoding
    #: The class index of each colour. Where it is empty, the file's values are the indices.
    index_of: Mapping[tuple[int, int, int], int]
    #: The number of classes, if it is known.
    classes: int
    ignore_index: int | None

    def __call__(self, data: bytearray, name: str) -> np.ndarray:
        image = load_with_pillow(data, name, self.decoding)
        deep = is_deep(image)
        if (deep and self.index_of) or (not deep and _stored_bits(image, data) > 8):
            # Pillow would keep the high bytes alone, or clip.
            raise DataError(
                f"{name}: a mask of more than 8 bits must be grey, with class indices as its values and no `colors`. "
                "Save it that way, or with 8 bits."
            )
        if self.index_of:
            return self._by_color(image, name)
        mask = _whole_numbers(image, name) if deep else _one_channel(image, name)
        if self.classes and (mask.max() >= self.classes or mask.min() < 0):
            wrong = ((mask < 0) | (mask >= self.classes)) & (mask != self.ignore_index)
            if wrong.any():
                raise DataError(
                    f"{_pixel(name, wrong)}: the value {mask[wrong][0]} is not one of the {self.classes} classes' "
                    "indices. Add its class, make it the `ignore_index`, or list each class's value in `colors`."
                )
        return mask

    def _by_color(self, image: Image.Image, name: str) -> np.ndarray:
        colors = sorted(self.index_of)
        known, indices = _packed(np.array(colors)), np.array([self.index_of[color] for color in colors])
        indices = indices.astype(np.uint8 if indices.min() >= 0 and indices.max() < 256 else np.int32)
        pixels = _rgb(image, name)
        packed = _packed(pixels)
        nearest = np.searchsorted(known, packed).clip(max=len(known) - 1)
        unknown = known[nearest] != packed
        if unknown.any():
            raise DataError(
                f"{_pixel(name, unknown)}: the colour {pixels[unknown][0].tolist()} is not in `colors`. "
                "Add it there or to `ignore_colors`. If it is a blend at an edge, save the mask without smoothing."
            )
        return indices[nearest]


def _stored_bits(image: Image.Image, data: bytearray) -> int:
    return data[24] if image.format == "PNG" else tiff.bits(image, 8)


def _whole_numbers(image: Image.Image, name: str) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "F":
        wrong = ~((np.abs(values) < 2**31) & (values == np.floor(values)))
        if wrong.any():
            raise DataError(
                f"{_pixel(name, wrong)}: the value {values[wrong][0]} is not a class index. "
                "Give continuous values to the `arrays` source as a `map`."
            )
    return values.astype(np.int32)


def _one_channel(image: Image.Image, name: str) -> np.ndarray:
    if image.mode in ("1", "L", "P"):
        mask = np.array(image)
        mask = ~mask if tiff.is_inverted(image) else mask  # back to the stored values
        if tiff.is_signed(image):
            return mask.view(np.int8).astype(np.int32)
        return (mask != 0).astype(np.uint8) if image.mode == "1" else mask
    if image.mode == "PA":
        return np.array(image.getchannel(0))
    pixels = _rgb(image, name)
    if (pixels[..., 0] != pixels[..., 1]).any() or (pixels[..., 0] != pixels[..., 2]).any():
        found = pixels.reshape(-1, 3)[np.unique(_packed(pixels), return_index=True)[1]]
        raise DataError(
            f"{name}: the mask is in colour, so its class indices are not known. List each class's colour in `colors`. "
            f"This file has {found[:8].tolist()}{f' and {len(found) - 8:,} more' if len(found) > 8 else ''}."
        )
    return np.ascontiguousarray(pixels[..., 0])


def _rgb(image: Image.Image, name: str) -> np.ndarray:
    try:
        pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGBA"))
    except (ValueError, OSError) as error:
        raise DataError(f"{name}: cannot convert its {image.mode} pixels ({error}). Save it as a grey PNG.") from None
    if pixels.shape[2] == 4 and np.ptp(pixels[..., 3]) and not np.ptp(_packed(pixels)):
        raise DataError(f"{name}: only the mask's transparency varies, which is not read. Save it as a grey PNG.")
    return pixels[..., :3]


def _packed(colors: np.ndarray) -> np.ndarray:
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _pixel(name: str, wrong: np.ndarray) -> str:
    row, column = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"{name}, pixel x={column}, y={row}"
