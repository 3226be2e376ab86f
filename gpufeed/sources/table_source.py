"""What the sources that read a table share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from gpufeed.errors import ConfigError, warn
from gpufeed.sources.base import ImageSource, Source, Split, existing
from gpufeed.sources.samples import Samples
from gpufeed.sources.tables.options import Name, Names, Reading, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.sheet import Sheet

FillValue = Annotated[float, Field(ge=-3e38, le=3e38)]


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

    def _open(self, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        from gpufeed.sources.tables.read import release_memory

        source = existing(self.path, "path", "file") if isinstance(self.path, Path) else self.path
        try:
            return self._read(source, fitted, split)
        finally:
            release_memory()

    def _read(self, source: Any, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        from gpufeed.sources.tables.read import read_table

        trained = (fitted or {}).get("decimal")
        sheet = read_table(source, self, pad=self._pads, spelled=self._spelled(), trained_mark=trained)
        sheet = self._settle_empty_rows(sheet, fitted)
        samples, mark = self._samples(sheet, fitted, split), sheet.origin.fitted_mark()
        if doubt := next((column.doubt for column in sheet.columns if column.doubt), None):
            warn(f"{doubt} Until then it is read as a fraction.")
        return replace(samples, fitted=samples.fitted | {"decimal": mark}) if mark else samples

    def _settle_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> Sheet:
        if len(sheet.places.empty):
            sheet.remarks.append(f"Blank rows are left out: {len(sheet.places.empty):,}.")
        return sheet

    def _spelled(self) -> tuple[Name, ...] | None:
        """The only columns that may be read as something other than numbers, if the settings tell."""
        return None

    def _samples(self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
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
