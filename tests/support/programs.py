"""Seeded random programs, over images of odd sizes that lie among guard values."""

import random

import numpy as np
import torch

from gpufeed import transforms as T
from gpufeed.backends.images import ImageBatch
from gpufeed.primitives import Convert, Geometry
from gpufeed.primitives.base import for_field
from gpufeed.primitives.fusion import fuse
from gpufeed.swap.translate import opencv_colour as opencv
from gpufeed.swap.translate.opencv_warps import Affine
from tests.support.pixels import lowered, pictures

GUARD = 64
SIDES = [1, 1, 2, 3, 7, 8, 9, 16, 23, 33, 41]
WARPS = [
    *(T.RandomPerspective(1, 0.8, filter_, 1) for filter_ in ("nearest", "bilinear", "bicubic")),
    *(
        Affine((-180, 180), ((0.3, 1.3),) * 2, ((-2, 2),) * 2, interpolation=filter_, border=border, fill=1)
        for border, filter_ in [
            *(("constant", "bicubic"), ("edge", "bilinear"), ("reflect", "bicubic"), ("reflect", "nearest")),
            *(("symmetric", "bilinear"), ("wrap", "bicubic")),
        ]
    ),
]
PAINTS = [
    *(opencv.CoarseDropout((1, 3), (0.1, 0.9), (0.1, 0.9), fill, True) for fill in (1, "random", "random_uniform")),
    opencv.BrightnessContrast((-0.2, 0.2), (-0.5, 0.5)),
    opencv.GaussNoise((0, 0.2), (-0.1, 0.1), per_channel=False),
]
CURVES = [
    opencv.Gamma((50, 150)),
    opencv.HueSaturationValue((-90, 90), (-50, 50), (-50, 50)),
    opencv.ColorJitter(0.4, 0.4, 0.4),
]
GEOMETRIC = [
    *(T.Resize(size, filter_) for size in ((1, 1), (5, 37), 19) for filter_ in ("bilinear", "bicubic", "nearest")),
    *(T.Resize((11, 9), filter_, antialias=False) for filter_ in ("bilinear", "bicubic", "nearest-exact")),
    *(T.Pad((2, 0, 11, 5), 1, mode) for mode in ("constant", "edge", "reflect", "symmetric")),
    *(T.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 9, filter_, fill=1) for filter_ in ("nearest", "bilinear")),
    *[T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomRotate90()] * 2,
    T.RandomResizedCrop((13, 17)),
    *(T.Resize(size, "lanczos") for size in ((5, 37), 19)),
    T.RandomCrop(9, 2, pad_if_needed=True, padding_mode="reflect"),
    T.CenterCrop((6, 12)),
    T.Letterbox(14, fill=1),
    *WARPS,
    T.RandomRotation(50, "bilinear", expand=True),
    T.RandomChoice([T.Pad(3), T.Resize((4, 21)), T.RandomApply([T.RandomRotate90(), T.CenterCrop(3)])]),
]
ANY_CHANNELS = [
    T.GaussianBlur((3, 7)),
    T.Blur((3, 9), p=0.8),
    T.MotionBlur(p=0.8),
    T.GaussianNoise(),
    T.RandomErasing(0.8),
    opencv.GaussianBlur((0, 4), (0.3, 2)),
    *PAINTS,
]
COLOUR = [T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.ColorJitter(contrast=0.5), T.RandomGrayscale(0.5), T.Grayscale(3)]
# A threshold turns a difference in the last bit into a large one, so these only ever come first.
SENSITIVE = [T.TrivialAugmentWide(), T.TrivialAugmentWide(interpolation="bilinear", fill=1), T.Grayscale()]
SENSITIVE += CURVES


def guarded(images, guard, interleaved, rng):
    """The images in one or two buffers, each between guard values, which must never show in a result."""
    homes, buffers = np.array([rng.randrange(2) for _ in images]), [[images[0].new_full((GUARD,), guard)] for _ in "ab"]
    offsets = []
    for image, home in zip(images, homes, strict=True):
        offsets.append(sum(map(len, buffers[home])))
        buffers[home] += [(image.permute(1, 2, 0) if interleaved else image).flatten(), buffers[home][0]]
    sizes, channels = np.array([image.shape[1:] for image in images]), len(images[0])
    strides = ImageBatch.packed(images[0], sizes, channels, interleaved).strides
    return ImageBatch(tuple(map(torch.cat, buffers)), homes, np.array(offsets), sizes, strides, channels)


def random_case(seed):
    rng = random.Random(seed)
    kind = rng.choice(["image"] * 4 + ["map", "mask"])
    channels = rng.choice([1, 3, 3, 3, 2, 4, 5, 20]) if kind != "map" else rng.randint(1, 20)
    dtypes = {"image": [torch.uint8, torch.float32], "map": [torch.float32], "mask": [torch.uint8, torch.int32]}
    dtype = rng.choice(dtypes[kind])
    sizes = [(rng.choice(SIDES), rng.choice(SIDES)) for _ in range(3)]
    sizes[0] = rng.choice([sizes[0], (3, 90), (70, 5)])
    images = [pictures(1, channels, *size, torch.float32, seed)[0] for size in sizes]
    images = [image if dtype == torch.float32 else (image * 255).to(dtype) for image in images]
    coloured = kind == "image" and channels in (1, 3)
    chain = [rng.choice(SENSITIVE)] if coloured and rng.random() < 0.4 else []
    chain += rng.choices(GEOMETRIC + ANY_CHANNELS * 2 + COLOUR * 3 * coloured, k=rng.randint(1, 4))
    if rng.random() < 0.3:
        chain += [T.Normalize([0.4], [0.9]), *rng.choices([*GEOMETRIC, T.RandomErasing(1, value="random")], k=1)]
    batch = Geometry(np.array(sizes), channels, dtype == torch.uint8, from_files=rng.random() < 0.5)
    last = Convert(torch.int64, scaling="none") if kind == "mask" else Convert()
    steps = [*for_field(lowered(chain, batch, seed)[0], kind, 5), last]
    return (
        images,
        fuse(steps) if rng.random() < 0.7 else steps,
        f"{kind} {dtype} {channels} {sizes} {[*map(str, chain)]}",
    )
