"""Recognise tables: of boxes, of images, sounds or videos, or of features."""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpufeed.errors import ConfigError, GpufeedError
from gpufeed.io.locations import Location
from gpufeed.sources.kinds import IMAGES, FileKind
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.file_names import file_column
from gpufeed.sources.tables.options import Reading, markers, several
from gpufeed.sources.tables.read import read_table
from gpufeed.sources.tables.sheet import Sheet, name_key
from gpufeed.sources.videos import VIDEOS, usual_seconds
from gpufeed.tools.init.columns import Roles, is_empty, names_splits
from gpufeed.tools.init.meanings import repeats
from gpufeed.tools.init.parts import grouped
from gpufeed.tools.init.survey import MEDIA, PROBES, Candidate, Omission, Survey, kind_of, spread

KINDS = ("csv", "tsv", "parquet", "pq", "data", "jsonl", "ndjson")

_MARKERS = ["?", "-", "."]
_MOST_TABLES, _NEAREST = 12, 200
_NUMBER = re.compile(r"[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)?")
_LABEL_FILE = re.compile(r"(?<![a-z])(y|targets?|labels?|outcomes?)(?![a-z])", re.I)


class _Table(NamedTuple):
    sheet: Sheet
    #: The settings without which it cannot be read.
    options: dict[str, Any]


class _ImageTable(NamedTuple):
    path: Location
    table: _Table
    #: The column of images, and unless it holds them itself, the folder that their names start from.
    files: SheetColumn
    root: Location | None
    kind: FileKind


