"""Rows of numbers and categories, with a target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from gpufeed.columns import Array, Column
from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.sources.arrays.sliding import refuse_random, windowed
from gpufeed.sources.base import Split
from gpufeed.sources.fitted import settings_like
from gpufeed.sources.samples import Samples
from gpufeed.sources.splitting.splits import columns_of
from gpufeed.sources.tables.base import FillValue, TableSource, check_target
from gpufeed.sources.tables.options import Name, Names, TargetType, several

if TYPE_CHECKING:
    from gpufeed.sources.tables.column import SheetColumn
    from gpufeed.sources.tables.missing import Gap
    from gpufeed.sources.tables.precision import Numbers
    from gpufeed.sources.tables.sheet import Sheet
    from gpufeed.sources.tables.targets import Target


@dataclass(frozen=True)
class Table(TableSource):
    """A table's rows as float32 `features`, and its `target` columns as a class or as floats.

    With `unseen="ignore"`, an unseen category is zeros in `one_hot` and -1 in `codes`. If every feature is an
    embedding, there is no field `features`. Numbers as categories are sorted as numbers, and codes such as `007` keep
    their leading zeros. An ordered pandas category and a `ClassLabel` keep their unused values, and other data is
    matched with them by name. Classes that differ only in letter case stay different, with a warning.

    With `missing="keep"`, a missing category is NaN in `codes`. A row whose cells are all empty is a row of missing
    values, with a warning. If that would be an error, the row is left out, so a spreadsheet's spacer rows do no harm.
    The field `index` counts the rows that `missing="drop"` leaves, from 0, before any are held out.

    A cell may hold a Parquet list, or a list, a tuple or a set as Python, NumPy or JSON print it, such as `[1.5 2. ]`
    or `{1, 5}`. A Parquet list of names is `multi_label` by default. Without a `separator`, plain text is split at the
    first of `|`, `;` and `,` that the column holds, or else at spaces. An empty list or CSV cell is no labels, and a
    null list or `NA` is missing.

    Values that lie close together, such as Unix times, are standardized before they are rounded to float32.

    A window's `stride` counts from the start of each run of rows. Its `index` is its first row, and a column in
    `output.fields` gives the value of its last row.

    Args:
        path: A CSV, JSON Lines or Parquet file, a folder or a glob of them, or a list, on disk or at a URL. In Python
            also a DataFrame, an Arrow table or a `datasets.Dataset`.
        target: The target's column, or a list of them.
        target_type: `class`, `float` or `multi_label`. The default is guessed, except for whole numbers.
        separator: What separates the labels in a `multi_label` cell. The default is guessed.
        features: The feature columns, in order. The default is all the others.
        drop: Columns to leave out.
        categorical: Columns to encode as one-hot, or a mapping from each to `one_hot`, `codes` or `embedding`.
            The last go to the int64 field `categories`, where 0 stands for missing and unseen values.
        unseen: For a category that the training data lacks: `error`, or `ignore` to encode it as none.
        missing: For a missing cell: `error`, `drop` the row, `keep` NaN, or fill it with the `mean`, the `median` or a
            number.
        window: Makes each sample this many consecutive rows.
        horizon: How many rows after the window's last one the target is taken from.
        target_steps: Gives each window the targets of this many consecutive rows, from the `horizon` on.
        stride: How many rows lie from the start of one window to that of the next.
        series: The column that tells several series apart. No window holds rows of two.
        time: The column, or the columns, by which windows and `last` splits order the rows. The default is the rows'
            own order, which must agree with any column of dates. False takes that order as it is.
        delimiter: What separates the cells: one character, or `tab`. The default is guessed.
        decimal: The decimal mark, `.` or `,`. The other may then group thousands. The default is guessed.
        encoding: The encoding of text that has no byte-order mark, such as `cp1252`. The default is UTF-8.
        header: False if the file has no header, a list of names for such a file, or True if the names are numbers.
        skip_rows: The number of lines above the header. The default is guessed.
        na_values: More cells that count as missing, such as `?` or -999.
        keep_default_na: Whether `NA`, `null`, `NaN` and the like count as missing.
        storage_options: What fsspec needs for URLs.
    """

    _: KW_ONLY
    target: Names | None = None
    target_type: TargetType | None = None
    separator: Annotated[str, Field(min_length=1)] | None = None
    features: Names | None = None
    drop: Names = ()
    categorical: Names | dict[Name, Literal["one_hot", "codes", "embedding"]] = ()
    unseen: Literal["error", "ignore"] = "error"
    missing: Literal["error", "drop", "mean", "median", "keep"] | FillValue = "error"
    window: Annotated[int, Field(gt=0)] | None = None
    horizon: Annotated[int, Field(ge=0)] = 1
    target_steps: Annotated[int, Field(gt=0)] | None = None
    stride: Annotated[int, Field(gt=0)] = 1
    series: Name | None = None

    def _check(self) -> None:
        check_target(self.target, self.target_type, self.separator)
        for key, given in ("horizon", self.horizon != 1), ("target_steps", self.target_steps):
            if given and not (self.window and several(self.target)):
                raise ConfigError(f"`{key}` needs a `window` and a `target`. Set them, or remove it.", key=key)
        for key, given in ("stride", self.stride != 1), ("series", self.series is not None):
            if given and not self.window:
                raise ConfigError(f"`{key}` needs a `window`. Set it, or remove `{key}`.", key=key)

    def _spelled(self) -> tuple[Name, ...]:
        categorical = self.categorical if isinstance(self.categorical, dict) else several(self.categorical)
        targets = () if self.target_type == "float" else several(self.target)
        return (*categorical, *several(self.drop), *several(self.series), *targets)

    def _settle_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> Sheet:
        """They are samples wherever `missing` can make one of them. Otherwise they cost nothing but their windows."""
        empty = sheet.places.empty
        if not len(empty):
            return sheet
        count = f"{len(empty):,}, first {sheet.places.first_empty()}"
        if self._takes_empty_rows(sheet, fitted):
            sheet.warn(f"Rows without any value follow `missing`: {count}. If they are not samples, remove them.")
            return sheet.with_empty_rows()
        meant = self.missing == "drop" or empty[0] > sheet.places.rows[-1]  # type: ignore[index]
        (sheet.remarks.append if meant else sheet.warn)(f"Blank rows are left out: {count}.")
        return sheet

    def _takes_empty_rows(self, sheet: Sheet, fitted: Mapping[str, Any] | None) -> bool:
        if self._time_names:  # they have no place in time
            return False
        if not self._target_names:
            return self.missing not in ("error", "drop")
        target = self._target(replace(sheet, remarks=[]), fitted) if self.missing == "keep" else None
        return target is not None and target.kind != "class"

    def _samples(
        self, sheet: Sheet, fitted: Mapping[str, Any] | None, split: Split, fields: tuple[str, ...]
    ) -> Samples:
        from gpufeed.sources.tables import further
        from gpufeed.sources.tables.features import Features
        from gpufeed.sources.tables.members import members_and_all, window_starts

        targets = [sheet.column(name, "target") for name in several(self.target)]
        trained = fitted if fitted and "features" in fitted else None
        encodings = self._encodings(sheet)
        own = ["features", *["categories"] * ("embedding" in encodings.values()), *["target"] * bool(targets), "index"]
        passed = further.passed_columns(sheet, fields, own)
        mentioned = [*columns_of(split), *self._time_names]
        named = {*passed.values(), *filter(None, map(sheet.find, mentioned))}
        chosen = self._feature_columns(sheet, targets, encodings, trained, named)
        target = self._target(sheet, fitted)
        features = Features(sheet, chosen, encodings, self.missing, trained)

        deciding = target or self._left_out_target(sheet, fitted, split)
        rows = self._usable_rows(sheet, features.gaps, deciding)
        timeline = self._timeline(sheet, split, self._series(sheet))
        if self.window:
            refuse_random(split, len(rows))
        members, in_any = members_and_all(sheet, rows, split, deciding.strata(rows) if deciding else None, timeline)
        all_rows, starts = rows[in_any], None
        if self.window and timeline:
            members = np.arange(len(rows)) if members is None else members
            members = members[np.argsort(timeline.places[rows[members]], kind="stable")]
            starts = window_starts(sheet, rows[members], split, timeline, self._span, self.stride)
        rows = rows if members is None else rows[members]

        matrix = features.encode(rows, self.unseen == "ignore")
        if fitted is not None and trained is None and (matrix.fitted["categories"] or matrix.fitted["fill"]):
            sheet.warn("`fit_on` is not from a table, so the categories and fill values are fitted on this one.")
        fitted = matrix.fitted | settings_like(self._settings(chosen, encodings, target), trained)
        encoded = target.encode(rows, all_rows) if target else None
        arrays = matrix.fields | ({"target": encoded.column} if encoded else {})
        count = len(rows) - self._span + 1
        columns: dict[str, Column] = {name: self._view(name, array, count) for name, array in arrays.items()}
        if members is not None:
            columns["index"] = Array(np.asarray(members[:count], np.int64), never_changes=True)
        last_rows = rows[(self.window or 1) - 1 :][:count]
        return Samples(
            columns | {name: further.as_field(column, last_rows) for name, column in passed.items()},
            tuple(arrays),
            count,
            None if starts is None or len(starts) == count else starts,
            encoded.classes if encoded else (),
            "target" if target and target.kind == "class" and not self.target_steps else None,
            fitted | (encoded.fitted if encoded else {}),
            sheet.notes,
        )

    def _usable_rows(self, sheet: Sheet, gaps: list[Gap], target: Target | None) -> np.ndarray:
        """The rows that `missing` leaves. `gaps` are those of the features."""
        from gpufeed.sources.tables import missing

        target_gaps = target.gaps if target else []
        if self.missing == "drop":
            return missing.complete_rows(sheet, gaps + target_gaps)
        target_gaps = target_gaps if self._target_names else []
        if self.missing == "error":
            missing.refuse(gaps + target_gaps, "Set `missing` to drop, mean, median, keep or a number.")
        elif target and (self.missing != "keep" or target.kind == "class"):
            missing.refuse(target_gaps, "A target is never made up: remove the row, or set `missing` to drop.")
        return np.arange(len(sheet))

    def _feature_columns(
        self,
        sheet: Sheet,
        targets: list[SheetColumn],
        encodings: Mapping[SheetColumn, str],
        trained: Mapping[str, Any] | None,
        named: set[SheetColumn],
    ) -> dict[str, SheetColumn]:
        """The features in order, by the name that each has in the training data.

        A column that a split or the output has `named` stays a feature if it can be one, so neither changes a model.
        """
        from gpufeed.sources.tables.lists import holds_numbers, spread

        dropped = {sheet.column(name, "drop") for name in several(self.drop)}
        if self.features is None:
            aside = {one for one in named if one.kind in ("text", "mixed", "other") and not holds_numbers(one)}
            aside |= {sheet.column(name, "series") for name in several(self.series)}
            unwanted = dropped | set(targets) | (aside - encodings.keys())
            wanted = [column for column in sheet.columns if column not in unwanted and not column.is_index]
            for column in sheet.columns:
                if column.is_index and column not in unwanted:
                    sheet.remarks.append(f"The index column {column.name!r} is not a feature (`features`).")
                elif column in named and column not in unwanted and column not in encodings and trained is None:
                    sheet.remarks.append(f"Column {column.name!r} is also a feature (`drop`).")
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
        if extra := sorted(column.name for column in allowed - named - set(chosen.values())):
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
        steps = {"target_steps": self.target_steps} if self.target_steps else {}
        return {"categorical": categorical, **horizon, **steps}

    def _encodings(self, sheet: Sheet) -> dict[SheetColumn, str]:
        given = self.categorical
        encodings = given if isinstance(given, dict) else dict.fromkeys(several(given), "one_hot")
        return {sheet.column(name, "categorical"): encoding for name, encoding in encodings.items()}

    @property
    def _span(self) -> int:
        """How many rows a sample reaches over."""
        ahead = self.horizon + (self.target_steps or 1) - 1 if several(self.target) else 0
        return self.window + ahead if self.window else 1

    def _series(self, sheet: Sheet) -> np.ndarray | None:
        """Each row's series, by number."""
        from gpufeed.sources.tables import missing

        if self.series is None:
            return None
        column = sheet.column(self.series, "series")
        codes = column.labels().codes
        missing.refuse(missing.gaps_in([(column, codes < 0)]), "Every row must name its series.")
        return codes

    def _view(self, name: str, array: Numbers, count: int) -> Numbers:
        """The field by the row at which a window starts."""
        if not self.window:
            return array
        if name != "target":
            return replace(array, data=windowed(array.data, self.window, count))
        first = self.window - 1 + self.horizon
        data = windowed(array.data[first:], self.target_steps, count) if self.target_steps else array.data[first:]
        return replace(array, data=data, exact={at: exact[first:] for at, exact in array.exact.items()})
