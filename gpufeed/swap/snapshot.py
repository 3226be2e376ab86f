"""`cache=True` for a dataset whose own code has to run: read it once, and serve the copies from then on."""

from __future__ import annotations

import contextlib
import functools
import operator
import random
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data

from gpufeed import transforms
from gpufeed.base.devices import CPU
from gpufeed.base.nested import leaves, mapped, send_objects
from gpufeed.base.progress import progress
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.units import size_text
from gpufeed.errors import warn
from gpufeed.memory.holdings import Holding, Holdings, shared_budget
from gpufeed.planning.recipe import Recipe
from gpufeed.sources.columns import Array, Column, Host
from gpufeed.sources.dataset import DatasetFetcher
from gpufeed.sources.fetching import Fetched, Fetcher, Known, StockBatches
from gpufeed.sources.samples import Samples
from gpufeed.swap.assemble import assemble
from gpufeed.swap.copies import Chunk, Texts, own_copy, read_chunks
from gpufeed.swap.fallback import StockFallback
from gpufeed.swap.lists import listed
from gpufeed.swap.translate import library_of
from gpufeed.swap.values import Rows
from gpufeed.transforms.base import flatten

# The share of the samples after which their total size is estimated, so that a hopeless reading ends early.
_ESTIMATED_AFTER = 0.05


class Snapshot(Holding):
    """A dataset's readable samples, in order. It does not refer to the dataset, with which it is kept."""

    def __init__(self) -> None:
        super().__init__()
        self.stacked: Any = None
        self.samples: list[Any] = []
        self.bad: dict[int, str] = {}
        self.length = 0
        #: Why there is no copy after all.
        self.refusal: str | None = None


class Caching:
    """One loader's use of a snapshot. `base` is the recipe of a Pipeline over a Dataset, or None for any other."""

    def __init__(self, loader: data.DataLoader[Any], base: Recipe | None, holdings: Holdings) -> None:
        self._loader, self._base, self._holdings = loader, base, holdings
        source: Any = base and base.samples.fetcher
        self._dataset = cast(Any, source.prepared if base else loader.dataset)
        self._owner = self._dataset.dataset if base else self._dataset
        self._stacks = bool(base) or (loader.collate_fn is data.default_collate and loader.batch_sampler is not None)
        parts = self._dataset.parts if base else None
        self.key: Hashable = ("snapshot", id(self._owner), len(self._dataset), parts, self._stacks, holdings.limit)

    def find(self) -> Snapshot | None:
        return self._holdings.find(self.key)

    def take(self, device: torch.device | None) -> Snapshot:
        return self._holdings.get(self.key, lambda: self._read(device or CPU), self._owner)

    def recipe(self, snapshot: Snapshot, device: torch.device | None) -> Recipe:
        count = snapshot.length - len(snapshot.bad)
        if self._base is not None:
            recipe = _pipeline_recipe(self._base, snapshot)
        else:
            stock = StockBatches(self._owner, self._loader.collate_fn, self._loader.batch_sampler is not None)
            collate = stock.collate if stock.batched else functools.partial(_convert_one, stock.collate)
            if snapshot.stacked is not None:
                sample = mapped(snapshot.stacked, lambda leaf: listed(leaf.items) if isinstance(leaf, Texts) else leaf)
                recipe = assemble(sample, count, None)
            else:
                recipe = _host_recipe(snapshot.samples, collate, device)
            recipe = replace(recipe, fallback=StockFallback(stock, recipe))
        if snapshot.bad:
            samples = replace(recipe.samples, length=snapshot.length, fetcher=_Gapped(recipe.samples, snapshot.bad))
            recipe = replace(recipe, samples=samples, steady=False)
        return replace(recipe, owner=self._owner, copied=True)

    def _read(self, device: torch.device) -> Snapshot:
        snapshot, chunks, size, done = Snapshot(), [], 0, 0
        snapshot.length = length = len(self._dataset)
        host = self._holdings.budget(CPU) if device == CPU else shared_budget(CPU)
        room, name = min(host.left, self._holdings.budget(device).left), type(self._owner).__name__
        reading = contextlib.closing(read_chunks(self._dataset, self._loader, self._stacks))  # type: ignore[type-var]
        with (
            PrivateRandomness(),
            torch.inference_mode(False),
            progress(f"Caching {name}", length) as advance,
            reading as read,
        ):
            for chunk in read:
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
            drew = any(chunk.drew for chunk in chunks)
            _join([chunk for chunk in chunks if chunk.count], snapshot)
        host.charge(size, snapshot)
        if drew or _holds_generator(self._owner):
            warn(
                f"{name} draws random numbers, and cache=True freezes its first draws for all epochs. Remove `cache`, "
                "or give the random steps to Pipeline(dataset, transforms), which applies them after the cache."
            )
        return snapshot


