"""List a folder's upper levels once, for the recognisers to search."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gpufeed.base.progress import progress
from gpufeed.errors import DataError, Unreachable
from gpufeed.io import locations
from gpufeed.io.locations import Location
from gpufeed.sources.audio import SOUNDS
from gpufeed.sources.kinds import IMAGES, FileKind
from gpufeed.sources.listing.pairing import stem
from gpufeed.sources.videos import VIDEOS
from gpufeed.tools.init.folders import Folders, relative

PROBES = 8
#: The kinds of file that have a folder source and a table source. A GIF counts as an image, which comes first.
MEDIA = (IMAGES, SOUNDS, VIDEOS)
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
    lists: tuple[Location, ...] = ()
    labelled: bool = True
    #: The files of a table, whose `path` may be a glob.
    parts: tuple[Location, ...] = ()
    #: By split, the `where` that selects its rows, if a column of the table assigns them.
    where: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: What it does not read, though that holds no data. It is named only where nothing else is left out.
    trifles: tuple[str, ...] = ()
    #: False where the usual steps cannot apply, as for a table whose features are all embeddings.
    takes_steps: bool = True
    #: The fields of a batch, where a caption is among them.
    fields: tuple[str, ...] = ()
    #: For pairs of pictures, the side of a crop.
    crop: int = 0

    @property
    def paths(self) -> list[Location]:
        """The files and folders that the source names."""
        values = [*self.source.values(), *(one["path"] for one in self.source.get("fields", {}).values())]
        return list(dict.fromkeys(value for value in values if isinstance(value, Location)))


@dataclass(frozen=True, eq=False)
class Folder:
    path: Location
    #: How many files it has of each extension, with all images as "image", and likewise "audio" and "video".
    counts: Counter[str]
    #: It has folders that lie too deep, or are too many, to be listed.
    cut_short: bool = False
    #: The names of its files, in order.
    files: Sequence[str] = ()
    _stems: dict[str, frozenset[str]] = field(default_factory=dict)

    def names(self, kind: str) -> list[str]:
        return [name for name in self.files if kind_of(name) == kind]

    def stems(self, kind: str) -> frozenset[str]:
        if kind not in self._stems:
            self._stems[kind] = frozenset(map(stem, self.names(kind)))
        return self._stems[kind]

    @property
    def image_stems(self) -> frozenset[str]:
        return self.stems("image")


class Survey:
    """What lies in the folder `data`. If `data` is a file, it is the only annotation, and images may lie around it.

    `target` is what the user wants predicted: columns, an array, or a part of each sample in a shard. `encoding` is
    that of the text files, if the user has named one.
    """

    def __init__(
        self, data: Location, target: Sequence[str] = (), tree: Folders | None = None, encoding: str | None = None
    ) -> None:
        self.target, self.tree, self.encoding = list(target), tree or Folders(data), encoding
        self.file = None if self.tree.is_folder(data) else data
        places: list[Location] = [data, *data.parents]
        self.root = next(filter(self.tree.is_folder, places))
        #: The folders that could not be listed, each with the reason.
        self.unlisted: dict[Location, str] = {}

    @functools.cached_property
    def folders(self) -> list[Folder]:
        return self._list(self.root, _DEPTH if self.file is None else 3)

    @functools.cached_property
    def around(self) -> list[Folder]:
        """Where annotated images may be. In the usual layouts, their folder stands beside that of the annotations."""
        return self.folders if self.holding("image") else self.beside

    @functools.cached_property
    def beside(self) -> list[Folder]:
        return self._list(self.root.parent, 2)

    @functools.cached_property
    def media(self) -> FileKind:
        """The kind of which the folder has the most files, or else images."""
        folders = [] if self.file else self.folders
        return max(MEDIA, key=lambda kind: sum(folder.counts[kind.field] for folder in folders))

    def holding(self, kind: str) -> list[Folder]:
        return [folder for folder in self.folders if folder.counts[kind]]

    def files(self, *kinds: str) -> list[Location]:
        if self.file is not None:
            return [self.file] if kind_of(self.file.name) in kinds else []
        return [folder.path / name for kind in kinds for folder in self.holding(kind) for name in folder.names(kind)]

    def name(self, path: Location) -> str:
        """As messages give it: from the surveyed folder on."""
        return os.path.normpath(os.path.join(self.root.name, relative(path, self.root)))

    def split_of(self, *paths: Location) -> str | None:
        """The split that the paths' names show, below the surveyed folder."""
        inside = (relative(path, self.root) for path in paths)
        return next(filter(None, (split_named(part) for path in inside for part in Path(path).parts)), None)

    def nearest(self, path: Location, folders: Iterable[Folder]) -> list[Folder]:
        """Those that could belong with `path`, the most likely first. Those of another split cannot."""
        own = self.split_of(path)

        def distance(folder: Folder) -> tuple[bool, int, int]:
            differing = set(path.parts) ^ set(folder.path.parts)
            return self.split_of(folder.path) != own, len(differing), len(folder.path.parts)

        return sorted((one for one in folders if own is None or self.split_of(one.path) in (own, None)), key=distance)

    def _list(self, root: Location, depth: int) -> list[Folder]:
        """The folders down to `depth` below `root`, a level at a time."""
        found: list[Folder] = []
        level, seen, count = [root], set(), 1
        with progress(f"Looking at {root}") as advance:
            for below in range(depth + 1):
                self.tree.list_ahead(level)
                level, current = [], level
                for path in current:
                    if (real := os.path.realpath(path) if isinstance(path, Path) else path) in seen:
                        continue
                    seen.add(real)
                    try:
                        folders, files = self.tree.entries(path)
                    except DataError as error:
                        self.unlisted[path] = str(error)
                        continue
                    room = below < depth and count < _MOST_FOLDERS
                    found.append(Folder(path, Counter(map(kind_of, files)), bool(folders) and not room, files))
                    level += [path / name for name in folders if room]
                    count += len(folders) * room
                    advance(1)
        return found


def kind_of(name: str) -> str:
    media = next((kind.field for kind in MEDIA if kind.has(name)), None)
    return media or os.path.splitext(name.lower().removesuffix(".gz"))[1][1:]


def split_named(name: str) -> str | None:
    found = [split for split, pattern in _SPLIT_WORDS.items() if pattern.search(name)]
    return found[0] if len(found) == 1 else None


def without_split(name: str) -> str:
    for pattern in _SPLIT_WORDS.values():
        name = pattern.sub("", name)
    return re.sub(r"([-_. ])[-_. ]+", r"\1", name).strip("-_. ")


def spread(items: list[Any], count: int) -> list[Any]:
    return items[:: -(-len(items) // count) or 1]


def start_of(path: Location, size: int = 4096) -> bytes:
    """A file's first bytes, in which ASCII can be searched for whatever the encoding."""
    try:
        if not isinstance(path, Path) or path.is_file():  # a pipe would never end
            start = locations.read_start(path, size)
            return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    except Unreachable:
        raise
    except (OSError, DataError):
        pass
    return b""
