"""Turn Python lists of samples into arrays, where stacking them gives what `default_collate` would."""

from __future__ import annotations

from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from gpufeed.adapters.opaque import Opaque
from gpufeed.adapters.values import TORCH_DTYPES, Listed, Rows
from gpufeed.units import size_text

# A list is copied for each pass, in case it was edited. Beyond this, that costs more than it gains.
_MOST_BYTES = 2**30
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


class Stacker:
    """`kept` holds the copies from one pass to the next, for data that was declared constant."""

    def __init__(self, kept: dict[Any, Any] | None = None) -> None:
        self._kept = kept

    def rows(self, listed: Listed) -> Rows:
        if self._kept is None or not listed.path:
            return stack(listed.items)
        key = ("stacked", listed.path, len(listed.items))
        if key not in self._kept or self._kept[key][0] is not listed.items[0]:
            self._kept[key] = listed.items[0], stack(listed.items)
        return self._kept[key][1]

    def spread(self, listed: Listed) -> Any:
        """The structure that the items share, with `Rows` for its numbers, and `Listed` for its strings."""
        kind, first = kind_of(listed.items), listed.items[0]
        if kind in (str, bytes, np.str_):
            return listed
        if kind is dict:
            if any(list(item) != list(first) for item in listed.items):
                raise Opaque("The dicts in its list differ in their keys.")
            return {key: self.spread(part_of(listed, key)) for key in first}
        if is_record(kind):
            parts = [self.spread(part) for part in unpacked(listed)]
            return kind(*parts) if hasattr(kind, "_fields") else tuple(parts)
        return self.rows(listed)


def is_record(kind: type) -> bool:
    named = issubclass(kind, tuple) and hasattr(kind, "_fields") and kind.__getitem__ is tuple.__getitem__
    return named or kind in (tuple, list)


def kind_of(items: Any) -> type:
    kinds = set(map(type, items))
    if len(kinds) != 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds)) or "nothing"
        raise Opaque(f"One of its lists holds {names}, so a batch's dtype would depend on its samples. Use one type.")
    return kinds.pop()


def part_of(listed: Listed, key: Any) -> Listed:
    """`item[key]` of each item."""
    try:
        return Listed(list(map(itemgetter(key), listed.items)), listed.path and (*listed.path, repr(key)))
    except (LookupError, TypeError):
        raise Opaque(f"Not every item of its list has the entry {key!r}.") from None


def unpacked(listed: Listed) -> list[Listed]:
    if not is_record(kind_of(listed.items)) or len(set(map(len, listed.items))) != 1:
        raise Opaque("The items of its list are not tuples of one length.")
    return [part_of(listed, place) for place in range(len(listed.items[0]))]


def stack(items: Any) -> Rows:
    """Numbers, equal lists of them, arrays or tensors, as one array."""
    kind = kind_of(items)
    if kind in _NUMBERS:
        try:
            return Rows(np.array(items, _NUMBERS[kind]), "python", constant=True)
        except OverflowError:
            raise Opaque("One of its lists holds an integer beyond int64.") from None
    if issubclass(kind, np.generic) and np.dtype(kind) in TORCH_DTYPES:
        return Rows(np.array(items, kind), "array", constant=True)
    if kind in (list, tuple):
        if len(set(map(len, items))) != 1:
            raise Opaque("The items of one of its lists differ in length.")
        inner = stack([number for item in items for number in item])
        if inner.form != "python":
            raise Opaque("One of its lists holds lists of arrays. Stack each into one array.")
        return Rows(inner.data.reshape(len(items), -1, *inner.data.shape[1:]), "python", constant=True)
    if kind not in (np.ndarray, torch.Tensor):
        raise Opaque(f"One of its lists holds {kind.__name__} objects, which cannot be gathered as an array.")
    traits = ("shape", "dtype") if kind is np.ndarray else ("shape", "dtype", "device", "layout", "requires_grad")
    if len(set(map(attrgetter(*traits), items))) != 1:
        raise Opaque("The arrays in one of its lists differ in shape, dtype or device.")
    Rows.of(items[0][None])
    if (size := items[0].nbytes * len(items)) > _MOST_BYTES:
        raise Opaque(f"One of its lists holds {size_text(size)}, too much to copy. Stack it into one array.")
    if kind is np.ndarray:
        return Rows(np.array(items), "array", constant=True)
    with torch.inference_mode(False):
        return Rows(torch.stack(tuple(items)), "tensor", constant=True)
