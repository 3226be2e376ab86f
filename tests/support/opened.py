"""Look at what a source gives without an engine, and damage its files."""

import pickle

import numpy as np
from PIL import Image

from gpufeed.sources.base import whole


def opened(source, fitted=None, split=whole):
    """The source's samples, as a spawned worker would get them."""
    return pickle.loads(pickle.dumps(source._open(fitted, split)))


def targets(samples):
    """For each image, its boxes in pixels and their class names."""
    objects, found = samples.columns["target"], []
    for row in range(samples.length):
        picture = samples.columns["image"].read(row)
        labels = objects.labels[objects.starts[row] : objects.starts[row + 1]]
        boxes = objects.boxes_on(row, picture.height, picture.width, picture.name)
        found.append((boxes.round(4).tolist(), [samples.classes[label] for label in labels]))
    return found


def write_image(path, height=30, width=40, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def damaged(data, count, seed=0):
    """`count` copies of `data`, each cut short or with a few bytes changed, removed or repeated."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            at, span = int(rng.integers(len(copy) + 1)), int(rng.integers(1, 12))
            match rng.integers(8):
                case 0:
                    del copy[at:]
                case 1:
                    del copy[at : at + span]
                case 2:
                    copy[at:at] = copy[at : at + span]
                case 3:
                    copy[at : at + 1] = rng.bytes(1)
                case _:
                    copy[at : at + 1] = bytes([rng.choice(list(b"0123456789-.e "))])
        yield bytes(copy)
