"""The table that the fused backends run.

A sample's steps are cut into as few passes as they allow. One pass does this for each pixel that it writes:

1. Its frame says which pixel of the reader's result that is. This crops, mirrors and pads.
2. Its reader makes that pixel from the source: by copying, resampling, warping, filtering or mixing.
3. Its operations change the pixel's values, one after another.
4. The pixel is stored, in the batch if this is the sample's last pass, and else in scratch memory.

A further pass begins where a step needs neighbouring pixels or a statistic of the whole image.

Values are float32 on the way, except those of a mask with wider numbers, which only ever move or get erased.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

import numpy as np
import torch


class Reader(enum.IntEnum):
    """What each takes from `numbers`, and from the constants at `at`."""

    COPY = 0
    #: The rows to take are at `at`, and the columns `numbers[0]` further on.
    PICK = 1
    #: For y and x: the first pixel's centre, then the scale, then the filter's stretch. `mode` is a Filter.
    RESAMPLE = 2
    #: `Warp.backwards`, by rows. At `at` are its divisor's row, a Border and `Warp.cubic`. `mode` is an Edge, and it
    #: uses the frame's `fill`.
    WARP = 3
    #: The height and the width of the weights at `at`, and a factor for the sum. `mode` is a Border.
    FILTER = 4
    #: The factor of a blend with the smoothed image.
    SHARPEN = 5
    #: The image's own share, and the top, left, height and width within which it is mixed with the one at `other`.
    MIX = 6
    #: FILTER on 8-bit pixels, with the sums of `Convolve.exact`.
    EXACT_FILTER = 7


class Filter(enum.IntFlag):
    """Without CUBIC or LANCZOS it is linear."""

    CUBIC = 1
    ANTIALIAS = 2
    LANCZOS = 4


class Edge(enum.IntEnum):
    """How a warp samples, and what it does at the image's edge."""

    NEAREST = 0
    #: Interpolated: over the border; or fading to zero and then to the fill, as torchvision does; or as Pillow does.
    PLAIN = 1
    FADING = 2
    HARD = 3


class Border(enum.IntEnum):
    """What a frame or a warp shows beyond the image: NumPy's padding modes."""

    NONE = 0
    CONSTANT = 1
    EDGE = 2
    REFLECT = 3
    SYMMETRIC = 4
    WRAP = 5


class Operation(enum.IntEnum):
    """What each does to a value x, with the `numbers` p, q, r and s, and the constants at `at`."""

    #: x * a + b, and (x / a - b) / c, with a row of constants for each of a, b and c.
    SCALE = 0
    DIVIDE = 1
    #: Towards the value q, or towards the pixel's grey, with the factor p, plus r. s is 0.5 where the grey is rounded.
    BLEND = 2
    SATURATE = 3
    #: By p sixths of a turn.
    HUE = 4
    #: `ShiftHsv`, by p, q and r.
    HSV = 5
    #: With the weights p, q and r, plus s.
    GRAY = 6
    #: floor(x * p), within 0 and q, times r.
    POSTERIZE = 7
    #: From p upwards.
    SOLARIZE = 8
    #: (x - a) / b, with a row of constants for each of a and b.
    STRETCH = 9
    #: 256 constants for each channel, which lie p apart.
    LOOKUP = 10
    #: Adds p + q * noise, and clips if r is 1. All channels get the same if s is 0.
    NOISE = 11
    #: The area (top, left, height, width) gets a constant for each channel, or noise, which is uniform if `at` is 1.
    ERASE = 12
    ERASE_WITH_NOISE = 13


class Measure(enum.IntEnum):
    """What is measured on a pass's source before it runs, to fill in its first operation."""

    NOTHING = 0
    MEAN = 1
    RANGE = 2
    HISTOGRAM = 3


#: The dtypes that `reads` and `writes` number. Passes read the first five.
DTYPES = (torch.uint8, torch.float32, torch.int32, torch.int64, torch.float64, torch.float16, torch.bfloat16)

#: Pairs are (y, x), and strides (channel, y, x). `source`, `target` and `other` are addresses.
PASS = np.dtype(
    [
        *[("source", "i8"), ("offset", "i8"), ("strides", "i8", 3), ("target", "i8"), ("other", "i8")],
        *[("size", "i4", 2), ("channels", "i4"), ("reads", "i4")],
        *[("out", "i4", 2), ("out_channels", "i4"), ("writes", "i4"), ("interleaved", "i4")],
        # For a result that is part of a larger image: the values to skip after a plane, and the pixels after a row.
        *[("plane_gap", "i4"), ("row_gap", "i4")],
        # The frame: output pixel i is the reader's `origin + step * i`. A padded one shows `extent` pixels from `low`.
        *[("origin", "i4", 2), ("step", "i4", 2), ("border", "i4"), ("low", "i4", 2), ("extent", "i4", 2)],
        *[("fill", "i4"), ("reader", "i4"), ("mode", "i4"), ("at", "i4"), ("eight_bit", "i4"), ("numbers", "f4", 6)],
        *[("measure", "i4"), ("first_operation", "i4"), ("end_operation", "i4"), ("sample", "i4"), ("level", "i4")],
        # On a GPU: how many programs the passes before it have.
        ("first_program", "i8"),
    ],
    align=True,
)
#: `key` seeds the noise. On the CPU it is the address of noise that has been drawn.
OPERATION = np.dtype(
    [("key", "i8"), ("code", "i4"), ("channels", "i4"), ("at", "i4"), ("white", "f4"), ("numbers", "f4", 4)]
)


def flat(dtype: np.dtype) -> np.dtype:
    """The same layout with a name for each number, as kernels read it: `size_y`, `strides_c`, `numbers_0`."""
    fields = []
    for name in dtype.names or ():
        field = dtype[name]
        suffixes = {(): [""], (2,): ["_y", "_x"], (3,): ["_c", "_y", "_x"]}.get(field.shape)
        fields += [(name + end, field.base) for end in suffixes or [f"_{at}" for at in range(field.shape[0])]]
    return np.dtype(fields, align=True)


@dataclass(frozen=True, eq=False)
class PassTable:
    """Each sample's passes, by rising `level`. The last of each writes to the batch, and has the highest level."""

    passes: np.ndarray
    operations: np.ndarray
    #: float32. Measuring writes to these and to `operations`.
    constants: np.ndarray
    #: float64, for each channel.
    fills: np.ndarray
    #: For each sample: the bytes of its largest image between two passes, of which it needs two. None if none has any.
    scratch: np.ndarray | None
    #: All that the addresses point into. Whoever may still run a pass must hold the table.
    memory: list[torch.Tensor]

    def use_scratch(self, addresses: np.ndarray) -> None:
        """Give each sample its scratch memory. Its passes write to the two halves in turn."""
        assert self.scratch is not None
        passes, sample = self.passes, self.passes["sample"]
        turn = np.arange(len(passes)) - np.searchsorted(sample, sample)
        start, half, last = addresses[sample], self.scratch[sample], passes["level"] == passes["level"].max()
        passes["target"] = np.where(last, passes["target"], start + turn % 2 * half)
        passes["source"] = np.where(turn == 0, passes["source"], start + (turn + 1) % 2 * half)
