"""Check the splits of a pipeline file."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufeed.columns.sound import SoundFiles
from gpufeed.config.arguments import make_loader
from gpufeed.config.document import Document
from gpufeed.config.layers import TRAIN
from gpufeed.errors import DataError
from gpufeed.loader import DataLoader
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources import faults
from gpufeed.tools.check.files import FileScan, scan_files
from gpufeed.tools.check.report import Finding, Report, SplitReport
from gpufeed.tools.check.sizes import Sized
from gpufeed.tools.check.sound import other_rates
from gpufeed.tools.check.values import class_counts, non_finite_files, scan_arrays

_TRIAL_BATCHES = 2


@dataclass(frozen=True)
class _Contents:
    """What tells whether two splits hold the same data: their files, or else a digest of their arrays."""

    files: FileScan | None
    digest: bytes


def check_splits(document: Document, names: Sequence[str]) -> Report:
    """A wrong setting is raised. What is wrong with the data is in the report."""
    report, loaders = Report({name: SplitReport() for name in names}), {}
    reported: set[tuple[str, str]] = set()  # a fraction meets the faults of the whole training source again
    for name in names:  # all are opened first, so that a typo does not wait for an hour of reading
        findings = report.splits[name].findings
        with faults.gathering() as gathered:
            try:
                loaders[name] = make_loader(document.splits[name], document.pipeline(name), {})
            except DataError as error:
                findings.append(Finding("source", str(error), True))
        findings += [Finding(*fault, True) for fault in gathered if fault not in reported]
        reported.update(gathered)
        if name in loaders:
            with document.splits[name].locating("loader"):
                refusals = loaders[name].explain().refusals
            findings += [Finding("cache", refusal.text, False) for refusal in refusals if refusal.part == "disk"]
        elif name == TRAIN:  # the others are fitted on it
            return Report({name: report.splits[name]})
    contents = {}
    for name, loader in loaders.items():
        with loader:
            contents[name] = _check_split(document, name, loader, report.splits[name], len(names) > 1)
    for first, second in itertools.combinations(contents, 2):
        report.splits[second].findings += _duplicates(first, contents[first], contents[second])
    return report


def _check_split(
    document: Document, name: str, loader: DataLoader[Any], report: SplitReport, with_digests: bool
) -> _Contents:
    recipe, split, title = document.pipeline(name)._recipe, document.splits[name], f"Checking {name}"
    report.samples, batch_size = len(recipe.samples), loader.batch_size or 1
    files = scan_files(recipe, title, with_digests)
    non_finite, digest = scan_arrays(recipe, title, getattr(split.source, "missing", None) == "keep")

    shuffled = bool(split.loader.get("shuffle") or split.loader.get("sampler") or loader.shard)
    reached = len(loader) * batch_size if loader.drop_last and not shuffled else report.samples
    covered = list(files.findings) if files else []
    uncovered: list[Finding] = []
    if recipe.groups:
        sized = _sized(recipe, files)
        sizes = files.sizes if files else sized.sizes
        report.sizes = sizes[sizes.all(axis=1)]
        usable = np.setdiff1d(np.arange(reached), [finding.index for finding in covered]).astype(np.int64)  # type: ignore[arg-type]
        if len(usable):
            more, uncovered = sized.faults(usable, batch_size, shuffled)
            covered += more
    if files and isinstance(files.images, SoundFiles):
        report.sounds = files.sounds[files.sounds[:, 1] > 0]
        uncovered += other_rates(files.images, files.rows, files.sounds[:, 1])
    if files:
        report.videos = files.videos[files.videos[:, 1] > 0]
    if not len(loader):
        fix = "Lower `batch_size`, or remove `drop_last`."
        uncovered.append(Finding("batch", f"Its {report.samples:,} samples do not fill one batch. {fix}", True))

    bad = {finding.index for finding in covered if finding.index is not None and finding.index < reached}
    tolerated = loader.on_error != "raise"
    if tolerated and 2 * len(bad) > report.samples:
        tolerated = False
        uncovered.append(Finding("batch", "Most samples are bad, which `on_error` does not cover.", True))
    report.findings += [replace(finding, fatal=finding.index in bad and not tolerated) for finding in covered]
    report.findings += uncovered
    if not any(finding.fatal for finding in report.findings):
        report.findings += _trial(loader)
    report.findings += [*non_finite, *non_finite_files(files.non_finite if files else [])]

    report.counted, report.classes = class_counts(recipe.samples, files.mask_pixels if files else {})
    if name == TRAIN and (empty := [kind for kind, count in report.classes.items() if not count]):
        listed = ", ".join(map(repr, empty[:10])) + (f" and {len(empty) - 10:,} more" if len(empty) > 10 else "")
        report.findings.append(Finding("class", f"The model will never see {listed}.", False))
    return _Contents(files, digest)


def _sized(recipe: Recipe, files: FileScan | None) -> Sized:
    if files is not None:
        return Sized(recipe, files.sizes // files.images.scale, files.name)
    column: Any = recipe.columns[recipe.leading_field(recipe.groups[0])]
    return Sized(recipe, np.tile(column.data.shape[-2:], (len(recipe.samples), 1)), "sample {}".format)


def _trial(loader: DataLoader[Any]) -> Iterator[Finding]:
    """Real batches, for what only pixels show, such as an albumentations step that refuses them."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpufeed: (skipped|replaced) a sample")  # the report has them
            for _ in itertools.islice(loader, _TRIAL_BATCHES):
                pass
    except DataError as error:
        yield Finding("batch", str(error), True)


def _duplicates(name: str, first: _Contents, second: _Contents) -> Iterator[Finding]:
    """Data of the second split that the first, which is called `name`, has too."""
    if first.files is None or second.files is None:
        if first.files is second.files and first.digest == second.digest:
            yield Finding("duplicate", f"It holds exactly the data of {name}. Give it its own, or a `fraction`.", False)
        return
    known, places = np.unique(first.files.digests, return_index=True)
    digests = second.files.digests
    for index in np.flatnonzero(np.isin(digests, known) & (digests != 0)).tolist():
        ours, theirs = second.files.name(index), first.files.name(places[np.searchsorted(known, digests[index])])
        message = f"{ours} is also in {name}." if ours == theirs else f"{ours} is identical to {theirs} in {name}."
        yield Finding("duplicate", message, False, index)
