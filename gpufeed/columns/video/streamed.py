"""What opened videos are, and how their clips are decoded without a cache."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence

import numpy as np

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.columns.base import Opened
from gpufeed.decoders.video import NextFrames, decode_frames
from gpufeed.errors import UnreadableSamples
from gpufeed.io.video.video import Video
from gpufeed.primitives import Primitive


class Videos(Opened):
    """Videos of which the sizes and lengths are known.

    A part of them loads as the frames of its clips, video after video, so the steps have a row for each frame.
    The `weights` are those of one frame.
    """

    #: How many frames each has, and the (N, T) sorted numbers of those to load.
    counts: np.ndarray
    numbers: np.ndarray

    def __init__(self, sizes: np.ndarray, counts: np.ndarray) -> None:
        self.sizes, self.counts, self.weights = sizes, counts, 3 * sizes[:, 0] * sizes[:, 1]
        self.numbers = np.zeros((len(counts), 1), np.int64)

    def cut(self, numbers: np.ndarray) -> Videos:
        """The same videos, of which these frames are loaded."""
        clips = copy.copy(self)
        clips.numbers = numbers
        return clips


class StreamedVideos(Videos):
    """Each clip is decoded from its file."""

    def __init__(self, video: Callable[[int], Video], rows: np.ndarray, workspace: Workspace) -> None:
        self._videos = list(open_videos(video, rows, np.arange(len(rows)), workspace).values())
        self._workspace = workspace
        sizes = np.array([one.index.upright_size for one in self._videos], np.int64)
        super().__init__(sizes, np.array([len(one.stretch) for one in self._videos], np.int64))

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        return decode_clips(self._videos[part], self.numbers[part], steps, self._workspace)


def open_videos(
    video: Callable[[int], Video], rows: np.ndarray, places: np.ndarray, workspace: Workspace
) -> dict[int, Video]:
    """The videos at some `places` among the rows, in that order."""
    found, failures, _ = workspace.read_within(lambda place: video(int(rows[place])), places.tolist(), lambda _: 0)
    if failures:
        raise UnreadableSamples(reasons=failures)
    return {place: found[place] for place in places.tolist()}


def decode_clips(
    videos: Sequence[Video], numbers: np.ndarray, steps: list[Primitive], workspace: Workspace
) -> tuple[ImageBatch, list[Primitive]]:
    """The frames with these (N, T) numbers, and those of the steps that they still need."""
    wanted = [NextFrames(one.index, one.frames(own), len(own)) for one, own in zip(videos, numbers, strict=True)]
    images, steps, failures = decode_frames(wanted, steps, workspace)
    if failures:
        raise UnreadableSamples(reasons=failures)
    return images, steps
