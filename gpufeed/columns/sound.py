"""The column of sound files, which loads a clip of each: from its cache, or by decoding no more than the clip."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gpufeed.base.devices import CPU
from gpufeed.base.workspace import Workspace
from gpufeed.columns.base import Loading, SampleSpec, Selection, name_mark
from gpufeed.columns.files import FileColumn
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.io.sound.file import SoundFile
from gpufeed.io.sound.resampling import read_resampled, resampled_length
from gpufeed.memory.cached_rows import CachedRows
from gpufeed.memory.packed import NUMBERS, Packed

#: The most values that one sample of a batch, or of a cache, may have.
MAX_VALUES = 2**28
#: The disk cache reads a sample whole. For a clip of a longer one than this, decoding is quicker.
_MOST_ON_DISK = 2**24
#: A 16-bit sample is a whole number of these.
_STEP = 2.0**-15


class Cut(NamedTuple):
    """A clip's number of samples, and a function from some samples' places and lengths to where their clips start."""

    span: int
    starts: Callable[[np.ndarray, np.ndarray], np.ndarray]


class Waves(NamedTuple):
    """(N, C, T) float32 on the device, which is zero past each sample's length."""

    values: torch.Tensor
    lengths: np.ndarray


class _Decoded(NamedTuple):
    """The (C, T) clip of one file, the file's own rate, and all its samples if the cache is to keep them."""

    clip: np.ndarray
    rate: int
    whole: np.ndarray | None


@dataclass(frozen=True, eq=False)
class SoundFiles(FileColumn):
    """A sound in each file. A cache keeps each whole, at our rate and a channel at a time."""

    rate: int
    channels: int
    #: If files of other rates are an error, the file whose rate counts. Otherwise they are resampled.
    model: str | None = None
    #: The versions of the libraries, on which the samples in the disk cache depend.
    decoded_by: str = ""
    kind = "sound"
    timed = True

    @property
    def spec(self) -> SampleSpec:
        return SampleSpec(torch.float32, (self.channels, None))

    @property
    def form(self) -> object:
        return SoundFiles, self.rate, self.channels, self.model is None

    def mark(self, row: int) -> float:
        return name_mark(self.files.name(row))

    def opened(self, row: int) -> contextlib.AbstractContextManager[SoundFile]:
        return SoundFile.opened(self.files.open(row), self.files.name(row))

    def stated_length(self, file: SoundFile) -> int:
        """The file's samples at our rate, by its header, which in an MP3 may be a guess."""
        if not file.has_length:
            file.measure()
        return resampled_length(file, self.rate)

    def kept_as(self, file: SoundFile) -> np.dtype:
        """int16 where that loses nothing, which it would once the samples are mixed or resampled."""
        unchanged = file.rate == self.rate and file.channels in (1, self.channels)
        return np.dtype(np.int16 if file.fits_int16 and unchanged else np.float32)

    def require_rate(self, row: int, rate: int) -> None:
        """No one file is at fault for mixed rates, so `on_error` does not cover them."""
        if self.model is not None and rate != self.rate:
            raise DataError(
                f"{self.name(row)} has a rate of {rate:,} Hz, and {self.model} one of {self.rate:,}. Give the source "
                "a `sample_rate`, to which all files are then resampled."
            )

    def require_within_limit(self, row: int, count: int) -> None:
        """`count` is how many of the file's samples a batch would hold."""
        if count * self.channels > MAX_VALUES:
            raise DataError(
                f"{self.name(row)}: its {count * self.channels:,} values are above the limit of {MAX_VALUES:,} for "
                "one sample. Start the transforms with `random_clip`."
            )

    def load_waves(self, selection: Selection, loading: Loading, cut: Cut | None) -> Waves:
        """Each sample's clip, or without a `cut` all of it. Long files are loaded a bounded piece at a time."""
        pieces = list(self._pieces(selection, loading, cut))
        if len(pieces) == 1:
            return pieces[0]
        longest = max(values.shape[-1] for values, _ in pieces)
        padded = [torch.nn.functional.pad(values, (0, longest - values.shape[-1])) for values, _ in pieces]
        return Waves(torch.cat(padded), np.concatenate([lengths for _, lengths in pieces]))

    def _pieces(self, selection: Selection, loading: Loading, cut: Cut | None) -> Iterator[Waves]:
        rows, keys, workspace, first = selection.rows, selection.keys, loading.workspace, 0
        while first < len(rows):
            cached = loading.cache and CachedRows(loading.cache, self.files, rows[first:], keys[first:], workspace)
            count = cached.count if cached else len(rows) - first
            clips: dict[int, np.ndarray] = {}
            missing = (cached.missing if cached else np.arange(count)).tolist()
            while missing:
                decode = functools.partial(self._decode, rows, loading, cut)
                decoded, failures, _ = workspace.read_within(decode, [first + at for at in missing], _held, waits=False)
                if failures:
                    raise UnreadableSamples(reasons=failures)
                for place, one in decoded.items():
                    self.require_rate(int(rows[place]), one.rate)
                    clips[place - first] = one.clip
                if cached:
                    _keep(cached, {place - first: one.whole for place, one in decoded.items()}, cut)
                missing = [place for place in missing if place not in clips]
                del decoded  # before more are read
            found = [(at, _clipped(samples, first + at, cut)) for at, samples in cached.found] if cached else []
            yield _assembled(clips, found, (count, self.channels), cut, workspace)
            first += count

    def _decode(self, rows: np.ndarray, loading: Loading, cut: Cut | None, place: int) -> _Decoded:
        with self.opened(int(rows[place])) as file:
            file.measure()
            length = resampled_length(file, self.rate)
            start = int(cut.starts(np.array([place]), np.array([length]))[0]) if cut else 0
            count = min(cut.span, length) if cut else length
            self.require_within_limit(int(rows[place]), count)
            dtype = self.kept_as(file)
            keeps = _would_keep(loading, length * self.channels, dtype, cut)
            values = np.empty((self.channels, length if keeps else count), np.float32)
            read_resampled(file, self.rate, 0 if keeps else start, values)
        if not keeps:
            return _Decoded(values, file.rate, None)
        clip = values[:, start : start + count].copy()
        whole = np.divide(values, _STEP, out=values).astype(dtype) if dtype == np.int16 else values
        return _Decoded(clip, file.rate, whole)


