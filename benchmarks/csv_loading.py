"""Time opening a clean CSV file as a `table` source against pandas.read_csv, and measure the memory that stays.

Run: python benchmarks/csv_loading.py [--megabytes 100] [--repeats 5] [--decimals 6]
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import multiprocessing
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from gpufeed import sources
from gpufeed.sources.base import whole

COLUMNS = 50


def write_table(path: Path, megabytes: float, decimals: int = 6) -> None:
    """Generated data: floats, and a class."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(1000, COLUMNS)).round(decimals)).add_prefix("x")
    frame["label"] = rng.choice(["cat", "dog", "bird"], len(frame))
    header, rows = frame.to_csv(index=False).encode().split(b"\n", 1)
    path.write_bytes(header + b"\n" + rows * max(1, round(megabytes * 1e6 / len(rows))))


def open_table(path: Path) -> np.ndarray:
    return sources.Table(path, target="label")._open(None, whole).columns["features"].data


def read_on_one_thread(path: Path) -> None:
    """Recent pandas reads large files on several threads, and older releases lack the option."""
    threads = hasattr(pd.options.mode, "max_threads")
    with pd.option_context("mode.max_threads", 1) if threads else contextlib.nullcontext():
        pd.read_csv(path)


def seconds(path: Path, repeats: int) -> list[float]:
    """Median times of gpufeed, of pandas, and of pandas on one thread, interleaved."""
    times = {open_table: [], pd.read_csv: [], read_on_one_thread: []}
    for _ in range(repeats + 1):
        for read, taken in times.items():
            start = time.perf_counter()
            read(path)
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times.values()]


def memory(path: Path, warm_up: Path) -> tuple[int, int, int]:
    """Bytes of float32, and resident bytes added at the peak and afterwards. It needs a process of its own."""
    open_table(warm_up)
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    features = open_table(path)
    done.set()
    watcher.join()
    gc.collect()
    return features.nbytes, max(seen) - seen[0], process.memory_info().rss - seen[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--decimals", type=int, default=6, help="17 is what DataFrame.to_csv writes")
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        warm_up, path = Path(folder, "warm_up.csv"), Path(folder, "table.csv")
        write_table(warm_up, 1)
        for megabytes in arguments.megabytes / 10, arguments.megabytes:
            write_table(path, megabytes, arguments.decimals)
            ours, theirs, single = seconds(path, arguments.repeats)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                floats, peak, kept = pool.apply(memory, (path, warm_up))
            results.append((ours, peak))
            print(
                f"{path.stat().st_size / 1e6:4.0f} MB: gpufeed {ours:.2f} s, pandas {theirs:.2f} s "
                f"({theirs / ours:.2f}x as fast), on one thread {single:.2f} s ({single / ours:.2f}x); "
                f"peak {peak / 1e6:.0f} MB; kept {kept / 1e6:.0f} MB ({kept / floats:.2f}x its float32 bytes)"
            )
    (small_time, small_peak), (large_time, large_peak) = results
    print(f"ten times the rows: {large_time / small_time:.1f}x the time, {large_peak / small_peak:.1f}x the peak")


if __name__ == "__main__":
    main()
