"""From a table source's `path` to its files: one, or those of folders, globs and lists, with their Hive partitions.

A folder gives its Parquet or its CSV files, or else its JSON Lines. Only the folders below `path`, or from a glob's
first wildcard on, count as partitions. Digits in their names are read as in a CSV file.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gpufeed.errors import ConfigError, DataError
from gpufeed.io.locations import Location, read_start
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote import Info
from gpufeed.io.urls import Url
from gpufeed.sources.listing.scan import matching, walk
from gpufeed.sources.tables.file_order import time_order
from gpufeed.sources.tables.mixtures import refuse_mixed_splits, refuse_versioned

_PARQUET = re.compile(r"\.(parquet|parq|pq)(\.(snappy|gzip|gz|zstd))?$", re.I)
#: With the compressions that are not read, so that such a part is refused and not passed over.
_TEXT = re.compile(r"\.[ct]sv(\.(gz|bz2|xz|zst))?$", re.I)
JSON_LINES = re.compile(r"\.(jsonl|ndjson)(\.gz)?$", re.I)
#: The files of Hive, Athena and Trino have no extension.
_OF_HIVE = re.compile(r"(^|/)\d+_\d+(_[\w-]+)?$")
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

    def partition(self, file: TableFile) -> dict[str, str | None]:
        """The columns that folders such as `year=2024` give the file's rows."""
        folders = file.place.parts[len(self.folder.parts) : -1] if self.folder else ()
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder[1:])
        return {unquote(key): None if value == _NO_VALUE else unquote(value) for key, value in pairs}

    def subfolder(self, file: TableFile) -> str:
        """Where below `folder` the file's names start. Those in Hugging Face's `metadata.jsonl` start beside it."""
        if self.folder is None or file.place.name != "metadata.jsonl":
            return ""
        return "".join(f"{part}/" for part in file.place.parts[len(self.folder.parts) : -1])


def find_files(
    path: Location | Sequence[Location],
    *,
    in_time: bool = False,
    has_time: bool = False,
    split_columns: Collection[str] = (),
) -> TableFiles:
    """The table's files. Lists and braces keep their order.

    Those of a folder or a glob are sorted as pandas sorts them, on which the members of stored splits depend. Where
    their order stands for time (`in_time`), they sort by the numbers and dates in their names, which must leave no
    doubt unless a column `has_time`. `split_columns` are those by which the caller holds rows out.
    """
    given = [path] if isinstance(path, Location) else path
    patterns = [one if isinstance(one, Url) else Path(os.path.abspath(os.path.expanduser(one))) for one in given]
    notes: list[str] = []
    try:
        found = list(overlapped(lambda pattern: _files_of(pattern, notes), patterns, patterns[0]))
        in_folders = (own for pattern, (own, _) in zip(patterns, found, strict=True) if _has_folders(pattern, own))
        refuse_versioned([file.place for own in in_folders for file in own if not _TEXT.search(file.place.name)])
    except DataError as error:
        error.key = ("path",)
        raise
    for pattern, (own, base) in zip(patterns, found, strict=True):
        if in_time:
            own[:] = [own[at] for at in time_order([file.place for file in own], pattern, base, has_time)]
        names = ["/".join(file.place.parts[len(base.parts) :]) for file in own]
        refuse_mixed_splits(pattern, "/".join(pattern.parts[len(base.parts) :]), names, split_columns)
    files, seen = [file for own, _ in found for file in own], set[Location]()
    for file in files:
        if file.place in seen:
            raise ConfigError(f"`path` names {file.place} twice, which would repeat its rows. Remove one.", key="path")
        seen.add(file.place)
    folders = [folder for _, folder in found]
    shared = (one for one in (folders[0], *folders[0].parents) if all(_is_in(folder, one) for folder in folders))
    name = str(patterns[0]) + (f" and {len(patterns) - 1:,} more" if patterns[1:] else "")
    return TableFiles(name, files, next(shared, None), notes)


def _files_of(pattern: Location, notes: list[str]) -> tuple[list[TableFile], Location]:
    """The files, and the folder from which they were looked for."""
    matches = matching(pattern, "path", "tables", folders_too=True)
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
    return files, base


def _in_folder(folder: Location, notes: list[str]) -> list[TableFile]:
    listed = sorted(Path(name).as_posix() for name in walk(folder))
    names = [name for name in listed if not _is_bookkeeping(name.split("/"))]
    parquet, text = ([name for name in names if kind.search(name)] for kind in (_PARQUET, _TEXT))
    if parquet and text:
        raise ConfigError(
            f"`path`: {folder} has both {parquet[0]} and {text[0]}. Choose with a glob, such as "
            f"{folder / '**' / ('*' + Path(parquet[0]).suffix)}.",
            key="path",
        )
    if parquet:
        bare = [name for name in names if not Path(name).suffix]
        are_parts = overlapped(lambda name: _starts_as_parquet(folder / name), bare, folder)
        parquet = sorted([*parquet, *itertools.compress(bare, are_parts)])
    tables = parquet or text or [name for name in names if _OF_HIVE.search(name)]
    tables = tables or [name for name in names if JSON_LINES.search(name)]
    if not tables:
        saved = any(name.endswith(".arrow") for name in names)
        fix = "In Python, give `datasets.load_from_disk(folder)`." if saved else "Name other files with a glob."
        raise ConfigError(f"`path`: {folder} holds no Parquet or CSV files, and no JSON Lines. {fix}", key="path")
    if others := sorted(set(names).difference(tables)):
        notes.append(f"{len(others):,} other files, such as {others[0]}, are not read as tables.")
    return [TableFile(folder / name) for name in tables]


def _starts_as_parquet(place: Location) -> bool:
    try:
        return (isinstance(place, Url) or place.is_file()) and read_start(place, 4) == b"PAR1"  # a pipe would never end
    except OSError:
        return True  # it may be a part, and reading it says what is wrong


def _has_folders(pattern: Location, files: list[TableFile]) -> bool:
    """A web server has none to look into, unless it has just listed some."""
    was_listed = files[0].place != pattern and "{" not in str(pattern)
    return was_listed or not re.match("https?:", str(pattern))


def _is_bookkeeping(parts: Sequence[str]) -> bool:
    """Spark leaves `_SUCCESS`, `_metadata` and `_temporary` beside its data."""
    return any(part.startswith("_") and "=" not in part for part in parts)


def _is_in(place: Location, folder: Location) -> bool:
    return place.parts[: len(folder.parts)] == folder.parts
