"""Images that a table names or holds, and labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from gpufeed.columns import Column
from gpufeed.errors import ConfigError
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.flip_pairs import FlipPairs, check_flip_pairs
from gpufeed.sources.images.landmarks import read_landmarks
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.labelled_files import LabelledFileTable
from gpufeed.sources.tables.options import Name

if TYPE_CHECKING:
    from gpufeed.sources.tables.sheet import Sheet


@dataclass(frozen=True)
class ImageTable(LabelledFileTable, ImageSource):
    """One image a row, with its class, floats, labels or landmarks.

    In file names, backslashes count as slashes. If the names lack an extension, the one that the files have is added to
    all. For a table in memory, the default `root` is the working directory. In a folder with several `metadata.jsonl`,
    each one's names start beside it. A wrong `root` is an error when the table is opened. A single missing file is one
    when it is read, so `on_error` covers it.

    Of images inside the table, none stays in memory, and a row without bytes is the file at its `path`. If the cache
    folder has no room for the copy of a Parquet file's images, you get a warning, and each image then costs a read of
    its whole row group. A file that has changed is copied again by the next pipeline that opens it.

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
        keypoints: The columns of each landmark's x and y, for the field `keypoints`. True takes all that are named
            like `nose_x` and `nose_y`.
        flip_pairs: The pairs of keypoints that a mirror swaps, by name or from 0. The default follows from the names.
        relative: Whether the keypoints are shares of the image's sides, and not pixels.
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
    keypoints: bool | Annotated[tuple[Name, ...], Field(min_length=2)] = False
    flip_pairs: FlipPairs | None = None
    relative: bool | None = None

    def _check(self) -> None:
        super()._check()
        check_flip_pairs(self.keypoints, self.flip_pairs)
        if isinstance(self.keypoints, tuple) and len(self.keypoints) % 2:
            raise ConfigError("`keypoints` needs two columns for each point: its x, and then its y.", key="keypoints")

    def _used(self) -> tuple[Name, ...] | None:  # type: ignore[override]
        return None if self.keypoints else super()._used()

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        samples = super()._samples(sheet, fitted, split, fields)
        if not self.keypoints:
            return samples
        return replace(samples, fitted={**samples.fitted, "keypoints": list(samples.columns["keypoints"].names)})

    def _keypoints(self, sheet: Sheet, rows: np.ndarray, fitted: Mapping[str, Any]) -> dict[str, Column]:
        if not self.keypoints:
            return {}
        # Another split may have its columns in another order than the training data.
        names = self.keypoints if isinstance(self.keypoints, tuple) else fitted.get("keypoints")
        return {"keypoints": read_landmarks(sheet, names, rows, self.relative, self.flip_pairs)}
