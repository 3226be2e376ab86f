"""How kernels hold a batch, and what they all need."""

from __future__ import annotations

import numpy as np
import torch

from gpufeed.base.devices import send

#: One (N, C, H, W) tensor, or a (1, C, H, W) tensor for each sample where their sizes differ.
Pixels = torch.Tensor | list[torch.Tensor]


def apart(pixels: Pixels) -> list[torch.Tensor]:
    if isinstance(pixels, list):
        return pixels
    return [pixels] if len(pixels) == 1 else list(pixels.split(1))


def together(samples: list[torch.Tensor]) -> Pixels:
    """One tensor if the sizes allow it."""
    if len(samples) == 1:
        return samples[0]
    return torch.cat(samples) if all(sample.shape == samples[0].shape for sample in samples) else samples


def is_interleaved(x: torch.Tensor) -> bool:
    """Whether a pixel's channels lie side by side in memory."""
    return x.shape[1] > 1 and x.stride(1) == 1


def per_sample(values: np.ndarray, x: torch.Tensor, dtype: type = np.float32) -> torch.Tensor:
    """One number for each sample, shaped to broadcast over `x`, on its device."""
    return send(values.astype(dtype).reshape(-1, 1, 1, 1), x.device)


def per_channel(values: tuple[float, ...], x: torch.Tensor) -> torch.Tensor:
    """One number for each channel, or one for all, in the dtype of `x` and shaped to broadcast over it."""
    return send(torch.from_numpy(np.array(values, np.float64)).view(1, -1, 1, 1).to(x.dtype), x.device)


def white(x: torch.Tensor) -> float:
    return 255.0 if x.dtype == torch.uint8 else 1.0


def rounded_like(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Float `values`, which it may overwrite, in the dtype of `x`."""
    return values.round_().clamp_(0, 255).to(torch.uint8) if x.dtype == torch.uint8 else values
