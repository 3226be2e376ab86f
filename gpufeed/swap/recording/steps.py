"""One image as our backends would make it: its source, and its steps with their final numbers.

Each function here adds a step, or raises Unrecordable. `lowering.py` turns a batch's steps into primitives.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

#: Past these the library does the work, and so applies its own limits.
_MOST_STEPS, _MOST_PIXELS = 64, 2**24
#: How much a tone curve may multiply a small difference, as on a picture with few levels.
_STEEP = 30
#: In levels: a few values land on the other side of a rounding.
_HUE_ERROR = 0.03
_NUMBERS = (int, float, np.integer, np.floating)
_WORKING_DTYPES = (torch.uint8, torch.float32, torch.float64)


class Unrecordable(Exception):
    """The library has to make this call itself."""


def need(condition: Any) -> None:
    """Give up recording the call unless the condition holds."""
    if not condition:
        raise Unrecordable


@dataclass(eq=False, slots=True)
class PixelSource:
    """What an image starts from: a whole JPEG file, or 8-bit pixels that nobody else can reach."""

    layout: Literal["jpeg", "HWC", "CHW"]
    height: int
    width: int
    channels: int
    data: Any = None
    #: What messages call it.
    name: str = ""
    #: With `cache`, a hash of the file that it is or comes from.
    key: bytes | None = None


class Step(NamedTuple):
    """One recorded step of one image.

    Steps of one `kind`, which is a name and some settings, differ only in their `numbers`, and so can run together.
    """

    kind: tuple[Any, ...]
    numbers: Any = ()
    #: A step that the library does before it, and that only changes how the result is rounded.
    first: Step | None = None


class Patch(NamedTuple):
    """(C, H, W) floats that are pasted on the finished image."""

    top: int
    left: int
    values: np.ndarray


class Pixels(NamedTuple):
    """Describes a recorded image: its `source` decoded to `first_channels`, its `steps`, and its axes and dtype."""

    source: PixelSource
    first_channels: int
    height: int
    width: int
    channels: int
    #: A letter for each axis: C, H, W, or 1 for any further one. A grey image may lack its C. A small letter is an axis
    #: that has been flattened into the one before it.
    axes: str
    steps: tuple[Step, ...] = ()
    #: Whether the steps end in float32 and not in 8 bits, and what that result is cast to.
    floats: bool = False
    dtype: torch.dtype = torch.uint8
    patch: Patch | None = None
    #: By how many levels of 255 its values may differ from the library's, on average.
    error: float = 0

    @classmethod
    def of(cls, source: PixelSource, axes: str = "HWC") -> Pixels:
        return cls(source, source.channels, source.height, source.width, source.channels, axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.axes, self.channels, self.height, self.width)

    @property
    def is_flattened(self) -> bool:
        return self.axes != self.axes.upper()

    @property
    def last_kind(self) -> tuple[Any, ...]:
        return self.steps[-1].kind if self.steps else ("",)

    def then(self, kind: tuple[Any, ...], numbers: Any = (), **changes: Any) -> Pixels:
        """These pixels after one more step, which `changes` some of their fields."""
        need(self.dtype in _WORKING_DTYPES and self.patch is None and len(self.steps) < _MOST_STEPS)
        steps = (*self.steps, Step(kind, numbers))
        if kind[0] in ("crop", "resize", "flip") and self.last_kind[0] == "reorder":
            steps = (*steps[:-2], steps[-1], steps[-2])  # a decoder can use a crop only if that comes first
        return self._replace(steps=steps, **changes)

    def without_last(self, **changes: Any) -> Pixels:
        need(self.patch is None)
        return self._replace(steps=self.steps[:-1], **changes)


def shape_of(axes: str, channels: int, height: int, width: int) -> tuple[int, ...]:
    """The shape of an array that has these `axes`."""
    sides, shape = {"C": channels, "H": height, "W": width, "1": 1}, list[int]()
    for axis in axes:
        shape.append(sides[axis] if axis in sides else shape.pop() * sides[axis.upper()])
    return tuple(shape)


def _size(height: Any, width: Any) -> dict[str, int]:
    height, width = operator.index(height), operator.index(width)
    need(min(height, width) > 0 and height * width <= _MOST_PIXELS)
    return {"height": height, "width": width}


def number(value: Any) -> float:
    """A plain and finite number."""
    if not (isinstance(value, _NUMBERS) and math.isfinite(value)):
        raise Unrecordable
    return float(value)


def fill_values(pixels: Pixels, fill: Any) -> tuple[float, ...]:
    """A fill as one value for each channel. The pixels have to be able to hold it exactly."""
    values = tuple(map(number, fill if isinstance(fill, tuple | list) else [fill]))
    need(len(values) in (1, pixels.channels))
    need(pixels.floats or all(value == int(value) and 0 <= value <= 255 for value in values))
    return values * (pixels.channels // len(values))


def crop(pixels: Pixels, top: int, left: int, height: int, width: int) -> Pixels:
    """Add a crop. What lies outside the image is black."""
    if (top, left, height, width) == (0, 0, pixels.height, pixels.width):
        return pixels
    before = max(-left, 0), max(-top, 0)
    after = max(left + width - pixels.width, 0), max(top + height - pixels.height, 0)
    size = _size(height - before[1] - after[1], width - before[0] - after[0])
    inside = pixels.then(("crop",), (max(top, 0), max(left, 0), *size.values()), **size)
    return pad(inside, (*before, *after))


def resize(pixels: Pixels, height: int, width: int, interpolation: str, antialias: bool, error: float = 0) -> Pixels:
    """Add a resize. `interpolation` is as a Window's. `error` is the levels by which our rounding may differ."""
    size = _size(height, width)
    if (height, width) == (pixels.height, pixels.width):
        return pixels
    pixels = _amplified(pixels, 1, error * ("nearest" not in interpolation and not pixels.floats))
    return pixels.then(("resize", interpolation, antialias), tuple(size.values()), **size)


