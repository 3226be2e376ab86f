"""Decode all of a sound file, to find what a clip from any part of it would."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpufeed.columns.sound import SoundFiles
from gpufeed.errors import DataError
from gpufeed.io.sound.resampling import resampled_length
from gpufeed.tools.check.report import Finding

_BLOCK_FRAMES = 2**18


class Heard(NamedTuple):
    seconds: float
    rate: int
    #: Of the samples, so that a copy with other tags counts as the same.
    digest: int


def heard(column: SoundFiles, row: int, span: int | None) -> Heard:
    """Raises the DataError that the loader could meet with clips of `span` samples, which `on_error` covers."""
    digest, block = hashlib.blake2b(digest_size=8), np.empty((_BLOCK_FRAMES, 1), np.float32)
    with column.opened(row) as file:
        file.measure()
        length = resampled_length(file, column.rate)
        column.require_within_limit(row, min(length, span or length))
        for start in range(0, file.frames, _BLOCK_FRAMES):
            part = block[: file.frames - start]
            file.read(start, start + len(part), part)
            digest.update(part.data)
    return Heard(file.frames / file.rate, file.rate, int.from_bytes(digest.digest(), "little"))


def other_rates(column: SoundFiles, rows: np.ndarray, rates: np.ndarray) -> Iterator[Finding]:
    """The files whose rates stop a run, whatever `on_error` says. One that cannot be read has the rate 0."""
    for index in np.flatnonzero((rates != 0) & (rates != column.rate)).tolist():
        try:
            column.require_rate(int(rows[index]), int(rates[index]))
        except DataError as error:
            yield Finding("rate", str(error), True, index)
