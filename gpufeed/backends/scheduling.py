"""Cut a program into each sample's passes, for all samples at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch, require_inside
from gpufeed.backends.passes import DTYPES, OPERATION, PASS, Border, Measure, PassTable, Reader

#: Some samples' numbers, or a slice for all.
Rows = np.ndarray | slice


#: How far a sample's open pass has come. A step that belongs at an earlier stage has to begin a new pass. One that is
#: PLACED has something that depends on where a pixel lies, so its frame is final.
FRESH, READ, PADDED, COLOURED, PLACED = range(5)
_ITEMSIZES = np.array([dtype.itemsize for dtype in DTYPES])


class Schedule:
    """One open pass for each sample, and those that have been closed."""

    def __init__(self, images: ImageBatch, on_host: bool, most_taps: float) -> None:
        self.on_host, self.most_taps, self.channels, self.dtype = on_host, most_taps, images.channels, images.dtype
        # Whole records are moved as plain numbers, which is several times faster.
        self._raw = np.zeros((len(images), PASS.itemsize // 8), np.int64)
        self.open = passes = self._raw.view(PASS)[:, 0]
        passes["source"], passes["strides"], passes["size"] = images.addresses(), images.strides, images.sizes
        passes["out"], passes["step"] = images.sizes, 1
        passes["channels"], passes["reads"] = self.channels, DTYPES.index(self.dtype)
        self._stages = np.zeros(len(images), np.int8)
        #: No sample has come further than this, which mostly spares a look at each.
        self._furthest = FRESH
        #: Each open pass's number, which sorts as the table does: the sample in its upper half, and then the level.
        self._numbers = np.arange(len(images), dtype=np.int64) << 32
        #: Whether some fresh pass may have a crop or a mirror in its frame.
        self._framed = False
        self._closed_numbers: list[np.ndarray] = []
        self._closed: list[np.ndarray] = []
        self._operations: list[np.ndarray] = []
        self._owners: list[np.ndarray] = []
        self._constants, self._fills, self._used = [np.zeros(1, np.float32)], [np.zeros(self.channels)], 1
        self.memory = list(images.buffers)

    @property
    def eight_bit(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def white(self) -> float:
        return 255.0 if self.eight_bit else 1.0

    def sizes(self, rows: Rows) -> np.ndarray:
        return self.open["out"][rows]

    def shared(self, values: Any) -> int:
        """The place of constants that all samples use."""
        self._constants.append(np.asarray(values, np.float32).reshape(-1))
        start, self._used = self._used, self._used + len(self._constants[-1])
        return start

    def own(self, values: np.ndarray) -> np.ndarray:
        """The place of each row of constants."""
        return self.shared(values) + np.arange(len(values)) * (values.size // len(values))

    def fill(self, values: Sequence[float] | None) -> int:
        """The place of a fill. It has a value for each channel of any source that the pass may read."""
        start, channels = sum(map(len, self._fills)), int(self.open["channels"].max())
        self._fills.append(np.resize(np.array(values or (0,), np.float64), max(channels, self.channels)))
        return start

    def crop(self, rows: Rows, rectangles: np.ndarray) -> None:
        require_inside(rectangles, self.sizes(rows))
        self._reach(rows, COLOURED)
        self._framed = True
        self.open["origin"][rows] += self.open["step"][rows] * rectangles[:, :2]
        self.open["out"][rows] = rectangles[:, 2:]

    def mirror(self, rows: Rows, axis: int, mirrored: np.ndarray) -> None:
        rows = self.among(rows, mirrored)
        self._reach(rows, COLOURED)
        self._framed = self._framed or not self._stages.all()
        origin, step = self.open["origin"][:, axis], self.open["step"][:, axis]
        origin[rows] += step[rows] * (self.open["out"][rows, axis] - 1)
        step[rows] *= -1

    def transpose(self, rows: Rows) -> None:
        self.begin(rows)
        for pairs in (self.open["size"], self.open["out"], self.open["strides"][:, 1:]):
            pairs[rows] = pairs[rows][:, ::-1].copy()

    def pick_channels(self, rows: Rows, first: int, step: int, count: int) -> None:
        self.begin(rows)
        self.open["offset"][rows] += first * self.open["strides"][rows, 0]
        self.open["strides"][rows, 0] *= step
        self.open["channels"][rows] = self.channels = count

    def pad(self, rows: Rows, before: np.ndarray, after: np.ndarray, border: Border, fill: int) -> None:
        self._reach(rows, READ)
        passes, sizes, step = self.open, self.sizes(rows).copy(), self.open["step"][rows]
        passes["low"][rows], passes["extent"][rows] = passes["origin"][rows] - (step < 0) * (sizes - 1), sizes
        passes["origin"][rows] -= step * before
        passes["out"][rows], passes["border"][rows], passes["fill"][rows] = sizes + before + after, border, fill
        self._stages[rows], self._furthest = PADDED, max(self._furthest, PADDED)

    def read(
        self,
        rows: Rows,
        reader: Reader,
        numbers: Any,
        out: np.ndarray | None = None,
        final: bool = False,
        **fields: Any,
    ) -> None:
        """Give the samples a reader, whose result has the size `out`. A `final` one cannot be cropped or mirrored."""
        self.begin(rows)
        passes, numbers = self.open, np.asarray(numbers)
        for name, values in {"reader": reader, "eight_bit": self.eight_bit, **fields}.items():
            passes[name][rows] = values
        passes["numbers"][rows, : numbers.shape[-1]] = numbers
        if out is not None:
            passes["out"][rows] = out
        stage = PLACED if final else READ
        self._stages[rows], self._furthest = stage, max(self._furthest, stage)

    def measure(self, rows: Rows, measure: Measure) -> None:
        """For the operation that comes next."""
        self.begin(rows)
        self.open["measure"][rows] = measure

    def apply(self, rows: Rows, code: Any, *numbers: Any, at: Any = 0, key: Any = 0, placed: bool = False) -> None:
        """Add an operation. Each argument is one for all, or has one for each sample."""
        self._owners.append(self._numbers[rows].copy())
        self._operations.append(np.zeros((len(self._owners[-1]), OPERATION.itemsize // 8), np.int64))
        added = self._operations[-1].view(OPERATION)[:, 0]
        added["code"], added["channels"], added["white"] = code, self.channels, self.white
        added["at"], added["key"] = at, key
        for place, values in enumerate(numbers):
            added["numbers"][:, place] = values
        stage = PLACED if placed else COLOURED
        self._stages[rows], self._furthest = np.maximum(self._stages[rows], stage), max(self._furthest, stage)

    def among(self, rows: Rows, chosen: np.ndarray) -> np.ndarray:
        """Those of `rows` for which `chosen` is true."""
        return chosen.nonzero()[0] if isinstance(rows, slice) else rows[chosen]

    def begin(self, rows: Rows) -> None:
        """Let the samples' passes start from their images as they are now: a crop or a mirror becomes their source."""
        self._reach(rows, FRESH)
        if self._framed:  # for all fresh passes at once, as that costs no more
            rows = slice(None) if self._furthest == FRESH else (self._stages == FRESH).nonzero()[0]
            self._framed = False
            passes, strides = self.open, self.open["strides"][:, 1:]
            moved = passes["origin"][rows] * strides[rows]
            passes["offset"][rows] += moved[:, 0] + moved[:, 1]
            strides[rows] *= passes["step"][rows]
            passes["size"][rows], passes["origin"][rows], passes["step"][rows] = passes["out"][rows], 0, 1

    def close(self, rows: Rows, dtype: torch.dtype) -> None:
        """End the samples' passes in scratch memory, as planes of `dtype`, and open ones that read them from there."""
        rows = np.arange(len(self._raw)) if isinstance(rows, slice) else rows
        raw, kind = self._raw.take(rows, axis=0), DTYPES.index(dtype)
        done, fresh_raw = raw.view(PASS)[:, 0], np.zeros(raw.shape, np.int64)
        done["out_channels"], done["writes"] = self.channels, kind
        fresh, sizes = fresh_raw.view(PASS)[:, 0], done["out"]
        fresh["size"], fresh["out"], fresh["step"] = sizes, sizes, 1
        fresh["channels"], fresh["reads"], strides = self.channels, kind, fresh["strides"]
        strides[:, 0], strides[:, 1], strides[:, 2] = sizes[:, 0] * sizes[:, 1], sizes[:, 1], 1
        self._closed.append(raw)
        self._closed_numbers.append(self._numbers[rows])
        self._raw[rows], self._stages[rows], self._numbers[rows] = fresh_raw, FRESH, self._closed_numbers[-1] + 1

    def _reach(self, rows: Rows, stage: int) -> None:
        """End the passes of those samples that are beyond this stage."""
        if self._furthest > stage and len(late := self.among(rows, self._stages[rows] > stage)):
            self.close(late, self.dtype)
            self._furthest = int(self._stages.max())

    def table(self, out: ImageBatch) -> PassTable:
        """End every sample's last pass in `out`."""
        last, raw, scratch = self.open, self._raw, None
        if out.channels != self.channels or (last["out"] != out.sizes).any() or out.sizes.min() < 1:
            raise ValueError("The steps give images of other sizes than their `move` has said, or empty ones.")
        last["target"], last["out_channels"], last["writes"] = out.addresses(), self.channels, DTYPES.index(out.dtype)
        last["interleaved"] = out.strides[:, 2] > 1
        widths = np.maximum(out.strides[:, 1] // out.strides[:, 2], out.sizes[:, 1])
        last["row_gap"] = widths - out.sizes[:, 1]
        last["plane_gap"] = np.maximum(out.strides[:, 0] - out.sizes[:, 0] * widths, 0)
        numbers, levels = self._numbers, np.zeros(1, np.int64)
        if self._closed:
            raw, numbers = np.concatenate([*self._closed, raw]), np.concatenate([*self._closed_numbers, numbers])
            closed, scratch = raw[: -len(last)].view(PASS)[:, 0], np.zeros(len(last), np.int64)
            values = closed["out"][:, 0].astype(np.int64) * closed["out"][:, 1] * closed["out_channels"]
            np.maximum.at(scratch, numbers[: -len(last)] >> 32, (values * _ITEMSIZES[closed["writes"]] + 63) & -64)
            levels, order = numbers & 0xFFFFFFFF, numbers.argsort()
            levels[-len(last) :] = levels.max()
            raw, numbers, levels = raw.take(order, axis=0), numbers[order], levels[order]
        passes, operations = raw.view(PASS)[:, 0], np.zeros(1, OPERATION)
        passes["sample"], passes["level"] = numbers >> 32, levels
        if self._operations:
            owners = np.concatenate(self._owners)
            order = owners.argsort(kind="stable")
            operations, owners = (
                np.concatenate(self._operations).take(order, axis=0).view(OPERATION)[:, 0],
                owners[order],
            )
            passes["first_operation"] = owners.searchsorted(numbers)
            passes["end_operation"] = owners.searchsorted(numbers, "right")
        return PassTable(
            passes,
            operations,
            np.concatenate(self._constants),
            np.concatenate(self._fills),
            scratch,
            [*self.memory, *out.buffers],
        )
