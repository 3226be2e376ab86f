"""Boxes in Pascal VOC's XML, a file for each image."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from array import array
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException, ElementTree
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import DataError, Unreachable, warn
from gpufeed.io import locations
from gpufeed.io.files import Files
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote_files import files_at
from gpufeed.io.text import Encoding, decode_text, read_small, read_text
from gpufeed.sources import faults
from gpufeed.sources.base import ImageSource, Split, existing, twins
from gpufeed.sources.detection.base import Annotations, PlaceInFiles, detection_samples, note_keypoints
from gpufeed.sources.detection.rotation import degrees_of, note_turned, upright
from gpufeed.sources.listing.pairing import ByStem, find_files, portable, stem, tidy
from gpufeed.sources.listing.scan import is_image
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_MOST_LEVELS = 64
_DECLARED = re.compile(rb"\s*<\?xml[^>]{0,100}encoding\s*=\s*[\"'](?!(?i:utf))([\w.-]+)[\"']")


@dataclass(frozen=True)
class Voc(ImageSource):
    """Boxes in Pascal VOC's XML, a file for each image.

    A file's image is the one with the same stem, or else the one that its <filename> names. An object's <part>s are not
    boxes. A file may declare its own encoding.

    Args:
        path: The folder of XML files, or one of them. In Python also a list.
        root: The folder of images.
        image_set: A text file with an image's name on each line, which chooses and orders the samples.
        difficult: For objects that are marked difficult: `keep`, `crowd` to set their `iscrowd`, or `drop`.
        drop_empty: Whether to leave out boxes that have no width or no height, instead of refusing them.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    path: PathOrUrl | SkipJsonSchema[list[Any]]
    root: PathOrUrl
    _: KW_ONLY
    image_set: PathOrUrl | None = None
    difficult: Literal["keep", "crowd", "drop"] = "keep"
    drop_empty: bool = False
    encoding: Encoding | None = None
    storage_options: StorageOptions = None
    path_keys = ("path", "root", "image_set")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        given, notes = self.path, list[str]()
        if isinstance(given, Location) and locations.is_file(path := existing(given, "path")):
            given = [path]
        folder, names = find_files(given, "path", lambda name: name.lower().endswith(".xml"), "XML files")
        if self.image_set is not None:
            listing = existing(self.image_set, "image_set", "file")
            names = _in_set(listing, read_text(listing, encoding=self.encoding), folder, names)
        elif isinstance(self.path, Location):
            split = by_numbered_names(split, names)
        root, pictures = find_files(self.root, "root", is_image, "images")
        files, boxes, written = files_at(names, folder), _Boxes(self.encoding), []
        with progress(f"Reading {folder}", len(files)) as advance:
            for row, data in enumerate(overlapped(functools.partial(_fetch, files), range(len(files)), folder)):
                written.append(boxes.add(row, files.name(row), data, self.difficult))
                advance(1)
        images = _find_images(files, names, written, root, pictures, notes)
        if boxes.dropped:
            notes.append(f"{boxes.dropped:,} objects that are marked difficult are left out.")
        if alike := twins(boxes.code_of):
            notes.append(f"{folder} has {alike}")
            warn(notes[-1])
        if boxes.with_keypoints:
            note_keypoints(notes, boxes.with_keypoints)
        notes += note_turned(boxes.turned)
        image = np.array(boxes.image, np.int64)
        annotations = Annotations(
            image=image,
            boxes=np.array(boxes.corners),
            codes=np.array(boxes.codes),
            names=list(boxes.code_of),
            place=PlaceInFiles(files, image, "object", np.array(boxes.numbers)),
            iscrowd=np.array(boxes.crowd),
            declared=np.array(boxes.sizes).reshape(-1, 2),
            declared_place=files.name,
            drop_empty=self.drop_empty,
        )
        return detection_samples(self._column(files_at(images, root)), annotations, fitted, split, notes)


class _Boxes:
    """What has been read so far."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self.image, self.numbers, self.codes, self.crowd, self.sizes = (array("q") for _ in range(5))
        self.corners = array("d")
        self.code_of: dict[str, int] = {}
        self.dropped = self.turned = 0
        #: The first file that has keypoints.
        self.with_keypoints = ""

    def add(self, row: int, file: str, data: bytearray | DataError, difficult: str) -> str:
        """Read one file, and give the name that it has for its image."""
        try:
            if isinstance(data, DataError):
                raise data
            annotation = _parse(_decode(data, file, self._encoding), file)
            size, filename = _size(annotation, file), _text(annotation, "filename", file)
        except DataError as error:
            faults.report("annotation", [str(error)])
            annotation, size, filename = Element("annotation"), [0, 0], ""
        self.sizes.extend(size)
        if not self.with_keypoints and any(part.tag.startswith(("keypoint", "landmark")) for part in annotation.iter()):
            self.with_keypoints = file
        for number, item in enumerate(annotation.iter("object"), 1):
            try:
                self._add_object(item, row, number, f"{file}, object {number}", difficult)
            except DataError as error:
                faults.report("annotation", [str(error)])
        return filename

    def _add_object(self, item: Element, row: int, number: int, place: str, difficult: str) -> None:
        name, box = _text(item, "name", place), _child(item, "bndbox", place)
        if not name or box is None:
            raise DataError(f"{place}: it has no <{'bndbox' if name else 'name'}>. Add one, or remove the object.")
        hard = difficult != "keep" and _text(item, "difficult", place).lower() in ("1", "1.0", "true", "yes")
        if hard and difficult == "drop":
            self.dropped += 1
            return
        rotation = item.findtext("attributes/attribute[name='rotation']/value") or item.findtext("rotation")
        degrees = degrees_of(rotation) if rotation else 0
        self.turned += bool(degrees)
        self.corners.extend(upright([_number(box, corner, place) for corner in _CORNERS], degrees))
        self.codes.append(self.code_of.setdefault(tidy(name), len(self.code_of)))
        self.image.append(row)
        self.numbers.append(number)
        self.crowd.append(hard)


def _size(annotation: Element, file: str) -> list[int]:
    """The image's height and width, 0 where they are not given."""
    size, sides = _child(annotation, "size", file), []
    for side in ("height", "width"):
        value = _number(size, side, file) if size is not None and _text(size, side, file) else 0.0
        if not (0 <= value < 2**31 and value.is_integer()):
            raise DataError(f"{file}: the image's <{side}> cannot be {value:g}. Give a whole number of pixels.")
        sides.append(int(value))
    return sides


