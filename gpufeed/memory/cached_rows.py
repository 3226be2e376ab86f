"""Look up one batch in a field's cache, first on the device and then on disk, and add what was missing."""

from __future__ import annotations

import numpy as np

from gpufeed.base.workspace import Workspace
from gpufeed.io.files import Files
from gpufeed.memory.cache import SampleCache
from gpufeed.memory.disk import identify
from gpufeed.memory.packed import Packed


class CachedRows:
    """Finds what a cache has of some samples. `rows` are their rows in `files`, and `keys` those in the whole source.

    Attributes:
        count: How many of the leading samples it covers. That is all, unless more than one piece lies on disk.
        found: The cached ones, on the device: for each dtype and origin, their places and their values.
        missing: The places of the others, which the column has to read.
    """

    def __init__(self, cache: SampleCache, files: Files, rows: np.ndarray, keys: np.ndarray, workspace: Workspace):
        self._cache, self._files, self._rows, self._keys = cache, files, rows, keys
        self._identities: dict[int, bytes | None] = {}
        self.count = len(rows)
        self.found, self.missing = cache.find(keys)
        if cache.disk is not None and len(self.missing):
            self._load_from_disk(workspace)

    def keep(self, places: np.ndarray, samples: Packed, to_disk: bool = True) -> None:
        """Keep samples that were missing, as far as there is room. Without `to_disk`, only on the device."""
        rows, keys, on_disk = self._rows[places], self._keys[places], np.zeros(len(places), bool)
        if self._cache.disk is not None and to_disk:
            identities = [self._identities[place] for place in places.tolist()]
            on_disk = self._cache.disk.keep(self._files, rows, keys, identities, samples)
        self._cache.store(keys, samples, on_disk)

    def _load_from_disk(self, workspace: Workspace) -> None:
        """Load the missing samples that the disk has, up to one piece, and keep them on the device too."""
        disk, places = self._cache.disk, self.missing
        assert disk is not None
        records, identities = disk.find(self._files, self._rows[places], self._keys[places], workspace)
        self._identities = {int(places[at]): identity for at, identity in identities.items()}
        fitting = int(records["size"].cumsum().searchsorted(workspace.piece_bytes)) + 1
        if fitting < len(places):
            self.count, places, records = int(places[fitting]), places[:fitting], records[:fitting]
            self.found = within(self.found, slice(0, self.count))
        on_disk = records["size"] > 0
        while True:
            loaded, lost = disk.load(records[on_disk], workspace)
            if not len(lost):
                break
            lost = on_disk.nonzero()[0][lost]  # they are damaged or gone, and count as missing
            on_disk[lost] = False
            renewed = identify(self._files, self._rows[places[lost]], workspace)
            self._identities.update(zip(places[lost].tolist(), renewed, strict=True))
        for among, samples in loaded:
            own = places[on_disk][among]
            self.found.append((own, samples))
            self._cache.store(self._keys[own], samples, np.ones(len(own), bool))
        self.missing = places[~on_disk]


def within(found: list[tuple[np.ndarray, Packed]], part: slice) -> list[tuple[np.ndarray, Packed]]:
    """Those of the `found` samples that lie in a part of the batch, with their places in that part."""
    inside = []
    for places, samples in found:
        own = slice(*places.searchsorted([part.start, part.stop]).tolist())
        if own.start < own.stop:
            inside.append((places[own] - part.start, samples.take(own)))
    return inside
