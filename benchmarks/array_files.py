"""Arrays with a file for each sample, and compressed HDF5: random crop and flip, at batch 32."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np
import tifffile
import torch
from harness import Row, Run, main, ratio
from torch.utils.data import Dataset
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench.contenders import ours, stock

BATCH, SHAPE, CROP = 32, (8, 128, 128), 96
TORCHVISION, SLICING = "DataLoader + torchvision", "DataLoader + NumPy slicing"


def sample(number: int) -> np.ndarray:
    """Smooth along its rows and rounded, so that it compresses about as measurements do."""
    return np.random.default_rng(number).standard_normal(SHAPE, np.float32).cumsum(axis=2).round(1)


class WithTorchvision(Dataset):
    def __init__(self, count: int, read: Callable[[int], np.ndarray]) -> None:
        self.count, self.read = count, read
        self.steps = v2.Compose([v2.RandomCrop(CROP), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.steps(torch.from_numpy(self.read(index)))


class WithSlicing(WithTorchvision):
    def __getitem__(self, index: int) -> torch.Tensor:
        top, left = np.random.randint(SHAPE[1] - CROP + 1, size=2)
        values = self.read(index)[:, top : top + CROP, left : left + CROP]
        return torch.from_numpy(values[..., ::-1].copy() if np.random.random() < 0.5 else values)


class FromFiles:
    def __init__(self, root: Path, load: Callable[[Path], np.ndarray]) -> None:
        self.files, self.load = sorted(root.iterdir()), load

    def __call__(self, index: int) -> np.ndarray:
        return self.load(self.files[index])


class FromDataset:
    """Each worker opens the file once."""

    def __init__(self, path: Path) -> None:
        self.path, self.opened = path, {}

    def __call__(self, index: int) -> np.ndarray:
        worker = getattr(torch.utils.data.get_worker_info(), "id", None)
        if worker not in self.opened:
            self.opened[worker] = h5py.File(self.path)["x"]
        return self.opened[worker][index]


def rows(
    run: Run, work: str, path: Path, count: int, read: Callable[[int], np.ndarray], at_least: float | None = None
) -> Iterator[Row]:
    source = sources.Arrays({"x": {"path": path, "kind": "map"}})
    pipeline = Pipeline(source, [T.RandomCrop(CROP), T.RandomHorizontalFlip()])
    results = run.race(
        [
            *stock(TORCHVISION, WithTorchvision(count, read), run.device, BATCH, shuffle=True),
            *(stock(SLICING, WithSlicing(count, read), run.device, BATCH, shuffle=True) if at_least else ()),
            ours("gpufeed", pipeline, run.device, BATCH, shuffle=True),
            ours("gpufeed cached", pipeline, run.device, BATCH, shuffle=True, cache=True),
        ]
    )
    yield ratio(work, results, "gpufeed", TORCHVISION, at_least)
    if at_least:
        yield ratio(work, results, "gpufeed", SLICING, at_least)
    yield ratio(work, results, "gpufeed cached", TORCHVISION)


def npy(run: Run) -> Iterator[Row]:
    count = run.size(768, 96)
    root = run.kept(f"npy-{count}", lambda root: [np.save(root / f"{at:04}.npy", sample(at)) for at in range(count)])
    yield from rows(run, "one .npy a sample, 8×128×128 floats", root, count, FromFiles(root, np.load), 2)


def tiff(run: Run) -> Iterator[Row]:
    def write(root: Path) -> None:
        for at in range(count):
            bands = (sample(at) * 100 + 10_000).astype(np.uint16)
            tifffile.imwrite(root / f"{at:04}.tif", bands, photometric="minisblack", planarconfig="separate")

    count = run.size(768, 96)
    root = run.kept(f"tiff-{count}", write)
    yield from rows(run, "one TIFF a sample, 8 bands of 16 bits", root, count, FromFiles(root, read_floats))


def read_floats(path: Path) -> np.ndarray:
    return tifffile.imread(path).astype(np.float32)


def hdf5(run: Run) -> Iterator[Row]:
    def write(root: Path) -> None:
        with h5py.File(root / "data.h5", "w") as file:
            settings = {"chunks": (1, *SHAPE), "compression": "gzip", "compression_opts": 1, "shuffle": True}
            dataset = file.create_dataset("x", (count, *SHAPE), np.float32, **settings)
            for at in range(count):
                dataset[at] = sample(at)

    count = run.size(384, 160)  # a smaller dataset would be read whole
    path = run.kept(f"hdf5-{count}", write) / "data.h5"
    yield from rows(run, "HDF5 with gzip, a chunk a sample", path, count, FromDataset(path))


if __name__ == "__main__":
    main(__doc__, npy, tiff, hdf5)
