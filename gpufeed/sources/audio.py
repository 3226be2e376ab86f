"""Sound files, in a folder per class or in a table."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from gpufeed.base.spec import no_flag
from gpufeed.columns.sound import SoundFiles
from gpufeed.errors import DataError, Unreachable
from gpufeed.io.files import Files
from gpufeed.io.sound.file import MAX_RATE, SoundFile, libraries
from gpufeed.sources.base import FileSource
from gpufeed.sources.kinds import FileKind
from gpufeed.sources.listing.folder import FolderSource
from gpufeed.sources.tables.labelled_files import LabelledFileTable

# The last few cannot be decoded. They count so that they give an error, and do not vanish.
_EXTENSIONS = frozenset(
    [
        ".wav",
        ".wave",
        ".flac",
        ".ogg",
        ".oga",
        ".opus",
        ".mp3",
        ".aif",
        ".aiff",
        ".au",
        ".caf",
        ".w64",
        ".sph",
        ".m4a",
        ".aac",
        ".wma",
    ]
)
SOUNDS = FileKind(
    "audio",
    "sound file",
    lambda: _EXTENSIONS,
    (".wav", ".flac", ".ogg", ".mp3", ".opus", ".WAV"),
    (
        "filename", "file", "filepath", "path", "audio_path", "audio_filepath", "audio_file", "wav_path",
        "wav_filename", "slice_file_name", "fname", "audio", "wav", "audio_id", "id",
    ),
    ("audio", "audio_bytes", "sound", "speech", "wav", "flac", "ogg", "mp3", "bytes", "content", "data"),
    derived=("length",),
)  # fmt: skip
_PROBES = 32


@dataclass(frozen=True)
class AudioSource(FileSource):
    """Base of the sources that read sound files."""

    _: KW_ONLY
    sample_rate: Annotated[int, Field(gt=0, le=MAX_RATE), BeforeValidator(no_flag)] | None = None
    channels: Annotated[int, Field(gt=0, le=1024), BeforeValidator(no_flag)] = 1
    _kind = SOUNDS

    def _column(self, files: Files) -> SoundFiles:
        soundfile, soxr = libraries()
        versions = f"libsndfile {soundfile.__libsndfile_version__}, soxr {soxr.__version__}"
        if self.sample_rate is not None:
            return SoundFiles(files, self.sample_rate, self.channels, None, versions)
        (model, rate), *others = _some_rates(files).items()
        column = SoundFiles(files, rate, self.channels, files.name(model), versions)
        for row, other in others:
            column.require_rate(row, other)
        return column


def _some_rates(files: Files) -> dict[int, int]:
    """By row, the rates of a spread of files, or on a server of one. The others are compared when they are read."""
    rates, problem = {}, "There are none."
    for row in np.unique(np.linspace(0, len(files) - 1, min(len(files), _PROBES)).astype(np.int64)).tolist():
        try:
            with SoundFile.opened(files.open(row), files.name(row)) as file:
                rates[row] = file.rate
        except Unreachable:
            raise
        except DataError as error:
            problem = str(error)
        if rates and files.remote:
            break
    if not rates:
        raise DataError(f"No file that was tried can be read, so the `sample_rate` is not known. {problem}")
    return rates


@dataclass(frozen=True)
class AudioFolder(FolderSource, AudioSource):
    """Sound files labelled by their subfolder.

    A short file's clip is filled up with silence, which goes through the steps as if the file held it. A file on a
    server or inside a table is fetched whole. The sample rate is part of `fitted`, so another split cannot have a
    different one. Mixed rates without a `sample_rate` are an error whatever `on_error` says.

    An MP3 without a Xing header is read to its end, even where soundfile guesses that it is far shorter and stops.

    Args:
        root: The folder. In Python also a list of files, or of (file, label) pairs.
        labels: For a list of files, each one's name, number or row of numbers.
        sample_rate: The rate in Hz to which all files are resampled. Without it, they must all have the same.
        channels: The channels of a batch. A file with another number gives the mean of its own to each.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """


@dataclass(frozen=True)
class AudioTable(LabelledFileTable, AudioSource):
    """One sound file a row, with its class, floats or labels.

    Args:
        path: A CSV, JSON Lines or Parquet file, a folder or a glob of them, or a list, on disk or at a URL. In Python
            also a DataFrame, an Arrow table or a `datasets.Dataset`.
        root: The folder that the file names start from. The default is the table's.
        file: The column of file names, of bytes, or of `{bytes, path}`. The default is one with a usual name, or
            else the first that holds files.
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
        sample_rate: The rate in Hz to which all files are resampled. Without it, they must all have the same.
        channels: The channels of a batch. A file with another number gives the mean of its own to each.
    """
