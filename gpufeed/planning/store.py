"""The part of a plan that says what is kept on the device, and what preparing it gives."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.columns import Array, Column, Loading
from gpufeed.columns.uploads import Upload, upload_key
from gpufeed.memory.cache import SampleCache
from gpufeed.memory.disk import DiskCache, DiskEntry
from gpufeed.memory.holdings import Holdings
from gpufeed.sources.samples import Samples


class Share(NamedTuple):
    """The samples that one rank keeps for all epochs, and how many they are."""

    rank: int
    world: int
    samples: int


@dataclass(frozen=True, eq=False)
class Stored:
    """The uploads and caches that a pass finds on the device, once its `Store` has been prepared."""

    uploads: Mapping[Column, torch.Tensor] = field(default_factory=dict)
    caches: Mapping[str, SampleCache] = field(default_factory=dict)

    def loading(self, shared: Loading, name: str, column: Column) -> Loading:
        """What a field loads with: all that the plan has, and its own cache or upload."""
        cache, upload = self.caches.get(name), self.uploads.get(column)
        return shared if cache is None and upload is None else replace(shared, cache=cache, upload=upload)

    def lacks(self, name: str, rows: np.ndarray) -> np.ndarray:
        """For which of these rows the field's file may have to be read."""
        if (cache := self.caches.get(name)) is None:
            return np.ones(len(rows), bool)
        return ~(cache.holds(rows) | (cache.disk is not None and cache.disk.seen_on_disk(rows)))

    def disk(self, name: str) -> DiskCache | None:
        return self.caches[name].disk if name in self.caches else None


@dataclass(frozen=True, eq=False)
class Store:
    """Says what a plan keeps on the device and on disk. By default that is nothing, and arrays are read in place."""

    #: Whether arrays are gathered on the device, and those that have to be copied there first.
    resident: bool = False
    uploads: tuple[Array, ...] = ()
    #: For each field whose decoded pictures are kept, a key that is equal wherever they would be.
    caches: Mapping[str, Hashable] = field(default_factory=dict)
    #: The user has declared the data constant.
    declared_constant: bool = False
    #: Whether the uploads have to stay as they were when the pass began, whatever other passes copy meanwhile.
    as_of_start: bool = False
    share: Share | None = None
    #: For each cached field that is kept on disk too, its entry there.
    on_disk: Mapping[str, DiskEntry] = field(default_factory=dict)
    #: If a dataset's own code gets what it opens from a cache, what `explain()` says of that.
    keeps_opened: str = ""

    def of(self, share: Share) -> Store:
        """The store for one share. Its caches are its own, as one that is sized for all would leave no room."""
        return replace(self, caches={name: (key, share) for name, key in self.caches.items()}, share=share)

    def also_in(self, entries: Mapping[str, DiskEntry]) -> Store:
        """The store that keeps these fields on disk too. A cache that another loader has filled would write nothing."""
        caches = {name: (key, entries[name].path) if name in entries else key for name, key in self.caches.items()}
        return replace(self, caches=caches, on_disk=entries)

    def count(self, samples: Samples) -> int:
        """How many samples its caches will be asked for."""
        return len(samples) if self.share is None else min(self.share.samples, len(samples))

    def keys(self, device: torch.device) -> set[Hashable]:
        return {*self.caches.values(), *(upload_key(column, device) for column in self.uploads)}

    def prepare(self, samples: Samples, owner: object, device: torch.device, holdings: Holdings) -> Stored:
        """Upload the arrays, and find or make the caches.

        Data that its user can still reach is copied again for each pass, as no flag of torch's proves it unchanged.
        """
        uploads: dict[Column, Upload] = {}
        for column in self.uploads:
            lasting = column.never_changes or self.declared_constant
            allocate = functools.partial(Upload, column, device, holdings.budget(device))
            with torch.inference_mode(False):
                make = functools.partial(devices.with_memory, allocate, device)
                upload = holdings.get(upload_key(column, device), make, owner if lasting else None)
                if not (lasting and upload.is_current):
                    upload = upload if upload.needed_by() is None else make()
                    devices.with_memory(upload.fill, device)
            uploads[column] = upload

        def cache(name: str) -> SampleCache:
            disk = DiskCache(self.on_disk[name], samples.length) if name in self.on_disk else None
            return SampleCache(samples.length, self.count(samples), device, holdings.budget(device), disk)

        caches = {name: holdings.get(key, functools.partial(cache, name), owner) for name, key in self.caches.items()}
        stored = Stored({column: upload.tensor for column, upload in uploads.items()}, caches)
        for upload in uploads.values() if self.as_of_start else ():
            upload.needed_by = weakref.ref(stored)
        return stored
