"""Columns with a file for each sample, and how those of images and masks are read and decoded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.columns.base import Column, Kind, Loading, Opened, SampleSpec, Selection, name_mark
from gpufeed.columns.cached import CachedImages
from gpufeed.decoders.base import Pictures
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.files import Files, JoinedFiles
from gpufeed.io.headers import FORMAT, HEIGHT, LENGTH, ODD, ORIENTATION, WIDTH
from gpufeed.io.pictures import Decoding, check_size, decode_with_pillow
from gpufeed.primitives import Branch, Primitive, Window

_IMAGE_SPECS = {channels: SampleSpec(torch.uint8, (channels, None, None)) for channels in (1, 3)}


@dataclass(frozen=True, eq=False)
class FileColumn(Column):
    """A file for each sample. A subclass says how they are opened, and the plan's cache then stands in front."""

    files: Files = field()

    def __len__(self) -> int:
        return len(self.files)

    @property
    def form(self) -> object:
        return type(self), *(value for name, value in vars(self).items() if name != "files")

    def joined(self, pieces: Sequence[tuple[FileColumn, np.ndarray]]) -> Column:
        return replace(self, files=JoinedFiles([(column.files, rows) for column, rows in pieces]))

    def name(self, row: int) -> str:
        return self.files.name(row)

    def open(self, selection: Selection, loading: Loading) -> Opened:
        if loading.cache is None:
            return self.open_files(selection.rows, loading)
        return CachedImages(self.files, self.open_files, selection, loading)

    def open_files(self, rows: np.ndarray, loading: Loading) -> Opened:
        """As `open`, without a cache."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class PictureFiles(FileColumn):
    """Files that hold a picture each. Plain ones stay encoded until it is known which part of them is needed."""

    def parse(self, files: FileBatch, rows: np.ndarray) -> None:
        """Note in the batch's table which files are plain. All others go to `decode_odd`."""

    def decode_odd(self, data: bytearray, name: str) -> np.ndarray:
        """A file's upright (H, W, C) pixels, or a DataError."""
        raise NotImplementedError

    def open_files(self, rows: np.ndarray, loading: Loading) -> Opened:
        workspace, how = loading.workspace, self.decoding

        def name(place: int) -> str:
            return self.files.name(int(rows[place]))

        files, failures = self.files.read_batch(rows, how.judge, workspace)
        self.parse(files, rows)
        table, odd = files.table, files.table[:, FORMAT] == ODD
        sizes, orientations = table[:, HEIGHT : WIDTH + 1] * ~odd[:, None], np.where(odd, 1, table[:, ORIENTATION])
        if turned := orientations.max() > 1:
            sizes = np.where(orientations[:, None] >= 5, sizes[:, ::-1], sizes)
        for place in (sizes[:, 0] * sizes[:, 1] > how.max_pixels).nonzero()[0].tolist():
            try:
                check_size(int(sizes[place, 0]), int(sizes[place, 1]), name(place), how.max_pixels)
            except DataError as error:
                failures[place] = str(error)
        pixels: dict[int, np.ndarray] = {}
        stop = None
        if others := [place for place in odd.nonzero()[0].tolist() if place not in failures]:
            pixels, undecoded, stop = workspace.read_within(
                lambda place: self.decode_odd(files.content(place), name(place)), others, lambda one: one.nbytes
            )
            failures |= undecoded
        if failures:
            raise UnreadableSamples(reasons=failures)
        for place, decoded in pixels.items():
            sizes[place] = decoded.shape[:2]
        pictures = Pictures(files, sizes, orientations if turned else None, pixels, how, name)
        return OpenedPictures(pictures if stop is None else pictures.take(np.arange(stop)), loading)


