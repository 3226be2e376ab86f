"""Where a pipeline's samples come from. docs/sources.md lists them."""

from gpufeed.sources.arrays.source import Arrays
from gpufeed.sources.audio import AudioFolder, AudioTable
from gpufeed.sources.detection.coco import Coco
from gpufeed.sources.detection.csv import DetectionCsv
from gpufeed.sources.detection.voc import Voc
from gpufeed.sources.detection.yolo import Yolo
from gpufeed.sources.images.folder import ImageFolder
from gpufeed.sources.images.pairs import ImagePairs
from gpufeed.sources.images.segmentation import Segmentation
from gpufeed.sources.images.table import ImageTable
from gpufeed.sources.images.torchvision import Torchvision
from gpufeed.sources.images.webdataset import WebDataset
from gpufeed.sources.tables.source import Table
from gpufeed.sources.videos import VideoFolder, VideoTable

__all__ = [
    "Arrays",
    "AudioFolder",
    "AudioTable",
    "Coco",
    "DetectionCsv",
    "ImageFolder",
    "ImagePairs",
    "ImageTable",
    "Segmentation",
    "Table",
    "Torchvision",
    "VideoFolder",
    "VideoTable",
    "Voc",
    "WebDataset",
    "Yolo",
]
