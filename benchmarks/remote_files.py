"""JPEGs on a server that takes 50 ms for each request, and shares the cores: the training recipe, at batch 64.

A first epoch is timed from opening the source, so with its listing. The server limits no bandwidth, which favours those
who download large files. LitData is compared if it is installed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import multiprocessing
import os
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import imagenet
from footprint import MB, apart, watching
from harness import Row, Run, into_page_cache, main
from imagenet import BATCH, MEAN, STD, training
from slow_server import serving

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.machine import usable_cores

DELAY, TURNS, PHOTOS = 0.05, 3, 3072
WORK = "JPEGs at 50 ms a request, first epoch"
#: The allocator's unrest, with many threads that take and free buffers.
FLAT = 1.25


def epoch(source: sources.ImageFolder | sources.WebDataset, device: object = "cpu") -> int:
    pipeline = Pipeline(source, [*training(T), T.Normalize(MEAN, STD)])
    with gpufeed.DataLoader(pipeline, BATCH, shuffle=True, device=device) as loader:
        return sum(len(labels) for _, labels in loader)


def first_epochs(contenders: dict[str, Callable[[], int]]) -> dict[str, list[float]]:
    """Samples a second in each turn. Every turn begins with an empty cache folder."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS):
        for name, one_epoch in contenders.items():
            with tempfile.TemporaryDirectory() as os.environ["GPUFEED_CACHE_DIR"]:
                began = time.perf_counter()
                rates[name].append(one_epoch() / (time.perf_counter() - began))
    return rates


def compared(rates: dict[str, list[float]], measured: str, against: str, at_least: float | None = None) -> Row:
    medians = {name: statistics.median(rates[name]) for name in (measured, against)}
    cells = (
        f"{name}: {rate:,.0f}/s ±{(max(rates[name]) - min(rates[name])) / 2 / rate:.0%}"
        for name, rate in medians.items()
    )
    value = medians[measured] / medians[against]
    return Row(WORK, *cells, f"{value:.2f}×", *((f"≥ {at_least:g}×", value >= at_least) if at_least else ()))


def warm_up(run: Run, *places: str) -> None:
    """Imports, kernels and connections' first use are no part of an epoch."""
    for place in places:
        epoch(sources.ImageFolder([(f"{place}/class0/000000.jpg", 0)]), run.device)


def against_disk(run: Run) -> Iterator[Row]:
    root = run.photos(PHOTOS)
    into_page_cache(root)
    with serving(run.folder, DELAY) as server:
        places = {"on disk": str(root), "HTTP": f"{server.http}/{root.name}", "S3": f"{server.s3}/{root.name}"}
        warm_up(run, *places.values())
        rates = first_epochs(
            {name: lambda at=at: epoch(sources.ImageFolder(at), run.device) for name, at in places.items()}
        )
    yield compared(rates, "HTTP", "on disk", 0.5)
    yield compared(rates, "S3", "on disk", 0.5)


def sample_of(path: Path) -> tuple[bytes, int]:
    return path.read_bytes(), int(path.parent.name.removeprefix("class"))


class Decode:
    """torchvision's decoder, and its v2 transforms on uint8 tensors."""

    def __init__(self) -> None:
        self._steps = imagenet.with_v2(training)

    def __call__(self, sample: tuple[bytes, int]) -> tuple[object, int]:
        import torch
        from torchvision.io import decode_jpeg

        return self._steps(decode_jpeg(torch.frombuffer(bytearray(sample[0]), dtype=torch.uint8))), sample[1]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """LitData's processes print their progress, which is no part of the table."""
    sys.stdout.flush()
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(own, 1)
        os.close(own)


def against_litdata(run: Run) -> Iterator[Row]:
    if not importlib.util.find_spec("litdata"):
        yield Row(WORK, "S3", "LitData", "did not run: `pip install litdata`")
        return
    root, workers = run.photos(PHOTOS), usable_cores()
    with serving(run.folder, DELAY) as server, tempfile.TemporaryDirectory(dir=run.folder) as folder:
        scratch = {"DATA_OPTIMIZER_CACHE_FOLDER": f"{folder}/a", "DATA_OPTIMIZER_DATA_CACHE_FOLDER": f"{folder}/b"}
        os.environ.update(scratch, LITDATA_DISABLE_VERSION_CHECK="1")
        import litdata
        from litdata.streaming import downloader

        # Its fast client has no setting for a server without TLS.
        getattr(downloader, "_OBSTORE_CLIENT_OPTIONS", {})["allow_http"] = "true"

        began, start_method = time.perf_counter(), multiprocessing.get_start_method()
        with quietly():
            litdata.optimize(
                sample_of, sorted(root.rglob("*.jpg")), f"{folder}/chunks", chunk_bytes="64MB", num_workers=workers
            )
        converting = time.perf_counter() - began
        multiprocessing.set_start_method(start_method, force=True)  # it leaves `spawn` set, which would slow its epoch

        def theirs(count: int) -> int:
            dataset = litdata.StreamingDataset(
                f"{server.s3}/{Path(folder).name}/chunks",
                cache_dir=os.environ["GPUFEED_CACHE_DIR"],
                shuffle=True,
                storage_options=server.options,
                transform=Decode(),
            )
            loader = litdata.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=count)
            return sum(len(images.to(run.device)) for images, _ in loader)

        warm_up(run, place := f"{server.s3}/{root.name}")
        variants = {f"LitData, {count} workers": lambda count=count: theirs(count) for count in (workers, workers + 1)}
        rates = first_epochs({**variants, "S3": lambda: epoch(sources.ImageFolder(place), run.device)})
    yield compared(rates, "S3", max(variants, key=lambda name: statistics.median(rates[name])))
    yield Row("converting those JPEGs first", "gpufeed: none", f"LitData: {converting:.1f} s, without the upload", "")


def write_shards(folder: Path, photos: Path, count: int) -> None:
    """Each is a link to one shard of 32 samples."""
    with tarfile.open(folder / "0000.tar", "w") as shard:
        for number, path in enumerate(sorted(photos.rglob("*.jpg"))[:32]):
            shard.add(path, f"{number}.jpg")
            label = tarfile.TarInfo(f"{number}.cls")
            label.size = 1
            shard.addfile(label, io.BytesIO(b"%d" % (number % 10)))
    for number in range(1, count):
        os.link(folder / "0000.tar", folder / f"{number:04}.tar")


def peak(url: str) -> int:
    with tempfile.TemporaryDirectory() as os.environ["GPUFEED_CACHE_DIR"]:
        epoch(sources.WebDataset(f"{url}/0000.tar"))
        with watching() as seen:
            epoch(sources.WebDataset(url))
    return max(seen)


def ten_times_the_shards(run: Run) -> Iterator[Row]:
    photos, few, peaks = run.photos(PHOTOS), run.size(32, 2), {}
    with serving(run.folder, DELAY) as server:
        for count in 10 * few, few:
            folder = run.kept(f"shards-{count}", lambda folder, count=count: write_shards(folder, photos, count))
            peaks[count] = apart(peak, f"{server.http}/{folder.name}")
    cells, growth = (
        (f"{count} shards: {size / MB:.0f} MB" for count, size in peaks.items()),
        peaks[10 * few] / peaks[few],
    )
    work = "tar shards on that server: peak memory of indexing and an epoch"
    yield Row(work, *cells, f"{growth:.2f}×", f"flat (< {FLAT:g}×)", growth < FLAT)


if __name__ == "__main__":
    main(__doc__, against_disk, ten_times_the_shards, against_litdata)
