"""Images that a table names or holds, and labels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpufeed.columns import Array, Column, Host
from gpufeed.io.credentials import for_names
from gpufeed.sources.base import Split
from gpufeed.sources.datasets.positions import named_as_positions
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.base import FillValue, ImageTableSource, check_target
from gpufeed.sources.tables.options import Name, Names, TargetType, name_key, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.sheet import Sheet

_USUAL_CAPTIONS = ("text", "caption", "prompt")


@dataclass(frozen=True)
class ImageTable(ImageTableSource):
    """One image a row, with its class, floats or labels.

    Args:
        path: A CSV, JSON Lines or Parquet file, a folder or a glob of them, or a list, on disk or at a URL. In Python
            also a DataFrame, an Arrow table or a `datasets.Dataset`.
        root: The folder that the file names start from. The default is the table's.
        file: The column of file names, of bytes, or of `{bytes, path}`. The default is one with a usual name, or
            else the first that holds images.
        target: The target's column, or a list of them.
        target_type: `class`, `float` or `multi_label`. The default is guessed, except for whole numbers.
        separator: What separates the labels in a `multi_label` cell. The default is guessed.
        missing: For a missing target: `error`, `drop` or, unless it is a class, `keep` or a number. Only `keep`
            accepts a line of JSON without the caption that is asked for.
        time: The column, or the columns, by which `last` splits order the rows. The default is the rows' own order,
            which must agree with any column of dates. False takes that order as it is.
        delimiter: What separates the cells: one character, or `tab`. The default is guessed.
        decimal: The decimal mark, `.` or `,`. The other may then group thousands. The default is guessed.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        header: False if the file has no header, a list of names for such a file, or True if the names are numbers.
        skip_rows: The number of lines above the header. The default is guessed.
        na_values: More cells that count as missing, such as `?` or -999.
        keep_default_na: Whether `NA`, `null`, `NaN` and the like count as missing.
        storage_options: What fsspec needs for URLs.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
    """

    _: KW_ONLY
    target: Names | None = None
    target_type: TargetType | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    missing: Literal["error", "drop", "keep"] | FillValue = "error"

    def _check(self) -> None:
        check_target(self.target, self.target_type, self.separator)

    def _used(self) -> tuple[Name, ...]:
        from gpufeed.sources.tables.file_names import USUAL_FILES

        return *(several(self.file) or USUAL_FILES), *several(self.target)

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        from gpufeed.sources.tables import further, missing
        from gpufeed.sources.tables.file_names import file_column
        from gpufeed.sources.tables.members import members_and_all

        files, target = file_column(sheet, self.file), self._target(sheet, fitted)
        if target and self.missing != "drop" and (self.missing == "error" or target.kind == "class"):
            fix = f"Set `missing` to drop{'' if target.kind == 'class' else ', keep or a number'}."
            missing.refuse(target.gaps, fix)
        deciding = target or self._left_out_target(sheet, fitted, split)
        rows = missing.complete_rows(sheet, deciding.gaps if deciding and self.missing == "drop" else [])
        strata = deciding.strata(rows) if deciding else None
        members, in_any = members_and_all(sheet, rows, split, strata, self._timeline(sheet, split))
        columns = self._files(sheet, files, rows, members)
        rows, all_rows = rows if members is None else rows[members], rows[in_any]
        passed = further.passed_columns(sheet, fields, ["image", *["label"] * bool(target), "index", "path"])
        if self.missing != "keep":
            _require_captions(passed.values(), rows)
        columns |= {name: further.as_field(column, rows) for name, column in passed.items()}
        if members is not None:
            columns["index"] = Array(np.asarray(members, np.int64), never_changes=True)
        if target is None:
            return Samples(columns, ("image",), len(rows), notes=sheet.notes)
        encoded = target.encode(rows, all_rows)
        if not isinstance(self.missing, str) and target.gaps:
            for values in encoded.column.data, *encoded.column.exact.values():
                values[np.isnan(values)] = self.missing
        columns["label"] = encoded.column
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

    def _files(
        self, sheet: Sheet, files: SheetColumn, rows: np.ndarray, members: np.ndarray | None
    ) -> dict[str, Column]:
        """The images of the split's `members` among `rows`."""
        from gpufeed.sources.tables.file_names import embedded_images, file_names, locate

        root, own = self._root(sheet), rows if members is None else rows[members]
        if files.embedded:
            images = embedded_images(files, own, root, self.storage_options)
            return {"image": self._images(images), "path": Host(images.stored_paths)}
        names, codes = file_names(files, sheet.subfolders if self.root is None else ())
        if repeats := len(rows) - np.count_nonzero(np.bincount(codes[rows])):
            remark = f"{repeats:,} rows name an image that an earlier row names, and each is a sample of its own."
            if members is not None and np.isin(codes[own], np.delete(codes[rows], members)).any():
                sheet.warn(f"{remark} Some images are on both sides of the split. Give it `group: {files.name}`.")
            else:
                sheet.remarks.append(remark)
        wanted = [names[code] for code in codes[own].tolist()]
        options = for_names(self.storage_options, names)  # judged by all rows, as a split may have one server's alone
        return {"image": self._images(locate(wanted, root, lambda at: files.place(own[at]), sheet, options))}


def _require_captions(columns: Iterable[SheetColumn], rows: np.ndarray) -> None:
    """Refuse a line of JSON that lacks its caption. Other formats cannot always tell that from an empty one."""
    from gpufeed.sources.tables import missing

    for column in columns:
        if column.origin.places.unit == "line" and name_key(column.name) in _USUAL_CAPTIONS:
            lacking = np.zeros(len(column.cells), bool)
            lacking[rows] = column.cells.is_null().to_numpy()[rows]
            missing.refuse(missing.gaps_in([(column, lacking)]), 'Add the caption, or set `missing` to keep for "".')
