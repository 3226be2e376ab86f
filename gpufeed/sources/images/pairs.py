"""Images that each have a picture as their target, as for super-resolution, denoising and translation."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pydantic.json_schema import SkipJsonSchema

from gpufeed.base.workspace import Workspace
from gpufeed.columns import ImageFiles, Loading, Selection
from gpufeed.errors import ConfigError, DataError, Unreachable, warn
from gpufeed.io.file_batch import FileBatch
from gpufeed.io.files import Files, FilesThrough
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions, is_inside
from gpufeed.io.one_file import Judge
from gpufeed.io.remote_files import files_at
from gpufeed.sources.base import ImageSource, Split
from gpufeed.sources.listing.pairing import ByStem, find_files, stem
from gpufeed.sources.listing.scan import is_image
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import by_numbered_names

#: So many pairs are measured to find the multiple, which a few odd ones among them do not change.
_PROBES = 9


@dataclass(frozen=True)
class ImagePairs(ImageSource):
    """Images, each with the target picture that has the same stem. One may be a whole multiple of the other in size.

    The multiple is the most common one among nine pairs, which are measured when the pipeline opens. A pair with other
    sizes, or a picture without its partner, is a DataError for that sample, which `on_error` covers. With a suffix,
    images and targets may share one folder.

    Args:
        root: The folder of images. In Python also a list of files.
        targets: The folder of targets. In Python also a list of files, paired with `root` by position.
        suffix: What a target's stem ends in and its image's does not, such as `_clean`.
        image_suffix: What an image's stem ends in and its target's does not, such as `x4`.
        mode: `rgb`, or `gray` to decode to one channel.
        exif: Whether to apply the EXIF orientation.
        max_pixels: The most pixels that an image may have.
        draft: Whether a large JPEG may be decoded at a reduced scale that keeps twice the size of its result.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    root: PathOrUrl | SkipJsonSchema[list[Any]]
    targets: PathOrUrl | SkipJsonSchema[list[Any]]
    _: KW_ONLY
    suffix: str = ""
    image_suffix: str = ""
    storage_options: StorageOptions = None
    path_keys = ("root", "targets")

    def _check(self) -> None:
        if isinstance(self.targets, list) and (isinstance(self.root, Location) or len(self.root) != len(self.targets)):
            raise ConfigError("A list of `targets` needs a list of images of the same length as `root`.", key="targets")

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        images = _Side(*find_files(self.root, "root", is_image, "images"), self.image_suffix, "image")
        targets = _Side(*find_files(self.targets, "targets", is_image, "images"), self.suffix, "target")
        if isinstance(self.targets, Location):
            files, notes = _paired(images, targets, isinstance(self.root, Location))
        else:
            files, notes = [files_at(side.names, side.folder) for side in (images, targets)], []
        columns, count = [self._column(one) for one in files], len(files[0])
        image, target = (
            PairedFiles(one.files, one.decoding, scale) for one, scale in zip(columns, _scales(*columns), strict=True)
        )
        if image.scale != target.scale:
            larger, scale = ("images", image.scale) if image.scale > 1 else ("targets", target.scale)
            notes.append(
                f"The {larger} have {scale} times the sides. Steps count in the pixels of the smaller picture."
            )
        if isinstance(self.root, Location):
            split = by_numbered_names(split, map(files[0].name, range(count)))
        both = {"image": image, "target": replace(target, is_target=True)}
        return Samples(both, tuple(both), count, split(count, None), notes=tuple(notes))


@dataclass(frozen=True, eq=False)
class PairedFiles(ImageFiles):
    """The pictures on one side of the pairs."""

    scale: int = 1
    is_target: bool = False

    @property
    def role(self) -> str:
        return "target" if self.is_target else "image"


