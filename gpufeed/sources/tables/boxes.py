"""Read the boxes, and the image sizes, of a table with one box a row."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from gpufeed.errors import ConfigError
from gpufeed.sources import faults
from gpufeed.sources.tables import lists
from gpufeed.sources.tables.column import SheetColumn
from gpufeed.sources.tables.numerals import first
from gpufeed.sources.tables.options import Name
from gpufeed.sources.tables.sheet import Sheet, listing

_CORNERS = [("xmin", "ymin"), ("x1", "y1"), ("left", "top"), ("x", "y"), ("bbox_x", "bbox_y")]
_CENTRES = [("cx", "cy"), ("x_center", "y_center"), ("center_x", "center_y"), ("x", "y")]
_SIDES = [("w", "h"), ("box_width", "box_height"), ("bbox_width", "bbox_height"), ("width", "height")]
_USUAL_BOXES = {
    "xyxy": [("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")],
    "xywh": [corner + sides for corner in _CORNERS for sides in _SIDES],
    "cxcywh": [centre + sides for centre in _CENTRES for sides in _SIDES],
}
_USUAL_ANGLES = ("rotation", "angle", "theta", "box_rotation", "box_angle", "bbox_rotation", "bbox_angle")
_USUAL_SIZES = [("image_width", "image_height"), ("img_width", "img_height"), ("width", "height")]


def box_columns(sheet: Sheet, given: tuple[Name, ...], box_format: str) -> list[SheetColumn]:
    """Four columns of numbers, or one column that lists all four."""
    if given:
        return [sheet.column(name, "box") for name in given]
    if found := _first_present(sheet, _USUAL_BOXES[box_format]):
        sheet.remarks.append(f"Boxes are {box_format} (`box_format`), from {_listing(found)} (`box`).")
        return found
    raise ConfigError(
        f"{sheet.name}: it lacks the columns {', '.join(_USUAL_BOXES[box_format][0])}. Set `box` to the boxes' "
        f"columns, and `box_format` to xyxy, xywh or cxcywh. It has {_listing(sheet.columns, 20)}.",
        key="box",
    )


def read_boxes(columns: list[SheetColumn], box_format: str) -> np.ndarray:
    """(rows, 4) xyxy, all NaN where a row has no box."""
    columns = _unpacked(columns[0]) if len(columns) == 1 else columns
    boxes = np.stack([column.numbers() for column in columns], axis=1)
    absent = np.isnan(boxes)
    partial = np.flatnonzero(absent.any(axis=1) & ~absent.all(axis=1))
    messages = (
        f"{columns[absent[row].argmax()].place(row)}: the value is missing, so the box is incomplete. "
        "Give all four numbers, or none for an image without objects."
        for row in partial
    )
    faults.report("box", messages)
    boxes[partial] = np.nan
    if box_format == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if box_format != "xyxy":
        boxes[:, 2:] += boxes[:, :2]
    return boxes


def refuse_rotated(sheet: Sheet, rows: np.ndarray) -> None:
    """Refuse an angle beside the boxes in `rows`. No table says its unit, or the point round which it turns."""
    for column in filter(None, map(sheet.find, _USUAL_ANGLES)):
        if column.kind in ("whole", "fraction") and (turned := np.nan_to_num(column.numbers()[rows]) % 360 != 0).any():
            raise column.error(
                rows[turned.argmax()],
                "may turn its box, which would then miss its object. Give the upright box round each turned one, and "
                "remove this column. If it is not the boxes' angle, rename it.",
            )


def size_columns(
    sheet: Sheet, given: tuple[Name, ...], taken: list[SheetColumn], boxes: np.ndarray
) -> list[SheetColumn]:
    """The columns of the images' width and height, if there are any."""
    if given:
        return [sheet.column(name, "size") for name in given]
    found = _first_present(sheet, _USUAL_SIZES)
    if not found or set(found) & set(taken):
        return []
    # Some tools write each box's own sides under these names.
    apart = np.abs(np.stack([column.numbers() for column in found], axis=1) - (boxes[:, 2:] - boxes[:, :2]))
    if (apart <= 1).any() and not (apart > 1).any():
        sheet.remarks.append(f"{_listing(found)} are the boxes' sides, and are not used (`size`).")
        return []
    sheet.remarks.append(f"{_listing(found)} are the images' size (`size`).")
    return found


def declared_sizes(columns: list[SheetColumn], image: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each image's height and width, 0 where no row gives them, and the row that gives them."""
    sizes = np.nan_to_num(np.stack([column.numbers() for column in columns], axis=1))
    wrong = (sizes < 0) | (sizes % 1 != 0) | (sizes > 2**31)
    problem = "is not an image's size in pixels. Correct it, or set `size` to false."
    faults.report("declared_size", (str(columns[side].error(row, problem)) for row, side in np.argwhere(wrong)))
    sizes[wrong] = 0
    given = np.flatnonzero(sizes.all(axis=1))
    images, earliest = np.unique(image[given], return_index=True)
    declared, rows = np.zeros((count, 2), np.int64), np.zeros(count, np.int64)
    declared[images], rows[images] = sizes[given[earliest]], given[earliest]
    differs = sizes[given] != declared[image[given]]

    def disagreement(at: int) -> str:
        side, other = differs[at].argmax(), image[given[at]]
        problem = (
            f"differs from the {declared[other, side]} that the same image has in "
            f"{columns[0].origin.places(rows[other])}. Correct it or, if these columns are not the image's size, "
            "set `size` to false."
        )
        return str(columns[side].error(given[at], problem))

    faults.report("declared_size", map(disagreement, np.flatnonzero(differs.any(axis=1)).tolist()))
    return declared[:, ::-1], rows


def _unpacked(column: SheetColumn) -> list[SheetColumn]:
    """The four numbers of cells such as `[10, 20, 30, 40]` or `10 20 30 40`."""
    numbers = lists.as_numbers(column)
    wrong = first(pc.not_equal(pc.list_value_length(numbers), 4))
    if wrong is not None:
        raise column.error(wrong, "is not four numbers. Give each box a row of its own.")
    return lists.elements(column, numbers, 4)


def _first_present(sheet: Sheet, choices: Iterable[tuple[str, ...]]) -> list[SheetColumn]:
    for names in choices:
        found = [column for name in names if (column := sheet.find(name))]
        if len(found) == len(names):
            return found
    return []


def _listing(columns: list[SheetColumn], most: int = 5) -> str:
    return listing([column.name for column in columns], most)
