"""A shuffled table of 500,000 × 50 floats, and one of 150 rows."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Iterator

import torch
from harness import Passes, Row, Run, main, ratio
from torch.utils.data import Dataset, TensorDataset

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours, stock
from gpufeed.tools.bench.timing import Contender, Manner

STOCK, SLICING, TENSORDICT, COPY = "stock loader", "permute, then slice", "tensordict", "a plain copy"
SELECTING = "index_select for each batch"


class TwoTensors(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def peers(x: torch.Tensor, y: torch.Tensor, device: torch.device, size: int) -> list[Contender]:
    """What people write when the stock loader is too slow, and the limit. Their data is on the device too."""
    x, y, starts = x.to(device), y.to(device), range(0, len(x), size)

    def slicing():
        order = torch.randperm(len(x), device=device)
        features, targets = x[order], y[order]
        for start in starts:
            yield features[start : start + size], targets[start : start + size]

    def selecting():
        for rows in torch.randperm(len(x), device=device).split(size):
            yield x.index_select(0, rows), y.index_select(0, rows)

    def indexing_a_tensordict():
        from tensordict import TensorDict

        table = TensorDict({"x": x, "y": y}, batch_size=[len(x)])
        return Passes(len(starts), lambda: (table[rows] for rows in torch.randperm(len(x), device=device).split(size)))

    def copying():
        copies = torch.empty_like(x), torch.empty_like(y)
        return Passes(1, lambda: [(copies[0].copy_(x), copies[1].copy_(y))])

    found = [Contender(SLICING, lambda: Passes(len(starts), slicing), size), Contender(COPY, copying, len(x))]
    found.append(Contender(SELECTING, lambda: Passes(len(starts), selecting), size))
    if importlib.util.find_spec("tensordict"):
        found.append(Contender(TENSORDICT, indexing_a_tensordict, size))
    return found


def rebuilt(name: str, dataset: Dataset, device: torch.device, size: int) -> Contender:
    """A new loader for every epoch, as many scripts have it."""

    def build():
        return gpufeed.DataLoader(dataset, size, shuffle=True, device=device)

    def manner(loader):
        # All of a new loader's cost falls at the start of a pass, so only whole passes are timed.
        return Manner(burst=len(loader) if (engine := build().explain().engine) != "workers" else 1, detail=engine)

    return Contender(name, lambda: Passes(math.ceil(len(dataset) / size), build), size, manner, baseline=False)


def compare(
    run: Run, size: int, over_stock: float, over_slicing: float | None, over_selecting: float | None
) -> Iterator[Row]:
    x, y = map(torch.from_numpy, generated.table(run.size(500_000, 2 * size)))
    contenders = [
        ours("Pipeline", Pipeline(sources.Arrays({"x": x, "y": y})), run.device, size, shuffle=True),
        ours("swapped TensorDataset", TensorDataset(x, y), run.device, size, shuffle=True),
        ours("swapped two-tensor class", TwoTensors(x, y), run.device, size, shuffle=True),
        rebuilt("TensorDataset, rebuilt each epoch", TensorDataset(x, y), run.device, size),
        rebuilt("two-tensor class, rebuilt each epoch", TwoTensors(x, y), run.device, size),
    ]
    baselines = stock(STOCK, TensorDataset(x, y), run.device, size, shuffle=True) + peers(x, y, run.device, size)
    results, work = run.race(baselines + contenders), f"table, batch {size:,}"
    for contender in contenders:
        yield ratio(work, results, contender.name, STOCK, over_stock)
        if over_slicing or contender.name == "Pipeline":
            yield ratio(work, results, contender.name, SLICING, over_slicing)
    for name in ("Pipeline", "swapped TensorDataset"):
        yield ratio(work, results, name, SELECTING, over_selecting)
    yield ratio(work, results, "Pipeline", TENSORDICT)
    yield ratio(work, results, "Pipeline", COPY)


def batch_64(run: Run) -> Iterator[Row]:
    return compare(run, 64, over_stock=45, over_slicing=2, over_selecting=None)


def batch_10000(run: Run) -> Iterator[Row]:
    return compare(run, 10_000, over_stock=90, over_slicing=None, over_selecting=1)


def small_table(run: Run) -> Iterator[Row]:
    """A pass of ten batches, which is mostly its start and its end."""
    x, y = map(torch.from_numpy, generated.table(150, 4))
    contenders = [
        ours("Pipeline", Pipeline(sources.Arrays({"x": x, "y": y})), run.device, 16, shuffle=True),
        ours("swapped TensorDataset", TensorDataset(x, y), run.device, 16, shuffle=True),
        ours("swapped two-tensor class", TwoTensors(x, y), run.device, 16, shuffle=True),
    ]
    results = run.race(stock(STOCK, TensorDataset(x, y), run.device, 16, shuffle=True) + contenders)
    for contender in contenders:
        yield ratio("150 rows of 4 floats, batch 16", results, contender.name, STOCK, 3)


if __name__ == "__main__":
    main(__doc__, batch_64, batch_10000, small_table)
