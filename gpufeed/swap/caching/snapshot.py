"""`cache=True` for a dataset whose own code has to run: read it once, and serve the copies from then on."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import generators
from gpufeed.base.devices import CPU
from gpufeed.base.nested import leaves, mapped, send_objects
from gpufeed.base.progress import progress
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.units import size_text
from gpufeed.columns import Array, Column, Host
from gpufeed.errors import warn
from gpufeed.memory.holdings import Holding, Holdings, shared_budget
from gpufeed.recipes.disk_entries import dataset_name
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.datasets.source import DatasetReader
from gpufeed.sources.fetching import ColumnReader, Fetched, Known, StockBatches
from gpufeed.sources.samples import Samples
from gpufeed.swap.caching.copies import Chunk, Texts, own_copy, read_chunks
from gpufeed.swap.caching.drawing import DrawFlags, may_draw
from gpufeed.swap.caching.fingerprint import fingerprint
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.pure.fallback import StockFallback
from gpufeed.swap.pure.lists import listed
from gpufeed.swap.recording.kept import RecordingCaches
from gpufeed.swap.values import Rows

# The share of the samples after which their total size is estimated, so that a hopeless reading ends early.
_ESTIMATED_AFTER = 0.05
_QUIET_READINGS = 3
#: Copies of no more samples are kept whatever they gain, as their passes take no time either way.
_FEW_SAMPLES = 256
_DRAWS = "it draws random numbers"


class Snapshot:
    """Copies of a dataset's readable samples, in order, or the reason why there are none.

    It is kept as long as the dataset lives, so it must not refer to the dataset.
    """

    def __init__(self) -> None:
        self.stacked: Any = None
        self.samples: list[Any] = []
        self.bad: dict[int, str] = {}
        self.length = 0
        #: Why there is no copy after all.
        self.refusal: str | None = None
        #: Whether the dataset's own code gives a sample about as quickly as its copy would be copied for a batch.
        self.gains_nothing = False
        #: What the dataset was like once it had been read.
        self.fingerprint: dict[str, bytes] = {}

    @classmethod
    def refused(cls, why: str) -> Snapshot:
        snapshot = cls()
        snapshot.refusal = why
        return snapshot

    @property
    def draws(self) -> bool:
        return self.refusal == _DRAWS


class _DatasetCache(Holding):
    """What is cached for one dataset: its last snapshot, and how many there have been."""

    snapshot: Snapshot | None = None
    count = 0
    #: For a dataset that may draw, what its first pass has shown.
    draw_flags: DrawFlags | None = None
    #: What is kept instead, if the dataset draws.
    keeper: RecordingCaches | None = None


class Caching:
    """Finds or takes the snapshot of one loader's dataset, and turns it into a recipe.

    `base` is the recipe of a Pipeline over a Dataset, or None for any other.
    """

    def __init__(self, loader: data.DataLoader[Any], base: Recipe | None, holdings: Holdings, on_disk: bool) -> None:
        self._on_disk = on_disk
        self._loader, self._base, self._holdings = loader, base, holdings
        source: Any = base and base.samples.reader
        self._read_from = cast(Any, source.prepared if base else loader.dataset)
        self.dataset = self._read_from.dataset if base else self._read_from
        self._stacks = bool(base) or (loader.collate_fn is data.default_collate and loader.batch_sampler is not None)
        parts = self._read_from.parts if base else None
        self.key: Hashable = ("snapshot", id(self.dataset), parts, self._stacks, holdings.limit, on_disk)

    def find(self) -> Snapshot | None:
        """The snapshot, if the dataset is still what was read."""
        latest = self._holdings.find(self.key)
        return latest.snapshot if latest and latest.snapshot and not self._changes(latest.snapshot) else None

    def draw_flags(self) -> DrawFlags | None:
        """For a dataset that may draw, where to note whether it does. None once that is known, or need not be.

        Reading it ahead would run its code once too often if it does, so its first pass runs as under torch.
        """
        latest = self._holdings.get(self.key, _DatasetCache, self.dataset)
        if latest.snapshot is None and latest.draw_flags is None and self._base is None and may_draw(self.dataset):
            latest.draw_flags = DrawFlags()
        return latest.draw_flags if latest.draw_flags and latest.draw_flags.drew is None else None

    def take(self, device: torch.device | None) -> Snapshot:
        """The snapshot for a pass. The dataset is read now, unless that has been done or is known to be of no use."""
        latest = self._holdings.get(self.key, _DatasetCache, self.dataset)
        if latest.snapshot is None and latest.draw_flags and latest.draw_flags.drew:
            latest.snapshot = Snapshot.refused(_DRAWS)
        elif latest.snapshot is not None and latest.snapshot.gains_nothing:
            latest.snapshot = Snapshot.refused("its own code is as quick as copying its samples for the `collate_fn`")
        if latest.snapshot is not None and (changes := self._changes(latest.snapshot)):
            latest.snapshot = None  # so that the budget has room for the next
            if latest.count == _QUIET_READINGS:
                warn(
                    f"{type(self.dataset).__name__} keeps changing between passes, last in {changes[0]}, so cache=True "
                    "reads it again each time. Give each use a dataset of its own, or remove `cache`."
                )
        if latest.snapshot is None:
            latest.snapshot, latest.count = self._read(device or CPU), latest.count + 1
            latest.snapshot.fingerprint = fingerprint(self.dataset)
            latest.keeper = latest.keeper if latest.snapshot.draws else None
        return latest.snapshot

    def keeper(self, begins: bool) -> RecordingCaches:
        """The caches for a dataset that draws. `begins` says that a pass is about to use them.

        They know images by their files, so they outlast any change to the dataset.
        """
        latest = self._holdings.get(self.key, _DatasetCache, self.dataset)
        on_disk = dataset_name(self.dataset) if self._on_disk else None
        keeper = latest.keeper = latest.keeper or RecordingCaches(self._holdings.budget(CPU), on_disk)
        if begins:
            keeper.begin()
            if keeper.passes == _QUIET_READINGS and keeper.is_empty:
                warn(self.why_nothing_is_kept)
        return keeper

    @property
    def why_nothing_is_kept(self) -> str:
        return (
            f"{type(self.dataset).__name__} draws random numbers, so cache=True keeps only the images, sounds and "
            "arrays that it opens, and it has kept nothing. Remove `cache`, or move the random steps into your loop."
        )

    def _changes(self, snapshot: Snapshot) -> list[str]:
        """The names of what has changed in the dataset since the snapshot was taken."""
        if snapshot.refusal:  # its code runs in each pass and may keep state, which is no reason to read it twice
            return []
        changed = {name for name, _ in snapshot.fingerprint.items() ^ fingerprint(self.dataset).items()}
        return sorted(changed) + ["its length"] * (snapshot.length != len(self._read_from))

    def recipe(self, snapshot: Snapshot, device: torch.device | None) -> Recipe:
        """The recipe that makes batches from the snapshot's copies."""
        count = snapshot.length - len(snapshot.bad)
        if self._base is not None:
            recipe = _pipeline_recipe(self._base, snapshot)
        else:
            stock = StockBatches(self.dataset, self._loader.collate_fn, self._loader.batch_sampler is not None)
            collate = stock.collate if stock.batched else functools.partial(_convert_one, stock.collate)
            if snapshot.stacked is not None:
                sample = mapped(snapshot.stacked, lambda leaf: listed(leaf.items) if isinstance(leaf, Texts) else leaf)
                recipe = assemble(sample, count, None)
            else:
                recipe = _host_recipe(snapshot.samples, collate, device)
            recipe = replace(recipe, fallback=StockFallback(stock, recipe))
        if snapshot.bad:
            samples = replace(recipe.samples, length=snapshot.length, reader=_WithBadRows(recipe.samples, snapshot.bad))
            recipe = replace(recipe, samples=samples, same_all_pass=False)
        return replace(recipe, owner=snapshot, copied=True)

    def _read(self, device: torch.device) -> Snapshot:
        """Read the whole dataset into a snapshot. It gives up once the dataset draws, or is seen not to fit."""
        snapshot, chunks, size, done = Snapshot(), [], 0, 0
        snapshot.length = length = len(self._read_from)
        host = self._holdings.budget(CPU) if device == CPU else shared_budget(CPU)
        room, name = min(host.left, self._holdings.budget(device).left), type(self.dataset).__name__
        reading = contextlib.closing(read_chunks(self._read_from, self._loader, self._stacks))  # type: ignore[type-var]
        with (
            PrivateRandomness(generators.held_by(self._read_from)),
            torch.inference_mode(False),
            progress(f"Caching {name}", length) as advance,
            reading as read,
        ):
            for chunk in read:
                if chunk.drew:
                    return Snapshot.refused(_DRAWS)
                chunks.append(chunk)
                snapshot.bad |= chunk.bad
                size, done = size + chunk.size, done + chunk.count + len(chunk.bad)
                estimate = size * length / done
                if size > room or (done >= _ESTIMATED_AFTER * length and estimate > 1.5 * room):
                    snapshot.refusal = (
                        f"it takes about {size_text(estimate)}, and `memory_budget` leaves {size_text(room)}"
                    )
                elif 2 * len(snapshot.bad) > length:
                    snapshot.refusal = (
                        f"most of its samples cannot be read by number: {next(iter(snapshot.bad.values()))}"
                    )
                if snapshot.refusal:
                    warn(f"{name} is not cached and keeps streaming, as {snapshot.refusal}.")
                    return snapshot
                advance(chunk.count + len(chunk.bad))
            _join([chunk for chunk in chunks if chunk.count], snapshot)
        host.charge(size, snapshot)
        is_cheap = 2 * sum(chunk.is_cheap for chunk in chunks) > len(chunks)
        snapshot.gains_nothing = is_cheap and snapshot.stacked is None and self._base is None and length > _FEW_SAMPLES
        return snapshot


