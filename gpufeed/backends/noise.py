"""Normal or uniform noise that depends on a sample's key and on each value's place in (C, H, W) order alone.

On a GPU it is a hash of the two, with the constants below. On the CPU it comes from torch's generator, seeded with
the key, because that is the noise which stored states resume to.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from gpufeed.base.devices import CPU

#: Two odd multipliers, as int32.
FIRST, SECOND = 0x7FEB352D, 0x846CA68B - 2**32
#: Of a hash's 32 bits, these give the angle of Box and Muller's method, and the others the radius.
ANGLE_BITS = 12


def drawn_on_host(keys: np.ndarray, counts: np.ndarray, uniform: bool = False) -> tuple[torch.Tensor, np.ndarray]:
    """A flat buffer with `counts` values for each sample, and where each one's start."""
    values, generator = torch.zeros(int(counts.sum()) + 1, dtype=torch.float32, device=CPU), torch.Generator()
    starts = counts.cumsum() - counts
    draw = torch.Tensor.uniform_ if uniform else torch.Tensor.normal_
    for key, start, count in zip(keys.tolist(), starts.tolist(), counts.tolist(), strict=True):
        if count:
            draw(values[start : start + count], generator=generator.manual_seed(key))
    return values, starts


def halves(keys: np.ndarray) -> np.ndarray:
    """(N, 2) int32."""
    return keys.astype("<u8").view("<i4").reshape(-1, 2)


def hashed(places: torch.Tensor, low: torch.Tensor, high: torch.Tensor, uniform: bool = False) -> torch.Tensor:
    """The noise at int32 `places`, for the key with these halves."""
    bits = places + low
    bits = bits.bitwise_xor_(_shifted(bits, 16)).mul_(FIRST).bitwise_xor_(high)
    bits = bits.bitwise_xor_(_shifted(bits, 15)).mul_(SECOND)
    bits = bits.bitwise_xor_(_shifted(bits, 16))
    share = _shifted(bits, ANGLE_BITS).float().add_(0.5).mul_(2.0 ** (ANGLE_BITS - 32))
    if uniform:
        return share
    radius = share.log_().mul_(-2).sqrt_()
    return bits.bitwise_and_(2**ANGLE_BITS - 1).float().mul_(2 * math.pi / 2**ANGLE_BITS).cos_().mul_(radius)


def _shifted(bits: torch.Tensor, count: int) -> torch.Tensor:
    """To the right, without the sign."""
    return (bits >> count).bitwise_and_(2 ** (32 - count) - 1)
