"""Patterns for images: what opens a file, and what Pillow, OpenCV, NumPy and torch do before and after a transform."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from PIL import Image

from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.tracing.arrays import CASTS, axes_of, numpy_dtype, torch_dtype
from gpufeed.swap.tracing.indices import whole_number
from gpufeed.swap.tracing.proxies import NoMatch
from gpufeed.swap.translate import forms
from gpufeed.swap.translate.albumentations import opencv_resize
from gpufeed.swap.translate.steps import Cast
from gpufeed.swap.values import TracedImage
from gpufeed.transforms import Resize

_BGR = (2, 1, 0)
_EVERYTHING = slice(None)


@dataclass(frozen=True, eq=False)
class OpenerCall:
    """A call that opens a file. `site` is equal each time that the same function is read."""

    site: int
    library: Literal["pillow", "opencv", "torchvision"]
    channels: int
    #: False where the file keeps its own channels, so that `channels` is a guess until a file is looked at.
    converts: bool
    exif: bool = False
    eight_bit = True


def _opened(opening: OpenerCall, **changes: Any) -> TracedImage:
    """The image that a call of an opener gives, in that library's form."""
    opening = replace(opening, **changes)
    pixels = TracedImage(opening, "tensor", "CHW", opening.channels)
    if opening.library == "torchvision":
        return pixels
    return replace(pixels.as_form("pillow" if opening.library == "pillow" else "array"), opened=True)


def _pillow_open(opening: OpenerCall, mode: str = "r") -> TracedImage:
    if mode != "r":
        raise NoMatch
    return _opened(opening)


def _imread(opening: OpenerCall, flags: int = 1) -> TracedImage:
    if flags not in (0, 1, 256):
        raise NotRecognised("Only IMREAD_COLOR, IMREAD_COLOR_RGB and IMREAD_GRAYSCALE are translated.")
    pixels = _opened(opening, library="opencv", channels=3 if flags else 1, converts=True, exif=True)
    return forms.reordered(pixels, _BGR) if flags == 1 else pixels


def _read_image(opening: OpenerCall, mode: Any = "UNCHANGED", apply_exif_orientation: bool = False) -> TracedImage:
    name = getattr(mode, "name", mode).upper()
    if name not in ("UNCHANGED", "RGB", "GRAY") or apply_exif_orientation:
        raise NotRecognised("Only the modes UNCHANGED, RGB and GRAY are translated, without `apply_exif_orientation`.")
    channels = {"RGB": 3, "GRAY": 1}.get(name, opening.channels)
    return _opened(opening, library="torchvision", channels=channels, converts=name != "UNCHANGED")


#: Each gets the OpenerCall of a file that Pillow leaves unconverted, and the arguments after the path.
OPENERS: dict[str, Callable[..., TracedImage]] = {
    "PIL.Image.open": _pillow_open,
    "rgb_loader": lambda opening: _opened(opening, channels=3, converts=True),
    "cv2.imread": _imread,
    "torchvision.io.read_image": _read_image,
    "torchvision.io.decode_image": _read_image,
}


def _convert(pixels: TracedImage, mode: str) -> TracedImage:
    """`image.convert(mode)`. On a file that has just been opened, the decoder does it."""
    forms.require(pixels, "pillow")
    if mode not in ("RGB", "L"):
        raise NotRecognised(f"The mode {mode!r} is not translated. Only 'RGB' and 'L' are.")
    channels = len(mode)
    if pixels.opened and not pixels.source.converts:
        return _opened(pixels.source, channels=channels, converts=True)
    return pixels if channels == pixels.channels else forms.grey(pixels, channels)


def _exif_transpose(pixels: TracedImage) -> TracedImage:
    if not pixels.opened:
        raise NoMatch
    return _opened(pixels.source, exif=True)


