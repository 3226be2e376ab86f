"""Whole numbers that follow from a sample's index, and arithmetic on them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from gpufeed.columns.rows import row_reader
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing.proxies import NoMatch
from gpufeed.swap.values import Listed, Rows

#: No table with a number for each sample is computed for more samples than this.
_LONGEST_TABLE = 2**27
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_FORMS = ("python", "array", "tensor")


@dataclass(frozen=True, eq=False)
class Index:
    """`scale * i + offset` for the sample i, or with a `table`, `scale * table[i] + offset`."""

    scale: int = 1
    offset: int = 0
    table: np.ndarray | None = None
    #: Whose number it is, as for Rows.
    form: Literal["python", "array", "tensor"] = "python"

    def values(self, length: int) -> np.ndarray:
        """The number for each of the samples."""
        if self.table is None and length > _LONGEST_TABLE:
            raise NoMatch(f"It needs a table of indices for more than {_LONGEST_TABLE:,} samples.")
        counted = np.arange(length) if self.table is None else self.table
        return counted if (self.scale, self.offset) == (1, 0) else self.scale * counted + self.offset

    def bounds(self, length: int) -> tuple[int, int]:
        """Its lowest and its highest value."""
        ends = (0, length - 1) if self.table is None else (int(self.table.min()), int(self.table.max()))
        lowest, highest = sorted(self.scale * end + self.offset for end in ends)
        return lowest, highest


def whole_number(value: Any) -> int:
    """The value as an int, if it is Python's or NumPy's integer."""
    if type(value) is not int and not isinstance(value, np.integer):
        raise NoMatch
    return operator.index(value)


def as_index(value: Any, stacker: Stacker, length: int) -> Index:
    """A value that each sample looks up, as an Index. It is read anew for each pass, even if declared constant."""
    if isinstance(value, Index):
        return value
    rows = stacker.forgetful.rows(value) if isinstance(value, Listed) else value
    if not isinstance(rows, Rows) or rows.ndim or rows.dtype not in (torch.int32, torch.int64) or not rows.data.is_cpu:
        raise NoMatch
    if not length or (rows.picks is None and len(rows.data) < length):
        raise NoMatch("Its table of indices is too short.")
    read, picks = row_reader(rows.data), rows.picks

    def numbers(samples: np.ndarray) -> np.ndarray:
        return read(samples if picks is None else picks[samples]).astype(np.int64, copy=False)

    table = numbers(np.arange(length))
    if stacker.watch.checks_rows and not rows.never_changes:
        stacker.watch.row_checks.append(lambda samples: numbers(samples).tobytes() == table[samples].tobytes())
    return Index(table=table, form=rows.form)


def operated(function: Callable[..., Any], sides: list[Any], length: int) -> Index | bool:
    """Apply an operator to indices. A comparison has to give one answer for all samples, as a check of bounds does."""
    if function is operator.neg:
        function, sides = operator.sub, [0, *sides]
    if function in _ORDERINGS:
        gap: Any = operated(operator.sub, sides, length)
        answers = {function(end, 0) for end in gap.bounds(length)}
        if len(answers) > 1:
            raise NoMatch("It depends on the sample.")
        return answers.pop()
    if function not in _ARITHMETIC:
        raise NoMatch
    first, second = map(_as_index, sides)
    form = max(first.form, second.form, key=_FORMS.index)
    table = first.table if first.scale else second.table
    if function in (operator.add, operator.sub) and (first.table is second.table or not (first.scale and second.scale)):
        return Index(function(first.scale, second.scale), function(first.offset, second.offset), table, form)
    if function is operator.mul and not (first.scale and second.scale):
        return Index(
            first.scale * second.offset + second.scale * first.offset, first.offset * second.offset, table, form
        )
    others = second.values(length)
    if function in (operator.floordiv, operator.mod) and not others.all():
        raise NoMatch("It divides by zero.")
    return Index(table=function(first.values(length), others), form=form)


def _as_index(side: Any) -> Index:
    return (
        side
        if isinstance(side, Index)
        else Index(0, whole_number(side), form="python" if type(side) is int else "array")
    )
