"""Boxes and keypoints in YOLO's text format, a file for each image."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io import locations
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote_files import files_at
from gpufeed.io.text import Encoding, decode_text, read_small, read_text
from gpufeed.sources import faults
from gpufeed.sources.base import ImageSource, Split, existing
from gpufeed.sources.detection.base import (
    BACKGROUND,
    MOST_CLASSES,
    Annotations,
    PlaceInFiles,
    detection_samples,
    note_keypoints,
)
from gpufeed.sources.detection.yolo_keypoints import read_keypoints
from gpufeed.sources.detection.yolo_lines import LARGEST_SHARE, Lines, LongLines
from gpufeed.sources.flip_pairs import FlipPairs, check_flip_pairs
from gpufeed.sources.listing.choosing import in_folders, in_list
from gpufeed.sources.listing.pairing import ByStem, distinct, find_files, note_unused, stem
from gpufeed.sources.listing.scan import is_image
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names

_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_NAME_FILE_BYTES = 1 << 20
POSE_SETTING = re.compile(r"""(^|[{,]\s*)["']?(kpt_shape|flip_idx)["']?\s*:""", re.MULTILINE)
_IMAGES = re.compile(r"^(.*[/\\])?images([/\\])")


@dataclass(frozen=True)
class Yolo(ImageSource):
    """Boxes in YOLO's label files, whose class 0 becomes label 1. A polygon gives its upright box.

    A polygon or an oriented box is `class x1 y1 x2 y2 ...`. Keypoints after a box are known by their visibility flags,
    or by a `kpt_shape` in the YAML file. Lines that could be either are refused until you set `long_lines`, and lines
    with a score are always refused.

    Without a `kpt_shape`, the number of keypoints is that of most lines. Points without flags get the visibility 1,
    unless they are `0 0`.

    Darknet's `train.txt` is an `image_set`. If no file names the classes, their numbers are their names.

    Args:
        path: The folder of `.txt` files, paired with the images by stem.
        root: The folder of images. In Python also a list of files.
        classes: The class names, from class 0.
        classes_file: A file with a name on each line, or a YAML file with `names`. The default is one near `path`.
        folders: Takes only the images in these folders, which start from `root`.
        image_set: A text file with an image's path on each line, which chooses and orders the samples.
        keypoints: Whether to add the keypoints that follow each box to the targets.
        flip_pairs: The pairs of keypoints that a mirror swaps, from 0. The default is the YAML file's `flip_idx`.
        long_lines: What lines of more than five numbers hold: `polygons`, or a box and its `keypoints`. The default is
            guessed.
        drop_empty: Whether to leave out boxes that have no width or no height, instead of refusing them.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    path: PathOrUrl
    root: PathOrUrl | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    classes: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    classes_file: PathOrUrl | None = None
    folders: tuple[str, ...] | None = None
    image_set: PathOrUrl | None = None
    keypoints: bool = False
    flip_pairs: FlipPairs | None = None
    long_lines: LongLines | None = None
    drop_empty: bool = False
    encoding: Encoding | None = None
    storage_options: StorageOptions = None
    path_keys = ("path", "root", "classes_file", "image_set")

    def _check(self) -> None:
        if self.classes is not None and self.classes_file is not None:
            raise ConfigError("Both `classes` and `classes_file` name the classes. Remove one.", key="classes_file")
        if self.keypoints and self.long_lines == "polygons":
            raise ConfigError("`long_lines` says that there are no `keypoints`. Remove one.", key="long_lines")
        check_flip_pairs(self.keypoints, self.flip_pairs)

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        folder, texts = find_files(self.path, "path", lambda name: name.lower().endswith(".txt"), "label files (.txt)")
        root, pictures = find_files(self.root, "root", is_image, "images")
        notes: list[str] = []
        read = functools.partial(read_text, encoding=self.encoding)
        # Below one folder, as in a/images/0.jpg and a/labels/0.txt.
        known = set(map(stem, texts))
        stems = {
            name: moved if (moved := _IMAGES.sub(r"\1labels\2", stem(name))) in known else stem(name)
            for name in pictures
        }
        index = ByStem(folder, texts, stems.values())
        if self.folders:
            pictures = in_folders(root, pictures, self.folders)
        if self.image_set:
            file = existing(self.image_set, "image_set", "file")
            pictures = in_list(root, pictures, file, read(file))
        elif isinstance(self.root, Location):
            split = by_numbered_names(split, pictures)
        paired = [index.find(stems[picture], root / picture) for picture in pictures]
        if not any(paired):
            raise DataError(
                f"No image has a label file: for {root / pictures[0]} it would be {folder / stem(pictures[0])}.txt. "
                "Check `path` and `root`.",
                key="path",
            )
        if isinstance(self.root, Location) and not (self.folders or self.image_set):
            notes += note_unused(folder, texts, [*paired, *_NAME_FILES], "label files")
        if None in paired:
            example = pictures[paired.index(None)]
            notes.append(f"{paired.count(None):,} images, such as {example}, have no label file, and so no objects.")
        files = files_at((text or "" for text in paired), folder)
        lines = Lines(self.keypoints)
        rows = [row for row, text in enumerate(paired) if text]
        fetched = overlapped(lambda row: read_small(files.location(row)), rows, folder)
        with progress(f"Reading {folder}", len(rows)) as advance:
            for row, data in zip(rows, fetched, strict=True):
                lines.add(row, files.name(row), decode_text(data, files.name(row), self.encoding))
                advance(1)
        place = PlaceInFiles(files, np.array(lines.image), "line", np.array(lines.numbers))
        names = self._names(folder, read, notes)
        numbers, sound = lines.boxes(self._long_lines(lines, place, folder, read, notes), place)
        sound &= _check_numbers(numbers, place, names)
        points, wrong_points = None, {}
        if self.keypoints:
            points, by_line = read_keypoints(lines, place, *self._pose_settings(folder, read), self.flip_pairs)
            kept = enumerate(np.flatnonzero(sound).tolist())
            wrong_points = {box: by_line[line] for box, line in kept if line in by_line}
            points = replace(points, points=points.points[sound])
        numbers, place = numbers[sound], replace(place, file=place.file[sound], number=place.number[sound])
        codes, centres, sides = numbers[:, 0].astype(np.int64), numbers[:, 1:3], numbers[:, 3:]
        names = names or [str(code) for code in range(codes.max(initial=-1) + 1)]
        names = distinct(names, range(len(names)))
        annotations = Annotations(
            image=place.file,
            boxes=np.hstack([centres - sides / 2, centres + sides / 2]),
            codes=codes,
            names=names,
            classes=[BACKGROUND, *names],
            place=place,
            drop_empty=self.drop_empty,
            relative=True,
            keypoints=points,
            wrong_keypoints=wrong_points,
            swapped_fix="Its width and height cannot be negative.",
        )
        return detection_samples(self._column(files_at(pictures, root)), annotations, fitted, split, notes)

    def _names(self, folder: Location, read: Callable[..., str], notes: list[str]) -> list[str] | None:
        if self.classes is not None:
            return list(self.classes)
        if self.classes_file is not None:
            return _read_names(existing(self.classes_file, "classes_file", "file"), read)
        for file in _name_files(folder):
            if names := _read_names(file, read, required=False):
                notes.append(f"The class names are those in {file}.")
                return names
        return None

    def _long_lines(
        self, lines: Lines, place: PlaceInFiles, folder: Location, read: Callable[..., str], notes: list[str]
    ) -> LongLines:
        long = lines.long
        if self.keypoints or self.long_lines or not len(long):
            return self.long_lines or ("keypoints" if self.keypoints else "polygons")
        if self._pose_file(folder, read) or lines.guess(place) == "keypoints":
            fix = " Set `keypoints: true` for them, or `long_lines: keypoints` to accept that."
            note_keypoints(notes, place(long[0]), fix)
            return "keypoints"
        notes.append(f"{len(long):,} polygons or oriented boxes are read as their upright boxes (`long_lines`).")
        return "polygons"

    def _pose_file(self, folder: Location, read: Callable[..., str]) -> Location | None:
        """The YAML file that describes the keypoints, if there is one."""
        files: list[Location] = [existing(self.classes_file, "classes_file")] if self.classes_file else []
        files = list(filter(_is_yaml, files + _name_files(folder)))
        return next((file for file in files if POSE_SETTING.search(read(file, _NAME_FILE_BYTES))), None)

    def _pose_settings(self, folder: Location, read: Callable[..., str]) -> tuple[dict[str, Any], str]:
        """What that file holds, and its name."""
        file = self._pose_file(folder, read)
        try:
            return ({}, "") if file is None else (_yaml_mapping(read(file, _NAME_FILE_BYTES)), str(file))
        except DataError as error:
            raise DataError(f"{file}: {error}") from None


def _name_files(folder: Location) -> list[Location]:
    """Exports keep them beside the labels, or at the top of `labels/train` or `train/labels`."""
    files: list[Location] = [above / name for above in (folder, *folder.parents[:2]) for name in _NAME_FILES]
    return list(itertools.compress(files, overlapped(locations.is_file, files, folder)))


def _is_yaml(file: Location) -> bool:
    return file.suffix.lower() in (".yaml", ".yml")


def _check_numbers(numbers: np.ndarray, place: PlaceInFiles, names: list[str] | None) -> np.ndarray:
    """Report the lines whose numbers cannot be right, and give a mask of the others."""
    codes, count = numbers[:, 0], len(names) if names else MOST_CLASSES
    known = (codes >= 0) & (codes < count) & (codes == np.floor(codes))
    messages = (
        f"{place(box)}: the class {codes[box]:g} is not a whole number from 0 to {count - 1}. "
        f"Correct it{', or name more classes with `classes`' if names else ''}."
        for box in np.flatnonzero(~known).tolist()
    )
    faults.report("annotation", messages)
    shares = (np.abs(numbers[:, 1:]) <= LARGEST_SHARE).all(axis=1)
    messages = (
        f"{place(box)}: {numbers[box, 1:].tolist()} are not shares of the image's sides, from 0 to 1. "
        "If they are pixels, divide them by the image's width and height."
        for box in np.flatnonzero(~shares).tolist()
    )
    faults.report("box", messages)
    return known & shares


def _read_names(file: Location, read: Callable[..., str], required: bool = True) -> list[str]:
    """The names in a file that has one on each line, or in the `names` of a YAML file."""
    text = read(file, _NAME_FILE_BYTES)
    if _is_yaml(file):
        try:
            names = _yaml_names(text)
        except DataError as error:
            if required:
                raise DataError(f"{file}: {error}", key="classes_file") from None
            warn(f"{file} is not used for the class names: {error}")
            return []
    else:
        names = [line.strip() for line in text.rstrip().splitlines()]
        if "\0" in text:
            raise DataError(f"{file}: it holds a NUL byte, so it is not text. Save it as UTF-8, or set `encoding`.")
        if "" in names:
            raise DataError(f"{file}, line {names.index('') + 1}: each line names a class, but it is blank. Remove it.")
    if required and not names:
        raise DataError(
            f"{file}: it names no classes. Give one name on each line, or in YAML `names: [cat, dog]`.",
            key="classes_file",
        )
    return names


def _yaml_mapping(text: str) -> dict[str, Any]:
    from ruamel.yaml import YAML

    try:
        # The base loader makes text of every value and merges nothing, so tags run no code and aliases cannot expand.
        content = YAML(typ="base").load(text)
    except Exception as error:  # the parser raises built-in errors too
        mark = getattr(error, "problem_mark", None)
        where = f" on line {mark.line + 1} ({getattr(error, 'problem', '')})" if mark else ""
        raise DataError(f"it is not valid YAML{where}. Correct it.") from None
    return content if isinstance(content, dict) else {}


def _yaml_names(text: str) -> list[str]:
    names = _yaml_mapping(text).get("names")
    if isinstance(names, dict):
        names = [names.get(str(code)) for code in range(len(names))]
    if names is not None and not (isinstance(names, list) and all(name and isinstance(name, str) for name in names)):
        raise DataError("it names no classes as YOLO does. Give `names` a name for each class from 0, without a gap.")
    return names or []
