"""Images that a table names or holds, and labels."""

from __future__ import annotations

from dataclasses import dataclass

from gpufeed.sources.base import ImageSource
from gpufeed.sources.tables.labelled_files import LabelledFileTable


@dataclass(frozen=True)
class ImageTable(LabelledFileTable, ImageSource):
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