def flip(pixels: Pixels, horizontal: bool = False, vertical: bool = False, transpose: bool = False) -> Pixels:
    """Add a flip, which first swaps the axes and then mirrors."""
    size = _size(pixels.width, pixels.height) if transpose else {}
    return pixels.then(("flip",), (horizontal, vertical, transpose), **size)


def pad(pixels: Pixels, margins: Sequence[int], fill: Any = 0, mode: str = "constant") -> Pixels:
    """Add padding. `margins` are left, top, right and bottom, and `mode` is one of NumPy's."""
    left, top, right, bottom = margins = tuple(map(operator.index, margins))
    need(min(margins) >= 0 and mode in ("constant", "edge", "reflect", "symmetric"))
    need(mode == "constant" or (max(left, right) < pixels.width and max(top, bottom) < pixels.height))
    kind = "pad", fill_values(pixels, fill if mode == "constant" else 0), mode
    size = _size(top + pixels.height + bottom, left + pixels.width + right)
    return pixels.then(kind, margins, **size) if any(margins) else pixels


def warp(
    pixels: Pixels, backwards: Sequence[float], height: int, width: int, interpolation: str, fill: Any, **style: Any
) -> Pixels:
    """Add an affine or a perspective warp.

    `backwards` has the 6 or 8 numbers that lead from a point of the result to its place in the image. `style` holds a
    Warp's `as_pillow` or `border`.
    """
    a, b, c, d, e, f, g, h = (*map(number, backwards), 0.0, 0.0)[:8]
    determinant = a * (e - f * h) - b * (d - f * g) + c * (d * h - e * g)
    need(1e-3 < abs(determinant) < 1e3 and max(abs(c), abs(f)) < 1e5)
    need(min(g * width, 0) + min(h * height, 0) > -0.9)  # the horizon stays off the canvas
    need(pixels.channels > 1 or interpolation != "nearest")  # it may be a mask, of which no pixel may differ
    kind = "warp", bool(g or h), interpolation, None if fill is None else fill_values(pixels, fill), *style.items()
    return pixels.then(kind, (a, b, c, d, e, f, g, h, 1, height, width), **_size(height, width))


def grey(pixels: Pixels, channels: int, as_pillow: bool) -> Pixels:
    """Add a conversion to grey, whose luma is repeated for each of the `channels`."""
    need(channels in (1, 3))
    as_pillow = as_pillow and not pixels.floats
    if pixels.channels == channels:
        return pixels if channels == 1 else pixels.then(("grey", as_pillow))
    # A detour through one channel would keep this image from running with those that are still in colour.
    if pixels.last_kind[0] == "channels" and channels == 3:
        return pixels.without_last(channels=3).then(("grey", pixels.last_kind[2]))
    if not pixels.steps and pixels.source.layout == "jpeg" and (as_pillow or channels == 3):
        decoded = pixels._replace(first_channels=channels, channels=channels)
        return decoded.then(("grey", True)) if pixels.source.channels == channels == 3 else decoded
    return pixels.then(("channels", channels, as_pillow), channels=channels)


def reorder(pixels: Pixels, order: Sequence[int]) -> Pixels:
    """Pick channels by number."""
    need(len(order) in (1, 3))
    if pixels.last_kind[0] == "reorder" and len(earlier := pixels.last_kind[1]) == 3:
        pixels, order = pixels.without_last(), [earlier[channel] for channel in order]
    if list(order) == list(range(pixels.channels)):
        return pixels
    return pixels.then(("reorder", tuple(order)), channels=len(order))


def blend(pixels: Pixels, towards: str, factor: Any, as_pillow: bool) -> Pixels:
    """Add a change of brightness, contrast, saturation or sharpness. `towards` is as a Blend's."""
    _need_plain_range(pixels)
    pixels = _amplified(pixels, max(abs(number(factor)), towards != "black"))
    if towards == "smooth":
        need(min(pixels.height, pixels.width) > 2)
        return pixels.then(("sharpen", as_pillow), (number(factor),))
    return pixels.then(("blend", as_pillow), (number(factor), ("black", "mean", "gray").index(towards)))


