"""Copy what a dataset keeps in lists into arrays, and note how a batch can tell that its rows are still the same."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed.base.units import size_text
from gpufeed.columns.rows import host_view, row_reader
from gpufeed.recipes.watch import RowCheck, Watch
from gpufeed.sources.arrays.sliding import windowed
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure import lists
from gpufeed.swap.pure.lists import NUMBERS, at, is_record, kind_of, listed, part_of, stack, unpacked
from gpufeed.swap.values import Listed, Rows


class Stacker:
    """Copies a dataset's lists into arrays while it is recognised, each list once.

    Args:
        earlier: What another one has `made`, where the data was declared constant.
        watch: Gets a check for each copy.
        keeps_lists: Whether a list of numbers stays one field. `default_collate` makes a field of each number.
    """

    def __init__(
        self, earlier: Mapping[Any, Any] | None = None, watch: Watch | None = None, keeps_lists: bool = False
    ) -> None:
        self._earlier, self.watch, self._keeps_lists = earlier or {}, watch or Watch(), keeps_lists
        self.made: dict[Any, Any] = {}
        self._watched: set[Any] = set()
        #: The items of all the lists that it was asked for.
        self.work = 0
        #: Whether the dataset's own code does more for a sample than index, so that it is slow even for a `collate_fn`.
        self.converts = False

    @property
    def forgetful(self) -> Stacker:
        """A stacker like this one that uses no earlier copy."""
        return Stacker(watch=self.watch) if self._earlier else self

    def forget(self) -> None:
        """Drop the copies of an attempt that has failed, with their checks."""
        self.made.clear()
        self._watched.clear()
        self.watch.row_checks.clear()

    def rows(self, items: Listed) -> Rows:
        """The items as one array."""
        return self._remembered("rows", items, lambda: self._rows(items))

    def spread(self, value: Any) -> Any:
        """The structure that a list's items share, with `Rows` for its numbers, and `Listed` for its strings."""
        if isinstance(value, Listed):
            return self._remembered(("spread", self._keeps_lists), value, lambda: self._spread(value))
        if isinstance(value, Rows) and value.form == "python" and value.ndim and not self._keeps_lists:
            return tuple(self.spread(replace(value, data=part)) for part in value.data.unbind(1))
        return value

    def sliced(self, stored: Sequence[Any], starts_of: Callable[[np.ndarray], np.ndarray], count: int) -> Rows:
        """A list of numbers, of which each sample takes `count`, as one array."""
        rows = self._remembered("whole", listed(stored), lambda: stack(stored))
        if rows.form != "python":
            raise NotRecognised("It slices a list of arrays. Stack them into one array.")
        if self.watch.checks_rows:
            kept = type(stored)(_copied(stored, rows.ndim))  # type: ignore[call-arg]

            def check(samples: np.ndarray) -> bool:
                starts = starts_of(samples)
                windows = operator.itemgetter(*map(slice, starts.tolist(), (starts + count).tolist()))
                return bool(windows(stored) == windows(kept)) and type(stored[starts[0]]) is type(kept[starts[0]])

            self.watch.row_checks.append(check)
        return rows

    def end_to_end(self, items: Listed, series: np.ndarray, starts: np.ndarray, count: int) -> tuple[Rows, np.ndarray]:
        """Arrays of different lengths as one, and their lengths. Sample i has `count` rows of the array `series[i]`."""
        rows, sizes = self._remembered("joined", items, lambda: _end_to_end(items.items))
        if (starts + max(count, 1) > sizes[series]).any():
            raise NotRecognised("Some of its windows reach beyond their data.")
        if self.watch.checks_rows:
            self.watch.row_checks.append(_same_windows(items, rows, sizes, series, starts, max(count, 1)))
        return rows, sizes

    def looked_up(self, entries: dict[Any, Any], keys: Listed) -> Listed:
        """`entries[key]` of each key."""
        self.watch_objects(keys, 0)
        return lists.looked_up(entries, keys)

    def _remembered(self, what: Any, items: Listed, make: Callable[[], Any]) -> Any:
        """The copy that `make` gives, which is made only once for these items."""
        key = (what, id(items.stored), len(items.stored), items.way)
        if key not in self.made:
            self.work += len(items.stored)
            # Holding the list keeps its id from being used again.
            self.made[key] = self._earlier.get(key) or (items.stored, make())
        return self.made[key][1]

    def _rows(self, items: Listed) -> Rows:
        """Stack the items into one array, and add a check that they are unchanged."""
        rows = stack(items.items)
        if not isinstance(items.items[0], np.ndarray | torch.Tensor):
            self.watch_objects(items, rows.ndim)
        elif self.watch.checks_rows:
            self.watch.row_checks.append(_same_arrays(items, rows))
        if items.picks is None:
            return rows
        picks = items.picks if rows.picks is None else rows.picks[items.picks]
        return replace(rows, picks=picks) if rows.ndim else replace(rows, data=rows.data[picks], picks=None)

    def _spread(self, items: Listed) -> Any:
        """Split items that share a structure into a description for each of their parts."""
        kind, first = kind_of(items.items), items.items[0]
        if kind in (str, bytes, np.str_):
            self.watch_objects(items, 0)
            return items if items.picks is None else listed(at(items.items, items.picks))
        if kind in (dict, list) and self.watch.checks_rows:  # an item may gain a part
            sizes = {len(first)}
            self.watch.row_checks.append(lambda samples: set(map(len, items.collect(items.places(samples)))) == sizes)
        if kind is dict:
            if set(map(tuple, items.items)) != {tuple(first)}:
                raise NotRecognised("The dicts in its list differ in their keys.")
            return {key: self._spread(part_of(items, key)) for key in first}
        if is_record(kind) and not _is_list_of_numbers(first):
            parts = [self._spread(part) for part in unpacked(items, len(first))]
            return kind(*parts) if hasattr(kind, "_fields") else tuple(parts)
        return self.spread(self._rows(items))

    def watch_objects(self, items: Listed, depth: int) -> None:
        """Add a check that numbers or texts, in `depth` levels of lists, are unchanged.

        That is quick, as Python compares the very same objects at once.
        """
        if not self.watch.checks_rows:
            return
        # The parts of a tuple stay, so that one look at it serves for all of them.
        while not depth and items.parent is not None and type(items.parent.items[0]) is tuple:
            items = items.parent
        if (key := (id(items.stored), items.way)) in self._watched:
            return
        self._watched.add(key)
        kept = _copied(items.items, depth)

        # A number has to be the very same object, as 1.0 equals 1. An array of texts makes new ones each time.
        by_identity = not depth and not isinstance(kept[0], str | bytes)

        def check(samples: np.ndarray) -> bool:
            places = items.places(samples)
            now, before = items.collect(places), at(kept, places)
            if by_identity:
                return all(map(operator.is_, now, before))
            return now == before and type(_first(now, depth)) is type(_first(before, depth))

        self.watch.row_checks.append(check)


