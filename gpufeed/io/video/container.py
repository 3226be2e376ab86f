"""Open one video file with FFmpeg, which may read nothing else, and word what is wrong with one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import IO, Any

from gpufeed.errors import ConfigError, DataError
from gpufeed.io import formats

#: Of one frame. It is twice what 8K has.
MAX_PIXELS = 2**26
#: FFmpeg tells a format by its content, and its playlists name other files and URLs. So it gets only the formats that
#: hold their own frames, and no protocol to open anything with.
_CONFINED = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,mxf,nut,ivf,gif,yuv4mpegpipe,h264,hevc,m4v,mpegvideo",
    "protocol_whitelist": "none",
}
_BUFFER_BYTES = 2**16


def import_av() -> Any:
    """PyAV, or an error that names the extra."""
    try:
        import av
    except ImportError as error:
        fix = 'Run `pip install av`, or in gpufeed\'s folder `pip install ".[video]"`.'
        raise ConfigError(f"Reading video needs PyAV ({error}). {fix}") from None
    return av


@contextlib.contextmanager
def video_stream(file: IO[bytes], name: str, max_pixels: int, probes: bool = False) -> Iterator[Any]:
    """The file's first video stream, from its start. An error of FFmpeg's inside the block becomes a DataError.

    FFmpeg learns some things about a stream by decoding its first frames, which it only does if it `probes`.
    """
    av, limit = import_av(), {"max_pixels": str(min(max_pixels, 2**31 - 1))}
    # Before version 19, PyAV refuses a file whose tags are not UTF-8, unless it gets this argument, which 19 dropped.
    any_tags = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    file.seek(0)
    try:
        container = av.open(
            file,
            "r",
            options=limit if probes else {"codec_whitelist": "none"},
            container_options=_CONFINED,
            buffer_size=_BUFFER_BYTES,
            **any_tags,
        )
    except (av.FFmpegError, OSError, ValueError):
        raise _not_a_video(file, name) from None
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((one for one in container.streams.video if not one.disposition & cover), None)
        if stream is None:
            raise DataError(f"{name}: it has no video stream. Remove it.")
        if (decoder := stream.codec_context) is None:
            raise DataError(f"{name}: PyAV has no decoder for its video stream. Convert it to H.264.")
        check_size(decoder.height, decoder.width, name, max_pixels)
        decoder.options, decoder.thread_count = limit, 1  # files are decoded side by side, which scales better
        try:
            yield stream
        except (av.FFmpegError, OSError) as error:
            raise damaged(name, error.strerror or error) from None


def check_size(height: int, width: int, name: str, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise DataError(
            f"{name}: its header declares frames of {width}×{height} pixels, above the limit of {max_pixels:,}. "
            "If the video is real, raise the source's `max_pixels`."
        )


def damaged(name: str, cause: object) -> DataError:
    return DataError(f"{name}: the video is damaged or cut short ({cause}). Restore it or delete it.")


def _not_a_video(file: IO[bytes], name: str) -> DataError:
    file.seek(0)
    if not (head := file.read(formats.SIGNATURE_BYTES)):
        return DataError(f"{name}: the file is empty. Restore it or delete it.")
    if (found := formats.identify(head)) is None:
        return DataError(f"{name}: not a video in any format that gpufeed reads. Convert it, restore it or remove it.")
    if found.name == "a video":
        return damaged(name, "its header cannot be read")
    return DataError(f"{name}: this is {found.name}, not a video. {found.fix}")
