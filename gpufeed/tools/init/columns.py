"""Guess the roles of a table's columns."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError, DataError
from gpufeed.sources.audio import SOUNDS
from gpufeed.sources.images.landmarks import landmark_columns
from gpufeed.sources.kinds import IMAGES, FileKind
from gpufeed.sources.tables.boxes import box_columns
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.labelled_files import USUAL_CAPTIONS
from gpufeed.sources.tables.sheet import Sheet, listing, name_key
from gpufeed.sources.videos import VIDEOS, usual_seconds
from gpufeed.tools.init.meanings import (
    NUMERIC,
    gaps,
    holds_numbers,
    interactions,
    is_categorical,
    is_fold,
    is_identifier,
    is_plain_index,
    is_row_number,
    is_time,
    repeats,
    restates,
    tells_rows_apart,
)
from gpufeed.tools.init.survey import Omission, split_named

_USUAL_TARGETS = ("target", "label", "labels", "class", "y", "outcome", "category", "species", "survived", "tags")
_USUAL_CLASSES = ("class", "class_name", "label", "label_name", "category", "category_name", "class_id", "category_id")
_USUAL_TRANSCRIPTS = ("transcription", "transcript", "sentence", "text", "normalized_text", "caption")
_REASONS = {
    "target": "a guess: name the column to predict, here or with --target",
    "target_type": "class, float or multi_label",
    "drop": "identifiers, times, free text and mostly empty columns",
    "categorical": "each becomes one-hot columns. For nn.Embedding, write {name: embedding}",
    "unseen": "a category that the training rows lack becomes zeros",
    "missing": "error, drop, mean, median, keep or a number",
    "keypoints": "the columns of each landmark's x and y",
    "box": "the columns of the boxes",
    "box_format": "xyxy, xywh or cxcywh. `gpufeed preview` shows whether it is right",
    "relative": "the numbers look like shares of the image's sides",
    "label": "the column of the classes (--target), or false for one class",
    "header": "the first row looks like the others",
    "delimiter": "spaces separate the cells",
    "na_values": "these stand among numbers",
    "features": "there is nothing but the time to learn from. To predict from the rows before, set `window`",
}
_WITH_EMBEDDINGS = {
    "categorical": "embeddings arrive in the field `categories`, for nn.Embedding with `category_counts`",
    "unseen": "a value that the training rows lack becomes 0",
}


@dataclass
class Roles:
    """A table source's settings, and the columns that they leave out."""

    sheet: Sheet
    #: The user's --target.
    wanted: list[str]
    settings: dict[str, Any] = field(default_factory=dict)
    omissions: list[Omission] = field(default_factory=list)
    #: By split, the `where` that selects its rows.
    where: dict[str, dict[str, Any]] = field(default_factory=dict)
    only_embeddings: bool = False
    #: The fields of a batch, if the last is a column of captions.
    fields: tuple[str, ...] = ()

    @property
    def reasons(self) -> dict[str, str]:
        reasons = _REASONS | (_WITH_EMBEDDINGS if isinstance(self.settings.get("categorical"), dict) else {})
        return {key: text for key, text in reasons.items() if not (self.wanted and key in ("target", "label"))}

    def for_features(self, lacking: list[SheetColumn]) -> None:
        """`lacking` are the columns that a competition's test file does without, which are its targets."""
        columns = self._usable([])
        things, ratings = interactions(columns)
        guess = lacking if 0 < 2 * len(lacking) <= len(columns) else []
        if not guess and columns[1:]:
            guess = [_usual_target(columns, ratings)]
        elif len(guess) > 1 and any(column.kind not in NUMERIC for column in guess):
            guess = [_usual_target(guess)]
        targets = self._target(guess)
        is_rated = any(column in ratings for column in targets)
        if is_rated and len(targets) == 1 and len(targets[0].distinct()[0]) > 2:  # four stars are near to five
            self.settings["target_type"] = "float"
        self._choose_features(columns, targets, things, is_rated)

    def _choose_features(
        self, columns: list[SheetColumn], targets: list[SheetColumn], things: list[SheetColumn], is_rated: bool
    ) -> None:
        features = [column for column in self.sheet.columns if not column.is_index and column not in targets]
        candidates = [column for column in features if column in columns]
        embedded = _embedded(candidates, things, is_rated)
        others = [column for column in features if column not in embedded]
        dropped = {column.name: why for column in others if (why := _why_no_feature(column, targets))}
        if all(column.name in dropped for column in candidates):  # a bare series
            times = [column.name for column in candidates if column.kind in NUMERIC and is_time(column)]
            dropped = {name: why for name, why in dropped.items() if name not in times}
            self.settings |= {"features": times} if times else {}
        kept = [column for column in candidates if column.name not in dropped]
        for why in dict.fromkeys(dropped.values()):
            self._leave_out([name for name in dropped if dropped[name] == why], why)
        if "features" not in self.settings and (drop := [column.name for column in features if column not in kept]):
            self.settings["drop"] = drop
        self._encode([column for column in kept if column in embedded or not holds_numbers(column)], embedded)
        self.only_embeddings = bool(embedded) and len(kept) == len(embedded)
        if any(map(gaps, kept)):
            self.settings.setdefault("missing", "median")

    def _encode(self, categories: list[SheetColumn], embedded: list[SheetColumn]) -> None:
        if embedded:
            encodings = {column.name: "embedding" if column in embedded else "one_hot" for column in categories}
            self.settings |= {"categorical": encodings, "unseen": "ignore"}
        elif categories:
            self.settings |= {"categorical": [column.name for column in categories], "unseen": "ignore"}

    def for_images(self, files: SheetColumn, kind: FileKind) -> None:
        """Landmarks, captions or transcripts may stand in for a target. A video's row may have times."""
        are_pictures, times = kind is IMAGES, usual_seconds(self.sheet) if kind is VIDEOS else {}
        self.settings |= {key: column.name for key, column in times.items()}
        points = _landmarks(self.sheet, 2) if are_pictures and not self.wanted else []
        captions = [] if points else self._captions(kind)
        columns = self._usable([files, *points, *captions, *times.values()])
        self.settings |= {"keypoints": [column.name for column in points]} if points else {}
        if points and max(np.nanmax(column.numbers(), initial=0) for column in points) < 2:
            self.settings["relative"] = True
        marks = [one for one in columns if one.embedded or (one.kind == "other" and "box" in str(one.cells.type))]
        why = "masks and boxes are not read from inside a table. Save them as files, or name a class with --target."
        self._leave_out([column.name for column in marks], why, not self.wanted)
        columns = [column for column in columns if column not in marks]
        flags = [one for one in columns if one.kind in ("whole", "boolean") and np.isin(one.numbers(), (0, 1)).all()]
        named = any(name_key(column.name) in _USUAL_TARGETS for column in columns)
        # With a photograph for each breed or person, the classes may be many. Unlike captions, they repeat.
        usable = [one for one in columns if one.kind in NUMERIC or one.classes or repeats(one)]
        guess = (
            flags
            if len(flags) > 1 and not named and not any(column.classes for column in columns)
            else [_usual_target(columns if named else usable)]
            if named or usable
            else []
        )
        targets = self._target(guess if named or not (points or captions) else [])
        if captions:
            self.fields = kind.field, *["length"] * (kind is SOUNDS), *["label"] * bool(targets), captions[0].name
        rest = [column for column in columns if column not in targets]
        names = [column.name for column in rest]
        if sum(column.kind in NUMERIC for column in columns) >= 4 and repeats(files) and not self.wanted:
            fix = "For that, write `type: detection_csv` with `box` and `box_format`."
            self._leave_out(names, f"images have several rows, so these may be boxes. {fix}", True)
        elif targets or points or captions:
            self._leave_out(names, "a table of files gives only its target (--target).")
        else:
            self._leave_out(names, "no column looks like a class or a number. If one is, name it with --target.", True)

    def _captions(self, kind: FileKind) -> list[SheetColumn]:
        """The column of each file's text, if there is one. A sound's is of no use where a class is asked for."""
        names: Sequence[str] = USUAL_CAPTIONS if kind is IMAGES else ()
        if kind is SOUNDS and not self.wanted and not any(map(self.sheet.find, _USUAL_TARGETS)):
            names = _USUAL_TRANSCRIPTS
        texts = [one for one in self.sheet.columns if name_key(one.name) in map(name_key, names) and one.kind == "text"]
        return [one for one in texts if one not in self._named()][:1]

    def for_boxes(self, files: SheetColumn) -> bool:
        """False if the table has none."""
        columns, box_format = _boxes(self.sheet)
        if not columns or set(columns) <= set(_landmarks(self.sheet, 5)):  # x1 and y1 may start a face's outline
            return False
        names = [column.name for column in columns]
        self.settings |= {"box": names if names[1:] else names[0], "box_format": box_format}
        with contextlib.suppress(DataError):
            if max(np.nanmax(column.numbers(), initial=0) for column in columns) < 2:
                self.settings["relative"] = True
        rest = [one for one in self._usable([files, *columns]) if not re.search("width|height", one.name, re.I)]
        usual = [column for name in _USUAL_CLASSES if (column := self.sheet.find(name))]
        words = [column for column in rest if column.kind == "text"]
        found = self._named() or usual[:1] or (words if len(words) == 1 else rest if _has_no_names(rest) else [])[:1]
        self.settings["label"] = found[0].name if found else False
        others = [column.name for column in rest if column not in found]
        if found or len(words) < 2:
            self._leave_out(others, "a box has only its class (--target).")
        else:
            self._leave_out(others, "one of them may hold the classes. Name it with --target.", True)
        return True

    def _usable(self, taken: list[SheetColumn]) -> list[SheetColumn]:
        named = [column.name for column in self.sheet.columns if column.is_index and not is_plain_index(column)]
        self._leave_out(named, "it is pandas' index. To use it, save it as a column.")
        columns = [column for column in self.sheet.columns if not column.is_index and column not in taken]
        parts = [column for column in columns if names_splits(column) and column not in self._named()]
        for column in parts[:1]:
            values: list[Any] = [*column.distinct()[0], *[None] * bool(gaps(column))]
            for split in "train", "val", "test":
                if own := [value for value in values if _split_of(value or "train") == split]:
                    self.where[split] = {column.name: own if own[1:] else own[0]}
        why = "other splits of the same rows. To use one, name it in each `where`."
        self._leave_out([column.name for column in parts[1:]], why)
        return [column for column in columns if column not in parts]

    def _named(self) -> list[SheetColumn]:
        return [self.sheet.column(name, "--target") for name in self.wanted]

    def _target(self, guess: list[SheetColumn]) -> list[SheetColumn]:
        targets = self._named() or guess
        if targets:
            names = [column.name for column in targets]
            self.settings |= {"target": names if names[1:] else names[0], "target_type": _target_type(targets)}
            self.settings |= {"missing": "drop"} if any(map(_lacks_targets, targets)) else {}
        return targets

    def _leave_out(self, names: list[str], why: str, serious: bool = False) -> None:
        if names:
            self.omissions.append(Omission(f"the column{'s' * (len(names) > 1)} {listing(names, 12)}", why, serious))