def _first(items: Sequence[Any], depth: int) -> Any:
    return _first(items[0], depth - 1) if depth else items[0]


def _is_list_of_numbers(item: Any) -> bool:
    """Whether it is a list of one type of Python's numbers, or of equally long lists of those."""
    if type(item) is not list or len(kinds := set(map(type, item))) != 1:
        return False
    if kinds != {list}:
        return kinds <= NUMBERS.keys()
    return len(set(map(len, item))) == 1 and _is_list_of_numbers([number for part in item for number in part])


def _copied(items: Sequence[Any], depth: int) -> list[Any]:
    if depth < 2:
        return [item[:] for item in items] if depth else list(items)
    return [type(item)(_copied(item, depth - 1)) for item in items]


def _same_arrays(items: Listed, rows: Rows) -> RowCheck:
    """A check that a list's arrays still have the values that were copied into `rows`."""
    read = row_reader(rows.data) if rows.data.is_cpu else None

    def check(samples: np.ndarray) -> bool:
        places = items.places(samples)
        now, before = items.collect(places), places if rows.picks is None else rows.picks[places]
        if read is None:
            return torch.equal(torch.stack(tuple(now)), rows.data[before])
        values = np.array(now) if rows.form == "array" else host_view(torch.stack(tuple(now)))
        return _same_bytes(values, read(before))

    return check


def _same_bytes(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _end_to_end(arrays: Sequence[Any]) -> tuple[Rows, np.ndarray]:
    """Join arrays along their first axis. Returns the result, and the length of each."""
    parts = list(map(Rows.of, arrays))
    if len({(part.data.shape[1:], part.dtype) for part in parts}) > 1 or not all(part.data.is_cpu for part in parts):
        raise NotRecognised("The arrays in one of its lists differ in shape or dtype, or are on a GPU.")
    if (size := sum(part.data.nbytes for part in parts)) > lists.MOST_BYTES:
        raise NotRecognised(f"One of its lists holds {size_text(size)}, too much to copy. Join it into one array.")
    with torch.inference_mode(False):
        data = torch.cat([part.data for part in parts])
    return Rows(data, parts[0].form, never_changes=True), np.array([len(part.data) for part in parts])


def _same_windows(
    items: Listed, joined: Rows, sizes: np.ndarray, series: np.ndarray, starts: np.ndarray, count: int
) -> RowCheck:
    """A check that each sample's window of its series still has the values that were copied into `joined`."""
    originals, firsts = list(items.items), sizes.cumsum() - sizes
    views = [host_view(Rows.of(array).data) for array in originals]
    addresses = [view.ctypes.data for view in views] if joined.form == "tensor" else None
    are_contiguous = all(view.flags.c_contiguous for view in views)
    windows = [windowed(view, count, len(view) - count + 1) for view in views]
    read = row_reader(windowed(joined.data, count, len(joined.data) - count + 1))

    def check(samples: np.ndarray) -> bool:
        places, begins = series[samples], starts[samples]
        now, pick = items.collect(places), lists.picker(places)
        if not all(map(operator.is_, now, pick(originals))):
            return False
        if addresses and tuple(map(torch.Tensor.data_ptr, now)) != pick(addresses):
            return False
        parts: Any = map(operator.getitem, pick(windows), begins.tolist())
        return (
            b"".join(parts if are_contiguous else map(np.ndarray.tobytes, parts))
            == read(firsts[places] + begins).tobytes()
        )

    return check