def _fetch(files: Files, row: int) -> bytearray | DataError:
    """One file's error is given back, so that `gpufeed check` can go on to the next."""
    try:
        return read_small(files.location(row))
    except Unreachable:
        raise
    except DataError as error:
        return error


def _decode(data: bytearray, file: str, encoding: str | None) -> str:
    """The text. XML may declare its encoding, but a tool that saves it again as UTF-8 often leaves that as it was."""
    try:
        return decode_text(data, file, encoding)
    except DataError:
        if encoding is None and (declared := _DECLARED.match(data)):
            with contextlib.suppress(LookupError):
                return decode_text(data, file, declared[1].decode())
        raise


def _parse(text: str, file: str) -> Element:
    """The file's <annotation>, with tags in lower case and without namespaces."""
    start = len(text) - len(text.lstrip())
    try:
        top = ElementTree.fromstring(text[start:])
    except DefusedXmlException:
        raise DataError(f"{file}: it declares XML entities, which are never expanded. Remove its <!DOCTYPE>.") from None
    except (ParseError, ValueError) as error:
        line = getattr(error, "position", (1,))[0] + text.count("\n", 0, start)
        reason = str(error).partition(": line")[0]
        raise DataError(
            f"{file}, line {line}: not well-formed XML ({reason}). Correct the file or remove it."
        ) from None
    level, depth = [top], 0
    while level:
        if (depth := depth + 1) > _MOST_LEVELS:
            raise DataError(f"{file}: its elements nest deeper than the limit of {_MOST_LEVELS}. Is it a VOC file?")
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        level = [child for element in level for child in element]
    if top.tag != "annotation":
        raise DataError(f"{file}: it starts with <{top.tag}>, but a VOC file starts with <annotation>. Move it away.")
    return top


def _child(parent: Element, tag: str, place: str) -> Element | None:
    found = parent.findall(tag)
    if len(found) > 1:
        raise DataError(f"{place}: <{tag}> is given {len(found)} times. Keep one.")
    return found[0] if found else None


def _text(parent: Element, tag: str, place: str) -> str:
    child = _child(parent, tag, place)
    return "" if child is None else "".join(child.itertext()).strip()


def _number(parent: Element, tag: str, place: str) -> float:
    text = _text(parent, tag, place)
    try:
        return float(text)
    except ValueError:
        problem = f"is {text[:40]!r}, which is not a number" if text else "is missing"
        raise DataError(f"{place}: <{tag}> {problem}. Give it in pixels, such as 12 or 12.5.") from None


def _in_set(listing: Location, text: str, folder: Location, names: list[str]) -> list[str]:
    """The annotation files that a list like ImageSets/Main/train.txt names, in its order."""
    lines = [(number, portable(line)) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if not lines:
        raise DataError(f"{listing}: the file is empty. List one image's name on each line.", key="image_set")
    stems = [stem(line) if is_image(line) or line.lower().endswith(".xml") else line for _, line in lines]
    index, chosen = ByStem(folder, names, stems), []
    for (number, line), wanted in zip(lines, stems, strict=True):
        found = index.find(wanted, f"{listing}, line {number}")
        if found is None:
            raise DataError(
                f"{listing}, line {number}: {line!r} has no XML file in {folder}. Correct or remove the line."
            )
        chosen.append(found)
    return chosen


def _find_images(
    files: Files, names: list[str], written: list[str], root: Location, pictures: list[str], notes: list[str]
) -> list[str]:
    """Each annotation's image. The file's own stem counts first, as renaming leaves <filename> stale."""
    index, present = ByStem(root, pictures, map(stem, names)), set(pictures)
    images, disputed = [], []
    for row, (name, filename) in enumerate(zip(names, written, strict=True)):
        named = portable(filename) if filename else ""
        if named not in present:
            named = os.path.basename(named) if os.path.basename(named) in present else named
        if named in present and stem(named) == stem(name):
            images.append(named)
            continue
        found = index.find(stem(name), files.name(row))
        if found is not None and named in present and named != found:
            disputed.append(f"{files.name(row)} names {named} but is paired with {found}")
        # A missing image is an unreadable sample, which `on_error` decides about.
        images.append(found or named or stem(name) + ".jpg")
    used = present.intersection(images)
    if not used and not locations.is_file(root / images[0]):
        raise DataError(
            f"{root} holds none of the annotated images, such as {images[0]} for {files.name(0)}. "
            "Give their folder as `root`.",
            key="root",
        )
    if disputed:
        notes.append(f"{len(disputed):,} annotations name another image than the one with their stem: {disputed[0]}.")
        warn(notes[-1])
    if len(used) < len(present):
        notes.append(f"{len(present) - len(used):,} images in {root} have no annotation here and are left out.")
    return images