def multiples(first: Sequence[int], second: Sequence[int]) -> tuple[int, int] | None:
    """How many times each of two sizes is the smaller one, if both are whole numbers."""
    scales = max(first[0] // second[0], 1), max(second[0] // first[0], 1)
    return scales if [side * scales[1] for side in first] == [side * scales[0] for side in second] else None


class _Side(NamedTuple):
    folder: Location
    names: list[str]
    suffix: str
    #: What messages call one of its pictures.
    title: str

    def without(self, other: _Side) -> _Side:
        """Only its own pictures, where the `other` side lies in the same folder or in one inside it."""
        names = [name for name in self.names if stem(name).endswith(self.suffix)]
        if self.folder == other.folder and len(other.suffix) > len(self.suffix):
            names = [name for name in names if not stem(name).endswith(other.suffix)]
        elif self.folder != other.folder and is_inside(other.folder, self.folder):
            names = [name for name in names if not is_inside(self.folder / name, other.folder)]
        if not names:
            ending = f" whose stem ends in {self.suffix!r}" * bool(self.suffix)
            raise DataError(f"{self.folder} holds no {self.title}{ending}. Check the two folders and their suffixes.")
        return self._replace(names=names)

    def stem_for(self, name: str, other: _Side) -> str:
        """That of the partner of its picture `name`."""
        return stem(name).removesuffix(self.suffix) + other.suffix

    def lacks(self, name: str, other: _Side, fix: str = "Add it, or remove the picture.") -> str:
        cause = f"nothing in {other.folder} has the stem {os.path.basename(self.stem_for(name, other))!r}"
        return f"{self.folder / name}: it has no {other.title}, as {cause}. {fix}"


def _paired(images: _Side, targets: _Side, whole_folder: bool) -> tuple[list[Files], list[str]]:
    """The files of both sides, row by row, and notes. A picture without its partner is a sample that cannot be read."""
    if whole_folder:
        if images.folder == targets.folder and images.suffix == targets.suffix:
            raise ConfigError(
                f"Images and targets are both in {images.folder}. Tell them apart with `suffix` or `image_suffix`.",
                key="targets",
            )
        images, targets = images.without(targets), targets.without(images)
    wanted = [images.stem_for(name, targets) for name in images.names]
    index = ByStem(targets.folder, targets.names, wanted)
    found = [index.find(one, images.folder / name) for one, name in zip(wanted, images.names, strict=True)]
    if not any(found):
        fix = f"If it is {targets.names[0]}, give what the stems do not share as `suffix` and `image_suffix`."
        raise DataError(images.lacks(images.names[0], targets, fix))
    spare = sorted(set(targets.names).difference(found)) if whole_folder else []
    no_target = {row: images.lacks(images.names[row], targets) for row, name in enumerate(found) if name is None}
    no_image = {row: targets.lacks(name, images) for row, name in enumerate(spare, len(found))}
    sides = (
        (files_at([*images.names, *spare], images.folder), no_image),
        (
            files_at(
                [*(name or image for name, image in zip(found, images.names, strict=True)), *spare], targets.folder
            ),
            no_target,
        ),
    )
    notes = []
    if alone := [*no_target.values(), *no_image.values()]:
        notes.append(f"{len(alone):,} pictures have no partner, which is an error unless `on_error` is set. {alone[0]}")
        warn(notes[-1])
    return [_WithGaps(files, gaps) if gaps else files for files, gaps in sides], notes


class _WithGaps(FilesThrough):
    """Files of which some are known to be missing, each with the message that says so."""

    def __init__(self, inner: Files, gaps: Mapping[int, str]) -> None:
        super().__init__(inner)
        self._gaps = gaps

    def read(self, row: int) -> bytearray:
        self._require(row)
        return self.inner.read(row)

    def read_judged(self, row: int, judge: Judge) -> bytearray:
        self._require(row)
        return self.inner.read_judged(row, judge)

    def read_together(self, rows: np.ndarray, places: np.ndarray, batch: FileBatch, workspace: Workspace) -> None:
        if (there := np.array([row not in self._gaps for row in rows.tolist()])).any():
            self.inner.read_together(rows[there], places[there], batch, workspace)

    def identity(self, row: int) -> bytes | None:
        return None if row in self._gaps else self.inner.identity(row)

    def _require(self, row: int) -> None:
        if row in self._gaps:
            raise DataError(self._gaps[row])


def _scales(images: ImageFiles, targets: ImageFiles) -> tuple[int, int]:
    """The `multiples` of most pairs. Any pair that has others is refused when its batch is made."""
    found, odd = Counter[tuple[int, int]](), []
    for row in np.unique(np.linspace(0, len(images) - 1, _PROBES).astype(np.int64)).tolist():
        try:
            image, target = (one.open(Selection.of([row]), Loading()).sizes[0].tolist() for one in (images, targets))
        except Unreachable:
            raise
        except DataError:
            continue
        if scales := multiples(image, target):
            found[scales] += 1
        else:
            odd.append(
                f"{targets.name(row)} has {target[1]}×{target[0]} pixels, and its image {images.name(row)} has "
                f"{image[1]}×{image[0]}. Crop or resize one, so that its sides are a whole multiple of the other's."
            )
    if odd and not found:
        raise DataError(odd[0])
    return found.most_common(1)[0][0] if found else (1, 1)
