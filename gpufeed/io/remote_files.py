"""Lists of files that lie on a server."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpufeed.base.process import ProcessBound
from gpufeed.io import locations, remote
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files, Judge, Paths, Strings, read_file
from gpufeed.io.locations import Location
from gpufeed.io.urls import URL_START, Url


def files_at(
    names: Iterable[Any] | Strings, root: Location | str = "", options: Mapping[str, Any] | None = None
) -> Files:
    """Files by their names under `root`. A name may also be a whole path, or a whole URL, which gets `options`."""
    if not isinstance(names, Strings):
        names = Strings(name.address if isinstance(name, Url) else os.fspath(name) for name in names)
    is_remote = isinstance(root, Url) or (names.holds("://") and any(map(URL_START.match, names)))
    return RemoteFiles(names, root, options) if is_remote else Paths(names, root)  # type: ignore[arg-type]


class RemoteFiles(Files):
    remote = True

    def __init__(self, names: Strings, root: Location | str, options: Mapping[str, Any] | None) -> None:
        self._names, self._root, self._options = names, root, options
        self._listings = _Listings()

    def __len__(self) -> int:
        return len(self._names)

    def location(self, row: int) -> Url | str:
        name, root = self._names[row], self._root
        return Url.parse(name, self._options) or (root / name if isinstance(root, Url) else os.path.join(root, name))

    def name(self, row: int) -> str:
        return str(self.location(row))

    def read(self, row: int) -> bytearray:
        return read_file(self.location(row))

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        return read_file(self.location(row), judge)

    def identity(self, row: int) -> bytes | None:
        place = self.location(row)
        listed = isinstance(place, Url) and not place.is_web and self._listings.identity(place)
        return listed or locations.identity(place)


class _Listings(ProcessBound):
    """One request tells the versions of a thousand objects, where asking for each would be as slow as reading it."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Url, tuple[np.ndarray, np.ndarray]] = {}
        self._locks: dict[Url, threading.Lock] = {}

    def identity(self, url: Url) -> bytes | None:
        folder, name = url.parent, digest(url.name).rstrip(b"\0")
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in self._known:
                self._known[folder] = _identities(folder)
        names, identities = self._known[folder]
        at = names.searchsorted(name)
        return identities[at].tobytes() if at < len(names) and names[at] == name else None

    def disown(self) -> None:
        self._locks = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listings, ()


def _identities(folder: Url) -> tuple[np.ndarray, np.ndarray]:
    """The sorted digests of its files' names, and their identities."""
    found: dict[str, remote.Info] = {}
    with contextlib.suppress(remote.Missing, remote.Denied):
        found = remote.listing(folder)
    pairs = sorted(
        (digest(name), locations.identity(folder / name, info)) for name, info in found.items() if info.version
    )
    return np.array([name for name, _ in pairs], "S16"), np.array([identity for _, identity in pairs], "V16")
