"""What is recorded of torchvision, and of TorchCodec's image decoders.

Their work on Pillow images mostly goes through `pillow.py`, and crops, flips and `erase` on tensors
through `tensors.py`. Each function here takes the recorded pixels and then the arguments of the library's own.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.base import private
from gpufeed.swap.recording import steps, tensors
from gpufeed.swap.recording.array_uses import takes_arrays
from gpufeed.swap.recording.calls import handle_for, recorder
from gpufeed.swap.recording.hooks import Hook, recording_in
from gpufeed.swap.recording.jpeg import jpeg_source
from gpufeed.swap.recording.records import Record, Recording
from gpufeed.swap.recording.steps import Pixels, Unrecordable, need

PILLOW, TENSOR = (Image.Image,), (torch.Tensor,)
#: The channels that each `ImageReadMode` gives. Their grey of a colour file is not Pillow's, so it is left to them.
_UNCHANGED, _GRAY, _RGB = 0, 1, 3
#: In levels. v1 rounds a resize once, where we do twice.
_RESIZE_ERROR = 0.2
_LEVELS = np.arange(256, dtype=np.uint8)
Describe = Callable[..., Pixels]


def _pil_to_tensor(pixels: Pixels) -> Pixels:
    need(pixels.axes in ("HWC", "HW", "HW1") and pixels.dtype == torch.uint8)
    return pixels._replace(axes="CHW")


def _to_tensor(pixels: Pixels) -> Pixels:
    need(torch.get_default_dtype() == torch.float32)
    return _scaled(_pil_to_tensor(pixels), torch.float32, "/", 255)


def _scaled(pixels: Pixels, dtype: Any, sign: str, operand: float) -> Pixels:
    need(pixels.dtype == torch.uint8 and dtype is torch.float32)
    return steps.calculate(steps.cast(pixels, dtype), sign, [operand])


def _to_dtype(pixels: Pixels, dtype: Any = torch.float32, scale: bool = False) -> Pixels:
    need(scale)
    return _scaled(pixels, dtype, "*", 1 / 255)


def _normalize(pixels: Pixels, mean: Any, std: Any, inplace: bool = False) -> Pixels:
    """Record `normalize`. Its subtraction and its division would be recorded anyway, but this is far quicker."""
    need(not inplace and pixels.dtype == torch.float32 and {type(mean), type(std)} <= {list, tuple})
    need({len(mean), len(std)} <= {1, pixels.channels})
    return steps.calculate(steps.calculate(pixels, "-", [*map(steps.number, mean)]), "/", [*map(steps.number, std)])


def _to_pil_image(pixels: Pixels, mode: None = None) -> Pixels:
    need(mode is None and pixels.dtype == torch.uint8 and pixels.axes in ("CHW", "1HW"))
    return pixels._replace(axes="HWC")


def _hue(pixels: Pixels, hue_factor: float, as_pillow: bool = False) -> Pixels:
    need(-0.5 <= steps.number(hue_factor) <= 0.5)
    return steps.hue(pixels, hue_factor, as_pillow)


def _grayscale(pixels: Pixels, num_output_channels: int = 1, as_pillow: bool = False) -> Pixels:
    need(pixels.channels == 3)
    return steps.grey(pixels, num_output_channels, as_pillow)


def _pad(pixels: Pixels, padding: Any, fill: Any = None, padding_mode: str = "constant") -> Pixels:
    need(isinstance(padding, int | list | tuple) and (fill is None or isinstance(fill, int | float)))
    margins = [padding] if isinstance(padding, int) else list(padding)
    need(len(margins) in (1, 2, 4) and all(type(margin) is int for margin in margins) and any(margins))
    return steps.pad(pixels, margins * (4 // len(margins)), fill or 0, padding_mode)


def _pad_pillow(pixels: Pixels, padding: Any, fill: Any = 0, padding_mode: str = "constant") -> Pixels:
    need(padding_mode != "constant")  # that goes through `ImageOps.expand`
    return _pad(pixels, padding, None, padding_mode)


def _gaussian_blur(pixels: Pixels, kernel_size: Any, sigma: Any = None) -> Pixels:
    """Record `gaussian_blur`, with torchvision's default for the sigma."""
    sizes = [kernel_size] * 2 if isinstance(kernel_size, int) else kernel_size
    sigmas = [0.15 * size + 0.35 for size in sizes] if sigma is None else sigma
    sigmas = [sigmas] * 2 if isinstance(sigmas, int | float) else sigmas
    need(type(sizes) in (list, tuple) and type(sigmas) in (list, tuple) and len(sizes) == len(sigmas) == 2)
    need(all(type(size) is int and size > 0 and size % 2 for size in sizes) and min(map(steps.number, sigmas)) > 0)
    need(sizes[0] // 2 < pixels.width and sizes[1] // 2 < pixels.height)
    return pixels.then(("convolve", *sizes), tuple(sigmas))


def _resize(pixels: Pixels, size: Any, interpolation: str = "bilinear", antialias: bool | None = True) -> Pixels:
    need(interpolation in ("nearest", "nearest-exact", "bilinear", "bicubic") and type(size) in (list, tuple))
    need(not (pixels.floats and interpolation == "bicubic"))
    height, width = size
    return steps.resize(pixels, height, width, interpolation, bool(antialias), _RESIZE_ERROR)


def _affine(pixels: Pixels, matrix: Any, interpolation: str = "nearest", fill: Any = None) -> Pixels:
    """Record `affine`, whose `matrix` counts from the centre."""
    (a, b, c, d, e, f), x, y = matrix, pixels.width / 2, pixels.height / 2
    return _perspective(pixels, [a, b, c + x - a * x - b * y, d, e, f + y - d * x - e * y, 0, 0], interpolation, fill)


def _rotate(pixels: Pixels, matrix: Any, interpolation: str = "nearest", expand: bool = False, fill: Any = None) -> Any:
    need(not expand)
    return _affine(pixels, matrix, interpolation, fill)


def _perspective(pixels: Pixels, perspective_coeffs: Any, interpolation: str = "bilinear", fill: Any = None) -> Pixels:
    need(interpolation in ("nearest", "bilinear") and len(perspective_coeffs) == 8)
    return steps.warp(pixels, perspective_coeffs, pixels.height, pixels.width, interpolation, fill)


def _perspective_v2(pixels: Pixels, startpoints: Any, endpoints: Any, coefficients: Any, **named: Any) -> Pixels:
    need(startpoints is None and endpoints is None)
    return _perspective(pixels, coefficients, getattr(how := named.pop("interpolation"), "value", how), **named)


def _blend(towards: str) -> Describe:
    """Make the description of one of the `adjust_` functions that blend an image `towards` a dull one."""

    def describe(pixels: Pixels, *given: float, **named: float) -> Pixels:
        [factor] = *given, *named.values()
        need(factor >= 0 and (pixels.channels == 3 or towards != "gray"))
        return steps.blend(pixels, towards, factor, as_pillow=False)

    return describe


def _permute_channels(pixels: Pixels, permutation: Any) -> Pixels:
    order = permutation.tolist() if type(permutation) is torch.Tensor else list(permutation)
    need(sorted(order) == list(range(pixels.channels)))
    return steps.flip(pixels) if order == sorted(order) else steps.reorder(pixels, order)  # it copies even then


def _posterize(pixels: Pixels, bits: int) -> Pixels:
    need(type(bits) is int and 0 < bits < 8)
    return steps.lookup(pixels, (_LEVELS & (256 - 2 ** (8 - bits))).tobytes())


def _solarize(pixels: Pixels, threshold: float) -> Pixels:
    need(0 <= steps.number(threshold) <= 255)
    return steps.lookup(pixels, np.where(threshold <= _LEVELS, 255 - _LEVELS, _LEVELS).tobytes())


def _channels_first(describe: Describe) -> Callable[..., Any]:
    """Make the intercept for a function on (C, H, W) tensors.

    A call that changes nothing is not recorded, as some functions then give their input back.
    """

    def checked(pixels: Pixels, *given: Any, **named: Any) -> Pixels:
        need(pixels.axes in ("CHW", "1HW"))
        after = describe(pixels._replace(axes="CHW"), *given, **named)
        need(after.steps != pixels.steps)
        return after

    return recorder(checked, TENSOR)


def _as_in_v1(function: Callable[..., Any]) -> Describe:
    """Describe a kernel of v2 by recording v1's `function`, which works out the size or the matrix for us."""

    def refuse(_: None) -> None:
        raise Unrecordable

    def describe(pixels: Pixels, *given: Any, **named: Any) -> Pixels:
        if isinstance(named.get("interpolation"), str):
            named["interpolation"] = sys.modules[function.__module__].InterpolationMode(named["interpolation"])
        with recording_in(scratch := Recording(0, None)):
            result = function(tensors.tensor_for(Record(scratch, pixels, torch.Tensor, refuse)), *given, **named)
        record: Any = tensors.record_of_tensor(result)
        return record.pixels._replace(error=pixels.error)  # v2 rounds a resize as we do

    return describe


_IN_BOTH: dict[str, Describe] = {
    "adjust_brightness": _blend("black"),
    "adjust_contrast": _blend("mean"),
    "adjust_saturation": _blend("gray"),
    "adjust_sharpness": _blend("smooth"),
    "adjust_hue": _hue,
    "autocontrast": lambda pixels: steps.tone(pixels, "autocontrast"),
    "equalize": lambda pixels: steps.tone(pixels, "equalize"),
    "gaussian_blur": _gaussian_blur,
    "invert": lambda pixels: steps.lookup(pixels, (255 - _LEVELS).tobytes()),
    "normalize": _normalize,
    "pad": _pad,
    "posterize": _posterize,
    "rgb_to_grayscale": _grayscale,
    "solarize": _solarize,
}
_V1: dict[str, Describe] = {"resize": _resize, "affine": _affine, "rotate": _rotate, "perspective": _perspective}
_V1["convert_image_dtype"] = lambda pixels, dtype=torch.float32: _scaled(pixels, dtype, "/", 255)
_ON_PILLOW: dict[str, Describe] = {"adjust_hue": functools.partial(_hue, as_pillow=True), "pad": _pad_pillow}


def _decode(recording: Recording, original: Callable[..., Any], data: Any, *given: Any) -> Any:
    """The intercept for the decoding operators, which records a plain JPEG.

    They get a file's bytes, a mode and, unless they always do, whether to follow EXIF.
    """
    recording.opens, (mode, follows_exif) = True, (*given, True, True)[:2]
    plain = type(data) is torch.Tensor and data.is_cpu and data.dtype == torch.uint8 and data.ndim == 1
    content = data.numpy().tobytes() if plain and data[:2].tolist() == [0xFF, 0xD8] else b""
    source = jpeg_source(recording, content, upright=follows_exif)
    if source is None or mode not in (_UNCHANGED, _RGB, source.channels):
        return original(data, *given)
    pixels = Pixels.of(source, "CHW")._replace(first_channels=mode or source.channels, channels=mode or source.channels)

    def replay(_: None) -> torch.Tensor:
        return original(torch.frombuffer(bytearray(content), dtype=torch.uint8), *given)

    return handle_for(Record(recording, pixels, torch.Tensor, replay))


def _conversions(module: Any) -> Iterator[Hook]:
    to_tensor = recorder(_to_tensor, (Image.Image, np.ndarray), torch.Tensor)
    yield Hook(module, "to_tensor", takes_arrays(to_tensor, gives_one=False))
    yield Hook(module, "pil_to_tensor", recorder(_pil_to_tensor, PILLOW, torch.Tensor))
    yield Hook(module, "to_pil_image", recorder(_to_pil_image, TENSOR, Image.Image, shares=True))


def hooks() -> Iterator[Hook]:
    """The hooks for TorchCodec and for torchvision's v1 and v2, as far as they have been imported."""
    if (decoders := private.torchcodecs_jpeg_decoder()) is not None:
        yield Hook(*decoders, _decode)
    if (v1 := sys.modules.get("torchvision.transforms.functional")) is None:
        return
    for name in ("decode_image", "decode_jpeg"):
        if hasattr(torch.ops.image, name):
            yield Hook(torch.ops.image, name, _decode)
    yield from _conversions(v1)
    yield Hook(v1, "gaussian_blur", recorder(_gaussian_blur, PILLOW, keeps_tags=False))
    for name, describe in (_ON_PILLOW | {"to_grayscale": functools.partial(_grayscale, as_pillow=True)}).items():
        yield Hook(v1.F_pil, name, recorder(describe, PILLOW, keeps_tags=False))
    for name, describe in (_IN_BOTH | _V1).items():
        yield Hook(v1.F_t, name, _channels_first(describe))
    if (v2 := sys.modules.get("torchvision.transforms.v2.functional")) is None:
        return
    image_class = sys.modules["torchvision.tv_tensors"].Image
    yield from _conversions(v2)
    yield Hook(v2, "to_image", recorder(_pil_to_tensor, PILLOW, image_class))
    only_v2: dict[str, Describe] = {"gaussian_blur": _gaussian_blur, "permute_channels": _permute_channels}
    for name, describe in (_ON_PILLOW | only_v2).items():
        yield Hook(private.v2_kernels(getattr(v2, name)), Image.Image, recorder(describe, PILLOW, keeps_tags=False))
    geometry = {name: _as_in_v1(getattr(v1, name)) for name in ("resize", "resized_crop", "affine", "rotate")}
    others: dict[str, Describe] = {"perspective": _perspective_v2, "to_dtype": _to_dtype}
    others["permute_channels"] = _permute_channels
    for name, describe in (_IN_BOTH | geometry | others).items():
        for form in (torch.Tensor, image_class):
            yield Hook(private.v2_kernels(getattr(v2, name)), form, _channels_first(describe))


def bypassed() -> list[Any]:
    """The modules and tables whose functions the recorded calls would have run."""
    prefixes = "torchvision.transforms.functional", "torchvision.transforms._f", "torchvision.transforms.v2.functional"
    found = [module for name, module in list(sys.modules.items()) if name.startswith(prefixes)]
    v2 = sys.modules.get(prefixes[2])
    names = (
        (*_IN_BOTH, "resize", "resized_crop", "affine", "rotate", "perspective", "to_dtype", "permute_channels")
        if v2
        else ()
    )
    return found + [private.v2_kernels(getattr(v2, name)) for name in names]
