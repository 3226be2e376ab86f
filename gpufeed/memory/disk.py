"""Keep decoded samples in the cache folder, where later runs and the other ranks of a machine find them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from gpufeed.base.rng import derive
from gpufeed.base.workspace import Workspace
from gpufeed.errors import DataError, Unreachable, warn
from gpufeed.io.blobs import RECORD, Blob, Blobs, blobs_path
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files
from gpufeed.memory.packed import DTYPES, Packed

KIND = "pixels"
#: The meaning of a record's numbers: the place of its dtype in DTYPES, and then those that its column has given.
FORMAT = 2
#: How many files a thread looks at, or reads, in one go.
_RUN = 16


class DiskEntry(NamedTuple):
    """Names the entry of the cache folder that holds a field's pixels.

    The key is a hash of all that decides those pixels, except the files themselves.
    """

    key: bytes
    about: str

    @property
    def path(self) -> Path:
        return blobs_path(KIND, self.key)


class DiskCache:
    """Reads and writes one field's decoded samples on disk. Any thread may call it.

    A sample is stored under its file's identity, which is a hash that changes whenever the file does.
    """

    def __init__(self, entry: DiskEntry, rows: int) -> None:
        self._blobs = Blobs(KIND, entry.key, entry.about)
        #: By row, the identity under which a sample is on disk. The data is constant, so its file is looked at once.
        self._known = np.zeros(rows, "V16")
        self._has_warned = False

    def find(
        self, files: Files, rows: np.ndarray, keys: np.ndarray, workspace: Workspace
    ) -> tuple[np.ndarray, dict[int, bytes | None]]:
        """Look up samples on disk.

        Returns each one's record, whose size is 0 if it is not there, and by place the identities that had to be worked
        out.
        """
        records, found = self._blobs.find(self._known[keys].tolist())
        places = np.flatnonzero(~found)
        if identities := identify(files, rows[places], workspace):
            records[places], found[places] = self._blobs.find(identities)
            self._remember(keys[places], identities, found[places])
        records["size"] *= found
        return records, dict(zip(places.tolist(), identities, strict=True))

    @property
    def has_room(self) -> bool:
        return self._blobs.has_room

    def seen_on_disk(self, keys: np.ndarray) -> np.ndarray:
        """Which of these rows have been seen on disk. It touches no file."""
        return self._known[keys] != np.zeros((), "V16")

    def holds(self, files: Files, row: int) -> bool:
        return bool(self._blobs.find([_identity(files, row)])[1][0])

    def _remember(self, keys: np.ndarray, identities: Sequence[bytes | None], on_disk: np.ndarray) -> None:
        self._known[keys[on_disk]] = np.array([*itertools.compress(identities, on_disk.tolist())], "V16")

    def load(self, records: np.ndarray, workspace: Workspace) -> tuple[list[tuple[np.ndarray, Packed]], np.ndarray]:
        """Read samples from disk onto the device.

        Returns their places and values for each dtype. If some are damaged, it returns only the places of those.
        """
        loaded, kinds = [], records["numbers"][:, 0]
        for kind in set(kinds.tolist()):
            places, dtype = (kinds == kind).nonzero()[0], DTYPES[kind]
            own = records[places]
            buffer, whole = self._read(own, workspace)
            if not whole.all():
                return [], places[~whole]
            lengths, numbers = own["size"].astype(np.int64) // dtype.itemsize, own["numbers"][:, 1:].astype(np.int64)
            loaded.append((places, Packed.in_order(workspace.send(buffer).view(dtype), lengths, numbers)))
        return loaded, np.empty(0, np.int64)

    def _read(self, records: np.ndarray, workspace: Workspace) -> tuple[torch.Tensor, np.ndarray]:
        """Read the records into one buffer on the host. Returns it, and which of them passed their checksum."""
        starts = [0, *itertools.accumulate(records["size"].tolist())]
        buffer = workspace.staging(starts[-1], torch.uint8)
        values = buffer.numpy()

        def read(run: slice) -> list[bool]:
            return self._blobs.read(records[run], values[starts[run.start] : starts[run.stop]])

        return buffer, np.concatenate(workspace.map(read, _runs(len(records))))

    def keep(
        self,
        files: Files,
        rows: np.ndarray,
        keys: np.ndarray,
        identities: Sequence[bytes | None],
        samples: Packed,
    ) -> np.ndarray:
        """Write the `samples`, whose `identities` date from before they were read. Gives which are on disk."""
        if None in identities and not self._has_warned:
            self._has_warned = True
            warn(unidentified(files.name(int(rows[identities.index(None)]))))
        if not (self._blobs.has_room and any(identities)):
            return np.zeros(len(rows), bool)
        values, itemsize = samples.buffers[0].view(torch.uint8).cpu().numpy(), samples.dtype.itemsize
        starts, sizes = (samples.offsets * itemsize).tolist(), (samples.lengths * itemsize).tolist()
        kind = DTYPES.index(samples.dtype)
        each = zip(identities, rows.tolist(), starts, sizes, samples.numbers.tolist(), strict=True)
        self._blobs.add(
            [
                Blob(identity, values[start : start + size], (kind, *numbers), _slot(files, row))
                for identity, row, start, size, numbers in each
                if identity and not files.gave_other_version(row)
            ]
        )
        _, on_disk = self._blobs.find(identities)
        self._remember(keys, identities, on_disk)
        return on_disk

    def can_take(self, size: int, parts: int) -> bool:
        """Whether a long sample fits. It is kept in parts, so that each can be read alone, and `keep` then lists it."""
        return self._blobs.can_take(size + parts * RECORD.itemsize)

    def keep_parts(self, files: Files, row: int, identity: bytes, first: int, values: np.ndarray) -> bool:
        """Write the rows of uint8 `values` as a sample's parts, numbered from `first`. Gives whether they are there."""
        numbers, slot = range(first, first + len(values)), _slot(files, row)
        keys = [digest(identity, number) for number in numbers]
        self._blobs.add([Blob(keys[at], values[at], slot=derive(slot, number)) for at, number in enumerate(numbers)])
        return bool(self._blobs.find(keys)[1].all())

    def load_parts(self, key: int, numbers: np.ndarray, out: np.ndarray) -> bool:
        """Read some parts of a sample that has been found, one after another. Gives whether they are all whole."""
        identity = self._known[key].tobytes()
        records, found = self._blobs.find([digest(identity, number) for number in numbers.tolist()])
        return bool(found.all() and records["size"].sum() == len(out)) and all(self._blobs.read(records, out))

    def check_parts(self, key: int, count: int) -> None:
        """Read all parts of a sample, so that `keep_parts` replaces each that is damaged."""
        for number in range(count):
            self._blobs.get(digest(self._known[key].tobytes(), number))


