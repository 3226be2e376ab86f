"""Images that Pillow has opened, and that stay encoded until something looks at their pixels."""

from __future__ import annotations

import functools
import io
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from gpufeed.swap.lazy.hooks import this_thread
from gpufeed.swap.lazy.kept import file_key
from gpufeed.swap.lazy.run import LazyRun
from gpufeed.swap.lazy.values import Lazy, Original, Value, decoded, value_of
from gpufeed.swap.tracing.images import OpenerCall
from gpufeed.swap.values import TracedImage

#: How each format starts, and how a whole file ends. The usual damage is a cut, and Pillow should meet that at once.
_FORMATS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG": b"IEND\xaeB`\x82", b"RIFF": b""}
_CHANNELS = {"L": 1, "RGB": 3}
_ORIENTATION = 0x0112
#: What an opened file says without being decoded.
_HEADER = {"format", "format_description", "filename", "info", "palette", "has_transparency_data", "getbands"}
#: Pillow does these otherwise, or not at all, once an image has been decoded.
_NEED_THE_FILE = {"draft", "thumbnail", "verify", "save"}
_MEMBERS = frozenset(dir(Image.Image))


@functools.cache
def opened(channels: int) -> TracedImage:
    """With 0 channels, it has a mode that no step takes until it is converted."""
    return TracedImage(
        OpenerCall(0, "pillow", channels, False), "pillow", "HW" if channels == 1 else "HWC", channels, opened=True
    )


class LazyImage(Lazy, Image.Image):
    """It answers a few questions by itself. At any other, it turns into the image that Pillow would have given."""

    def __init__(self, value: Value, reopen: Callable[[], Any] | None = None) -> None:
        """`reopen` gives the file as Pillow opens it, if the pixels come from the cache."""
        object.__getattribute__(self, "__dict__").update(_value=value, _reopen=reopen)
        value.handle = weakref.ref(self)

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        value, reopen, run = own["_value"], own["_reopen"], this_thread.run
        header = None if value.call.inputs else value.source.header
        if name == "__class__":
            return Image.Image if header is None else type(header)
        if value.pending and run is not None:
            if name in ("convert", "resize", "copy"):
                return functools.partial(_method, self, name)
            if name in ("size", "width", "height") and (size := run.size(value)):
                return size[::-1] if name == "size" else size[name == "width"]
            if name == "mode":
                return {1: "L", 3: "RGB"}.get(value.traced.channels) or value.source.header.mode
            if header is not None and (name in _HEADER or (name == "getexif" and _exif_is_known(header))):
                return getattr(header, name)
            if name == "getbands" and value.traced.channels:
                return lambda: ("L",) if value.traced.channels == 1 else ("R", "G", "B")
            if name == "close" and value.users:
                return lambda: None
        if reopen and value.pending and (name in _NEED_THE_FILE or not (name in vars(header) or name in _MEMBERS)):
            value.call.compute = lambda: [reopen()]
        LazyImage._settle(self)
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        LazyImage._settle(self)
        setattr(self, name, value)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        """A file that has not been read by now cannot be read afterwards."""
        if (value := value_of(self)) is None or not (value.pending and value.users):
            LazyImage._settle(self)
            type(self).__exit__(self, *error)

    def _settle(self) -> None:
        if (value := value_of(self)) is not None:
            real = value.real()
            value.handle = None
            object.__setattr__(self, "__dict__", real.__dict__)
            object.__setattr__(self, "__class__", type(real))


def _method(image: Any, name: str, *given: Any, **named: Any) -> Any:
    value, run = value_of(image), this_thread.run
    if (
        value is not None
        and run is not None
        and (value.traced.channels or (name == "convert" and value.source.encoded))
    ):
        after = run.operation(value, f".{name}", given, named, lambda real, *a, **k: getattr(real, name)(*a, **k))
        if after is not None and after.traced.channels:
            return LazyImage(after)
    LazyImage._settle(image)
    return getattr(image, name)(*given, **named)


def _exif_is_known(header: Any) -> bool:
    """Pillow decodes a PNG to look for tags behind its pixels."""
    return header.format != "PNG" or not isinstance(header, ImageFile.ImageFile)


def open_image(run: LazyRun, original: Callable[..., Any], fp: Any, mode: str = "r", formats: Any = None) -> Any:
    """The file is read now, as it may be gone or be another by the time that it is decoded."""
    if mode != "r" or formats is not None or isinstance(fp, io.TextIOBase):
        return original(fp, mode, formats)
    name = os.fspath(fp) if isinstance(fp, str | bytes | os.PathLike) else ""
    fp = fp if name else _seekable(fp)
    run.opens()
    if run.kept is not None and (image := _through_cache(run, original, fp, name)) is not None:
        return image
    if not run.defers:
        return original(fp)
    try:
        if name:
            with open(name, "rb", buffering=0) as file:
                data = _read(file)
        else:
            data = _read(fp)
        header = original(io.BytesIO(data)) if data else None
    except Exception:  # Pillow words it
        header = None
    if header is None or header.format not in ("JPEG", "PNG", "WEBP") or getattr(header, "n_frames", 1) > 1:
        image = original(fp)
        run.note(f"Pillow decodes this {image.format} file. To have that taken over, use whole, plain JPEGs or PNGs.")
        return image
    header.filename = name
    source = Original(np.frombuffer(data, np.uint8), (header.height, header.width), header)
    return LazyImage(run.start(source, opened(_CHANNELS.get(header.mode, 0)), lambda: header))


def _seekable(file: Any) -> Any:
    """As Pillow takes a stream."""
    try:
        file.seek(0)
    except (AttributeError, io.UnsupportedOperation):
        return io.BytesIO(file.read())
    return file


def _read(file: Any) -> bytes:
    """Nothing, unless it is a whole file of one of the formats."""
    head = file.read(4)
    end = next((end for start, end in _FORMATS.items() if head.startswith(start)), None)
    file.seek(0)
    return data if end is not None and (data := file.read()).endswith(end) else b""


def _through_cache(run: LazyRun, original: Callable[..., Any], fp: Any, name: Any) -> LazyImage | None:
    """None for a file that is not kept: it has several frames, cannot be decoded, or finds no room."""
    assert run.kept is not None
    on_disk = type(fp) is io.BufferedReader and type(fp.raw) is io.FileIO and isinstance(fp.name, str)
    content = b"" if name or on_disk else fp.read()
    path = name or (fp.name if on_disk else "")

    def reopen() -> Any:
        return original(path or io.BytesIO(content))

    def decode() -> tuple[Any, bytes]:
        with reopen() as image:
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a phone's photo, with its preview
                raise ValueError
            pixels = image.tobytes()
            return (image.mode, image.size, image.format, image.info, image.palette), pixels

    if (found := run.kept.get(file_key("pillow", path, content), decode)) is None:
        return None
    (mode, size, kind, info, palette), pixels = found

    def described(image: Any) -> Any:
        image.format, image.filename, image.info = kind, name, info
        if palette is not None:
            image.putpalette(palette.tobytes(), palette.mode)
        return image

    channels = _CHANNELS.get(mode, 0)
    values = np.frombuffer(pixels, np.uint8).reshape(size[1], size[0] if channels else 1, -1)
    source = Original(values, size[::-1], described(Image.new(mode, (0, 0))))
    traced = decoded("pillow", "HW" if channels == 1 else "HWC", channels)
    return LazyImage(run.start(source, traced, lambda: described(Image.frombytes(mode, size, pixels))), reopen)


def _is_upright(image: Any) -> bool:
    value = value_of(image)
    if value is None or not value.pending or value.traced.steps or (header := value.source.header) is None:
        return False
    if not _exif_is_known(header):
        data: Any = value.source.data.base
        return not any(sign in data for sign in (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp", b"zTXt"))
    return header.getexif().get(_ORIENTATION, 1) == 1


def exif_transpose(run: LazyRun, original: Callable[..., Any], image: Any, **named: Any) -> Any:
    if named or not _is_upright(image):
        return original(image, **named)
    value: Any = value_of(image)
    return LazyImage(run.call(lambda real: [original(real)], [value], [value.traced])[0])


def decode_example(
    run: LazyRun, original: Callable[..., Any], feature: Any, example: Any, *given: Any, **named: Any
) -> Any:
    """Hugging Face's `Image` column opens the file, decodes it, turns it upright, and converts it to its `mode`."""
    data, path = (example.get("bytes"), example.get("path")) if type(example) is dict else (None, None)
    if feature.decode and (data is not None or (isinstance(path, str) and os.path.isfile(path))):
        image = Image.open(str(path) if data is None else io.BytesIO(data))
        if _is_upright(image):
            return image.convert(feature.mode) if feature.mode and feature.mode != image.mode else image
    return original(feature, example, *given, **named)
