"""Images in Parquet shards, as Hugging Face's `datasets` writes them for the hub."""

import io

import numpy as np
import pytest
from PIL import Image

#: Not in sorted order, and the last never occurs.
NAMES = ["dog", "cat", "bird", "yak"]


def encoded(seed, size=(20, 16)):
    buffer = io.BytesIO()
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()


def dataset(count, start=0, names=NAMES, **more):
    datasets, seeds = pytest.importorskip("datasets"), range(start, start + count)
    columns = {"image": [{"bytes": encoded(seed), "path": f"{seed}.png"} for seed in seeds]}
    made = datasets.Dataset.from_dict(columns | {"label": [seed % 3 for seed in seeds]} | more)
    return made.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=names))


def write_shards(folder, whole, split="train", shards=3):
    """With row groups of four."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(shards):
        path = folder / f"{split}-{number:05}-of-{shards:05}.parquet"
        whole.shard(shards, number, contiguous=True).to_parquet(path, batch_size=4)
    return folder
