"""Recognise YOLO data that lists its own splits: in a data.yaml, or in Darknet's train.txt and valid.txt."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from gpufeed.config.reading import MAX_BYTES
from gpufeed.errors import DataError
from gpufeed.io.locations import Location, is_inside
from gpufeed.io.text import read_text
from gpufeed.sources.listing.pairing import portable
from gpufeed.sources.listing.scan import is_image
from gpufeed.tools.init.annotated import has_yolo_labels
from gpufeed.tools.init.folders import Folders, common_folder, relative, with_parts
from gpufeed.tools.init.survey import Candidate, Omission, Survey, split_named, start_of

_MOST_FILES = 20


def described(survey: Survey) -> Iterator[Candidate]:
    for file in sorted(survey.files("yaml", "yml"), key=lambda path: path.stem not in ("data", "dataset"))[
        :_MOST_FILES
    ]:
        content = _content(file, survey.encoding)
        entries = {split: _texts(value) for key, value in content.items() if (split := split_named(str(key)))}
        if entries.get("train") and content.keys() & {"names", "nc"}:
            yield from _splits(survey, file, content, entries)
            return


def listed(survey: Survey) -> Iterator[Candidate]:
    tops = [
        folder for folder in survey.holding("txt") if folder.counts["txt"] <= _MOST_FILES or not folder.counts["image"]
    ]
    files = [folder.path / name for folder in tops for name in folder.names("txt") if split_named(name)]
    lists = [file for file in ([] if survey.file else files[:_MOST_FILES]) if _lists_images(file)]
    found = [_candidate(survey, split_named(file.name), [file], [file.parent, file.parent.parent]) for file in lists]
    if any(one.split == "train" and one.labelled for one in found):
        yield from found


def _splits(
    survey: Survey, file: Location, content: dict[Any, Any], entries: dict[str, list[str]]
) -> Iterator[Candidate]:
    # `path` is often that of another machine, or starts from Ultralytics' own folder of data sets.
    tree, nearby = survey.tree, [file.parent, file.parent.parent]
    tops = [top for text in _texts(content.get("path")) if (top := _find(tree, text, nearby))]
    bases = [*tops, file.parent]
    places = {split: [_find(tree, text, bases) for text in texts] for split, texts in entries.items()}
    lost = [
        (split, text)
        for split in entries
        for text, place in zip(entries[split], places[split], strict=True)
        if not place
    ]
    if not any(places["train"]):
        raise DataError(
            f"{file}: its `train` is {entries['train'][0]}, which is not there. Correct that, or its `path`."
        )
    omissions = [Omission(text, f"{file.name} names it for `{split}`, but it is not there.") for split, text in lost]
    repeats = [split for split in places if split != "train" and places[split] == places["train"]]
    omissions += [Omission(f"the `{split}` of {file.name}", "it is the training data again.") for split in repeats]
    for split in sorted(places, key=lambda split: split != "train"):
        if any(places[split]) and split not in repeats:
            found = _candidate(survey, split, [place for place in places[split] if place], bases)
            if split == "train" and not found.labelled:
                return
            source = found.source | ({"classes_file": file} if "names" in content else {})
            own = (*found.omissions, *(omissions if split == "train" else ()))
            yield replace(found, source=source, omissions=own, lists=(file, *found.lists))


def _candidate(survey: Survey, split: str | None, places: list[Location], bases: list[Location]) -> Candidate:
    """Each of `places` is a folder of images, or a text file that lists them."""
    tree = survey.tree
    lists, folders = list(filter(tree.is_file, places)), list(filter(tree.is_folder, places))
    folders = [folder / "images" if tree.is_folder(folder / "images") else folder for folder in folders]
    for file in lists:
        lines = read_text(file, None, encoding=survey.encoding).splitlines()
        named = {os.path.dirname(portable(line)) for line in lines if line.strip()}
        folders += filter(None, (_find(tree, name, [file.parent, *bases]) for name in sorted(named)))
    if not folders:
        return Candidate({"type": "yolo", "path": places[0]}, split, labelled=False)
    root, labels = common_folder(folders), [_labels_of(tree, folder) for folder in folders]
    source: dict[str, Any] = {"type": "yolo", "path": common_folder(labels), "root": root}
    omissions = []
    if lists and len(places) > 1:
        why = "a split is either folders or one list of images. Join them into one list."
        omissions.append(Omission(f"the choice of images for {split}", why, True))
    elif lists:
        source["image_set"] = lists[0]
    elif len(folders) > 1:
        source["folders"] = [Path(relative(folder, root)).as_posix() for folder in folders]
    labelled = any(has_yolo_labels(one) for folder in labels for one in Survey(folder, (), tree).holding("txt"))
    return Candidate(source, split, omissions=tuple(omissions), lists=tuple(lists), labelled=labelled)


def _labels_of(tree: Folders, images: Location) -> Location:
    """Where Ultralytics and Darknet look: with `labels` for the last `images` in the path, or else beside them."""
    parts = images.parts
    last = max((at for at, part in enumerate(parts) if part.lower() in ("images", "jpegimages")), default=None)
    moved = images if last is None else with_parts(images, [*parts[:last], "labels", *parts[last + 1 :]])
    return moved if tree.is_folder(moved) else images


def _find(tree: Folders, text: str, bases: list[Location]) -> Location | None:
    """The path, without as many of its first folders as are not here. Roboflow writes ../train for ./train."""
    parts = Path(portable(text)).parts or (".",)
    kept = max((at for at, part in enumerate(parts) if split_named(part)), default=len(parts) - 1)
    tails = [Path(*parts[at:]) for at in range(kept + 1)]
    found = [base / tail for tail in tails for base in bases if tree.exists(base / tail)]
    found = [Path(os.path.abspath(path)) if isinstance(path, Path) else path for path in found]
    return next((path for path in found if any(is_inside(path, base) for base in bases)), found[0] if found else None)


def _content(file: Location, encoding: str | None) -> dict[Any, Any]:
    """Nothing for a YAML file of another kind."""
    if not all(re.search(rb"\b(%s)\W{0,3}:" % key, start_of(file, MAX_BYTES)) for key in (b"train", b"names|nc")):
        return {}
    try:
        # The base loader makes text of every value, so tags run no code.
        content = YAML(typ="base").load(read_text(file, MAX_BYTES, encoding=encoding).replace("\xa0", " "))
    except (YAMLError, RecursionError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{file}: it seems to name the splits, but is not valid YAML ({cause}). Correct it.") from None
    return content if isinstance(content, dict) else {}


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str) and text not in ("", "null", "~")]


def _lists_images(file: Location) -> bool:
    return is_image(start_of(file).decode(errors="replace").strip().partition("\n")[0].strip())
