"""Pillow images whose pixels are still to be made.

Such an image is of Pillow's own class, with its size, mode and tags. It only lacks the attribute that holds the pixels.
While the hooks are in place, whatever asks for that attribute makes them, on any thread.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageFile, JpegImagePlugin, TiffTags

from gpufeed.base import private
from gpufeed.io.file_batch import LARGEST_BYTES
from gpufeed.swap.recording.hooks import recording_in
from gpufeed.swap.recording.jpeg import jpeg_source
from gpufeed.swap.recording.kept import is_worth_keeping
from gpufeed.swap.recording.records import Record, Recording
from gpufeed.swap.recording.steps import Pixels, PixelSource

CHANNELS = {"L": 1, "RGB": 3}
_ORIENTATION = 0x0112
_CORE, _RECORD, _TILE = private.pillows_core_name(), "_gpufeed_record", "_gpufeed_tile"


class _MakesPixels:
    """A descriptor that makes a recorded image's pixels when they are asked for.

    It lies on Pillow's class, where Python looks only for an image that lacks the attribute.
    """

    def __get__(self, image: Any, kind: type | None = None) -> Any:
        if image is None:
            return self
        make_image(image)
        if _CORE not in vars(image):
            raise AttributeError(_CORE)
        return vars(image)[_CORE]


MISSING_PIXELS = Image.Image, _CORE, _MakesPixels()


def record_of_image(image: Any) -> Record | None:
    """A Pillow image's record, while its pixels are still to be made."""
    own = vars(image)
    return None if _CORE in own else own.get(_RECORD)


def image_for(record: Record, like: Pixels, info: dict[Any, Any]) -> Image.Image:
    """A new image that stands for `record`."""
    image = Image.Image()
    image.info = {key: value.copy() if type(value) is list else value for key, value in info.items()}
    private.describe_image(image, "L" if like.channels == 1 else "RGB", (like.width, like.height))
    stand_for(image, record)
    return image


def stand_for(image: Any, record: Record) -> None:
    """Tie an image to a record, and take its pixels away."""
    own, record.handle = vars(image), weakref.ref(image)
    own[_RECORD] = record
    own.pop(_CORE, None)


def make_image(image: Any) -> None:
    """Make a recorded image's pixels, which turns it into an ordinary image."""
    own = vars(image)
    if (record := own.get(_RECORD)) is not None:
        with record.recording.lock:
            if _CORE not in own:
                real = record.value()
                if not record.stays_ours:
                    image.readonly = real.readonly
                own[_CORE] = real.im.copy() if record.stays_ours else real.im
                with recording_in(None):
                    Image.Image.load(image)  # which gives the pixels their palette
            record.handle = None
            own.pop(_RECORD, None)
            own.pop(_TILE, None)


def leave_encoded(image: Any) -> None:
    """Turn a JPEG that was only opened into the file that it was, which Pillow decodes if anybody looks at it."""
    own = vars(image)
    if (record := record_of_image(image)) and _TILE in own and record.parent is None and record.pixels:
        own[_CORE], record.handle = None, None
        image.tile, image.fp = own.pop(_TILE), io.BytesIO(record.pixels.source.data)
        del own[_RECORD]


def is_pillows(image: Any) -> bool:
    """Whether it is an image of one of Pillow's own classes."""
    kind = type(image)
    return kind is Image.Image or (issubclass(kind, ImageFile.ImageFile) and kind.__module__.startswith("PIL."))