def names_splits(column: SheetColumn) -> bool:
    values = column.distinct()[0] if column.kind == "text" else []
    splits = set(map(_split_of, values[:6]))
    return len(values) <= 6 and "train" in splits and len(splits) > 1 and None not in splits


def _split_of(cell: str) -> str | None:
    return split_named(cell.replace("Test", " test"))


def is_empty(column: SheetColumn | None) -> bool:
    """The hub withholds a class as -1."""
    if column is not None and column.classes and column.kind == "whole":
        return bool(np.isnan(column.numbers()).all())
    return column is None or column.kind == "empty"


def _boxes(sheet: Sheet) -> tuple[list[SheetColumn], str]:
    for box_format in ("xyxy", "xywh", "cxcywh"):
        with contextlib.suppress(ConfigError):
            return box_columns(sheet, (), box_format), box_format
    if packed := sheet.find("bbox"):
        return [packed], "xywh"
    corners = sheet.columns[1:5]  # as keras-retinanet has them, without a header
    if len(corners) == 4 and _has_no_names(corners) and all(one.kind in NUMERIC for one in corners):
        left, top, right, bottom = (column.numbers() for column in corners)
        if not ((right <= left) | (bottom <= top)).any():
            return corners, "xyxy"
    return [], ""


def _landmarks(sheet: Sheet, fewest: int) -> list[SheetColumn]:
    """The columns of x and y, if they hold numbers for at least so many points."""
    columns = landmark_columns(sheet)
    return columns if len(columns) >= 2 * fewest and all(one.kind in (*NUMERIC, "empty") for one in columns) else []


