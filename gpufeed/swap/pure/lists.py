"""Turn Python lists of samples into arrays, where stacking them gives what `default_collate` would."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from gpufeed.base.units import size_text
from gpufeed.swap.inspecting import NotRecognised, attribute
from gpufeed.swap.values import TORCH_DTYPES, Listed, Rows

# A list is copied for each pass, in case it was edited. Beyond this, that costs more than it gains.
MOST_BYTES = 2**30
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


class Stacker:
    """`earlier` is what another one has `made`, where the data was declared constant."""

    def __init__(self, earlier: Mapping[Any, Any] | None = None) -> None:
        self._earlier = earlier or {}
        self.made: dict[Any, Any] = {}
        #: The items of all the lists that it was asked for.
        self.work = 0

    def rows(self, items: Listed) -> Rows:
        return self._remembered("rows", items, lambda: stack(items.items))

    def spread(self, items: Listed) -> Any:
        """The structure that the items share, with `Rows` for its numbers, and `Listed` for its strings."""
        return self._remembered("spread", items, lambda: self._spread(items))

    def _remembered(self, what: str, items: Listed, make: Callable[[], Any]) -> Any:
        key = (what, id(items.stored), len(items.stored), items.way)
        if key not in self.made:
            self.work += len(items.stored)
            # Holding the list keeps its id from being used again.
            self.made[key] = self._earlier.get(key) or (items.stored, make())
        return self.made[key][1]

    def _spread(self, items: Listed) -> Any:
        kind, first = kind_of(items.items), items.items[0]
        if kind in (str, bytes, np.str_):
            return items
        if kind is dict:
            if any(list(item) != list(first) for item in items.items):
                raise NotRecognised("The dicts in its list differ in their keys.")
            return {key: self._spread(part_of(items, key)) for key in first}
        if _is_record(kind):
            parts = [self._spread(part) for part in unpacked(items, len(first))]
            return kind(*parts) if hasattr(kind, "_fields") else tuple(parts)
        return stack(items.items)


def listed(stored: Sequence[Any], part: slice = slice(0, None, 1)) -> Listed:
    return Listed(stored, (part.start, part.step), lambda: stored if part == slice(0, None, 1) else stored[part])


def _derived(items: Listed, step: Any, make: Callable[[Sequence[Any]], Sequence[Any]]) -> Listed:
    def made() -> Sequence[Any]:
        try:
            return make(items.items)
        except (LookupError, TypeError, AttributeError):
            raise NotRecognised(f"Not every item of its list has the entry {step!r}.") from None

    return Listed(items.stored, (*items.way, repr(step)), made)


def picked(items: Listed, table: np.ndarray) -> Listed:
    """`items[table[i]]` for the sample i."""
    return _derived(items, f"at {zlib.crc32(table.tobytes())}", lambda found: [found[at] for at in table.tolist()])


def looked_up(entries: dict[Any, Any], keys: Listed) -> Listed:
    """`entries[key]` of each key."""
    if kind_of(keys.items) not in (str, int, np.str_):
        raise NotRecognised("It looks up a dict by something that is neither a text nor a whole number.")
    return _derived(keys, f"in {id(entries)}", lambda found: [entries[key] for key in found])


def part_of(items: Listed, key: Any) -> Listed:
    """`item[key]` of each item."""

    def parts(found: Sequence[Any]) -> list[Any]:
        kind = kind_of(found)
        if not _is_record(kind) and kind not in (dict, str, np.ndarray, torch.Tensor):
            raise NotRecognised(f"One of its lists holds {kind.__name__} objects, whose indexing may do anything.")
        return list(map(itemgetter(key), found))

    return _derived(items, key, parts)


def field_of(items: Listed, name: str) -> Listed:
    """`item.name` of each item."""

    def fields(found: Sequence[Any]) -> list[Any]:
        if _is_record(kind := kind_of(found)) and name in getattr(kind, "_fields", ()):
            return list(map(attrgetter(name), found))
        return [attribute(item, name) for item in found]

    return _derived(items, f".{name}", fields)


def unpacked(items: Listed, count: int) -> list[Listed]:
    def checked(found: Sequence[Any]) -> Sequence[Any]:
        if kind_of(found) is dict or set(map(len, found)) != {count}:
            raise NotRecognised(f"The items of its list are not all tuples of {count}.")
        return found

    records = _derived(items, f"{count} parts", checked)
    return [part_of(records, place) for place in range(count)]


def _is_record(kind: Any) -> bool:
    named = issubclass(kind, tuple) and hasattr(kind, "_fields") and kind.__getitem__ is tuple.__getitem__
    return named or kind in (tuple, list)


def kind_of(items: Any) -> type:
    kinds = set(map(type, items))
    if len(kinds) != 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds)) or "nothing"
        raise NotRecognised(
            f"One of its lists holds {names}, so a batch's dtype would depend on its samples. Use one type."
        )
    return kinds.pop()


def stack(items: Any) -> Rows:
    """Numbers, equal lists of them, arrays or tensors, as one array."""
    kind = kind_of(items)
    if kind in _NUMBERS:
        try:
            return Rows(torch.from_numpy(np.array(items, _NUMBERS[kind])), "python", never_changes=True)
        except OverflowError:
            raise NotRecognised("One of its lists holds an integer beyond int64.") from None
    if issubclass(kind, np.generic) and np.dtype(kind) in TORCH_DTYPES:
        return Rows(torch.from_numpy(np.array(items, kind)), "array", never_changes=True)
    if kind in (list, tuple):
        if len(set(map(len, items))) != 1:
            raise NotRecognised("The items of one of its lists differ in length.")
        inner = stack([number for item in items for number in item])
        if inner.form != "python":
            raise NotRecognised("One of its lists holds lists of arrays. Stack each into one array.")
        return Rows(inner.data.unflatten(0, (len(items), -1)), "python", never_changes=True)
    if kind not in (np.ndarray, torch.Tensor):
        raise NotRecognised(f"One of its lists holds {kind.__name__} objects, which cannot be gathered as an array.")
    traits = ("shape", "dtype") if kind is np.ndarray else ("shape", "dtype", "device", "layout", "requires_grad")
    try:
        forms, first = set(map(attrgetter(*traits), items)), items[0][None]
    except RuntimeError:  # a nested tensor has no shape, and a sparse one may take no new axis
        raise NotRecognised("One of its lists holds tensors that are not dense.") from None
    if len(forms) != 1:
        raise NotRecognised("The arrays in one of its lists differ in shape, dtype or device.")
    Rows.of(first)
    if (size := items[0].nbytes * len(items)) > MOST_BYTES:
        _, firsts, picks = np.unique(list(map(id, items)), return_index=True, return_inverse=True)
        if len(firsts) < len(items):  # as where rare samples are listed several times
            return replace(stack([items[first] for first in firsts]), picks=picks)
        raise NotRecognised(f"One of its lists holds {size_text(size)}, too much to copy. Stack it into one array.")
    if kind is np.ndarray:
        return Rows(torch.from_numpy(np.array(list(items))), "array", never_changes=True)
    with torch.inference_mode(False):
        return Rows(torch.stack(tuple(items)), "tensor", never_changes=True)
