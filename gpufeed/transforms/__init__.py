"""The steps of a pipeline, with torchvision v2's names, arguments and results. docs/transforms.md lists them."""

from gpufeed.transforms.affine import RandomAffine, RandomRotation
from gpufeed.transforms.auto_augment import AutoAugment, RandAugment, TrivialAugmentWide
from gpufeed.transforms.base import Transform
from gpufeed.transforms.blur import Blur, GaussianBlur, MotionBlur
from gpufeed.transforms.choice import RandomApply, RandomChoice
from gpufeed.transforms.clips import CenterClip, RandomClip, UniformClip
from gpufeed.transforms.colour import ColorJitter, Grayscale, Normalize, RandomGrayscale
from gpufeed.transforms.crop import CenterCrop, Pad, RandomCrop, RandomResizedCrop
from gpufeed.transforms.escapes import Albumentations, OnBatch
from gpufeed.transforms.flip import RandomHorizontalFlip, RandomRotate90, RandomVerticalFlip
from gpufeed.transforms.iou_crop import RandomIoUCrop
from gpufeed.transforms.mix import CutMix, MixUp
from gpufeed.transforms.mosaic import Mosaic
from gpufeed.transforms.noise import GaussianNoise, RandomErasing
from gpufeed.transforms.perspective import RandomPerspective
from gpufeed.transforms.resize import Letterbox, Resize, ScaleJitter
from gpufeed.transforms.sound import AmplitudeToDB, FrequencyMasking, MelSpectrogram, RandomGain, TimeMasking
from gpufeed.transforms.standardize import Standardize
from gpufeed.transforms.tone import (
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from gpufeed.transforms.views import Views

__all__ = [
    "Albumentations",
    "AmplitudeToDB",
    "AutoAugment",
    "Blur",
    "CenterClip",
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "FrequencyMasking",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "Letterbox",
    "MelSpectrogram",
    "MixUp",
    "Mosaic",
    "MotionBlur",
    "Normalize",
    "OnBatch",
    "Pad",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomClip",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGain",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotate90",
    "RandomRotation",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ScaleJitter",
    "Standardize",
    "TimeMasking",
    "Transform",
    "TrivialAugmentWide",
    "UniformClip",
    "Views",
]
