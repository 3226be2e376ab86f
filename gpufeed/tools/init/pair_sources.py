"""The settings with which `image_pairs` reads pictures that have been found to be pairs."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpufeed.errors import DataError
from gpufeed.io.locations import Location, is_inside
from gpufeed.tools.init.masks import opened
from gpufeed.tools.init.survey import PROBES, Candidate, Folder, Survey, spread

#: The side of a crop, in the smaller picture's pixels: for super-resolution, and for pictures of one size.
_SMALL_CROP, _CROP = 48, 256


def pair_candidate(
    survey: Survey, split: str | None, files: Sequence[tuple[Location, Location]], holders: Sequence[Folder]
) -> Candidate:
    """`files` are pairs of one split, whose images lie in the `holders`. A DataError if no source can read them."""
    probed = [pair for one in spread(list(files), PROBES) if len(pair := list(opened(list(one)))) == 2]
    if probed and all(second.width < first.width for first, second in probed):
        files = [(second, first) for first, second in files]
    if any(image.mode.startswith(("I", "F")) for pair in probed for image in pair):
        raise _no_source(survey, files, "they have more than 8 bits. Save them as TIFF or .npy files of one size")
    root, targets = files[0][0].parent, files[0][1].parent
    if root == targets:  # a folder for each pair
        root = targets = root.parent
    while root != targets and root.name == targets.name:  # as in noisy/scene1 and clean/scene1
        root, targets = root.parent, targets.parent
    if any(one.path.name == root.name and not is_inside(one.path, root) for one in holders):
        raise _no_source(survey, files, "each side is spread over folders. Put all of a side below one folder")
    endings = {_endings(first.stem, second.stem) for first, second in files}
    if len(endings) > 1:
        raise _no_source(survey, files, "their names differ in more than an ending. Give both of a pair one name")
    suffixes = {key: text for key, text in zip(("image_suffix", "suffix"), endings.pop(), strict=True) if text}
    reason = "files with the same name are pairs. Swap the two if the input is the other one"
    sides = [side for pair in probed for image in pair for side in image.size]
    crop = min([*sides, _CROP if all(first.size == second.size for first, second in probed) else _SMALL_CROP])
    source = {"type": "image_pairs", "root": root, "targets": targets, **suffixes}
    return Candidate(source, split, {"targets": reason}, crop=crop)


def _endings(first: str, second: str) -> tuple[str, str]:
    """What each of two stems has beyond their common start."""
    shared = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    return first[shared:], second[shared:]


def _no_source(survey: Survey, files: Sequence[tuple[Location, Location]], why: str) -> DataError:
    first, second = map(survey.name, files[0])
    return DataError(
        f"{first} and {second} look like a pair, and so do the other files there, so the folders are no classes. But "
        f"`image_pairs` cannot read them, as {why}, or write a Dataset that opens both. If the folders are classes "
        "after all, write `source: {type: image_folder, root: ...}` into a pipeline file yourself."
    )
