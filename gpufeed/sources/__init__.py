"""Where a pipeline's samples come from. docs/sources.md lists them."""

from gpufeed.sources.arrays import Arrays
from gpufeed.sources.coco import Coco
from gpufeed.sources.detection_csv import DetectionCsv
from gpufeed.sources.image_folder import ImageFolder
from gpufeed.sources.image_table import ImageTable
from gpufeed.sources.segmentation import Segmentation
from gpufeed.sources.table import Table
from gpufeed.sources.torchvision import Torchvision
from gpufeed.sources.voc import Voc
from gpufeed.sources.webdataset import WebDataset
from gpufeed.sources.yolo import Yolo

__all__ = [
    "Arrays",
    "Coco",
    "DetectionCsv",
    "ImageFolder",
    "ImageTable",
    "Segmentation",
    "Table",
    "Torchvision",
    "Voc",
    "WebDataset",
    "Yolo",
]
