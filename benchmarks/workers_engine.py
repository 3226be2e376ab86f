"""The `workers` engine against the stock loader with the same arguments."""

from __future__ import annotations

from collections.abc import Iterator

import imagenet
import torch
from harness import Row, Run, main, ratio
from torch.utils.data import Dataset, TensorDataset
from torchvision.datasets import ImageFolder

from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours, stock


def compare(run: Run, work: str, dataset: Dataset, workers: int) -> Row:
    arguments = {"shuffle": True, "num_workers": workers, "persistent_workers": workers > 0}
    baseline = stock("stock loader", dataset, run.device, 64, workers=[workers], **arguments)
    results = run.race([*baseline, ours("workers engine", dataset, run.device, 64, engine="workers", **arguments)])
    return ratio(f"{work}, batch 64", results, "workers engine", "stock loader", 0.9)


def cheap_samples(run: Run) -> Iterator[Row]:
    """Here any cost of ours for each batch or sample shows most."""
    dataset = TensorDataset(*map(torch.from_numpy, generated.table(run.size(500_000, 128))))
    for workers in 0, usable_cores():
        yield compare(run, "table rows", dataset, workers)


def jpegs(run: Run) -> Iterator[Row]:
    dataset = ImageFolder(run.photos(), imagenet.with_v1(imagenet.training))
    yield compare(run, "JPEGs, training recipe", dataset, usable_cores())


if __name__ == "__main__":
    main(__doc__, cheap_samples, jpegs)
