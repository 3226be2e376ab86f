"""List a folder's upper levels once, for the recognisers to search."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpufeed.base.progress import progress
from gpufeed.errors import DataError, Unreachable
from gpufeed.io import locations
from gpufeed.sources.listing.pairing import stem
from gpufeed.sources.listing.scan import entries, is_image
from gpufeed.tools.init import sketch

PROBES = 8
#: The name of a file or an array that holds what is to be predicted.
TARGET_NAME = re.compile(r"(?<![a-z])y(?![a-z])|target|label|class|mask|out|truth|obs", re.I)

_DEPTH, _MOST_FOLDERS = 5, 20_000
_SPLIT_WORDS = {
    "train": re.compile(r"(?<![a-z])train(ing|set)?(?![a-z])", re.I),
    "val": re.compile(r"(?<![a-z])(val|valid|validation|valset|dev|eval)(?![a-z])", re.I),
    "test": re.compile(r"(?<![a-z])test(ing|set)?(?![a-z])", re.I),
}


class Omission(NamedTuple):
    """Something that the pipeline does not read."""

    what: str
    why: str
    #: Training would miss it, as it would labelled samples or a split. Then `why` says what to do.
    serious: bool = False

    def __str__(self) -> str:
        return f"{self.what}: {self.why}"


@dataclass(frozen=True)
class Candidate:
    """A `source` mapping that may be one split of the data. Its paths are absolute."""

    source: dict[str, Any]
    split: str | None
    #: The reason for each setting that is a guess.
    reasons: dict[str, str] = field(default_factory=dict)
    omissions: tuple[Omission, ...] = ()
    #: The data set's own lists of its splits, which were followed. What they lack is left out on purpose.
    lists: tuple[Path, ...] = ()
    labelled: bool = True
    #: The files of a table, whose `path` may be a glob.
    parts: tuple[Path, ...] = ()
    #: By split, the `where` that selects its rows, if a column of the table assigns them.
    where: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def paths(self) -> list[Path]:
        """The files and folders that the source names."""
        values = [*self.source.values(), *(one["path"] for one in self.source.get("fields", {}).values())]
        return list(dict.fromkeys(value for value in values if isinstance(value, Path)))


@dataclass(frozen=True, eq=False)
class Folder:
    path: Path
    #: How many files it has of each extension, with all images as "image".
    counts: Counter[str]
    #: It has folders that lie too deep, or are too many, to be listed.
    cut_short: bool = False

    def names(self, kind: str) -> list[str]:
        return [name for name in entries(self.path)[1] if kind_of(name) == kind]

    @functools.cached_property
    def image_stems(self) -> frozenset[str]:
        return frozenset(map(stem, self.names("image")))


class Survey:
    """What lies in the folder `data`. If `data` is a file, it is the only annotation, and images may lie around it.

    `target` is what the user wants predicted: columns, an array, or a part of each sample in a shard.
    """

    def __init__(self, data: Path, target: Sequence[str] = ()) -> None:
        self.target = list(target)
        self.file = None if data.is_dir() else data
        self.root = data if self.file is None else next(folder for folder in data.parents if folder.is_dir())

    @functools.cached_property
    def folders(self) -> list[Folder]:
        return _list(self.root, _DEPTH if self.file is None else 3)

    @functools.cached_property
    def around(self) -> list[Folder]:
        """Where annotated images may be. In the usual layouts, their folder stands beside that of the annotations."""
        return self.folders if self.holding("image") else self.beside

    @functools.cached_property
    def beside(self) -> list[Folder]:
        return _list(self.root.parent, 2)

    def holding(self, kind: str) -> list[Folder]:
        return [folder for folder in self.folders if folder.counts[kind]]

    def files(self, *kinds: str) -> list[Path]:
        if self.file is not None:
            return [self.file] if kind_of(self.file.name) in kinds else []
        return [folder.path / name for kind in kinds for folder in self.holding(kind) for name in folder.names(kind)]

    def name(self, path: str | Path) -> str:
        """As messages give it: from the surveyed folder on."""
        return os.path.normpath(os.path.join(self.root.name, os.path.relpath(path, self.root)))

    def split_of(self, *paths: Path) -> str | None:
        """The split that the paths' names show, below the surveyed folder."""
        inside = (os.path.relpath(path, self.root) for path in paths)
        return next(filter(None, (split_named(part) for path in inside for part in Path(path).parts)), None)

    def nearest(self, path: Path, folders: Iterable[Folder]) -> list[Folder]:
        """Those that could belong with `path`, the most likely first. Those of another split cannot."""
        own = self.split_of(path)

        def distance(folder: Folder) -> tuple[bool, int, int]:
            differing = set(path.parts) ^ set(folder.path.parts)
            return self.split_of(folder.path) != own, len(differing), len(folder.path.parts)

        return sorted((one for one in folders if own is None or self.split_of(one.path) in (own, None)), key=distance)


def kind_of(name: str) -> str:
    return "image" if is_image(name) else os.path.splitext(name.lower().removesuffix(".gz"))[1][1:]


def split_named(name: str) -> str | None:
    found = [split for split, pattern in _SPLIT_WORDS.items() if pattern.search(name)]
    return found[0] if len(found) == 1 else None


def without_split(name: str) -> str:
    for pattern in _SPLIT_WORDS.values():
        name = pattern.sub("", name)
    return re.sub(r"([-_. ])[-_. ]+", r"\1", name).strip("-_. ")


def spread(items: list[Any], count: int) -> list[Any]:
    return items[:: -(-len(items) // count) or 1]


def common_folder(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath(list(paths)))


def start_of(path: Path, size: int = 4096) -> bytes:
    """A file's first bytes, in which ASCII can be searched for whatever the encoding."""
    try:
        if path.is_file():  # a pipe would never end
            start = locations.read_start(sketch.origin(path), size)
            return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except Unreachable:
        raise
    except (OSError, DataError):
        pass
    return b""


def _list(root: Path, depth: int) -> list[Folder]:
    sketch.fill(root, depth, _MOST_FOLDERS)
    found: list[Folder] = []
    pending, seen = deque([(root, 0)]), set()
    with progress(f"Looking at {root}") as advance:
        while pending:
            path, level = pending.popleft()
            if (real := os.path.realpath(path)) in seen:
                continue
            seen.add(real)
            with contextlib.suppress(DataError):  # if it is part of the data, opening the source says so
                folders, files = entries(path)
                room = level < depth and len(found) + len(pending) < _MOST_FOLDERS
                found.append(Folder(path, Counter(map(kind_of, files)), bool(folders) and not room))
                pending += [(path / name, level + 1) for name in folders if room]
            advance(1)
    return found
