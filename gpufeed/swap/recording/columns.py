"""Columns over the block of bytes that has come with a recorded batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Column, ImageFiles, Loading, Opened, Selection
from gpufeed.columns.base import SampleSpec
from gpufeed.columns.cached import CachedImages
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.files import Files, Judge
from gpufeed.io.headers import ADDRESS, LENGTH
from gpufeed.io.pictures import Decoding
from gpufeed.primitives import Primitive
from gpufeed.swap.recording.packing import SourceGroup

#: Each opener has applied its own limit on a file's pixels by now.
_DECODINGS = {
    channels: Decoding(mode, exif=False, max_pixels=2**32, as_pillow=True)  # type: ignore[arg-type]
    for channels, mode in ((1, "gray"), (3, "rgb"))
}


class _InBlock(Files):
    """A group's sources, as files that have been read already."""

    def __init__(self, group: SourceGroup, block: np.ndarray) -> None:
        self.group, self.block = group, block

    def __len__(self) -> int:
        return len(self.group.places)

    def name(self, row: int) -> str:
        return self.group.names.split("\0")[row] or "an image that the dataset has opened"

    def read(self, row: int) -> bytearray:
        return bytearray(self.block[self.group.bounds[row] : self.group.bounds[row + 1]].data)

    def read_batch(self, rows: np.ndarray, judge: Judge, workspace: Workspace) -> tuple[FileBatch, dict[int, str]]:
        """Point a FileBatch at the rows' bytes in the block, without copying them."""
        batch, starts = FileBatch.empty(len(rows)), self.group.bounds[rows]
        batch.buffer = self.block
        batch.table[:, ADDRESS] = self.block.ctypes.data + starts
        batch.table[:, LENGTH] = self.group.bounds[rows + 1] - starts
        return batch, {}


@dataclass(frozen=True, eq=False)
class SourceColumn(Column):
    """The column of a group's JPEGs or decoded pixels. `cache_rows` has each one's row in the cache, if any."""

    files: _InBlock = field()
    cache_rows: np.ndarray | None = None
    kind = "image"

    @classmethod
    def of(cls, group: SourceGroup, block: np.ndarray, cache_rows: np.ndarray | None = None) -> SourceColumn:
        return cls(_InBlock(group, block), cache_rows)

    @property
    def decoding(self) -> Decoding:  # type: ignore[override]
        return _DECODINGS[self.files.group.channels]

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(torch.uint8, (self.files.group.channels, None, None))

    def name(self, row: int) -> str:
        return self.files.name(row)

    def open(self, selection: Selection, loading: Loading) -> Opened:
        if self.cache_rows is None:
            return self._open(selection.rows, loading)
        return CachedImages(self.files, self._open, selection._replace(keys=self.cache_rows[selection.rows]), loading)

    def _open(self, rows: np.ndarray, loading: Loading) -> Opened:
        if self.files.group.layout == "jpeg":
            return ImageFiles(self.files, self.decoding).open_files(rows, loading)
        return _OpenedPixels(self.files, rows, loading.workspace)


class _OpenedPixels(Opened):
    """Loads sources that are decoded already.

    On the CPU they are read where they lie, and any other device gets them in one copy.
    """

    def __init__(self, files: _InBlock, rows: np.ndarray, workspace: Workspace) -> None:
        self._files, self._rows, self._workspace, self.sizes = files, rows, workspace, files.group.sizes[rows]
        self.weights = self.sizes[:, 0] * self.sizes[:, 1] * files.group.channels

    def load(self, part: slice, steps: Sequence[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        """The pixels of some samples on the device, and the steps, all of which are still to be run."""
        group, rows = self._files.group, self._rows[part]
        first, end = rows[0], rows[-1] + 1
        values = torch.from_numpy(self._files.block[group.bounds[first] : group.bounds[end]])
        images = ImageBatch.packed(
            self._workspace.send(values), group.sizes[first:end], group.channels, group.layout == "HWC"
        )
        return images.take(rows - first), list(steps)
