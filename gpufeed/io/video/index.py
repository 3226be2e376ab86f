"""Find which frames a video has, in the order in which they are shown, and where decoding can start.

A frame is known by its packet's place in the file. Neither the header's count nor a frame rate is trusted.
"""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.video.container import check_size, damaged, import_av, video_stream
from gpufeed.io.video.extent import require_whole

#: Over 90 hours at 30 frames a second.
MAX_FRAMES = 10_000_000
#: In these, as in all codecs that have only keyframes, a packet holds one frame. In MPEG-4 a tiny one may hold none.
_ONE_FRAME_A_PACKET = {"h264", "hevc", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4", "ffv1"}
_EMPTY_MPEG4_BYTES = 19
#: No codec shows a frame further than this from its packet's place.
_MOST_REORDERED = 32
#: What is noted of each packet. `stamp` is the earlier of its times, by which FFmpeg seeks.
_PACKET = np.dtype([(name, "i8") for name in ("time", "stamp", "position", "size", "is_key", "is_hidden")])
_UNKNOWN = -(2**62)
#: A keyframe: its number, its packet's, and how that packet is found again.
KEY = np.dtype([(name, "i8") for name in ("frame", "packet", "stamp", "position", "size")])
#: The EXIF orientation, by the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class VideoIndex(NamedTuple):
    """What it takes to read any frames of one video."""

    #: Of the first frame as it is stored, and how that is turned upright, as in EXIF.
    height: int
    width: int
    orientation: int
    #: When each frame is shown, in seconds after the first, and then when the last one ends.
    times: np.ndarray
    #: How far the file may have rounded those times.
    rounding: float
    #: Each frame's packet, or None if its frames can only be counted off from the start.
    packets: np.ndarray | None
    #: Where decoding can start, as rows of KEY. The first is the start of the file.
    keys: np.ndarray
    #: How many frames the decoder holds back to put them in order.
    reorder_depth: int

    @property
    def upright_size(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation >= 5 else (self.height, self.width)

    @property
    def nbytes(self) -> int:
        return self.times.nbytes * 3 // 2 + self.keys.nbytes

    def between(self, start: float, end: float, name: str) -> range:
        """The frames that appear from `start` until before `end`, or if there is none, the one that is showing."""
        count = len(self.times) - 1
        if not 0 <= start < end:
            raise DataError(
                f"{name}: its row goes from {start:g} s to {end:g} s, which holds no time. Correct the row."
            )
        if start and start >= self.times[-1] - self.rounding:
            raise DataError(
                f"{name}: its row starts at {start:g} s, but the video ends at {self.times[-1]:g} s. "
                "Correct the row, and give its times in seconds."
            )
        first, stop = self.times[:count].searchsorted([start - self.rounding, end - self.rounding]).tolist()
        return range(first, stop) if first < stop else range(max(first - 1, 0), max(first, 1))


def read_index(file: IO[bytes], name: str, max_pixels: int) -> VideoIndex:
    """It reads all packets and decodes one frame. Where packets do not tell the frames, it decodes them all."""
    with video_stream(file, name, max_pixels) as stream:  # a header that is too large is refused before any decoding
        require_whole(file, name, stream.container.format.name)
    with video_stream(file, name, max_pixels, probes=True) as stream:
        decoder, tick = stream.codec_context, float(stream.time_base or 0)
        rate, reorder_depth = float(stream.guessed_rate or 25), decoder.reorder_depth
        noted = array("q")
        packets = _noted(packets_of(stream), noted, name)
        first = next(decoded(decoder, packets, name), None)
        if first is None:
            raise damaged(name, "no frame can be decoded")
        check_size(first.height, first.width, name, max_pixels)
        for _ in packets:
            pass
        table = np.frombuffer(noted, _PACKET)
        order = None if first.interlaced_frame else _order_by_times(table, decoder.codec, reorder_depth)
    if order is None:
        order = _order_by_decoding(file, name, max_pixels)
    is_known = order.min() >= 0 and len(np.unique(order)) == len(order)
    return VideoIndex(
        first.height,
        first.width,
        _orientation(first),
        _times(table["time"][order], tick, rate),
        min(tick / 2, 0.0005) + 1e-6,
        order.astype(np.int32) if is_known else None,
        _keys(table, order),
        reorder_depth,
    )


def packets_of(stream: Any) -> Iterator[Any]:
    """The packets from the next keyframe on. Those before it cannot be decoded."""
    filled = (packet for packet in stream.container.demux(stream) if packet.size)
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, filled)


def decoded(decoder: Any, packets: Iterator[Any], name: str) -> Iterator[Any]:
    """All frames of the packets, in the order in which they are shown. Each one's `pts` is its packet's place."""
    for place, packet in enumerate(itertools.chain(packets, [None])):
        if packet is not None:
            packet.pts = place
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise damaged(name, "a frame has errors")
            yield frame


def _noted(packets: Iterator[Any], noted: array[int], name: str) -> Iterator[Any]:
    """The packets, with a row of _PACKET added to `noted` for each."""
    for count, packet in enumerate(packets):
        if packet.is_corrupt:
            raise damaged(name, "a frame is incomplete")
        if count == MAX_FRAMES:
            raise DataError(
                f"{name}: it has more frames than the limit of {MAX_FRAMES:,}. Split it into several files."
            )
        time = _UNKNOWN if packet.pts is None else packet.pts
        stamp = time if packet.dts is None else packet.dts
        position = _UNKNOWN if packet.pos is None else packet.pos
        noted.extend((time, stamp, position, packet.size, packet.is_keyframe, packet.is_discard))
        yield packet


def _order_by_times(table: np.ndarray, codec: Any, reorder_depth: int) -> np.ndarray | None:
    """The packets of the frames that are shown, in that order, if their times are sure to tell it."""
    if not (codec.canonical_name in _ONE_FRAME_A_PACKET or codec.intra_only):
        return None
    if codec.canonical_name == "mpeg4" and table["size"].min() <= _EMPTY_MPEG4_BYTES:
        return None
    shown = np.flatnonzero(table["is_hidden"] == 0)  # an MP4's edit list hides the others
    ranks = table["time"][shown].argsort()
    times, moved = table["time"][shown[ranks]], int(np.abs(ranks - np.arange(len(ranks))).max())
    are_distinct = times[0] != _UNKNOWN and bool((np.diff(times) > 0).all())
    # Frames before the first keyframe lack what they refer to. And a copy out of an AVI has times for the wrong order.
    is_sure = (
        are_distinct and times[0] >= table["time"][0] and moved <= _MOST_REORDERED and (moved or not reorder_depth)
    )
    return shown[ranks] if is_sure else None


def _order_by_decoding(file: IO[bytes], name: str, max_pixels: int) -> np.ndarray:
    """The packet of each frame that a decoder gives, or -1 where it does not tell."""
    with video_stream(file, name, max_pixels, probes=True) as stream:
        frames = decoded(stream.codec_context, packets_of(stream), name)
        return np.fromiter((-1 if frame.pts is None else frame.pts for frame in frames), np.int64)


def _times(ticks: np.ndarray, tick: float, rate: float) -> np.ndarray:
    """The last frame lasts as long as the one before it. A stream without sound times is taken at its `rate`."""
    ticks = np.sort(ticks)
    if len(ticks) < 2 or ticks[0] == _UNKNOWN or not (np.diff(ticks) > 0).all():
        return np.arange(len(ticks) + 1) / rate
    return (np.append(ticks, 2 * ticks[-1] - ticks[-2]) - ticks[0]) * tick


def _keys(table: np.ndarray, order: np.ndarray) -> np.ndarray:
    shown = table[order]
    frames = np.flatnonzero((order > 0) & (shown["is_key"] != 0) & (shown["position"] >= 0))
    if (np.diff(shown["position"][frames]) <= 0).any():  # an edit list goes back, so a position is not one packet's
        frames = frames[:0]
    keys = np.zeros(1 + len(frames), KEY)
    keys["frame"][1:], keys["packet"][1:] = frames, order[frames]
    for name in ("stamp", "position", "size"):
        keys[name][1:] = shown[name][frames]
    return keys


def _orientation(frame: Any) -> int:
    """The nearest quarter turn, and the mirror, that its display matrix asks for."""
    side_data = import_av().sidedata.sidedata.SideDataContainer(frame)  # `frame.side_data` would keep the frame alive
    if (matrix := side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _ORIENTATIONS.get(tuple(np.sign(nearest).tolist()), 1)
