"""Boxes in YOLO's text format, a file for each image."""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError
from gpufeed.io.files import Paths
from gpufeed.io.text import Encoding, read_text
from gpufeed.sources import faults
from gpufeed.sources.base import ImageSource, Split, existing
from gpufeed.sources.detection import BACKGROUND, MOST_CLASSES, Annotations, PlaceInFiles, detection_samples
from gpufeed.sources.pairing import ByStem, distinct, find_files, note_unused, stem
from gpufeed.sources.samples import Samples
from gpufeed.sources.scan import is_image

_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "dataset.yaml")
_NAME_FILE_BYTES = 1 << 20
# A box may overhang its image, but a number beyond this is in pixels or per cent.
_LARGEST_SHARE = 2


@dataclass(frozen=True)
class Yolo(ImageSource):
    """YOLO label files in the folder `path`, for the images under `root`. YOLO's class 0 becomes label 1.

    In Python, `root` may be a list of image files instead.
    """

    path: Path
    root: Path | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    classes: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    classes_file: Path | None = None
    encoding: Encoding | None = None
    path_keys = ("path", "root", "classes_file")

    def _check(self) -> None:
        if self.classes is not None and self.classes_file is not None:
            raise ConfigError("Both `classes` and `classes_file` name the classes. Remove one.", key="classes_file")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        folder, texts = find_files(self.path, "path", lambda name: name.lower().endswith(".txt"), "label files (.txt)")
        root, pictures = find_files(self.root, "root", is_image, "images")
        index = ByStem(folder, texts, map(stem, pictures))
        paired = [index.find(stem(picture), root / picture) for picture in pictures]
        if not any(paired):
            raise DataError(
                f"No image has a label file: for {root / pictures[0]} it would be {folder / stem(pictures[0])}.txt. "
                "Check `path` and `root`.",
                key="path",
            )
        notes: list[str] = []
        read = functools.partial(read_text, encoding=self.encoding, notes=notes)
        if isinstance(self.root, Path):
            notes += note_unused(folder, texts, [*paired, *_NAME_FILES], "label files")
        if None in paired:
            example = pictures[paired.index(None)]
            notes.append(f"{paired.count(None):,} images, such as {example}, have no label file, and so no objects.")
        files = Paths((text or "" for text in paired), folder)
        image, lines, numbers = _read_labels(files, [row for row, text in enumerate(paired) if text], folder, read)
        names = self._names(folder, read, notes)
        sound = _check_numbers(numbers, PlaceInFiles(files, image, "line", lines), names)
        image, lines, numbers = image[sound], lines[sound], numbers[sound]
        codes, centres, sides = numbers[:, 0].astype(np.int64), numbers[:, 1:3], numbers[:, 3:]
        names = names or [str(code) for code in range(codes.max(initial=-1) + 1)]
        names = distinct(names, range(len(names)))
        annotations = Annotations(
            image=image,
            boxes=np.hstack([centres - sides / 2, centres + sides / 2]),
            codes=codes,
            names=names,
            classes=[BACKGROUND, *names],
            place=PlaceInFiles(files, image, "line", lines),
            relative=True,
            swapped_fix="Its width and height cannot be negative.",
        )
        return detection_samples(self._images(Paths(pictures, root)), annotations, fitted, split, notes)

    def _names(self, folder: Path, read: Callable[..., str], notes: list[str]) -> list[str] | None:
        if self.classes is not None:
            return list(self.classes)
        if self.classes_file is not None:
            return _read_names(existing(self.classes_file, "classes_file", "file"), read)
        # Exports keep them beside the labels, or at the top of `labels/train` or `train/labels`.
        for file in (above / name for above in (folder, *folder.parents[:2]) for name in _NAME_FILES):
            if os.path.isfile(file) and (names := _read_names(file, read, required=False)):
                notes.append(f"The class names are those in {file}.")
                return names
        return None


def _read_labels(
    files: Paths, rows: list[int], folder: Path, read: Callable[..., str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each box's image, its line, and its five numbers."""
    image, lines, numbers = array("q"), array("q"), array("d")
    with progress(f"Reading {folder}", len(rows)) as advance:
        for row in rows:
            for number, line in enumerate(read(files.name(row)).splitlines(), 1):
                words = line.partition("#")[0].split()
                if not words:
                    continue
                try:
                    code, x, y, width, height = map(float, words)
                except ValueError:
                    message = (
                        f"{files.name(row)}, line {number}: {line.strip()[:80]!r} is not five numbers. Write the "
                        "class, the centre's x and y, the width and the height, such as `0 0.5 0.5 0.2 0.1`."
                        + (" Polygons, keypoints and scores are not read." if len(words) > 5 else "")
                    )
                    faults.report("annotation", [message])
                    continue
                numbers.extend((code, x, y, width, height))
                image.append(row)
                lines.append(number)
            advance(1)
    return np.array(image), np.array(lines), np.array(numbers).reshape(-1, 5)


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
    shares = (np.abs(numbers[:, 1:]) <= _LARGEST_SHARE).all(axis=1)
    messages = (
        f"{place(box)}: {numbers[box, 1:].tolist()} are not shares of the image's sides, from 0 to 1. "
        "If they are pixels, divide them by the image's width and height."
        for box in np.flatnonzero(~shares).tolist()
    )
    faults.report("box", messages)
    return known & shares


def _read_names(file: Path, read: Callable[..., str], required: bool = True) -> list[str]:
    """The names in a file that has one on each line, or in the `names` of a YAML file."""
    text = read(file, _NAME_FILE_BYTES)
    if file.suffix.lower() in (".yaml", ".yml"):
        names = _yaml_names(text)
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


def _yaml_names(text: str) -> list[str]:
    from ruamel.yaml import YAML

    try:
        # The base loader makes text of every value and merges nothing, so tags run no code and aliases cannot expand.
        names = YAML(typ="base").load(text)["names"]
        if isinstance(names, dict):
            names = [names[str(code)] for code in range(len(names))]
    except Exception:  # whatever is wrong with the file, the caller says what it should hold
        return []
    return names if isinstance(names, list) and all(isinstance(name, str) for name in names) else []
