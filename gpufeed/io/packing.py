"""Files that store other numbers than they mean: scaled to fit small integers, or with a mark for missing values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpufeed.errors import DataError, warn

_MARKS = ("_FillValue", "missing_value")


@dataclass(frozen=True)
class Packing:
    """As the CF conventions have it: a stored number means `stored * scale + offset`, unless it is `missing`."""

    scale: float = 1.0
    offset: float = 0.0
    missing: tuple[float, ...] = ()
    unsigned: bool = False
    #: Whether the format's usual readers unpack, as NetCDF's do. h5py and tifffile give what is stored.
    usual: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any], name: str, usual: bool) -> Packing:
        try:
            scale, offset = (
                float(np.asarray(attributes.get(key, default)).item())
                for key, default in (("scale_factor", 1), ("add_offset", 0))
            )
            marks = [mark for key in _MARKS for mark in np.ravel(attributes.get(key, ())).tolist()]
            missing = [mark if isinstance(mark, int) else float(mark) for mark in marks]
        except (TypeError, ValueError):
            raise DataError(
                f"{name}: its `scale_factor`, `add_offset` or mark for missing values is not one number. Correct it, "
                "or set the field's `unpack` to false to get the stored numbers."
            ) from None
        unsigned = "true" in str(attributes.get("_Unsigned")).lower()
        return cls(scale, offset, tuple(dict.fromkeys(mark for mark in missing if mark == mark)), unsigned, usual)

    @property
    def scales(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def __bool__(self) -> bool:
        return self.scales or self.unsigned or bool(self.missing)

    def chosen(self, unpack: bool | None, stored: np.dtype, kind: str) -> Packing:
        """What is applied to a field of this `kind`. Classes and counts stay whole numbers, which have no NaN."""
        if not (self.usual if unpack is None else unpack) or stored.kind not in "iuf":
            return Packing()
        floats = self.scales or stored.kind == "f" or kind == "map"
        return Packing(self.scale, self.offset, self.missing if floats else (), self.unsigned and stored.kind == "i")

    def mention(self, unpack: bool | None, stored: np.dtype, kind: str, name: str, notes: list[str]) -> None:
        applied = self.chosen(unpack, stored, kind)
        if applied:
            notes.append(f"{name} is unpacked: {applied}. Set the field's `unpack` to false for the stored numbers.")
        elif unpack is None and not self.usual and (offered := self.chosen(True, stored, kind)):
            notes.append(
                f"{name} arrives as it is stored, though the file says that {offered}. "
                "Set the field's `unpack` to true to apply that, or to false to silence this."
            )
            warn(notes[-1])

    def apply(self, stored: np.ndarray) -> np.ndarray:
        if not self:
            return stored
        values = stored.view(stored.dtype.str.replace("i", "u")) if self.unsigned else stored
        if not (self.scales or self.missing):
            return values
        exact = values.dtype.itemsize <= (4 if values.dtype.kind == "f" else 2)
        meant = np.asarray(values * np.float64(self.scale) + self.offset if self.scales else values)
        meant = meant.astype(np.float32 if exact else np.float64)
        for mark in self.missing:
            with np.errstate(over="ignore"):  # a mark may have more digits than the floats that it stands among
                meant[stored == (stored.dtype.type(mark) if stored.dtype.kind == "f" else mark)] = np.nan
        return meant

    def __str__(self) -> str:
        parts = ["its numbers have no sign"] * self.unsigned
        parts += [f"a number x means {self.scale:g} * x + {self.offset:g}"] * self.scales
        return ", and ".join([*parts, *(f"{mark:g} means NaN" for mark in self.missing)])
