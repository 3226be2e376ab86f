"""Boxes, instance masks and keypoints in COCO's JSON."""

from __future__ import annotations

import json
import math
import os
import reprlib
from array import array
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import DataError, suggest, warn
from gpufeed.io import locations
from gpufeed.io.files import Files, Strings
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.remote_files import files_at
from gpufeed.io.text import Encoding, read_text
from gpufeed.sources import faults
from gpufeed.sources.base import ImageSource, Split, existing
from gpufeed.sources.detection.base import (
    BACKGROUND,
    MOST_CLASSES,
    Annotations,
    detection_samples,
    note_empty,
    note_keypoints,
)
from gpufeed.sources.detection.coco_keypoints import CocoKeypoints
from gpufeed.sources.detection.coco_masks import InstanceMasks
from gpufeed.sources.detection.rotation import degrees_of, note_turned, turned_with_outline
from gpufeed.sources.flip_pairs import FlipPairs, check_flip_pairs
from gpufeed.sources.listing.pairing import distinct, portable
from gpufeed.sources.samples import Samples

_REMOTE_PROBES = 16

Id = int | str
Entry = Mapping[str, Any]


@dataclass(frozen=True)
class Coco(ImageSource):
    """Boxes, instance masks and keypoints in COCO's JSON.

    Images come in the file's order, and other splits match their categories with the training data's by name.
    pycocotools draws the masks. With `keypoints`, all categories must have equally many, and an annotation without any
    gets invisible ones. Keypoints that are not asked for are left out, with a warning.

    Args:
        path: The JSON file. In Python also the dictionary that it holds.
        root: The folder that each `file_name` starts from.
        masks: Whether to add instance masks to the targets.
        keypoints: Whether to add keypoints to the targets.
        flip_pairs: The pairs of keypoints that a mirror swaps, by name or from 0. The default follows from the names.
        original_ids: Whether the category ids are the labels. Otherwise categories are numbered from 1.
        drop_empty: Whether to leave out boxes that have no width or no height, instead of refusing them.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    path: PathOrUrl | SkipJsonSchema[dict[str, Any]]
    root: PathOrUrl
    _: KW_ONLY
    masks: bool = False
    keypoints: bool = False
    flip_pairs: FlipPairs | None = None
    original_ids: bool = False
    drop_empty: bool = False
    encoding: Encoding | None = None
    storage_options: StorageOptions = None
    path_keys = ("path", "root")

    def _check(self) -> None:
        check_flip_pairs(self.keypoints, self.flip_pairs)

    def __str__(self) -> str:
        return super().__str__() if isinstance(self.path, Location) else f"{self.tag}(path=dict, root={self.root})"

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        root, notes = existing(self.root, "root", "folder"), list[str]()
        if isinstance(self.path, Location):
            path = existing(self.path, "path", "file")
            file, content = str(path), _load(path, self.encoding)
        else:
            file, content = "The COCO dictionary", self.path
        images = _Images()
        image_place = _each(content, "images", file, images.add)
        if not images.row_of:
            raise DataError(f"{file}: its `images` list is empty. Give a file that lists some.", key="path")
        names = _categories(content, file)
        points = CocoKeypoints(content, file) if self.keypoints else None
        boxes = _Boxes(images.row_of, list(names), file, self.masks, points, self.drop_empty)
        if "annotations" in content or suggest("annotations", content).endswith("?"):
            _each(content, "annotations", file, boxes.add, independent=True)
        if not boxes.codes and not boxes.dropped:
            notes.append(f"{file} has no annotations, so no image has objects.")
            warn(notes[-1])
        notes += note_empty(boxes.dropped) + note_turned(boxes.turned)
        if boxes.with_keypoints is not None and points is None:
            note_keypoints(notes, f"{file}, annotations[{boxes.with_keypoints}]", " Set `keypoints: true` for them.")
        numbered = all(isinstance(key, int) and abs(key) < 2**63 for key in images.row_of)
        if not numbered:
            notes.append("The images' ids are not all whole numbers, so `image_id` is the place in `images`, from 0.")
        codes = np.array(boxes.codes)
        classes = _by_original_id(names, codes, boxes.place) if self.original_ids else [BACKGROUND, *names.values()]
        if self.original_ids and fitted is not None and "classes" in fitted:
            _check_same_ids(classes, fitted["classes"], file)
        annotations = Annotations(
            image=np.array(boxes.image),
            boxes=np.array(boxes.corners),
            codes=codes,
            names=list(names.values()),
            classes=classes,
            place=boxes.place,
            area=np.array(boxes.area),
            iscrowd=np.array(boxes.crowd),
            image_id=np.array(list(images.row_of), np.int64) if numbered else None,
            declared=np.array(images.sizes).reshape(-1, 2),
            declared_place=image_place,
            mask=boxes.masks,
            keypoints=None if points is None else points.column(self.flip_pairs),
            wrong_keypoints={} if points is None else points.faults,
            swapped_fix="A `bbox` is x, y, width and height, and the last two cannot be negative.",
            drop_empty=self.drop_empty,
        )
        return detection_samples(self._column(_located(images.names, root)), annotations, fitted, split, notes)


class _Place:
    """The places of entries of one of the file's lists."""

    def __init__(self, file: str, section: str) -> None:
        self._list = f"{file}, {section}"
        self._positions = array("q")
        self._ids = Strings()

    def append(self, position: int, entry: Any) -> None:
        key = entry.get("id") if isinstance(entry, Mapping) else None
        self._positions.append(position)
        self._ids.append(str(key)[:80] if isinstance(key, int | str) else "")

    def __call__(self, row: int) -> str:
        return f"{self._list}[{self._positions[row]}]" + (f" (id {self._ids[row]})" if self._ids[row] else "")


