"""Decode on the host's threads: only what the first step reads, straight into one buffer for one upload."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import features

from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.base import c_functions
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.base import MIRRORED, DecodedImages, Decoder, Pictures, as_stored, upright
from gpufeed.errors import DataError
from gpufeed.io.headers import FORMAT, HEIGHT, JPEG, WIDTH
from gpufeed.io.pictures import decode_jpeg, decode_with_pillow
from gpufeed.primitives import Primitive, Window

#: With `draft`, a reduced image keeps at least this many pixels for each of the output's, along both axes.
_LEAST_ROOM = 2
#: How far the widest filter reaches from a pixel's centre, in pixels of the smaller of its source and its result.
_REACH = 3
#: By the version of libjpeg's interface, as Pillow names it: its number, and the size of a decompressor.
_INTERFACES = {"6.2": (62, 632), "8.0": (80, 656)}
#: The oldest libjpeg-turbo whose regions have the whole image's pixels.
_OLDEST_TURBO = (2, 1)
SCRATCH_BYTES = 4096 + 2**18


class Regions(NamedTuple):
    """What has to be decoded of each picture, and the steps that then lead to the same result."""

    #: (N, 4) rectangles (top, left, height, width) in the pictures as stored, after they are reduced by `factors`.
    rectangles: np.ndarray
    factors: np.ndarray
    steps: list[Primitive]


@dataclass(frozen=True)
class HostDecoder(Decoder):
    """What the decoders on the host share. All give the same pixels, so the choice among them changes no batch."""

    def run(self, pictures: Pictures, steps: list[Primitive], finishes: bool, workspace: Workspace) -> DecodedImages:
        regions = _regions(pictures, steps)
        dtype, channels = torch.uint8, pictures.how.channels
        if pictures.pixels:
            dtype = getattr(torch, np.result_type(np.uint8, *{one.dtype for one in pictures.pixels.values()}).name)
            channels = next(iter(pictures.pixels.values())).shape[2]
        sizes = regions.rectangles[:, 2:]
        buffer = workspace.staging(int(sizes[:, 0] @ sizes[:, 1]) * channels, dtype)
        images = ImageBatch.packed(buffer, sizes, channels, interleaved=True)
        done = self.decode(pictures, regions, images, workspace)
        images = images.in_buffer(workspace.send(buffer))
        images = images if pictures.orientations is None else upright(images, pictures.orientations)
        return DecodedImages(images, regions.steps, done)

    def decode(self, pictures: Pictures, regions: Regions, out: ImageBatch, workspace: Workspace) -> np.ndarray | None:
        """Write the regions into `out`, and say which were written, if not all."""
        raise NotImplementedError


@dataclass(frozen=True)
class LibjpegDecoder(HostDecoder):
    """Plain JPEGs, without the GIL, by the very libjpeg-turbo that Pillow uses. It leaves any that it complains of."""

    name = "libjpeg"
    description = "libjpeg-turbo on host threads (Pillow if not plain JPEG)"

    def accepts(self, pictures: Pictures) -> np.ndarray:
        jpegs = pictures.files.table[:, FORMAT] == JPEG
        return jpegs if jpegs.any() and _libjpeg() is not None else np.zeros_like(jpegs)

    def decode(self, pictures: Pictures, regions: Regions, out: ImageBatch, workspace: Workspace) -> np.ndarray | None:
        library, files = _libjpeg(), pictures.files
        assert library is not None
        wanted = np.zeros((len(files.table), len(WantedRegion._fields)), np.int64)
        wanted[:, :4], wanted[:, 4], wanted[:, 5] = regions.rectangles, regions.factors, out.addresses()
        job = DecodeJob(
            0,
            len(wanted),
            files.table.ctypes.data,
            wanted.ctypes.data,
            out.channels,
            pictures.how.y_plane,
            *library.interface,
        )
        workspace.run_kernel(library.kernel, job, SCRATCH_BYTES, len(wanted), (files, wanted, out))
        done = wanted[:, 6] != 0
        return None if done.all() else done


@dataclass(frozen=True)
class PillowDecoder(HostDecoder):
    """Any picture, one by one. It comes last, and so names the file that cannot be decoded."""

    name = "pillow"
    description = "Pillow on host threads"

    def accepts(self, pictures: Pictures) -> np.ndarray:
        return np.ones(len(pictures.sizes), bool)

    def decode(self, pictures: Pictures, regions: Regions, out: ImageBatch, workspace: Workspace) -> None:
        values, as_it_lies = out.buffers[0].numpy(), replace(pictures.how, exif=False)
        header = pictures.files.table[:, [FORMAT, HEIGHT, WIDTH]]
        rows = np.column_stack([out.offsets, regions.rectangles, regions.factors, header]).tolist()

        def decode_one(place: int) -> None:
            start, top, left, height, width, factor, kind, *declared = rows[place]
            if (pixels := pictures.pixels.get(place)) is None:
                data, name = pictures.files.content(place), pictures.name(place)
                if kind == JPEG:
                    pixels = decode_jpeg(data, name, as_it_lies, factor)
                else:
                    pixels = decode_with_pillow(data, name, as_it_lies)
                if list(pixels.shape[:2]) != [-(-side // factor) for side in declared]:
                    raise DataError(f"{name}: its pixels do not have the size in its header. Restore it or delete it.")
            target = values[start : start + height * width * out.channels].reshape(height, width, out.channels)
            target[...] = pixels[top : top + height, left : left + width]

        workspace.each_sample(decode_one, range(len(rows)))


#: They end every plan's decoders.
ON_THE_HOST = (LibjpegDecoder(), PillowDecoder())


def _regions(pictures: Pictures, steps: list[Primitive]) -> Regions:
    """If the first step is a window, nothing outside it is decoded."""
    sizes, orientations = pictures.sizes, pictures.orientations
    needed, factors = np.zeros((len(sizes), 4), np.int64), np.ones(len(sizes), np.int64)
    window = steps[0] if steps and isinstance(steps[0], Window) else None
    if window is None:
        needed[:, 2:] = sizes
        return Regions(needed if orientations is None else as_stored(needed, sizes, orientations), factors, steps)
    require_inside(window.source, sizes)
    source, needed[:] = np.zeros_like(needed), window.source
    drafts = pictures.how.draft and window.interpolates and window.antialias
    if drafts:
        factors = np.where(pictures.files.table[:, FORMAT] == JPEG, _draft_factors(window), 1)
    trims = window.interpolates and bool((window.crop[:, 2:] < window.scaled).any())
    if trims:
        needed = _shown_part(window, factors)
    stored = needed if orientations is None else as_stored(needed, sizes, orientations)
    source[:, 2:], span = needed[:, 2:], None
    if drafts or trims:
        span = np.concatenate([window.source[:, :2] - needed[:, :2], window.source[:, 2:]], axis=1) / factors[:, None]
    if drafts:
        stored, lead, source[:, 2:] = _reduced(stored, factors, orientations)
        span[:, :2] += lead  # type: ignore[index]
    rest = [] if window.interpolation is None else [replace(window, source=source, span=span)]
    return Regions(stored, factors, rest + steps[1:])


def _draft_factors(window: Window) -> np.ndarray:
    """The largest of libjpeg's factors that leave the least room."""
    most = (window.source[:, 2:] / window.scaled).min(axis=1) / _LEAST_ROOM
    return np.select([most >= 8, most >= 4, most >= 2], [8, 4, 2], 1)


