"""Keypoints in the columns of a table of images."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpufeed.columns.keypoints import Keypoints, with_visibility
from gpufeed.errors import ConfigError
from gpufeed.sources.flip_pairs import FlipPairs, mirror_order

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.options import Name
    from gpufeed.sources.tables.sheet import Sheet

#: The x in nose_x, x3 and noseX.
_X = re.compile(r"(?<![A-Za-z])[xX](?![A-Za-z])|(?<=[a-z])X(?![a-z])")
_VISIBILITIES = ("v", "vis", "visible", "visibility")


def landmark_columns(sheet: Sheet) -> list[SheetColumn]:
    """Each column of x that has one of y, followed by that."""
    return [one for x in sheet.columns if (y := _beside(sheet, x, "y")) for one in (x, y)]


def read_landmarks(
    sheet: Sheet, names: Sequence[Name] | None, rows: np.ndarray, relative: bool | None, pairs: FlipPairs | None
) -> Keypoints:
    """`names` are those of each point's x and y. An empty cell, or a 0 in a column of visibility, hides a point."""
    columns = landmark_columns(sheet) if names is None else [sheet.column(name, "keypoints") for name in names]
    if not columns:
        raise ConfigError(
            f"{sheet.name}: no columns are named like `nose_x` and `nose_y`. Give `keypoints` a list with each "
            "point's x and y.",
            key="keypoints",
        )
    points = np.ones((len(sheet), len(columns) // 2, 3))
    for number, (x, y) in enumerate(zip(columns[::2], columns[1::2], strict=True)):
        flags = [column for word in _VISIBILITIES if (column := _beside(sheet, x, word))][:1]
        for axis, column in enumerate([x, y, *flags]):
            points[:, number, axis] = column.numbers("Name only columns of coordinates in `keypoints`.")
    points = with_visibility(points)
    if relative is None and 0 < points[..., :2].max() < 2:
        raise ConfigError(
            f"{sheet.name}: all keypoints are below 2, so they look like shares of the image's sides. Set `relative` "
            "to true if they are, and to false if they are pixels.",
            key="relative",
        )
    titles = [_X.sub("", column.name).strip("_-. ") for column in columns[::2]]
    mirrored = mirror_order(pairs, len(titles), titles)
    return Keypoints(points[rows], mirrored, relative=bool(relative), names=tuple(column.name for column in columns))


def _beside(sheet: Sheet, x: SheetColumn, word: str) -> SheetColumn | None:
    """The column whose name has `word` in place of the x."""
    name, found = _X.subn(word, x.name)
    return sheet.find(name) if found == 1 else None
