"""Recognise images with boxes or masks."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpufeed.errors import DataError
from gpufeed.io.files import read_file
from gpufeed.io.pictures import Decoding, load_with_pillow
from gpufeed.sources.pairing import portable, stem
from gpufeed.tools.init.survey import Candidate, Folder, Survey, kind_of, split_named, spread

_PROBES, _NEAREST, _MOST_FILES, _MASKS_READ = 8, 30, 200, 300
_FEW_VALUES, _FLAT_SHARE = 24, 0.8
_MASK_WORDS = re.compile("mask|label|annot|seg|trimap|target|truth|(?<![a-z])gt", re.I)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|label|seg|segmentation|gt|trimap)s?$", re.I)
_YOLO_LINE = re.compile(rb"\s*[0-9]+(\.0)?([ \t]+[-+0-9.eE]+){4}")


def coco(survey: Survey) -> Iterator[Candidate]:
    files = sorted(survey.files("json"), key=lambda path: "instances" not in path.name)
    for path in files[:_MOST_FILES]:
        if name := _first_coco_image(path):
            for folder in survey.nearest(path, survey.around):
                if os.path.isfile(folder.path / name):
                    yield Candidate({"type": "coco", "path": path, "root": folder.path}, survey.split_of(path))
                    break


def voc(survey: Survey) -> Iterator[Candidate]:
    if survey.file:
        folders = [Folder(survey.root, Counter(xml=1))] if kind_of(survey.file.name) == "xml" else []
    else:
        folders = survey.holding("xml")
    annotated = [folder for folder in folders if b"<annotation" in _start(folder.path / folder.names("xml")[0])]
    for split, (path, root) in _paired(survey, annotated, "xml").items():
        source = {"type": "voc", "path": survey.file or path, "root": root}
        sets = {
            split_named(file.stem): file
            for file in sorted(path.parent.glob("ImageSets/Main/*.txt"))
            if "_" not in file.stem
        }
        if split is None and "train" in sets and not survey.file:
            yield from (Candidate({**source, "image_set": file}, name) for name, file in sets.items() if name)
        else:
            yield Candidate(source, split)


def yolo(survey: Survey) -> Iterator[Candidate]:
    # Its data.yaml stands for the folder that holds it.
    if survey.file and kind_of(survey.file.name) in ("yaml", "yml"):
        survey = Survey(survey.root)
    labelled = [
        folder
        for folder in ([] if survey.file else survey.holding("txt"))
        if any(_YOLO_LINE.match(_start(folder.path / name)) for name in spread(folder.names("txt"), 4 * _PROBES))
    ]
    for split, (path, root) in _paired(survey, labelled, "txt").items():
        yield Candidate({"type": "yolo", "path": path, "root": root}, split)


def segmentation(survey: Survey) -> Iterator[Candidate]:
    holders = [] if survey.file else survey.holding("image")
    below = {folder: os.path.relpath(folder.path, survey.root) for folder in holders}
    masks = [folder for folder in holders if _MASK_WORDS.search(below[folder])]
    suffixes = (
        _MASK_SUFFIX.search(name)
        for folder in (masks or holders)[:_NEAREST]
        for name in sorted(folder.image_stems)[:_PROBES]
    )
    suffix = next((found.group() for found in suffixes if found), "")
    images = [folder for folder in holders if folder not in masks]
    pairs = _paired(survey, masks or (holders if suffix else []), "image", images, suffix)
    if not pairs and suffix:  # the images may carry the same ending as their masks
        pairs, suffix = _paired(survey, masks, "image", images), ""
    if not pairs:
        return
    files = [
        folder.path / name
        for folder in masks or holders
        if any(folder.path.is_relative_to(path) for path, _ in pairs.values())
        for name in folder.names("image")
        if stem(name).endswith(suffix)
    ]
    # A class may be called `mask` or `segway`, and number its photos as the others do.
    if 2 * sum(map(_is_flat, _opened(probes := spread(files, _PROBES)))) < len(probes):
        return
    values, reasons = _mask_values(spread(files, _MASKS_READ))
    for split, (path, root) in pairs.items():
        source = {"type": "segmentation", "root": root, "masks": path, **({"suffix": suffix} if suffix else {})}
        yield Candidate(source | values, split, reasons)


def _paired(
    survey: Survey, folders: Iterable[Folder], kind: str, images: list[Folder] | None = None, suffix: str = ""
) -> dict[str | None, tuple[Path, Path]]:
    """For each split, the folder above all its annotations, and that above the images with the same stems."""
    pairs: dict[str | None, list[tuple[Path, Path]]] = defaultdict(list)
    for folder in folders:
        stems = [stem(name) for name in folder.names(kind) if stem(name).endswith(suffix)]
        probes = [name.removesuffix(suffix) for name in spread(stems, _PROBES)]
        holders = (one for one in survey.around if one.counts["image"]) if images is None else images
        for other in survey.nearest(folder.path, holders)[:_NEAREST]:
            if probes and 2 * sum(name in other.image_stems for name in probes) >= len(probes):
                # Two kinds of annotation for the same images are alternatives, not parts.
                own = pairs[survey.split_of(folder.path, other.path)]
                own += [] if any(root == other.path for _, root in own) else [(folder.path, other.path)]
                break
    return {
        split: (
            Path(os.path.commonpath([path for path, _ in own])),
            Path(os.path.commonpath([root for _, root in own])),
        )
        for split, own in pairs.items()
    }


def _opened(files: list[Path]) -> Iterator[Image.Image]:
    for file in files:
        with contextlib.suppress(DataError):
            yield load_with_pillow(read_file(str(file)), str(file), Decoding())


def _is_flat(image: Image.Image) -> bool:
    """Whether it has few values, or mostly pixels that equal their neighbours, as a mask has and a photo has not."""
    pixels = np.asarray(image)
    return len(np.unique(pixels)) <= _FEW_VALUES or bool((pixels[:, 1:] == pixels[:, :-1]).mean() > _FLAT_SHARE)


def _mask_values(files: list[Path]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that turn these masks into class indices, with their reasons."""
    found: set[Any] = set()
    for mask in _opened(files):
        if not mask.mode.startswith(("I", "F")):
            found |= _values(mask if mask.mode in ("L", "P", "1") else mask.convert("RGB"))
    seen = f"seen in {len(files):,} masks"
    if any(isinstance(value, tuple) for value in found) and len(found) <= 256:
        colors = sorted(list(value) if isinstance(value, tuple) else [value] * 3 for value in found)
        return {"colors": colors}, {"colors": f"the colours {seen}, each a class. Add any that they lack"}
    if found == {0, 255}:
        return {"colors": [0, 255]}, {"colors": "black is class 0, and white is class 1"}
    if 255 in found and len(found) < 255:
        return {"ignore_index": 255}, {"ignore_index": f"{seen}. Give the loss the same value"}
    return {}, {}


def _values(mask: Image.Image) -> set[Any]:
    """Indices or grey levels as numbers, and other colours as tuples."""
    values: list[Any] = [value for _, value in mask.getcolors(256) or ()]
    if mask.mode == "1":
        return {int(bool(value)) for value in values}
    return {value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value for value in values}


def _first_coco_image(path: Path) -> str | None:
    """The files reach gigabytes, so they are searched and not parsed."""
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # noqa: SIM117
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if all(data.find(key) >= 0 for key in (b'"images"', b'"categories"', b'"bbox"')):
                start = max(data.find(b'"file_name"'), 0)
                if found := re.match(rb'"file_name"\s*:\s*("(?:[^"\\]|\\.)*")', data[start : start + 4096]):
                    return portable(json.loads(found[1]))
    return None


def _start(path: Path) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4096).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return b""
