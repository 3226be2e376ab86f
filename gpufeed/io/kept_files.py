"""Remote files whose bytes stay in the cache folder, for later epochs, later runs and the other ranks."""

from __future__ import annotations

import os

import numpy as np

from gpufeed.errors import warn_once
from gpufeed.io.blobs import Blob, Blobs
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files, FilesThrough
from gpufeed.io.remote_files import OtherVersion


class KeptFiles(FilesThrough):
    """`cache` declares the data constant, so the server is asked for a file's version only once."""

    def __init__(self, files: Files) -> None:
        super().__init__(files)
        shared = os.path.commonprefix([files.holder(0), files.holder(len(files) - 1)])  # noqa: RUF071
        self._folder = shared.rpartition("/")[0]
        self._identities, self._asked = np.zeros(len(files), "V16"), np.zeros(len(files), bool)
        self._blobs = Blobs("files", digest(self._folder), f"files from {self._folder}")

    def identity(self, row: int) -> bytes | None:
        if not self._asked[row] and (found := self.inner.identity(row)):
            self._identities[row], self._asked[row] = found, True
        return self._identities[row].tobytes() if self._asked[row] else None

    def read(self, row: int) -> bytearray:
        key = self.identity(row)
        if (kept := self._blobs.get(key)) is not None:
            return bytearray(kept.data)
        data = self.inner.read(row)
        if key is None:
            warn_once(
                f"The server of {self._folder} gives neither an ETag nor a modification time, so a change would go "
                "unnoticed, and its files are not kept in the cache folder."
            )
        elif not isinstance(data, OtherVersion):
            self._blobs.add([Blob(key, np.frombuffer(data, np.uint8))])
        return data
