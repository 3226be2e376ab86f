"""Mel spectrograms of a batch of sounds that differ in length, each as if it were alone."""

from __future__ import annotations

import math

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.transforms.sound import MelSpectrogram

#: Slaney's scale is linear up to this frequency, and logarithmic above, with these steps for each mel.
_KNEE_HZ, _LINEAR_STEP, _LOG_STEP = 1000.0, 200 / 3, math.log(6.4) / 27


def window(step: MelSpectrogram) -> torch.Tensor:
    """The weights of a frame's `n_fft` samples, with any normalisation in them."""
    size = step.win_length or step.n_fft
    weights = getattr(torch, step.window_fn)(size, **(step.wkwargs or {}), dtype=torch.float32, device=devices.CPU)
    if step.normalized:
        weights /= math.sqrt(step.n_fft) if step.normalized == "frame_length" else weights.square().sum().sqrt()
    before = (step.n_fft - size) // 2
    return torch.nn.functional.pad(weights, (before, step.n_fft - size - before))


def filters(step: MelSpectrogram, rate: int) -> torch.Tensor:
    """(bands, frequencies): a triangle for each band, which reaches from one neighbour's peak to the other's."""
    low, high = (_to_mel(hertz, step.mel_scale) for hertz in (step.f_min, step.f_max or rate // 2))
    peaks = _to_hertz(_spaced(low, high, step.n_mels + 2), step.mel_scale)[:, None]
    below, peak, above = peaks[:-2], peaks[1:-1], peaks[2:]
    hertz = _spaced(0, rate // 2, step.n_fft // 2 + 1)
    triangles = torch.minimum((hertz - below) / (peak - below), (above - hertz) / (above - peak)).clamp_(min=0)
    return triangles * (2 / (above - below)) if step.norm else triangles


def _spaced(first: float, last: float, count: int) -> torch.Tensor:
    return torch.linspace(first, last, count, dtype=torch.float32, device=devices.CPU)


def _to_mel(hertz: float, scale: str) -> float:
    if scale == "htk":
        return 2595 * math.log10(1 + hertz / 700)
    return min(hertz, _KNEE_HZ) / _LINEAR_STEP + math.log(max(hertz / _KNEE_HZ, 1)) / _LOG_STEP


def _to_hertz(mels: torch.Tensor, scale: str) -> torch.Tensor:
    if scale == "htk":
        return 700 * (10 ** (mels / 2595) - 1)
    above = mels - _KNEE_HZ / _LINEAR_STEP
    return torch.where(above < 0, mels * _LINEAR_STEP, _KNEE_HZ * (above * _LOG_STEP).exp())


def spectrogram(
    step: MelSpectrogram, waves: torch.Tensor, sizes: np.ndarray, weights: torch.Tensor, bands: torch.Tensor
) -> torch.Tensor:
    """(N, C, bands, frames), from (N, C, T) `waves` that are zero past their `sizes`, a `window` and `filters`."""
    frames = _extended(step, waves, sizes).unfold(-1, step.n_fft, step.hop) * weights
    squares = torch.view_as_real(torch.fft.rfft(frames)).square_()
    del frames
    powers = squares[..., 0] + squares[..., 1]  # `abs` takes a root, at several times the cost
    return bands @ (powers if step.power == 2 else powers.pow_(step.power / 2)).mT


def _extended(step: MelSpectrogram, waves: torch.Tensor, sizes: np.ndarray) -> torch.Tensor:
    """Each sound with the step's margins at its own two ends, in a batch that has room for one frame at least."""
    margin, half = step.margin, step.margin - step.pad
    out = torch.nn.functional.pad(waves, (margin, max(margin, step.n_fft - margin - waves.shape[-1])))
    if not half or step.pad_mode == "constant":
        return out
    ends = sizes[:, None] + 2 * step.pad
    outside = np.concatenate([np.broadcast_to(np.arange(-half, 0), (len(ends), half)), ends + np.arange(half)], axis=1)
    if step.pad_mode == "reflect":
        inside = ends - 1 - np.abs(outside % np.maximum(2 * ends - 2, 1) - (ends - 1))
    else:
        inside = outside % ends if step.pad_mode == "circular" else outside.clip(0, ends - 1)
    places = devices.send(np.stack([outside, inside]) + half, waves.device)
    targets, sources = places[:, :, None].expand(-1, -1, waves.shape[1], -1)
    return out.scatter_(2, targets, out.gather(2, sources))
