"""The few operations that transforms lower to, and that engines implement. They hold numbers and touch no pixel."""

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
    Mix,
    Noise,
    Reorder,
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
    "Mix",
    "Noise",
    "Pad",
    "Primitive",
    "Reorder",
    "Tone",
    "Warp",
    "Window",
]