class _Images:
    def __init__(self) -> None:
        self.row_of: dict[Id, int] = {}
        self.names = Strings()
        self.sizes = array("q")

    def add(self, position: int, entry: Entry) -> None:
        key, name = _id(entry, "id"), entry.get("file_name")
        if self.row_of.setdefault(key, position) != position:
            raise ValueError(f"images[{self.row_of[key]}] has the same id. Give each image its own")
        if name is None and isinstance(entry.get("coco_url"), str):
            name = "/".join(entry["coco_url"].split("/")[-2:])  # as in LVIS
        if not isinstance(name, str | os.PathLike) or not str(name).strip():
            raise ValueError(f"{_is(entry, 'file_name')}. Give the image's path under `root`")
        self.names.append(portable(str(name)))
        for side in ("height", "width"):
            value = _number(entry, side, 0)
            if not (value < 2**31 and value.is_integer()):
                raise ValueError(f"{_is(entry, side)}. Give a whole number of pixels")
            self.sizes.append(int(value))


class _Boxes:
    def __init__(
        self,
        row_of: dict[Id, int],
        categories: list[Id],
        file: str,
        masks: bool,
        points: CocoKeypoints | None,
        drop_empty: bool,
    ) -> None:
        self._known = {"image_id": row_of, "category_id": {key: code for code, key in enumerate(categories)}}
        self._points, self._drop_empty = points, drop_empty
        self.place = _Place(file, "annotations")
        self.masks = InstanceMasks(self.place) if masks else None
        self.image, self.codes, self.crowd = array("q"), array("q"), array("q")
        self.corners, self.area = array("d"), array("d")
        self.dropped = self.turned = 0
        #: The position of the first annotation that has keypoints.
        self.with_keypoints: int | None = None

    def add(self, position: int, entry: Entry) -> None:
        try:
            x, y, width, height = map(float, () if isinstance(entry["bbox"], str) else entry["bbox"])
        except (KeyError, TypeError, ValueError, OverflowError):
            raise ValueError(f"{_is(entry, 'bbox')}. Give four numbers: x, y, width and height") from None
        if self._drop_empty and min(width, height) == 0:
            self.dropped += 1
            return
        image, code = self._find(entry, "image_id", "images"), self._find(entry, "category_id", "categories")
        area, crowd = _number(entry, "area", width * height), _number(entry, "iscrowd", 0) != 0
        box: Sequence[float] = x, y, x + width, y + height
        segmentation, attributes = entry.get("segmentation"), entry.get("attributes")
        rotation = (attributes if isinstance(attributes, dict) else {}).get("rotation", entry.get("rotation"))
        if rotation and (degrees := degrees_of(rotation)):
            box, segmentation = turned_with_outline(box, degrees, segmentation)
            self.turned += 1
        if self.masks is not None:
            self.masks.append(segmentation)
        if self._points is not None:
            self._points.add(entry)
        if self.with_keypoints is None and isinstance(points := entry.get("keypoints"), Sized) and len(points):
            self.with_keypoints = position
        self.image.append(image)
        self.codes.append(code)
        self.corners.extend(box)
        self.area.append(area)
        self.crowd.append(crowd)
        self.place.append(position, entry)

    def _find(self, entry: Entry, key: str, section: str) -> int:
        found = self._known[key].get(_id(entry, key))
        if found is None:
            raise ValueError(f"{_is(entry, key)}, but nothing in `{section}` has that id. Correct one of them")
        return found


