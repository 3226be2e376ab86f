"""What the sources that read a table share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field, PlainValidator, WithJsonSchema

from gpufeed.errors import ConfigError, warn
from gpufeed.io.locations import Location, PathOrUrl, StorageOptions, location
from gpufeed.sources.base import ImageSource, Source, Split, existing
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.splits import columns_of, holdouts_of
from gpufeed.sources.tables.finding import find_files
from gpufeed.sources.tables.options import Name, Names, NoTarget, Reading, is_dataset, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.sheet import Sheet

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
    """Base of the sources that read CSV or Parquet files, or a table in memory."""

    path: Annotated[Any, PlainValidator(_table), WithJsonSchema(_PATHS)]
    _: KW_ONLY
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
            source = find_files(source)
            in_time = getattr(self, "window", None) or any(own.last for own in holdouts_of(split).values())
            if in_time and source.doubtful_order:
                warn(source.doubtful_order)
        try:
            return self._read(source, fitted, split, fields)
        finally:
            release_memory()

    def _read(self, source: Any, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]) -> Samples:
        from gpufeed.sources.tables.read import read_table

        trained = (fitted or {}).get("decimal")
        spelled, used = (
            None if names is None else (*names, *fields, *columns_of(split))
            for names in (self._spelled(), self._used())
        )
        sheet = read_table(source, self, pad=self._pads, spelled=spelled, trained_mark=trained, used=used)
        self._require_target(sheet)
        sheet = self._settle_empty_rows(sheet, fitted)
        samples, mark = self._samples(sheet, fitted, split, fields), sheet.origin.fitted_mark()
        if doubt := next((column.doubt for column in sheet.columns if column.doubt), None):
            warn(f"{doubt} Until then it is read as a fraction.")
        return replace(samples, fitted=samples.fitted | {"decimal": mark}) if mark else samples

    def _require_target(self, sheet: Sheet) -> None:
        names = several(getattr(self, "target", None))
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
class ImageTableSource(ImageSource, TableSource):
    """Base of the sources whose table names image files, in the column `file`."""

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
