"""From a table source's `path` to its files: one, or those of folders, globs and lists, with their Hive partitions."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io.locations import Location
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote import Info
from gpufeed.io.urls import Url
from gpufeed.sources.listing.scan import matching, walk

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(snappy|gzip|gz|zstd))?$", re.I)
_TEXT = re.compile(r"\.[ct]sv(\.gz)?$", re.I)
_TRAINING = re.compile(r"(?<![a-z=])train(ing)?(?![a-z])", re.I)
_HELD_OUT = re.compile(r"(?<![a-z=])(val|valid|validation|test)(?![a-z])", re.I)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class TableFile(NamedTuple):
    place: Location
    #: What the listing has told of it, if anything.
    info: Info | None = None


@dataclass(frozen=True)
class TableFiles:
    #: What messages call the table.
    name: str
    files: list[TableFile]
    #: The deepest folder that was named and holds them all, if one does.
    folder: Location | None
    notes: list[str]
    #: A warning for those who rely on the order of the rows.
    doubtful_order: str | None = None

    def partition(self, file: TableFile) -> dict[str, str | None]:
        """The columns that folders such as `year=2024` give the file's rows."""
        folders = file.place.parts[len(self.folder.parts) : -1] if self.folder else ()
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}


def find_files(path: Location | Sequence[Location]) -> TableFiles:
    """A folder's and a glob's files are sorted as pandas sorts them. Lists and braces keep their order."""
    given = [path] if isinstance(path, Location) else path
    patterns = [one if isinstance(one, Url) else Path(os.path.abspath(os.path.expanduser(one))) for one in given]
    notes: list[str] = []
    try:
        found = list(overlapped(lambda pattern: _files_of(pattern, notes), patterns, patterns[0]))
    except DataError as error:
        error.key = ("path",)
        raise
    files, seen = [file for own, _ in found for file in own], set[Location]()
    for file in files:
        if file.place in seen:
            raise ConfigError(f"`path` names {file.place} twice, which would repeat its rows. Remove one.", key="path")
        seen.add(file.place)
    folders = [folder for _, folder in found]
    shared = (one for one in (folders[0], *folders[0].parents) if all(_is_in(folder, one) for folder in folders))
    doubts = (
        _doubtful_order(own) for pattern, (own, _) in zip(patterns, found, strict=True) if "{" not in str(pattern)
    )
    name = str(patterns[0]) + (f" and {len(patterns) - 1:,} more" if patterns[1:] else "")
    return TableFiles(name, files, next(shared, None), notes, next(filter(None, doubts), None))


def _files_of(pattern: Location, notes: list[str]) -> tuple[list[TableFile], Location]:
    """The files, and the folder from which they were looked for."""
    matches = matching(pattern, "path", "tables")
    if [place for place, _ in matches] == [pattern]:
        if not matches[0][1].is_folder:
            return [TableFile(*matches[0])], pattern.parent
        base = pattern
    else:
        base = next(one for one in pattern.parents if all(_is_in(place, one) for place, _ in matches))
    files = []
    for place, info in matches:
        if info.is_folder:
            files += _in_folder(place, notes)
        elif not _is_bookkeeping(place.parts[len(base.parts) :]):
            files.append(TableFile(place, info))
    if not files:
        raise ConfigError(f"`path`: {pattern} gives no tables. Check the folder and the pattern.", key="path")
    names = ["/".join(file.place.parts[len(base.parts) :]) for file in files]
    training = next((name for name in names if _TRAINING.search(name) and not _HELD_OUT.search(name)), None)
    held_out = next((name for name in names if _HELD_OUT.search(name) and not _TRAINING.search(name)), None)
    if training and held_out and "{" not in str(pattern):
        warn(
            f"{pattern} has both {training} and {held_out}, which are read as one table. If they are splits, give "
            "each its own `path`, such as data/train-*.parquet."
        )
    return files, base


def _in_folder(folder: Location, notes: list[str]) -> list[TableFile]:
    listed = sorted(Path(name).as_posix() for name in walk(folder))
    if any(name.startswith("_delta_log/") for name in listed):
        raise ConfigError(
            f"`path`: {folder} is a Delta table, whose files also hold rows that were deleted. Export it as Parquet.",
            key="path",
        )
    names = [name for name in listed if not _is_bookkeeping(name.split("/"))]
    parquet, text = ([name for name in names if kind.search(name)] for kind in (_PARQUET, _TEXT))
    if parquet and text:
        raise ConfigError(
            f"`path`: {folder} has both {parquet[0]} and {text[0]}. Choose with a glob, such as "
            f"{folder / '**' / ('*' + Path(parquet[0]).suffix)}.",
            key="path",
        )
    # Hive's own files have no extension.
    tables = parquet or text or [name for name in names if re.search(r"(^|/)\d+_\d+$", name)]
    if not tables:
        saved = any(name.endswith(".arrow") for name in names)
        fix = "In Python, give `datasets.load_from_disk(folder)`." if saved else "Name other files with a glob."
        raise ConfigError(f"`path`: {folder} holds no Parquet or CSV files. {fix}", key="path")
    if others := sorted(set(names).difference(tables)):
        notes.append(f"{len(others):,} other files, such as {others[0]}, are not read as tables.")
    return [TableFile(folder / name) for name in tables]


def _is_bookkeeping(parts: Sequence[str]) -> bool:
    """Spark leaves `_SUCCESS`, `_metadata` and `_temporary` beside its data."""
    return any(part.startswith("_") and "=" not in part for part in parts)


def _is_in(place: Location, folder: Location) -> bool:
    return place.parts[: len(folder.parts)] == folder.parts


def _doubtful_order(files: list[TableFile]) -> str | None:
    names = [str(file.place) for file in files]
    padded = [re.sub(r"\d+", lambda number: number[0].zfill(40), name) for name in names]
    at = next((at for at in range(1, len(names)) if padded[at] < padded[at - 1]), None)
    if at is None:
        return None
    return (
        f"{names[at - 1]} is read before {names[at]}, as names are sorted by their letters, so the rows may not be in "
        "time order. Give `path` a list, or a range such as part-{0..12}.csv."
    )
