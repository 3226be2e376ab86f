"""What the `resident`, `torch` and `dali` engines share: a plan, threads and the cache."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from gpufeed.backends.torch import Pixels
from gpufeed.backends.torch.pixels import apart, together
from gpufeed.base.devices import CPU
from gpufeed.base.threads import ThreadPool
from gpufeed.errors import GpufeedError, UnreadableSamples
from gpufeed.memory.cache import PictureCache
from gpufeed.memory.holdings import Holdings
from gpufeed.planning.recipe import Recipe
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.primitives.fusion import fuse
from gpufeed.runtime.executor import Canvas, Executor, Input, is_large
from gpufeed.sources.columns import ImageFiles, MaskFiles, PictureColumn

T = TypeVar("T")
R = TypeVar("R")


class EngineFailed(GpufeedError):
    """An engine cannot do the job on this machine after all."""


@dataclass(frozen=True)
class Setup:
    """How an engine runs. An executor serves one pass after another as long as this stays the same."""

    engine: str
    device: torch.device
    #: 0 means that batches are made on the loop's thread, when it asks for them.
    threads: int
    #: Batches that are made at once, as one block.
    block: int = 1
    cache: bool = False
    pin: bool = False
    #: Called with the reason when the engine fails in mid-pass. It raises unless another may take over.
    give_up: Callable[[str], None] = field(default=print, compare=False, repr=False)


def cache_keys(recipe: Recipe, device: torch.device, holdings: Holdings) -> dict[str, Hashable]:
    """For each field that can be cached, a key that is equal wherever the cached pixels would be."""
    return {
        name: ("cache", device, id(recipe.owner), recipe.samples.length, name, column.decoding, steps, holdings.limit)
        for group in recipe.groups
        for steps in [repr(group.transforms[: group.fixed])]
        for name in group.pixels
        if isinstance(column := recipe.columns[name], ImageFiles | MaskFiles)
    }


class EngineExecutor(Executor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup.device)
        self.setup = setup
        self.threads = ThreadPool(setup.threads, "work") if setup.threads else None
        if self.threads:
            self.cpu_piece = 320_000  # as floats, this fits the cache of the one core that works on it
        self._caches: Mapping[str, PictureCache] = {}

    def bind(self, recipe: Recipe, holdings: Holdings) -> set[Hashable]:
        """Get ready for a pass, and return the keys of the holdings that it uses."""
        keys = cache_keys(recipe, self.device, holdings) if self.setup.cache else {}

        def make() -> PictureCache:
            return PictureCache(recipe.samples.length, len(recipe.samples), self.device, holdings.budget(self.device))

        self._caches = {name: holdings.get(key, make, recipe.owner) for name, key in keys.items()}
        return set(keys.values())

    def close(self) -> None:
        super().close()
        self._caches = {}

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        return self.threads.map(function, items) if self.threads else super().map(function, items)

    def picture_input(self, field: str, column: PictureColumn, rows: np.ndarray, keys: np.ndarray) -> Input:
        cache = self._caches.get(field)
        if cache is None:
            return super().picture_input(field, column, rows, keys)
        entries, cached = cache.lookup(keys)
        missing = np.flatnonzero(~cached)
        pictures = self.each_sample(lambda place: column.read(int(rows[place])), missing.tolist())
        sizes = entries["original"].astype(np.int64)
        sizes[missing] = np.reshape([(picture.height, picture.width) for picture in pictures], (-1, 2))

        def render(fixed: list[Primitive], rest: list[Primitive], canvas: Canvas) -> Pixels:
            volumes, fresh = entries["shape"].astype(np.int64).prod(axis=1), {}
            if pictures:
                try:
                    made = self.pictures(pictures, column.decoding, fuse(step.take(missing) for step in fixed), None)
                except UnreadableSamples as error:
                    raise error.among(missing.tolist()) from None
                cache.store(keys[missing], sizes[missing], apart(made), _wants_interleaved(rest, self.device))
                fresh = dict(zip(missing.tolist(), apart(made), strict=True))
                volumes[missing] = [image.numel() for image in fresh.values()]

            def load(part: slice) -> Pixels:
                if not fresh or cached[part].all():
                    return cache.gather(entries[part])
                views = iter(cache.views(entries[part][cached[part]]))
                return together([next(views) if cached[place] else fresh[place] for place in range(len(keys))[part]])

            on_host: dict[int, np.ndarray] = {}
            if self.device == CPU and is_large(volumes):
                on_host.update(zip(np.flatnonzero(cached).tolist(), cache.host_views(entries[cached]), strict=True))
                on_host.update((place, image.numpy()) for place, image in fresh.items())
            return self.compute(load, volumes, fuse(rest), canvas, load_one=on_host.get if on_host else None)

        files = column.files  # type: ignore[union-attr]
        geometry = Geometry(
            sizes, column.decoding.channels, True, from_files=True, name=lambda at: files.name(rows[at])
        )
        return Input(geometry, render)


def _wants_interleaved(steps: list[Primitive], device: torch.device) -> bool:
    """A CPU resizes interleaved channels three times faster, but turning them into planes costs as much as that."""
    resizes = device == CPU and any(isinstance(step, Window) and step.interpolates for step in steps)
    return resizes or (isinstance(steps[-1], Convert) and steps[-1].channels_last)
