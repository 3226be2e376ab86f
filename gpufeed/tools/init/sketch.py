"""A server's folders as local ones with empty files, so that one set of recognisers serves both.

They search the sketch by name, and read what a file holds from its `origin`.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpufeed.base.progress import progress
from gpufeed.errors import DataError
from gpufeed.io import remote
from gpufeed.io.locations import Location
from gpufeed.io.overlap import overlapped
from gpufeed.io.urls import Url
from gpufeed.sources.listing.scan import is_hidden, is_image


class _Sketch:
    """The folder `top` stands for the whole server or bucket of `data`."""

    def __init__(self, data: Url, folder: Path) -> None:
        self.server = replace(data, path=data.host)
        self.top = folder / (re.sub(r"[^\w.-]", "_", data.host).strip(".") or "server")
        self.sizes: dict[Path, int] = {}
        self._subfolders: dict[Path, list[Path]] = {}

    def url(self, path: Path) -> Url:
        return self.server / "/".join(path.relative_to(self.top).parts)

    def fill(self, root: Path, depth: int, most: int) -> None:
        level = [root]
        with progress(f"Listing {self.url(root)}") as advance:
            for _ in range(depth + 1):
                new = [path for path in level if path not in self._subfolders]
                for path, found in zip(new, overlapped(self._listing, new, self.server), strict=True):
                    self.add(path, found)
                    advance(1)
                most -= len(level)
                level = [below for path in level for below in self._subfolders[path]][: max(most, 0)]

    def add(self, folder: Path, found: dict[str, remote.Info]) -> None:
        self._subfolders[folder] = []
        folder.mkdir(parents=True, exist_ok=True)
        for name, info in found.items():
            if is_hidden(name) or Path(name).parts != (name,) or Path(name).anchor:
                continue
            try:
                (folder / name).mkdir(exist_ok=True) if info.is_folder else (folder / name).touch()
            except (OSError, ValueError) as error:
                raise DataError(
                    f"{self.url(folder) / name}: init cannot note this name in the temporary folder "
                    f"({getattr(error, 'strerror', None) or error}). Write the pipeline file yourself."
                ) from None
            if info.is_folder:
                self._subfolders[folder].append(folder / name)
            elif not is_image(name):
                self.sizes[folder / name] = info.size or 0

    def _listing(self, folder: Path) -> dict[str, remote.Info]:
        with contextlib.suppress(
            remote.Missing, remote.Denied
        ):  # if it is part of the data, opening the source says so
            return remote.listing(self.url(folder))
        return {}


_current: contextvars.ContextVar[_Sketch | None] = contextvars.ContextVar("sketch", default=None)


@contextlib.contextmanager
def sketched(data: Location) -> Iterator[Path]:
    """A local path that stands for `data`."""
    if not isinstance(data, Url):
        yield data
        return
    with tempfile.TemporaryDirectory(prefix="gpufeed-") as folder:
        sketch = _Sketch(data, Path(os.path.realpath(folder)))
        path, info = sketch.top.joinpath(*data.parts[1:]), remote.info(data)
        if not Path(os.path.normpath(path)).is_relative_to(sketch.top):
            raise DataError(f"{data}: it leads above its server. Give the URL without `..`.")
        if info.is_folder:
            sketch.add(path, remote.listing(data))
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        token = _current.set(sketch)
        try:
            yield path
        finally:
            _current.reset(token)


def _holding(path: Path) -> _Sketch | None:
    sketch = _current.get()
    return sketch if sketch and path.is_relative_to(sketch.top) else None


def fill(root: Path, depth: int, most: int) -> None:
    """Have a sketch show the first `most` folders down to `depth` below `root`."""
    if sketch := _holding(root):
        sketch.fill(root, depth, most)


def origin(path: Path) -> Location:
    """Where the file really is."""
    return sketch.url(path) if (sketch := _holding(path)) else path


def size_of(path: Path) -> int:
    """0 where it is not known."""
    if sketch := _holding(path):
        return sketch.sizes.get(path, 0)
    return os.path.getsize(path) if os.path.exists(path) else 0


def local_name(name: str) -> str:
    """The path of what a source calls `name`."""
    if (sketch := _current.get()) and name.startswith(f"{sketch.server}/"):
        name = os.path.join(sketch.top, name.removeprefix(f"{sketch.server}/"))
    return os.path.normpath(name)


def with_urls(message: str) -> str:
    return message.replace(str(sketch.top), str(sketch.server)) if (sketch := _current.get()) else message
