"""Find the images that a table's column names."""

from __future__ import annotations

import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.files import Paths
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.missing import gaps_in, refuse
from gpufeed.sources.tables.options import Name
from gpufeed.sources.tables.sheet import Sheet

_USUAL = (
    "filename", "file", "filepath", "path", "image_path", "img_path", "image_file", "image_name", "img_name", "image",
    "img", "image_id", "img_id", "id",
)  # fmt: skip
_EXTENSIONS = ("", ".jpg", ".jpeg", ".png", ".JPG", ".JPEG", ".PNG", ".tif", ".tiff", ".bmp", ".webp")
_PROBES = 16


def file_column(sheet: Sheet, given: Name | None) -> SheetColumn:
    return sheet.usual(given, _USUAL, "file", "the images' file names")


def file_names(column: SheetColumn) -> tuple[list[str], np.ndarray]:
    """The distinct names in order of appearance, with forward slashes, and each row's number among them."""
    spellings, codes = column.distinct()
    refuse(gaps_in([(column, codes < 0)]), "Every row must name its image.")
    numbers: dict[str, int] = {}
    merged = [numbers.setdefault(name.replace("\\", "/").removeprefix("./"), len(numbers)) for name in spellings]
    return list(numbers), np.array(merged, np.int64)[codes]


def locate(names: list[str], root: Path, place: Callable[[int], str], sheet: Sheet) -> Paths:
    """The files. A few are looked for, which shows a wrong `root`; one that is missing is left to `on_error`."""
    names = [name if name.isascii() else _as_on_disk(name, root) for name in names]
    probes = names[:: max(1, len(names) // _PROBES)]
    for extension in _EXTENSIONS:
        if any(os.path.isfile(os.path.join(root, name + extension)) for name in probes):
            if not extension:
                return Paths(names, root)
            sheet.remarks.append(f"The file names lack an extension, so {extension} is added.")
            return Paths((name + extension for name in names), root)
    bare = os.path.basename(names[0])
    fix = (
        f"{bare} is directly in {root}: remove the folders from the names, or set `root` to where they start."
        if os.path.isfile(os.path.join(root, bare))
        else "Set `root` to the folder that the names start from, and `file` to their column."
    )
    raise DataError(
        f"{place(0)}: {os.path.join(root, names[0])} is not there, nor is any other image that was tried. {fix}",
        key="root",
    )


def _as_on_disk(name: str, root: Path) -> str:
    """macOS stores an accent apart from its letter, so a table and a folder from different systems disagree."""
    forms = name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    if len(set(forms)) == 1:
        return name
    return next((form for form in forms if os.path.exists(os.path.join(root, form))), name)