def _has_no_names(columns: list[SheetColumn]) -> bool:
    return all(column.name.isdigit() for column in columns)


def _usual_target(columns: list[SheetColumn], ratings: Sequence[SheetColumn] = ()) -> SheetColumn:
    """The column with a target's usual name, or else the last one that could be learnt."""
    named = {name_key(column.name): column for column in columns}
    usual = [named[name] for name in _USUAL_TARGETS if name in named]
    # A `category` or `tags` beside a rating describe the item.
    plain = [column for column in usual if name_key(column.name) in ("target", "label", "y")]
    ratings = sorted(ratings, key=lambda column: "rating" not in column.name.lower())
    if by_name := [*plain, *ratings, *usual] if ratings else usual:
        return by_name[0]
    usable = [one for one in columns if one.classes][:1] or [
        one for one in columns if (holds_numbers(one) or is_categorical(one)) and len(one.distinct()[0]) > 1
    ]
    learnable = [one for one in usable if not (is_time(one) or tells_rows_apart(one) or is_fold(one))]
    return ([one for one in learnable if not is_identifier(one)] or learnable or usable or columns)[-1]


def _embedded(features: list[SheetColumn], things: list[SheetColumn], is_rated: bool) -> list[SheetColumn]:
    """The columns that become embeddings: users, items and the like, where the table says little else.

    Beside many measurements, an identifier such as a patient's would only let the model memorise its rows.
    """
    things = [column for column in things if column in features and (is_rated or repeats(column))]
    others = [column for column in features if column not in things and not _why_no_feature(column, [])]
    if is_rated or (len(things) > 1 and len(others) <= len(things)):
        return things
    if others:
        return []
    return things or [one for one in features if one.kind == "text" and repeats(one) and not is_time(one)]


