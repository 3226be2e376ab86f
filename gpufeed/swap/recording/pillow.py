"""What is recorded of Pillow: the methods of its images, `ImageOps`, `ImageEnhance` and the blurs of `ImageFilter`.

Each function takes the recorded pixels and then the arguments of Pillow's own. Whatever Pillow builds from these, such
as `rotate`, `ImageOps.solarize` and `exif_transpose`, runs as it is and is recorded through them.
"""

from __future__ import annotations

import dis
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, JpegImagePlugin

from gpufeed.base import private
from gpufeed.swap.recording import images, methods, steps
from gpufeed.swap.recording.array_uses import takes_arrays
from gpufeed.swap.recording.calls import TOO_SMALL, described, handle_for, record_of, recorder
from gpufeed.swap.recording.hooks import Hook, recording_in
from gpufeed.swap.recording.records import Recording
from gpufeed.swap.recording.steps import Pixels, Step, need

PILLOW = (Image.Image,)
#: By Pillow's number.
_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
#: For each of `Image.Transpose`: whether it mirrors left and right, mirrors top and bottom, and swaps the axes first.
_TURNS = dict(enumerate([(1, 0, 0), (0, 1, 0), (0, 1, 1), (1, 1, 0), (1, 0, 1), (0, 0, 1), (1, 1, 1)]))
#: Our work on a blur grows with its radius, and Pillow's does not.
_LARGEST_RADIUS = 20
#: Of two pixels that are equally near, Pillow picks the later.
_NUDGE = 1e-3
_DULL = {"Brightness": "black", "Contrast": "mean", "Color": "gray", "Sharpness": "smooth"}


def _convert(pixels: Pixels, mode: str | None = None) -> Pixels:
    channels = pixels.channels if mode is None else images.CHANNELS[mode]
    return pixels if channels == pixels.channels else steps.grey(pixels, channels, as_pillow=True)


def _crop(pixels: Pixels, box: Any = None) -> Pixels:
    if box is None:
        return pixels
    need(type(box) in (tuple, list))
    left, top, right, bottom = (round(steps.number(edge)) for edge in box)
    return steps.crop(pixels, top, left, bottom - top, right - left)


def _resize(pixels: Pixels, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Pixels:
    """Record `Image.resize`, with the order in which Pillow rounds its two passes."""
    need(type(size) in (tuple, list) and (box is None or box == (0, 0, pixels.width, pixels.height)))
    (width, height), name = size, _FILTERS[3 if resample is None else resample]
    if reducing_gap is not None:  # from twice the gap on, Pillow first averages blocks of pixels
        need(reducing_gap >= 1 and max(pixels.width / width, pixels.height / height) < 2 * reducing_gap)
    after = steps.resize(pixels, height, width, "pillow-nearest" if name == "nearest" else name, antialias=True)
    shrinks = pixels.height - height
    if name == "nearest" or width == pixels.width or shrinks <= max(2 * (pixels.width - width), 0):
        return after
    last = after.steps[-1]
    first = Step(last.kind, (height, pixels.width)) if last.kind[0] == "resize" and _takes_columns_first() else None
    return after._replace(steps=(*after.steps[:-1], last._replace(first=first)))


@functools.cache
def _takes_columns_first() -> bool:
    """Whether this Pillow resizes the height first, where that shrinks by over twice as much as the width.

    Our kernels always resize the width first.
    """
    with recording_in(None):
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 9), np.uint8))
        return noise.resize((8, 8)) == noise.resize((9, 8)).resize((8, 8))


def _transpose(pixels: Pixels, method: Any) -> Pixels:
    need(isinstance(method, int))
    return steps.flip(pixels, *map(bool, _TURNS[method]))


def _colour(pixels: Pixels, colour: Any) -> Any:
    """A fill as a tuple with a value for each channel.

    One number other than 0 is not recorded for a colour image, as Pillow takes it to hold the bytes of all channels.
    """
    parts = colour if type(colour) is tuple else (colour or 0,)
    need(all(type(part) is int for part in parts) and (len(parts) == pixels.channels or colour in (0, None)))
    return parts


def _transform(
    pixels: Pixels, size: Any, method: Any, data: Any = None, resample: Any = 0, fill: Any = 1, fillcolor: Any = None
) -> Pixels:
    """Record an affine or a perspective `Image.transform`."""
    count = {Image.Transform.AFFINE: 6, Image.Transform.PERSPECTIVE: 8}[method]
    need(type(size) in (tuple, list) and type(data) in (tuple, list) and len(data) >= count)
    need(resample in (0, 2, 3) and isinstance(resample, int))
    backwards, (width, height) = list(map(steps.number, data[:count])), size
    if resample == 0 and count == 6 and (backwards[1] or backwards[3]):
        backwards = [*_in_fixed_point(*backwards[:3]), *_in_fixed_point(*backwards[3:])]
    elif resample == 0:
        if count == 6:
            _need_few_ties(backwards[0], backwards[2], width)
            _need_few_ties(backwards[4], backwards[5], height)
        backwards[2], backwards[5] = backwards[2] + _NUDGE, backwards[5] + _NUDGE
    return steps.warp(pixels, backwards, height, width, _FILTERS[resample], _colour(pixels, fillcolor), as_pillow=True)


