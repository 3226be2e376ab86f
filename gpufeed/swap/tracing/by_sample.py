"""Samples whose paths and labels the user's own code gives, and whose images the engines decode and transform."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufeed.base.nested import leaves, mapped
from gpufeed.base.process import process
from gpufeed.errors import DataError, Declined
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.fetching import ColumnReader, Fetched, Known
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.memo import memo
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.openers import Named, Opened, pillow_decoding
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing.functions import Raised
from gpufeed.swap.tracing.images import OpenerCall
from gpufeed.swap.tracing.one_sample import COMPUTED, Sample, SampleTrace, are_equal
from gpufeed.swap.values import TracedImage

#: This many samples are tried before a pass, so that a branch which only some take is likely to be met.
_TRIED = 64
_NOTE = "Your `__getitem__` still runs for each sample, in one thread, but without opening or transforming its images."
_DIFFERS = "It does not treat the images of all samples alike."


class NoImages(NotRecognised):
    """The code comes to no image, so that running it among proxies would gain nothing."""


class _FileOfEachRow:
    """Remembers which file each row has named.

    It owns the pixels, which are cached by row, so they go when a row names another file.
    """

    def __init__(self, length: int) -> None:
        self.length, self.outdated = length, False
        self._marks: dict[str, np.ndarray] = {}

    def require_same(self, name: str, files: Mapping[int, str | bytearray]) -> None:
        """Note the files of a field's rows, and decline the batch if one has named another file before."""
        known = self._marks.get(name)
        known = self._marks.setdefault(name, np.zeros(self.length, np.int64)) if known is None else known
        rows = np.fromiter(files, np.int64)
        marks = np.array([hash(file if isinstance(file, str) else bytes(file)) | 1 for file in files.values()])
        known[rows] = np.where(known[rows] == 0, marks, known[rows])
        if (known[rows] != marks).any():
            self.outdated = True
            raise Declined("a sample names another file than the one that was cached, so the next pass caches anew")


@dataclass(frozen=True, eq=False)
class TracedReader(ColumnReader):
    """Runs the code for each sample of a batch. The `examples` hold no files and no items, and are filled in by row."""

    runs_users_code = True

    read: Callable[[int], Sample]
    shape: Any
    examples: Mapping[str, Any]
    #: For each stored image that is not at its sample's own row: where it is, as far as the code has shown that.
    picks: Mapping[str, np.ndarray]
    ledger: _FileOfEachRow | None
    #: The dataset's memo, where a refusal is left for the next pass.
    kept: dict[Any, Any]
    #: By row, the samples that were read ahead of the loop, if they are to be checked when it asks for them.
    unchecked: dict[int, list[Sample]] | None

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        """Run the code for each row, and return columns with the files and the values that it gave."""
        listed = rows.tolist()
        with process.users_code:
            samples = list(map(self._sample, listed))
            if self.unchecked is not None and threading.current_thread() in process.threads:
                for row, sample in zip(listed, samples, strict=True):
                    self.unchecked[row].append(sample)
        columns = dict(self.examples)
        for place, (name, column) in enumerate(self.examples.items()):
            parts = {row: sample.parts[place] for row, sample in zip(listed, samples, strict=True)}
            if column.files is not None:
                files = {row: file.content for row, file in parts.items()}
                if self.ledger:
                    self.ledger.require_same(name, files)
                columns[name] = replace(column, files=Named(files))
            elif column.data is None:
                columns[name] = replace(column, items=parts)
            elif name in self.picks:
                self.picks[name][list(parts)] = list(parts.values())
            elif list(parts) != list(parts.values()):
                raise Declined("a sample has the stored image of another row")
        return Fetched(columns, rows)

    def still_gives(self, rows: np.ndarray) -> bool:
        """Whether the code gives now what it gave when these samples were read ahead."""
        assert self.unchecked is not None
        with process.users_code:
            earlier = [(row, list(self.unchecked[row])) for row in rows.tolist() if row in self.unchecked]
            for row, _ in earlier:
                if later := self.unchecked.pop(row, [])[1:]:  # other batches have the same row
                    self.unchecked[row] = later
            return all(are_equal([self.read(row)] * len(samples), samples) for row, samples in earlier)

    def _sample(self, row: int) -> Sample:
        """Trace one sample. If it differs from those that were tried, the batch is left to the dataset's own code."""
        try:
            sample = self.read(row)
            if sample.shape != self.shape:
                raise NotRecognised(_DIFFERS)
        except NotRecognised as reason:
            if not isinstance(reason, Raised):
                self.kept["refused by a sample"] = str(reason)
            raise Declined(str(reason)) from None
        return sample


def _column(opening: OpenerCall) -> Opened:
    """An empty column that decodes files as this call of an opener would."""
    decoding = replace(
        pillow_decoding("rgb" if opening.channels == 3 else "gray"),
        exif=opening.exif,
        y_plane=opening.library != "pillow",
    )
    return Opened(Named({}), decoding, opening.library, opening.converts)


def recipe_by_sample(method: types.MethodType, length: int, stacker: Stacker, cached: bool, copies: bool) -> Recipe:
    """The recipe for a `__getitem__` that has to run for each sample, but whose images can be left to the engines."""
    kept = memo(method.__self__)
    if "refused by a sample" in kept:
        raise NotRecognised(kept["refused by a sample"])
    attempt = functools.partial(_tried, method, length, stacker, copies)
    trace, samples = _first_that_fits(attempt)
    openings = [source for _, source in _openings(samples)]
    channels = _channels_by_site(samples, kept.setdefault("channels", {}) if cached else {})
    if any(channels[opening.site] != opening.channels for opening in openings if not opening.converts):
        trace, samples = attempt(lambda site: channels.get(site, 3), in_memory=False)
    return _recipe(functools.partial(trace.sample, method), samples, length, method.__self__, stacker, cached)


