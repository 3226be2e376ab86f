"""Look into folders and compare paths, on disk or on a server alike."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpufeed.errors import DataError, Unreachable
from gpufeed.io import locations, remote
from gpufeed.io.locations import Location
from gpufeed.io.overlap import overlapped
from gpufeed.io.urls import Info, Url
from gpufeed.sources.listing.scan import entries, is_hidden, is_pattern


class Folders:
    """Answers the recognisers' many questions about what is where. A server is asked once for each folder."""

    def __init__(self, data: Location) -> None:
        """`data` is what the user has named. On a server it must be there, even if its folder cannot be listed."""
        self._listings: dict[Url, dict[str, Info]] = {}
        #: Why a folder on a server could not be listed.
        self._failures: dict[Url, DataError] = {}
        #: The data and the folders above it, which need not be listed to know what they are.
        self._known: dict[Url, Info] = {}
        if isinstance(data, Url):
            place = next(one for one in (data, *data.parents) if not is_pattern(one))
            info = remote.info(place)
            if info.is_folder:
                self.entries(place)  # it raises if the data cannot be listed
            self._known = {place: info} | dict.fromkeys(place.parents, Info(True))

    def entries(self, folder: Location) -> tuple[list[str], list[str]]:
        """The names of its visible subfolders and files, each sorted. Or a DataError if it cannot be listed."""
        if not isinstance(folder, Url):
            return entries(folder)
        found = sorted(self._listing(folder).items())
        if not found and folder in self._failures:
            raise self._failures[folder]
        return [name for name, one in found if one.is_folder], [name for name, one in found if not one.is_folder]

    def list_ahead(self, folders: Sequence[Location]) -> None:
        """Have a server list these folders all at once."""
        urls = [folder for folder in folders if isinstance(folder, Url)]
        list(overlapped(self._listing, urls, next(iter(urls), None)))

    def matching(self, folder: Location, pattern: str) -> list[Location]:
        """The files directly in `folder` whose names match a glob, in order."""
        names = self.entries(folder)[1] if self.is_folder(folder) else []
        return [folder / name for name in fnmatch.filter(names, pattern)]

    def exists(self, place: Location) -> bool:
        return self._info(place) is not None

    def is_folder(self, place: Location) -> bool:
        return (found := self._info(place)) is not None and found.is_folder

    def is_file(self, place: Location) -> bool:
        """Whether it is a regular file, and so no pipe, which would never end."""
        return self.exists(place) and not self.is_folder(place) if isinstance(place, Url) else os.path.isfile(place)

    def size_of(self, place: Location) -> int:
        """0 where it is not known."""
        return (found.size or 0) if (found := self._info(place)) else 0

    def _info(self, place: Location) -> Info | None:
        if not isinstance(place, Url):
            return locations.info(place)
        if place in self._known:
            return self._known[place]
        if place.parent == place or "//" in place.path:  # another server, or an absolute path from an annotation
            return None
        # Going by the folders above spares a request for each path that a table's cell might be.
        return self._listing(place.parent).get(place.name) if self.is_folder(place.parent) else None

    def _listing(self, folder: Url) -> dict[str, Info]:
        if folder not in self._listings:
            try:
                found = {name: info for name, info in remote.listing(folder).items() if not is_hidden(name)}
            except Unreachable:
                raise
            except DataError as error:
                found, self._failures[folder] = {}, error
            known = {one.name: info for one, info in self._known.items() if one.parent == folder != one}
            self._listings[folder] = found | known
        return self._listings[folder]


def relative(place: Location, start: Location) -> str:
    """As `os.path.relpath`."""
    return os.path.relpath(_as_path(place), _as_path(start))


def _as_path(place: Location) -> Path:
    return Path(os.sep, place.host, *place.parts[1:]) if isinstance(place, Url) else place


def common_folder(places: Iterable[Location]) -> Location:
    """The deepest folder that is, or holds, each of them."""
    first, *others = places
    shared = len(os.path.commonprefix([first.parts, *(other.parts for other in others)]))  # noqa: RUF071
    return (first, *first.parents)[len(first.parts) - shared]


def with_parts(place: Location, parts: Sequence[str]) -> Location:
    """The path with these `parts`, on the disk or the server of `place`."""
    return place.at(place.host) / "/".join(parts[1:]) if isinstance(place, Url) else Path(*parts)
