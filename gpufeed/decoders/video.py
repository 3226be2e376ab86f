"""Decode frames of several videos side by side, into one batch of images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.base import Pictures
from gpufeed.decoders.host import HostDecoder, Regions
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.pictures import Decoding
from gpufeed.io.video.index import VideoIndex
from gpufeed.primitives import Primitive


@dataclass(frozen=True, eq=False)
class NextFrames:
    """The next `count` of a video's `frames`."""

    index: VideoIndex
    frames: Iterator[np.ndarray]
    count: int


class DecodedFrames(NamedTuple):
    """Upright frames on the device, video after video, and the steps that they still need."""

    images: ImageBatch
    steps: list[Primitive]
    #: By a video's place, why it cannot be decoded. Its pixels then mean nothing.
    failures: dict[int, str]


def decode_frames(wanted: Sequence[NextFrames], steps: list[Primitive], workspace: Workspace) -> DecodedFrames:
    """The `steps` have a row for each frame. Only the part of a frame that the first one reads goes to the device."""
    counts = [one.count for one in wanted]
    sizes = np.repeat([one.index.upright_size for one in wanted], counts, axis=0).astype(np.int64)
    orientations = np.repeat([one.index.orientation for one in wanted], counts)
    pictures = Pictures(FileBatch.empty(len(sizes)), sizes, orientations, {}, Decoding(), "frame {}".format)
    decoder = _FrameDecoder(wanted, {})
    images, steps, _ = decoder.run(pictures, steps, False, workspace)
    return DecodedFrames(images, steps, decoder.failures)


@dataclass(frozen=True)
class _FrameDecoder(HostDecoder):
    """For one batch. Each video takes one of the host's threads."""

    wanted: Sequence[NextFrames]
    failures: dict[int, str]

    def decode(self, pictures: Pictures, regions: Regions, out: ImageBatch, workspace: Workspace) -> None:
        values, firsts = out.buffers[0].numpy(), np.cumsum([0, *(one.count for one in self.wanted)]).tolist()
        rows = np.column_stack([out.offsets, regions.rectangles]).tolist()

        def decode_one(place: int) -> None:
            for start, top, left, height, width in rows[firsts[place] : firsts[place + 1]]:
                target = values[start : start + height * width * 3].reshape(height, width, 3)
                target[...] = next(self.wanted[place].frames)[top : top + height, left : left + width]

        read = workspace.read_within(decode_one, range(len(self.wanted)), lambda _: 0, waits=False)
        self.failures.update(read.failures)
