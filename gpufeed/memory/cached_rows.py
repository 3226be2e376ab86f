"""One batch's dealings with a field's cache: on the device first, then on disk."""

from __future__ import annotations

import numpy as np

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.io.blobs import RECORD
from gpufeed.io.files import Files
from gpufeed.memory.cache import PictureCache
from gpufeed.memory.disk import Loaded, identify


class CachedRows:
    """`rows` are the samples' rows in `files`, and `keys` those in the whole source.

    A batch is worked through in pieces. `begin` names the piece, to which the places of all later calls belong.
    """

    def __init__(self, cache: PictureCache, files: Files, rows: np.ndarray, keys: np.ndarray, workspace: Workspace):
        self._cache, self._files, self._rows, self._keys, self._workspace = cache, files, rows, keys, workspace
        self._entries, held = cache.lookup(keys)
        self._part, self._loaded = slice(0, len(rows)), list[Loaded]()
        #: Which samples have to be read and decoded, and how many bytes each of the others takes to come from disk.
        self.missing, self.on_disk = ~held, np.zeros(len(rows), np.int64)
        if cache.disk is not None and len(places := np.flatnonzero(self.missing)):
            self._records = np.zeros(len(rows), RECORD)
            self._records[places], identities = cache.disk.find(files, rows[places], keys[places], workspace)
            self._identities = {int(places[at]): identity for at, identity in identities.items()}
            self.on_disk[:] = self._records["size"]
            self.missing &= self.on_disk == 0

    def begin(self, part: slice) -> bool:
        """Bring the piece's pictures from disk. False if more turn out to be `missing`, and it has to begin again."""
        self._part, self._loaded = part, []
        if self._cache.disk is None or not len(places := np.flatnonzero(self.on_disk[part])):
            return True
        loaded, lost = self._cache.disk.load(self._records[part][places], self._workspace)
        if len(lost := places[lost] + part.start):
            self.missing[lost], self.on_disk[lost] = True, 0
            identities = identify(self._files, self._rows[lost], self._workspace)
            self._identities.update(zip(lost.tolist(), identities, strict=True))
        for one in loaded:
            self._loaded.append(one._replace(places=(own := places[one.places])))
            self._entries["original"][part][own] = one.originals
            self._cache.store(self._keys[part][own], one.originals, one.images, np.ones(len(own), bool))
        return not len(lost)

    @property
    def originals(self) -> np.ndarray:
        """The (N, 2) sizes of the files, for those that are not missing."""
        return self._entries["original"][self._part].astype(np.int64)

    def images(self) -> list[tuple[np.ndarray, ImageBatch]]:
        """All that are not missing, in batches of one dtype, each with its images' places."""
        return [*self._cache.images(self._entries[self._part]), *((one.places, one.images) for one in self._loaded)]

    def keep(self, places: np.ndarray, originals: np.ndarray, images: ImageBatch) -> None:
        """Keep the packed `images`, which were missing, as far as there is room."""
        places = places + self._part.start
        rows, keys, on_disk = self._rows[places], self._keys[places], np.zeros(len(places), bool)
        if self._cache.disk is not None:
            identities = [self._identities[place] for place in places.tolist()]
            on_disk = self._cache.disk.keep(self._files, rows, keys, identities, originals, images)
        self._cache.store(keys, originals, images, on_disk)
