"""Files of any one kind in a folder per class, or in a list."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.progress import progress
from gpufeed.errors import ConfigError, DataError, warn
from gpufeed.io.files import Files, Strings
from gpufeed.io.formats import advice_on
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote_files import files_at
from gpufeed.sources.base import FileSource, Split, existing
from gpufeed.sources.kinds import FileKind
from gpufeed.sources.labels import labelled
from gpufeed.sources.listing.scan import entries, walk
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names


@dataclass(frozen=True)
class FolderSource(FileSource):
    """Base of the sources whose files are labelled by their subfolder, with torchvision's classes and order."""

    root: PathOrUrl | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    labels: SkipJsonSchema[Any] = None
    storage_options: StorageOptions = None
    path_keys = ("root",)

    def _check(self) -> None:
        if self.labels is not None and (isinstance(self.root, Location) or len(self.labels) != len(self.root)):
            raise ConfigError("`labels` needs a list of files of the same length as `root`.", key="labels")

    @property
    def _read_beside(self) -> tuple[str, ...]:
        """The extensions of further files that it reads."""
        return ()

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        root: Location
        if isinstance(self.root, Location):
            root = existing(self.root, "root", "folder")
            files, names, codes, notes = _scan(root, self._kind, self._read_beside)
            split = by_numbered_names(split, map(files.name, range(len(files))))
        else:
            root, notes = Path(), ()
            files, names, codes = _listed(self.root, self.labels, self.storage_options, self._kind)
        field, column = self._kind.field, self._column(files)
        if not names:
            return Samples({field: column}, (field,), len(files), split(len(files), None), notes=notes)
        return labelled(field, column, names, codes, fitted, split, lambda name: str(root / str(name)), notes)


def _scan(
    root: Location, kind: FileKind, beside: tuple[str, ...]
) -> tuple[Files, list[Any], np.ndarray, tuple[str, ...]]:
    """The files, the class folders, each file's folder by number, and what was left out."""
    folders, loose = entries(root)
    many = f"{kind.noun}s"
    names, counts, others = Strings(), [], 0
    walks = overlapped(lambda folder: list(walk(root / folder)), folders, root) if folders else [loose]
    with progress(f"Scanning {root}") as advance:
        for folder, found in zip(folders or [""], walks, strict=True):
            before = len(names)
            prefix = os.path.join(folder, "")
            for name in found:
                if kind.has(name):
                    names.append(prefix + name)
                elif not name.endswith(beside):
                    others += 1
                advance(1)
            counts.append(len(names) - before)
    stray = [name for name in loose if kind.has(name)] if folders else []
    if not len(names):
        if stray:
            return files_at(stray, root), [], np.empty(0), (f"The subfolders of {root} hold no {many}, so no labels.",)
        raise DataError(
            f"{root} holds no {many}. Put them in it, in a subfolder for each class.{advice_on(walk(root))}", key="root"
        )
    notes = []
    if stray:
        notes.append(f"{len(stray):,} {many} directly in {root}, such as {stray[0]}, have no class and are left out.")
    if empty := [folder for folder, count in zip(folders, counts, strict=False) if not count]:
        notes.append(f"The class folders {empty[:5]} in {root} hold no {many}, but each takes a label.")
    for note in notes:
        warn(note)
    if others:
        notes.append(f"{others:,} files without {kind.a_noun}'s extension are left out.")
    return files_at(names, root), list(folders), np.repeat(np.arange(len(counts)), counts), tuple(notes)


def _listed(
    files: list[Any], labels: Any, options: StorageOptions, kind: FileKind
) -> tuple[Files, list[Any], np.ndarray]:
    if not files:
        raise DataError("The list of files is empty.", key="root")
    if labels is None and isinstance(files[0], tuple | list):
        files, labels = [pair[0] for pair in files], [pair[1] for pair in files]
    try:
        paths = files_at(files, os.getcwd(), options)
    except TypeError as error:
        raise ConfigError(f"`root` must list paths: {error}. For arrays, use sources.Arrays.", key="root") from None
    if labels is None:
        return paths, [], np.empty(0)
    try:
        given = np.asarray(labels)
        given = np.array(given.tolist()) if given.dtype == object else given
    except ValueError:
        given = np.empty(0, object)
    if given.dtype.kind not in ("biuf" if given.ndim > 1 else "biufU"):
        raise ConfigError(
            "Each of the `labels` must be a name, a number, or as many numbers as the others. For lists of names, use "
            f"sources.{kind.field.title()}Table.",
            key="labels",
        )
    names, codes = np.unique(given, return_inverse=True)
    return paths, names.tolist(), codes.reshape(given.shape)
