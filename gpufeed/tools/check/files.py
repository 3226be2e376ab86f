"""Read every file of a split: decode each image, with what belongs to it, or each sound, video or array."""

from __future__ import annotations

import hashlib
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from gpufeed.base.machine import usable_cores
from gpufeed.base.progress import progress
from gpufeed.columns import PIXEL_KINDS, Column, FileColumn
from gpufeed.columns.base import Picture
from gpufeed.columns.sound import SoundFiles
from gpufeed.columns.video.column import VideoFiles
from gpufeed.errors import DataError
from gpufeed.io import remote
from gpufeed.io.files import Files, FilesThrough
from gpufeed.primitives import Geometry
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.sizes import require_same_size
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.sources.detection.objects import Objects
from gpufeed.sources.images.captions import Captions
from gpufeed.tools.check.report import Finding
from gpufeed.tools.check.sound import heard
from gpufeed.tools.check.video import watched

_CHUNK = 16
# Smaller arrays may be equal by chance.
_TELLING_BYTES = 64


@dataclass
class FileScan:
    """What reading found, by each sample's index in the split."""

    images: FileColumn
    rows: np.ndarray
    #: (N, 2) heights and widths, and (N,) digests of the files. Both are 0 where the image cannot be read.
    sizes: np.ndarray
    digests: np.ndarray
    #: (N, 2) seconds and rates of sounds, or 0 likewise.
    sounds: np.ndarray
    #: (N, 2) seconds and frames of videos, or 0 likewise.
    videos: np.ndarray
    findings: list[Finding] = field(default_factory=list)
    mask_pixels: Counter[int] = field(default_factory=Counter)
    #: The field and the file of each array that holds NaN or infinity.
    non_finite: list[tuple[str, str]] = field(default_factory=list)

    def name(self, index: int) -> str:
        return self.images.files.name(int(self.rows[index]))


