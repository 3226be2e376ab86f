"""Named arrays with a row or a file for each sample."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, WrapValidator

from gpufeed.columns import PIXEL_KINDS, Array
from gpufeed.errors import ConfigError, DataError, GpufeedError
from gpufeed.io import locations
from gpufeed.io.axes import Axis, role_of
from gpufeed.io.locations import Location, StorageOptions, with_options
from gpufeed.io.urls import Url
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.sources.arrays.fields import ArrayField, PathOrData, check_settings, settings_of
from gpufeed.sources.arrays.labels import classes_of, find_labels, is_named_like_labels
from gpufeed.sources.arrays.listing import Listing, folders_of, paired
from gpufeed.sources.arrays.memory import in_memory
from gpufeed.sources.arrays.named_axes import require_same_directions, require_time_order
from gpufeed.sources.arrays.per_sample import in_files, read_whole
from gpufeed.sources.arrays.sliding import over_windows, runs_of
from gpufeed.sources.arrays.stacked import in_one_file
from gpufeed.sources.arrays.windows import in_windows
from gpufeed.sources.base import Source, Split, existing
from gpufeed.sources.datasets.positions import signs
from gpufeed.sources.listing.scan import is_pattern
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import refuse_without_classes
from gpufeed.sources.splitting.splits import columns_of, holdouts_of, with_fields

_Columns = dict[str, Array | ArrayFiles]


@dataclass(frozen=True)
class Arrays(Source):
    """Named arrays with a row, or a file, for each sample.

    Classes. A field of whole numbers from 0 that is called `target`, `targets` or `y` holds the classes, as `label`
    does, if its values are below half the number of samples.

    Files of many samples. One that has changed since the pipeline opened it is a DataError in the next pass. Of your
    own `numpy.memmap` only the file's size is compared, so you may write through it. HDF5's links to other files,
    virtual datasets and external storage are followed on disk, and a change to any of those files counts.

    An HDF5 or NetCDF dataset is read in one of four ways. "Fits" means in a quarter of the free memory, which the
    machine's ranks share.

    - Through a memory map, if it is HDF5 or NetCDF-4 on disk, has no chunks and has nothing to unpack. If it may have
      missing values and fits, it is first searched for them.
    - Whole, if it takes up to 64 MiB or has one number a sample.
    - Whole, if it fits and is slow to read by the row. That is so if it is compressed in chunks of three or more
      samples, has its samples along a later axis, or has no chunks and samples of up to 64 KiB.
    - Otherwise row by row. `cache` then keeps the rows, and `on_error` covers a damaged chunk. A dataset whose only
      unlimited axis is not its first is read on one thread.

    A file for each sample. Folders are searched at any depth, and several fields can name the same one, each with its
    `key`. Partners have the same path below their folder, apart from the extension. If that pairs none, they are the
    files in which a glob's wildcards stand for the same text, or else those with the same stem. Seven files are read to
    learn a field's shape and dtype. Packed files, and the floats of an image or a map, may differ in dtype. Another
    shape, a damaged file or a missing partner is a DataError for that sample, which `on_error` covers. The fields that
    a split's `where` or `group` names are read from every file at the start.

    TIFFs. Overviews are left out. As an `image`, a TIFF has its palette, inverted grey, CMYK and orientation applied,
    and its alpha dropped. Grey stays one channel. Tags are parsed in Python, so more threads do not read small TIFFs
    faster, and the stock loader's workers can be quicker.

    Named axes. An axis is known by its usual names, or by the `axis` or the `units` of its coordinate. A first axis
    with an unknown name counts the samples. A `layout` keeps the rows and the columns in their stored order, and must
    agree with the names of the other axes.

    Missing values. A scale is applied without `unpack` if the files of a field differ in it. A masked array that has
    masked cells is copied, and those of a `mask` get its `fill`. A `value` of whole numbers that has a mark for missing
    ones becomes floats. It stays whole if none is missing and it takes up to 64 MiB or has one number a row, so labels
    stay labels.

    Normalizing a map. The deviation is the population's, or 1 for a constant channel. Infinity and unreadable files are
    left out of the fit. Padding that is added after the step is not normalized. If a mean is over 4,096 deviations, as
    with Unix times, float32 would blur the values. It is then subtracted in float64 as each sample is read, which is
    slower.

    Windows. Over an array they are a view, so no row is stored twice. Files, and rows that are read one by one, are
    read again for each window, and `cache` keeps each window whole. Keep the rows of a split's group together, as no
    window spans two. Folders that hold one file each count as one series.

    Args:
        fields: Each field's `.npy`, `.npz`, HDF5 or NetCDF file of many samples; or a folder or a glob with one such
            file or TIFF for each sample; or in Python an array or a tensor. A mapping gives it as `path`,
            with any of `kind`, `layout`, `key`, `unpack`, `fill` and `take`.
        window: Makes each sample this many consecutive rows.
        horizon: How many rows after the window's last one a field with `take: after` looks.
        same_size: Whether a field's files must all have one height and width. If not, add a crop or a resize.
        storage_options: What fsspec needs for URLs, such as an endpoint or credentials.
    """

    fields: Annotated[dict[str, Annotated[ArrayField | PathOrData, WrapValidator(settings_of)]], Field(min_length=1)]
    _: KW_ONLY
    window: Annotated[int, Field(gt=0)] | None = None
    horizon: Annotated[int, Field(ge=0)] = 1
    same_size: bool = True
    storage_options: StorageOptions = None
    path_keys = ("fields",)

    def _check(self) -> None:
        if self.horizon != 1 and not any(field.get("take") == "after" for field in self.fields.values()):
            raise ConfigError(
                "`horizon` needs a `window` and a field with `take: after`. Set them, or remove it.", key="horizon"
            )
        for name, field in self.fields.items():
            check_settings(name, field, self.window is not None)
            if isinstance(field["path"], Url):
                field["path"] = with_options(field["path"], self.storage_options)

    def __str__(self) -> str:
        def brief(data: Any) -> str:
            shape = list(data.shape) if hasattr(data, "shape") else None
            return str(data) if isinstance(data, Path | Url) else f"{type(data).__name__}{shape or [len(data)]}"

        given = [f"{name}={brief(field['path'])}" for name, field in self.fields.items()]
        return f"{self.tag}({', '.join(given)}{f', window={self.window}' if self.window else ''})"

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        notes: list[str] = []
        columns, axes = self._columns(notes)
        length = _common_length(columns)
        _check_sides(columns)
        require_same_directions(axes)
        holdouts = holdouts_of(split).values()
        has_last = any(own.last for own in holdouts)
        times = [name for name in columns if role_of(name) == "time"] if self.window or has_last else []
        known = self._with_numbers(columns, columns_of(split) + times)
        split = with_fields(split, known)
        if has_last:
            require_time_order(axes, _numbers(known, times), np.zeros(length, np.int64), "`last`")
        if self.window is not None:
            series = self._series(known, [str(own.group) for own in holdouts if own.group is not None])
            require_time_order(axes, _numbers(known, times), runs_of(series.values(), length), "`window`")
            split = over_windows(split, length, series)
            after = [name for name, field in self.fields.items() if field.get("take") == "after"]
            columns, known = (in_windows(own, self.window, after, self.horizon) for own in (columns, known))
            length = _common_length(columns)
        name, labels = find_labels(known)
        if labels is None and self.window is None and (fitted or {}).get("classes"):
            refuse_without_classes(split, "Keep the field of labels", "fields")
        samples = Samples(columns, tuple(columns), length, split(length, labels), notes=tuple(dict.fromkeys(notes)))
        samples = replace(samples, if_moved=tuple(self._left_behind(columns)))
        if name is None or labels is None:
            return samples
        classes = classes_of(name, labels, fitted)
        return replace(samples, classes=tuple(classes), label_field=name, fitted={"classes": classes})

    def _columns(self, notes: list[str]) -> tuple[_Columns, dict[str, tuple[Axis, ...]]]:
        """The columns, and the axes of those whose data names them."""
        windowed, axes = self.window is not None, {}
        listings: dict[Location, Listing] = {}
        single: _Columns = {}
        for name, field in self.fields.items():
            with _about(name):
                if not isinstance(path := field["path"], Path | Url):
                    single[name], axes[name] = in_memory(name, field, windowed, notes)
                elif not (is_pattern(path) or locations.is_folder(found := existing(path, name))):
                    single[name], axes[name] = in_one_file(found, name, field, windowed, notes)
                elif path not in listings:
                    listings[path] = Listing.of(path, name)
        lists = paired(listings, bool(single), notes) if listings else {}
        columns: _Columns = {}
        for name, field in self.fields.items():
            if name in single:
                columns[name] = single[name]
            else:
                columns[name], axes[name] = in_files(lists[field["path"]], name, field, self.same_size, notes)
        return columns, {name: own for name, own in axes.items() if own}

    def _series(self, columns: _Columns, groups: list[str]) -> dict[str, np.ndarray]:
        """What no window may span two of, with each row's value: the splits' groups, and folders of files."""
        series = {f"the groups by {name!r}": values for name, values in _numbers(columns, groups).items()}
        for column in columns.values():
            if isinstance(column, ArrayFiles) and column.by_name and (folders := folders_of(column.files)) is not None:
                series.setdefault("the folders", folders)
        return series

    def _with_numbers(self, columns: _Columns, wanted: list[str]) -> _Columns:
        """The columns, with the labels and the `wanted` fields in memory.

        Those replace the files in `columns` too, unless one is unreadable, and has to fail in its batch.
        """
        known = dict(columns)
        for name, column in known.items():
            if isinstance(column, ArrayFiles) and column.kind == "value" and math.prod(column.decoding.shape) == 1:  # type: ignore[arg-type]
                whole_numbers = column.decoding.held.startswith(("int", "uint")) and not column.decoding.shape
                if name in wanted or (whole_numbers and is_named_like_labels(name)):
                    known[name], complete = read_whole(column, name, self.fields[name]["path"])
                    columns[name] = known[name] if complete else column
        return known

    def _left_behind(self, columns: _Columns) -> Iterator[str]:
        size = next((column.spec.size for column in columns.values() if column.kind in PIXEL_KINDS), None)
        for name, column in columns.items():
            if not size or "kind" in self.fields[name]:
                continue
            with contextlib.suppress(DataError):  # its batch will say so
                if any(signs(name, column.data[0] if isinstance(column, Array) else column.values(0), size)):  # type: ignore[arg-type]
                    yield (
                        f"The field {name!r} may hold pixels or coordinates, but would not follow the geometric steps. "
                        "Give it the `kind` map or mask to make it follow, or value if it is not tied to the image."
                    )


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except GpufeedError as error:
        error.key = error.key if error.key[:2] == ("fields", name) else ("fields", name)
        raise


def _numbers(columns: _Columns, names: list[str]) -> dict[str, np.ndarray]:
    """Those of the fields `names` that have one number for each row in memory."""
    found = {name: columns[name].data for name in names if name in columns}
    return {
        name: np.asarray(data.cpu() if isinstance(data, torch.Tensor) else data).reshape(-1)
        for name, data in found.items()
        if data is not None and math.prod(data.shape[1:]) == 1
    }


def _common_length(columns: _Columns) -> int:
    (first, column), *others = columns.items()
    for name, other in others:
        if len(other) != len(column):
            raise DataError(
                f"The field {name!r} has {len(other):,} samples, but {first!r} has {len(column):,}. "
                "The first axis of every field must count the same samples.",
                key=("fields", name),
            )
    return len(column)


def _check_sides(columns: _Columns) -> None:
    sizes = [(name, size) for name, one in columns.items() if one.kind in PIXEL_KINDS and (size := one.spec.size)]
    for (first, wanted), (name, size) in itertools.pairwise(sizes):
        if size != wanted:
            raise DataError(
                f"The field {name!r} has {size[1]}×{size[0]} pixels, but {first!r} has {wanted[1]}×{wanted[0]}. "
                "One draw moves both, so their sizes must be equal. Check each one's `layout`, or resize one.",
                key=("fields", name),
            )
