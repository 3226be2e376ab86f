"""Decode one picture on the host."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from gpufeed.io.pictures import Decoding, Picture, decode_with_pillow

#: torchvision's ImageReadMode.
READ_MODES = {"gray": 1, "rgb": 3}


@functools.cache
def torchvision_decoder(name: str) -> Any:
    """One of torchvision's decoding operators, or None in a build or a release without it.

    Its Python wrappers are deprecated and warn on every call, so the operators are called directly.
    """
    import torchvision.io  # noqa: F401

    operator = getattr(torch.ops.image, name, None)
    return operator and operator.default


def decode(picture: Picture, how: Decoding) -> np.ndarray:
    """(1, C, H, W), oriented. Pillow has the last word on a file that torchvision refuses."""
    pixels = picture.pixels
    if pixels is None:
        assert picture.data is not None
        # torchvision's PNG decoder ends the process on damaged pixel data, so PNGs go to Pillow.
        if picture.format == "jpeg" and (decoder := torchvision_decoder("decode_jpeg")):
            try:
                image = decoder(encoded(picture), READ_MODES[how.mode], False)
                if picture.orientation != 1:
                    return upright(image, picture.orientation).numpy()
                pixels = image.numpy().transpose(1, 2, 0)
            except RuntimeError:
                pass
        if pixels is None:
            pixels = decode_with_pillow(picture.data, picture.name, how)
    return pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2)


def encoded(picture: Picture) -> torch.Tensor:
    assert picture.data is not None
    return torch.frombuffer(picture.data, dtype=torch.uint8)


def upright(image: torch.Tensor, orientation: int) -> torch.Tensor:
    """(C, H, W) as stored, to (1, C, H, W) as its EXIF orientation says."""
    image = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # these strides mark it as channels-last, if it is
    if orientation >= 5:
        image = image.transpose(2, 3)
    axes = {2: [3], 3: [2, 3], 4: [2], 6: [3], 7: [2, 3], 8: [2]}.get(orientation)
    return image.flip(axes) if axes else image
