"""Read a batch's rows from columns: gathered from arrays, or as pictures, a bounded number of bytes at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.machine import cores_per_rank
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Column, workable
from gpufeed.errors import DataError, Unreachable, UnreadableSamples
from gpufeed.io.pictures import Picture
from gpufeed.memory.cache import PictureCache
from gpufeed.memory.cached_rows import CachedRows
from gpufeed.primitives import Geometry, Primitive, Window
from gpufeed.primitives.base import all_equal

#: What the pictures of one piece of a batch may take, encoded and decoded: this much, or an eighth of it for each core.
PIECE_BYTES = 2**28
# index_select lacks the wide unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def gather_rows(base: torch.Tensor | np.ndarray, rows: np.ndarray, workspace: Workspace) -> torch.Tensor:
    """`base[rows]`, contiguous and on the device."""
    if isinstance(base, np.ndarray):
        return devices.send(np.ascontiguousarray(base[rows], base.dtype.newbyteorder("=")), workspace.device)
    if base.dtype in _SIGNED:
        return gather_rows(base.view(_SIGNED[base.dtype]), rows, workspace).view(base.dtype)
    index = devices.send(rows, base.device)
    is_labels = base.ndim == 1 and base.dtype == index.dtype == torch.int64
    select = torch.gather if is_labels else torch.index_select  # on a CPU it takes a third of the time for these
    if base.device != devices.CPU:
        return devices.send(select(base, 0, index), workspace.device)
    shape = (len(rows), *base.shape[1:])
    out = workspace.staging(math.prod(shape), base.dtype).resize_(shape)
    return devices.send(select(base, 0, index, out=out), workspace.device)


def array_images(
    base: torch.Tensor | np.ndarray, column: Column, rows: np.ndarray, steps: list[Primitive], workspace: Workspace
) -> tuple[ImageBatch, list[Primitive]]:
    """Rows of a pixel array, in place if a backend can read them there, and the steps that they still need."""
    assert column.spec is not None
    base, dtype = base[:, None] if base.ndim == 3 else base, workable(column.kind, column.spec.dtype, column.fill)
    if isinstance(base, np.ndarray):
        x = gather_rows(base, rows, workspace)
    elif (base.device, base.dtype) == (workspace.device, dtype):
        return ImageBatch.of(base, rows), steps
    else:
        images, first = ImageBatch.of(base, rows), next(iter(steps), None)
        if isinstance(first, Window) and first.interpolation is None and all_equal(first.scaled):
            images, steps = images.cropped(first.source), steps[1:]
        starts, back = images.by_start()
        x = gather_rows(starts, images.offsets, workspace).permute(back)
    sixteen_bit = column.kind == "image" and x.dtype == torch.uint16
    return ImageBatch.of(x.to(dtype).div_(65535) if sixteen_bit else x.to(dtype)), steps


@dataclass(frozen=True, eq=False)
class FieldRows:
    """One pixel field's samples, of which only the geometry is known yet."""

    geometry: Geometry
    #: The pictures that have been read, by place.
    pictures: dict[int, Picture]
    #: The others, if the field has a cache.
    cached: CachedRows | None = None


def read_pieces(
    columns: Mapping[str, Column],
    rows: np.ndarray,
    keys: np.ndarray,
    caches: Mapping[str, PictureCache],
    workspace: Workspace,
) -> Iterator[tuple[slice, dict[str, FieldRows]]]:
    """Runs of samples, each with its fields. `keys` are the samples' rows in the whole source.

    Where a run ends depends on the files alone, and not on which thread was first.
    """
    cached = {
        name: CachedRows(caches[name], column.files, rows, keys, workspace)
        for name, column in columns.items()
        if name in caches and column.files is not None
    }
    missing = {
        name: cached[name].missing if name in cached else np.ones(len(rows), bool)
        for name, column in columns.items()
        if column.data is None
    }
    sizes = [columns[name].picture_bytes for name in missing]
    if sizes and not cached and all(sizes) and sum(sizes) * len(rows) <= PIECE_BYTES:  # nothing has to be measured
        listed = rows.tolist()
        known = {name: dict(enumerate(map(columns[name].read, listed))) for name in missing}
        fields = {name: _field_rows(column, rows, known.get(name, {}), None) for name, column in columns.items()}
        yield slice(0, len(rows)), fields
        return
    read: dict[int, dict[str, Picture]] = {}
    weights: list[int] = sum((one.on_disk for one in cached.values()), np.zeros(len(rows), np.int64)).tolist()
    reasons, start, held = {}, 0, sum(weights)
    is_bounded = held or any(flags.any() for flags in missing.values())
    limit = max(PIECE_BYTES, PIECE_BYTES // 8 * cores_per_rank()) if is_bounded else 0

    def read_sample(place: int) -> None:
        nonlocal held
        if held > limit and sum(weights[start:place]) > limit:
            return
        try:
            read[place] = {name: columns[name].read(int(rows[place])) for name in missing if missing[name][place]}
        except Unreachable:
            raise
        except DataError as error:
            reasons[place] = str(error)
            return
        weights[place] += sum(picture.weight(columns[name].decoding) for name, picture in read[place].items())
        held += weights[place]

    while start < len(rows):
        end = len(rows)
        if is_bounded:
            waiting = np.flatnonzero(np.any([*missing.values()], axis=0)).tolist()
            workspace.map(read_sample, [place for place in waiting if place >= start and place not in read])
            if reasons:
                raise UnreadableSamples(reasons=reasons)
            totals = enumerate(itertools.accumulate(weights[start:]), start + 1)
            end = next((after for after, total in totals if total > limit), end)
        part = slice(start, end)
        if failed := [name for name, one in cached.items() if not one.begin(part)]:
            for place in [
                place for place in read if any(missing[name][place] > (name in read[place]) for name in failed)
            ]:
                del read[place]  # another of its fields has to be read now
            continue
        own = {place - start: read.pop(place) for place in sorted(read) if place < end}
        yield (
            part,
            {
                name: _field_rows(
                    column,
                    rows[part],
                    {place: fields[name] for place, fields in own.items() if name in fields},
                    cached.get(name),
                )
                for name, column in columns.items()
            },
        )
        start, held = end, sum(weights[end:])
        own.clear()


def _field_rows(column: Column, rows: np.ndarray, pictures: dict[int, Picture], cached: CachedRows | None) -> FieldRows:
    spec, files = column.spec, column.files
    assert spec is not None
    if column.data is not None:
        sizes = np.broadcast_to(column.data.shape[-2:], (len(rows), 2))
        return FieldRows(Geometry(sizes, spec.channels, spec.dtype == torch.uint8), {})
    sizes = np.empty((len(rows), 2), np.int64) if cached is None else cached.originals
    if pictures:
        sizes[list(pictures)] = [(picture.height, picture.width) for picture in pictures.values()]
    names = {place: picture.name for place, picture in pictures.items()}

    def name(place: int) -> str:
        return names[place] if place in names or files is None else files.name(rows[place])

    eight_bit, from_files = spec.dtype == torch.uint8, column.decoding.from_images
    return FieldRows(Geometry(sizes, spec.channels, eight_bit, from_files=from_files, name=name), pictures, cached)
