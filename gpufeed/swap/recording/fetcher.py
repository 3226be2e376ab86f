"""Fetch a batch with the dataset's own code, and leave its recorded images to our backends."""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import private
from gpufeed.base.nested import parts_of
from gpufeed.base.process import ProcessBound
from gpufeed.errors import UnreadableSamples, unreadable
from gpufeed.order.requests import BatchRequest
from gpufeed.order.sampling import NO_LENGTH
from gpufeed.recipes.fetcher import Fetcher, Part, Values
from gpufeed.sources.fetching import ColumnReader, Fetched, Known, StockBatches, read_samples, stock_samples
from gpufeed.swap.isolation import isolated_copy
from gpufeed.swap.recording.exact_types import exact_type_test
from gpufeed.swap.recording.findings import Findings, Notes
from gpufeed.swap.recording.finishing import batch_of, part_of
from gpufeed.swap.recording.kept import DeviceImages, OpenerCache, RecordingCaches
from gpufeed.swap.recording.packing import RecordedBatch, TooVaried, packed, with_images_made
from gpufeed.swap.recording.records import NOTHING, Record, Recording
from gpufeed.swap.recording.samples import record
from gpufeed.swap.recording.sending import free_pages

#: Recording costs about as much as Pillow spends on this many pixels: for each image, and for each batch and worker.
_PIXELS_AN_IMAGE, _PIXELS_A_BATCH = 10_000, 250_000
#: A dataset with no more samples is recorded whatever their size, as its passes take no time either way.
_FEW_SAMPLES = 128
#: After a batch that gains nothing, the next ones run as they are: four times as many each time, up to so many.
_LONGEST_PAUSE = 256


def has_few_samples(loader: data.DataLoader[Any]) -> bool:
    """Whether the dataset is so small that it is recorded and cached whatever the size of its images."""
    with contextlib.suppress(*NO_LENGTH):
        return len(loader.dataset) <= _FEW_SAMPLES  # type: ignore[arg-type]
    return False


