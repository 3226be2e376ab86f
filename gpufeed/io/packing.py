"""Files that store other numbers than they mean: scaled to fit small integers, or with marks for missing values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from gpufeed.errors import DataError, warn

P = TypeVar("P", bound="Packing")

#: How much finer than a map's steps float32 has to be, so that `normalize` does not enlarge its rounding.
_ROOM_OF_MAPS = 16


@dataclass(frozen=True)
class Packing:
    """A stored number means `stored * scale + offset`, unless it is missing. This one is GDAL's, and the base."""

    #: One number, or one for each band, which lie along `band_axis`.
    scale: tuple[float, ...] = (1.0,)
    offset: tuple[float, ...] = (0.0,)
    band_axis: int = 0
    #: The marks for a missing value, and the cells that the file's own mask leaves out.
    missing: tuple[float, ...] = ()
    masked: np.ndarray | None = field(default=None, compare=False, repr=False)
    #: Whether the format's usual readers scale, as NetCDF's do. h5py, tifffile and GDAL give what is stored.
    usual: bool = False
    #: The kind of field that it is applied to.
    kind: str = "value"

    @property
    def scales(self) -> bool:
        return any(scale != 1 for scale in self.scale) or any(self.offset)

    @property
    def declares_gaps(self) -> bool:
        """Whether the file says that values may be missing."""
        return bool(self.missing) or self.masked is not None

    def __bool__(self) -> bool:
        """Whether it may change a number."""
        return self.scales or self.declares_gaps

    def chosen(self, unpack: bool | None, stored: np.dtype, kind: str) -> Packing:
        """What is applied to a field of this `kind`. A mask's classes and an image's levels have no NaN."""
        if not self or unpack is False or stored.kind not in "iuf":
            return Packing()
        chosen = replace(self, kind=kind)
        if not (unpack or self.usual):
            chosen = replace(chosen, scale=(1.0,), offset=(0.0,))
        keeps_marks = kind in ("mask", "image") and stored.kind != "f" and not chosen.scales
        return chosen.without_gaps() if keeps_marks else chosen

    def without_gaps(self: P) -> P:
        return replace(self, missing=(), masked=None)

    def left_out(self, unpack: bool | None) -> tuple[tuple[float, ...], ...]:
        """The scale and the offset, if the numbers arrive as they are stored only because nobody has said otherwise."""
        return (self.scale, self.offset) if unpack is None and self.scales and not self.usual else ()

    def mention(self, unpack: bool | None, stored: np.dtype, kind: str, name: str, notes: list[str]) -> None:
        """Add to `notes` what is applied to the file `name`, and warn of a scale that is not."""
        applied = self.chosen(unpack, stored, kind)
        if str(applied):
            notes.append(f"{name} is unpacked: {applied}. Set the field's `unpack` to false for the stored numbers.")
        if self.left_out(unpack):
            notes.append(
                f"{name} arrives as it is stored, though the file says that {self._formula()}. "
                "Set the field's `unpack` to true to apply that, or to false to silence this."
            )
            warn(notes[-1])

    def dtype(self, stored: np.dtype) -> np.dtype:
        """That of a field with such files: floats if any of its numbers may need them."""
        return self._floats(stored) if self.scales or self.declares_gaps or (self and self.kind == "map") else stored

    def apply(self, stored: np.ndarray) -> np.ndarray:
        """What the numbers mean, with NaN for missing ones. Whole numbers stay whole if they all can."""
        if not self:
            return stored
        gaps, meant = self.masked, stored
        for mark in self.missing:
            with np.errstate(over="ignore"):  # a mark may have more digits than the floats that it stands among
                marked = stored == (stored.dtype.type(mark) if stored.dtype.kind == "f" else mark)
            gaps = marked if gaps is None else gaps | marked
        if self.scales:
            by_band = [-1 if axis == self.band_axis else 1 for axis in range(stored.ndim)]
            meant = stored * np.reshape(self.scale, by_band) + np.reshape(self.offset, by_band)
        return self._with_nan(meant, gaps, stored.dtype)

    def _with_nan(self, meant: np.ndarray, gaps: np.ndarray | None, stored: np.dtype) -> np.ndarray:
        if gaps is None or not gaps.any():
            return np.asarray(meant, self._floats(stored) if self.scales else None)
        floats = self._floats(stored)
        return np.where(gaps, floats.type(np.nan), np.asarray(meant, floats))

    def _floats(self, stored: np.dtype) -> np.dtype:
        """float32, unless that would blur numbers which the file tells apart."""
        if stored.itemsize > (4 if stored.kind == "f" else 2):
            return np.dtype(np.float64)
        step = np.abs(self.scale) / (_ROOM_OF_MAPS if self.kind == "map" else 1)
        blurs = (np.spacing(np.abs(self.offset, dtype=np.float32)) > step).any()
        return np.dtype(np.float64 if blurs else np.float32)

    def _formula(self) -> str:
        scale, offset = ("|".join(f"{one:g}" for one in numbers) for numbers in (self.scale, self.offset))
        return f"a number x means {scale} * x + {offset}" + (", band by band" if "|" in scale + offset else "")

    def _parts(self) -> list[str]:
        parts = [self._formula()] if self.scales else []
        parts += [f"{mark:g} means NaN" for mark in self.missing]
        return parts if self.masked is None else [*parts, "what its mask leaves out is NaN"]

    def __str__(self) -> str:
        return ", and ".join(self._parts())


def not_whole(name: str) -> DataError:
    """For a sample with missing values in a field of whole numbers."""
    return DataError(
        f"{name}: it has missing values, but its field holds whole numbers, which cannot be NaN. To get floats, give "
        "all its data a mark for missing values, such as a `_FillValue`. For the stored numbers, set `unpack` to false."
    )
