"""Find out, on a copy of a dataset, what a pass would take over."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import generators
from gpufeed.base.nested import parts_of
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.order.sampling import NO_LENGTH
from gpufeed.recipes.recipe import RecipeDataset
from gpufeed.sources.fetching import WorkerTask, stock_samples, unchanged, worker_arguments
from gpufeed.swap.caching.drawing import DrawWatch
from gpufeed.swap.isolation import isolated_copy
from gpufeed.swap.recording.fetcher import RecordingFetcher, findings_of, least_pixels
from gpufeed.swap.recording.findings import Findings, Notes
from gpufeed.swap.recording.records import Record, Recording
from gpufeed.swap.recording.samples import record
from gpufeed.swap.recording.steps import Step

_TRIED = 8
_IMAGE_MODULES = ("PIL", "cv2", "torchvision", "torchcodec", "albumentations", "timm", "datasets.features.image")
_NAMES = {"blend": "colour", "channels": "grey", "convolve": "blur", "lookup": "tone", "reorder": "pick channels"}
_SOUND_MODULES = ("soundfile", "librosa", "torchaudio")


def may_open_files(dataset: Any, caches: bool) -> bool:
    """Whether it refers to a library for images or, if the loader `caches`, to another whose results can be kept.

    Any other dataset is spared the cost of finding out by running it.
    """
    found, wanted = False, _IMAGE_MODULES + _SOUND_MODULES * caches
    for thing in generators.reachable(dataset):
        kind = type(thing)
        if issubclass(kind, RecipeDataset):
            return False
        named = issubclass(kind, type | types.FunctionType)
        module = thing.__name__ if issubclass(kind, types.ModuleType) else (thing if named else kind).__module__
        loads_arrays = caches and kind is types.FunctionType and "load" in thing.__code__.co_names
        found = found or loads_arrays or str(module).startswith(wanted)
    return found


@dataclass(frozen=True)
class Trial:
    """What a few samples have shown."""

    findings: Findings
    #: Whether the dataset's own code, or a transform, draws random numbers, and whether it opens files that are kept.
    draws: bool
    opens: bool
    #: Why no sample could be read.
    failure: str | None


def trial(dataset: Any, loader: data.DataLoader[Any], may_start_worker: bool = False) -> Trial:
    """Try a few samples on a copy of the dataset.

    If that fails, and it `may_start_worker`, it tries again in one, as the dataset may need what only a worker gives
    it. An iterator cannot be copied, so a dataset that holds one is tried in a fork, where that is safe.
    """
    settings = least_pixels(loader), bool(getattr(loader, "cache", False))
    cursors = [thing for thing in generators.reachable(dataset) if hasattr(type(thing), "__next__")]
    files = [thing for thing in cursors if issubclass(type(thing), io.IOBase)]
    with _places_kept(files):
        forks = len(files) < len(cursors) and sys.platform == "linux"
        tried = _in_a_worker(dataset, settings, {"multiprocessing_context": "fork"}) if forks else None
        tried = tried or _trial(dataset, *settings)
        if tried.failure and may_start_worker and _length(dataset):
            return _in_a_worker(dataset, settings, worker_arguments(loader)) or tried
    return tried


@contextlib.contextmanager
def _places_kept(files: list[Any]) -> Iterator[None]:
    """Put each file that is open for reading back to where it was."""
    places = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            places += [(file, file.tell())] if file.readable() and file.seekable() else []
    try:
        yield
    finally:
        for file, place in places:
            with contextlib.suppress(OSError, ValueError):
                file.seek(place)


def _in_a_worker(dataset: Any, settings: tuple[int, bool], arguments: dict[str, Any]) -> Trial | None:
    """The trial from a worker that is started with these arguments, or None if that fails."""
    arguments = arguments | {"num_workers": 1, "generator": torch.Generator()}
    task = WorkerTask(dataset, functools.partial(_pickled_trial, dataset))
    with contextlib.suppress(Exception):
        [sent] = data.DataLoader(task, None, sampler=[settings], collate_fn=unchanged, **arguments)
        return pickle.loads(sent)
    return None


def _name(step: Step) -> str:
    name = step.kind[0]
    if name == "convert":
        return "normalize" if step.kind[2] else "to floats"
    return _NAMES.get(name, name)


def _length(dataset: Any) -> int:
    with contextlib.suppress(*NO_LENGTH):
        return min(len(dataset), sys.maxsize // _TRIED)
    return 1


def _pickled_trial(dataset: Any, settings: tuple[int, bool]) -> bytes:
    """Run a trial in a worker. It is pickled here, as a failure in the worker's queue would make the loop hang."""
    return pickle.dumps(_trial(dataset, *settings))


def _trial(dataset: Any, least: int, caches: bool) -> Trial:
    """Read and record a few samples from a copy of the dataset, and leave all generators as they are."""
    copy, failure, count = isolated_copy(dataset), "it has no samples", _length(dataset)
    samples: list[Any] = []
    fetcher = RecordingFetcher(copy, list, least)
    recording = Recording(fetcher.least_pixels, None, Notes(copy, caches))
    with PrivateRandomness(generators.held_by(copy)):
        watch = DrawWatch(copy)

        def read(index: int) -> Any:
            with watch:
                return stock_samples(copy, [index])

        for index in dict.fromkeys(np.arange(_TRIED if count else 0) * (count - 1) // (_TRIED - 1)):
            try:
                samples.append(record(recording, functools.partial(read, int(index))))
            except Exception as error:
                failure = f"dataset[{index}] raised {type(error).__name__}: {error}"
        draws = watch.drew  # before the generators are put back
    listed = [sample[0] for sample in samples if type(sample) is list and len(sample) == 1]
    batch = fetcher.packed(listed, len(listed), recording)
    findings = findings_of(batch, recording)
    findings.merge(fetcher.findings)
    for part in parts_of(listed) if batch else ():
        if type(part) is Record and part.pixels is not None:
            findings.steps |= dict.fromkeys(map(_name, part.pixels.steps))
    return Trial(findings, draws, recording.opens, None if samples else failure)
