"""Rows of numbers and categories, with a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.sources.base import Split
from gpufeed.sources.columns import Array
from gpufeed.sources.fitted import settings_like
from gpufeed.sources.samples import Samples
from gpufeed.sources.table_source import FillValue, TableSource, check_target
from gpufeed.sources.tables.options import Name, Names, TargetType, several
from gpufeed.sources.windows import rows_for_windows, unbroken, windowed

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.sheet import Sheet
    from gpufeed.sources.tables.targets import Target


@dataclass(frozen=True)
class Table(TableSource):
    """A table's rows as float32 `features`, and its `target` columns as a class or as floats.

    Args:
        path: A CSV or Parquet file. In Python also a DataFrame or an Arrow table.
        target: The target's column, or a list of them.
        target_type: `class`, `float` or `multi_label`. The default is guessed, except for whole numbers.
        separator: What separates the labels in a `multi_label` cell. The default is guessed.
        features: The feature columns, in order. The default is all the others.
        drop: Columns to leave out.
        categorical: Columns to encode as one-hot, or a mapping from each to `one_hot` or `codes`.
        unseen: For a category that the training data lacks: `error`, or `ignore` to encode it as none.
        missing: For a missing cell: `error`, `drop` the row, `keep` NaN, or fill it with the `mean`, the `median` or a
            number.
        window: Makes each sample this many consecutive rows.
        horizon: How many rows after the window's last one the target is taken from.
        delimiter: What separates the cells: one character, or `tab`. The default is guessed.
        decimal: The decimal mark, `.` or `,`. The other may then group thousands. The default is guessed.
        encoding: The encoding of the text. Without it, Unicode is recognised, and Windows-1252 is guessed with a
            warning.
        header: False if the file has no header, a list of names for such a file, or True if the names are numbers.
        skip_rows: The number of lines above the header. The default is guessed.
        na_values: More cells that count as missing, such as `?` or -999.
        keep_default_na: Whether `NA`, `null`, `NaN` and the like count as missing.
    """

    _: KW_ONLY
    target: Names | None = None
    target_type: TargetType | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    features: Names | None = None
    drop: Names = ()
    categorical: Names | dict[Name, Literal["one_hot", "codes"]] = ()
    unseen: Literal["error", "ignore"] = "error"
    missing: Literal["error", "drop", "mean", "median", "keep"] | FillValue = "error"
    window: Annotated[int, Field(gt=0)] | None = None
    horizon: Annotated[int, Field(ge=0)] = 1

    def _check(self) -> None:
        check_target(self.target, self.target_type, self.separator)
        if self.horizon != 1 and not (self.window and several(self.target)):
            raise ConfigError("`horizon` needs a `window` and a `target`. Set them, or remove it.", key="horizon")

    def _spelled(self) -> tuple[Name, ...]:
        categorical = self.categorical if isinstance(self.categorical, dict) else several(self.categorical)
        return (*categorical, *several(self.drop), *(() if self.target_type == "float" else several(self.target)))

    def _settle_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> Sheet:
        """They are samples wherever `missing` can make one of them. Otherwise they cost nothing but their windows."""
        empty = sheet.places.empty
        if not len(empty):
            return sheet
        count = f"{len(empty):,}, first row {empty[0]}"
        if self._takes_empty_rows(sheet, fitted):
            sheet.warn(f"Rows without any value follow `missing`: {count}. If they are not samples, remove them.")
            return sheet.with_empty_rows()
        meant = self.missing == "drop" or empty[0] > sheet.places.rows[-1]  # type: ignore[index]
        (sheet.remarks.append if meant else sheet.warn)(f"Blank rows are left out: {count}.")
        return sheet

    def _takes_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> bool:
        from gpufeed.sources.tables.targets import Target

        targets = [sheet.column(name, "target") for name in several(self.target)]
        if not targets or self.missing != "keep":
            return not targets and self.missing not in ("error", "drop")
        return (
            Target(replace(sheet, remarks=[]), targets, self.target_type, self.separator, fitted or {}).kind != "class"
        )

    def _samples(self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split) -> Samples:
        from gpufeed.sources.tables import missing
        from gpufeed.sources.tables.features import Features
        from gpufeed.sources.tables.targets import Target

        targets = [sheet.column(name, "target") for name in several(self.target)]
        trained = fitted if fitted and "features" in fitted else None
        encodings = self._encodings(sheet)
        chosen = self._feature_columns(sheet, targets, encodings, trained)
        target = Target(sheet, targets, self.target_type, self.separator, fitted or {}) if targets else None
        features = Features(sheet, chosen, encodings, self.missing)

        target_gaps = target.gaps if target else []
        if self.missing == "error":
            missing.refuse(features.gaps + target_gaps, "Set `missing` to drop, mean, median, keep or a number.")
        elif self.missing != "drop" and target and (self.missing != "keep" or target.kind == "class"):
            missing.refuse(target_gaps, "A target is never made up: remove the row, or set `missing` to drop.")
        rows = missing.complete_rows(sheet, features.gaps + target_gaps if self.missing == "drop" else [])

        strata = target.strata(rows) if target else None
        members = rows_for_windows(split, len(rows)) if self.window else split(len(rows), strata)
        rows = rows if members is None else rows[members]
        matrix = features.encode(rows, trained, self.unseen == "ignore")
        if fitted is not None and trained is None and (matrix.fitted["categories"] or matrix.fitted["fill"]):
            sheet.warn("`fit_on` is not from a table, so the categories and fill values are fitted on this one.")
        fitted = matrix.fitted | settings_like(self._settings(chosen, encodings, target), trained)
        columns = {
            "features": Array(
                matrix.values, "features", constant=True, names=matrix.names, categorical=matrix.categorical
            )
        }
        samples = Samples(columns, ("features",), len(rows), fitted=fitted)
        if target:
            encoded = target.encode(rows)
            columns["target"] = Array(encoded.values, constant=True)
            samples = replace(
                samples,
                fields=("features", "target"),
                classes=encoded.classes,
                label_field="target" if target.kind == "class" else None,
                fitted=fitted | encoded.fitted,
            )
        if members is not None:
            columns["index"] = Array(np.asarray(members, np.int64), constant=True)
        if self.window:
            samples = self._windows(samples, columns, self.window, rows, sheet)
        return replace(samples, notes=sheet.notes)

    def _feature_columns(
        self,
        sheet: Sheet,
        targets: list[SheetColumn],
        encodings: Mapping[SheetColumn, str],
        trained: Mapping[str, Any] | None,
    ) -> dict[str, SheetColumn]:
        """The features in order, by the name that each has in the training data."""
        from gpufeed.sources.tables.lists import spread

        dropped = {sheet.column(name, "drop") for name in several(self.drop)}
        if self.features is None:
            unwanted = dropped | set(targets)
            wanted = [column for column in sheet.columns if column not in unwanted and not column.is_index]
            for column in sheet.columns:
                if column.is_index and column not in unwanted:
                    sheet.remarks.append(f"The index column {column.name!r} is not a feature (`features`).")
        else:
            wanted = [sheet.column(name, "features") for name in several(self.features)]
            if len(set(wanted)) < len(wanted):
                twice = next(column for column in wanted if wanted.count(column) > 1)
                raise ConfigError(f"`features` lists {twice.name!r} twice. Remove one.", key="features")
            wanted = [column for column in wanted if column not in dropped]
        if not wanted:
            raise ConfigError(f"{sheet.name}: no column is left as a feature. Check `features` and `drop`.")
        wanted = [part for column in wanted for part in ([column] if column in encodings else spread(column))]
        sheet = replace(sheet, columns=list(dict.fromkeys([*sheet.columns, *wanted])))
        if trained is None:
            return {column.name: sheet.column(column.name, "features") for column in wanted}

        chosen, allowed = {}, set(wanted)
        for name in trained["features"]:
            found = sheet.find(name)
            if found is None:
                hint = suggest(name, (column.name for column in wanted))
                raise DataError(f"{sheet.name}: it lacks {name!r}, a feature of the training data. Add it. {hint}")
            if found not in allowed:
                raise ConfigError(
                    f"{name!r} is a feature of the training data, but not of {sheet.name}. "
                    "Give both the same `features`, `drop` and `target`."
                )
            chosen[name] = found
        if extra := sorted(column.name for column in allowed - set(chosen.values())):
            if longer := [name for name in extra if name.endswith("]") and f"{name.rpartition('[')[0]}[0]" in chosen]:
                raise DataError(
                    f"{sheet.name}: it has {longer[0]!r}, but the training data's lists are shorter. Pad or cut them."
                )
            sheet.warn(f"The columns {extra[:5]} are not features of the training data, and are left out.")
        return chosen

    def _settings(
        self, chosen: Mapping[str, SheetColumn], encodings: Mapping[SheetColumn, str], target: Target | None
    ) -> dict[str, Any]:
        categorical = {name: encodings[column] for name, column in chosen.items() if column in encodings}
        horizon = {"horizon": self.horizon} if self.window and target else {}
        return {"categorical": categorical, **horizon}

    def _encodings(self, sheet: Sheet) -> dict[SheetColumn, str]:
        given = self.categorical
        encodings = given if isinstance(given, dict) else dict.fromkeys(several(given), "one_hot")
        return {sheet.column(name, "categorical"): encoding for name, encoding in encodings.items()}

    def _windows(
        self, samples: Samples, columns: dict[str, Array], window: int, rows: np.ndarray, sheet: Sheet
    ) -> Samples:
        span = window + (self.horizon if "target" in columns else 0)
        starts = unbroken(sheet.positions_in_file(rows), span, sheet.name)
        count = len(rows) - span + 1
        views = {"features": replace(columns["features"], data=windowed(columns["features"].data, window, count))}
        if "target" in columns:
            views["target"] = replace(columns["target"], data=columns["target"].data[span - 1 :])
        if len(starts) < count:
            sheet.remarks.append(f"{count - len(starts):,} windows would span a dropped row, and are left out.")
        return replace(samples, columns=views, length=count, rows=starts if len(starts) < count else None)