def _holds_generator(dataset: Any) -> bool:
    """Whether it has a generator of its own, as an albumentations step with a chance has."""
    inner = (
        [dataset.dataset] if isinstance(dataset, data.Subset) else getattr(dataset, "__dict__", {}).get("datasets", ())
    )
    own = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
    found = getattr(dataset, "__dict__", {}).values()
    return any(isinstance(one, own) or _by_chance(one) for one in found) or any(map(_holds_generator, inner))


def _by_chance(step: Any) -> bool:
    if library_of(step) != "albumentations":
        return False
    drawn = 0 < getattr(step, "p", 1) < 1 or type(step).__name__.startswith(("Random", "OneOf"))
    return drawn or any(map(_by_chance, getattr(step, "transforms", ())))


def _join(chunks: list[Chunk], snapshot: Snapshot) -> None:
    if not chunks or not chunks[0].form() or any(chunk.form() != chunks[0].form() for chunk in chunks):
        snapshot.samples = [sample for chunk in chunks for sample in chunk.apart()]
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
    """It is not steady, because a `collate_fn` may draw, so it has to run on the loop's thread and in its turn."""
    column = Host(lambda rows: collate([own_copy(samples[row]) for row in rows.tolist()]))
    note = "The samples do not stack into arrays, or have a `collate_fn`, so their copies stay on the host."
    after = () if device in (None, CPU) else (functools.partial(send_objects, device=device),)
    table = Samples({"sample": column}, ("sample",), len(samples), notes=(note,))
    return Recipe(table, ("sample",), pack=operator.itemgetter(0), after=after, steady=False)  # type: ignore[arg-type]


def _pipeline_recipe(base: Recipe, snapshot: Snapshot) -> Recipe:
    source, parts = base.samples, cast(DatasetFetcher, base.samples.fetcher).parts
    stacked, count = snapshot.stacked, snapshot.length - len(snapshot.bad)
    numbered = "index" in source.columns and all(part.name != "index" for part in parts)
    # Arrays are resampled and greyed as tensors are, which is not what an uncached run does.
    steps = [step for group in base.groups for step in flatten(group.transforms)]
    alike = not any(map(_tells_pillow_from_tensors, steps)) and not (numbered and snapshot.bad)
    if stacked is not None and alike and all(isinstance(leaf, Rows | Texts) for leaf in stacked):
        columns = {part.name: _stacked_column(leaf, part.kind) for part, leaf in zip(parts, stacked, strict=True)}
        kept = Samples({**source.columns, **columns}, source.fields, count, source.rows, source.classes)
        return replace(base, samples=kept, steady=True)
    rows = (row for row in range(snapshot.length) if row not in snapshot.bad)
    samples = dict(zip(rows, Chunk(count, snapshot.samples, stacked, {}, False).apart(), strict=True))
    return replace(base, samples=replace(source, fetcher=DatasetFetcher(samples, parts, in_workers=False)))


def _tells_pillow_from_tensors(step: Any) -> bool:
    resizes = hasattr(step, "antialias") and step.interpolation.startswith("nearest")
    return resizes or isinstance(step, transforms.Grayscale | transforms.RandomGrayscale)


def _stacked_column(leaf: Rows | Texts, kind: Any) -> Column:
    if isinstance(leaf, Texts):
        return Host(lambda rows: [leaf.items[row] for row in rows.tolist()])
    if kind == "value":
        return Array(leaf.data, constant=True)
    return Array(leaf.data[..., 0] if kind == "mask" else leaf.data.permute(0, 3, 1, 2), kind, constant=True)


@dataclass(frozen=True, eq=False)
class _Gapped(Fetcher):
    """For samples of which the `bad` ones could not be read. Arrays in `inner` hold the others without gaps."""

    inner: Samples
    bad: Mapping[int, str]

    @functools.cached_property
    def _gaps(self) -> np.ndarray:
        return np.array(sorted(self.bad))

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        if failures := {place: self.bad[row] for place, row in enumerate(rows.tolist()) if row in self.bad}:
            return Fetched(failures=failures)
        return self.inner.fetch(rows if self.inner.fetcher else rows - np.searchsorted(self._gaps, rows), known)