def least_pixels(loader: data.DataLoader[Any]) -> int:
    """The fewest pixels that an image needs to be recorded: 10,000, and in a batch 250,000 for each worker."""
    if has_few_samples(loader):
        return 0
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    batch_size = batch_size if isinstance(batch_size, int) and batch_size > 0 else 32
    return max(_PIXELS_AN_IMAGE, _PIXELS_A_BATCH * max(loader.num_workers, 1) // batch_size)


class RecordingFetcher(Fetcher):
    """Runs the dataset's own code for the sampler's indices, and records its work on images.

    A batch in which nothing is recorded is collated at once, as torch does.

    Attributes:
        leaves_process: Whether its batches have to leave a worker before they are finished.
        keeps_on_device: Whether that process has a cache for the recorded images.
        kept: With `cache`, what the host keeps. `keeper` and `on_device` stay in the loop's process.
        findings: What the batches that have arrived show.
    """

    has_pictures = decodes_images = True

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], least_pixels: int, isolates: bool = False) -> None:
        """With `isolates`, it runs on a copy of the dataset, in place of workers that cannot start."""
        self._dataset, self._collate, self._isolates = dataset, collate, isolates
        # With an entry of the user's own for tensors, torch's function is as good as any other `collate_fn`.
        theirs = (private.collate_functions().get(kind) for kind in (torch.Tensor, np.ndarray))
        is_default = collate is data.default_collate and all(_is_torchs(function) for function in theirs)
        self.collate_fn = None if is_default else collate
        blocker = exact_type_test(dataset)
        self.least_pixels = NOTHING if blocker else least_pixels
        self.findings = Findings(blockers={blocker: None} if blocker else {})
        self.leaves_process = self.keeps_on_device = False
        self.kept: OpenerCache | None = None
        self.keeper: RecordingCaches | None = None
        self.on_device: DeviceImages | None = None
        self._batches = self._resumes_at = self._pause = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"keeper": None, "on_device": None}

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        """Run the dataset for one batch, and pack what was recorded.

        After a batch that gains nothing, it lets some batches run without recording.
        """
        if self._isolates:
            self._dataset, self._isolates = isolated_copy(self._dataset), False
        indices, self._batches = request.listed(), self._batches + 1
        if self._batches == 1 and data.get_worker_info():
            gc.freeze()  # a batch's records would soon start a full collection, which copies all of a fork's memory
        if self._batches <= self._resumes_at and not known:
            return StockBatches(self._dataset, self._collate).fetch(indices, known)
        notes = Notes(self._dataset, self.kept is not None) if self._batches == 1 else None
        recording = Recording(self.least_pixels, self.kept, notes)
        if known is None:
            samples = record(recording, functools.partial(stock_samples, self._dataset, indices))
        else:
            samples, failures = record(recording, functools.partial(self._each_sample, indices, known))
            if failures:
                return Fetched(failures=failures, known=samples)
            samples = list(samples.values())
        batch = self.packed(samples, len(indices), recording)
        gains = batch is not None or recording.has_kept
        self._pause = 0 if gains else min(4 * max(self._pause, 1), _LONGEST_PAUSE)
        self._resumes_at = self._batches + self._pause
        findings = findings_of(batch, recording)
        if batch is None:
            return Fetched(
                batch=self._collate(with_images_made(samples) if recording.records else samples), findings=findings
            )
        return Fetched(rows=batch.count, batch=batch, findings=findings)

    def _each_sample(self, indices: list[Any], known: Known) -> tuple[Known, dict[int, str]]:
        read = read_samples(lambda index: stock_samples(self._dataset, [index])[0], indices, known)
        return read.known, read.failures

    def packed(self, samples: Any, count: int, recording: Recording) -> RecordedBatch | None:
        """Pack samples into a recorded batch. Returns None if their own libraries had better make the images."""
        # A `__getitems__` may give anything that the `collate_fn` takes.
        if type(samples) is not list or len(samples) != count or not _holds_records(samples):
            return None
        caches = self.kept is not None and self.keeps_on_device
        try:
            batch = packed(samples, self.collate_fn is None, self.leaves_process, caches)
        except TooVaried as reason:
            recording.note(str(reason))
            return None
        return batch if batch.groups else None

    def parts(self, request: BatchRequest, fetched: Fetched) -> list[Part]:
        """A part for each group of images that can run together."""
        if self.keeper is not None:
            self.keeper.charge_budget()
        block = np.asarray(fetched.batch.block)
        if isinstance(fetched.batch.block, torch.Tensor):
            weakref.finalize(fetched, free_pages, fetched.batch.block, ProcessBound()).atexit = False
        return [part_of(group, block, request.positions, self.on_device) for group in fetched.batch.groups]

    def collate(self, fetched: Fetched, made: Sequence[tuple[Part, Values]], device: torch.device) -> list[Any]:
        return [batch_of(fetched.batch, [values for _, values in made], self.collate_fn is None, device)]

    def falls_back(self, error: Exception, fetched: Fetched | None, raises: bool) -> bool:
        """Never fall back, as a sample's code must not run a second time.

        A recorded file has been checked, so if it fails all the same, that is an error whatever `on_error` says.
        """
        if isinstance(error, UnreadableSamples) and fetched is not None and not fetched.failures:
            raise unreadable(error.reasons) from None
        return False


def _is_torchs(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")


def _holds_records(samples: list[Any]) -> bool:
    return any(type(part) is Record for sample in samples for part in parts_of(sample))


def findings_of(batch: RecordedBatch | None, recording: Recording) -> Findings:
    """What one batch shows: which work was taken over, and what was in the way."""
    groups = batch.groups if batch else []
    taken = {
        "decode": any(group.layout == "jpeg" for group in groups),
        "transforms": bool(groups),
        "cache": recording.has_kept or any(view.keys is not None for group in groups for view in group.views),
    }
    return Findings({name for name in taken if taken[name]}, recording.notes.blockers if recording.notes else {})


@dataclass(frozen=True, eq=False)
class CachingReader(ColumnReader):
    """Reads a Pipeline's Dataset that draws, with what its openers return cached. Nothing is recorded."""

    inner: ColumnReader
    kept: OpenerCache
    in_workers = runs_users_code = True

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        return record(Recording(NOTHING, self.kept), functools.partial(self.inner.fetch, rows, known))