def _resize(pixels: TracedImage, size: Any, resample: Any = Image.Resampling.BICUBIC) -> TracedImage:
    forms.require(pixels, "pillow")
    width, height = size
    return pixels.then(forms.resizing(Resize((whole_number(height), whole_number(width)), int(resample)), pixels))  # type: ignore[arg-type]


def _fromarray(pixels: TracedImage, mode: str | None = None) -> TracedImage:
    """`Image.fromarray`, for 8-bit grey and RGB."""
    forms.require(pixels, "array")
    if (pixels.axes, pixels.channels, mode) not in (
        ("HW", 1, None),
        ("HW", 1, "L"),
        ("HWC", 3, None),
        ("HWC", 3, "RGB"),
    ):
        raise NoMatch
    return forms.to_pillow(pixels)


def _cvt_color(pixels: TracedImage, code: int) -> TracedImage:
    """`cv2.cvtColor`, between BGR, RGB and grey."""
    forms.require(pixels, "array")
    if (code, pixels.channels) == (4, 3):  # BGR2RGB and RGB2BGR
        return _copied(forms.reordered(pixels, _BGR))
    if (code, pixels.channels) == (8, 1):  # GRAY2BGR and GRAY2RGB
        return forms.reordered(pixels, (0, 0, 0))
    if code not in (6, 7) or pixels.channels != 3:  # BGR2GRAY and RGB2GRAY
        raise NotRecognised("Only conversions between BGR, RGB and grey are translated.")
    return forms.grey(forms.reordered(pixels, _BGR) if code == 6 else pixels, 1)


def _cv_resize(pixels: TracedImage, dsize: Any, *, interpolation: int = 1) -> TracedImage:
    forms.require(pixels, "array")
    width, height = dsize
    resized = pixels.then(opencv_resize(Resize, interpolation, size=(whole_number(height), whole_number(width))))
    return resized.as_form("array")


def _need(pixels: TracedImage, *kinds: str) -> TracedImage:
    if pixels.form not in kinds:
        raise NoMatch
    return pixels


def _cast(pixels: TracedImage, dtype: torch.dtype | None, form: Any) -> TracedImage:
    return replace(forms.to_dtype(pixels, dtype or pixels.dtype, "none"), form=form)


def _array(pixels: TracedImage, dtype: Any = None) -> TracedImage:
    return _cast(pixels, None if dtype is None else numpy_dtype(dtype), "array")


def _copied(pixels: TracedImage) -> TracedImage:
    return replace(pixels, backwards=False, borrowed=False)


def _tensor(pixels: TracedImage, dtype: torch.dtype | None = None) -> TracedImage:
    return _cast(_need(pixels, "array", "tensor"), dtype, "tensor")


def _tensor_cast(dtype: torch.dtype, pixels: TracedImage) -> TracedImage:
    return _tensor(_need(pixels, "tensor"), dtype)


def _with_axes(pixels: TracedImage, axes: str) -> TracedImage:
    if axes not in ("CHW", "HWC", "HW"):
        raise NoMatch("It leaves the image's axes in another order than CHW, HWC or HW.")
    return replace(_need(pixels, "array", "tensor"), axes=axes)  # type: ignore[arg-type]


def _permute(name: str, pixels: TracedImage, *axes: Any) -> TracedImage:
    order = axes_of(pixels.form, len(pixels.axes), name, axes)
    return _with_axes(pixels, "".join(pixels.axes[axis] for axis in order))


def _unsqueeze(pixels: TracedImage, dim: Any) -> TracedImage:
    at = range(len(pixels.axes) + 1)[whole_number(dim)]
    return _with_axes(pixels, f"{pixels.axes[:at]}C{pixels.axes[at:]}")


def _squeeze(pixels: TracedImage, dim: Any) -> TracedImage:
    """`image.squeeze(dim)`, for the channel of a grey image. Without `dim`, a side of one pixel would go too."""
    if pixels.channels != 1 or pixels.axes[whole_number(dim)] != "C":
        raise NoMatch
    return _with_axes(pixels, "HW")


