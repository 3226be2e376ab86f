"""Match images with the files that annotate them."""

from __future__ import annotations

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io.formats import advice_on
from gpufeed.io.locations import Location
from gpufeed.io.urls import Url
from gpufeed.sources.base import existing
from gpufeed.sources.listing.scan import walk


def stem(name: str) -> str:
    """A path without its extension."""
    return os.path.splitext(name)[0]


def tidy(name: str) -> str:
    """A name without spaces at its ends, and with its accents composed, which macOS stores apart."""
    return unicodedata.normalize("NFC", name.strip())


def find_files(
    given: Location | Sequence[Any], key: str, wanted: Callable[[str], bool], what: str
) -> tuple[Location, list[str]]:
    """A folder and the `wanted` files under it, or the working directory and the files of a list. Never none."""
    if not isinstance(given, Location):
        if any(isinstance(file, Url) for file in given):
            return _on_one_server(given, key)
        if not given or not all(isinstance(file, str | os.PathLike) for file in given):
            raise ConfigError(f"`{key}` must be a folder or a list of {what}. For pixels, use sources.Arrays.", key=key)
        return Path.cwd(), [os.fspath(file) for file in given]
    folder = existing(given, key, "folder")
    names = []
    with progress(f"Scanning {folder}") as advance:
        for name in walk(folder):
            if wanted(name):
                names.append(name)
            advance(1)
    if not names:
        raise DataError(f"{folder} holds no {what}. Give their folder as `{key}`.{advice_on(walk(folder))}", key=key)
    return folder, names


def _on_one_server(urls: Sequence[Any], key: str) -> tuple[Url, list[str]]:
    tops = [url.at(url.host) for url in urls if isinstance(url, Url)]
    if len(tops) < len(urls) or len(set(tops)) > 1:
        raise ConfigError(f"The files of `{key}` must all be local, or all on one server. Correct the list.", key=key)
    return tops[0], [os.path.join(*url.parts[1:]) for url in urls]


class ByStem:
    """Files by their path without its extension, or by its last part alone where that is safe."""

    def __init__(self, folder: Location, names: Iterable[str], partners: Iterable[str]) -> None:
        """`partners` are the stems that will be looked up."""
        self._folder = folder
        self._by_path: dict[str, list[str]] = {}
        self._by_name: dict[str, list[str]] = {}
        for name in names:
            self._by_path.setdefault(tidy(stem(name)), []).append(name)
            self._by_name.setdefault(os.path.basename(tidy(stem(name))), []).append(name)
        partners = set(map(tidy, partners))
        self._partners = Counter(map(os.path.basename, partners))
        self._mirrored = set(map(os.path.dirname, partners)).intersection(map(os.path.dirname, self._by_path))

    def find(self, wanted: str, partner: str | Location) -> str | None:
        """The file with the stem `wanted`, if there is one. It is an error if there are two."""
        wanted = tidy(wanted)
        found, last = self._by_path.get(wanted), os.path.basename(wanted)
        # Videos cut into frames give every folder the same names, and there only the whole path tells them apart.
        if found is None and self._partners[last] == 1 and os.path.dirname(wanted) not in self._mirrored:
            found = [name for name in self._by_name.get(last, ()) if os.path.dirname(tidy(name)) not in self._mirrored]
        if found and len(found) > 1:
            raise DataError(
                f"{partner}: both {self._folder / found[0]} and {self._folder / found[1]} have its stem, so either "
                "could belong to it. Remove or rename one."
            )
        return found[0] if found else None


def note_unused(folder: Location, names: Iterable[str], used: Iterable[str | None], what: str) -> list[str]:
    """A warning, and a note for the plan, if some of `names` have no image."""
    unused = sorted(set(names).difference(used))
    if not unused:
        return []
    note = f"{len(unused):,} {what} in {folder}, such as {unused[0]}, have no image and are left out."
    warn(note)
    return [note]


def portable(name: str) -> str:
    """A path from an annotation, which may have been written on another system, as this one spells it."""
    return os.path.normpath(name.strip().replace("\\", "/"))


def distinct(names: Sequence[str], ids: Sequence[Any]) -> list[str]:
    """Class names, with the id added to those that repeat, since classes are told apart by name."""
    names = [tidy(name) for name in names]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for name, number in zip(names, ids, strict=True)]