def _in_fixed_point(across: float, down: float, offset: float) -> tuple[float, float, float]:
    """A row of a matrix that shears or turns, rounded as Pillow does to pick the nearest pixels.

    With a shear such as 0.2, whole rows lie between two pixels, and that rounding decides for them.
    """
    first = offset + across / 2 + down / 2
    across, down, first = (math.floor(value * 2**16 + 0.5) / 2**16 for value in (across, down, first))
    stay_tied = all((value * 2**8).is_integer() for value in (across, down, first))
    return across, down, first - across / 2 - down / 2 + (_NUDGE if stay_tied else 2**-17)


def _need_few_ties(scale: float, offset: float, count: int) -> None:
    """Give up a scaling that puts many lines between two pixels. Pillow's running sum tips those either way."""
    if not (scale * 2**8).is_integer() or not (offset * 2**8).is_integer():
        need(0 < count < 2**16)
        places = np.cumsum([offset + scale / 2, *[scale] * (count - 1)])
        need((np.floor(places) != np.floor(places + _NUDGE)).mean() < 0.01)


def _point(pixels: Pixels, lut: Any, mode: Any = None) -> Pixels:
    """Record `Image.point` with a table that is the same for all channels."""
    need(mode is None and type(lut) in (list, tuple))
    try:
        table = bytes(lut)
    except (TypeError, ValueError):
        table = bytes(min(max(round(steps.number(value)), 0), 255) for value in lut)
    need(table == table[:256] * pixels.channels)
    return steps.lookup(pixels, table[:256])


def _filter(pixels: Pixels, filter: Any) -> Pixels:
    need(type(filter) in (ImageFilter.GaussianBlur, ImageFilter.BoxBlur) and vars(filter).keys() == {"radius"})
    radii = (filter.radius,) * 2 if isinstance(filter.radius, int | float) else filter.radius
    need(type(radii) in (tuple, list) and len(radii) == 2)
    need(all(0 <= steps.number(radius) <= _LARGEST_RADIUS for radius in radii))
    return pixels.then(("blur", type(filter) is ImageFilter.GaussianBlur), tuple(radii))


def _autocontrast(pixels: Pixels, cutoff: Any = 0) -> Pixels:
    need(cutoff == 0)
    return steps.tone(pixels, "autocontrast")