def _load(file: Location, encoding: str | None) -> dict[str, Any]:
    try:
        content = json.loads(read_text(file, None, encoding=encoding))
    except RecursionError:
        raise DataError(f"{file}: its lists or objects nest too deeply. Is it a COCO file?") from None
    except json.JSONDecodeError as error:
        found = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the file's end"
        raise DataError(
            f"{file}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}), at {found}. "
            "Correct it, or export it again if it is cut short."
        ) from None
    except ValueError:
        raise DataError(f"{file}: it holds a number with thousands of digits. Is it a COCO file?") from None
    if not isinstance(content, dict):
        raise DataError(
            f"{file}: a COCO file is an object with `images`, `annotations` and `categories`, but this is a "
            f"{type(content).__name__}. Give the annotations, not a detector's results."
        )
    return content


def _each(
    content: Entry, section: str, file: str, add: Callable[[int, Entry], None], independent: bool = False
) -> _Place:
    """Call `add` with each entry of a list. Its ValueError becomes a DataError with the entry's place.

    Nothing refers to `independent` entries, so the rest can be read without one.
    """
    entries, place = content.get(section), _Place(file, section)
    if not isinstance(entries, list | tuple):
        hint = "" if section in content else f" Its keys are {reprlib.repr(list(content))}."
        raise DataError(f"{file}: it has no list called `{section}`, which a COCO file needs.{hint}", key="path")
    with progress(f"Reading the {section} of {file}", len(entries)) as advance:
        for position, entry in enumerate(entries):
            place.append(position, entry)
            try:
                if not isinstance(entry, dict):
                    raise ValueError(f"{reprlib.repr(entry)} is not an object. Correct it or remove it")
                add(position, entry)
            except ValueError as error:
                if not independent:
                    raise DataError(f"{place(position)}: {error}.") from None
                faults.report("annotation", [f"{place(position)}: {error}."])
            advance(1)
    return place


def _is(entry: Entry, key: str) -> str:
    return f"its `{key}` is {reprlib.repr(entry[key]) if key in entry else 'missing'}"


def _id(entry: Entry, key: str) -> Id:
    """An id in a form in which 7, 7.0 and "7" are equal, as converters mix them."""
    value = entry.get(key)
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() and len(value) < 100 else value
    if isinstance(value, float | np.number) and float(value).is_integer():
        return int(value)
    raise ValueError(f"{_is(entry, key)}. Give a whole number")


def _number(entry: Entry, key: str, default: float) -> float:
    if entry.get(key) in (None, ""):
        return float(default)
    try:
        value = float(entry[key])
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"{_is(entry, key)}. Give a number that is not negative, or leave it out")
    return value


def _categories(content: Entry, file: str) -> dict[Id, str]:
    """The names by id, in the order of the ids."""
    names: dict[Id, str] = {}

    def add(position: int, entry: Entry) -> None:
        key, name = _id(entry, "id"), entry.get("name")
        if not isinstance(name, str | int):
            raise ValueError(f"{_is(entry, 'name')}. Give the class a name")
        if names.setdefault(key, str(name)) != str(name):
            raise ValueError(f"{names[key]!r} has the same id. Give each category its own")

    if "categories" in content or content.get("annotations"):
        _each(content, "categories", file, add)
    keys = sorted(names, key=lambda key: (isinstance(key, str), key))
    return dict(zip(keys, distinct([names[key] for key in keys], keys), strict=True))


def _by_original_id(names: dict[Id, str], codes: np.ndarray, place: _Place) -> list[str]:
    """Class names with each at its id. Unused ids are called what torchvision calls them."""
    usable = {key: name for key, name in names.items() if isinstance(key, int) and 0 < key < MOST_CLASSES}
    for code, key in enumerate(names):
        if key not in usable and code in codes:
            raise DataError(
                f"{place(int(np.argmax(codes == code)))}: the category id {key!r} cannot be a label, as labels are "
                f"whole numbers from 1 to {MOST_CLASSES - 1:,} and 0 is the background. Set `original_ids: false`."
            )
    return [BACKGROUND, *(usable.get(key, "N/A") for key in range(1, max(usable, default=0) + 1))]


def _check_same_ids(classes: list[str], trained: list[Any], file: str) -> None:
    label_of = {name: label for label, name in enumerate(trained)}
    for label, name in enumerate(classes):
        if name != "N/A" and label_of.get(name, label) != label:
            raise DataError(
                f"{file}: the category {name!r} has the id {label} here, but the label {label_of[name]} in the "
                "training data. Give it one id in both, or set `original_ids: false` to match classes by name."
            )


def _located(names: Strings, root: Location) -> Files:
    """The images under `root`. A few missing ones are left for `on_error`, but a wrong `root` is refused now."""
    files = files_at(names, root)
    step = len(files) // _REMOTE_PROBES + 1 if files.remote else 1
    if any(locations.is_file(files.location(row)) for row in range(0, len(files), step)):
        return files
    locations.info(files.location(0))  # if access is denied, that is the cause
    raise DataError(
        f"{root} holds none of the annotated images, such as {names[0]}. Give the folder that `file_name` starts from "
        "as `root`.",
        key="root",
    )