Tried = tuple[SampleTrace, dict[int, Sample]]


def _first_that_fits(attempt: Callable[..., Tried]) -> Tried:
    """Trace with each guess at the images until one fits: colour files, stored arrays or grey files."""
    try:
        return attempt(lambda site: 3, in_memory=False)
    except _InArrays:
        return attempt(lambda site: 3, in_memory=True)
    except NoImages:
        raise
    except NotRecognised as reason:
        try:
            return attempt(lambda site: 1, in_memory=False)
        except NotRecognised:
            raise reason from None


class _InArrays(NoImages):
    """The code opens no file, but has taken arrays from stored data that may be its images."""


def _tried(
    method: types.MethodType,
    length: int,
    stacker: Stacker,
    copies: bool,
    channels: Callable[[int], int],
    in_memory: bool,
) -> Tried:
    """Trace a spread of samples, which all have to treat their images alike. Returns the trace, and those by row."""
    trace, samples = SampleTrace(length, stacker, channels, in_memory, copies), dict[int, Sample]()
    failure = NotRecognised("It has no samples.")
    for row in dict.fromkeys(number * (length - 1) // (_TRIED - 1) for number in range(_TRIED if length else 0)):
        try:
            samples[row] = trace.sample(method, row)
        except NotRecognised as reason:
            failure = reason
            if isinstance(reason, Raised) and (samples or trace.sees_images or row < length // 8):
                continue  # a few bad samples are the dataset's own to raise
            break
        first = next(iter(samples.values()))
        if not any(isinstance(leaf, TracedImage) for _, leaf, _ in leaves(first.shape)):
            raise (_InArrays if trace.sees_arrays and not in_memory else NoImages)("")
        if samples[row].shape != first.shape:
            raise NotRecognised(_DIFFERS)
    else:
        if samples:
            return trace, samples
    if not trace.sees_images:
        raise (_InArrays if trace.sees_arrays and not in_memory else NoImages)(str(failure))
    raise failure


def _recipe(
    read: Callable[[int], Sample], samples: dict[int, Sample], length: int, dataset: Any, stacker: Stacker, cached: bool
) -> Recipe:
    """The recipe that calls `read` for each sample, and whose fields and steps are those of the tried `samples`."""
    shape = next(iter(samples.values())).shape
    columns, places = {id(source): _column(source) for _, source in _openings(samples)}, itertools.count()

    def described(leaf: Any) -> Any:
        place = next(places)
        if isinstance(leaf, TracedImage) and not leaf.stored:
            return replace(leaf, source=columns[id(leaf.source)])
        if leaf is COMPUTED or all(sample.parts[place] == row for row, sample in samples.items()):
            return leaf
        if leaf.picks is not None:
            raise NotRecognised(_DIFFERS)
        return replace(leaf, picks=np.zeros(length, np.int64))

    kept = memo(dataset) if cached and columns else {}
    if "ledger" not in kept or kept["ledger"].outdated or kept["ledger"].length != length:
        kept["ledger"] = _FileOfEachRow(length)
    ledger = kept["ledger"] if cached and columns else None
    recipe = assemble(mapped(shape, described), length, ledger or dataset)
    if len(recipe.fields) != len(next(iter(samples.values())).parts):
        raise NotRecognised("It returns a stored image as a list.")
    unchecked = collections.defaultdict[int, list[Sample]](list) if stacker.watch.checks_rows else None
    reader = TracedReader(read, shape, recipe.samples.columns, recipe.picks, ledger, memo(dataset), unchecked)
    if unchecked is not None:
        stacker.watch.row_checks.append(reader.still_gives)
    return replace(recipe, samples=replace(recipe.samples, notes=(_NOTE,), reader=reader), same_all_pass=False)


def _openings(samples: dict[int, Sample]) -> list[tuple[int, OpenerCall]]:
    """The call that has opened each image of a sample, with the image's place among the sample's parts."""
    parts = enumerate(leaf for _, leaf, _ in leaves(next(iter(samples.values())).shape))
    return [(place, leaf.source) for place, leaf in parts if isinstance(leaf, TracedImage) and not leaf.stored]


def _channels_by_site(samples: dict[int, Sample], seen: dict[Any, int]) -> dict[int, int]:
    """The channels of the files that the code leaves unconverted. A path that is in `seen` is not read again."""
    unconverted = [(place, opening) for place, opening in _openings(samples) if not opening.converts]
    for sample in samples.values():
        with contextlib.suppress(DataError):
            return {one.site: _channels(one, sample.parts[place].content, seen) for place, one in unconverted}
    raise NotRecognised("None of the files that were tried can be read, so their channels are unknown.")


def _channels(opening: OpenerCall, content: str | bytearray, seen: dict[Any, int]) -> int:
    """The number of channels of one file, as its opener would give it."""
    files, key = Named({0: content}), (opening.library, content) if isinstance(content, str) else None
    channels = seen.get(key) or _column(opening).channels_of(files.read(0), files.name(0))
    if channels is None:
        raise NotRecognised(
            f"{files.name(0)} is neither 8-bit grey nor RGB, and is not converted. Convert it as it is opened."
        )
    if key:
        seen[key] = channels
    return channels