def identify(files: Files, rows: np.ndarray, workspace: Workspace) -> list[bytes | None]:
    """Work out the identity of each row's file, on several threads. It is None for a file that has none."""

    def each(run: slice) -> list[bytes | None]:
        return [_identity(files, row) for row in rows[run].tolist()]

    return list(itertools.chain.from_iterable(workspace.map(each, _runs(len(rows))))) if len(rows) else []


def unidentified(name: str) -> str:
    """The warning for a file that has no identity."""
    return (
        f"{name} is not kept on disk, as it has no size and version by which a later run could tell that it is "
        "unchanged. Such samples are cached as with cache=True."
    )


def _identity(files: Files, row: int) -> bytes | None:
    try:
        return files.identity(row)
    except Unreachable:  # each further file would be waited for as long
        raise
    except DataError:  # reading it says what is wrong, where `on_error` applies
        return None


def _slot(files: Files, row: int) -> int:
    """A number that is the same for each version of a file, so that a new version replaces the old.

    It includes the row, as names may repeat in a tar file.
    """
    return xxhash.xxh3_64_intdigest(files.name(row).encode("utf-8", "surrogatepass"), row)


def _runs(count: int) -> list[slice]:
    return [slice(start, min(start + _RUN, count)) for start in range(0, count, _RUN)]
