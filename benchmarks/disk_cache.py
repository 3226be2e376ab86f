"""ImageNet-sized JPEGs with `cache="disk"` at batch 64: the first epoch of a new process, on a cache that is filled.

The cache's files, like the stock loader's JPEGs, are in the system's page cache, so no disk's speed is measured.
A process spends a fixed time before its first batch, most of it on loading Numba. The rows show it with and without.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import imagenet
from harness import Row, Run, into_page_cache, main, ratio
from imagenet import BATCH, V1, V2

import gpufeed
from gpufeed.base import devices
from gpufeed.base.units import duration
from gpufeed.tools.bench.timing import Result

#: Each photo gets this many names, which the cache takes for different files. That makes 3 GB of pixels.
LINKS = 8
WORK = "resize 256 (not in the baseline), random resized crop, flip, normalise"


def linked(run: Run) -> Path:
    photos = run.photos()

    def write(root: Path) -> None:
        for path in photos.rglob("*.jpg"):
            (root / path.parent.name).mkdir(exist_ok=True)
            for number in range(LINKS):
                os.link(path, root / path.parent.name / f"{number}-{path.name}")

    return run.kept(f"{photos.name}-times-{LINKS}", write)


def first_epoch(root: Path, device: str) -> tuple[int, float, float]:
    """The samples, and the seconds from listing the files to the first batch and to the last."""
    began = time.perf_counter()
    pipeline = imagenet.pipeline(root, imagenet.resized_training)
    with gpufeed.DataLoader(pipeline, BATCH, shuffle=True, device=device, cache="disk") as loader:
        times = [time.perf_counter() - began for _ in loader]
        devices.drain(devices.resolve(device))
        return len(pipeline), times[0], time.perf_counter() - began


def in_new_process(root: Path, run: Run) -> tuple[int, float, float]:
    into_page_cache(Path(os.environ["GPUFEED_CACHE_DIR"]))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(first_epoch, (root, str(run.device)))


def training(run: Run) -> Iterator[Row]:
    root = linked(run)
    with tempfile.TemporaryDirectory(dir=run.folder) as folder:
        os.environ["GPUFEED_CACHE_DIR"] = folder
        filling = in_new_process(root, run)
        if hasattr(os, "sync"):
            os.sync()  # or the system would write it back while the others are timed
        epochs = [in_new_process(root, run) for _ in range(2)]
        results = run.race(imagenet.torchvision_loaders(run, run.photos(), imagenet.training))
        epochs.append(in_new_process(root, run))
    count, start = filling[0], statistics.median(first for _, first, _ in epochs)
    rates = {
        "from the first batch on": [(count - BATCH) / (end - first) for _, first, end in epochs],
        f"{count:,} images, with the {duration(start)} before the first batch": [count / end for _, _, end in epochs],
        "the run that fills the cache": [count / filling[2]],
    }
    for number, (name, measured) in enumerate(rates.items()):
        results[name] = Result(name, "", False, tuple(measured), start, 0)
        for baseline in (V1, V2):
            yield ratio(WORK, results, name, baseline, None if number else 12)


if __name__ == "__main__":
    main(__doc__, training)
