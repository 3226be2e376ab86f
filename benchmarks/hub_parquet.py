"""ImageNet-sized JPEGs in the Parquet shards of Hugging Face's hub, with the training recipe at batch 64."""

from __future__ import annotations

import collections
import functools
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagenet
from footprint import MB, apart, at_rest, watching
from harness import Row, Run, main, ratio
from imagenet import BATCH, MEAN, STD, V1, V2, training
from torch.utils import data

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench.contenders import Delivered, ours, stock

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")

WORK = "images in hub Parquet"
SHARDS = 4


def write_shards(folder: Path, photos: Path) -> None:
    """With the hub's row groups of 100 images."""
    import datasets

    files = sorted(photos.glob("*/*"))
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=sorted({one.parent.name for one in files})),
    }
    for number in range(SHARDS):
        rows = [
            {"image": {"bytes": file.read_bytes(), "path": file.name}, "label": file.parent.name}
            for file in files[number::SHARDS]
        ]
        shard = datasets.Dataset.from_list(rows, datasets.Features(features))
        shard.to_parquet(folder / f"train-{number:05}-of-{SHARDS:05}.parquet", batch_size=100)


def shards(run: Run) -> Path:
    return run.kept(f"hub-{run.size(1536, 64)}", lambda folder: write_shards(folder, run.photos()))


def pipeline(table: Any) -> Pipeline:
    return Pipeline(sources.ImageTable(table, target="label"), [*training(T), T.Normalize(MEAN, STD)])


def converted(folder: Path, cache: str) -> Any:
    """`datasets` copies Parquet files to Arrow files, which it maps."""
    import datasets

    return datasets.Dataset.from_parquet(sorted(map(str, folder.iterdir())), cache_dir=cache)


def transformed(steps: Any, rows: dict[str, Any]) -> dict[str, Any]:
    return {"image": [steps(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}


def with_steps(dataset: Any, compose: Any) -> Any:
    return dataset.with_transform(functools.partial(transformed, compose(training)))


def against_datasets(run: Run) -> Iterator[Row]:
    folder, peers = shards(run), {f"datasets, {V1}": imagenet.with_v1, f"datasets, {V2}": imagenet.with_v2}
    with tempfile.TemporaryDirectory(dir=run.folder) as cache:
        os.environ["GPUFEED_CACHE_DIR"] = cache
        dataset = converted(folder, cache)
        contenders = [
            ours("the shards", pipeline(folder), run.device, BATCH, shuffle=True),
            ours("the datasets.Dataset", pipeline(dataset), run.device, BATCH, shuffle=True),
        ]
        for peer, compose in peers.items():
            contenders += stock(peer, with_steps(dataset, compose), run.device, BATCH, shuffle=True)
        results = run.race(contenders)
    for peer in peers:
        yield ratio(WORK, results, "the shards", peer, 2)
        yield ratio(WORK, results, "the datasets.Dataset", peer, 2)


def first_epoch(run: Run) -> Iterator[Row]:
    """From the shards and an empty cache folder to the last batch, so that each side's copying counts."""

    def of_gpufeed(cache: str) -> Any:
        os.environ["GPUFEED_CACHE_DIR"] = cache
        return gpufeed.DataLoader(pipeline(folder), BATCH, shuffle=True, device=run.device)

    def of_datasets(cache: str) -> Any:
        dataset = with_steps(converted(folder, cache), imagenet.with_v2)
        return Delivered(data.DataLoader(dataset, BATCH, shuffle=True, num_workers=usable_cores()), run.device)

    def seconds(build: Any) -> float:
        with tempfile.TemporaryDirectory(dir=run.folder) as cache:
            start = time.perf_counter()
            collections.deque(build(cache), maxlen=1)
            return time.perf_counter() - start

    folder = shards(run)
    own, theirs = map(min, zip(*((seconds(of_gpufeed), seconds(of_datasets)) for _ in range(2)), strict=True))
    yield Row(f"{WORK}, a first epoch", f"{own:.1f} s", f"datasets: {theirs:.1f} s", f"{theirs / own:.2f}×")


def measure_peak(folder: Path, count: int) -> int:
    def epoch(files: list[Path]) -> None:
        with gpufeed.DataLoader(pipeline(files), 8, shuffle=True, device="cpu") as loader:
            collections.deque(loader, maxlen=1)

    with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
        os.environ["GPUFEED_CACHE_DIR"] = cache
        links = [Path(cache, f"train-{number:05}.parquet") for number in range(count)]
        for link in links:
            os.link(min(folder.iterdir()), link)
        before = at_rest()
        with watching() as seen:
            epoch(links)
    return before + max(seen)


def memory(run: Run) -> Iterator[Row]:
    folder = shards(run)
    few, many = (apart(measure_peak, folder, count) for count in (2, 20))
    added = 18 * min(folder.iterdir()).stat().st_size
    cells = f"20 shards: a peak of {many / MB:.0f} MB", f"2 shards: {few / MB:.0f} MB", f"{many / few:.2f}×"
    yield Row(f"{WORK}, the process's memory with {added / MB:.0f} MB more data", *cells, "≤ 1.1×", many <= 1.1 * few)


if __name__ == "__main__":
    main(__doc__, against_datasets, first_epoch, memory)
