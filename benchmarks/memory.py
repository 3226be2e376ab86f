"""The host memory that loaders take. Batches stay on the CPU, whatever --device says."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from pathlib import Path

import imagenet
import numpy as np
import pyarrow as pa
from footprint import MB, apart, at_rest, watching, write_links
from harness import Row, Run, main
from pyarrow import parquet

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed.runtime.prefetch import DEPTH
from gpufeed.tools.bench import generated

#: The allocator's own unrest. One leaked permutation of the table an epoch would add 200 MB.
FLAT = 10 * MB


def loader_of(pipeline: Pipeline, batch_size: int = 64, **arguments) -> gpufeed.DataLoader:
    return gpufeed.DataLoader(pipeline, batch_size, shuffle=True, device="cpu", **arguments)


def epochs(loader: gpufeed.DataLoader, count: int) -> None:
    for _ in range(count):
        collections.deque(loader, maxlen=1)


def abandon(loader: gpufeed.DataLoader, count: int) -> None:
    for _ in range(count):
        next(iter(loader))


def growth(action, loader: gpufeed.DataLoader, count: int) -> int:
    action(loader, max(count // 10, 1))  # until the allocator has the buffers that it goes on using
    before = at_rest()
    action(loader, count)
    return at_rest() - before


def flat(work: str, grown: int) -> Row:
    return Row(work, "growth", "", f"{grown / MB:+.1f} MB", f"flat (< {FLAT / MB:g} MB)", grown < FLAT)


def write_tables(folder: Path, rows: int) -> None:
    for name, count in ("warm_up", 1000), ("table", rows):
        features, labels = generated.table(count)
        columns = {f"x{number}": column for number, column in enumerate(features.T)}
        parquet.write_table(pa.table({**columns, "label": labels}), folder / f"{name}.parquet")


def measure_table(folder: Path, scale: float) -> tuple[int, int, int]:
    def opened(name: str) -> gpufeed.DataLoader:
        source = sources.Table(folder / f"{name}.parquet", target="label", target_type="class")
        epochs(loader := loader_of(Pipeline(source), engine="resident"), 2)
        return loader

    opened("warm_up")
    before = at_rest()
    loader = opened("table")
    taken = at_rest() - before
    return taken, growth(epochs, loader, max(round(50 * scale), 1)), growth(abandon, loader, max(round(200 * scale), 1))


def table(run: Run) -> Iterator[Row]:
    rows = run.size(500_000)
    folder, own = run.kept(f"table-{rows}", lambda folder: write_tables(folder, rows)), rows * (50 * 4 + 8)
    taken, over_epochs, over_iterators = apart(measure_table, folder, run.scale)
    cells = f"{taken / MB:.0f} MB", f"its own {own / MB:.0f} MB", f"{taken / own:.2f}×"
    yield Row("a resident table from Parquet", *cells, "≤ 1.3×", taken <= 1.3 * own)
    yield flat("the table, 50 epochs", over_epochs)
    yield flat("the table, 200 abandoned iterators", over_iterators)


def measure_streaming(root: Path, engine: str, scale: float) -> list[int]:
    loader = loader_of(imagenet.pipeline(root, imagenet.training), 4, engine=engine)
    actions = (epochs, 50), (abandon, 200), (abandon, 1000)
    return [growth(action, loader, max(round(count * scale), 1)) for action, count in actions]


def streaming(run: Run) -> Iterator[Row]:
    for engine in "auto", "torch":
        over_epochs, over_iterators, over_more = apart(measure_streaming, run.photos(64), engine, run.scale)
        yield flat(f"64 JPEGs, engine={engine}, 50 epochs", over_epochs)
        yield flat(f"64 JPEGs, engine={engine}, 200 abandoned iterators", over_iterators)
        yield flat(f"64 JPEGs, engine={engine}, 1,000 more", over_more)


def measure_cache(root: Path, budget: int) -> int:
    """What two epochs leave. Batches are small, so that the cache is most of it."""
    pipeline = imagenet.pipeline(root, imagenet.resized_training)
    with loader_of(pipeline, 8, engine="torch") as warm_up:
        abandon(warm_up, 2)
    before = at_rest()
    with loader_of(pipeline, 8, engine="torch", cache=True, memory_budget=budget) as loader:
        epochs(loader, 2)
        return at_rest() - before


def cache(run: Run) -> Iterator[Row]:
    budget = run.size(200 * MB)
    held = apart(measure_cache, run.photos(), budget) - apart(measure_cache, run.photos(), 0)
    cells = (
        f"{held / MB:.0f} MB more than with a budget of 0",
        f"a budget of {budget / MB:.0f} MB",
        f"{held / budget:.2f}×",
    )
    yield Row("a cache that would need twice its budget", *cells, f"≤ 1× (± {FLAT / MB:g} MB)", held <= budget + FLAT)


def write_array(folder: Path, rows: int) -> None:
    block = generated.table(1000, 1000)[0]
    np.save(folder / "warm_up.npy", block)
    array = np.lib.format.open_memmap(folder / "array.npy", "w+", np.float32, (rows, 1000))
    for start in range(0, rows, len(block)):
        array[start : start + len(block)] = block[: rows - start]
    array.flush()


def measure_array(folder: Path, budget: int) -> tuple[str, int, int]:
    epochs(loader_of(Pipeline(sources.Arrays({"x": folder / "warm_up.npy"})), 256, memory_budget=0), 1)
    with watching() as seen:
        loader = loader_of(Pipeline(sources.Arrays({"x": folder / "array.npy"})), 256, memory_budget=budget)
        epochs(loader, 1)
    plan = loader.explain()
    return plan.engine, max(seen), (DEPTH + 2) * plan.block * 256 * 4000


def large_array(run: Run) -> Iterator[Row]:
    rows, budget = run.size(500_000), run.size(200 * MB)
    folder = run.kept(f"array-{rows}", lambda folder: write_array(folder, rows))
    engine, peak, in_flight = apart(measure_array, folder, budget)
    work = f"an epoch of a {rows * 4000 / 1e9:g} GB array ({engine})"
    allowed, against = budget + in_flight, f"a budget of {budget / MB:.0f} MB, and {in_flight / MB:.0f} MB in flight"
    yield Row(work, f"a peak of {peak / MB:.0f} MB", against, f"{peak / allowed:.2f}×", "≤ 1×", peak <= allowed)


def measure_index(root: Path) -> tuple[int, int]:
    imagenet.pipeline(next(root.glob("n*")), imagenet.training)
    before = at_rest()
    with watching() as seen:
        pipeline = imagenet.pipeline(root, imagenet.training)
    kept = at_rest() - before
    del pipeline
    return kept, max(seen)


def index(run: Run) -> Iterator[Row]:
    count = run.size(1_000_000)
    kept, peak = apart(measure_index, run.kept(f"links-{count}", lambda root: write_links(root, count)))
    work = f"the index of {count:,} files"
    yield Row(work, f"a peak of {peak / MB:.0f} MB", "", f"{kept / MB:.0f} MB", "< 150 MB", kept < 150 * MB)


if __name__ == "__main__":
    main(__doc__, table, streaming, cache, large_array, index)
