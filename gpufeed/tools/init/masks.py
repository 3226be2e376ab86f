"""Recognise images with masks."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from gpufeed.errors import DataError, Unreachable
from gpufeed.io.locations import Location, is_inside
from gpufeed.io.one_file import read_file
from gpufeed.io.overlap import overlapped
from gpufeed.io.pictures import Decoding, load_with_pillow
from gpufeed.sources.listing.pairing import stem
from gpufeed.tools.init.annotated import paired
from gpufeed.tools.init.folders import relative
from gpufeed.tools.init.survey import PROBES, Candidate, Folder, Survey, spread

_FOLDERS_READ, _MASKS_READ = 30, 300
_FEW_VALUES, _FLAT_SHARE = 24, 0.8
_MASK_WORDS = re.compile("mask|label|annot|seg|trimap|target|truth|manual|(?<![a-z])(gt|anns?(?![a-z]))", re.I)
_MASK_SUFFIX = re.compile(r"[-_. ](mask|label|seg|segmentation|gt|trimap)s?$", re.I)


def segmentation(survey: Survey) -> Iterator[Candidate]:
    holders = [] if survey.file else survey.holding("image")
    masks = [folder for folder in holders if _is_named_like_masks(survey, folder.path)] or _twins(survey, holders)
    images = [folder for folder in holders if folder not in masks]
    if not masks and _MASK_WORDS.search(survey.root.name) and _are_flat(_some_files(holders)):
        masks = holders  # DATA is the masks' folder
        images = [one for one in survey.beside if one.counts["image"] and not _is_named_like_masks(survey, one.path)]
        images = [one for one in images if not is_inside(one.path, survey.root)]
    suffix = _suffix(masks, images) if masks else _usual_suffix(holders)
    pairs = paired(survey, masks or (holders if suffix else []), "image", images, suffix)
    files = [
        folder.path / name
        for folder in masks or holders
        if any(is_inside(folder.path, path) for path, _ in pairs.values())
        for name in folder.names("image")
        if stem(name).endswith(suffix)
    ]
    # A class may be called `mask` or `segway`, and number its photos as the others do.
    if not _are_flat(files):
        _refuse_unpaired(survey, holders)
        return
    values, reasons = _mask_values(spread(files, _MASKS_READ))
    for split, (path, root) in pairs.items():
        source = {"type": "segmentation", "root": root, "masks": path, **({"suffix": suffix} if suffix else {})}
        yield Candidate(source | values, split, reasons)


def are_masks(survey: Survey, files: list[Location]) -> bool:
    return _is_named_like_masks(survey, files[0]) and _are_flat(files)


def _is_named_like_masks(survey: Survey, path: Location) -> bool:
    return bool(_MASK_WORDS.search(relative(path, survey.root)))


def _twins(survey: Survey, holders: list[Folder]) -> list[Folder]:
    """Masks in a folder of any name: one other folder has exactly their stems, and photographs."""
    alike = defaultdict(list)
    for folder in holders if len(holders) <= _FOLDERS_READ else ():
        alike[survey.split_of(folder.path), folder.image_stems].append(folder)
    found = []
    for pair in (folders for folders in alike.values() if len(folders) == 2):
        plain = [one for one in pair if all(map(_has_few_values, opened(_some_files([one]))))]
        found += plain if len(plain) == 1 else []
    return found


def _suffix(masks: list[Folder], images: list[Folder]) -> str:
    """What most of the masks' stems add to an image's."""
    stems = frozenset().union(*(folder.image_stems for folder in images))
    endings = Counter(
        name[cut.start() :]
        for folder in masks[:_FOLDERS_READ]
        for name in sorted(folder.image_stems)[: 4 * PROBES]
        for cut in re.finditer("[-_. ]|$", name)
        if name[: cut.start()] in stems
    )
    best = max(endings, key=lambda ending: (endings[ending], bool(_MASK_SUFFIX.search(ending))), default=None)
    return _usual_suffix(masks) if best is None else best


def _usual_suffix(folders: list[Folder]) -> str:
    names = (name for folder in folders[:_FOLDERS_READ] for name in sorted(folder.image_stems)[:PROBES])
    return next((found.group() for name in names if (found := _MASK_SUFFIX.search(name))), "")


def _refuse_unpaired(survey: Survey, holders: list[Folder]) -> None:
    """Any other recogniser would take such masks for a class of images."""
    files = _some_files(holders)
    masks = [file for file in files if _is_named_like_masks(survey, file)]
    images = [file for file in files if file not in masks]
    if not images or any(mask.suffix.lower() in (".jpg", ".jpeg") for mask in masks) or not _are_flat(masks):
        return
    if _are_flat(images) and (_are_grey(images) or not _are_grey(masks)):  # all are drawings
        return
    raise DataError(
        f"{survey.name(masks[0])} looks like a mask, but no image has its stem: the images are named like "
        f"{survey.name(images[0])}. Give each mask its image's stem, with any one ending such as _mask. Or pair them "
        "in Python, as in gpufeed.sources.Segmentation(image_files, mask_files). If they are no masks, write "
        "`source: {type: image_folder, root: ...}` into a pipeline file yourself."
    )


def _some_files(folders: list[Folder]) -> list[Location]:
    few = folders if len(folders) <= 2 * _FOLDERS_READ else folders[:_FOLDERS_READ] + folders[-_FOLDERS_READ:]
    return [folder.path / name for folder in few for name in spread(folder.names("image"), PROBES - 1)]


def _are_flat(files: list[Location]) -> bool:
    return bool(files) and 2 * sum(map(_is_flat, opened(probes := spread(files, PROBES)))) >= len(probes)


def _are_grey(files: list[Location]) -> bool:
    colours = (np.asarray(image.convert("RGB")) for image in opened(spread(files, PROBES)))
    return all((pixels == pixels[..., :1]).all() for pixels in colours)


def _has_few_values(image: Image.Image) -> bool:
    return len(np.unique(np.asarray(image))) <= _FEW_VALUES


def opened(files: list[Location]) -> Iterator[Image.Image]:
    """The pictures of those files that can be read."""
    for place, data in zip(files, overlapped(_bytes, files, next(iter(files), None)), strict=True):
        with contextlib.suppress(DataError):
            yield load_with_pillow(data, str(place), Decoding())


def _bytes(place: Location) -> bytearray:
    try:
        return read_file(str(place) if isinstance(place, Path) else place)
    except Unreachable:
        raise
    except DataError:
        return bytearray()


def _is_flat(image: Image.Image) -> bool:
    """Whether it has few values, or mostly pixels that equal their neighbours, as a mask has and a photo has not."""
    pixels = np.asarray(image)
    return _has_few_values(image) or bool((pixels[:, 1:] == pixels[:, :-1]).mean() > _FLAT_SHARE)


def _mask_values(files: list[Location]) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings that turn these masks into class indices, with their reasons."""
    found: set[Any] = set()
    for mask in opened(files):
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
