"""Decode some frames of a video: the very ones that a decode from the start gives, for as little work as that takes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.video.container import damaged, import_av, video_stream
from gpufeed.io.video.index import VideoIndex, decoded, packets_of


def read_frames(
    file: IO[bytes], name: str, index: VideoIndex, numbers: np.ndarray, max_pixels: int
) -> Generator[np.ndarray, None, None]:
    """The (H, W, 3) RGB pixels of the frames with rising `numbers`, as stored, at the first frame's size."""
    converter, done = import_av().video.reformatter.VideoReformatter(), 0

    def pixels(frame: Any) -> np.ndarray:
        return converter.reformat(frame, index.width, index.height, "rgb24", threads=1).to_ndarray()

    if index.packets is not None:
        # Files call frames keyframes that are none, and seeks go astray. What is really wrong is said below.
        with contextlib.suppress(DataError), video_stream(file, name, max_pixels) as stream:
            stream.codec_context.reorder_depth = index.reorder_depth
            for key, run in _runs(index, numbers):
                for frame in _from_keyframe(stream, name, index, key, run):
                    yield pixels(frame)
                    done += 1
    if done < len(numbers):
        with video_stream(file, name, max_pixels, probes=True) as stream:
            for number, frame in enumerate(decoded(stream.codec_context, packets_of(stream), name)):
                if number == numbers[done]:
                    yield pixels(frame)
                    if (done := done + 1) == len(numbers):
                        return
        raise damaged(name, f"frame {numbers[done]:,} cannot be decoded")


def _runs(index: VideoIndex, numbers: np.ndarray) -> Iterator[tuple[np.void, np.ndarray]]:
    """The frames in runs, each with the keyframe that it starts from. The packets between two runs are not needed."""
    assert index.packets is not None
    keys = index.keys[index.keys["frame"].searchsorted(numbers, "right") - 1]
    reached = np.maximum.accumulate(index.packets[numbers])
    starts = 1 + np.flatnonzero(keys["packet"][1:] > reached[:-1] + 1)
    return zip(keys[[0, *starts]], np.split(numbers, starts), strict=True)


def _from_keyframe(stream: Any, name: str, index: VideoIndex, key: np.void, numbers: np.ndarray) -> Iterator[Any]:
    """The frames of one run, or a DataError as soon as the decoder gives anything but what the index foretells."""
    assert index.packets is not None
    decoder, first, wanted = stream.codec_context, int(key["packet"]), index.packets[numbers].tolist()
    # Only in H.264 is it certain that no frame needs one that is marked as no reference. H.265 marks them by layer.
    skips, needed = decoder.name == "h264", {first, *wanted}
    packets = _packets_from(stream, key) if first else packets_of(stream)
    has_started, done = not first, 0
    for place, packet in enumerate(itertools.chain(itertools.islice(packets, max(needed) + 1 - first), [None]), first):
        if packet is not None:
            packet.pts = place
            decoder.skip_frame = "NONREF" if skips and place not in needed else "DEFAULT"
        for frame in decoder.decode(packet):
            # In an open group, some frames are shown before the keyframe, and lack what they refer to.
            has_started = has_started or (frame.pts == first and frame.key_frame)
            if has_started and frame.is_corrupt:
                raise damaged(name, "a frame has errors")
            if has_started and frame.pts == wanted[done]:
                yield frame
                if (done := done + 1) == len(wanted):
                    return
    raise damaged(name, "a frame is missing")


def _packets_from(stream: Any, key: np.void) -> Iterator[Any]:
    """The packets from this keyframe's on, or none if the seek has missed it."""
    stream.container.seek(int(key["stamp"]), stream=stream)
    position, packets = int(key["position"]), packets_of(stream)
    packet = next((one for one in packets if one.pos is not None and one.pos >= position), None)
    is_found = packet is not None and (packet.pos, packet.size) == (position, key["size"])
    return itertools.chain([packet], packets) if is_found else iter(())
