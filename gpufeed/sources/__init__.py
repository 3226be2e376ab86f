"""Where a pipeline's samples come from. docs/pipelines.md describes each."""

from gpufeed.sources.arrays import Arrays
from gpufeed.sources.image_folder import ImageFolder
from gpufeed.sources.torchvision import Torchvision

__all__ = ["Arrays", "ImageFolder", "Torchvision"]