def part(pixels: TracedImage, key: Any) -> TracedImage:
    """`image[:, :, ::-1]`, `image[None]` and `image[..., None]`."""
    keys = key if type(key) is tuple else (key,)
    if any(type(one) not in (slice, type(None), type(...)) for one in keys):
        raise NoMatch
    if keys[:-1] in ((...,), (_EVERYTHING, _EVERYTHING)):
        if keys[-1] == slice(None, None, -1) and (pixels.form, pixels.axes) == ("array", "HWC"):
            turned = forms.reordered(pixels, tuple(range(pixels.channels))[::-1])
            return replace(turned, backwards=not pixels.backwards)
        if keys[-1] is None:
            return _unsqueeze(pixels, 2)
    if keys[:1] == (None,) and keys[1:] in ((), (...,), (_EVERYTHING, _EVERYTHING)):
        return _unsqueeze(pixels, 0)
    raise NoMatch


def divided(pixels: TracedImage, divisor: Any) -> TracedImage:
    """`image / 255`, on 8-bit pixels or on floats that were just made of them."""
    if type(divisor) not in (int, float) or divisor != 255 or pixels.form == "pillow":
        raise NoMatch
    if pixels.dtype == torch.uint8:
        return forms.to_dtype(pixels, torch.float64 if pixels.form == "array" else torch.get_default_dtype(), "divide")
    if pixels.steps[-1:] != (Cast("none"),):
        raise NoMatch
    return replace(pixels, steps=(*pixels.steps[:-1], Cast("divide")))


#: By the name of a function, or of a method after a dot. Each gets the TracedImage and the other arguments.
PATTERNS: dict[str, Callable[..., TracedImage]] = {
    ".convert": _convert,
    ".resize": _resize,
    ".copy": lambda pixels: _copied(_need(pixels, "pillow", "array")),
    "PIL.Image.fromarray": _fromarray,
    "torchvision.utils._Image_fromarray": _fromarray,
    "PIL.ImageOps.exif_transpose": _exif_transpose,
    "cv2.cvtColor": _cvt_color,
    "cv2.resize": _cv_resize,
    "torchvision.transforms.functional.to_tensor": forms.to_tensor,
    "numpy.array": lambda pixels, dtype=None: _copied(_array(pixels, dtype)),
    "numpy.asarray": _array,
    "numpy.ascontiguousarray": lambda pixels, dtype=None: replace(_array(pixels, dtype), backwards=False),
    "numpy.transpose": lambda pixels, axes: _permute("transpose", _array(_need(pixels, "array")), axes),
    "numpy.expand_dims": lambda pixels, axis: _unsqueeze(_array(pixels), axis),
    "torch.from_numpy": lambda pixels: _tensor(_need(pixels, "array")),
    "torch.tensor": _tensor,
    "torch.as_tensor": _tensor,
    "torch.Tensor": lambda pixels: _tensor(_need(pixels, "array"), torch.get_default_dtype()),
    "torch.FloatTensor": lambda pixels: _tensor(_need(pixels, "array"), torch.float32),
    ".div": lambda pixels, divisor: divided(_need(pixels, "tensor"), divisor),
    **{f".{name}": functools.partial(_tensor_cast, getattr(torch, dtype)) for name, dtype in CASTS.items()},
    ".to": lambda pixels, dtype: _tensor_cast(torch_dtype(dtype), pixels),
    ".type": lambda pixels, dtype: _tensor_cast(torch_dtype(dtype), pixels),
    ".astype": lambda pixels, dtype: _copied(_array(_need(pixels, "array"), dtype)),
    **dict.fromkeys((".clone", ".contiguous"), lambda pixels: _need(pixels, "tensor")),
    ".unsqueeze": lambda pixels, dim: _unsqueeze(_need(pixels, "tensor"), dim),
    ".squeeze": _squeeze,
    ".permute": functools.partial(_permute, "permute"),
    ".transpose": functools.partial(_permute, "transpose"),
}