class Tables:
    """Recognisers that share each reading of a file."""

    def __init__(self, survey: Survey) -> None:
        options: dict[str, Any] = {"encoding": survey.encoding} if survey.encoding else {}
        self._survey, self._read = survey, functools.cache(functools.partial(_read, **options))
        tops = [one for one in survey.holding("txt") if survey.root in (one.path, one.path.parent)]
        texts = [one.path / name for one in tops if one.counts["txt"] <= _MOST_TABLES for name in one.names("txt")]
        files = survey.files(*KINDS, "txt") if survey.file else survey.files(*KINDS) + texts
        self._parts = grouped([file for file in files if file not in texts], survey, self._read)
        self._parts |= {file: [file] for file in files if file in texts}
        sizes = {path: sum(map(survey.tree.size_of, parts)) for path, parts in self._parts.items()}
        # Those that a split's name marks come first, then the large ones, so that a sample submission comes last.
        files = sorted(sizes, key=lambda path: (path in texts, not survey.split_of(path), -sizes[path]))
        self._files = files[:_MOST_TABLES]

    def of_boxes(self, survey: Survey) -> Iterator[Candidate]:
        for path, table, files, root, kind in self._naming_images:
            if root and kind is IMAGES and (roles := Roles(table.sheet, survey.target)).for_boxes(files):
                yield self._candidate("detection_csv", path, table, roles, {"root": root, "file": files.name})

    def of_images(self, survey: Survey) -> Iterator[Candidate]:
        found = sorted(self._naming_images, key=lambda one: {"train": 0, None: 1}.get(survey.split_of(one.path), 2))
        if not found or (
            not survey.file and found[0].root and _says_no_more_than_folders(found[0].table.sheet, survey)
        ):
            return
        (roles := Roles(found[0].table.sheet, survey.target)).for_images(found[0].files, found[0].kind)
        for path, table, files, root, kind in found:
            if kind is found[0].kind and ("submission" not in path.name.lower() or survey.file):
                more = {"root": root} if root else {}
                yield self._candidate(f"{kind.field}_table", path, table, roles, {**more, "file": files.name})

    def of_features(self, survey: Survey) -> Iterator[Candidate]:
        # In a folder, a text file is more likely its description.
        files = [path for path in self._files if survey.file or kind_of(path.name) != "txt" or survey.split_of(path)]
        if not files:
            return
        main = min(files, key=lambda path: (bool(_LABEL_FILE.search(path.stem)), survey.split_of(path) != "train"))
        tables = {main: self._read(main)}
        names = _names(tables[main].sheet)
        for path in files:
            with contextlib.suppress(GpufeedError):
                tables[path] = self._read(path)
        alike = [path for path, table in tables.items() if 2 * len(names & _names(table.sheet)) > len(names)]
        # A file that cannot be read is still a split, and opening it says what is wrong.
        alike += [path for path in files if path not in tables and survey.split_of(path)]
        alike = [path for path in alike if path == main or "submission" not in path.name.lower()]
        tests = [tables[path].sheet for path in alike if path in tables and survey.split_of(path) == "test"]
        roles = Roles(tables[main].sheet, survey.target)
        filled = [column for column in roles.sheet.columns if not column.is_index and not is_empty(column)]
        roles.for_features([column for column in filled if tests and is_empty(tests[0].find(column.name))])
        # A table without the target, such as the tags beside ratings, is another table and no further part.
        wanted = {name_key(name) for name in _targets(roles)}
        alike = [path for path in alike if survey.split_of(path) or wanted <= _names(tables[path].sheet)]
        roles.omissions += self._other_parts(main, alike, tables)
        for path in alike:
            yield self._candidate("table", path, tables.get(path, tables[main]), roles, {})

    def with_cause(self, omission: Omission) -> Omission:
        """The omission, with the reader's own message if it is of a table that cannot be read."""
        for path in (path for path in self._files if self._survey.name(path) == omission.what):
            try:
                self._read(path)
            except GpufeedError as error:
                return omission._replace(why=f"it cannot be read. {error}") if kind_of(path.name) in KINDS else omission
        return omission

    def _other_parts(self, main: Location, alike: list[Location], tables: dict[Location, _Table]) -> Iterator[Omission]:
        survey, rows = self._survey, {path: len(table.sheet) for path, table in tables.items()}
        firsts = {survey.split_of(path) or "train": path for path in reversed(alike)}
        for path in (path for path in tables if path not in firsts.values()):
            if path in alike and not _is_other_version(path, list(firsts.values()), rows):
                first = firsts[survey.split_of(path) or "train"]
                why = f"it has further rows like {first.name}'s. List it in `path`, or put `val` or `test` in its name."
                yield Omission(survey.name(path), why, True)
            elif path not in alike and rows[path] == rows[main] and _LABEL_FILE.search(path.stem):
                why = f"it seems to hold the targets of {main.name}. Join them into one file, and give --target."
                yield Omission(survey.name(path), why, True)

    def _candidate(self, kind: str, path: Location, table: _Table, roles: Roles, more: dict[str, Any]) -> Candidate:
        source = {"type": kind, "path": path, **more, **table.options, **roles.settings}
        labelled = not any(is_empty(table.sheet.find(name)) for name in [*_targets(roles), *roles.fields[-1:]])
        omissions = tuple(roles.omissions) if table.sheet is roles.sheet else ()
        split, parts, reasons = self._survey.split_of(path), tuple(self._parts[path]), roles.reasons
        reasons |= {"path": f"{len(parts):,} files with names alike are read as one table"} if parts[1:] else {}
        found = Candidate(source, split, reasons, omissions, labelled=labelled, parts=parts, where=roles.where)
        indexes = tuple(f"pandas' index {column.name!r}" for column in table.sheet.columns if column.is_index)
        return replace(found, trifles=indexes, takes_steps=not roles.only_embeddings, fields=roles.fields)

    @functools.cached_property
    def _naming_images(self) -> list[_ImageTable]:
        found = []
        for path in self._files:
            with contextlib.suppress(GpufeedError):
                table = self._read(path)
                embedded = [column for column in table.sheet.columns if column.embedded]
                if embedded and (usual := file_column(table.sheet, None, kind := _held_kind(embedded))).embedded:
                    found.append(_ImageTable(path, table, usual, None, kind))
                elif files := _find_files(table.sheet, path, self._survey):
                    named_like = f"{glob.escape(files[0].name)}.*"
                    if "header" not in table.options and self._survey.tree.matching(files[1], named_like):
                        table = self._read(path, header=False)  # its "name" is the first file's
                        files = _find_files(table.sheet, path, self._survey) or files
                    found.append(_ImageTable(path, table, *files))
                elif embedded:
                    found.append(_ImageTable(path, table, embedded[0], None, _held_kind(embedded)))
        return found


def _held_kind(embedded: list[SheetColumn]) -> FileKind:
    """What a table's own files are, by the name of their column or else by the first one's path."""
    names = {name_key(column.name) for column in embedded}
    paths = [str(path) for path in embedded[0].cells.slice(0, 1).to_pylist()]
    named = [kind for kind in MEDIA if kind.field in names]
    return next(iter(named or (kind for kind in MEDIA if any(map(kind.has, paths)))), IMAGES)


def _targets(roles: Roles) -> list[Any]:
    target = roles.settings.get("target")
    return list(target if isinstance(target, list) else several(target))


def _names(sheet: Sheet) -> set[str]:
    return {name_key(column.name) for column in sheet.columns if not column.is_index}


def _is_other_version(path: Location, used: list[Location], rows: dict[Location, int]) -> bool:
    """The whole of which the splits were made, or the same table in another format."""
    whole = len(used) > 1 and rows[path] == sum(rows.get(one, 0) for one in used)
    return whole or any((one.parent, one.stem, rows.get(one)) == (path.parent, path.stem, rows[path]) for one in used)


