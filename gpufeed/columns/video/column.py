"""Video files, which are opened in two steps: first their sizes and lengths, and then the frames of their clips."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import torch

from gpufeed.columns.base import Loading, SampleSpec, Selection, name_mark
from gpufeed.columns.files import FileColumn
from gpufeed.columns.video.cached import CachedVideos
from gpufeed.columns.video.streamed import StreamedVideos, Videos
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files, FilesThrough
from gpufeed.io.pictures import Decoding
from gpufeed.io.video.video import Indexes, Video
from gpufeed.transforms.clips import Clip

_SPEC = SampleSpec(torch.uint8, (3, None, None))


@dataclass(frozen=True)
class VideoDecoding(Decoding):
    """How files become frames. The caches are named by it."""

    #: Each FFmpeg may round in its own way.
    library: str = ""
    #: The clip, if it is the same in every epoch. A cache then holds only its frames.
    only: Clip | None = None


@dataclass(frozen=True, eq=False)
class VideoFiles(FileColumn):
    """To the image steps a video is one image, whose size is that of its upright frames."""

    decoding: VideoDecoding = field(default_factory=VideoDecoding)
    #: (N, 2) starts and ends in seconds, if the samples are not whole files.
    stretches: np.ndarray | None = field(default=None, compare=False)
    indexes: Indexes = field(default_factory=Indexes, compare=False)
    kind = "image"
    timed = True
    from_images = False

    @property
    def spec(self) -> SampleSpec:
        return _SPEC

    def stretch(self, row: int) -> tuple[float, float]:
        return (0, math.inf) if self.stretches is None else tuple(self.stretches[row].tolist())

    def video(self, row: int) -> Video:
        """One sample, or a DataError."""
        return Video.of(self.files, row, self.stretch(row), self.indexes, self.decoding.max_pixels)

    def open(self, selection: Selection, loading: Loading) -> Videos:
        if loading.cache is None:
            return StreamedVideos(self.video, selection.rows, loading.workspace)
        return CachedVideos(self.video, self._identified, self.decoding.only, selection, loading)

    def mark(self, row: int) -> float:
        return name_mark(self.files.name(row))

    @functools.cached_property
    def _identified(self) -> Files:
        return self.files if self.stretches is None else _Stretches(self.files, self.stretches)


class _Stretches(FilesThrough):
    """For the disk cache, to which two stretches of one file are two files."""

    def __init__(self, inner: Files, stretches: np.ndarray) -> None:
        super().__init__(inner)
        self._stretches = stretches

    def read(self, row: int) -> bytearray:
        return self.inner.read(row)

    def identity(self, row: int) -> bytes | None:
        whole = self.inner.identity(row)
        return whole and digest(whole, self._stretches[row].tolist())
