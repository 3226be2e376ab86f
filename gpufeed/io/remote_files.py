"""Lists of files that lie on a server."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpufeed.base.process import ProcessBound
from gpufeed.errors import DataError, Unreachable
from gpufeed.io import credentials, locations, remote
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files, Paths, Strings
from gpufeed.io.locations import Location
from gpufeed.io.one_file import Judge, read_file
from gpufeed.io.urls import URL_START, Url


def files_at(
    names: Iterable[Any] | Strings, root: Location | str = "", options: Mapping[str, Any] | None = None
) -> Files:
    """Files by their names under `root`. A name may also be a whole path, or a whole URL.

    Such a URL gets `options` if they were given for its server.
    """
    if not isinstance(names, Strings):
        names = Strings(name.address if isinstance(name, Url) else os.fspath(name) for name in names)
    is_remote = isinstance(root, Url) or (names.holds("://") and any(map(URL_START.match, names)))
    return RemoteFiles(names, root, options) if is_remote else Paths(names, root)  # type: ignore[arg-type]


class OtherVersion(bytearray):
    """A file's bytes that may not be those which its `identity` stands for, and so must not be kept under it."""


class RemoteFiles(Files):
    """Files that are each fetched whole, with one request."""

    remote = True

    def __init__(self, names: Strings, root: Location | str, options: Mapping[str, Any] | None) -> None:
        self._names, self._root = names, root
        self._options = credentials.for_names(options, names)
        self._listings = _Listings()
        #: By row, the size and the hash of the version that `identity` last stood for. 0 if it has not been asked.
        self._sizes, self._versions = np.zeros(len(names), np.int64), np.zeros(len(names), np.uint32)
        self._outdated = np.zeros(len(names), bool)

    def __len__(self) -> int:
        return len(self._names)

    def location(self, row: int) -> Url | str:
        name, root = self._names[row], self._root
        if url := Url.parse(name):
            return replace(url, options=credentials.for_url(self._options, url)) if self._options else url
        return root / name if isinstance(root, Url) else os.path.join(root, name)

    def name(self, row: int) -> str:
        return str(self.location(row))

    def read(self, row: int) -> bytearray:
        place = self.location(row)
        if not isinstance(place, Url):
            return read_file(place)
        data, got = remote.fetch(place)
        other_size = self._sizes[row] not in (0, len(data))
        other_version = got.version is not None and self._versions[row] not in (0, _hashed(got.version))
        self._outdated[row] = other_size or other_version
        return OtherVersion(data) if self._outdated[row] else bytearray(data)

    def gave_other_version(self, row: int) -> bool:
        return bool(self._outdated[row])

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        return read_file(self.location(row), judge)

    def identity(self, row: int) -> bytes | None:
        place = self.location(row)
        listed = self._listings.info(place) if isinstance(place, Url) and not place.is_web else None
        found = listed or locations.info(place)
        if found is None or found.version is None:
            return None
        self._sizes[row], self._versions[row] = found.size or 0, _hashed(found.version)
        return locations.identity(place, found)


def _hashed(version: str) -> int:
    return zlib.crc32(version.encode(errors="replace"))


class _Listing(NamedTuple):
    """A folder's files, without a Python object for any."""

    #: The digests of their names, in order.
    names: np.ndarray
    #: -1 where it is not known.
    sizes: np.ndarray
    versions: Strings

    @classmethod
    def of(cls, folder: Url) -> _Listing:
        try:
            found = remote.listing(folder)
        except Unreachable:
            raise
        except DataError:  # each file is then asked for its own version
            found = {}
        files = sorted((digest(name), info) for name, info in found.items() if info.version)
        sizes = np.array([-1 if info.size is None else info.size for _, info in files], np.int64)
        return cls(np.array([name for name, _ in files], "S16"), sizes, Strings(str(info.version) for _, info in files))

    def find(self, name: str) -> remote.Info | None:
        key = digest(name).rstrip(b"\0")
        at = int(self.names.searchsorted(key))
        if at == len(self.names) or self.names[at] != key:
            return None
        return remote.Info(False, int(self.sizes[at]) if self.sizes[at] >= 0 else None, self.versions[at])


class _Listings(ProcessBound):
    """One request tells the versions of a thousand objects, where asking for each would be as slow as reading it."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Url, _Listing] = {}
        self._locks: dict[Url, threading.Lock] = {}

    def info(self, url: Url) -> remote.Info | None:
        folder = url.parent
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in self._known:
                self._known[folder] = _Listing.of(folder)
        return self._known[folder].find(url.name)

    def disown(self) -> None:
        self._locks = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Listings, ()
