"""Unpack numbers by NetCDF's attributes, whose rules are left to netCDF4.

The stored numbers are written to a variable in memory that has the same attributes, and read back. So the rules
hold however the numbers were read: by many threads, from a server, or from an HDF5 file that is not NetCDF.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufeed.base.process import process
from gpufeed.errors import DataError
from gpufeed.io import netcdf
from gpufeed.io.axes import text_of
from gpufeed.io.packing import Packing

_MARKS, _LIMITS = ("_FillValue", "missing_value"), ("valid_range", "valid_min", "valid_max")
_NUMBERS = ("scale_factor", "add_offset", *_MARKS, *_LIMITS)


@dataclass(frozen=True)
class NetcdfPacking(Packing):
    """What a variable's attributes say, as plain numbers. `missing` has its `_FillValue` and its `missing_value`."""

    #: The attributes that give the valid range, each with its numbers.
    limits: tuple[tuple[str, tuple[float, ...]], ...] = ()
    #: Whether cells that were never written hold NetCDF's default fill value.
    default_fill: bool = False
    unsigned: bool = False

    @classmethod
    def of(cls, attributes: Mapping[str, Any], stored: np.dtype, name: str, is_netcdf: bool) -> Packing:
        """What the `attributes` of the variable `name` say. Only a NetCDF file is scaled without being asked."""
        if stored.kind not in "iuf" or stored.itemsize > 8:
            return Packing()
        given = {key: attributes[key] for key in attributes if key in (*_NUMBERS, "_Unsigned")}
        numbers = {key: _numbers(given[key]) for key in _NUMBERS if key in given}
        scale, offset = numbers.get("scale_factor", [1]), numbers.get("add_offset", [0])
        if len(scale) != 1 or len(offset) != 1:
            raise DataError(
                f"{name}: its `scale_factor` or `add_offset` is not one number. Correct it, or set the field's "
                "`unpack` to false to get the stored numbers."
            )
        unsigned = stored.kind == "i" and text_of(given.get("_Unsigned")).lower() == "true"
        fill, others = (_in_dtype(numbers.get(key, []), stored, unsigned) for key in _MARKS)
        limits = {key: _in_dtype(numbers.get(key, []), stored, unsigned) for key in _LIMITS}
        packing = cls(
            (float(scale[0]),),
            (float(offset[0]),),
            missing=tuple(dict.fromkeys(mark for mark in fill + others if mark == mark)),
            usual=is_netcdf,
            limits=tuple((key, own) for key, own in limits.items() if len(own) == (2 if key == "valid_range" else 1)),
            default_fill=is_netcdf and not fill and stored.itemsize > 1,
            unsigned=unsigned,
        )
        return packing if packing else Packing()

    @property
    def declares_gaps(self) -> bool:
        return bool(self.missing or self.limits)

    def __bool__(self) -> bool:
        return self.scales or self.declares_gaps or self.default_fill or self.unsigned

    def chosen(self, unpack: bool | None, stored: np.dtype, kind: str) -> Packing:
        if chosen := super().chosen(unpack, stored, kind):
            netcdf.library()  # a missing extra is named when the source opens
        return chosen

    def without_gaps(self) -> NetcdfPacking:
        return replace(self, missing=(), limits=(), default_fill=False)

    def dtype(self, stored: np.dtype) -> np.dtype:
        return super().dtype(np.dtype(f"u{stored.itemsize}") if self.unsigned else stored)

    def apply(self, stored: np.ndarray) -> np.ndarray:
        if not self:
            return stored
        stored = np.asarray(stored, stored.dtype.newbyteorder("="))
        if not (self.scales or self.limits or self.unsigned):  # marks alone are found without the library's lock
            defaults = netcdf.library().default_fillvals if self.default_fill else {}
            marks = (*self.missing, *([defaults[code]] if (code := stored.dtype.str[1:]) in defaults else []))
            return Packing(missing=marks).apply(stored)
        if stored.itemsize > 2 or not (self.scales or stored.dtype.kind == "f" or self.kind == "map"):
            return self._through_netcdf(stored)
        return np.asarray(_meanings(self, stored.dtype).take(stored.view(f"u{stored.itemsize}")))

    def _through_netcdf(self, stored: np.ndarray) -> np.ndarray:
        numbers = np.ravel(stored).astype(np.float32) if stored.dtype == np.float16 else np.ravel(stored)
        settings = {"mode": "w", "diskless": True, "format": "NETCDF3_64BIT_DATA"}
        with process.hdf5, netcdf.library().Dataset("gpufeed", **settings) as file:
            file.set_fill_off()
            file.createDimension("cell", numbers.size)
            variable = file.createVariable("v", numbers.dtype, ["cell"], fill_value=self._fill(numbers.dtype))
            variable.setncatts(self._attributes(numbers.dtype))
            variable.set_auto_maskandscale(False)
            variable[:] = numbers
            variable.set_auto_scale(True)
            variable.set_auto_mask(self.declares_gaps or self.default_fill)
            meant = variable[:].reshape(stored.shape)
        gaps = np.ma.getmask(meant)
        return self._with_nan(np.ma.getdata(meant), gaps if isinstance(gaps, np.ndarray) else None, stored.dtype)

    def _fill(self, dtype: np.dtype) -> float | None:
        """The `_FillValue`, without which netCDF4 takes its default for missing."""
        if self.default_fill:
            return None
        return self.missing[0] if self.missing else np.nan if dtype.kind == "f" else None

    def _attributes(self, dtype: np.dtype) -> dict[str, Any]:
        given = {"missing_value": self.missing, **dict(self.limits)}
        attributes: dict[str, Any] = {key: np.array(numbers, dtype) for key, numbers in given.items() if numbers}
        if self.scales:
            attributes |= {"scale_factor": self.scale[0], "add_offset": self.offset[0]}
        return attributes | ({"_Unsigned": "true"} if self.unsigned else {})

    def _parts(self) -> list[str]:
        signs = ["its numbers have no sign"] if self.unsigned else []
        return [*signs, *super()._parts(), *(f"what lies beyond its `{key}` is NaN" for key, _ in self.limits)]


@functools.lru_cache(64)
def _meanings(packing: NetcdfPacking, stored: np.dtype) -> np.ndarray:
    """What each number of 8 or 16 bits means, by its bits. Any thread can look that up without the library."""
    every = np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}").view(stored)
    with np.errstate(invalid="ignore"):  # some of float16's bits are NaN
        return packing._through_netcdf(every)


def _numbers(attribute: Any) -> list[float]:
    """Some writers store them as text. A mark that is no number, such as "N/A", marks no cell."""
    numbers = []
    for item in np.ravel(attribute).tolist():
        if isinstance(item, int | float):
            numbers.append(item)
        elif isinstance(item, str | bytes):
            with contextlib.suppress(ValueError):
                numbers += [float(word) for word in text_of(item).replace(", ", " ").split()]
    return numbers


def _in_dtype(numbers: list[float], stored: np.dtype, unsigned: bool) -> tuple[float, ...]:
    """As the variable would store them, without those that it cannot.

    netCDF4 ignores a mark that has more digits than the variable, as the float64 1e20 has among float32.
    """
    if stored.kind == "f":
        with np.errstate(over="ignore"):
            return tuple(np.array(numbers, stored).tolist())
    limits, span = np.iinfo(stored), 256**stored.itemsize
    signed = [one - span if unsigned and limits.max < one < span else one for one in numbers]
    return tuple(int(one) for one in signed if limits.min <= one <= limits.max and one == int(one))