def take_file(recording: Recording, image: Any) -> Record | None:
    """Give an opened file a record in place of decoding it, if it is an intact JPEG or the cache has it.

    Any other file is left to Pillow, so that its errors come at the moment at which they always do.
    """
    if type(image) is Image.Image or vars(image).get(_CORE, image) is not None or image.fp is None:
        return None
    kept, is_jpeg = recording.kept, type(image) is JpegImagePlugin.JpegImageFile
    keeps = kept is not None and kept.wants(*bytes_of(image)) and _loads_only_pixels(image)
    large = image.width * image.height >= recording.least_pixels
    # `draft` asks for another scale or mode, and `seek` for another frame.
    as_opened = image.decoderconfig in ((), (1, 0)) and (image.format == "MPO" or getattr(image, "n_frames", 1) == 1)
    if not (keeps or (is_jpeg and large)) or not as_opened or image.tell() or not (data := _content(image.fp)):
        return None
    name = os.fsdecode(image.filename)
    source = jpeg_source(recording, data, name) if is_jpeg and not (keeps and kept.decodes_all) else None  # type: ignore[union-attr]
    if source and (source.width, source.height, source.channels) == (*image.size, CHANNELS.get(image.mode)):
        record = Record(recording, Pixels.of(source), Image.Image, functools.partial(_decoded, recording, data, name))
        vars(image)[_TILE] = image.tile
    elif keeps and (found := _kept_pixels(recording, data, name)) and found[0][:2] == (image.mode, image.size):
        (mode, size, image.info, text), values = found
        private.give_text(image, text)
        pixels = None
        if large and mode in CHANNELS and "transparency" not in image.info:
            array, key = values.reshape(size[1], size[0], -1), xxhash.xxh3_128_digest(data)
            pixels = Pixels.of(PixelSource("HWC", *array.shape, array, name, key))
        record = Record(recording, pixels, Image.Image, lambda _: Image.frombytes(mode, size, values))
    else:
        return None
    private.mark_as_loaded(image)
    stand_for(image, record)
    return record


def _loads_only_pixels(image: Any) -> bool:
    """Whether loading an opened file gives it nothing but the pixels and the `info` that a cache keeps."""
    if image.mode in ("P", "PA") and image.format != "PNG":  # it may find its palette only as it is decoded
        return False
    if image.format != "TIFF":
        return True
    try:  # loading reads a TIFF's tags, turns it, and takes the turn out of them
        tags = image.getexif()
    except Exception:
        return False
    return tags.get(_ORIENTATION, 1) == 1 and not any(group in tags for group in TiffTags.TAGS_V2_GROUPS)


def bytes_of(image: Any) -> tuple[int, int]:
    """What an opened file takes once it is decoded, and as it is stored if it is not compressed."""
    decoded = image.width * image.height * len(image.getbands())
    return decoded, decoded if any(tile[0] == "raw" for tile in image.tile) else 0


def _content(file: Any) -> bytes:
    """All of an open file, or nothing if it is huge or gives trouble."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        place = file.tell()
        try:
            file.seek(0, os.SEEK_END)
            if file.tell() <= LARGEST_BYTES:
                file.seek(0)
                return bytes(file.read())
        finally:
            file.seek(place)
    return b""


def _loaded(data: bytes) -> Image.Image:
    with recording_in(None):
        image = Image.open(io.BytesIO(data))
        image.load()
    return image


def _decoded(recording: Recording, data: bytes, name: str, _: None) -> Image.Image:
    """Decode a JPEG whose pixels are needed after all, or take them from the cache."""
    if recording.kept is None or (found := _kept_pixels(recording, data, name)) is None:
        return _loaded(data)
    (mode, size, *_rest), values = found
    return Image.frombytes(mode, size, values)


def _kept_pixels(recording: Recording, data: bytes, name: str) -> tuple[Any, np.ndarray] | None:
    """A file's description and pixels from the cache, which decodes and keeps them if it has room."""

    def decode() -> tuple[Any, bytes]:
        image = _loaded(data)
        return (image.mode, image.size, image.info, getattr(image, "text", None)), image.tobytes()

    assert recording.kept is not None
    found = recording.kept.by_content(f"pillow {Image.__version__}", data, name, decode)
    recording.has_kept |= found is not None
    return found


def open_image(recording: Recording, original: Callable[..., Any], file: Any, *given: Any, **named: Any) -> Any:
    """The intercept for `Image.open`. With `cache`, it opens a kept copy of the file's bytes."""
    is_path = isinstance(file, str | bytes | os.PathLike)
    is_on_disk = type(file) is io.BufferedReader and type(file.raw) is io.FileIO and isinstance(file.name, str)
    if (kept := recording.kept) is None or given or named or not (is_path or (is_on_disk and _is_at_its_path(file))):
        image = original(file, *given, **named)
        if recording.notes is not None:
            recording.opens |= not recording.least_pixels or is_worth_keeping(*bytes_of(image))
        return image
    if (found := kept.find("bytes", path := file if is_path else file.name)) is None:
        stamp, image = kept.stamp(path), original(file)
        if kept.has_room and kept.wants(*bytes_of(image)) and (data := _content(image.fp)):
            recording.has_kept |= kept.add("bytes", path, None, data, stamp)
        return image
    recording.has_kept = True
    image = original(io.BytesIO(found[1].data))
    image.filename = os.fspath(path) if is_path else ""
    return image


def _is_at_its_path(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))
    return False
