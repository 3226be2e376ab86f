"""Small generated data, and one pipeline for each way of running it."""

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T

COUNT = 22
FIELDS = {"fields": ["image", "label", "index"]}
LEVEL = 1 / 255


def smooth_pixels(seed, height, width, label=0):
    """Blotches with the label's channel brightest, so that a model can learn the label."""
    coarse = np.random.default_rng(seed).integers(0, 150, (5, 5, 3), np.uint8)
    coarse[..., label % 3] += 100
    return np.array(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))


def write_folder(root, count=COUNT, size=None):
    """JPEGs in three class folders. Returns their paths in the source's order."""
    paths = []
    for index in range(count):
        label = index * 3 // count
        path = root / f"class{label}" / f"{index:03}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        height, width = size or (44 + 3 * (index % 5), 60 - 4 * (index % 4))
        Image.fromarray(smooth_pixels(index, height, width, label)).save(path, quality=95)
        paths.append(path)
    return paths


def augmentations():
    return [T.Resize(64), T.RandomCrop(32, padding=2), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]


def array_source(count=COUNT):
    labels = np.arange(count) * 3 // count
    images = np.stack([smooth_pixels(index, 40, 40, label) for index, label in enumerate(labels)])
    return sources.Arrays({"image": {"path": images, "kind": "image", "layout": "NHWC"}, "label": labels})


class Photos(Dataset):
    """A user's own Dataset over the files of `write_folder`."""

    def __init__(self, root):
        self.paths = sorted(root.glob("class*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return Image.open(path).convert("RGB"), int(path.parent.name[-1])


class Plain(Dataset):
    """A Pipeline's samples from a Dataset that says nothing about itself, and draws from torch's generator."""

    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __len__(self):
        return len(self.pipeline)

    def __getitem__(self, index):
        return self.pipeline[index]


#: The data and the loader's arguments. A new engine is tested by adding a line.
WAYS = {
    "resident": ("arrays", {"engine": "resident"}),
    "streamed": ("arrays", {"engine": "torch"}),
    "dali": ("files", {"engine": "dali"}),
    "torch": ("files", {"engine": "torch"}),
    "dali-cached": ("files", {"engine": "dali", "cache": True}),
    "torch-cached": ("files", {"engine": "torch", "cache": True}),
    "partly-cached": ("files", {"engine": "torch", "cache": True, "memory_budget": 150_000}),
    "on-disk": ("files", {"engine": "torch", "cache": "disk"}),
    "workers": ("plain", {"engine": "workers"}),
    "workers-pipeline": ("dataset", {"engine": "workers", "num_workers": 1}),
}


def loader_for(way, folder, transforms=None, output=FIELDS, **arguments):
    data, defaults = WAYS[way]
    source = {"files": sources.ImageFolder, "dataset": Photos}.get(data, lambda _: array_source())(folder)
    pipeline = Pipeline(source, augmentations() if transforms is None else transforms, output=output)
    arguments = {"batch_size": 4, "device": "cpu", **defaults, **arguments}
    if data == "plain":
        return gpufeed.DataLoader(Plain(pipeline), collate_fn=pipeline.collate, **arguments)
    return gpufeed.DataLoader(pipeline, **arguments)


def indices_of(batches):
    return [index for batch in batches for index in batch[-1].tolist()]


def assert_same(first, second, levels=0.0):
    """Equal batches: exactly, or with each image within a mean of `levels` in 255."""
    first, second = list(first), list(second)
    assert len(first) == len(second)
    for mine, theirs in zip(first, second, strict=True):
        for one, other in zip(mine, theirs, strict=True):
            one, other = one.cpu(), other.cpu()
            if levels and one.ndim == 4:
                assert one.shape == other.shape
                assert (one.float() - other.float()).abs().mean((1, 2, 3)).max() <= levels * LEVEL
            else:
                torch.testing.assert_close(one, other, rtol=0, atol=0)


def limit_pieces(monkeypatch, size):
    """Let a batch's pictures be loaded `size` bytes at a time."""
    monkeypatch.setattr("gpufeed.planning.sizing.piece_bytes", lambda device: size)


def take_the_plain_way(monkeypatch):
    """As on a system that lacks the kernels which read and decode."""
    monkeypatch.setattr("gpufeed.io.file_batch._read_kernel", lambda: None)
    monkeypatch.setattr("gpufeed.decoders.host._libjpeg", lambda: None)
    monkeypatch.setattr("gpufeed.base.c_functions.kernel", lambda module, name: None)
