"""Images that a table names and labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpufeed.sources.base import Split
from gpufeed.sources.columns import Array, Column
from gpufeed.sources.positions import named_as_positions
from gpufeed.sources.samples import Samples
from gpufeed.sources.table_source import FillValue, ImageTableSource, check_target
from gpufeed.sources.tables.options import Names, TargetType, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.sheet import Sheet


@dataclass(frozen=True)
class ImageTable(ImageTableSource):
    """One image a row: its name under `root` in the column `file`, and its class, floats or labels in `target`."""

    _: KW_ONLY
    target: Names | None = None
    target_type: TargetType | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    missing: Literal["error", "drop", "keep"] | FillValue = "error"

    def _check(self) -> None:
        check_target(self.target, self.target_type, self.separator)

    def _samples(self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        from gpufeed.sources.tables import missing
        from gpufeed.sources.tables.file_names import file_column, file_names, locate
        from gpufeed.sources.tables.targets import Target

        root, files = self._root(), file_column(sheet, self.file)
        names, codes = file_names(files)
        targets = [sheet.column(name, "target") for name in several(self.target)]
        target = Target(sheet, targets, self.target_type, self.separator, fitted or {}) if targets else None
        gaps = target.gaps if target else []
        if target and self.missing != "drop" and (self.missing == "error" or target.kind == "class"):
            missing.refuse(gaps, f"Set `missing` to drop{'' if target.kind == 'class' else ', keep or a number'}.")
        rows = missing.complete_rows(sheet, gaps if self.missing == "drop" else [])
        members = split(len(rows), target.strata(rows) if target else None)
        if repeats := len(rows) - np.count_nonzero(np.bincount(codes[rows])):
            remark = f"{repeats:,} rows name an image that an earlier row names, and each is a sample of its own."
            if members is None:
                sheet.remarks.append(remark)
            else:
                sheet.warn(f"{remark} A `fraction` goes by row, so an image can be on both sides of it.")
        rows = rows if members is None else rows[members]

        paths = locate([names[code] for code in codes[rows].tolist()], root, lambda at: files.place(rows[at]), sheet)
        columns: dict[str, Column] = {"image": self._images(paths)}
        if members is not None:
            columns["index"] = Array(np.asarray(members, np.int64), constant=True)
        if target is None:
            return Samples(columns, ("image",), len(rows), notes=sheet.notes)
        encoded = target.encode(rows)
        if not isinstance(self.missing, str) and gaps:
            encoded.values[np.isnan(encoded.values)] = self.missing
        columns["label"] = Array(encoded.values, constant=True)
        label_field = "label" if target.kind == "class" else None
        samples = Samples(
            columns, ("image", "label"), len(rows), None, encoded.classes, label_field, encoded.fitted, sheet.notes
        )
        if target.kind != "float" or not named_as_positions(column.name for column in target.columns):
            return samples
        warning = (
            f"{sheet.name}: the target's names suggest coordinates, which would not follow the geometric steps. Remove "
            "those steps, use `detection_csv` for boxes, or rename the columns if they are not tied to the image."
        )
        return replace(samples, if_moved=(warning,))
