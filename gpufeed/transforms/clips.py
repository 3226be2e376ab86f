"""Transforms that choose a stretch of time. They only turn lengths and draws into starts or frame numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BeforeValidator, Field

from gpufeed.base.rng import Draws
from gpufeed.base.spec import no_flag
from gpufeed.errors import ConfigError
from gpufeed.transforms.arguments import Side
from gpufeed.transforms.base import Transform

Seconds = Annotated[float, Field(gt=0, le=3600), BeforeValidator(no_flag)]


class Frames(NamedTuple):
    """The (N, T) numbers of each video's frames, and how many of those are no repeats of its last one."""

    numbers: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Clip(Transform):
    """Base of the steps that cut sound or video in time. They lower to no primitive, as the column does the cutting."""

    needs = "time"

    def frames_of(self, counts: np.ndarray, draws: Draws) -> Frames:
        """The frames to take from videos that have `counts` of them."""
        raise NotImplementedError


@dataclass(frozen=True)
class Stretch(Clip):
    """Base of the clips that have a start and a duration."""

    seconds: Seconds | None = None
    frames: Side | None = None
    stride: Side = 1

    def _check(self) -> None:
        if (self.seconds is None) == (self.frames is None):
            raise ConfigError(f"{self.tag}: give either `seconds`, for sound, or `frames`, for video.")
        if self.frames is None and self.stride != 1:
            raise ConfigError(f"{self.tag}: `stride` is for the `frames` of a video. Remove it.", key="stride")

    def starts(self, lengths: np.ndarray, span: int, draws: Draws) -> np.ndarray:
        """Where a clip of `span` samples or frames starts in each of `lengths`. In a shorter one that is at 0."""
        raise NotImplementedError

    def frames_of(self, counts: np.ndarray, draws: Draws) -> Frames:
        if self.frames is None:
            raise ConfigError(f"{self.tag}: `seconds` is for sound. For video, give `frames`.", key="seconds")
        offsets = np.arange(self.frames) * self.stride
        return _within(self.starts(counts, int(offsets[-1]) + 1, draws)[:, None] + offsets, counts)


@dataclass(frozen=True)
class RandomClip(Stretch):
    """Take a stretch of time from a random place. Short sound ends in silence, and short video repeats its last frame.

    Args:
        seconds: The duration, for sound.
        frames: The number of frames, for video.
        stride: The distance between those frames.
    """

    random = True

    def starts(self, lengths: np.ndarray, span: int, draws: Draws) -> np.ndarray:
        return draws.integers(np.maximum(lengths - span, 0) + 1)


@dataclass(frozen=True)
class CenterClip(Stretch):
    """Take a stretch of time from the middle. Short sound ends in silence, and short video repeats its last frame.

    Args:
        seconds: The duration, for sound.
        frames: The number of frames, for video.
        stride: The distance between those frames.
    """

    def starts(self, lengths: np.ndarray, span: int, draws: Draws) -> np.ndarray:
        return np.maximum(lengths - span, 0) // 2


@dataclass(frozen=True)
class UniformClip(Clip):
    """Take frames that are spread evenly from the first to the last. A shorter video repeats its last frame.

    Args:
        frames: The number of frames.
    """

    frames: Side

    def frames_of(self, counts: np.ndarray, draws: Draws) -> Frames:
        lasts = np.maximum(counts, self.frames) - 1
        return _within(np.arange(self.frames) * lasts[:, None] // max(self.frames - 1, 1), counts)


def _within(numbers: np.ndarray, counts: np.ndarray) -> Frames:
    return Frames(np.minimum(numbers, counts[:, None] - 1), (numbers < counts[:, None]).sum(axis=1))
