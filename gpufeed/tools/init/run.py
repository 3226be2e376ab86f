"""From a folder or a file to the text of a pipeline that has been tried on it."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpufeed.base.spec import adapters, validate
from gpufeed.config.arguments import make_loader
from gpufeed.config.document import Document
from gpufeed.config.layers import TRAIN
from gpufeed.config.nodes import Node, Place, Problems
from gpufeed.config.reading import read_text
from gpufeed.config.source import SOURCES, storage_options
from gpufeed.errors import ConfigError, DataError, GpufeedError
from gpufeed.io.locations import Location, location
from gpufeed.io.urls import Url
from gpufeed.pipeline import Pipeline
from gpufeed.planning import sound
from gpufeed.sources.base import existing
from gpufeed.sources.listing.scan import is_pattern
from gpufeed.sources.tables.options import Reading
from gpufeed.sources.tables.sheet import listing
from gpufeed.tools.init import annotated, images, ultralytics
from gpufeed.tools.init.arrays import arrays
from gpufeed.tools.init.audit import Audit
from gpufeed.tools.init.captions import with_captions
from gpufeed.tools.init.folders import with_parts
from gpufeed.tools.init.masks import segmentation
from gpufeed.tools.init.pairs import image_pairs
from gpufeed.tools.init.proposal import Proposal
from gpufeed.tools.init.sample_files import sample_files, tiff_maps
from gpufeed.tools.init.shards import webdataset
from gpufeed.tools.init.survey import Candidate, Omission, Survey, kind_of
from gpufeed.tools.init.tables import KINDS, Tables
from gpufeed.tools.init.text import Draft, guesses, pipeline_text

_HELD_OUT = 0.1
#: How the sources word a note about data that they do not give.
_LEAVES_OUT = re.compile("left out|are dropped|not read")
_NO_KEYPOINTS = "keypoints are left out"
#: Besides paths, the settings that say where a split's data is and how it is written.
_OWN_KEYS = (TRAIN, "folders", "image_set", "file", "header", "delimiter")


def propose(
    data: str | os.PathLike[str],
    file: Path,
    target: Sequence[str] = (),
    options: Node | None = None,
    encoding: str | None = None,
) -> Proposal:
    """A pipeline for `data`, to be saved as `file`. `options` are a URL's `storage_options`, as the file gets them."""
    if problem := validate(Reading, {"encoding": encoding})[1].get("encoding"):
        raise ConfigError(problem.replace("`encoding`", "--encoding"))
    place = location(data, storage_options(options) if options else None)
    if isinstance(place, Url) and (place.login or place.end):
        raise ConfigError(
            "DATA has a login, a query or a chain, which may hold credentials and so is not written to a file. Give "
            "credentials as in --storage-options '{headers: {Authorization: \"Bearer ${TOKEN}\"}}', or write the "
            "pipeline file yourself, with ${DATA_URL} for the URL."
        )
    if options and not isinstance(place, Url):
        raise ConfigError("--storage-options is for a URL, and DATA is a local path. Remove it.")
    if isinstance(place, Path):
        is_glob = kind_of(place.name) in KINDS and is_pattern(place)
        place = Path(os.path.abspath(os.path.expanduser(place))) if is_glob else existing(place, "DATA")
    else:  # spelled as the paths that are found in listings, so that they can be compared
        place = with_parts(place, place.parts)
    access = {"storage_options": options.plain()} if options else {}
    try:
        return _propose(Survey(place, target, encoding=encoding), file, access)
    except DataError as error:
        raise DataError(_with_option(str(error))) from None


def _with_option(message: str) -> str:
    """A source's advice on `encoding`, for somebody who has no pipeline file to put that in yet."""
    message = re.sub(
        r"(add|give its source) the line `encoding: ([\w-]+)`( to the source)?", r"give --encoding \2", message
    )
    return message.replace("Set `encoding` to the file's own", "Name the file's own with --encoding")


