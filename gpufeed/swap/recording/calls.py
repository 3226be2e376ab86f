"""Record a call of a library's function on an image of any form, and hand out what stands for its result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.swap.recording import images, tensors
from gpufeed.swap.recording.array_uses import may_give_array
from gpufeed.swap.recording.arrays import RecordedArray, real_array
from gpufeed.swap.recording.hooks import recording_in
from gpufeed.swap.recording.methods import NOT_RECORDABLE, frozen
from gpufeed.swap.recording.records import Record, Recording
from gpufeed.swap.recording.steps import Pixels, PixelSource

#: An image that is decoded already has to be copied, and sent. Only these steps save more than that costs.
_COSTLY_STEPS = ("resize", "convert", "hue", "blur", "convolve")
#: A larger one is first shrunk or cropped by its library.
_MOST_COPIED_PIXELS = 2**20
#: OpenCV leaves so little to gain that an array has to be this many times larger than other images.
_ARRAY_FACTOR = 4
TOO_SMALL = "Its images or its batches are so small that its own code makes them faster."


def record_of(thing: Any) -> Record | None:
    """The record behind an object of the user's code, while its pixels are still to be made."""
    if type(thing) is RecordedArray:
        return None if thing.record.is_made else thing.record
    return images.record_of_image(thing) if images.is_pillows(thing) else tensors.record_of_tensor(thing)


def handle_for(record: Record, info: dict[Any, Any] | None = None) -> Any:
    """What the user's code gets for `record`. `info` holds the tags of a Pillow image."""
    assert record.pixels is not None
    if record.form is Image.Image:
        return images.image_for(record, record.pixels, info or {})
    return RecordedArray(record) if record.form is np.ndarray else tensors.tensor_for(record)


def recorder(
    describe: Callable[..., Pixels],
    takes: tuple[type, ...],
    gives: type | None = None,
    shares: bool = False,
    keeps_tags: bool = True,
) -> Callable[..., Any]:
    """Make the intercept that records a function whose first argument is an image.

    Args:
        describe: Gets that image's Pixels and the other arguments, and gives the result's. It may raise Unrecordable.
        takes: The forms of image for which `describe` holds.
        gives: The form of the result, if it is not the image's own.
        shares: Whether the result may lie in the image's memory.
        keeps_tags: Whether a Pillow image passes its `info` on.
    """

    def intercept(recording: Recording, original: Callable[..., Any], image: Any, /, *given: Any, **named: Any) -> Any:
        after = described(recording, image, takes, lambda pixels: describe(pixels, *given, **named))
        gives_array = after is not None and (gives or after[0].form) is np.ndarray
        if after is None or (gives_array and not may_give_array()):
            return original(real_array(image), *given, **named)
        (record, pixels), given, named = after, frozen(given), frozen(named)
        result = record.then(pixels, gives or record.form, lambda real: original(real, *given, **named), shares)
        return handle_for(result, image.info if keeps_tags and record.form is Image.Image else None)

    return intercept


def described(
    recording: Recording, image: Any, takes: tuple[type, ...], describe: Callable[[Pixels], Pixels]
) -> tuple[Record, Pixels] | None:
    """The image's record and what a call makes of its pixels, or None if the library has to make that call."""
    record = record_of(image)
    if record is None and Image.Image in takes and images.is_pillows(image):
        record = images.take_file(recording, image)
    if record is None:
        before = _decoded_pixels(recording, image, takes)
    else:
        usable = record.recording is recording and record.may_go_on and issubclass(record.form, takes)
        before = record.pixels if usable else None
    if before is None:
        return None
    try:
        pixels = describe(before)
    except NOT_RECORDABLE:
        return None
    if record is None:
        kind = pixels.last_kind
        # OpenCV is as fast as our backends at all but writing floats, and picking the nearest pixels costs little.
        if kind[0] not in (("convert",) if type(image) is np.ndarray else _COSTLY_STEPS) or "nearest" in str(kind):
            return None
        record = _copied(recording, image, before)
    return record, pixels


def _decoded_pixels(recording: Recording, image: Any, takes: tuple[type, ...]) -> Pixels | None:
    """The start of a record for an ordinary image, array or tensor, with its values still left out."""
    kind, shape = type(image), tuple[int, ...]()
    if not issubclass(kind, takes):
        return None
    if images.is_pillows(image):
        if image.mode not in images.CHANNELS or "transparency" in image.info:
            return None
        axes, shape = "HWC", (image.height, image.width, images.CHANNELS[image.mode])
    elif kind is np.ndarray and image.dtype == np.uint8 and image.ndim in (2, 3):
        axes, shape = "HWC"[: image.ndim], (*image.shape, 1)[:3]
    elif _is_plain_tensor(image) and image.dtype == torch.uint8 and image.ndim == 3:
        axes, shape = "CHW", (*image.shape[1:], image.shape[0])
    else:
        return None
    height, width, channels = shape
    if height * width < recording.least_pixels * (_ARRAY_FACTOR if kind is np.ndarray else 1) or 0 in shape:
        recording.note(TOO_SMALL)
    elif channels in (1, 3) and height * width <= _MOST_COPIED_PIXELS:
        if kind is not Image.Image and images.is_pillows(image):
            with recording_in(None):
                image.load()
            if (image.height, image.width, images.CHANNELS.get(image.mode)) != shape:  # as a TIFF that is turned
                return None
        return Pixels.of(
            PixelSource("CHW" if axes == "CHW" and image.is_contiguous() else "HWC", height, width, channels), axes
        )
    return None


def _is_plain_tensor(image: Any) -> bool:
    kind = type(image)
    if tensors.is_recorded_tensor(image) or not issubclass(kind, torch.Tensor):
        return False
    known = kind is torch.Tensor or (kind.__name__, kind.__module__.partition(".")[0]) == ("Image", "torchvision")
    return known and image.is_cpu and image.layout == torch.strided


def _copied(recording: Recording, image: Any, pixels: Pixels) -> Record:
    """The record of a copy, as the user's code may go on to change the original."""
    source = pixels.source
    with recording_in(None):
        if images.is_pillows(image):
            values, info = np.asarray(image), image.info.copy()
            source.data = values

            def as_image(_: None) -> Image.Image:
                made = Image.fromarray(values)
                made.info = info
                return made

            return Record(recording, pixels, Image.Image, as_image)
        if type(image) is np.ndarray:
            source.data = copied = image.copy()
        else:
            copied = image.clone()
            source.data = copied.numpy() if source.layout == "CHW" else copied.numpy().transpose(1, 2, 0)
    return Record(recording, pixels, type(image), lambda _: copied)
