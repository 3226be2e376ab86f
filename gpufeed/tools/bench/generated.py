"""Generated data that costs a loader what real data does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 10
#: ImageNet's most common shapes, as (width, height).
_SHAPES = ((500, 375), (500, 375), (500, 333), (375, 500))


def table(rows: int, columns: int = 50) -> tuple[np.ndarray, np.ndarray]:
    """float32 features and int64 classes."""
    rng = np.random.default_rng(0)
    return rng.random((rows, columns), np.float32), rng.integers(CLASSES, size=rows)


def small_images(count: int, side: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """uint8 NHWC images, as CIFAR-10 holds them, and int64 classes."""
    rng = np.random.default_rng(0)
    return rng.integers(256, size=(count, side, side, 3), dtype=np.uint8), rng.integers(CLASSES, size=count)


def write_photos(root: Path, count: int, shapes: Sequence[tuple[int, int]] = _SHAPES, quality: int = 92) -> list[Path]:
    """JPEGs in class folders, by default with ImageNet's usual shapes and about its mean file size of 110 kB.

    Decoding time follows the file's size, so flat colours would flatter every loader and pure noise would slow it.
    """
    rng = np.random.default_rng(0)
    side = 1024 * (max(map(max, shapes)) // 1024 + 1)
    scene, paths = _scene(rng, side), []
    for number in range(count):
        width, height = shapes[number % len(shapes)]
        left, top = rng.integers(side - width), rng.integers(side - height)
        path = root / f"class{number % CLASSES}" / f"{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        scene.crop((int(left), int(top), int(left + width), int(top + height))).save(path, quality=quality)
        paths.append(path)
    return paths


def _scene(rng: np.random.Generator, side: int) -> Image.Image:
    """As in a photograph, contrast falls with spatial frequency, and faster in colour than in brightness."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)).clip(4 / side)
    planes = []
    for falloff, contrast in ((1.1, 48), (1.4, 16), (1.4, 16)):
        plane = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((side, side))) / frequency**falloff)
        planes.append(Image.fromarray((128 + contrast * plane / plane.std()).clip(0, 255).astype(np.uint8)))
    return Image.merge("YCbCr", planes).convert("RGB")
