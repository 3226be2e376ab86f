"""The keypoints that follow each box in YOLO's pose files."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpufeed.columns.keypoints import Keypoints, with_visibility
from gpufeed.errors import DataError
from gpufeed.sources.detection.base import PlaceInFiles
from gpufeed.sources.detection.yolo_lines import LARGEST_SHARE, Lines
from gpufeed.sources.flip_pairs import FlipPairs, mirror_order


def read_keypoints(
    lines: Lines, place: PlaceInFiles, settings: Mapping[str, Any], file: str, pairs: FlipPairs | None
) -> tuple[Keypoints, dict[int, str]]:
    """The points of each line, and by line what is wrong with them. `settings` are those of the YAML `file`."""
    values, lengths = lines.after_boxes()
    count, each = _stated_shape(settings, file) if "kpt_shape" in settings else _usual_shape(values, lengths, place)
    sound, whose = (
        lengths == count * each,
        f"`kpt_shape` in {file} says" if "kpt_shape" in settings else "other lines have",
    )
    faults = {
        line: f"{lengths[line]} numbers follow the box, but {whose} {count} keypoints of {each} numbers. "
        "Give all of them, with zeros for one that is not labelled."
        for line in np.flatnonzero(~sound).tolist()
    }
    points = np.zeros((len(lengths), count, 3), np.float32)
    points[sound] = with_visibility(values[np.repeat(sound, lengths)].reshape(-1, count, each))
    if each == 2:  # without flags, zeros stand for a point that is not labelled
        points[~points[..., :2].any(axis=2)] = 0
    in_pixels = ((points[..., :2] > LARGEST_SHARE).any(axis=2) & (points[..., 2] > 0)).any(axis=1)
    faults |= dict.fromkeys(
        np.flatnonzero(in_pixels).tolist(),
        "its keypoints are not shares of the image's sides, from 0 to 1. If they are pixels, divide them by the "
        "image's width and height.",
    )
    stated = pairs is None and "flip_idx" in settings
    mirrored = _stated_order(settings, file, count) if stated else mirror_order(pairs, count, _names(settings, count))
    return Keypoints(points, mirrored, relative=True), faults


def _whole_numbers(value: Any) -> list[int]:
    """YAML is read as text here. Nothing for anything but a list of whole numbers."""
    is_one = isinstance(value, list) and all(
        isinstance(item, str) and item.isdecimal() and len(item) < 6 for item in value
    )
    return list(map(int, value)) if is_one else []


def _stated_shape(settings: Mapping[str, Any], file: str) -> tuple[int, int]:
    shape = _whole_numbers(settings["kpt_shape"])
    if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
        raise DataError(f"{file}: `kpt_shape` must be the number of keypoints and then 2 or 3, as in [17, 3].")
    return shape[0], shape[1]


def _usual_shape(values: np.ndarray, lengths: np.ndarray, place: PlaceInFiles) -> tuple[int, int]:
    """That of most lines. Points have three numbers if each third one is a flag, or if they cannot have two."""
    if not lengths.any():
        where = place(0) if len(lengths) else place.files.name(0)
        raise DataError(
            f"{where}: no keypoints follow the box, here or elsewhere. Remove `keypoints`.", key="keypoints"
        )
    whole = lengths[(lengths > 0) & ((lengths % 2 == 0) | (lengths % 3 == 0))]
    length = int(np.bincount(whole).argmax()) if len(whole) else 3 * -(-int(lengths.max()) // 3)
    thirds = values[np.repeat(lengths == length, lengths)][2::3]
    each = 3 if length % 3 == 0 and (length % 2 or np.isin(thirds, (0, 1, 2)).all()) else 2
    return length // each, each


def _stated_order(settings: Mapping[str, Any], file: str, count: int) -> np.ndarray:
    order = np.array(_whole_numbers(settings["flip_idx"]), np.int64)
    if sorted(order) != list(range(count)) or (order[order] != np.arange(count)).any():
        raise DataError(
            f"{file}: `flip_idx` must give each of the {count} keypoints its partner in a mirror, or itself, from 0. "
            "Correct it, or give the source `flip_pairs`."
        )
    return order


def _names(settings: Mapping[str, Any], count: int) -> list[str]:
    """`kpt_names` has a list for each class. They count if all agree."""
    given = settings.get("kpt_names")
    lists: list[Any] = list(given.values()) if isinstance(given, dict) else [given]
    agree = lists and isinstance(lists[0], list) and len(lists[0]) == count and lists.count(lists[0]) == len(lists)
    return list(map(str, lists[0])) if agree else []
