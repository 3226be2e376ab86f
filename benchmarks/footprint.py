"""Measure memory in a process of its own, where nothing that ran earlier has left room in the allocator."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from gpufeed.tools.bench import generated

MB = 10**6


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def allocated() -> int:
    """The memory in use, without the pages of mapped files, which the system takes back as it needs them."""
    memory = psutil.Process().memory_info()
    return getattr(memory, "private", memory.rss - getattr(memory, "shared", 0))


def peak_resident() -> int:
    """The most that this process has held, libraries included. Linux only: `ru_maxrss` would count the parent's."""
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def at_rest() -> int:
    gc.collect()
    return allocated()


@contextlib.contextmanager
def watching() -> Iterator[list[int]]:
    """Yield a list that collects, every 2 ms, how far memory has grown."""
    before, seen, done = at_rest(), [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(allocated() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def write_links(root: Path, count: int) -> None:
    """An image folder with ImageNet's names and 1,000 files a class. Each class links one photo many times."""
    photo = generated.write_photos(root / ".source", 1)[0].read_bytes()
    for start in range(0, count, 1000):
        (folder := root / f"n{start:08}").mkdir()
        (first := folder / f"{folder.name}_0.JPEG").write_bytes(photo)
        for number in range(1, min(1000, count - start)):
            os.link(first, folder / f"{folder.name}_{number}.JPEG")
