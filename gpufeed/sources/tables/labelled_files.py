"""Files of any one kind that a table names or holds, and their labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpufeed.columns import Array, Column, Host
from gpufeed.io.credentials import for_names
from gpufeed.io.files import Strings
from gpufeed.sources.base import Split
from gpufeed.sources.datasets.positions import named_as_positions
from gpufeed.sources.images.captions import Captions, note_on
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.base import FileTableSource, FillValue, check_target
from gpufeed.sources.tables.options import Name, Names, TargetType, name_key, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.sheet import Sheet

USUAL_CAPTIONS = ("text", "caption", "prompt")


@dataclass(frozen=True)
class LabelledFileTable(FileTableSource):
    """Base of the sources with one file a row, and its class, floats or labels."""

    _: KW_ONLY
    target: Names | None = None
    target_type: TargetType | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    missing: Literal["error", "drop", "keep"] | FillValue = "error"

    def _check(self) -> None:
        check_target(self.target, self.target_type, self.separator)

    def _used(self) -> tuple[Name, ...]:
        return *(several(self.file) or self._kind.name_columns), *several(self.target)

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        from gpufeed.sources.tables import further, missing
        from gpufeed.sources.tables.file_names import file_column
        from gpufeed.sources.tables.members import members_and_all

        field = self._kind.field
        files, target = file_column(sheet, self.file, self._kind), self._target(sheet, fitted)
        if target and self.missing != "drop" and (self.missing == "error" or target.kind == "class"):
            fix = f"Set `missing` to drop{'' if target.kind == 'class' else ', keep or a number'}."
            missing.refuse(target.gaps, fix)
        deciding = target or self._left_out_target(sheet, fitted, split)
        rows = missing.complete_rows(sheet, deciding.gaps if deciding and self.missing == "drop" else [])
        strata = deciding.strata(rows) if deciding else None
        members, in_any = members_and_all(sheet, rows, split, strata, self._timeline(sheet, split))
        columns = self._files(sheet, files, rows, members)
        rows, all_rows = rows if members is None else rows[members], rows[in_any]
        columns |= (points := self._keypoints(sheet, rows, fitted or {}))
        own = field, *["label"] * bool(target), *points
        passed = further.passed_columns(sheet, fields, [*own, "index", "path", *self._kind.derived])
        columns |= {name: _passed_on(sheet, column, rows, self.missing == "keep") for name, column in passed.items()}
        if members is not None:
            columns["index"] = Array(np.asarray(members, np.int64), never_changes=True)
        if target is None:
            return Samples(columns, own, len(rows), notes=sheet.notes)
        encoded = target.encode(rows, all_rows)
        if not isinstance(self.missing, str) and target.gaps:
            for values in encoded.column.data, *encoded.column.exact.values():
                values[np.isnan(values)] = self.missing
        columns["label"] = encoded.column
        label_field = "label" if target.kind == "class" else None
        samples = Samples(columns, own, len(rows), None, encoded.classes, label_field, encoded.fitted, sheet.notes)
        if target.kind != "float" or not named_as_positions(column.name for column in target.columns):
            return samples
        warning = (
            f"{sheet.name}: the target's names suggest coordinates, which would not follow the geometric steps. Give "
            "landmarks as `keypoints`, use `detection_csv` for boxes, or rename the columns if they are not tied to "
            "the image."
        )
        return replace(samples, if_moved=(warning,))

    def _keypoints(self, sheet: Sheet, rows: np.ndarray, fitted: Mapping[str, Any]) -> dict[str, Column]:
        """The field of keypoints for these rows, if the source has one."""
        return {}

    def _files(
        self, sheet: Sheet, files: SheetColumn, rows: np.ndarray, members: np.ndarray | None
    ) -> dict[str, Column]:
        """The files of the split's `members` among `rows`."""
        from gpufeed.sources.tables.file_names import embedded_images, file_names, locate

        kind = self._kind
        root, own = self._root(sheet), rows if members is None else rows[members]
        if files.embedded:
            held = embedded_images(files, own, root, self.storage_options, kind)
            return {kind.field: self._column(held), "path": Host(held.stored_paths)}
        names, codes = file_names(files, sheet.subfolders if self.root is None else (), kind)
        if repeats := len(rows) - np.count_nonzero(np.bincount(codes[rows])):
            remark = f"{repeats:,} rows name {kind.a_noun} that an earlier row names, and each is a sample of its own."
            if members is not None and np.isin(codes[own], np.delete(codes[rows], members)).any():
                leak = f"Some {kind.noun}s are on both sides of the split. Give it `group: {files.name}`."
                sheet.warn(f"{remark} {leak}")
            else:
                sheet.remarks.append(remark)
        wanted = [names[code] for code in codes[own].tolist()]
        options = for_names(self.storage_options, names)  # judged by all rows, as a split may have one server's alone
        located = locate(wanted, root, lambda at: files.place(own[at]), sheet, options, kind)
        return {kind.field: self._column(located)}


def _passed_on(sheet: Sheet, column: SheetColumn, rows: np.ndarray, keeps_missing: bool) -> Column:
    """A line of JSON that lacks its caption is unreadable. Other formats cannot always tell that from an empty one."""
    from gpufeed.sources.tables import further

    field = further.as_field(column, rows)
    if keeps_missing or column.origin.places.unit != "line" or name_key(column.name) not in USUAL_CAPTIONS:
        return field
    fix = 'Add the caption, or set `missing` to keep for "".'
    lacking = np.flatnonzero(column.cells.is_null().to_numpy()[rows]).tolist()
    if not (faults := {at: f"{column.place(int(rows[at]))}: the value is missing. {fix}" for at in lacking}):
        return field
    sheet.warn(note_on(faults))
    return Captions(Strings(text or "" for text in column.text().take(rows).to_pylist()), faults)
