"""Recognise images with boxes: COCO's, VOC's and YOLO's files."""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from gpufeed.errors import DataError
from gpufeed.io.locations import Location, local_copy
from gpufeed.io.text import read_text
from gpufeed.io.urls import Url
from gpufeed.sources.listing.pairing import portable, stem
from gpufeed.tools.init.folders import common_folder
from gpufeed.tools.init.survey import (
    PROBES,
    Candidate,
    Folder,
    Omission,
    Survey,
    kind_of,
    split_named,
    spread,
    start_of,
)

_NEAREST, _MOST_FILES = 30, 200
_YOLO_LINE = re.compile(rb"^[ \t]*[0-9]+(\.0*)?([ \t]+[-+0-9.eE]+){4}", re.MULTILINE)
_OUTLINE = re.compile(rb'"segmentation"\s*:\s*(\[\s*\[\s*[0-9]|\{\s*")')
_FILE_NAME = re.compile(rb'"(?:file_name|coco_url)"\s*:\s*("(?:[^"\\]|\\.)*")')


def coco(survey: Survey) -> Iterator[Candidate]:
    files = sorted(survey.files("json"), key=lambda path: "instances" not in path.name)
    for path in files[:_MOST_FILES]:
        names, has_outlines = _coco_images(path, survey.encoding)
        if not names:
            continue
        folders = [folder.path for folder in survey.nearest(path, survey.around)]
        root, reasons = _holder(survey, names, folders), {}
        if root is None and (root := _holder(survey, [os.path.basename(name) for name in names], folders)):
            example = f"{os.path.basename(names[0])!r} in place of {names[0]!r}"
            reasons["root"] = f"the images are here, but {path.name} puts them elsewhere. Write {example} there"
        if root:
            outlines = (Omission("the objects' outlines", "add `masks: true` to get them as masks."),) * has_outlines
            yield Candidate({"type": "coco", "path": path, "root": root}, survey.split_of(path), reasons, outlines)


def voc(survey: Survey) -> Iterator[Candidate]:
    if survey.file:
        is_xml = kind_of(survey.file.name) == "xml"
        folders = [Folder(survey.root, Counter(xml=1), files=survey.tree.entries(survey.root)[1])] if is_xml else []
    else:
        folders = survey.holding("xml")
    annotated = [folder for folder in folders if any(b"<annotation" in start for start in _starts(folder, "xml"))]
    # Each year of VOCdevkit has lists of its own, which could not be followed if the years were joined.
    annotated = [folder for folder in annotated if _image_sets(survey, folder.path)][-1:] or annotated
    for split, (path, root) in paired(survey, annotated, "xml").items():
        source = {"type": "voc", "path": survey.file or path, "root": root}
        sets = {} if split or survey.file else _image_sets(survey, path)
        others = tuple(
            Omission(survey.name(folder.path), f"it has splits of its own. Run init on {folder.path.parent}.", True)
            for folder in folders
            if sets and folder.path != path and _image_sets(survey, folder.path)
        )
        for name, file in sets.items():
            yield Candidate({**source, "image_set": file}, name, omissions=others, lists=(path.parent / "ImageSets",))
        if not sets:
            yield Candidate(source, split)


def yolo(survey: Survey) -> Iterator[Candidate]:
    labelled = [folder for folder in ([] if survey.file else survey.holding("txt")) if has_yolo_labels(folder)]
    for split, (path, root) in paired(survey, labelled, "txt").items():
        yield Candidate({"type": "yolo", "path": path, "root": root}, split)


def has_yolo_labels(folder: Folder) -> bool:
    return any(map(_YOLO_LINE.search, _starts(folder, "txt")))


def paired(
    survey: Survey, folders: Iterable[Folder], kind: str, images: list[Folder] | None = None, suffix: str = ""
) -> dict[str | None, tuple[Location, Location]]:
    """For each split, the folder above all its annotations, and that above the images with the same stems."""
    pairs: dict[str | None, list[tuple[Location, Location]]] = defaultdict(list)
    for folder in folders:
        stems = [stem(name) for name in folder.names(kind) if stem(name).endswith(suffix)]
        holders = (one for one in survey.around if one.counts["image"]) if images is None else images
        for other in _sharing(survey.nearest(folder.path, holders)[:_NEAREST], stems, suffix):
            # Two kinds of annotation for the same images are alternatives, not parts.
            own = pairs[survey.split_of(folder.path, other.path)]
            own += [] if any(root == other.path for _, root in own) else [(folder.path, other.path)]
    return {
        split: (common_folder(path for path, _ in own), common_folder(root for _, root in own))
        for split, own in pairs.items()
    }


def _sharing(folders: list[Folder], stems: list[str], suffix: str) -> list[Folder]:
    """The first folders that hold images for these stems, if together they hold most of them.

    One folder of annotations may serve the images of several classes or splits.
    """
    left, found = {name.removesuffix(suffix) for name in stems}, []
    for folder in folders:
        if left and not left.isdisjoint(folder.image_stems):
            left -= folder.image_stems
            found.append(folder)
    return found if 2 * len(left) <= len(stems) else []


def _image_sets(survey: Survey, annotations: Location) -> dict[str, Location]:
    """By split. Names with an underscore list one class each."""
    files = [
        file for file in survey.tree.matching(annotations.parent / "ImageSets/Main", "*.txt") if "_" not in file.stem
    ]
    files = [file for file in files if start_of(file).strip()]
    sets = {split: file for file in files if (split := split_named(file.stem))}
    if "train" not in sets and (both := [file for file in files if file.stem.lower() == "trainval"]):
        sets["train"] = both[0]
        sets.pop("val", None)
    return sets if "train" in sets else {}


def _starts(folder: Folder, kind: str) -> Iterator[bytes]:
    return (start_of(folder.path / name) for name in spread(folder.names(kind), 4 * PROBES))


def _holder(survey: Survey, names: list[str], folders: list[Location]) -> Location | None:
    return next((folder for folder in folders if any(survey.tree.is_file(folder / name) for name in names)), None)


def _coco_images(path: Location, encoding: str | None) -> tuple[list[str], bool]:
    """The first few, and whether objects have outlines. The files reach gigabytes, so they are only searched."""
    if isinstance(path, Url) and not re.search(rb'"(images|categories|annotations|info|licenses)"', start_of(path)):
        return [], False  # not worth a download
    path = local_copy(path)
    with contextlib.suppress(OSError, ValueError, DataError), open(path, "rb") as file:  # noqa: SIM117
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            data: Any = read_text(path, None, encoding=encoding).encode() if encoding or b"\0" in mapped[:4] else mapped
            if all(data.find(key) >= 0 for key in (b'"images"', b'"categories"', b'"bbox"')):
                found = [match[1] for match in itertools.islice(_FILE_NAME.finditer(data), PROBES)]
                names = [json.loads(name.decode(errors="replace")) for name in found]
                names = [portable("/".join(name.split("/")[-2:]) if "://" in name else name) for name in names]
                return names, bool(_OUTLINE.search(data))
    return [], False
