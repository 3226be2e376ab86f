"""Bring a stretch of a sound file to another rate, with the same bits whichever stretch is asked for.

soxr filters in blocks, so its rounding depends on where it started. It therefore always starts at the same place: at
the beginning of the file, or in a long one just before the last full half minute. What lies between there and the
stretch cannot reach the result, so zeros stand in for it, and it is not decoded.
"""

from __future__ import annotations

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.sound.file import SoundFile, libraries

#: The most by which resampling may multiply or divide a rate.
MAX_FACTOR = 256
_SEGMENT_SECONDS = 30
#: How far soxr's blocks reach, in samples of the lower rate.
_REACH = 3072


def resampled_length(file: SoundFile, rate: int) -> int:
    """The samples that soxr makes of the whole file."""
    if max(rate, file.rate) > MAX_FACTOR * min(rate, file.rate):
        raise DataError(
            f"{file.name}: its rate of {file.rate:,} Hz differs from {rate:,} by more than the limit of a factor of "
            f"{MAX_FACTOR}. Remove it, or correct `sample_rate`."
        )
    return max(int(file.frames / (file.rate / rate) + 0.5), 1)


def read_resampled(file: SoundFile, rate: int, start: int, out: np.ndarray) -> None:
    """Fill the (channels, samples) `out` with the file at `rate`, from its sample `start` at that rate."""
    channels, stop = out.shape[0], start + out.shape[1]
    if rate == file.rate:
        file.read(start, stop, out.T)
        return
    reach, segment = _REACH * file.rate // min(rate, file.rate), _SEGMENT_SECONDS * rate
    # The frames that one segment has decoded for the next, and the first frame after them.
    overlap, decoded = np.empty((0, channels), np.float32), 0
    for number in range(start // segment, (stop - 1) // segment + 1):
        first, last = max(start, number * segment), min(stop, (number + 1) * segment)
        # Whole seconds are a whole number of samples at both rates.
        origin = max(number * _SEGMENT_SECONDS - reach // file.rate - 1, 0)
        low, high = max(first * file.rate // rate - reach, 0), min(last * file.rate // rate + reach, file.frames)
        frames = np.zeros((high - origin * file.rate, channels), np.float32)
        wanted, known = frames[low - origin * file.rate :], max(decoded - low, 0)
        wanted[:known] = overlap[len(overlap) - known :]
        file.read(low + known, high, wanted[known:])
        overlap, decoded = wanted, high
        made = libraries()[1].resample(frames, file.rate, rate)[first - origin * rate : last - origin * rate]
        place = out[:, first - start : last - start]
        place[:, : len(made)], place[:, len(made) :] = made.T, 0