def _held(decoded: _Decoded) -> int:
    return 0 if decoded.whole is None else decoded.whole.nbytes


def _suits_disk(values: int, cut: Cut | None) -> bool:
    return cut is None or values <= _MOST_ON_DISK


def _would_keep(loading: Loading, values: int, dtype: np.dtype, cut: Cut | None) -> bool:
    """Whether a file of so many values is worth decoding whole."""
    if (cache := loading.cache) is None or values > MAX_VALUES:
        return False
    on_disk = cache.disk is not None and cache.disk.has_room and _suits_disk(values, cut)
    return on_disk or cache.has_room(values * dtype.itemsize)


def _keep(cached: CachedRows, wholes: dict[int, np.ndarray | None], cut: Cut | None) -> None:
    alike: dict[tuple[np.dtype, bool], dict[int, np.ndarray]] = {}
    for place, whole in wholes.items():
        if whole is not None:
            alike.setdefault((whole.dtype, _suits_disk(whole.size, cut)), {})[place] = whole
    for (_, on_disk), own in alike.items():
        flat = [whole.reshape(-1) for whole in own.values()]
        numbers = np.zeros((len(own), NUMBERS), np.int64)
        numbers[:, 0] = [whole.shape[1] for whole in own.values()]
        buffer = torch.from_numpy(np.concatenate(flat) if len(flat) > 1 else flat[0])
        cached.keep(np.array(list(own)), Packed.in_order(buffer, np.array(list(map(len, flat))), numbers), on_disk)


def _clipped(samples: Packed, places: np.ndarray, cut: Cut | None) -> Packed:
    """The offset and the length of each one's clip in its first channel. Its first number leads to the next channel."""
    lengths = samples.numbers[:, 0]
    if cut is None:
        return samples._replace(lengths=lengths)
    return samples._replace(offsets=samples.offsets + cut.starts(places, lengths), lengths=lengths.clip(max=cut.span))


def _assembled(
    clips: dict[int, np.ndarray],
    found: list[tuple[np.ndarray, Packed]],
    shape: tuple[int, int],
    cut: Cut | None,
    workspace: Workspace,
) -> Waves:
    """One tensor from the `clips` that are on the host, and those that were `found` in a cache."""
    lengths = np.zeros(shape[0], np.int64)
    lengths[list(clips)] = [clip.shape[1] for clip in clips.values()]
    for places, samples in found:
        lengths[places] = samples.lengths
    span = cut.span if cut else int(lengths.max())
    if workspace.device == CPU:  # where a copy of each is far quicker than an index for each value
        for places, samples in found:
            clips = clips | dict(zip(places.tolist(), _views(samples, shape[1]), strict=True))
        found = []
    out = (workspace.staging if clips else workspace.empty)(shape[0] * shape[1] * span, torch.float32).view(*shape, -1)
    if clips:
        rows = out.numpy()
        for place, clip in clips.items():
            scale = np.float32(_STEP if clip.dtype == np.int16 else 1)
            np.multiply(clip, scale, out=rows[place, :, : clip.shape[1]])
            rows[place, :, clip.shape[1] :] = 0
        out = workspace.send(out)
    for places, samples in found:
        _gather(samples, places, out, workspace)
    return Waves(out, lengths)


def _views(samples: Packed, channels: int) -> Iterator[np.ndarray]:
    buffers = [buffer.numpy() for buffer in samples.buffers]
    each = np.stack([samples.homes, samples.offsets, samples.lengths, samples.numbers[:, 0]], axis=1).tolist()
    for home, offset, length, stride in each:
        size = buffers[home].itemsize
        yield np.ndarray((channels, length), buffers[home].dtype, buffers[home], offset * size, (stride * size, size))


def _gather(samples: Packed, places: np.ndarray, out: torch.Tensor, workspace: Workspace) -> None:
    """Copy clips on the device into their `places`, with a few launches for each of the cache's buffers."""
    times = torch.arange(out.shape[2], device=out.device)
    for home in np.unique(samples.homes).tolist():
        own = samples.homes == home
        firsts = samples.offsets[own, None] + samples.numbers[own, :1] * np.arange(out.shape[1])
        table = workspace.send(torch.from_numpy(np.column_stack([places[own], samples.lengths[own], firsts])))
        lengths = table[:, 1, None, None]
        values = samples.buffers[home][table[:, 2:, None] + torch.minimum(times, lengths - 1)]
        values = values.float().mul_(_STEP) if values.dtype == torch.int16 else values
        out.index_copy_(0, table[:, 0], values.masked_fill_(times >= lengths, 0))
