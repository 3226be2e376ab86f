"""Find the files that a table's column names."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.credentials import for_names
from gpufeed.io.files import Files, Strings
from gpufeed.io.locations import Location, StorageOptions, is_file
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote_files import files_at
from gpufeed.io.urls import URL_START
from gpufeed.sources.kinds import IMAGES, FileKind
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.embedded import EmbeddedImages
from gpufeed.sources.tables.missing import gaps_in, refuse
from gpufeed.sources.tables.options import Name
from gpufeed.sources.tables.sheet import Sheet

_PROBES = 16


def file_column(sheet: Sheet, given: Name | None, kind: FileKind = IMAGES) -> SheetColumn:
    embedded = [column for column in sheet.columns if column.embedded]
    if given is None and embedded:
        # Beside a column of file names, embedded files of another name may be masks or thumbnails.
        names = [name for name in kind.byte_columns if sheet.find(name) in embedded]
        if names or not any(map(sheet.find, kind.name_columns)):
            return sheet.usual(None, [*names, embedded[0].name], "file", f"the {kind.noun}s")
    return sheet.usual(given, kind.name_columns, "file", f"the {kind.noun}s' file names")


def file_names(
    column: SheetColumn, subfolders: Sequence[str] = (), kind: FileKind = IMAGES
) -> tuple[list[str], np.ndarray]:
    """The distinct names in order of appearance, with forward slashes, and each row's number among them.

    `subfolders` go before the names of each of the table's files.
    """
    spellings, codes = column.distinct()
    refuse(gaps_in([(column, codes < 0)]), f"Every row must name its {kind.noun}.")
    if any(subfolders):
        names = (spellings[code] for code in codes.tolist())
        folders = (subfolders[number] for number in column.origin.places.file_numbers(len(codes)).tolist())
        spellings = [
            name if URL_START.match(name) else os.path.join(folder, name)
            for folder, name in zip(folders, names, strict=True)
        ]
        codes = np.arange(len(codes))
    numbers: dict[str, int] = {}
    merged = [numbers.setdefault(name.replace("\\", "/").removeprefix("./"), len(numbers)) for name in spellings]
    return list(numbers), np.array(merged, np.int64)[codes]


def locate(
    names: list[str],
    root: Location,
    place: Callable[[int], str],
    sheet: Sheet,
    options: StorageOptions,
    kind: FileKind = IMAGES,
) -> Files:
    """The files. A few are looked for, which shows a wrong `root`; one that is missing is left to `on_error`."""
    if isinstance(root, Path):
        names = [name if name.isascii() else _as_on_disk(name, root) for name in names]
    probes = names[:: max(1, len(names) // _PROBES)]
    if all(map(URL_START.match, probes)):  # they need no root, and links die
        return files_at(names, root, options)
    probes = [name for name in probes if not URL_START.match(name)]
    for extension in ("", *kind.usual_extensions):
        if any(overlapped(is_file, [root / (name + extension) for name in probes], root)):
            if extension:
                sheet.remarks.append(f"The file names lack an extension, so {extension} is added.")
            return files_at((name + extension for name in names), root, options)
    bare = os.path.basename(names[0])
    fix = (
        f"{bare} is directly in {root}: remove the folders from the names, or set `root` to where they start."
        if is_file(root / bare)
        else "Set `root` to the folder that the names start from, and `file` to their column."
    )
    if embedded := next((column.name for column in sheet.columns if column.embedded), None):
        fix += f" If the {kind.noun}s are the bytes in {embedded!r}, set `file` to that column."
    raise DataError(
        f"{place(0)}: {root / names[0]} is not there, nor is any other {kind.noun} that was tried. {fix}",
        key="root",
    )


def embedded_images(
    column: SheetColumn, rows: np.ndarray, root: Location, options: StorageOptions, kind: FileKind
) -> EmbeddedImages:
    paths = Strings(path or "" for path in column.cells.take(rows).to_pylist())
    options = for_names(options, (cell.as_py() or "" for cell in column.cells))  # judged by the rows of all splits
    return EmbeddedImages(column.embedded, column.origin.places, rows, paths, files_at(paths, root, options), kind.noun)


def _as_on_disk(name: str, root: Path) -> str:
    """macOS stores an accent apart from its letter, so a table and a folder from different systems disagree."""
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    if len(set(forms)) == 1:
        return name
    return next((form for form in forms if os.path.exists(os.path.join(root, form))), name)