def _propose(survey: Survey, file: Path, access: dict[str, Any]) -> Proposal:
    target = survey.target
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if survey.file and kind_of(survey.file.name) in ("yaml", "yml") and not any(ultralytics.described(survey)):
            # It only names the classes of the folder that holds it.
            survey = Survey(survey.root, target, survey.tree, survey.encoding)
        tables = Tables(survey)
        candidates = _recognise(survey, tables)
        if candidates[0].source["type"] == "image_folder":
            candidates = [with_captions(survey, candidate) for candidate in candidates]
        draft = _draft(candidates, survey)
        if survey.encoding and "encoding" in adapters(SOURCES[draft.train.source["type"]]):
            access = {**access, "encoding": survey.encoding}
        draft = replace(draft, train=replace(draft.train, source=draft.train.source | access))
        draft, pipelines, problem = _settle(draft, file, survey)
    if TRAIN in pipelines and (recipe := pipelines[TRAIN]._recipe).sound and (average := sound.average(recipe)):
        draft = replace(draft, seconds=min(draft.seconds, max(round(average.seconds, 1), 0.1)))
    left_out = [omission for one in draft.used.values() for omission in one.omissions]
    left_out += [omission for _, omission in draft.dropped]
    if problem is None:
        audit = Audit(survey, draft, list(pipelines.values()), candidates)
        left_out += (one._replace(why=_with_option(one.why)) for one in map(tables.with_cause, audit.omissions()))
    said = [str(one.message) for one in warned]
    said = [text for text in said if _NO_KEYPOINTS not in text or "keypoints" not in draft.train.source]
    notes, losses = _apart(_notes(survey, pipelines, said))
    left_out += [Omission("by the source", loss) for loss in losses]
    left_out = sorted(dict.fromkeys(left_out), key=lambda omission: not omission.serious)
    return Proposal(
        pipeline_text(draft, file, left_out),
        draft.train.source["type"],
        {name: len(pipeline) for name, pipeline in pipelines.items()},
        _used(draft, pipelines.get(TRAIN), survey),
        [*guesses(draft.train, file.parent), *notes],
        left_out,
        "this is not known until the pipeline runs" if problem else audit.unremarkable(),
        str(problem) if problem else None,
    )


def _notes(survey: Survey, pipelines: dict[str, Pipeline], warned: list[str]) -> list[str]:
    """What the sources have noted or warned of, each once and with paths from DATA on.

    Splits may be of one file, so a note names its split, unless that is training's.
    """
    splits: dict[str, str] = {}
    for name, pipeline in pipelines.items():
        for note in pipeline._recipe.samples.notes:
            splits.setdefault(note, name)
    notes = [note if name == TRAIN else f"in {name}, {note}" for note, name in splits.items()]
    said = [text.removeprefix("gpufeed: ") for text in warned if text.startswith("gpufeed: ")]
    notes += [text for text in said if not any(text.rpartition(": ")[2] in note for note in notes)]
    above = f"{survey.root}{'/' if isinstance(survey.root, Url) else os.sep}"
    return list(dict.fromkeys(note.replace(above, os.path.join(survey.root.name, "")) for note in notes))


def _apart(notes: list[str]) -> tuple[list[str], list[str]]:
    """The notes without their sentences about data that is left out, and those sentences."""
    rest, losses = [], []
    for note in notes:
        sentences = re.split(r"(?<=\.) (?=[A-Z0-9'])", note)
        losses += [sentence for sentence in sentences if _LEAVES_OUT.search(sentence)]
        rest.append(" ".join(sentence for sentence in sentences if not _LEAVES_OUT.search(sentence)))
    return list(filter(None, rest)), losses


def _recognise(survey: Survey, tables: Tables) -> list[Candidate]:
    """What the most specific recogniser finds. Any folder with images is an image folder, so that comes last."""
    recognisers = [tables.of_boxes, tables.of_images]
    if not survey.target:
        recognisers = [images.torchvision, ultralytics.described, annotated.coco, tables.of_boxes, annotated.voc]
        recognisers += [ultralytics.listed, annotated.yolo, segmentation, tables.of_images]
    if survey.target or not images.is_mostly_media(survey):
        recognisers += [webdataset, sample_files, arrays, tables.of_features]
    for recognise in (tiff_maps, *recognisers, *(() if survey.target else [image_pairs, images.class_folders])):
        if found := list(recognise(survey)):
            return found
    if survey.target:
        raise ConfigError(
            "--target names a table's column, an array or a part of a shard, and DATA has none. Remove it."
        )
    kinds = sorted({kind for folder in survey.folders for kind in folder.counts if kind}) if not survey.file else []
    seen = f" among files that end in {listing(kinds)}" if kinds else ""
    raise DataError(
        f"{survey.file or survey.root}: no data was recognised here{seen}. Give a folder of sounds, of videos or of "
        "images with any annotations, a CSV, JSON Lines or Parquet table, NumPy or HDF5 files, tar shards, or "
        "torchvision's download folder."
    )


