"""The few operations that transforms lower to, and that backends run. They hold numbers and touch no pixel.

N is the number of samples. Sizes are (height, width), and rectangles (top, left, height, width), in int64. A fill or a
paint has one value or one for each channel, on the image's own scale: up to 255 for 8-bit pixels, and to 1 for floats.
"""

from gpufeed.primitives.base import Branch, Primitive
from gpufeed.primitives.geometry import Boxes, Geometry
from gpufeed.primitives.photometric import (
    Average,
    Blend,
    Convert,
    Convolve,
    Erase,
    Gray,
    HostCall,
    Hue,
    Lookup,
    Mix,
    Noise,
    Reorder,
    ShiftHsv,
    Tone,
)
from gpufeed.primitives.spatial import DropBoxes, Flip, Pad, Warp, Window

__all__ = [
    "Average",
    "Blend",
    "Boxes",
    "Branch",
    "Convert",
    "Convolve",
    "DropBoxes",
    "Erase",
    "Flip",
    "Geometry",
    "Gray",
    "HostCall",
    "Hue",
    "Lookup",
    "Mix",
    "Noise",
    "Pad",
    "Primitive",
    "Reorder",
    "ShiftHsv",
    "Tone",
    "Warp",
    "Window",
]