def _shown_part(window: Window, factors: np.ndarray) -> np.ndarray:
    """The part of each source that the pixels of the window's last crop are made from."""
    start, scale = window.grid()
    reach = _REACH * np.maximum(scale, 1) + factors[:, None]
    low = np.maximum(np.floor(start - reach), 0)
    high = np.minimum(np.ceil(start + window.crop[:, 2:] * scale + reach), window.source[:, 2:])
    return np.concatenate([window.source[:, :2] + low, high - low], axis=1).astype(np.int64)


def _reduced(
    stored: np.ndarray, factors: np.ndarray, orientations: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whole pixels at the reduced scale that cover the rectangles, and once upright, their lead and their sizes."""
    start, end = stored[:, :2] / factors[:, None], (stored[:, :2] + stored[:, 2:]) / factors[:, None]
    low, high = np.floor(start), np.ceil(end)
    rectangles = np.concatenate([low, high - low], axis=1).astype(np.int64)
    before, after, sizes = start - low, high - end, rectangles[:, 2:]
    if orientations is None:
        return rectangles, before, sizes
    swapped = orientations[:, None] >= 5
    before, after, sizes = (np.where(swapped, pairs[:, ::-1], pairs) for pairs in (before, after, sizes))
    return rectangles, np.where(MIRRORED[orientations], after, before), sizes


class WantedRegion(NamedTuple):
    """What the kernel is asked for one picture, where it writes that, and whether it has."""

    top: int
    left: int
    height: int
    width: int
    factor: int
    target: int
    done: int


class DecodeJob(NamedTuple):
    """What the threads that decode one batch share."""

    #: How many of the `count` pictures have been begun, and the addresses of the tables of their files and regions.
    begun: int
    count: int  # type: ignore[assignment]
    files: int
    regions: int
    channels: int
    y_plane: int
    version: int
    struct_size: int
    #: The addresses of our handler of errors, of libjpeg's functions, and of two of the system's.
    give_up: int
    std_error: int
    create: int
    destroy: int
    mem_src: int
    read_header: int
    has_multiple_scans: int
    start: int
    crop_scanline: int
    skip_scanlines: int
    read_scanlines: int
    memcpy: int
    memchr: int


class _Libjpeg(NamedTuple):
    kernel: Callable[..., int]
    #: The fields of a DecodeJob from `version` on.
    interface: tuple[Any, ...]


@functools.cache
def _libjpeg() -> _Libjpeg | None:
    """None where Pillow does not link to a libjpeg-turbo that can be called, as on Windows."""
    turbo, interface = features.version("libjpeg_turbo"), _INTERFACES.get(features.version("jpg") or "")
    names = "std_error CreateDecompress destroy_decompress mem_src read_header has_multiple_scans start_decompress"
    names += " crop_scanline skip_scanlines read_scanlines"
    functions = c_functions.addresses("PIL._imaging", *(f"jpeg_{name}" for name in names.split()))
    system = c_functions.addresses(None, "memcpy", "memchr")
    if not (turbo and interface and functions and system) or tuple(map(int, turbo.split(".")[:2])) < _OLDEST_TURBO:
        return None
    kernel, give_up = (
        c_functions.kernel("gpufeed.decoders.jpeg_kernel", name) for name in ("decode_regions", "give_up")
    )
    if kernel is None or give_up is None:
        return None
    return _Libjpeg(kernel, (*interface, c_functions.address_of(give_up), *functions, *system))
