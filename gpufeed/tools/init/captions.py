"""Recognise captions in text files beside the images."""

from __future__ import annotations

import re
from dataclasses import replace

from gpufeed.io.locations import is_inside
from gpufeed.sources.listing.pairing import stem
from gpufeed.tools.init.survey import PROBES, Candidate, Omission, Survey, spread, start_of

_NUMBER = re.compile(rb"[-+0-9.eE]*[0-9][-+0-9.eE]*")


def with_captions(survey: Survey, candidate: Candidate) -> Candidate:
    """A candidate of the type image_folder, with its captions if most of its images have one."""
    folders = [one for one in survey.holding("image") if is_inside(one.path, candidate.source["root"])]
    files = [
        folder.path / name
        for folder in folders
        for name in folder.names("txt")
        if stem(name) in folder.image_stems or stem(stem(name)) in folder.image_stems
    ]
    words = [word for file in spread(files, PROBES) for word in re.split(rb"[\s,;]+", start_of(file)) if word]
    # Files of mostly numbers are annotation of some other kind.
    is_prose = bool(words) and 2 * sum(bool(_NUMBER.fullmatch(word)) for word in words) <= len(words)
    if not is_prose or 2 * len(files) <= sum(folder.counts["image"] for folder in folders):
        return candidate
    classes = Omission("the folders' names", "for them as classes, add `label` to `output.fields`.")
    return replace(
        candidate,
        source=candidate.source | {"captions": True},
        reasons={"captions": "each image has a .txt file beside it"},
        omissions=(*candidate.omissions, *[classes] * (len(folders) > 1)),
        labelled=True,
        fields=("image", "caption"),
    )
