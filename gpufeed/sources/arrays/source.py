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
        columns = {
            name: single[name] if name in single else in_files(lists[own["path"]], name, own, self.same_size, notes)
            for name, own in self.fields.items()
        }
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