class OpenedPictures(Opened):
    """Pictures for the plan's decoders."""

    def __init__(self, pictures: Pictures, loading: Loading) -> None:
        self._pictures, self._loading, self.sizes = pictures, loading, pictures.sizes
        self.weights = self.sizes[:, 0] * self.sizes[:, 1] * pictures.how.channels + pictures.files.table[:, LENGTH]
        for place, pixels in pictures.pixels.items():
            self.weights[place] = pixels.nbytes

    def load(self, part: slice, steps: list[Primitive], finishes: bool) -> tuple[ImageBatch, list[Primitive]]:
        """Each decoder in turn gets those pictures that the ones before it have left."""
        workspace, decoders, count = self._loading.workspace, self._loading.decoders, part.stop - part.start
        pictures = self._pictures if count == len(self.sizes) else self._pictures.take(np.arange(part.start, part.stop))
        # A decoder that gets only some may run the first step on them, if that is a window.
        tail = steps[1:] if steps and isinstance(steps[0], Window) else steps
        head, left = steps[: len(steps) - len(tail)], np.ones(count, bool)
        parts: list[tuple[np.ndarray, ImageBatch]] = []
        heads: list[Primitive] = []
        for decoder in decoders:
            places = (left & decoder.accepts(pictures)).nonzero()[0]
            if len(places) == count:
                result = decoder.run(pictures, steps, finishes, workspace)
            elif len(places):
                try:
                    result = decoder.run(pictures.take(places), [one.take(places) for one in head], False, workspace)
                except UnreadableSamples as error:
                    raise error.among(places.tolist()) from None
            else:
                continue
            if result is None:
                continue
            if len(places) == count and result.done is None:
                images, steps = result.images, result.steps
                break
            own = result.steps[: len(result.steps) - len(tail)] if len(places) == count else result.steps
            done = np.arange(len(places)) if result.done is None else result.done.nonzero()[0]
            chosen = np.zeros(count, bool)
            chosen[places[done]] = True
            if len(done):
                parts.append((places[done], result.images.take(done)))
                heads += [Branch(chosen, (step.take(done),)) for step in own]
            if not (left := left & ~chosen).any():
                images, steps = ImageBatch.merged(parts), heads + tail
                break
        for earlier in decoders[: decoders.index(decoder)]:
            earlier.others_succeeded(workspace.device)
        return images, steps


@dataclass(frozen=True, eq=False)
class ImageFiles(PictureFiles):
    """Encoded images."""

    decoding: Decoding = field(default_factory=Decoding)
    kind = "image"

    @property
    def spec(self) -> SampleSpec:
        return _IMAGE_SPECS[self.decoding.channels]

    def parse(self, files: FileBatch, rows: np.ndarray) -> None:
        files.parse_headers(self.decoding.exif, self.decoding.channels)

    def decode_odd(self, data: bytearray, name: str) -> np.ndarray:
        return decode_with_pillow(data, name, self.decoding)

    def mark(self, row: int) -> float:
        return name_mark(self.files.name(row))


@dataclass(frozen=True, eq=False)
class MaskFiles(PictureFiles):
    """Encoded masks of class indices. They arrive as int64, H×W."""

    #: From a file's bytes and name to (H, W) uint8 or int32, or a DataError. It must pickle.
    decode: Callable[[bytearray, str], np.ndarray]
    fill: int = 0
    decoding: Decoding = field(default=Decoding("gray"))
    kind = "mask"

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(torch.uint8, (None, None))

    def decode_odd(self, data: bytearray, name: str) -> np.ndarray:
        mask = self.decode(data, name)[:, :, None]
        return mask if 0 <= self.fill <= 255 else mask.astype(np.int32)


@dataclass(frozen=True, eq=False)
class Decoded(Column):
    """Images that somebody else has decoded, as (H, W, C) pixels of any sizes, and what messages call them."""

    pixels: list[np.ndarray]
    titles: Sequence[str] = ()
    kind: Kind = "image"

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def spec(self) -> SampleSpec:
        first = self.pixels[0]
        channels = () if self.kind == "mask" else first.shape[2:]
        return SampleSpec(getattr(torch, first.dtype.name), (*channels, None, None))

    def name(self, row: int) -> str:
        return self.titles[row] if self.titles else "an image"

    def open(self, selection: Selection, loading: Loading) -> Opened:
        rows = selection.rows.tolist()
        pixels = dict(enumerate(map(self.pixels.__getitem__, rows)))
        sizes = np.array([one.shape[:2] for one in pixels.values()], np.int64)
        files = FileBatch.empty(len(rows))
        return OpenedPictures(
            Pictures(files, sizes, None, pixels, self.decoding, lambda at: self.name(rows[at])), loading
        )
