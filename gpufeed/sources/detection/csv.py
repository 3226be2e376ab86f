"""Boxes in a table, one a row."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.detection.base import BACKGROUND, Annotations, detection_samples, note_keypoints, rarest_class
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.base import FileTableSource
from gpufeed.sources.tables.options import Name, several
from gpufeed.sources.tables.places import PlacesOf

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.sheet import Sheet

_USUAL_LABELS = ("class", "class_name", "label", "label_name", "category", "category_name", "class_id", "category_id")
_KEYPOINTS = re.compile(r"key[ _]?point|landmark|^kpt?s?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class DetectionCsv(FileTableSource, ImageSource):
    """One box a row: filename, class, xmin, ymin, xmax, ymax. A row without a box is an image without objects.

    Images come in the order of their first rows, and their files are found as in ImageTable. A row that ends early is
    taken as empty from there, with a warning. A column in `output.fields` must agree in all rows of an image.

    The usual names for `label` are those like `class`, `label` and `category`. With `label=False`, every box is of the
    class `object`. A single `box` column has cells such as `[55, 34, 416, 377]`. The default `size` is `width` and
    `height`, unless those are the boxes' sides. Rotated boxes are not read, so a column such as `angle` is an error.

    Args:
        path: A CSV, JSON Lines or Parquet file, a folder or a glob of them, or a list, on disk or at a URL. In Python
            also a DataFrame, an Arrow table or a `datasets.Dataset`.
        root: The folder that the file names start from. The default is the table's.
        file: The column of file names. The default is one with a usual name.
        label: The column of classes, or False if all boxes are of one class. The default is one with a usual name.
        box: The four columns of a box, or one column that lists all four. The default is the format's usual names.
        box_format: `xyxy`, `xywh` or `cxcywh`.
        relative: Whether the numbers are shares of the image's sides, and not pixels.
        size: The columns of the image's width and height, which are checked, or False to ignore them.
        drop_empty: Whether to leave out boxes that have no width or no height, instead of refusing them.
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
    label: Name | Literal[False] | None = None
    box: Name | tuple[Name, Name, Name, Name] | None = None
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy"
    relative: bool | None = None
    size: Literal[False] | tuple[Name, Name] | None = None
    drop_empty: bool = False
    _pads = True

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        from gpufeed.sources.tables import further
        from gpufeed.sources.tables.boxes import box_columns, declared_sizes, read_boxes, refuse_rotated, size_columns
        from gpufeed.sources.tables.file_names import file_column, file_names, locate
        from gpufeed.sources.tables.members import image_members

        root, files = self._root(sheet), file_column(sheet, self.file)
        names, image = file_names(files, sheet.subfolders if self.root is None else ())
        columns = box_columns(sheet, several(self.box), self.box_format)
        boxes = read_boxes(columns, self.box_format)
        rows = np.flatnonzero(~np.isnan(boxes[:, 0]))
        if self.relative is None and len(rows) and np.abs(boxes[rows]).max() < 2 and (boxes[rows] % 1).any():
            raise ConfigError(
                f"{sheet.places(rows[0])}: the box {boxes[rows[0]].round(4).tolist()} is tiny in pixels, as are all "
                "the others. Set `relative` to true if they are shares of the image's sides, and otherwise to false.",
                key="relative",
            )
        refuse_rotated(sheet, rows)
        column = None if self.label is False else sheet.usual(self.label, _USUAL_LABELS, "label", "the classes")
        classes, codes = self._classes(sheet, column, rows, fitted)
        if fitted and "classes" in fitted and self.label is not False:
            fitted = {"classes": [fitted["classes"][0], *classes]}  # so that no unknown class is reported twice
        sizes = [] if self.size is False else size_columns(sheet, several(self.size), columns, boxes)
        declared, size_rows = declared_sizes(sizes, image, len(names)) if sizes else (None, rows)
        paths = locate(names, root, lambda number: files.place((image == number).argmax()), sheet, self.storage_options)
        if bare := len(names) - np.count_nonzero(np.bincount(image[rows])):
            sheet.remarks.append(f"Images without objects: {bare:,}.")
        annotations = Annotations(
            image=image[rows],
            boxes=boxes[rows],
            codes=codes,
            names=classes,
            classes=[BACKGROUND, *classes],
            place=PlacesOf(sheet.places, rows),
            relative=bool(self.relative),
            declared=declared,
            declared_place=PlacesOf(sheet.places, size_rows) if sizes else None,
            swapped_fix=(
                "Give the left and top edges first. If the last two numbers are its sides, set `box_format` to xywh"
                + ("." if self.box else f" and `box` to {[column.name for column in columns]}.")
                if self.box_format == "xyxy"
                else "Its width and height must be positive."
            ),
            empty_fix="Correct it, leave its cells empty for an image without objects",
            drop_empty=self.drop_empty,
        )
        notes = list(sheet.notes)
        if points := next((column for column in sheet.columns if _KEYPOINTS.search(column.name)), None):
            note_keypoints(notes, f"{sheet.name}, column {points.name!r}")
        # Sorted, so that the members depend neither on a declared order nor on the training data's.
        strata = rarest_class(image[rows], 1 + (codes if column is None else column.labels().codes[rows]), len(names))
        members = image_members(sheet, image, split, strata, self._timeline(sheet, split))
        samples = detection_samples(self._column(paths), annotations, fitted, lambda *_: members, notes)
        passed = further.passed_columns(sheet, fields, ["image", "target", "index", "path"])
        more = {name: further.as_field(column, further.image_rows(column, image)) for name, column in passed.items()}
        return replace(samples, columns={**samples.columns, **more})

    def _classes(
        self, sheet: Sheet, column: SheetColumn | None, rows: np.ndarray, fitted: Mapping[str, Any] | None
    ) -> tuple[list[Any], np.ndarray]:
        """The class names, and the number among them of the box in each of `rows`."""
        from gpufeed.sources.tables import missing, vocabulary

        if column is None:
            return ["object"], np.zeros(len(rows), np.int64)
        known = fitted["classes"][1:] if fitted and "classes" in fitted else None
        labels = vocabulary.categories(column, known)
        boxed = np.zeros(len(sheet), bool)
        boxed[rows] = True
        fix = "A box needs a class. If all are of one class, set `label` to false."
        missing.refuse(missing.gaps_in([(column, boxed & (labels.codes < 0))]), fix)
        if len(unboxed := np.flatnonzero(~boxed & (labels.codes >= 0))):
            sheet.remarks.append(
                f"{len(unboxed):,} rows have a class, such as {labels.values[labels.codes[unboxed[0]]]!r}, but no "
                "box, and give no object."
            )
        return vocabulary.class_labels(labels, rows, known, column, sheet)
