"""Choose how a pass shows the edits that a loop makes to its dataset, as the stock loader would show them.

Without workers, a batch has the data as it is when the loop asks. With workers, it has the data as of `iter()`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from gpufeed.base.devices import CPU
from gpufeed.base.process import process
from gpufeed.columns import Array
from gpufeed.planning.store import Store
from gpufeed.recipes.fetcher import Fetcher
from gpufeed.recipes.recipe import Recipe

#: Reading larger rows twice more, only to compare them, would cost more than making them ahead gains.
_LARGEST_COMPARED_ROW = 2**16


class Checks(NamedTuple):
    """What is checked when the loop asks for a batch that was made ahead."""

    #: The fields whose rows are compared, and those whose tensors are on a device, so that only their version is.
    rows: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    #: Whether the files' stamps are compared, and whether the recipe's `watch` is asked.
    files: bool = False
    watch: bool = False
    #: Whether nothing may be made ahead, as it could not be checked.
    on_demand: bool = False


def checks_for(fetcher: Fetcher, store: Store, workers: int) -> Checks:
    """Choose what has to be checked, when the loop asks for a batch that was made ahead."""
    if workers or not isinstance(fetcher, Recipe) or fetcher.in_workers:
        return Checks()
    editable = {name: one for name, one in fetcher.arrays.items() if not one.never_changes and one.map_mode != "r"}
    elsewhere = {name for name, column in editable.items() if column in store.uploads or column.device != CPU}
    versions = tuple(name for name in editable if name in elsewhere and isinstance(editable[name].data, torch.Tensor))
    watch = fetcher.watch is not None
    if store.declared_constant:
        return Checks(versions=versions, watch=watch)
    rows = tuple(name for name in editable if name not in elsewhere)
    has_reader = fetcher.samples.reader is not None
    if any(has_reader or editable[name].row_bytes > _LARGEST_COMPARED_ROW for name in rows):
        return Checks(versions=versions, watch=watch, on_demand=True)
    return Checks(rows, versions, watch and not has_reader, watch)


def gathers_on_demand(fetcher: Fetcher, store: Store, device: torch.device | None) -> bool:
    """Whether each batch is gathered only when the loop asks for it.

    That is so where a batch is only rows of data on the host. It is also the quickest way for those.
    """
    if not isinstance(fetcher, Recipe) or device != CPU or not store.resident:
        return False
    if process.forked:  # a large batch needs torch's threads, which hang if the parent had used them
        return False
    has_steps = fetcher.groups or fetcher.sound or fetcher.after
    on_the_host = all(column.device == CPU for column in fetcher.arrays.values())
    return on_the_host and not has_steps and fetcher.same_all_pass and fetcher.samples.reader is None


def copied_for_workers(fetcher: Fetcher, workers: int, declared_constant: bool) -> tuple[Array, ...]:
    """The arrays to copy at `iter()`, so that later edits do not show, just as they would not in torch's workers."""
    if not workers or declared_constant:
        return ()
    return tuple(
        one for one in fetcher.arrays.values() if not (one.never_changes or one.is_shared or one.device != CPU)
    )