def _join(chunks: list[Chunk], snapshot: Snapshot) -> None:
    """Put the chunks into the snapshot: as arrays if all are stacked alike, and otherwise as single samples."""
    if not chunks or not chunks[0].form() or any(chunk.form() != chunks[0].form() for chunk in chunks):
        snapshot.samples = [sample for chunk in chunks for sample in chunk.single_samples()]
        return
    columns = zip(*([leaf for _, leaf, _ in leaves(chunk.stacked)] for chunk in chunks), strict=True)

    def joined(first: Rows | Texts) -> Rows | Texts:
        parts = next(columns)
        if isinstance(first, Texts):
            return Texts([item for part in parts for item in part.items])
        return replace(first, data=torch.cat([part.data for part in parts]))

    snapshot.stacked = mapped(chunks[0].stacked, joined)


def _convert_one(convert: Callable[[Any], Any], samples: list[Any]) -> Any:
    return convert(samples[0])


def _host_recipe(samples: list[Any], collate: Callable[[Any], Any], device: torch.device | None) -> Recipe:
    """The recipe that collates copies of single samples on the host.

    A `collate_fn` may draw, so it has to run on the loop's thread and in its turn.
    """
    column = Host(lambda rows: collate([own_copy(samples[row]) for row in rows.tolist()]))
    note = "The samples do not stack into arrays, or have a `collate_fn`, so their copies stay on the host."
    after = () if device in (None, CPU) else (functools.partial(send_objects, device=device),)
    table = Samples({"sample": column}, ("sample",), len(samples), notes=(note,))
    return Recipe(table, ("sample",), pack=operator.itemgetter(0), after=after, same_all_pass=False)  # type: ignore[arg-type]