def _says_no_more_than_folders(sheet: Sheet, survey: Survey) -> bool:
    """A bare list of the images, or an index of class folders that lie in a folder for each split."""
    if survey.media is VIDEOS and usual_seconds(sheet):
        return False
    in_splits = len({survey.split_of(folder.path) for folder in survey.holding(survey.media.field)} - {None}) > 1
    return len(sheet.columns) == 1 or (
        in_splits and len(survey.holding(survey.media.field)) > 3 and any(map(names_splits, sheet.columns))
    )


def _read(path: Location, **options: Any) -> _Table:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # opening the source gives them again
        try:
            sheet = read_table(path, Reading(**options), pad=True)
        except GpufeedError as error:
            if "header" in options or "`header` to false" not in str(error):
                raise
            return _read(path, **options, header=False)
    if "delimiter" not in options and _has_spaces_for_commas(sheet):
        return _read(path, **options, delimiter=" ")
    if "header" not in options and _starts_with_data(sheet):
        return _read(path, **options, header=False)
    mixed = [column for column in sheet.columns if column.kind == "mixed" and "na_values" not in options]
    if found := [marker for marker in _MARKERS if any(marker in column.distinct()[0] for column in mixed)]:
        return _read(path, **options, na_values=found)
    return _Table(sheet, options)


def _is_media(name: str) -> bool:
    return any(kind.has(name) for kind in MEDIA)


def _has_spaces_for_commas(sheet: Sheet) -> bool:
    if len(sheet.columns) > 1 or sheet.columns[0].kind not in ("text", "mixed"):
        return False
    rows = [cell.split() for cell in sheet.columns[0].text().drop_null().slice(0, 50).to_pylist()]
    # The space in `my photo.jpg` is part of a name.
    return len({len(row) for row in rows}) == 1 and len(rows[0]) > 1 and not _is_media(rows[0][-1])


def _starts_with_data(sheet: Sheet) -> bool:
    """Whether the supposed names are cells like those below them. The source itself only notices numbers."""
    names = [column.name for column in sheet.columns]
    counted = [int(name) for name in names if name.isdecimal()]  # pandas numbers columns, and years do too
    if not sheet.columns[0].origin.untyped or (len(counted) > 1 and set(np.diff(counted)) == {1}):
        return False
    gaps = [*markers(Reading(), True), *_MARKERS]
    named = [column for column in sheet.columns if column.name not in gaps and not column.name.startswith("Unnamed: ")]
    numbers = [bool(_NUMBER.fullmatch(one.name)) for one in named if one.kind in ("whole", "fraction")]
    words = [one.name in one.distinct()[0] for one in named if one.kind not in ("whole", "fraction")]
    if all(numbers) and any(map(_is_media, names)):
        return True
    return 2 * sum(numbers + words) > len(names) and (all(numbers) or any(words))


def _find_files(sheet: Sheet, path: Location, survey: Survey) -> tuple[SheetColumn, Location, FileKind] | None:
    """The column that names files, the folder that the names start from, and what the files are."""
    doubtful = None
    for kind in sorted(MEDIA, key=lambda kind: kind is not survey.media):
        for column, folder in _of_kind(sheet, path, survey, kind):
            # Labels repeat, and some file may happen to be named like one.
            is_usual = column in map(sheet.find, kind.name_columns)
            if is_usual or not repeats(column) or any(map(kind.has, column.distinct()[0][:PROBES])):
                return column, folder, kind
            doubtful = doubtful or (column, folder, kind)
    return doubtful


def _of_kind(sheet: Sheet, path: Location, survey: Survey, kind: FileKind) -> Iterator[tuple[SheetColumn, Location]]:
    columns = [column for column in sheet.columns if column.kind == "text"]
    with contextlib.suppress(ConfigError):
        columns.insert(0, file_column(sheet, None, kind))
    around = [] if not columns else survey.folders if survey.holding(kind.field) else survey.around
    if not any(folder.counts[kind.field] for folder in around):
        return
    folders = survey.nearest(path, around)[:_NEAREST]
    cells = [spread(column.text().drop_null().slice(0, 1000).to_pylist(), PROBES) for column in columns]
    written = [[cell.replace("\\", "/") for cell in own] for own in cells]
    # Names with the folders of another machine still show the column, and the source then says what to do.
    bare = [[os.path.basename(name) for name in names] for names in written]
    for column, names in zip(columns * 2, written + bare, strict=True):
        for folder in folders:
            found = sum(kind.has(name) and survey.tree.is_file(folder.path / name) for name in names)
            found += sum(name in folder.stems(kind.field) for name in names) if folder.counts[kind.field] else 0
            if names and 2 * found >= len(names):
                yield column, folder.path
                break
