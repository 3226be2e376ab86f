"""Recognise tables: of boxes, of images, or of features."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError, DataError, GpufeedError
from gpufeed.sources.scan import is_image
from gpufeed.sources.tables.boxes import box_columns
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.file_names import file_column
from gpufeed.sources.tables.options import Reading
from gpufeed.sources.tables.read import read_table
from gpufeed.sources.tables.sheet import Sheet, name_key
from gpufeed.tools.init.survey import Candidate, Survey, spread

KINDS = ("csv", "tsv", "parquet", "pq")

_USUAL_TARGETS = ("target", "label", "labels", "class", "y", "outcome", "category", "species", "survived", "tags")
_USUAL_CLASSES = ("class", "class_name", "label", "label_name", "category", "category_name", "class_id", "category_id")
_MARKERS = ["?", "-", "."]
_MOST_CATEGORIES, _MOST_TABLES, _PROBES, _NEAREST = 50, 12, 8, 200
_GUESS = "a guess: name the column to predict"


class Tables:
    """Recognisers that share each reading of a file."""

    def __init__(self, survey: Survey) -> None:
        self._read = functools.cache(_read)
        files = (
            [survey.file] if survey.file and survey.file.suffix.lower() in (".txt", ".data") else survey.files(*KINDS)
        )
        # Those that a split's name marks come first, then the large ones, so that a sample submission comes last.
        self._files = sorted(files, key=lambda path: (not survey.split_of(path), -_size(path)))[:_MOST_TABLES]

    def of_images(self, survey: Survey) -> Iterator[Candidate]:
        for path in self._files:
            with contextlib.suppress(GpufeedError):
                sheet, options = self._read(path)
                if found := _find_images(sheet, path, survey):
                    files, root = found
                    source = {"path": path, "root": root, "file": files.name, **options}
                    if boxes := _boxes(sheet, files):
                        yield Candidate({"type": "detection_csv", **source, **boxes}, survey.split_of(path))
                    else:
                        target = _image_target([one for one in sheet.columns if one is not files and not one.is_index])
                        reasons = {"target": _GUESS}
                        yield Candidate({"type": "image_table", **source, **target}, survey.split_of(path), reasons)

    def of_features(self, survey: Survey) -> Iterator[Candidate]:
        if not self._files:
            return
        splits = {path: survey.split_of(path) for path in self._files}
        main = next((path for path in self._files if splits[path] == "train"), self._files[0])
        sheet, options = self._read(main)
        columns, lacking = [column for column in sheet.columns if not column.is_index], []
        for path in (path for path in self._files if splits[path] == "test" and path != main):
            with contextlib.suppress(GpufeedError):  # a competition's test file lacks just the target
                lacking = [column for column in columns if self._read(path)[0].find(column.name) is None]
        target = lacking[0] if len(lacking) == 1 else _usual_target(columns) if len(columns) > 1 else None
        settings, reasons = _feature_settings([column for column in columns if column is not target], target)
        for path in [main, *(path for path in self._files if path != main)]:
            yield Candidate({"type": "table", "path": path, **options, **settings}, splits[path], reasons)


def _size(path: Path) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _read(path: Path) -> tuple[Sheet, dict[str, Any]]:
    """The table, and the settings without which it cannot be read."""
    options: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # opening the source gives them again
        try:
            sheet = read_table(path, pad=True)
        except GpufeedError as error:
            if "`header` to false" not in str(error):
                raise
            options["header"] = False
            sheet = read_table(path, Reading(**options), pad=True)
        mixed = [column for column in sheet.columns if column.kind == "mixed"]
        if markers := [marker for marker in _MARKERS if any(marker in column.distinct()[0] for column in mixed)]:
            options["na_values"] = markers
            sheet = read_table(path, Reading(**options), pad=True)
    return sheet, options


def _find_images(sheet: Sheet, path: Path, survey: Survey) -> tuple[SheetColumn, Path] | None:
    """The column of file names, and the folder that they start from."""
    columns = [column for column in sheet.columns if column.kind == "text"]
    with contextlib.suppress(ConfigError):
        columns.insert(0, file_column(sheet, None))
    if not columns or not any(folder.counts["image"] for folder in survey.around):
        return None
    folders = survey.nearest(path, survey.around)[:_NEAREST]
    for column in columns:
        cells = spread(column.text().drop_null().slice(0, 1000).to_pylist(), _PROBES)
        names = [cell.replace("\\", "/") for cell in cells]
        for folder in folders:
            found = sum(is_image(name) and os.path.isfile(folder.path / name) for name in names)
            found += sum(name in folder.image_stems for name in names) if folder.counts["image"] else 0
            if names and 2 * found >= len(names):
                return column, folder.path
    return None


def _boxes(sheet: Sheet, files: SheetColumn) -> dict[str, Any]:
    """The settings of `detection_csv`, or none if the table has no boxes."""
    settings: dict[str, Any] = {}
    for box_format in ("xyxy", "xywh", "cxcywh"):
        with contextlib.suppress(ConfigError):
            columns = box_columns(sheet, (), box_format)
            settings = {"box": [column.name for column in columns], "box_format": box_format}
            with contextlib.suppress(DataError):
                if max(np.nanmax(column.numbers(), initial=0) for column in columns) < 2:
                    settings["relative"] = True
            break
    if not settings and (packed := sheet.find("bbox")):
        settings = {"box": packed.name, "box_format": "xywh"}
    if settings and not any(sheet.find(name) for name in _USUAL_CLASSES):
        words = [
            column for column in sheet.columns if column.kind == "text" and column not in (files, sheet.find("bbox"))
        ]
        settings["label"] = words[0].name if len(words) == 1 else False
    return settings


def _image_target(columns: list[SheetColumn]) -> dict[str, Any]:
    if not columns:
        return {}
    flags = [one for one in columns if one.kind in ("whole", "boolean") and np.isin(one.numbers(), (0, 1)).all()]
    if len(flags) > 1 and not any(name_key(column.name) in _USUAL_TARGETS for column in columns):
        return {"target": [column.name for column in flags], "target_type": "multi_label"}
    target = _usual_target(columns)
    listed = name_key(target.name) in ("tags", "labels") and any(
        re.search("[ |;,]", cell) for cell in target.distinct()[0]
    )
    if listed:
        return {"target": target.name, "target_type": "multi_label"}
    return {**_target_settings(target), **({"missing": "drop"} if _gaps(target) else {})}


def _usual_target(columns: list[SheetColumn]) -> SheetColumn:
    named = {name_key(column.name): column for column in columns}
    usable = [one for one in columns if one.kind in ("whole", "fraction", "boolean") or _is_categorical(one)]
    return next((named[name] for name in _USUAL_TARGETS if name in named), (usable or columns)[-1])


def _target_settings(target: SheetColumn) -> dict[str, Any]:
    quantity = target.kind in ("fraction", "mixed") or (target.kind == "whole" and not _is_categorical(target))
    return {"target": target.name, "target_type": "float" if quantity else "class"}


def _feature_settings(columns: list[SheetColumn], target: SheetColumn | None) -> tuple[dict[str, Any], dict[str, str]]:
    dropped, categorical, kept = [], [], []
    for column in columns:
        numeric = column.kind in ("whole", "fraction", "boolean")
        named_id = re.search(r"(^|[ _-])id$", column.name, re.I) or column.name.endswith(("Id", "ID"))
        usable = numeric or (column.kind == "text" and _is_categorical(column))
        if named_id or not usable or 2 * _gaps(column) > len(column.cells):
            dropped.append(column.name)
        else:
            kept.append(column)
            categorical += [] if numeric else [column.name]
    settings = {} if target is None else _target_settings(target)
    settings |= {"drop": dropped} if dropped else {}
    settings |= {"categorical": categorical, "unseen": "ignore"} if categorical else {}
    if target is not None and _gaps(target):
        settings["missing"] = "drop"
    elif any(map(_gaps, kept)):
        settings["missing"] = "median"
    return settings, {
        "target": _GUESS,
        "target_type": "class, float or multi_label",
        "drop": "identifiers, dates, free text and mostly empty columns",
        "categorical": "each becomes one-hot columns",
        "unseen": "a category that the training rows lack becomes zeros",
        "missing": "error, drop, mean, median, keep or a number",
    }


def _is_categorical(column: SheetColumn) -> bool:
    return column.kind != "other" and len(column.distinct()[0]) <= min(_MOST_CATEGORIES, max(len(column.cells) // 2, 2))


def _gaps(column: SheetColumn) -> int:
    return 0 if column.kind == "other" else column.text().null_count
