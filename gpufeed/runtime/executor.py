"""Fetch pixels and run primitives on them, on the calling thread. Engines override how each part is done."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import numpy as np
import torch

from gpufeed.backends import torch as kernels
from gpufeed.backends.torch import Pixels, single
from gpufeed.backends.torch.convert import changes_nothing, convert
from gpufeed.backends.torch.gather import gather_pixels, gather_rows
from gpufeed.backends.torch.pixels import apart, together
from gpufeed.base.buffers import Buffers
from gpufeed.base.devices import CPU, send, staging
from gpufeed.errors import DataError, UnreadableSamples
from gpufeed.io.decode import decode
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.primitives.base import all_equal
from gpufeed.primitives.fusion import fuse
from gpufeed.sources.columns import Array, PictureColumn

T = TypeVar("T")
R = TypeVar("R")

# Values in one piece of a batch on a GPU. It only keeps a batch of huge photographs from filling the memory.
_DEVICE_PIECE = 2**29


@dataclass(frozen=True, eq=False)
class Canvas:
    """What one field's pixels must become. Its steps then end with a Convert."""

    sizes: np.ndarray
    channels: int
    #: A tensor for each sample, and not one for the batch.
    ragged: bool = False


@dataclass(frozen=True, eq=False)
class Input:
    """One field's pixels, of which only the geometry is known yet."""

    geometry: Geometry
    #: From the steps that are the same in every epoch, and the others, to the result.
    render: Callable[[list[Primitive], list[Primitive], Canvas], Pixels]


