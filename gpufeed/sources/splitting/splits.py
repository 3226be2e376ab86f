"""Which rows of the training source each split of a pipeline file holds out.

If a file has several kinds of split, `where` takes its rows first. Then come `last`, groups and random fractions, each
as a share of the rows that `where` left. Folds divide what remains.

- A `fraction` takes its share of each class, to within one sample. Several are taken in the file's order, so adding one
  at the end leaves the earlier ones as they are.
- With a `group`, the fraction is a share of the rows, and of each class, as nearly as whole groups allow. The order of
  the rows does not matter, but adding a second split by the same group assigns all groups anew.
- Splits with `last` follow each other in the file's order. In a folder, `frame2` counts as earlier than `frame10`.
- In a `where`, a date alone matches a timestamp at midnight.
- The sizes of folds differ by at most one sample, in all and in each class, unless they are made of groups.

A split depends only on the number of samples, their order, their classes and the columns that it names. Leaving out a
table's target, for predictions, moves no sample.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field

from gpufeed.base.spec import Spec
from gpufeed.columns import Column
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest, warn
from gpufeed.sources.base import Split
from gpufeed.sources.splitting import shares

TRAIN = "train"
_LEFT, _UNUSED = -1, -2
_ONE = ((), (1,))

_Cell = str | bool | int | float | None
_Where = Annotated[dict[str, _Cell | Annotated[tuple[_Cell, ...], Field(min_length=1)]], Field(min_length=1)]


@dataclass(frozen=True)
class Holdout(Spec):
    """The rows of the training source that this split holds out: by `where`, as a `fraction`, or as a `fold`."""

    fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    where: _Where | None = None
    group: str | int | None = None
    last: bool = False
    fold: Annotated[int, Field(ge=0)] | None = None
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    tag = "splits"

    def _check(self) -> None:
        if self.fold is None and self.folds is not None:
            raise ConfigError("`folds` needs `fold`, the one that is held out, counted from 0. Add it.", key="folds")
        if self.fold is not None and self.fold >= (self.folds or 0):
            fix = f"They count from 0, so the last is {self.folds - 1}." if self.folds else "Add `folds`, their number."
            raise ConfigError(f"There is no `fold` {self.fold} among the folds. {fix}", key="fold")
        ways = [key for key in ("where", "fraction", "fold") if getattr(self, key) is not None]
        if len(ways) > 1:
            raise ConfigError(f"A split is chosen by `{ways[0]}` or by `{ways[1]}`. Remove one.", key=ways[1])
        if self.last and (self.fraction is None or self.group is not None):
            raise ConfigError("`last` needs a `fraction`, and takes no `group`. Correct the split.", key="last")
        if self.group is not None and ways in ([], ["where"]):
            raise ConfigError("`group` needs a `fraction` or a `fold`. Add one, or remove it.", key="group")


class Cells(NamedTuple):
    """A column as a split reads it."""

    #: The distinct values in sorted order, how each is written, and each row's number among them, or -1.
    values: list[Any]
    spellings: list[str]
    codes: np.ndarray


#: From a column's name, and the key that names it, to its cells.
Lookup = Callable[[str, str], Cells]


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The Split called `name`. `train` gets what the `holdouts` leave.

    Whatever their order, `where` takes its rows first, then `last`, groups, other fractions and folds.
    """

    holdouts: Mapping[str, Holdout]
    name: str
    lookup: Lookup | None = None
    #: Each row's series, of which `last` takes the ends, and its place in time if that is not its own.
    series: np.ndarray | None = None
    times: np.ndarray | None = None
    #: The settings that name a table's target in the pipeline file. They decide the members even if it is left out.
    target: Mapping[str, Any] | None = None

    def __call__(self, length: int, labels: np.ndarray | None) -> np.ndarray:
        return self.members(self.owners(length, labels))

    def members(self, owners: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(owners == (_LEFT if self.name == TRAIN else [*self.holdouts].index(self.name)))
        if not len(rows) and self.name == TRAIN:
            raise DataError(f"The other splits leave none of the {len(owners):,} samples to train on. Hold out fewer.")
        own = self.holdouts.get(self.name, Holdout())
        if own.fraction is not None or own.fold is not None:
            matched = [number for number, other in enumerate(self.holdouts.values()) if other.where]
            _check_size(self.name, own, len(rows), int(np.count_nonzero(~np.isin(owners, [*matched, _UNUSED]))))
        return rows

    def owners(self, length: int, labels: np.ndarray | None) -> np.ndarray:
        """Each row's split, by its place among the `holdouts`. A negative number is `train`, or no split."""
        strata = np.zeros(length, np.int64) if labels is None else np.asarray(labels)
        owners, names = self._by_where(length), [*self.holdouts]
        base = np.count_nonzero(owners == _LEFT)
        others = sorted((name for name in names if not self.holdouts[name].where), key=self._turn)
        for _, together in itertools.groupby(others, self._turn):
            if len(rows := np.flatnonzero(owners == _LEFT)):
                dealt = list(together)
                with _about(dealt[0]):
                    parts = self._deal([self.holdouts[name] for name in dealt], rows, strata[rows], int(base))
                for part, name in enumerate(dealt):
                    fold = self.holdouts[name].fold
                    owners[rows[parts == (part if fold is None else fold)]] = names.index(name)
        return owners

    def in_any(self, owners: np.ndarray) -> np.ndarray:
        """A mask of the rows that this split, or one beside it, has."""
        return owners != _UNUSED

    def periods(self, owners: np.ndarray) -> np.ndarray:
        """For each row: 1 and up in the `last` splits, 0 before them, and -1 where `where` has decided."""
        periods = np.where(owners == _UNUSED, -1, 0)
        later = itertools.count(1)
        for number, own in enumerate(self.holdouts.values()):
            periods[owners == number] = -1 if own.where else next(later) if own.last else 0
        return periods

    def _turn(self, name: str) -> tuple[bool, bool, bool, str]:
        own = self.holdouts[name]
        return not own.last, own.fold is not None, own.group is None, str(own.group)

    def _by_where(self, length: int) -> np.ndarray:
        owners, names = np.full(length, _LEFT), [*self.holdouts]
        for name in sorted(names, key=lambda name: name == TRAIN):
            if where := self.holdouts[name].where:
                with _about(name):
                    matches = self._matches(where)
                    if name == TRAIN:
                        owners[(owners == _LEFT) & ~matches] = _UNUSED
                    elif len(shared := owners[matches & (owners != _LEFT)]):
                        raise ConfigError(
                            f"{len(shared):,} samples match the `where` of {names[shared[0]]!r} too. Narrow one.",
                            key="where",
                        )
                    else:
                        owners[matches] = names.index(name)
        return owners

    def _matches(self, where: Mapping[str, Any]) -> np.ndarray:
        masks = []
        for column, given in where.items():
            cells = self._cells(column, "where")
            found = {value: _codes_of(value, cells) for value in (given if isinstance(given, tuple) else [given])}
            masks.append(np.isin(cells.codes, [code for codes in found.values() for code in codes]))
            for value in (value for value, codes in found.items() if not codes):
                problem = f"no sample has {value!r} in {column!r}. {suggest(value, cells.values[:10_000])}"
                if not masks[-1].any():
                    raise DataError(f"`where`: {problem}", key="where")
                warn(f"a split's `where`: {problem}")
        if not (matches := np.logical_and.reduce(masks)).any():
            raise DataError(f"no sample matches all of `where`: {dict(where)}. Widen it.", key="where")
        return matches

    def _deal(self, holdouts: Sequence[Holdout], rows: np.ndarray, strata: np.ndarray, base: int) -> np.ndarray:
        """The parts of `rows`. A fraction is a share of `base` rows, of which other splits have taken some."""
        first = holdouts[0]
        wanted = [shares.exact(shares.exact(own.fraction or 0) * Fraction(base, len(rows))) for own in holdouts]
        if sum(wanted) >= 1:
            raise DataError(f"the other splits leave only {len(rows):,} samples. Lower `fraction`.", key="fraction")
        if first.last:
            series = np.zeros_like(rows) if self.series is None else self.series[rows]
            return shares.from_the_end(wanted, series, rows if self.times is None else self.times[rows])
        if first.group is None:
            return shares.in_folds(first.folds, strata) if first.folds else shares.at_random(wanted, strata)
        groups = self._cells(str(first.group), "group").codes[rows]
        if lacking := np.count_nonzero(groups < 0):
            raise DataError(
                f"{lacking:,} samples have no {first.group!r}, and so no group. The first is sample "
                f"{rows[groups.argmin()]}, counted from 0. Fill them in, or remove them.",
                key="group",
            )
        wanted = [Fraction(1, first.folds)] * (first.folds - 1) if first.folds else wanted
        if (count := np.count_nonzero(np.bincount(groups))) <= len(wanted):
            raise DataError(
                f"{first.group!r} has {count} different values here, too few for {len(wanted) + 1} parts. "
                "Group by another column, or make fewer parts.",
                key="group",
            )
        return shares.in_groups(wanted, strata, groups)

    def _cells(self, column: str, key: str) -> Cells:
        if self.lookup is None:
            raise ConfigError(
                f"`{key}` names a column, and only tables and `arrays` have those. List the images in an "
                "`image_table`, or give the split a `source` of its own.",
                key=key,
            )
        return self.lookup(column, key)


def with_columns(split: Split, lookup: Lookup) -> Split:
    """The split, able to read a source's columns."""
    return replace(split, lookup=lookup) if isinstance(split, HeldOut) else split


def holdouts_of(split: Split) -> Mapping[str, Holdout]:
    return split.holdouts if isinstance(split, HeldOut) else {}


def has_last(split: Split) -> bool:
    """Whether the split, or one beside it, relies on the order of the rows in time."""
    return any(own.last for own in holdouts_of(split).values())


def dealt_by(split: Split) -> list[Holdout]:
    """The fractions and folds on which the split's members depend."""
    if not isinstance(split, HeldOut) or (split.name != TRAIN and split.holdouts[split.name].where):
        return []
    return [own for own in split.holdouts.values() if not own.where]


def columns_of(split: Split) -> list[str]:
    """The columns that the split, or one beside it, reads."""
    holdouts = holdouts_of(split).values()
    return [str(name) for own in holdouts for name in (*(own.where or ()), own.group) if name is not None]


def with_fields(split: Split, columns: Mapping[str, Column]) -> Split:
    """The split, whose columns are the fields that hold one number for each row."""

    def lookup(name: str, key: str) -> Cells:
        fitting = [own for own, column in columns.items() if column.data is not None and column.data.shape[1:] in _ONE]
        if name not in fitting:
            raise ConfigError(
                f"`{key}`: there is no field {name!r} with one number for each row. {suggest(name, fitting)}", key=key
            )
        data = columns[name].data
        numbers = np.asarray(data.cpu() if isinstance(data, torch.Tensor) else data).reshape(-1)
        values, codes = np.unique(numbers, return_inverse=True)
        return Cells(values.tolist(), list(map(str, values)), np.where(np.isnan(numbers), -1, codes))

    return with_columns(split, lookup)


def _codes_of(wanted: Any, cells: Cells) -> list[int]:
    """The values that are `wanted`: as text, or else as a time, a number or a flag. None is a missing one."""
    if wanted is None:
        return [-1] if (cells.codes < 0).any() else []
    text = str(wanted).strip()
    if found := [code for code, value in enumerate(cells.values) if str(value) == text]:
        return found
    if re.match(r"\d{4}-\d\d-\d\d", text):  # a timestamp is spelt with all its zeros
        moment = re.compile(re.escape(text.replace("T", " ")) + r"( 00)?(:00)*(\.?0*)(Z|[+-]\d{4})?")
        return [code for code, value in enumerate(cells.values) if moment.fullmatch(str(value))]
    number = {"true": 1, "false": 0}.get(text.lower())
    for read in float, int:
        with contextlib.suppress(ValueError):
            number = read(text)  # type: ignore[assignment]
    pairs = enumerate(zip(cells.values, cells.spellings, strict=True))
    return [code for code, (value, spelling) in pairs if spelling == text or value == number]


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except GpufeedError as error:
        kind = ConfigError if isinstance(error, ConfigError) else DataError
        raise kind(f"splits.{name}: {error}", key=("splits", name, *error.key)) from None


def _check_size(name: str, own: Holdout, count: int, length: int) -> None:
    reason = (
        "groups stay whole"
        if own.group is not None
        else "rows stay whole"
        if own.last or own.fraction is None
        else "every class keeps a sample for training"
    )
    if not count:
        setting = f"`folds: {own.folds}`" if own.fraction is None else f"`fraction: {own.fraction:g}`"
        raise DataError(
            f"The split {name!r} would be empty: {reason}, and the {length:,} samples leave none for {setting}. "
            "Add data, or give the split a `source` of its own."
        )
    if own.fraction is not None and not own.last:
        wanted = shares.count_of(shares.exact(own.fraction), length)
        if not (0.9 * wanted <= count if own.group is None else wanted / 2 <= count <= 2 * wanted):
            warn(f"The split {name!r} has {count:,} samples and not {wanted:,}, as {reason}.")