def _pipeline_recipe(base: Recipe, snapshot: Snapshot) -> Recipe:
    """The recipe of a Pipeline over a Dataset, with the snapshot in place of that Dataset."""
    source, parts = base.samples, cast(DatasetReader, base.samples.reader).parts
    stacked, count = snapshot.stacked, snapshot.length - len(snapshot.bad)
    numbered = "index" in source.columns and all(part.name != "index" for part in parts)
    has_keypoints = any(part.kind == "keypoints" for part in parts)  # their column is no array
    alike = not has_keypoints and not (numbered and snapshot.bad)
    if stacked is not None and alike and all(isinstance(leaf, Rows | Texts) for leaf in stacked):
        columns = {
            part.name: _stacked_column(leaf, part.kind, source.columns[part.name].from_images)
            for part, leaf in zip(parts, stacked, strict=True)
        }
        kept = Samples({**source.columns, **columns}, source.fields, count, source.rows, source.classes)
        return replace(base, samples=kept, same_all_pass=True)
    rows = (row for row in range(snapshot.length) if row not in snapshot.bad)
    samples = dict(zip(rows, Chunk(count, snapshot.samples, stacked, {}, False).single_samples(), strict=True))
    return replace(base, samples=replace(source, reader=DatasetReader(samples, parts, in_workers=False)))


def _stacked_column(leaf: Rows | Texts, kind: Any, from_images: bool) -> Column:
    if isinstance(leaf, Texts):
        return Host(lambda rows: [leaf.items[row] for row in rows.tolist()])
    if kind == "value":
        return Array(leaf.data, never_changes=True)
    pixels = leaf.data[..., 0] if kind == "mask" else leaf.data.permute(0, 3, 1, 2)
    return Array(pixels, kind, never_changes=True, from_images=from_images)


@dataclass(frozen=True, eq=False)
class _WithBadRows(ColumnReader):
    """Reads a snapshot in which the `bad` samples are missing. Arrays in `inner` hold the others without gaps."""

    inner: Samples
    bad: Mapping[int, str]

    @functools.cached_property
    def _gaps(self) -> np.ndarray:
        return np.array(sorted(self.bad))

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        if failures := {place: self.bad[row] for place, row in enumerate(rows.tolist()) if row in self.bad}:
            return Fetched(failures=failures)
        return self.inner.fetch(rows if self.inner.reader else rows - np.searchsorted(self._gaps, rows), known)
