"""From a folder or a file to the text of a pipeline that has been tried on it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gpufeed.config.arguments import make_loader
from gpufeed.config.document import Document
from gpufeed.config.layers import TRAIN
from gpufeed.config.nodes import Place, Problems
from gpufeed.config.reading import read_text
from gpufeed.errors import DataError, GpufeedError
from gpufeed.sources.base import existing
from gpufeed.tools.init import annotated, images
from gpufeed.tools.init.arrays import arrays
from gpufeed.tools.init.survey import Candidate, Survey
from gpufeed.tools.init.tables import Tables
from gpufeed.tools.init.text import Draft, pipeline_text

_HELD_OUT = 0.1


@dataclass(frozen=True)
class Proposal:
    text: str
    source_type: str
    #: The number of samples in each split that runs.
    samples: dict[str, int]
    #: What keeps the pipeline from running, if anything.
    problem: str | None = None


def propose(data: str | os.PathLike[str], file: Path) -> Proposal:
    """A pipeline for `data`, to be saved as `file`."""
    survey = Survey(existing(data, "DATA"))
    draft = _draft(_recognise(survey), survey)
    while True:
        text = pipeline_text(draft, file)
        samples: dict[str, int] = {}
        name, problem = _try(text, file, samples)
        simpler = _without(draft, name, problem) if problem else None
        if simpler is None:
            return Proposal(text, draft.train.source["type"], samples, str(problem) if problem else None)
        draft = simpler


def _recognise(survey: Survey) -> list[Candidate]:
    """What the most specific recogniser finds. Any folder with images is an image folder, so that comes last."""
    tables = Tables(survey)
    recognisers = [images.torchvision, annotated.coco, tables.of_images, annotated.voc, annotated.yolo]
    recognisers += [annotated.segmentation]
    if not images.is_mostly_images(survey):
        recognisers += [images.webdataset, arrays, tables.of_features]
    for recognise in (*recognisers, images.image_folder):
        if found := list(recognise(survey)):
            return found
    raise DataError(
        f"{survey.file or survey.root}: no data was recognised here. Give a folder of images, with any "
        "annotations, a CSV or Parquet table, NumPy files, tar shards, or torchvision's download folder."
    )


def _draft(candidates: list[Candidate], survey: Survey) -> Draft:
    train = min(candidates, key=lambda candidate: {TRAIN: 0, None: 1}.get(candidate.split, 2))
    others: dict[str, Candidate | float] = {"val": _HELD_OUT}
    unused = []
    for candidate in (candidate for candidate in candidates if candidate is not train):
        name, alike = candidate.split or TRAIN, candidate.source["type"] == train.source["type"]
        if name not in (TRAIN, train.split) and alike and not isinstance(others.get(name), Candidate):
            # Only the data differs between splits. What was guessed for training holds for all.
            places = {
                key: value for key, value in candidate.source.items() if isinstance(value, Path | dict) or key == TRAIN
            }
            others[name] = replace(candidate, source=places)
        elif path := candidate.source.get("path") or candidate.source.get("root"):
            unused.append(os.path.relpath(path, survey.root))
    return Draft(train, others, [f"Found too, and not used: {', '.join(unused[:8])}."] if unused else [])


def _try(text: str, file: Path, samples: dict[str, int]) -> tuple[str, GpufeedError | None]:
    """Take a batch from each split and note its size. Gives the first split that fails, and why."""
    name, problems = TRAIN, Problems()
    try:
        document = Document(read_text(text, Place(file.name, 1, file.parent), problems), problems, None, None, True)
        for name, split in document.splits.items():
            pipeline = document.pipeline(name)
            if pipeline._recipe.fields != document.pipeline(TRAIN)._recipe.fields:
                raise _Unlabelled(f"it has no {document.pipeline(TRAIN)._recipe.fields[-1]}")
            with make_loader(split, pipeline, {"batch_size": 2, "shuffle": False, "device": "cpu"}) as loader:
                next(iter(loader))
            samples[name] = len(pipeline)
    except GpufeedError as error:
        return name, error
    return name, None


class _Unlabelled(DataError):
    pass


def _without(draft: Draft, name: str, problem: GpufeedError) -> Draft | None:
    """The draft without a split that cannot be had, or None if the data is at fault and its owner has to mend it."""
    own = draft.others.get(name)
    others = {other: split for other, split in draft.others.items() if other != name}
    if isinstance(own, float) and problem.key == ("source",) and "`fraction" in str(problem):
        return replace(draft, others=others, notes=[*draft.notes, "There are too few samples to hold any out."])
    if isinstance(own, Candidate) and (name == "test" or isinstance(problem, _Unlabelled)):
        reason = str(problem).split(": ", 1)[-1] if len(problem.key) > 1 else problem
        others = {name: _HELD_OUT, **others} if name == "val" else others
        return replace(draft, others=others, notes=[*draft.notes, f"The {name} data is left out: {reason}"])
    return None
