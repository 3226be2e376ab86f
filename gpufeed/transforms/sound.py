"""Transforms of sound and its spectrograms, with torchaudio's names and arguments, and a draw for each sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from gpufeed.base.rng import Draws
from gpufeed.base.spec import no_flag
from gpufeed.errors import ConfigError
from gpufeed.transforms.arguments import Count, Degrees, NonNegative, Positive, Probability, Side
from gpufeed.transforms.base import Transform

#: One of torch's functions, or its name.
_Window = Annotated[
    Literal["hann_window", "hamming_window", "blackman_window", "bartlett_window", "kaiser_window"],
    BeforeValidator(lambda value: getattr(value, "__name__", value)),
]


@dataclass(frozen=True)
class RandomGain(Transform):
    """Make each sound louder or quieter. The result is not clipped.

    Args:
        decibels: The (lowest, highest) gain, or one number d for (-d, d).
    """

    decibels: Degrees = (-6.0, 6.0)
    needs = "sound"
    random = True

    def _check(self) -> None:
        if max(map(abs, self.decibels)) > 200:
            raise ConfigError("random_gain: `decibels` is past the limit of 200. Give less.", key="decibels")

    def factors(self, draws: Draws) -> np.ndarray:
        return 10 ** (draws.uniform(*self.decibels) / 20)


@dataclass(frozen=True)
class MelSpectrogram(Transform):
    """Turn N×C×T sound into N×C×`n_mels`×frames. `length` then counts frames.

    Args:
        sample_rate: The rate of the sound. It is the source's, so it need not be given.
        n_fft: The samples in a frame.
        win_length: The samples in the window. The default is `n_fft`.
        hop_length: The samples from one frame to the next. The default is half the window.
        f_min: The lowest frequency, in Hz.
        f_max: The highest frequency. The default is half the rate.
        pad: Zeros to add at both ends first.
        n_mels: The number of bands.
        window_fn: torch's `hann_window`, `hamming_window`, `blackman_window`, `bartlett_window` or `kaiser_window`.
        power: The exponent of the magnitudes: 1 for amplitude, or 2 for power.
        normalized: True or `window` to divide by the window's norm, or `frame_length` by the root of `n_fft`.
        wkwargs: More arguments of `window_fn`.
        center: Whether frames are centred on their times, for which each sound is extended at its own ends.
        pad_mode: How it is extended: `reflect`, `constant`, `replicate` or `circular`.
        onesided: Accepted as in torchaudio. It has no effect.
        norm: `slaney` to divide each band by its width.
        mel_scale: `htk` or `slaney`.
    """

    sample_rate: Annotated[int, Field(gt=0), BeforeValidator(no_flag)] | None = None
    n_fft: Annotated[int, Field(ge=2, le=2**16), BeforeValidator(no_flag)] = 400
    win_length: Side | None = None
    hop_length: Side | None = None
    f_min: NonNegative = 0.0
    f_max: Positive | None = None
    pad: Count = 0
    n_mels: Annotated[int, Field(gt=0, le=4096), BeforeValidator(no_flag)] = 128
    window_fn: _Window = "hann_window"
    power: Positive = 2.0
    normalized: bool | Literal["window", "frame_length"] = False
    wkwargs: Mapping[str, Any] | None = None
    center: bool = True
    pad_mode: Literal["reflect", "constant", "replicate", "circular"] = "reflect"
    onesided: bool | None = None
    norm: Literal["slaney"] | None = None
    mel_scale: Literal["htk", "slaney"] = "htk"
    needs = "sound"

    def _check(self) -> None:
        if (self.win_length or 0) > self.n_fft:
            raise ConfigError(
                f"mel_spectrogram: `win_length` is {self.win_length}, above `n_fft` of {self.n_fft}. Raise `n_fft`.",
                key="win_length",
            )

    @property
    def hop(self) -> int:
        return self.hop_length or max((self.win_length or self.n_fft) // 2, 1)

    @property
    def margin(self) -> int:
        """The samples that are added at each end."""
        return self.pad + self.center * (self.n_fft // 2)

    def frames(self, lengths: np.ndarray) -> np.ndarray:
        """How many frames sounds of these lengths give."""
        return np.maximum((lengths + 2 * self.margin - self.n_fft) // self.hop + 1, 0)


@dataclass(frozen=True)
class AmplitudeToDB(Transform):
    """Turn a spectrogram into decibels.

    Args:
        stype: `power` or `magnitude`, which is what the values are.
        top_db: How far a value may lie below the highest of its own sample. Lower ones are raised to that.
    """

    stype: Literal["power", "magnitude"] = "power"
    top_db: NonNegative | None = None
    tag = "amplitude_to_db"
    needs = "sound"


@dataclass(frozen=True)
class FrequencyMasking(Transform):
    """Set a random run of a spectrogram's bands to 0.

    Args:
        freq_mask_param: The run has fewer bands than this.
        iid_masks: Whether each channel draws its own. Each sample always does.
    """

    freq_mask_param: Count
    iid_masks: bool = False
    needs = "sound"
    random = True

    def runs(self, sizes: np.ndarray, channels: int, draws: Draws) -> np.ndarray:
        """Where the masks start and end, on axes of these `sizes`: (2, N, channels or 1)."""
        return _runs(np.full(len(sizes), self.freq_mask_param), sizes, channels if self.iid_masks else 1, draws)


@dataclass(frozen=True)
class TimeMasking(Transform):
    """Set a random run of a spectrogram's frames to 0, within each sample's `length`.

    Args:
        time_mask_param: The run has fewer frames than this.
        iid_masks: Whether each channel draws its own. Each sample always does.
        p: The largest share of a sample's frames that may be masked.
    """

    time_mask_param: Count
    iid_masks: bool = False
    p: Probability = 1.0
    needs = "sound"
    random = True

    def runs(self, sizes: np.ndarray, channels: int, draws: Draws) -> np.ndarray:
        """Where the masks start and end, on axes of these `sizes`: (2, N, channels or 1)."""
        most = np.full(len(sizes), self.time_mask_param)
        most = most if self.p == 1 else np.minimum(most, (sizes * self.p).astype(np.int64))
        return _runs(most, sizes, channels if self.iid_masks else 1, draws)


def _runs(most: np.ndarray, sizes: np.ndarray, count: int, draws: Draws) -> np.ndarray:
    widths = draws.uniform(0, most[:, None], count)
    starts = draws.uniform(0, sizes[:, None] - widths, count).astype(np.int64)
    return np.stack([starts, np.minimum(starts + widths.astype(np.int64), sizes[:, None])])
