"""Images in a folder per class."""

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
from gpufeed.sources.base import ImageSource, Split, existing
from gpufeed.sources.labels import labelled
from gpufeed.sources.listing.scan import entries, is_image, walk
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names


@dataclass(frozen=True)
class ImageFolder(ImageSource):
    """Images labelled by their subfolder, with torchvision's classes and order.

    Args:
        root: The folder. In Python also a list of files, or of (file, label) pairs.
        labels: For a list of files, each one's name, number or row of numbers.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    root: PathOrUrl | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    labels: SkipJsonSchema[Any] = None
    storage_options: StorageOptions = None
    path_keys = ("root",)

    def _check(self) -> None:
        if self.labels is not None and (isinstance(self.root, Location) or len(self.labels) != len(self.root)):
            raise ConfigError("`labels` needs a list of files of the same length as `root`.", key="labels")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        root: Location
        if isinstance(self.root, Location):
            root = existing(self.root, "root", "folder")
            files, names, codes, notes = _scan(root)
            split = by_numbered_names(split, map(files.name, range(len(files))))
        else:
            root, notes = Path(), ()
            files, names, codes = _listed(self.root, self.labels, self.storage_options)
        images = self._images(files)
        if not names:
            return Samples({"image": images}, ("image",), len(files), split(len(files), None), notes=notes)
        return labelled(images, names, codes, fitted, split, lambda name: str(root / str(name)), notes)


def _scan(root: Location) -> tuple[Files, list[Any], np.ndarray, tuple[str, ...]]:
    """The files, the class folders, each file's folder by number, and what was left out."""
    folders, loose = entries(root)
    names, counts, others = Strings(), [], 0
    walks = overlapped(lambda folder: list(walk(root / folder)), folders, root) if folders else [loose]
    with progress(f"Scanning {root}") as advance:
        for folder, found in zip(folders or [""], walks, strict=True):
            before = len(names)
            prefix = os.path.join(folder, "")
            for name in found:
                if is_image(name):
                    names.append(prefix + name)
                else:
                    others += 1
                advance(1)
            counts.append(len(names) - before)
    stray = [name for name in loose if is_image(name)] if folders else []
    if not len(names):
        if stray:
            return files_at(stray, root), [], np.empty(0), (f"The subfolders of {root} hold no images, so no labels.",)
        raise DataError(
            f"{root} holds no images. Put them in it, in a subfolder for each class.{advice_on(walk(root))}", key="root"
        )
    notes = []
    if stray:
        notes.append(f"{len(stray):,} images directly in {root}, such as {stray[0]}, have no class and are left out.")
    if empty := [folder for folder, count in zip(folders, counts, strict=False) if not count]:
        notes.append(f"The class folders {empty[:5]} in {root} hold no images, but each takes a label.")
    for note in notes:
        warn(note)
    if others:
        notes.append(f"{others:,} files without an image's extension are left out.")
    return files_at(names, root), list(folders), np.repeat(np.arange(len(counts)), counts), tuple(notes)


def _listed(files: list[Any], labels: Any, options: StorageOptions) -> tuple[Files, list[Any], np.ndarray]:
    if not files:
        raise DataError("The list of files is empty.", key="root")
    if labels is None and isinstance(files[0], tuple | list):
        files, labels = [pair[0] for pair in files], [pair[1] for pair in files]
    try:
        paths = files_at(files, os.getcwd(), options)
    except TypeError as error:
        raise ConfigError(f"`root` must list paths: {error}. For pixels, use sources.Arrays.", key="root") from None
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
            "sources.ImageTable.",
            key="labels",
        )
    names, codes = np.unique(given, return_inverse=True)
    return paths, names.tolist(), codes.reshape(given.shape)
