"""What a recipe was read from, so that a pass can tell whether the dataset is still that."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

#: Tells whether what a recipe has copied for the samples with these indices is still what the dataset holds.
RowCheck = Callable[[np.ndarray], bool]
_PROBES = 64


@dataclass(eq=False)
class Watch:
    """Notes what recognising a dataset has read, so that a change can be seen.

    Checking that again takes under a microsecond for a table.
    """

    #: False where nothing will be checked, or only the settings, so that no copy need be kept for comparing.
    checks_rows: bool = False
    #: Objects with the name of an attribute, and dicts or lists with a key, each with the value that was there.
    attributes: list[tuple[Any, str, Any]] = field(default_factory=list)
    entries: list[tuple[Any, Any, Any]] = field(default_factory=list)
    #: Tensors with the address of their memory, which `tensor.data = ...` changes.
    tensors: list[tuple[torch.Tensor, int]] = field(default_factory=list)
    #: Short lists and the values of short dicts, and all that they held.
    containers: list[Iterable[Any]] = field(default_factory=list)
    contents: list[Any] = field(default_factory=list)
    row_checks: list[RowCheck] = field(default_factory=list)
    #: What else has to hold before another pass may use the recipe: functions, each with the value that it gave.
    facts: list[tuple[Callable[[], Any], Any]] = field(default_factory=list)
    #: Whether a check has failed, for this recipe or an earlier one of its loader. No later pass then reuses a copy.
    was_edited: bool = False

    def forbid_reuse(self) -> None:
        """Keep the next pass from using the recipe again, as it relies on something that cannot be watched."""
        self.facts.append((lambda: False, True))

    def add_fact(self, function: Callable[[], Any]) -> None:
        """Note what `function` gives now. The next pass may use the recipe only if it still gives that."""
        self.facts.append((function, function()))

    def add_container(self, values: Iterable[Any]) -> None:
        """Note the objects that a list, or a view of a dict's values, holds now."""
        self.containers.append(values)
        self.contents += values

    def for_a_part(self) -> Watch:
        """The watch for a dataset inside this one. It notes places here, and keeps the checks by its own indices."""
        return replace(self, row_checks=[])

    def holds(self, indices: np.ndarray | None) -> bool:
        """Whether the recipe still gives the dataset's samples at `indices`. With None, only places are checked."""
        try:
            for owner, name, value in self.attributes:
                if getattr(owner, name) is not value:
                    return False
            for container, key, value in self.entries:
                if container[key] is not value:
                    return False
            for tensor, address in self.tensors:
                if tensor.data_ptr() != address:
                    return False
            if self.containers:
                now = list(itertools.chain.from_iterable(self.containers))
                if len(now) != len(self.contents) or not all(map(operator.is_, now, self.contents)):
                    return False
            if indices is None or not self.row_checks or self.rows_hold(indices):
                return True
        except Exception:  # what was read is gone, or has become something else
            pass
        self.was_edited = True
        return False

    def rows_hold(self, indices: np.ndarray) -> bool:
        for check in self.row_checks:  # noqa: SIM110, as a generator would cost as much as a check
            if not check(indices):
                return False
        return True

    def holds_for_another_pass(self, length: int) -> bool:
        """Whether the recipe is worth using again. A few rows tell that, as each batch will check its own."""
        if not self.checks_rows or (self.was_edited and self.row_checks):
            return False
        try:
            if not all(function() == value for function, value in self.facts):
                return False
        except Exception:
            return False
        return self.holds(np.arange(0, length, length // _PROBES + 1) if self.row_checks else None)
