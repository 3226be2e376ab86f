"""How cost grows at ten times the data. 10× is linear, and 1× is no growth."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator

import imagenet
from footprint import write_links
from harness import Row, Run, main, speed

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours


def compare(run: Run, work: str, openers: dict[int, Callable[[], Pipeline]]) -> Iterator[Row]:
    """`openers` has the smaller size first."""
    starts: dict[str, list[float]] = {f"{size:,}": [] for size in openers}
    pipelines = {}
    for _ in range(3):
        for name, opener in zip(starts, openers.values(), strict=True):
            began = time.perf_counter()
            pipelines[name] = opener()
            with gpufeed.DataLoader(pipelines[name], 64, shuffle=True, device=run.device) as loader:
                next(batches := iter(loader))
                starts[name].append(time.perf_counter() - began)
                del batches
    small, large = starts
    first = {name: statistics.median(times) for name, times in starts.items()}
    cells = (f"{name}: {first[name] * 1000:,.0f} ms" for name in (large, small))
    yield Row(f"{work}: from opening to the first batch", *cells, f"{first[large] / first[small]:.1f}×")

    results = run.race([ours(name, pipeline, run.device, 64, shuffle=True) for name, pipeline in pipelines.items()])
    cost = results[small].samples_per_s / results[large].samples_per_s
    yield Row(f"{work}: time per sample", speed(results[large]), speed(results[small]), f"{cost:.2f}×")


def table(run: Run) -> Iterator[Row]:
    def opener(rows: int) -> Callable[[], Pipeline]:
        features, labels = generated.table(rows)
        return lambda: Pipeline(sources.Arrays({"x": features, "y": labels}))

    rows = run.size(500_000, 128)
    return compare(run, "table rows", {rows: opener(rows), 10 * rows: opener(10 * rows)})


def files(run: Run) -> Iterator[Row]:
    def opener(count: int) -> Callable[[], Pipeline]:
        root = run.kept(f"links-{count}", lambda root: write_links(root, count))
        return lambda: imagenet.pipeline(root, imagenet.training)

    count = run.size(100_000, 128)
    return compare(run, "JPEG files", {count: opener(count), 10 * count: opener(10 * count)})


if __name__ == "__main__":
    main(__doc__, table, files)
