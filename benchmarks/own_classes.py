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


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class AsLists(Rows):
    def __getitem__(self, index):
        return self.x[index].tolist(), self.y[index].item()


class Series(Dataset):
    """Windows of several series, each of which is a dict of arrays."""

    def __init__(self, groups, length):
        self.groups, self.length = groups, length
        self.starts = [(group, start) for group, one in enumerate(groups) for start in range(len(one["x"]) - length)]

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        group, start = self.starts[index]
        series, stop = self.groups[group], start + self.length
        return torch.tensor(series["x"][start:stop]), torch.tensor(series["y"][stop])


class Sentences(Dataset):
    """Cheap samples of unequal length."""

    def __init__(self, count):
        self.tokens = [torch.arange(5 + number % 40) for number in range(count)]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return self.tokens[index][:32], index % 2


class Reviews(Dataset):
    def __init__(self, frame):
        self.frame = frame

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return len(self.frame["text"].iat[index].split()), self.frame["stars"].iat[index]


def stacking(samples):
    features, targets = zip(*samples, strict=True)
    return {"features": torch.stack(features), "targets": torch.stack(targets)}


def centring(samples):
    batch = stacking(samples)
    return batch["features"] - batch["features"].mean(0), batch["targets"]


def padding(samples):
    tokens, labels = zip(*samples, strict=True)
    return torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)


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


def without_workers(run: Run, work: str, dataset: Dataset, at_least: float, cache: bool = False, **arguments) -> Row:
    """Against the stock loader with the same arguments."""
    arguments["shuffle"] = True
    swapped = ours("swapped, cached" if cache else "swapped", dataset, run.device, 64, cache=cache, **arguments)
    results = run.race([*stock(STOCK, dataset, run.device, 64, workers=[0], **arguments), swapped])
    return ratio(f"{work}, batch 64", results, swapped.name, STOCK, at_least)


def gathered_through(run: Run) -> Iterator[Row]:
    x, y = generated.table(run.size(40_000, 400), 8)
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    groups = [{"x": x[start : start + 400], "y": y[start : start + 400]} for start in range(0, len(x) - 399, 400)]
    yield without_workers(run, "rows with a collate_fn that stacks", Rows(*tensors), 3, collate_fn=stacking)
    yield without_workers(run, "rows as Python's lists", AsLists(*tensors), 3)
    yield without_workers(run, "windows of 48 rows in a list of series", Series(groups, 48), 3)


def nothing_to_gain(run: Run) -> Iterator[Row]:
    count = run.size(20_000, 400)
    rows, sentences = Rows(*map(torch.from_numpy, generated.table(count, 8))), Sentences(count)
    frame = pd.DataFrame({"text": [f"review {number} of many" for number in range(count)], "stars": range(count)})
    for cache in (False, True):
        yield without_workers(run, "rows with a collate_fn that computes", rows, 0.95, cache, collate_fn=centring)
    yield without_workers(run, "cheap samples with a collate_fn that pads", sentences, 0.95, True, collate_fn=padding)
    yield without_workers(run, "a DataFrame with text", Reviews(frame), 0.95, True)


if __name__ == "__main__":
    main(__doc__, dataframe_and_pillow, sliding_windows, gathered_through, nothing_to_gain)