class Executor:
    #: Values in one piece of a batch on the CPU, where torch's own threads share each operation.
    cpu_piece = 2**21

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self._buffers = Buffers()

    def close(self) -> None:
        self._buffers = Buffers()

    def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Host work that threads could share."""
        return [function(item) for item in items]

    def each_sample(self, function: Callable[[int], R], places: Sequence[int]) -> list[R]:
        """Like `map` over places in the batch, but one sample's DataError does not hide the next one's."""
        reasons: dict[int, str] = {}

        def attempt(place: int) -> R | None:
            try:
                return function(place)
            except DataError as error:
                reasons[place] = str(error)
                return None

        results = self.map(attempt, places)
        if reasons:
            raise UnreadableSamples(reasons=reasons)
        return results  # type: ignore[return-value]

    def stored(self, column: Array) -> torch.Tensor | np.ndarray:
        """Where the column's rows are gathered from."""
        return column.readable

    def values(self, column: Array, rows: np.ndarray) -> torch.Tensor:
        batch = self._gather(self.stored(column), rows, None, pixels=False)
        return batch if column.dtype is None else batch.to(column.dtype)

    def array_input(self, column: Array, rows: np.ndarray) -> Input:
        base = self.stored(column)
        base = base[:, None] if base.ndim == 3 else base
        sizes = np.broadcast_to(base.shape[2:], (len(rows), 2))
        eight_bit = str(base.dtype).endswith("uint8")

        def render(fixed: list[Primitive], rest: list[Primitive], canvas: Canvas) -> Pixels:
            steps, windows = fuse([*fixed, *rest]), None
            first = steps[0]
            if isinstance(first, Window) and first.interpolation is None and all_equal(first.scaled):
                steps, windows = steps[1:], first.source

            def load(part: slice) -> Pixels:
                gathered = self._gather(base, rows[part], None if windows is None else windows[part], pixels=True)
                return _workable(gathered, column)

            loaded = sizes if windows is None else windows[:, 2:]
            return self.compute(load, loaded.prod(axis=1) * base.shape[1], steps, canvas, fresh=True)

        return Input(Geometry(sizes, base.shape[1], eight_bit), render)

    def picture_input(self, field: str, column: PictureColumn, rows: np.ndarray, keys: np.ndarray) -> Input:
        """`keys` are the samples' rows in the whole source, which `rows` are not if the column holds one batch."""
        pictures = self.each_sample(lambda place: column.read(int(rows[place])), range(len(rows)))
        return Input(
            geometry_of(pictures, column),
            lambda fixed, rest, canvas: self.pictures(pictures, column.decoding, fuse([*fixed, *rest]), canvas),
        )

    def pictures(self, pictures: list[Picture], how: Decoding, steps: list[Primitive], canvas: Canvas | None) -> Pixels:
        """Decode and transform."""
        volumes = np.array([picture.height * picture.width * how.channels for picture in pictures])
        failures: dict[int, str] = {}

        def load(part: slice) -> Pixels | None:
            try:
                return together(self.decode(pictures[part], how))
            except UnreadableSamples as error:
                failures.update(error.among(range(len(pictures))[part]).reasons)
                return None

        def load_one(place: int) -> np.ndarray | None:
            try:
                return decode(pictures[place], how)
            except DataError as error:
                failures[place] = str(error)
                return None

        result = self.compute(load, volumes, steps, canvas, load_one=load_one)
        if failures:
            raise UnreadableSamples(reasons=failures)
        return result

    def decode(self, pictures: list[Picture], how: Decoding) -> list[torch.Tensor]:
        """Each picture as (1, C, H, W) on the device."""
        images = self.each_sample(lambda place: decode(pictures[place], how), range(len(pictures)))
        if self.device == CPU:
            return list(map(torch.from_numpy, images))
        return [send(image.transpose(0, 2, 3, 1), self.device).permute(0, 3, 1, 2) for image in images]

    def compute(
        self,
        load: Callable[[slice], Pixels | None],
        volumes: np.ndarray,
        steps: list[Primitive],
        canvas: Canvas | None,
        fresh: bool = False,
        load_one: Callable[[int], np.ndarray | None] | None = None,
    ) -> Pixels:
        """Load the batch piece by piece, each with `volumes` values per sample, and take each through `steps`.

        Without a `canvas` the samples come back as the steps leave them. `fresh` says that nothing else holds what
        `load` returns, so that it may become the batch without a copy. `load_one` is a cheaper way to one sample,
        as (1, C, H, W) on the host. Both give None for what is unreadable, and the result is then of no use.
        """
        last, out = None, None
        if canvas is not None:
            steps, last = steps[:-1], cast(Convert, steps[-1])
            volumes = np.maximum(volumes, canvas.sizes.prod(axis=1) * canvas.channels)
            if load_one and self.device == CPU and is_large(volumes) and single.can_finish(last):
                return self._one_at_a_time(load_one, steps, last, canvas)
        pieces = self.pieces(volumes)
        if canvas is not None and last is not None and not canvas.ragged and len(pieces) > 1:
            out = self._image_buffer(len(volumes), canvas.channels, canvas.sizes[0].tolist(), last)

        def finish(x: torch.Tensor) -> torch.Tensor:
            if last is None or (fresh and changes_nothing(last, x)):
                return x
            return convert(last, x, self._image_buffer(len(x), x.shape[1], x.shape[2:], last))

        def work(part: slice) -> Pixels:
            x = load(part)
            if x is None:
                return []
            x = kernels.run(steps if len(pieces) == 1 else [step.take(part) for step in steps], x, self.map, fresh)
            if canvas is None or canvas.ragged:
                return apart(finish(x)) if isinstance(x, torch.Tensor) else [finish(sample) for sample in x]
            x = torch.cat(x) if isinstance(x, list) else x
            return finish(x) if out is None else convert(last, x, out[part])  # type: ignore[arg-type]

        parts = self.map(work, pieces) if self.device == CPU else [work(part) for part in pieces]
        if out is not None:
            return out
        return parts[0] if len(parts) == 1 else [sample for part in parts for sample in part]

    def _one_at_a_time(
        self, load_one: Callable[[int], np.ndarray | None], steps: list[Primitive], last: Convert, canvas: Canvas
    ) -> Pixels:
        sizes = canvas.sizes.tolist()
        take_through = single.one_at_a_time(steps, last, len(sizes))
        if canvas.ragged:
            out: Pixels = [self._image_buffer(1, canvas.channels, size, last) for size in sizes]
            targets = [image.numpy() for image in out]
        else:
            out = self._image_buffer(len(sizes), canvas.channels, sizes[0], last)
            targets = list(out.numpy()[:, None])

        def work(place: int) -> None:
            if (x := load_one(place)) is not None:
                take_through(place, x, targets[place])

        self.map(work, range(len(sizes)))
        return out

    def pieces(self, volumes: np.ndarray) -> list[slice]:
        """Runs of samples to take through all steps at once. They never depend on the number of threads."""
        limit = self.cpu_piece if self.device == CPU else _DEVICE_PIECE
        count = max(1, int(limit // max(volumes.mean(), 1)))
        count = math.ceil(len(volumes) / math.ceil(len(volumes) / count))
        return [slice(start, start + count) for start in range(0, len(volumes), count)]

    def _image_buffer(self, count: int, channels: int, size: Sequence[int], step: Convert) -> torch.Tensor:
        shape = (count, *size, channels) if step.channels_last else (count, channels, *size)
        if self.device == CPU:
            buffer = self._buffers.empty(shape, step.dtype)
        else:
            buffer = torch.empty(shape, dtype=step.dtype, device=self.device)
        return buffer.permute(0, 3, 1, 2) if step.channels_last else buffer

    def _gather(
        self, base: torch.Tensor | np.ndarray, rows: np.ndarray, windows: np.ndarray | None, pixels: bool
    ) -> torch.Tensor:
        if isinstance(base, np.ndarray):
            base = torch.from_numpy(np.ascontiguousarray(base[rows], base.dtype.newbyteorder("=")))
            rows = np.arange(len(rows))
        allocate = self._host_buffer if base.is_cpu else None
        batch = gather_pixels(base, rows, windows, allocate) if pixels else gather_rows(base, rows, allocate)
        return send(batch, self.device)

    def _host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._buffers.empty(shape, dtype) if self.device == CPU else staging(shape, dtype, self.device)


def is_large(volumes: np.ndarray) -> bool:
    """Whether a CPU does best to take samples with this many values through all steps one at a time."""
    return bool(volumes.mean() >= 2**16)


def geometry_of(pictures: list[Picture], column: PictureColumn) -> Geometry:
    sizes = np.array([(picture.height, picture.width) for picture in pictures], np.int64)
    first = pictures[0].pixels
    channels = column.decoding.channels if first is None else first.shape[2]
    eight_bit = first is None or first.dtype == np.uint8
    return Geometry(sizes, channels, eight_bit, from_files=True, name=lambda place: pictures[place].name)


def _workable(x: torch.Tensor, column: Array) -> torch.Tensor:
    """In a dtype that the kernels take: uint8 or float32, and for a mask any that holds its values and its fill."""
    if column.kind == "mask":
        if x.is_floating_point():
            return x.float() if x.dtype == torch.bfloat16 else x
        limits = torch.iinfo(x.dtype) if x.dtype in (torch.uint8, torch.int16, torch.int32) else None
        return x if limits and limits.min <= column.fill <= limits.max else x.long()
    if column.kind == "image" and x.dtype in (torch.uint8, torch.uint16):
        return x if x.dtype == torch.uint8 else x.float().div_(65535)
    return x.float()
