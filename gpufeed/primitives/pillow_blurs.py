"""Pillow's blurs as primitives, with a radius for each sample. Their work grows with the largest radius."""

from __future__ import annotations

import numpy as np

from gpufeed.primitives.photometric import Convolve

#: Pillow's weights are whole multiples of one over this.
_UNIT = 2**24


def box_blur(radii: np.ndarray, passes: int = 1) -> tuple[Convolve, ...]:
    """`ImageFilter.BoxBlur`, for (N,) radii or (N, 2) of them as (x, y). They are 0 or more, and need not be whole.

    Pillow makes all `passes` along the rows and then all down the columns, and rounds after each. Usual radii put
    many sums all but midway between two levels, so float32 would be up to three levels off in the end.
    """
    pairs = np.broadcast_to(np.asarray(radii, np.float32).T, (2, len(radii)))
    across, down = map(_box, pairs)
    return (Convolve(None, across, "edge", exact=True),) * passes + (Convolve(down, None, "edge", exact=True),) * passes


def gaussian_blur(radii: np.ndarray) -> tuple[Convolve, ...]:
    """`ImageFilter.GaussianBlur`, whose radii are deviations: three boxes that have a third of the variance each."""
    variance = np.asarray(radii, np.float32) ** 2 / 3
    whole = np.floor((np.sqrt(12 * variance + 1) - 1) / 2)
    part = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) ** 2))
    return box_blur(np.maximum(whole + part, 0), passes=3)


def _box(radii: np.ndarray) -> np.ndarray:
    """(N, taps) weights. The pixels within a radius count alike, and the next on either side share what is left."""
    whole, inner = (
        np.floor(radii)[:, None].astype(np.int64),
        np.floor(_UNIT / (2 * radii + 1))[:, None].astype(np.int64),
    )
    outer = (_UNIT - (2 * whole + 1) * inner) // 2
    reach = int(whole.max(initial=0)) + 1
    distances = np.abs(np.arange(-reach, reach + 1))
    return np.select([distances <= whole, distances == whole + 1], [inner, outer]) / _UNIT
