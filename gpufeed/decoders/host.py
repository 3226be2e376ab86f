"""Decode a batch on the host's threads, straight into one buffer, which reaches a GPU in one upload."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from gpufeed.backends.base import Decoder
from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.array_reader import read_arrays
from gpufeed.io.decode import LEAST_ROOM, decode_into, decode_reduced
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Flip, Primitive, Window

#: JPEGs with fewer pixels decode whole. Their detail is mostly too fine for anything less.
_LARGE = 2_000_000
#: By EXIF orientation: whether the rows, and whether the columns, are reversed. From 5 on, the axes are swapped first.
_MIRRORED = np.array([[0, 0], [0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)


@dataclass(frozen=True)
class HostDecoder(Decoder):
    name = "host"
    description = "libjpeg-turbo on host threads (Pillow if not plain JPEG)"

    def run(
        self, pictures: list[Picture], how: Decoding, steps: list[Primitive], finishes: bool, workspace: Workspace
    ) -> tuple[ImageBatch, list[Primitive]]:
        if pictures[0].load is not None:
            return read_arrays(pictures, how, steps, finishes, workspace)
        sizes = np.array([(picture.height, picture.width) for picture in pictures], np.int64)
        turns = np.array([picture.orientation for picture in pictures])
        mirrored = _MIRRORED[turns]
        pictures, factors = _reduced(pictures, how, steps[0] if steps else None, workspace)
        reduced = -(-sizes // factors[:, None])
        decoded = [picture.pixels for picture in pictures if picture.pixels is not None]
        dtype = np.result_type(np.uint8, *{pixels.dtype for pixels in decoded})
        channels = decoded[0].shape[2] if decoded else how.channels
        buffer = workspace.staging(int(reduced.prod(axis=1).sum()) * channels, getattr(torch, dtype.name))
        images = ImageBatch.packed(buffer, np.where(turns[:, None] >= 5, reduced[:, ::-1], reduced), channels, True)
        values, rows = buffer.numpy(), np.column_stack([images.offsets, images.sizes]).tolist()

        def decode(place: int) -> None:
            start, height, width = rows[place]
            out = values[start : start + height * width * channels].reshape(height, width, channels)
            decode_into(out, pictures[place], how)

        workspace.each_sample(decode, range(len(pictures)))
        images = replace(images, buffers=(devices.send(buffer, workspace.device),))
        if factors.max() > 1:
            # A size is rounded up at the right and the bottom as stored, which a mirror brings to the front.
            lead = (reduced - sizes / factors[:, None]) * mirrored
            steps = [_on_reduced(steps[0], factors[:, None], lead, reduced), *steps[1:]]  # type: ignore[arg-type]
        return images.flipped(Flip(mirrored[:, 1], mirrored[:, 0], turns >= 5)) if turns.max() > 1 else images, steps


def _reduced(
    pictures: list[Picture], how: Decoding, first: Primitive | None, workspace: Workspace
) -> tuple[list[Picture], np.ndarray]:
    """The pictures, with large JPEGs decoded at a reduced scale if the `first` step hides that, and their factors."""
    pictures, factors = list(pictures), np.ones(len(pictures), np.int64)
    if not (isinstance(first, Window) and first.interpolates and first.antialias):
        return pictures, factors
    shrinks = (first.source[:, 2:] / first.scaled).min(axis=1).tolist()

    def reduce(place: int) -> None:
        factors[place], pixels = decode_reduced(pictures[place], how, shrinks[place])
        if pixels is not None:
            pictures[place] = replace(pictures[place], pixels=pixels, data=None)

    large = (at for at, one in enumerate(pictures) if one.format == "jpeg" and one.height * one.width >= _LARGE)
    workspace.map(reduce, [place for place in large if shrinks[place] >= 2 * LEAST_ROOM])
    return pictures, factors


def _on_reduced(window: Window, factors: np.ndarray, lead: np.ndarray, reduced: np.ndarray) -> Window:
    start, extent = window.source[:, :2] / factors + lead, window.source[:, 2:] / factors
    low, high = np.floor(start), np.minimum(np.ceil(start + extent), reduced)
    source = np.concatenate([low, high - low], axis=1).astype(np.int64)
    return replace(window, source=source, span=np.concatenate([start - low, extent], axis=1))
