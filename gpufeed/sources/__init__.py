"""Where a pipeline's samples come from. docs/pipelines.md describes each."""

from gpufeed.sources.arrays import Arrays
from gpufeed.sources.detection_csv import DetectionCsv
from gpufeed.sources.image_folder import ImageFolder
from gpufeed.sources.image_table import ImageTable
from gpufeed.sources.table import Table
from gpufeed.sources.torchvision import Torchvision

__all__ = ["Arrays", "DetectionCsv", "ImageFolder", "ImageTable", "Table", "Torchvision"]