def scan_files(recipe: Recipe, title: str, with_digests: bool) -> FileScan | None:
    """None if the split reads no file for each sample. Every finding is one that `on_error` covers."""
    columns = [recipe.columns[name] for name in recipe.files]
    images = next(
        (column for column in columns if column.kind in ("image", "sound") or isinstance(column, ArrayFiles)), None
    )
    if images is None:
        return None
    count = len(recipe.samples)
    rows = recipe.samples.rows_of(np.arange(count))
    sizes, digests = np.zeros((count, 2), np.int64), np.zeros(count, np.uint64)
    scan = FileScan(cast(FileColumn, images), rows, sizes, digests, np.zeros((count, 2)), np.zeros((count, 2)))

    waits = any(files.remote for files in recipe.files.values())
    threads = remote.REQUESTS if waits else usable_cores()
    chunk = min(count // threads + 1, _CHUNK)
    decoding = threading.Semaphore(usable_cores())  # the other threads hold encoded files alone
    captions = [column.faults for column in recipe.columns.values() if isinstance(column, Captions)]

    def read(start: int) -> FileScan:
        part = replace(scan, findings=[], mask_pixels=Counter(), non_finite=[])
        for index in range(start, min(start + chunk, count)):
            if isinstance(images, ArrayFiles):
                _read_arrays(recipe, part, index)
            elif isinstance(images, SoundFiles):
                _read_sound(images, recipe, part, index)
            elif isinstance(images, VideoFiles):
                _read_video(images, recipe, part, index)
            else:
                _read_sample(recipe, part, index, with_digests, decoding)
            row = int(rows[index])
            part.findings += [Finding("caption", faults[row], True, index) for faults in captions if row in faults]
        return part

    pool, starts = ThreadPoolExecutor(threads, "gpufeed-check"), range(0, count, chunk)
    try:
        with progress(title, count) as advance:
            for start, part in zip(starts, pool.map(read, starts), strict=True):
                scan.findings += part.findings
                scan.non_finite += part.non_finite
                scan.mask_pixels.update(part.mask_pixels)
                advance(min(chunk, count - start))
    finally:
        pool.shutdown(cancel_futures=True)
    return scan


def _read_arrays(recipe: Recipe, scan: FileScan, index: int) -> None:
    row, digest, size, sides, faults = int(scan.rows[index]), hashlib.blake2b(digest_size=8), 0, {}, []
    for name, column in recipe.columns.items():
        if not isinstance(column, ArrayFiles):
            if column.kind in PIXEL_KINDS:
                sides[column.data.shape[-2:]] = f"the field {name!r}"
            continue
        try:
            values = column.values(row)
        except remote.Unreachable:
            raise
        except DataError as error:
            faults.append(str(error))
            continue
        digest.update(np.ravel(values).view(np.uint8).data)
        size += values.nbytes
        if column.kind in PIXEL_KINDS:
            sides[values.shape[-2:]] = column.files.name(row)
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            scan.non_finite.append((name, column.files.name(row)))
    if len(sides) > 1:
        listed = " and ".join(f"{name} has {width}×{height} pixels" for (height, width), name in sides.items())
        faults.append(f"{listed}. One draw moves both, so save them at one size.")
    if faults:
        scan.findings += [Finding("unreadable", message, True, index) for message in dict.fromkeys(faults)]
        return
    scan.sizes[index] = next(iter(sides), 0)
    scan.digests[index] = int.from_bytes(digest.digest(), "little") if size >= _TELLING_BYTES else 0


def _read_sound(column: SoundFiles, recipe: Recipe, scan: FileScan, index: int) -> None:
    try:
        found = heard(column, int(scan.rows[index]), recipe.sound.span if recipe.sound else None)
    except remote.Unreachable:
        raise
    except DataError as error:
        scan.findings.append(Finding("unreadable", str(error), True, index))
    else:
        scan.sounds[index], scan.digests[index] = (found.seconds, found.rate), found.digest


def _read_video(column: VideoFiles, recipe: Recipe, scan: FileScan, index: int) -> None:
    try:
        found = watched(column, recipe, int(scan.rows[index]))
    except remote.Unreachable:
        raise
    except DataError as error:
        scan.findings.append(Finding("unreadable", str(error), True, index))
    else:
        scan.videos[index], scan.sizes[index] = (found.seconds, found.frames), found.size
        scan.digests[index] = found.digest


class _AlreadyRead(FilesThrough):
    """For one file, whose bytes are at hand."""

    def __init__(self, inner: Files, data: bytearray) -> None:
        super().__init__(inner)
        self._data = data

    def read(self, row: int) -> bytearray:
        return self._data


def _read_sample(recipe: Recipe, scan: FileScan, index: int, with_digest: bool, decoding: threading.Semaphore) -> None:
    row, picture, found = int(scan.rows[index]), None, []
    try:
        data = scan.images.files.read_judged(row, scan.images.decoding.judge)
        with decoding:
            whole = replace(scan.images, files=_AlreadyRead(scan.images.files, data)).read(row)
        if with_digest:
            digest = hashlib.blake2b(data, digest_size=8).digest()
            scan.digests[index] = int.from_bytes(digest, "little")
        picture, scan.sizes[index] = whole, (whole.height, whole.width)
    except remote.Unreachable:
        raise
    except DataError as error:
        found.append(("unreadable", str(error)))
    for column in recipe.columns.values():
        if column.kind == "mask":
            found += _mask_faults(column, row, picture, scan.mask_pixels)
        elif column.kind == "objects" and picture is not None:
            found += _box_faults(cast(Objects, column), row, picture)
        elif column.role == "target":
            found += _pair_faults(column, row, picture, scan.images.scale, decoding)
    scan.findings += [Finding(kind, message, True, index) for kind, message in found]


def _mask_faults(masks: Column, row: int, image: Picture | None, pixels: Counter[int]) -> list[tuple[str, str]]:
    try:
        mask = masks.read(row)
    except remote.Unreachable:
        raise
    except DataError as error:
        return [("mask", str(error))]
    if image is not None and (mask.height, mask.width) != (image.height, image.width):
        message = (
            f"{mask.name} has {mask.width}×{mask.height} pixels, but its image {image.name} has "
            f"{image.width}×{image.height}. Save both at one size and orientation."
        )
        return [("mask", message)]
    values, counts = np.unique(mask.pixels, return_counts=True)
    pixels.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
    return []


def _pair_faults(
    targets: Column, row: int, image: Picture | None, image_scale: int, decoding: threading.Semaphore
) -> list[tuple[str, str]]:
    try:
        with decoding:
            target = targets.read(row)
        if image is not None:
            require_same_size(_geometry(image), _geometry(target), image_scale, targets.scale)
    except remote.Unreachable:
        raise
    except DataError as error:
        return [("pair", str(error))]
    return []


def _geometry(picture: Picture) -> Geometry:
    return Geometry(np.array([[picture.height, picture.width]]), 0, True, name=lambda _: picture.name)


def _box_faults(objects: Objects, row: int, image: Picture) -> list[tuple[str, str]]:
    if row in objects.faults:
        return [("annotation", message) for message in objects.faults[row]]
    size, boxes = (image.height, image.width), range(objects.starts[row], objects.starts[row + 1])
    try:
        objects.boxes_on(row, *size, image.name)
    except DataError as error:
        if objects.declared is not None and objects.declared[row].all() and tuple(objects.declared[row]) != size:
            return [("declared_size", str(error))]
        return [("box", message) for box in boxes if (message := _fault_alone(objects, box, image))]
    faults = []
    for box in boxes:
        try:
            if objects.mask is not None:
                objects.mask(box, *size)
        except DataError as error:
            faults.append(("mask", str(error)))
    return faults


def _fault_alone(objects: Objects, box: int, image: Picture) -> str | None:
    """An image's error names only its first bad box, so each is tried as if it were the only one."""
    try:
        replace(objects, starts=np.array([box, box + 1]), declared=None, faults={}).boxes_on(
            0, image.height, image.width, image.name
        )
    except DataError as error:
        return str(error)
    return None
