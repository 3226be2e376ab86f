"""Users' own Dataset classes, given unchanged to both loaders."""

from __future__ import annotations

import os
from collections.abc import Iterator

import imagenet
import pandas as pd
import torch
from harness import Row, Run, main, ratio
from PIL import Image
from torch.utils.data import Dataset

from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours, stock

STOCK = "stock loader"


class Photos(Dataset):
    def __init__(self, frame, root, transform=None):
        self.frame, self.root, self.transform = frame, root, transform

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        image = Image.open(os.path.join(self.root, row["file"])).convert("RGB")
        if self.transform:
            image = self.transform(image)
        return image, row["label"]


class Windows(Dataset):
    def __init__(self, x, y, length):
        self.x, self.y, self.length = x, y, length

    def __len__(self):
        return len(self.x) - self.length

    def __getitem__(self, index):
        return self.x[index : index + self.length], self.y[index + self.length]


def dataframe_and_pillow(run: Run) -> Iterator[Row]:
    root, size = run.photos(), imagenet.BATCH
    files = sorted(path.relative_to(root) for path in root.glob("*/*.jpg"))
    frame = pd.DataFrame({"file": map(str, files), "label": [int(file.parent.name[-1]) for file in files]})
    plain = Photos(frame, root, imagenet.with_v1(imagenet.training))
    resized = Photos(frame, root, imagenet.with_v1(imagenet.resized_training))
    results = run.race(
        [
            *stock(STOCK, plain, run.device, size, shuffle=True),
            ours("swapped", plain, run.device, size, shuffle=True),
            ours("swapped, cached", resized, run.device, size, shuffle=True, cache=True),
        ]
    )
    work = "a DataFrame and Pillow, training recipe"
    yield ratio(work, results, "swapped", STOCK, 1.4)
    yield ratio(f"{work}, after a resize to 256 (not in the baseline)", results, "swapped, cached", STOCK, 6)


def sliding_windows(run: Run) -> Iterator[Row]:
    x = torch.from_numpy(generated.table(run.size(200_000, 256), 8)[0])
    dataset = Windows(x, x[:, 0].clone(), 48)
    baselines = stock(STOCK, dataset, run.device, 64, shuffle=True)
    results = run.race([*baselines, ours("swapped", dataset, run.device, 64, shuffle=True)])
    yield ratio("windows of 48 rows of 8 floats, batch 64", results, "swapped", STOCK, 20)


if __name__ == "__main__":
    main(__doc__, dataframe_and_pillow, sliding_windows)
