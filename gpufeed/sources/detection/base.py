"""What the detection sources share: from boxes as a file lists them to checked, labelled samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpufeed.base.units import counted
from gpufeed.columns import ImageFiles
from gpufeed.columns.keypoints import Keypoints
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io.files import Files
from gpufeed.sources import faults
from gpufeed.sources.base import Split, fit_classes
from gpufeed.sources.detection.objects import Objects
from gpufeed.sources.samples import Samples

BACKGROUND = "__background__"
#: Where numbers in a file are labels, the list of classes is as long as the largest.
MOST_CLASSES = 1_000_000

# Boxes are delivered as float32.
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False, kw_only=True)
class Annotations:
    """M boxes on N images, in any order. Boxes are numbered as they are given here. The callables must pickle."""

    #: (M,) the row of each box's image.
    image: np.ndarray
    #: (M, 4) xyxy: pixels, or with `relative` shares of the image's sides.
    boxes: np.ndarray
    #: (M,) each box's class, as an index into `names`.
    codes: np.ndarray
    names: Sequence[Any]
    #: From a box's number to its place in the user's files, such as "labels.csv, row 12".
    place: Callable[[int], str]
    #: The class names by label, background first, where the format fixes them. Otherwise `names` are sorted.
    classes: Sequence[Any] | None = None
    relative: bool = False
    #: (M,) each.
    area: np.ndarray | None = None
    iscrowd: np.ndarray | None = None
    #: (N,). The default is the image's row.
    image_id: np.ndarray | None = None
    #: (N, 2) height and width as the annotations declare them, 0 where they do not, and each image's place there.
    declared: np.ndarray | None = None
    declared_place: Callable[[int], str] | None = None
    #: From a box's number and the image's height and width to its (H, W) uint8 instance mask.
    mask: Callable[[int, int, int], np.ndarray] | None = None
    #: With a row for each box.
    keypoints: Keypoints | None = None
    #: By box, what is wrong with its keypoints, which makes its image unreadable.
    wrong_keypoints: Mapping[int, str] = field(default_factory=dict)
    #: What to tell somebody whose box has swapped corners, and somebody whose box has no area.
    swapped_fix: str = "Give the left and top edges first."
    empty_fix: str = "Correct the box"
    drop_empty: bool = False


@dataclass(frozen=True, eq=False)
class PlaceInFiles:
    """The place of a box, in formats that have a file for each image."""

    files: Files
    #: (M,) each box's file, and its number there, counted in `unit`s.
    file: np.ndarray
    unit: str
    number: np.ndarray

    def __call__(self, box: int) -> str:
        return f"{self.files.name(int(self.file[box]))}, {self.unit} {self.number[box]}"


def detection_samples(
    images: ImageFiles,
    annotations: Annotations,
    fitted: Mapping[str, Any] | None,
    split: Split,
    notes: Sequence[str] = (),
) -> Samples:
    """The fields `image` and `target`. Boxes keep their order within each image, and `split` goes by image."""
    count = len(images)
    image, codes = np.asarray(annotations.image, np.int64), np.asarray(annotations.codes, np.int64)
    boxes = np.asarray(annotations.boxes, np.float64).reshape(-1, 4)
    declared = None if annotations.declared is None else np.asarray(annotations.declared, np.int64)
    sound = np.ones(len(boxes), bool)
    if annotations.drop_empty:
        sound = ~_are_empty(boxes)
        notes = [*notes, *note_empty(int((~sound).sum()))]
    _check_boxes(annotations, boxes, sound)
    if declared is not None and not annotations.relative:
        _check_inside(annotations, boxes, sound, declared[image], lambda box: images.files.name(int(image[box])))
    classes, labels = _label(annotations, codes, fitted)
    if unreadable := _with_wrong_keypoints(annotations):
        first = next(iter(unreadable.values()))[0]
        extent = counted(len(unreadable), "image")
        notes = [*notes, f"Wrong keypoints in {extent} are an error unless `on_error` is set. {first}"]
        warn(notes[-1])

    order = np.argsort(image, kind="stable")
    order, keypoints = order[sound[order]], annotations.keypoints
    objects = Objects(
        starts=np.concatenate([[0], np.bincount(image[order], minlength=count).cumsum()]),
        boxes=boxes[order],
        labels=labels[order],
        image_id=np.asarray(np.arange(count) if annotations.image_id is None else annotations.image_id, np.int64),
        place=_Renumbered(annotations.place, order),
        relative=annotations.relative,
        area=None if annotations.area is None else np.asarray(annotations.area, np.float64)[order],
        iscrowd=None if annotations.iscrowd is None else np.asarray(annotations.iscrowd, np.int64)[order],
        declared=declared,
        declared_place=annotations.declared_place,
        mask=None if annotations.mask is None else _Renumbered(annotations.mask, order),
        keypoints=None if keypoints is None else replace(keypoints, points=keypoints.points[order]),
        faults=unreadable,
    )
    return Samples(
        {"image": images, "target": objects},
        ("image", "target"),
        count,
        split(count, rarest_class(image, labels, count)),
        tuple(classes),
        "target",
        {"classes": list(classes)},
        tuple(notes),
    )


def _with_wrong_keypoints(annotations: Annotations) -> dict[int, list[str]]:
    """The faults by image. If every box has one, no single sample is to blame, and the source does not open."""
    found: dict[int, list[str]] = {}
    for box, fault in annotations.wrong_keypoints.items():
        found.setdefault(int(annotations.image[box]), []).append(f"{annotations.place(box)}: {fault}")
    if found and len(annotations.wrong_keypoints) == len(annotations.image):
        raise DataError(next(iter(found.values()))[0])
    return found


def note_empty(count: int) -> list[str]:
    return [f"{count:,} boxes without width or height are left out."] if count else []


def note_keypoints(notes: list[str], place: str, fix: str = "") -> None:
    notes.append(f"{place}: keypoints are left out, here and elsewhere, so the targets hold boxes alone.{fix}")
    warn(notes[-1])


def _are_empty(boxes: np.ndarray) -> np.ndarray:
    """As they are delivered: sides that differ by less than float32 can show would fail a detector too."""
    with np.errstate(over="ignore"):
        corners = boxes.astype(np.float32)
    return ((corners[:, 2:] == corners[:, :2]) & np.isfinite(corners[:, 2:])).any(axis=1)


@dataclass(frozen=True, eq=False)
class _Renumbered:
    """A function of a box's number in the annotations, called with its number after sorting by image."""

    function: Callable[..., Any]
    order: np.ndarray

    def __call__(self, box: int, *rest: int) -> Any:
        return self.function(int(self.order[box]), *rest)


