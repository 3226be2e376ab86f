"""Videos in a folder per class, or in a table."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Literal, cast

import numpy as np
from pydantic import Field

from gpufeed.columns import Column
from gpufeed.columns.video.column import VideoDecoding, VideoFiles
from gpufeed.io.files import Files
from gpufeed.io.video.container import MAX_PIXELS, import_av
from gpufeed.sources.base import FileSource
from gpufeed.sources.kinds import FileKind
from gpufeed.sources.listing.folder import FolderSource
from gpufeed.sources.tables.labelled_files import LabelledFileTable
from gpufeed.sources.tables.options import Name

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.sheet import Sheet

_EXTENSIONS = frozenset((
    ".3gp", ".avi", ".flv", ".gif", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv",
    ".ts", ".webm", ".wmv", ".y4m",
))  # fmt: skip
VIDEOS = FileKind(
    "video",
    "video",
    lambda: _EXTENSIONS,
    (".mp4", ".webm", ".avi", ".mkv", ".mov", ".MP4", ".MOV"),
    ("filename", "file", "filepath", "path", "video_path", "video_file", "video_name", "video", "video_id", "id"),
    ("video", "video_bytes", "mp4", "webm", "bytes", "content", "data"),
    derived=("length",),
)
#: The usual names of a table's columns of seconds, by the setting that names others.
_USUAL_SECONDS = {"start": ("start", "start_time", "start_seconds"), "end": ("end", "end_time", "end_seconds")}


@dataclass(frozen=True)
class VideoSource(FileSource):
    """Base of the sources that read video files."""

    _: KW_ONLY
    max_pixels: Annotated[int, Field(gt=0)] = MAX_PIXELS
    _kind = VIDEOS

    def _column(self, files: Files) -> VideoFiles:
        return VideoFiles(files, VideoDecoding(max_pixels=self.max_pixels, library=import_av().__version__))


@dataclass(frozen=True)
class VideoFolder(FolderSource, VideoSource):
    """Videos labelled by their subfolder.

    A file's content decides its format. Its frames are those of a plain decode from the start, whatever its B-frames,
    edit lists, variable rate or header say. Frames that change size are scaled to the first one's.

    A local file is never held whole. Its packets are listed when it is first read, which takes some 40 MB for an hour
    of MP4, and 12 bytes a frame from then on. Where they do not tell its frames, as with VP8, interlacing or B-frames
    in an AVI file, it is decoded once to count them.

    Args:
        root: The folder. In Python also a list of files, or of (file, label) pairs.
        labels: For a list of files, each one's name, number or row of numbers.
        max_pixels: The most pixels that a frame may have.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """


@dataclass(frozen=True)
class VideoTable(LabelledFileTable, VideoSource):
    """One video a row, or a stretch of one, with its class, floats or labels.

    Files are read as by VideoFolder, and times count from a file's first frame. A row has the frames that appear from
    its start until before its end or, if there is none, the one that is showing. An end past the file's is cut to it. A
    start past the row's end or the file's is an error.

    Args:
        path: A CSV, JSON Lines or Parquet file, a folder or a glob of them, or a list, on disk or at a URL. In Python
            also a DataFrame, an Arrow table or a `datasets.Dataset`.
        root: The folder that the file names start from. The default is the table's.
        file: The column of file names, of bytes, or of `{bytes, path}`. The default is one with a usual name, or
            else the first that holds videos.
        start: The column of the seconds at which each row starts in its file. The default is `start`, `start_time` or
            `start_seconds`, if there is one. False, like an empty cell, is the file's first frame.
        end: Likewise, the column of the seconds before which each row ends.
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
        max_pixels: The most pixels that a frame may have.
    """

    _: KW_ONLY
    start: Literal[False] | Name | None = None
    end: Literal[False] | Name | None = None

    def _used(self) -> tuple[Name, ...]:
        named = [name for name in (self.start, self.end) if name is not None and name is not False]
        return *super()._used(), *named, *_USUAL_SECONDS["start"], *_USUAL_SECONDS["end"]

    def _files(
        self, sheet: Sheet, files: SheetColumn, rows: np.ndarray, members: np.ndarray | None
    ) -> dict[str, Column]:
        columns = super()._files(sheet, files, rows, members)
        starts, ends = self._seconds(sheet, "start", 0), self._seconds(sheet, "end", np.inf)
        if not starts.any() and np.isinf(ends).all():
            return columns
        stretches = np.column_stack([starts, ends])[rows if members is None else rows[members]]
        return columns | {"video": replace(cast(VideoFiles, columns["video"]), stretches=stretches)}

    def _seconds(self, sheet: Sheet, key: str, otherwise: float) -> np.ndarray:
        """Each row's start or end."""
        given, column = getattr(self, key), None
        if given is None:
            if column := usual_seconds(sheet).get(key):
                sheet.remarks.append(f"The column {column.name!r} is taken as each row's {key}, in seconds.")
        elif given is not False:
            column = sheet.column(given, key)
        if column is None:
            return np.full(len(sheet), otherwise, np.float64)
        seconds = column.numbers(f"Give seconds, or set `{key}` to another column or to false.")
        return np.where(np.isnan(seconds), otherwise, seconds)


def usual_seconds(sheet: Sheet) -> dict[str, SheetColumn]:
    """The columns that their names make the `start` and the `end`, as far as there are any."""
    found = {key: next(filter(None, map(sheet.find, names)), None) for key, names in _USUAL_SECONDS.items()}
    return {key: column for key, column in found.items() if column}
