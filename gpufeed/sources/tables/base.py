"""What the sources that read a table share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from gpufeed.errors import ConfigError, warn
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions, location
from gpufeed.sources.base import FileSource, Source, Split, existing
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.leaks import refuse_without_classes
from gpufeed.sources.splitting.splits import HeldOut, columns_of, dealt_by, has_last
from gpufeed.sources.tables.finding import find_files
from gpufeed.sources.tables.options import Name, Names, NoTarget, Reading, is_dataset, several

if TYPE_CHECKING:
    import numpy as np

    from gpufeed.sources.tables.sheet import Sheet
    from gpufeed.sources.tables.targets import Target
    from gpufeed.sources.tables.timeline import Timeline

FillValue = Annotated[float, Field(ge=-3e38, le=3e38)]
#: The settings that mean nothing without a `target`.
TARGET_KEYS = ("target_type", "separator", "horizon", "target_steps")


def _table(value: Any) -> Any:
    """A union would try to read a Dataset as a list of paths."""
    if isinstance(value, list | tuple) and value:
        return [location(item) for item in value]
    if hasattr(value, "columns") or hasattr(value, "__arrow_c_stream__") or is_dataset(value):
        return value
    if isinstance(value, Mapping) and value and all(map(is_dataset, value.values())):
        raise ValueError(f"it has several splits. Choose one, as in dataset[{next(iter(value))!r}]")
    try:
        return location(value)
    except ValueError:
        raise ValueError(
            "it should be a path, a URL, a list of them, a DataFrame, an Arrow table or a datasets.Dataset"
        ) from None


_PATH = {"type": "string", "format": "path"}
_PATHS = {"anyOf": [_PATH, {"type": "array", "items": _PATH, "minItems": 1}]}


@dataclass(frozen=True)
class TableSource(Source, Reading):
    """Base of the sources that read CSV, JSON Lines or Parquet files, or a table in memory."""

    path: Annotated[Any, PlainValidator(_table), WithJsonSchema(_PATHS)]
    _: KW_ONLY
    time: Names | Literal[False] | None = None
    storage_options: StorageOptions = None
    path_keys: ClassVar[tuple[str, ...]] = ("path",)
    #: Whether a row may end before its last columns.
    _pads: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.path, list):
            object.__setattr__(self, "path", tuple(self.path))

    def _open(self, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...] = ()) -> Samples:
        """`fields` are those of a batch, which may name further columns."""
        from gpufeed.sources.tables.read import release_memory

        source = self.path
        if isinstance(source, Location | tuple):
            in_time, has_time = self._is_in_time(split), bool(self._time_names)
            source = find_files(source, in_time=in_time, has_time=has_time, split_columns=columns_of(split))
        try:
            return self._read(source, fitted, split, fields)
        finally:
            release_memory()

    def _read(self, source: Any, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]) -> Samples:
        from gpufeed.sources.tables.read import read_table
        from gpufeed.sources.tables.timeline import USUAL_TIMES

        labelled, trained = self._labelled(fitted, split), fitted or {}
        times = (self._time_names or USUAL_TIMES) if self._is_in_time(split) else ()
        spelled, used = (
            None if names is None else (*names, *fields, *columns_of(split), *times)
            for names in (labelled._spelled(), labelled._used())
        )
        target_type = getattr(labelled, "target_type", None) or trained.get("target_type")
        lists_labels = target_type == "multi_label" and len(labelled._target_names) == 1
        sheet = read_table(
            source,
            self,
            pad=self._pads,
            spelled=spelled,
            trained_mark=trained.get("decimal"),
            used=used,
            keep_markers=lists_labels,
        )
        self._require_target(sheet)
        labelled = labelled if labelled._has_target(sheet) else self
        sheet = labelled._settle_empty_rows(sheet, fitted)
        samples = self._samples(sheet, fitted, split, fields)
        if doubt := next((column.doubt for column in sheet.columns if column.doubt), None):
            warn(f"{doubt} Until then it is read as a fraction.")
        split_by = list(map(str, labelled._target_names)) if dealt_by(split) else None
        more = {"decimal": sheet.origin.fitted_mark(), "split_by": trained.get("split_by", split_by)}
        return replace(samples, fitted=samples.fitted | {key: value for key, value in more.items() if value})

    def _is_in_time(self, split: Split) -> bool:
        """Whether the order of the rows stands for time."""
        return bool(getattr(self, "window", None)) or has_last(split)

    def _timeline(self, sheet: Sheet, split: Split, series: np.ndarray | None = None) -> Timeline | None:
        from gpufeed.sources.tables.timeline import Timeline

        return Timeline(sheet, self.time, series) if self._is_in_time(split) else None

    @property
    def _target_names(self) -> tuple[Name, ...]:
        return several(getattr(self, "target", None))

    @property
    def _time_names(self) -> tuple[Name, ...]:
        return () if self.time is False else several(self.time)

    def _has_target(self, sheet: Sheet) -> bool:
        found = [sheet.find(name) for name in self._target_names]
        return bool(found) and all(column and column.cells.null_count < len(sheet) for column in found)

    def _target(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> Target | None:
        from gpufeed.sources.tables.targets import Target

        columns = [sheet.column(name, "target") for name in self._target_names]
        return Target(sheet, columns, self.target_type, self.separator, fitted or {}) if columns else None  # type: ignore[attr-defined]

    def _labelled(self, fitted: Mapping[str, Any] | None, split: Split) -> TableSource:
        """The source with the target that it leaves out, if the split's members depend on that. Otherwise itself."""
        if self._target_names or not hasattr(self, "target") or not dealt_by(split):
            return self
        assert isinstance(split, HeldOut)
        settings = {"target": fitted["split_by"]} if fitted and "split_by" in fitted else split.target
        return replace(self, **(settings or {}))  # type: ignore[arg-type]

    def _left_out_target(self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split) -> Target | None:
        """For a source without a target: the one whose classes and gaps give the split its usual members."""
        labelled = self._labelled(fitted, split)
        if labelled._has_target(sheet):
            with contextlib.suppress(NoTarget):
                return labelled._target(replace(sheet, remarks=[]), fitted)
        if (fitted or {}).get("target_type") == "class":
            refuse_without_classes(split, "Keep the `target` in the table and in the pipeline file", "target")
        return None

    def _require_target(self, sheet: Sheet) -> None:
        names = self._target_names
        try:
            if names and not any(map(sheet.find, names)):
                sheet.column(names[0], "target")
        except ConfigError as error:
            raise NoTarget(str(error), key="target") from None

    def _without_target(self) -> TableSource:
        own = [field for field in dataclasses.fields(self) if field.name in ("target", *TARGET_KEYS)]
        return replace(self, **{field.name: field.default for field in own})  # type: ignore[arg-type]

    def _settle_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> Sheet:
        if len(sheet.places.empty):
            sheet.remarks.append(f"Blank rows are left out: {len(sheet.places.empty):,}.")
        return sheet

    def _spelled(self) -> tuple[Name, ...] | None:
        """The only columns that may be read as something other than numbers, if the settings tell."""
        return None

    def _used(self) -> tuple[Name, ...] | None:
        """The only columns that are needed beside embedded images."""
        return None

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        """Make the samples. They must keep no part of the sheet but its places."""
        raise NotImplementedError


@dataclass(frozen=True)
class FileTableSource(FileSource, TableSource):
    """Base of the sources whose table names files, in the column `file`."""

    root: PathOrUrl | None = None
    _: KW_ONLY
    file: Name | None = None
    path_keys = ("path", "root")

    def _root(self, sheet: Sheet) -> Location:
        return (sheet.folder or Path.cwd()) if self.root is None else existing(self.root, "root", "folder")


def check_target(target: Names | None, target_type: str | None, separator: str | None) -> None:
    if target_type and not several(target):
        raise ConfigError("`target_type` needs a `target`. Name its column.", key="target_type")
    if separator and target_type != "multi_label":
        raise ConfigError(
            "`separator` is for `target_type: multi_label`. What separates cells is `delimiter`.", key="separator"
        )