def _expand(pixels: Pixels, border: Any = 0, fill: Any = 0) -> Pixels:
    margins = border if type(border) is tuple else (border,)
    need(len(margins) in (2, 4) or type(border) is not tuple)
    return steps.pad(pixels, margins * (4 // len(margins)), _colour(pixels, fill))


_record_point = recorder(_point, PILLOW)


def _point_with(recording: Recording, original: Any, image: Any, *given: Any, **named: Any) -> Any:
    """The intercept for `Image.point`. A function that gives the table may draw or count, so it runs now, once."""
    is_function = given and type(given[0]) is types.FunctionType and images.is_pillows(image)
    if is_function and image.mode in images.CHANNELS and (record_of(image) or images.take_file(recording, image)):
        given = (list(map(given[0], range(256))) * images.CHANNELS[image.mode], *given[1:])
    return _record_point(recording, original, image, *given, **named)


def _thumbnail(recording: Recording, original: Any, image: Any, *given: Any, **named: Any) -> None:
    """The intercept for `Image.thumbnail`, which resizes an image in place.

    Pillow works out the size on a dummy object, whose `resize` records that step for the real image.
    """
    if not images.is_pillows(image) or image.mode not in images.CHANNELS:
        return original(image, *given, **named)
    if type(image).load.__module__ not in (Image.__name__, ImageFile.__name__):
        with recording_in(None):  # a WebP would later decode itself over the smaller pixels
            image.load()

    def resize(*given: Any, **named: Any) -> Any:
        smaller = image.resize(*given, **named)
        private.describe_image(image, smaller.mode, smaller.size)
        if (record := record_of(smaller)) is None:
            image.im = smaller.im
        else:
            images.stand_for(image, record)
        return types.SimpleNamespace(im=types.SimpleNamespace(mode=smaller.mode))

    def draft(*given: Any) -> Any:
        drafted, likeness.size = image.draft(*given), image.size
        return drafted

    likeness = types.SimpleNamespace(size=image.size, width=image.width, height=image.height)
    likeness.draft, likeness.resize = draft, resize
    try:
        original(likeness, *given, **named)
    finally:
        del likeness.draft  # or the two would hold each other, and with them the image
    if hasattr(likeness, "readonly"):
        image.readonly = 0
    return None


def _load(recording: Recording, original: Any, image: Any, takes_file: bool = False) -> Any:
    """The intercept for `image.load()`.

    As a statement of its own, that call only asks that the file be read and its damage found, so no pixels are made.
    """
    caller = sys._getframe(2)
    if images.is_pillows(image):
        taken = record_of(image) or (takes_file and images.take_file(recording, image))
        if taken and _drops_result(caller.f_code, caller.f_lasti):
            return None
        if takes_file and not taken and image.tile and image.width * image.height < recording.least_pixels:
            recording.note(TOO_SMALL)
    return original(image)


@functools.lru_cache(maxsize=256)
def _drops_result(code: types.CodeType, call: int) -> bool:
    """Whether the code throws away the result of the call at this offset."""
    following = (step.opname for step in dis.get_instructions(code) if step.offset > call)
    return next(following, "") == "POP_TOP"


def _enhancer(kind: type, recording: Recording, original: Any, enhancer: Any, *given: Any, **named: Any) -> None:
    """The intercept for making an enhancer of `ImageEnhance`.

    An enhancer holds the image, and a dull one to blend it with. That one gets a record by which `_blend` knows it.
    """
    found = described(recording, given[0], PILLOW, methods.same) if len(given) == 1 and not named else None
    if found is None or (kind is ImageEnhance.Color and found[1].channels == 1):
        return original(enhancer, *given, **named)
    dull = found[0].then(None, Image.Image, lambda real: kind(real).degenerate)
    dull.mark, info = _DULL[kind.__name__], given[0].info if kind.__name__ in ("Color", "Sharpness") else {}
    enhancer.image, enhancer.degenerate = given[0], images.image_for(dull, found[1], info)
    if kind is ImageEnhance.Color:
        enhancer.intermediate_mode = "L"
    return None


def _blend(recording: Recording, original: Any, *given: Any, **named: Any) -> Any:
    """The intercept for `Image.blend`. It records only the blends that an enhancer makes."""
    if (
        len(given) == 3
        and (dull := record_of(given[0]))
        and dull.mark in _DULL.values()
        and dull.parent is record_of(given[1])
    ):
        towards, factor, replay = dull.mark, given[2], dull.replay
        if found := described(recording, given[1], PILLOW, lambda one: steps.blend(one, towards, factor, True)):
            blended = found[0].then(found[1], Image.Image, lambda real: original(replay(real), real, factor))
            return handle_for(blended, given[0].info)
    return original(*given, **named)


def _from_array(pixels: Pixels) -> Pixels:
    need(pixels.dtype is torch.uint8 and (pixels.axes, pixels.channels) in (("HW", 1), ("HWC", 3)))
    return pixels._replace(axes="HWC")


_METHODS: dict[str, Callable[..., Pixels]] = {
    "convert": _convert,
    "copy": methods.same,
    "crop": _crop,
    "filter": _filter,
    "resize": _resize,
    "transform": _transform,
    "transpose": _transpose,
}
#: What the recorded calls would have run. If any of it is patched, nothing is recorded.
BYPASSED = (
    *(Image, Image.Image, ImageFile.ImageFile, JpegImagePlugin.JpegImageFile, ImageOps),
    *(ImageFilter.GaussianBlur, ImageFilter.BoxBlur, *(getattr(ImageEnhance, name) for name in _DULL)),
)


def hooks() -> Iterator[Hook]:
    """The hooks for Pillow."""
    for name, describe in _METHODS.items():
        yield Hook(Image.Image, name, recorder(describe, PILLOW))
    yield Hook(Image.Image, "point", _point_with)
    yield Hook(Image.Image, "thumbnail", _thumbnail)
    yield Hook(Image.Image, "load", _load)
    yield Hook(ImageFile.ImageFile, "load", functools.partial(_load, takes_file=True))
    yield Hook(Image, "blend", _blend)
    yield Hook(Image, "fromarray", takes_arrays(recorder(_from_array, (np.ndarray,), Image.Image, True), False))
    yield Hook(ImageOps, "autocontrast", recorder(_autocontrast, PILLOW))
    yield Hook(ImageOps, "equalize", recorder(lambda pixels: steps.tone(pixels, "equalize"), PILLOW))
    yield Hook(ImageOps, "expand", recorder(_expand, PILLOW, keeps_tags=False))
    for name in _DULL:
        kind = getattr(ImageEnhance, name)
        yield Hook(kind, "__init__", functools.partial(_enhancer, kind))
