"""Recognise folders whose pictures belong together by name, as blurred and sharp ones do, and so are no classes.

Classes often number their files alike too. So equal names count only with one more sign: the folders' names, names
that nobody would arrive at twice, or pictures that show the same thing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from gpufeed.io.locations import Location
from gpufeed.sources.listing.pairing import stem
from gpufeed.tools.init.folders import common_folder, relative
from gpufeed.tools.init.masks import opened
from gpufeed.tools.init.pair_sources import pair_candidate
from gpufeed.tools.init.survey import PROBES, Candidate, Folder, Survey, split_named, spread

_INPUTS = (
    "inputs?|in|source|src|lr|lq|low|lowres|lowlight|blur|blurry|blurred|noisy|noise|hazy|haze|rainy?|degraded|"
    "corrupted|compressed|masked|before|raw|sketch(es)?|edges?|gr[ae]y|rgb|left|images?|imgs?|x|original|dark"
)
_TARGETS = (
    "targets?|outputs?|out|gt|groundtruth|truth|reference|ref|hr|hq|high|highres|sharp|clean|clear|norain|restored|"
    "enhanced|denoised|after|colou?r|depth|right|labels?|y|edited|bright|thermal|photos?"
)
#: More folders than this with the same names are classes, even if each name stands for the same pose.
_MOST_PARTNERS = 4
#: The share of the names that two folders must have in common, and the correlation of pictures that are alike.
_SHARED, _ALIKE = 0.8, 0.5
_CELLS, _CELL_SIDE = 16, 6


class _Pairing(NamedTuple):
    """Two folders, with the input's first if their names tell, and the files that belong together."""

    first: Folder
    second: Folder
    files: list[tuple[Location, Location]]


def image_pairs(survey: Survey) -> Iterator[Candidate]:
    """TIFFs of equal sizes become two fields of arrays, which keeps their depth and their bands."""
    holders = [] if survey.file else survey.holding("image")
    by_split: dict[str | None, list[Folder]] = {}
    for folder in holders:
        split = survey.split_of(folder.path) or split_named(folder.path.name.rstrip("AB"))
        by_split.setdefault(split, []).append(folder)
    for split, own in by_split.items():
        if files := _in_a_folder_each(own):
            yield pair_candidate(survey, split, files, own)
        elif (pairing := _paired(own)) and len(own) == 2 and _are_equal_tiffs(pairing):
            paths = {"image": pairing.first.path, "target": pairing.second.path}
            fields = {name: {"path": path, "kind": "image"} for name, path in paths.items()}
            reason = "files with the same name are pairs. Swap the paths if the input is the other one"
            yield Candidate({"type": "arrays", "fields": fields}, split, {"fields": reason})
        elif pairing:
            yield pair_candidate(survey, split, pairing.files, own)


def _paired(folders: list[Folder]) -> _Pairing | None:
    """The first two of one split's folders that hold pairs. A few are tried, each against all the others."""
    lettered = [folder for folder in folders if re.fullmatch("(train|val|test)?_?[AB]", folder.path.name)]
    if lettered == folders and len(folders) > 1 and (files := _namesakes(folders[0], folders[1])):
        return _Pairing(folders[0], folders[1], files)  # as pix2pix has them
    for folder in spread(folders, _MOST_PARTNERS):
        others = [other for other in folders if other is not folder]
        for other in _few_nearest(folder, others):
            for first, second in (folder, other), (other, folder):
                if _are_named_as_pair(first, second) and (files := _namesakes(first, second, by_number=True)):
                    return _Pairing(first, second, files)
        partners = [other for other in others if _share_names(folder.image_stems, other.image_stems)]
        for other in partners if len(partners) < _MOST_PARTNERS else ():
            files = _namesakes(folder, other)
            if files and (_have_own_names(files) or _show_the_same(spread(files, PROBES))):
                return _Pairing(folder, other, files)
    return None


def _few_nearest(folder: Folder, others: list[Folder]) -> list[Folder]:
    """Those that its name may be the counterpart of: for `blur/1`, `sharp/1` and not `blur/2`.

    Among many classes, two may be called `left` and `right` by chance, so there none is.
    """
    if len(others) < _MOST_PARTNERS:
        return others
    own = folder.path.parts
    for place in reversed(range(len(own))):
        rest = own[:place], own[place + 1 :]
        beside = [one for one in others if (one.path.parts[:place], one.path.parts[place + 1 :]) == rest]
        named = any(_are_named_as_pair(folder, one) or _are_named_as_pair(one, folder) for one in beside[:3])
        if named and len(beside) < _MOST_PARTNERS:
            return beside
    return []