def _draft(candidates: list[Candidate], survey: Survey) -> Draft:
    """The first candidate for each split. The audit accounts for the others."""
    train = min(candidates, key=lambda candidate: {TRAIN: 0, None: 1}.get(candidate.split, 2))
    if train.source["type"].startswith("audio"):
        reasons = train.reasons | {"sample_rate": "all files are resampled to this, which suits speech"}
        train = replace(train, source=train.source | {"sample_rate": 16000}, reasons=reasons)
    draft = Draft(train, {"val": _HELD_OUT})
    for candidate in sorted(candidates, key=lambda candidate: not candidate.labelled):
        name = candidate.split or TRAIN
        if name in (train.split, *draft.used):
            continue
        # What was guessed for training holds for all.
        own = {
            key: value
            for key, value in candidate.source.items()
            if isinstance(value, Location | dict) or key in _OWN_KEYS
        }
        own |= {key: None for key in _OWN_KEYS if key in train.source and key not in own}
        draft = replace(draft, others={**draft.others, name: replace(candidate, source=own)})
        if not candidate.labelled:
            draft = _without(draft, name, survey, "it has no labels.")
    for name, where in train.where.items():
        if name != TRAIN:
            draft = replace(draft, others={**draft.others, f"{name}_rows" if name in draft.used else name: where})
    return draft


def _settle(draft: Draft, file: Path, survey: Survey) -> tuple[Draft, dict[str, Pipeline], GpufeedError | None]:
    """Change the draft until it runs, or until the data is at fault and its owner has to mend it."""
    while True:
        pipelines: dict[str, Pipeline] = {}
        name, problem = _try(pipeline_text(draft, file), file, pipelines)
        own = draft.others.get(name)
        if isinstance(problem, _Unlabelled):
            draft = _without(draft, name, survey, "it has no labels.")
        elif problem and "`drop_empty: true`" in str(problem) and "drop_empty" not in draft.train.source:
            draft = _switched_on(draft, "drop_empty", "some boxes have no width or no height")
        elif TRAIN in pipelines and _leaves_out_keypoints(pipelines[TRAIN]):
            draft = _switched_on(draft, "keypoints", "the objects have keypoints. Remove this for boxes alone")
        elif problem and "which keypoints trade places" in str(problem) and draft.train.takes_steps:
            flip = Omission("the flip", "it is not known which keypoints trade places. To add it, give `flip_pairs`.")
            train = replace(draft.train, takes_steps=False, omissions=(*draft.train.omissions, flip))
            draft = replace(draft, train=train)
        elif problem and isinstance(own, float) and problem.key == ("source",) and "`fraction" in str(problem):
            draft = _without(draft, name, survey, "there are too few samples to hold any out.")
        elif problem and name == "test":
            draft = _without(draft, name, survey, str(problem), serious=True)
        else:
            return draft, pipelines, problem


def _switched_on(draft: Draft, key: str, reason: str) -> Draft:
    train = replace(draft.train, source=draft.train.source | {key: True}, reasons=draft.train.reasons | {key: reason})
    return replace(draft, train=train)


def _leaves_out_keypoints(pipeline: Pipeline) -> bool:
    could_read = getattr(pipeline.source, "keypoints", None) is False
    return could_read and any(_NO_KEYPOINTS in note for note in pipeline._recipe.samples.notes)


def _try(text: str, file: Path, pipelines: dict[str, Pipeline]) -> tuple[str, GpufeedError | None]:
    """Take a batch from each split, and add those that run to `pipelines`. Gives the first that fails, and why."""
    name, problems = TRAIN, Problems()
    try:
        document = Document(read_text(text, Place(file.name, 1, file.parent), problems), problems, None, None, True)
        for name, split in document.splits.items():
            pipeline = document.pipeline(name)
            if len(pipeline._recipe.fields) < len(document.pipeline(TRAIN)._recipe.fields):
                raise _Unlabelled
            with make_loader(split, pipeline, {"batch_size": 2, "shuffle": False, "device": "cpu"}) as loader:
                next(iter(loader))
            pipelines[name] = pipeline
    except GpufeedError as error:
        return name, error
    return name, None


class _Unlabelled(DataError):
    pass


def _without(draft: Draft, name: str, survey: Survey, why: str, serious: bool = False) -> Draft:
    own, others = draft.others[name], {other: split for other, split in draft.others.items() if other != name}
    what = f"the {name} split"
    if isinstance(own, Candidate):
        what += f", {survey.name(own.paths[0])}"
        others = {name: _HELD_OUT, **others} if name == "val" else others
    return replace(draft, others=others, dropped=(*draft.dropped, (own, Omission(what, why, serious))))


def _used(draft: Draft, train: Pipeline | None, survey: Survey) -> list[str]:
    lines = []
    for name, own in {TRAIN: draft.train, **draft.others}.items():
        if isinstance(own, Candidate):
            lines.append(f"{name}: {', '.join(map(survey.name, own.paths))}")
        else:
            share = f"{own:.0%} of train" if isinstance(own, float) else f"the rows where {own}"
            lines.append(f"{name}: {share}, held out")
    if train is not None and train.classes:
        lines.append(f"classes: {listing([str(name) for name in train.classes], 12)}")
    elif train is not None and len(train._recipe.fields) == 1:
        lines.append("labels: none were found. Files take theirs from class folders, or from a table that names them.")
    return lines
