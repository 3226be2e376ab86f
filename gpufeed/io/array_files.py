"""Read the array in one sample's file, and hand it to a batch as a picture."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any, Literal, NamedTuple, cast

import numpy as np

from gpufeed.errors import ConfigError, DataError, GpufeedError
from gpufeed.io import formats, hdf5, netcdf, npy, tiff_arrays, variables
from gpufeed.io.axes import Axis, order_of_sample
from gpufeed.io.files import Files, Paths
from gpufeed.io.packing import Packing, not_whole
from gpufeed.io.pictures import Decoding

EXTENSIONS = (".npy", ".npz", ".tif", ".tiff", ".h5", ".hdf5", ".he5", ".nc", ".nc4")
Format = Literal["npy", "npz", "tiff", "hdf5", "netcdf3"]

_STARTS: dict[Format, tuple[bytes, ...]] = {
    "npy": (np.lib.format.MAGIC_PREFIX,),
    "npz": (b"PK",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "netcdf3": netcdf.SIGNATURES,
}


class StoredArray(NamedTuple):
    """An array as its file has it."""

    values: np.ndarray
    packing: Packing = Packing()
    #: Where its channels, if any, its rows and its columns lie, if the file tells.
    order: tuple[int, ...] | None = None
    is_npy: bool = False
    #: What an HDF5 or NetCDF file says of its axes.
    axes: tuple[Axis, ...] = ()


def format_of(file: IO[bytes], name: str) -> Format:
    """By its content. The file is left at its start."""
    head = file.read(formats.SIGNATURE_BYTES)
    file.seek(0)
    if found := next((kind for kind, starts in _STARTS.items() if head.startswith(starts)), None):
        return found
    is_hdf5 = head.startswith(hdf5.SIGNATURE) or (not formats.identify(head) and hdf5.has_signature(file))
    file.seek(0)
    if is_hdf5:
        return "hdf5"
    if not head:
        raise DataError(f"{name}: the file is empty. Restore it or delete it.")
    formats.refuse_other_format(head, name, "an array file")
    raise DataError(
        f"{name}: not a .npy, .npz, TIFF, HDF5 or NetCDF file. Write it with numpy.save. Pickles are never loaded."
    )


def read_array(file: IO[bytes], name: str, how: ArrayDecoding, with_coordinates: bool = False) -> StoredArray:
    """The array that the settings of a field choose in the file `name`."""
    stored_as, key, field = format_of(file, name), how.key, how.field_name
    if key is not None and stored_as in ("npy", "tiff"):
        raise ConfigError(f"{name} is one array, not an archive. Remove `key`.", key=("fields", field, "key"))
    if stored_as == "tiff":
        return StoredArray(*tiff_arrays.read_bands(file, name, how.unpack, how.kind == "image"))
    if stored_as == "npy":
        return StoredArray(npy.read_array(file, name), is_npy=True)
    if stored_as == "npz":
        return StoredArray(npy.read_member(file, name, key, field))
    with variables.opened(file, stored_as == "hdf5", name, key, field) as variable:
        values = np.asarray(variable.stored[...])
        axes = () if how.kind == "value" else variable.axes(with_coordinates)
        time = next((at for at, axis in enumerate(axes) if axis.role == "time"), None)
        if len(axes) == 4 and time is not None and values.shape[time] == 1:  # one step of a series
            values, axes = values.squeeze(time), axes[:time] + axes[time + 1 :]
        order = order_of_sample(axes, how.layout, name)
        return StoredArray(values, variable.packing(name, how.unpack), order, axes=axes)


@contextlib.contextmanager
def opened(files: Files, row: int) -> Iterator[IO[bytes]]:
    """A file on disk is not read whole, as one member of an archive may be all that is wanted."""
    if not isinstance(files, Paths):
        yield io.BytesIO(files.read(row))
        return
    try:
        with open(files.name(row), "rb") as file:
            yield file
    except OSError as error:
        files.read(row)  # it words the usual causes
        raise DataError(f"{files.name(row)}: cannot be read ({error}). Restore it or delete it.") from None


@dataclass(frozen=True)
class ArrayDecoding(Decoding):
    """How the files of one field become samples. Caches tell them apart by its `repr`."""

    field_name: str = ""
    kind: str = "value"
    key: str | None = None
    unpack: bool | None = None
    layout: str | None = None
    #: Whether some of the files are unpacked, so that others may store the same quantity in another dtype.
    packed: bool = False
    #: The scale that all the files have, where it is not applied.
    left_out: tuple[tuple[float, ...], ...] = ()
    #: What a sample holds: for pixels (C, H, W) or (H, W), with None for sides that may vary.
    shape: tuple[int | None, ...] = ()
    held: str = "float32"
    #: The start of a `.npy` file whose rows can be read without a look at the rest.
    header: bytes = field(default=b"", repr=False)
    #: The file whose shape and dtype the others must have.
    model: str = field(default="", repr=False, compare=False)

    @functools.cached_property
    def channels(self) -> int:
        return (self.shape[0] or 1) if self.kind != "value" and len(self.shape) == 3 else 1

    @functools.cached_property
    def sides(self) -> tuple[int, int] | None:
        """The height and width of its pixels, if all samples share them."""
        shape: Any = self.shape
        return None if None in shape else shape[-2:]

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """The `shape` of a field of plain values, none of whose sides varies."""
        return cast(tuple[int, ...], self.shape)

    def judge(self, file: IO[bytes], name: str, size: int) -> None:
        """A file may hold much besides the array."""

    def values(self, files: Files, row: int) -> np.ndarray:
        """The sample, with any channels first, or a DataError that names its file."""
        name = files.name(row)
        try:
            with opened(files, row) as file:
                stored = read_array(file, name, self)
        except GpufeedError as error:  # other files have the `key`, so it is this one that is wrong
            if isinstance(error, ConfigError) and error.key[:1] == ("fields",):
                raise DataError(str(error)) from None
            raise
        if self.kind in ("map", "value") and stored.packing.left_out(self.unpack) != self.left_out:
            raise DataError(
                f"{name} has another scale than {self.model}, so their stored numbers cannot be compared. "
                f"Set `unpack` of the field {self.field_name!r} to true."
            )
        packing = stored.packing.chosen(self.unpack, stored.values.dtype, self.kind)
        values = self._arranged(packing.apply(stored.values), stored.order)
        sides = zip(self.shape, values.shape, strict=False)
        if values.ndim != len(self.shape) or any(wanted not in (None, side) or not side for wanted, side in sides):
            raise DataError(self._other_shape(name, stored.values.shape, values.shape))
        if values.dtype.name == self.held:
            return values
        if packing and stored.values.dtype.name == self.held and self.kind == "value" and not packing.scales:
            raise not_whole(name)
        return self._conformed(values, self.packed or bool(packing), name)

    def _arranged(self, values: np.ndarray, order: tuple[int, ...] | None) -> np.ndarray:
        if self.kind == "value":
            return values
        if order is not None or (values.ndim == 3 and not self.planar):
            values = values.transpose(order or (2, 0, 1))
        return values[None] if values.ndim == 2 and self.kind == "image" else values

    def _conformed(self, values: np.ndarray, packed: bool, name: str) -> np.ndarray:
        """Values of another dtype than the field's, if that loses nothing. Maps all become float32 later."""
        held = np.dtype(self.held)
        both_floats = values.dtype.kind == held.kind == "f"
        if (self.kind == "map" and packed) or (self.kind in ("image", "map") and both_floats):
            return values
        if packed and self.kind != "image" and held.kind == "f" and np.can_cast(values.dtype, held):
            return values.astype(held)
        raise DataError(
            f"{name}: it holds {values.dtype.name}, but {self.model} and others of the field {self.field_name!r} "
            f"hold {held}. Save them all with one dtype."
        )

    def _other_shape(self, name: str, stored: tuple[int, ...], arranged: tuple[int, ...]) -> str:
        wanted = [("any" if side is None else side) for side in self.shape]
        wanted = [*wanted[1:], wanted[0]] if not self.planar and len(wanted) == 3 else wanted
        sides_only = self.kind != "value" and len(arranged) == len(self.shape) and arranged[:-2] == self.shape[:-2]
        return (
            f"{name}: its shape is {stored}, but {self.model} and others of the field {self.field_name!r} have "
            f"({', '.join(map(str, wanted))}{',' * (len(wanted) == 1)}). Save them all with one shape"
            + (", or set the source's `same_size` to false and add a crop or a resize." if sides_only else ".")
        )

    def read_whole(self, files: Files, row: int) -> np.ndarray:
        """As `values`, and quicker for a plain `.npy` file of plain values."""
        if self.header and type(files) is Paths:
            as_one_line = (1, 1, math.prod(self.whole_shape))
            values = npy.read_lines(files.name(row), self.header, as_one_line, np.dtype(self.held), slice(0, 1))
            if values is not None:
                return values.reshape(self.whole_shape)
        return self.values(files, row)

    def read_lines(self, files: Files, row: int, top: int, height: int) -> np.ndarray:
        """Some rows of a sample's pixels as (C, H, W), where all samples have the same `sides`."""
        if self.header and type(files) is Paths:
            assert self.sides is not None
            stored = (self.channels, *self.sides) if self.planar else (1, *self.sides, self.channels)
            values = npy.read_lines(files.name(row), self.header, stored, np.dtype(self.held), slice(top, top + height))
            if values is not None:
                return self._scaled(values if self.planar else values[0].transpose(2, 0, 1))
        return self.lines_of(self.values(files, row), top, height)

    def lines_of(self, values: np.ndarray, top: int, height: int) -> np.ndarray:
        """As `read_lines`, from a sample that has been read."""
        return self._scaled(values.reshape(-1, *values.shape[-2:])[:, top : top + height])

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        return values / np.float32(65535) if self.kind == "image" and self.held == "uint16" else values