def _are_named_as_pair(first: Folder, second: Folder) -> bool:
    """Whether what their paths differ in reads like an input and its target."""
    top = common_folder([first.path, second.path])
    own, other = (set(re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", relative(one.path, top))) for one in (first, second))
    return _has_word(own - other, _INPUTS) and _has_word(other - own, _TARGETS)


def _has_word(words: set[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, word, re.I) for word in words)


def _share_names(own: frozenset[str] | set[str], other: frozenset[str] | set[str]) -> bool:
    return len(own & other) >= max(_SHARED * max(len(own), len(other)), 2)


def _namesakes(first: Folder, second: Folder, by_number: bool = False) -> list[tuple[Location, Location]]:
    """The files with the same stem, if most have one. `by_number` also pairs `0001x2` with `0001`."""
    for key in (stem, _first_number)[: 1 + by_number]:
        own, other = ({key(name): name for name in folder.names("image")} for folder in (first, second))
        if _share_names(set(own), set(other)) and len(own) == first.counts["image"]:
            return [(first.path / own[name], second.path / other[name]) for name in own if name in other]
    return []


def _first_number(name: str) -> str:
    return found[0] if (found := re.search("[0-9]+", name)) else name


def _have_own_names(files: list[tuple[Location, Location]]) -> bool:
    """Whether the names are more than a count, such as those of scenes, or a camera's with gaps between them."""
    stems = [file.stem for file, _ in files]
    if len(stems) < PROBES:
        return False
    if len({re.sub("[0-9]+", "", name) for name in stems}) > len(stems) // 2:
        return True
    digits = ["".join(re.findall("[0-9]+", name))[-18:] for name in stems]
    numbers = np.unique([int(number) for number in digits if number])
    return len(np.unique(np.diff(numbers))) > len(stems) // 2


def _show_the_same(files: list[tuple[Location, Location]]) -> bool:
    """Whether each picture is more like its namesake than like the others there, in its tones or in its edges."""
    firsts, seconds = (list(opened(list(side))) for side in zip(*files, strict=True))
    if not len(firsts) == len(seconds) == len(files) >= 3:
        return False
    if all(one.tobytes() == other.tobytes() for one, other in zip(firsts, seconds, strict=True)):  # copies
        return False
    (tones, edges), (other_tones, other_edges) = (
        np.stack(list(map(_thumbnails, side)), 1) for side in (firsts, seconds)
    )
    return _match(tones, other_tones) or _match(edges, other_edges)


def _thumbnails(image: Image.Image) -> np.ndarray:
    """How bright it is in each cell of a grid, and how much detail is there."""
    grey = image if image.mode.startswith(("I", "F")) else image.convert("L")
    pixels = np.asarray(grey.convert("F").resize((_CELLS * _CELL_SIDE,) * 2, Image.Resampling.BOX))
    both = np.stack([pixels, np.hypot(*np.gradient(pixels))])
    return both.reshape(2, _CELLS, _CELL_SIDE, _CELLS, _CELL_SIDE).mean(axis=(2, 4))


def _match(firsts: np.ndarray, seconds: np.ndarray) -> bool:
    # What all pictures of a folder have in common, such as a frame, says nothing about any two.
    rows = [(side - side.mean(axis=0)).reshape(len(side), -1) for side in (firsts, seconds)]
    own, other = (side / (np.linalg.norm(side, axis=1, keepdims=True) + 1e-6) for side in rows)
    likeness = own @ other.T
    found = likeness.argmax(axis=1) == np.arange(len(likeness))
    return bool(found.mean() >= 0.75 and np.median(likeness.diagonal()) >= _ALIKE)


def _are_equal_tiffs(pairing: _Pairing) -> bool:
    first, second, files = pairing
    names = [*first.names("image"), *second.names("image")]
    if first.image_stems != second.image_stems or not all(name.lower().endswith((".tif", ".tiff")) for name in names):
        return False
    return len({image.size for image in opened([file for pair in spread(files, PROBES) for file in pair])}) == 1


def _in_a_folder_each(holders: list[Folder]) -> list[tuple[Location, Location]]:
    """Pairs such as `scene1/noisy.png` and `scene1/clean.png`, where each scene would become a class."""
    small = [folder for folder in holders if folder.counts["image"] <= _MOST_PARTNERS]
    if len(small) > 1 and 2 * len(small) > len(holders) and len({folder.image_stems for folder in small}) == 1:
        names = small[0].names("image")
        first, second = (
            next((name for name in names if _has_word(set(re.findall("[A-Za-z]+", stem(name))), words)), None)
            for words in (_INPUTS, _TARGETS)
        )
        if first and second and first != second:
            return [(folder.path / first, folder.path / second) for folder in small]
    return []
