"""Find the files in a folder, or those that a pattern names, on disk or on a server."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufeed.errors import ConfigError, DataError
from gpufeed.io import locations, remote
from gpufeed.io.braces import expand_braces
from gpufeed.io.locations import Location
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote import Info
from gpufeed.io.urls import Url
from gpufeed.sources.base import existing
from gpufeed.sources.kinds import IMAGES

_DEEPEST = 32
_EXTENSION = re.compile(r"\.\w+$")
_WILD = re.compile(r"[*?[]")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_hidden(name: str) -> bool:
    """Whether a file or folder is what an operating system or a notebook leaves behind, or Hadoop's folder marker."""
    return name.startswith(".") or name.lower() in _CLUTTER or name.endswith("_$folder$")


def is_image(name: str) -> bool:
    """Whether the name's extension is an image's. The content decides the format."""
    return IMAGES.has(name)


def entries(folder: str | Location) -> tuple[list[str], list[str]]:
    """The names of a folder's visible subfolders and files, each sorted."""
    folders: list[str] = []
    files: list[str] = []
    if isinstance(folder, Url):
        for name, info in sorted(_visible(folder).items()):
            (folders if info.is_folder else files).append(name)
        return folders, files
    try:
        with os.scandir(folder) as found:
            for entry in found:
                if not is_hidden(entry.name):
                    (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise DataError(f"{folder}: cannot be listed ({error.strerror}). Check its permissions and links.") from None
    return sorted(folders), sorted(files)


def _visible(folder: Url) -> dict[str, Info]:
    return {name: info for name, info in remote.listing(folder).items() if not is_hidden(name)}


def walk(root: str | Location) -> Iterator[str]:
    """The visible files under `root`, relative to it, in torchvision's order. Links are followed."""
    listed = _remote_folders(root) if isinstance(root, Url) else _local_folders(root)
    for folder in sorted(listed):
        prefix = os.path.join(folder, "")
        for name in listed.pop(folder):
            yield prefix + name


def _local_folders(root: str | Path) -> dict[str, list[str]]:
    listed: dict[str, list[str]] = {}
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        folder, above = pending.pop()
        real = os.path.realpath(os.path.join(root, folder))
        if real in above:
            raise DataError(f"{os.path.join(root, folder)}: this link leads back to {real}. Remove the link.")
        subfolders, listed[folder] = entries(os.path.join(root, folder))
        pending += [(os.path.join(folder, name), (*above, real)) for name in subfolders]
    return listed


def _remote_folders(root: Url) -> dict[str, list[str]]:
    """A level at a time, with all its folders at once."""
    listed: dict[str, list[str]] = {}
    level = [""]
    while level:
        if level[0].count(os.sep) > _DEEPEST:
            raise DataError(f"{root / level[0]}: these folders seem never to end. Remove the link on the server.")
        found = dict(zip(level, overlapped(entries, [root / folder for folder in level], root), strict=True))
        listed |= {folder: files for folder, (_, files) in found.items()}
        level = [os.path.join(folder, name) for folder, (subfolders, _) in found.items() for name in subfolders]
    return listed


def is_pattern(place: Location) -> bool:
    return bool(re.search(r"[*?[{]", str(place))) and not locations.is_file(place) and not locations.is_folder(place)


def matching(pattern: Location, key: str, what: str, folders_too: bool = False) -> list[tuple[Location, Info]]:
    """The files and folders that the setting `key` names, in order. It may have braces, and be a glob for files.

    Each alternative of the braces must give something. `what` is the plural of what is looked for. With `folders_too`,
    a glob that ends in an extension also gives the folders of such a name, as Spark writes `sales.parquet/`.
    """
    if isinstance(pattern, Url):
        places: list[Location] = [pattern.at(path) for path in expand_braces(pattern.path, key)]
    else:
        whole = os.path.abspath(os.path.expanduser(pattern))
        places = [pattern] if os.path.exists(whole) or "{" not in whole else list(map(Path, expand_braces(whole, key)))

    def find(place: Location) -> list[tuple[Location, Info]]:
        folders = folders_too and bool(_EXTENSION.search(place.name))
        found = _on_server(place, folders) if isinstance(place, Url) else _on_disk(place, key, folders)
        if not found:
            raise ConfigError(f"`{key}`: {place} gives no {what}. Check the folder and the pattern.", key=key)
        return found

    return [one for found in overlapped(find, places, pattern) for one in found]


def _on_disk(place: Path, key: str, folders: bool) -> list[tuple[Location, Info]]:
    path = Path(os.path.abspath(os.path.expanduser(place)))
    # The folders that exist may have brackets in their names.
    base = next((parent for parent in path.parents if os.path.isdir(parent)), path)
    if os.path.exists(path) or not _WILD.search(os.path.relpath(path, base)):
        return _described([existing(place, key)])
    matches = [base / match for match in sorted(glob.glob(os.path.relpath(path, base), root_dir=base, recursive=True))]
    return _chosen(_described([match for match in matches if os.path.isfile(match) or os.path.isdir(match)]), folders)


def _described(places: Sequence[Location]) -> list[tuple[Location, Info]]:
    return [(place, info) for place in places if (info := locations.info(place))]


def _on_server(url: Url, folders: bool) -> list[tuple[Location, Info]]:
    if not is_pattern(url):
        return [(url, remote.info(url))]
    base = next(parent for parent in url.parents if not _WILD.search(str(parent)) or parent.parent == parent)
    return _chosen(sorted(_glob(base, url.relative_to(base).parts), key=lambda found: str(found[0])), folders)


def _chosen(matches: list[tuple[Location, Info]], folders: bool) -> list[tuple[Location, Info]]:
    """A glob's files. With `folders`, also those of its folders inside which it has matched nothing."""
    if not folders or not any(info.is_folder for _, info in matches):
        return [(place, info) for place, info in matches if not info.is_folder]
    entered = {place.parts[:depth] for place, _ in matches for depth in range(len(place.parts))}
    return [(place, info) for place, info in matches if place.parts not in entered]


def _glob(folder: Url, parts: Sequence[str]) -> Iterator[tuple[Location, Info]]:
    """Only the folders that can match are listed."""
    deep = parts[0] == "**"
    wanted, *rest = (parts[1:] or ["*"]) if deep else parts
    below = []
    for name, info in _visible(folder).items():
        matches = name == wanted or fnmatch.fnmatchcase(name, wanted)
        if info.is_folder:
            below += [(folder / name, parts)] * deep + [(folder / name, rest)] * (matches and bool(rest))
        if matches and not rest:
            yield folder / name, info
    for found in overlapped(lambda pair: list(_glob(*pair)), below, folder):
        yield from found