def _target_type(targets: list[SheetColumn]) -> str:
    first = targets[0]
    if len(targets) > 1:
        flags = all(one.kind in NUMERIC and np.isin(np.nan_to_num(one.numbers()), (0, 1)).all() for one in targets)
        return "multi_label" if flags else "float"
    if _lists_labels(first):
        return "multi_label"
    if first.kind == "whole" and not first.classes:
        classes = is_categorical(first) or (repeats(first) and re.search("label|class|category|id$", first.name, re.I))
        return "class" if classes else "float"
    return "float" if holds_numbers(first) and first.kind != "boolean" and not first.classes else "class"


def _lacks_targets(column: SheetColumn) -> bool:
    """An empty list of labels is a target, and a CSV file gives it as null."""
    return bool(column.cells.null_count and not column.origin.untyped if _lists_labels(column) else gaps(column))


def _lists_labels(column: SheetColumn) -> bool:
    if column.classes:
        return column.kind == "other"
    if name_key(column.name) not in ("tags", "labels") or column.kind in NUMERIC:
        return False
    return column.kind == "other" or any(re.search("[ |;,]", cell) for cell in column.distinct()[0])


def _why_no_feature(column: SheetColumn, targets: list[SheetColumn]) -> str | None:
    if is_identifier(column):
        hint = (
            f" To learn from it, move it from `drop` to `categorical: {{{column.name}: embedding}}`. To keep the rows "
            f"of each in one split, give the split `group: {column.name}`."
        )
        return "named like an identifier." + hint * repeats(column)
    if is_row_number(column) or is_fold(column):
        return "it numbers the rows or their folds."
    if is_time(column):
        return "points in time, and new data will have others. To use one, remove it from `drop`."
    if twin := next((target for target in targets if restates(column, target)), None):
        return f"it is the target {twin.name!r} in other words, so a model would only copy it."
    if 2 * gaps(column) > len(column.cells):
        return "mostly empty."
    if not holds_numbers(column) and not is_categorical(column):
        return "neither numbers nor a few categories. To use one, move it from `drop` to `categorical`."
    return None
