"""Captions in text files beside their images."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.base.units import counted
from gpufeed.columns import Column, FileColumn
from gpufeed.errors import DataError, Unreachable, UnreadableSamples, warn
from gpufeed.io import locations
from gpufeed.io.files import Strings
from gpufeed.io.overlap import overlapped
from gpufeed.io.text import decode_text, read_small
from gpufeed.io.urls import Url
from gpufeed.sources.listing.pairing import stem
from gpufeed.sources.samples import Samples


@dataclass(frozen=True, eq=False)
class Captions(Column):
    """A text for each row. A batch is a list of them."""

    texts: Strings
    #: By row, why a caption could not be read. That is raised when its batch is made, so that `on_error` covers it.
    faults: Mapping[int, str]

    def read_batch(self, rows: np.ndarray) -> list[str]:
        listed = rows.tolist()
        if self.faults and (reasons := {at: self.faults[row] for at, row in enumerate(listed) if row in self.faults}):
            raise UnreadableSamples(reasons=reasons)
        return [self.texts[row] for row in listed]


def note_on(faults: Mapping[int, str]) -> str:
    first = next(iter(faults.values()))
    return f"{counted(len(faults), 'caption')} cannot be read, which is an error unless `on_error` is set. {first}"


def with_captions(samples: Samples, encoding: str | None) -> Samples:
    """The samples with the field `caption`. Only the files of their own rows are read."""
    rows = np.unique(samples.rows_of(np.arange(len(samples)))).tolist()
    images, found, faults = cast(FileColumn, samples.columns["image"]).files, {}, {}

    def read(row: int) -> str | DataError:
        try:
            return _caption(images.location(row), encoding)
        except Unreachable:
            raise
        except DataError as error:
            return error

    with progress("Reading the captions", len(rows)) as advance:
        for row, text in zip(rows, overlapped(read, rows, images.location(0)), strict=True):
            if isinstance(text, str):
                found[row] = text
            else:
                faults[row] = str(text)
            advance(1)
    notes = samples.notes
    if faults:
        if not found:
            raise DataError(f"No caption can be read. {next(iter(faults.values()))}", key="captions")
        notes += (note_on(faults),)
        warn(notes[-1])
    column = Captions(Strings(found.get(row, "") for row in range(len(images))), faults)
    return replace(
        samples, columns={**samples.columns, "caption": column}, fields=(*samples.fields, "caption"), notes=notes
    )


def _caption(image: str | Url, encoding: str | None) -> str:
    """The text of `photo.txt`, or else of `photo.jpg.txt`, without the white space at its ends."""
    place = locations.location(image)
    files = [place.parent / f"{name}.txt" for name in (stem(place.name), place.name)]
    for file in files:
        try:
            data = read_small(file)
        except DataError:
            if locations.is_file(file):
                raise
        else:
            return decode_text(data, str(file), encoding).strip().replace("\r\n", "\n").replace("\r", "\n")
    raise DataError(f"{image}: it has no caption, as {files[0]} is not there. Add that, or remove the image.")
