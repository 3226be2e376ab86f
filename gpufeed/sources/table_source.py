"""What the sources that read a table share."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from gpufeed.errors import ConfigError, warn
from gpufeed.sources.base import ImageSource, Source, Split, existing
from gpufeed.sources.samples import Samples
from gpufeed.sources.splits import columns_of
from gpufeed.sources.tables.options import Name, Names, Reading, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.sheet import Sheet

FillValue = Annotated[float, Field(ge=-3e38, le=3e38)]
#: The settings that mean nothing without a `target`.
TARGET_KEYS = ("target_type", "separator", "horizon", "target_steps")


class NoTarget(ConfigError):
    """The table has none of the target's columns, as with new rows."""


def _in_memory(value: Any) -> Any:
    if not hasattr(value, "columns") and not hasattr(value, "__arrow_c_stream__"):
        raise ValueError("it should be a file's path, a DataFrame or an Arrow table")
    return value


@dataclass(frozen=True)
class TableSource(Source, Reading):
    """Base of the sources that read a CSV file, a Parquet file, a DataFrame or an Arrow table."""

    path: Path | SkipJsonSchema[Annotated[Any, AfterValidator(_in_memory)]]
    path_keys: ClassVar[tuple[str, ...]] = ("path",)
    #: Whether a row may end before its last columns.
    _pads: ClassVar[bool] = False

    def _open(self, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...] = ()) -> Samples:
        """`fields` are those of a batch, which may name further columns."""
        from gpufeed.sources.tables.read import release_memory

        source = existing(self.path, "path", "file") if isinstance(self.path, Path) else self.path
        try:
            return self._read(source, fitted, split, fields)
        finally:
            release_memory()

    def _read(self, source: Any, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]) -> Samples:
        from gpufeed.sources.tables.read import read_table

        trained, spelled = (fitted or {}).get("decimal"), self._spelled()
        spelled = None if spelled is None else (*spelled, *fields, *columns_of(split))
        sheet = read_table(source, self, pad=self._pads, spelled=spelled, trained_mark=trained)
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

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        """Make the samples. They must keep no part of the sheet but its places."""
        raise NotImplementedError


@dataclass(frozen=True)
class ImageTableSource(ImageSource, TableSource):
    """Base of the sources whose table names image files, in the column `file`."""

    root: Path | None = None
    _: KW_ONLY
    file: Name | None = None
    path_keys = ("path", "root")

    def _root(self) -> Path:
        if self.root is not None:
            return existing(self.root, "root", "folder")
        return existing(self.path, "path").parent if isinstance(self.path, Path) else Path.cwd()


def check_target(target: Names | None, target_type: str | None, separator: str | None) -> None:
    if target_type and not several(target):
        raise ConfigError("`target_type` needs a `target`. Name its column.", key="target_type")
    if separator and target_type != "multi_label":
        raise ConfigError(
            "`separator` is for `target_type: multi_label`. What separates cells is `delimiter`.", key="separator"
        )