def hue(pixels: Pixels, turns: float, as_pillow: bool) -> Pixels:
    need(pixels.channels == 3)
    _need_plain_range(pixels)
    return _amplified(pixels, 1, _HUE_ERROR * (not pixels.floats)).then(("hue", as_pillow), (turns,))


def tone(pixels: Pixels, curve: str) -> Pixels:
    """Add a tone curve that depends on the image. `curve` is "autocontrast" or "equalize"."""
    need(not pixels.floats)
    return _amplified(pixels, _STEEP).then(("tone", curve))


def lookup(pixels: Pixels, table: bytes) -> Pixels:
    """Add a look-up in a `table`, which has the 256 values for all channels."""
    need(not pixels.floats and len(table) == 256)
    steepest = int(np.abs(np.diff(np.frombuffer(table, np.uint8).astype(np.int16))).max())
    return _amplified(pixels, min(steepest, _STEEP)).then(("lookup",), table)


def erase(pixels: Pixels, area: Sequence[int], fill: Any) -> Pixels:
    return pixels.then(("erase",), (*area, *fill_values(pixels, fill)))


def _amplified(pixels: Pixels, gain: float, error: float = 0) -> Pixels:
    """Update the pixels' error for a step that multiplies differences by `gain`, and adds an `error`.

    If that would pass one level, the step is not recorded.
    """
    need((error := pixels.error * gain + error) <= 1)
    if gain <= 2 and error == pixels.error:
        return pixels
    steps = pixels.steps
    if gain > 2 and any(step.first for step in steps):
        steps = tuple(one for step in steps for one in (step.first, step._replace(first=None)) if one)
    return pixels._replace(steps=steps, error=error)


def _need_plain_range(pixels: Pixels) -> None:
    """Give up unless floats are sure to lie from 0 to 1, as only there do colour steps agree with the libraries'."""
    on_floats = itertools.dropwhile(lambda step: step.kind[0] != "convert", pixels.steps)
    for kind, numbers, _ in on_floats if pixels.floats else ():
        need(kind[0] != "convert" or (kind[1] != "none" and kind[2] is None))
        painted = kind[1] if kind[0] == "pad" else kind[3] if kind[0] == "warp" else numbers[4:] * (kind[0] == "erase")
        need(all(0 <= value <= 1 for value in painted or ()))


def cast(pixels: Pixels, dtype: torch.dtype) -> Pixels:
    """Add a cast. Floats may differ from the library's in their last bits, so none to whole numbers is recorded."""
    if dtype == pixels.dtype:
        return pixels
    if pixels.floats:
        need(dtype.is_floating_point and pixels.dtype in _WORKING_DTYPES)
    elif dtype in (torch.float32, torch.float64):
        return pixels._replace(dtype=torch.uint8).then(("convert", "none", None, None), floats=True, dtype=dtype)
    else:
        need(dtype in (torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16))
    return pixels._replace(dtype=dtype)


def calculate(pixels: Pixels, sign: str, operands: Sequence[float]) -> Pixels:
    """Apply `+`, `-`, `*` or `/` to floats, with one number or one for each channel. They add up to one Convert.

    A Convert only divides. So it cannot multiply a mask up to whole numbers, which a later cast would truncate.
    """
    need(pixels.floats and all(map(math.isfinite, operands)) and (sign in "+-" or all(operands)))
    if sign == "*" and pixels.last_kind == ("convert", "divide", None, None) and list(operands) == [255]:
        return pixels.without_last().then(("convert", "none", None, None))  # this gives each of the 256 levels back
    if sign == "*" and pixels.channels == 1:
        need(all(abs(value) < 1 or abs(math.frexp(value)[0]) == 0.5 for value in operands))
    scaling, mean, std = "none", None, None
    if pixels.last_kind[0] == "convert":
        (_, scaling, mean, std), pixels = pixels.last_kind, pixels.without_last()
        if scaling == "none" and mean is None and len(operands) == 1:
            scaling = {("/", 255): "divide", ("*", 1 / 255): "multiply"}.get((sign, operands[0]), "none")
            if scaling != "none":
                return pixels.then(("convert", scaling, None, None))
    count = pixels.channels
    terms = list(
        zip(mean or (0.0,) * count, std or (1.0,) * count, [*operands] * (count // len(operands)), strict=True)
    )
    if sign in "+-":
        direction = 1 if sign == "-" else -1
        terms = [(centre + direction * value * spread, spread, 0) for centre, spread, value in terms]
    else:
        terms = [(centre, spread * value if sign == "/" else spread / value, 0) for centre, spread, value in terms]
    mean, std, _ = zip(*terms, strict=True)
    need(all(1e-12 < abs(spread) < 1e12 for spread in std))
    return pixels.then(("convert", scaling, mean, std))