def _check_boxes(annotations: Annotations, boxes: np.ndarray, sound: np.ndarray) -> None:
    refuse = functools.partial(_refuse, annotations, boxes, sound)
    wild = ~(np.abs(boxes) <= _LARGEST).all(axis=1)
    refuse(wild, lambda box: "is not four finite numbers. Correct the box or remove it.")
    refuse((boxes[:, 2:] < boxes[:, :2]).any(axis=1), lambda box: f"has its corners swapped. {annotations.swapped_fix}")
    drop = f"{annotations.empty_fix}, or set `drop_empty: true` to leave such boxes out."
    refuse(_are_empty(boxes), lambda box: f"is empty: it has no width or no height. {drop}")
    if annotations.relative:
        outside = ((boxes[:, :2] >= 1) | (boxes[:, 2:] <= 0)).any(axis=1)
        fix = "Its numbers must be shares of the image's sides, from 0 to 1."
        refuse(outside, lambda box: f"lies wholly outside its image. {fix}")


def _check_inside(
    annotations: Annotations, boxes: np.ndarray, sound: np.ndarray, sizes: np.ndarray, name: Callable[[int], str]
) -> None:
    outside = sizes.all(axis=1) & ((boxes[:, :2] >= sizes[:, ::-1]) | (boxes[:, 2:] <= 0)).any(axis=1)

    def complaint(box: int) -> str:
        size = f"{sizes[box, 1]}×{sizes[box, 0]}"
        return f"lies wholly outside {name(box)}, which is declared as {size} pixels. Correct the box or the size."

    _refuse(annotations, boxes, sound, outside, complaint)


def _refuse(
    annotations: Annotations, boxes: np.ndarray, sound: np.ndarray, wrong: Any, complaint: Callable[[int], str]
) -> None:
    """Report the `wrong` boxes that are still `sound`, which they then no longer are."""

    def message(box: int) -> str:
        corners = ", ".join(f"{value:g}" for value in boxes[box])
        return f"{annotations.place(box)}: the box with the corners [{corners}] {complaint(box)}"

    found = np.flatnonzero(wrong & sound).tolist()
    in_all = f" In all, {len(found):,} boxes have this fault." if len(found) > 1 else ""
    faults.report("box", map(message, found), in_all)
    sound[found] = False


def _label(
    annotations: Annotations, codes: np.ndarray, fitted: Mapping[str, Any] | None
) -> tuple[Sequence[Any], np.ndarray]:
    used, first = np.unique(codes, return_index=True)
    first_box = {annotations.names[code]: int(box) for code, box in zip(used, first, strict=True)}
    if BACKGROUND in first_box:
        raise DataError(
            f"{annotations.place(first_box[BACKGROUND])}: the class name {BACKGROUND!r} is kept for label 0, which no "
            "box has. Rename the class, or remove the box."
        )
    if fitted and list(fitted.get("classes", [BACKGROUND])[:1]) != [BACKGROUND]:
        raise ConfigError(
            f"The training data's classes do not start with {BACKGROUND!r}, so they are not a detection source's. "
            "Fit on one, or put that name first."
        )
    if fitted is None or "classes" not in fitted:
        fitted = {"classes": annotations.classes or [BACKGROUND, *sorted(set(annotations.names) - {BACKGROUND})]}
    classes, label_of = fit_classes(first_box, fitted, lambda name: annotations.place(first_box[name]))
    return classes, np.array([label_of.get(name, 0) for name in annotations.names], np.int64)[codes]


def rarest_class(image: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """One class for each image to be stratified by, 0 where it has no box. The rarest is the easiest to lose."""
    order = np.lexsort((labels, np.bincount(labels)[labels], image))
    rows, first = np.unique(image[order], return_index=True)
    strata = np.zeros(count, np.int64)
    strata[rows] = labels[order[first]]
    return strata
