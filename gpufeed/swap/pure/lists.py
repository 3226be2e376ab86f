"""Python lists of samples: the parts of their items, and those parts as arrays."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.base.units import size_text
from gpufeed.swap.inspecting import NotRecognised, attribute
from gpufeed.swap.values import TORCH_DTYPES, Listed, Rows

# A list is copied for each pass, in case it was edited. Beyond this, that costs more than it gains.
MOST_BYTES = 2**30
NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}


def listed(stored: Sequence[Any], start: int = 0, step: int = 1) -> Listed:
    """`stored[start + step * i]` for the sample i."""
    is_whole = (start, step) == (0, 1)

    def collect(places: np.ndarray | None) -> Sequence[Any]:
        if places is None:
            return stored if is_whole else stored[start::step]
        return at(stored, places if is_whole else start + step * places)

    return Listed(stored, (start, step), collect)


def picker(places: np.ndarray) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function that takes the items at `places` from a list."""
    numbers = places.tolist()
    return itemgetter(*numbers) if len(numbers) > 1 else lambda items: tuple(items[number] for number in numbers)


def at(items: Sequence[Any], places: np.ndarray) -> list[Any]:
    return list(picker(places)(items))


def _derived(
    items: Listed, step: Any, make: Callable[[Sequence[Any]], Sequence[Any]], check: Callable[[Any], object] = len
) -> Listed:
    """What `make` gives for the items. `check` looks at all of them first, and raises unless that is harmless."""

    def collect(places: np.ndarray | None) -> Sequence[Any]:
        if places is not None:
            return make(items.collect(places))
        try:
            check(items.items)
            return make(items.items)
        except (LookupError, TypeError, AttributeError):
            raise NotRecognised(f"Not every item of its list has the entry {step!r}.") from None

    return Listed(items.stored, (*items.way, repr(step)), collect, items.picks, items)


def picked(items: Listed, table: np.ndarray) -> Listed:
    """`items[table[i]]` for the sample i. An item that several samples share is collected once."""
    is_used = np.zeros(table.max() + 1, bool)
    is_used[table] = True
    used, way = np.flatnonzero(is_used), (*items.way, f"at {zlib.crc32(table.tobytes())}")
    return Listed(
        items.stored,
        way,
        lambda places: items.collect(used if places is None else used[places]),
        (is_used.cumsum() - 1)[table],
    )


def looked_up(entries: dict[Any, Any], keys: Listed) -> Listed:
    """`entries[key]` of each key."""
    if kind_of(keys.items) not in (str, int, np.str_):
        raise NotRecognised("It looks up a dict by something that is neither a text nor a whole number.")
    numbers = dict(zip(dict.fromkeys(keys.items), itertools.count()))
    picks = np.fromiter(map(numbers.__getitem__, keys.items), np.int64, len(keys.items))
    distinct = Listed(
        keys.stored, keys.way, listed(list(numbers)).collect, picks if keys.picks is None else picks[keys.picks]
    )
    return _derived(distinct, f"in {id(entries)}", lambda found: list(map(entries.__getitem__, found)))


def each_at(items: Listed, starts: np.ndarray, count: int) -> Listed:
    """`item[start]` for each sample or, with a `count`, that many entries from there."""
    if kind_of(items.items) not in (list, tuple, dict) or len(starts) * count * 8 > MOST_BYTES:
        raise NotRecognised("It indexes the items of a list that are no lists, or takes too much of them to copy.")

    def collect(samples: np.ndarray | None) -> Sequence[Any]:
        if samples is None:
            found, firsts = at(items.items, items.places(np.arange(len(starts)))), starts.tolist()
        else:
            found, firsts = list(items.collect(items.places(samples))), starts[samples].tolist()
        return [
            item[first : first + count] if count else item[first] for item, first in zip(found, firsts, strict=True)
        ]

    whole = Listed(items.stored, (*items.way, f"{count} from {zlib.crc32(starts.tobytes())}"), collect)
    return _derived(whole, "at its index", lambda found: found)


def part_of(items: Listed, key: Any) -> Listed:
    """`item[key]` of each item."""

    def check(found: Sequence[Any]) -> None:
        kind = kind_of(found)
        if not is_record(kind) and kind not in (dict, str, np.ndarray, torch.Tensor):
            raise NotRecognised(f"One of its lists holds {kind.__name__} objects, whose indexing may do anything.")

    return _derived(items, key, lambda found: list(map(itemgetter(key), found)), check)


def field_of(items: Listed, name: str) -> Listed:
    """`item.name` of each item."""

    def check(found: Sequence[Any]) -> None:
        is_named_tuple = is_record(kind := kind_of(found)) and name in getattr(kind, "_fields", ())
        for item in () if is_named_tuple else found:
            attribute(item, name)

    return _derived(items, f".{name}", lambda found: list(map(attrgetter(name), found)), check)


def unpacked(items: Listed, count: int) -> list[Listed]:
    """The parts of items that each have `count`."""

    def check(found: Sequence[Any]) -> None:
        if kind_of(found) is dict or set(map(len, found)) != {count}:
            raise NotRecognised(f"The items of its list are not all tuples of {count}.")

    records = _derived(items, f"{count} parts", lambda found: found, check)
    return [part_of(records, place) for place in range(count)]


def is_record(kind: Any) -> bool:
    """Whether it is the class of tuples, of lists or of a plain named tuple."""
    named = issubclass(kind, tuple) and hasattr(kind, "_fields") and kind.__getitem__ is tuple.__getitem__
    return named or kind in (tuple, list)


def kind_of(items: Any) -> type:
    """The type of all the items. Items of several types are refused."""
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
    if kind in NUMBERS:
        try:
            return Rows(torch.from_numpy(np.fromiter(items, NUMBERS[kind], len(items))), "python", never_changes=True)
        except OverflowError:
            raise NotRecognised("One of its lists holds an integer beyond int64.") from None
    if issubclass(kind, np.generic) and np.dtype(kind) in TORCH_DTYPES:
        return Rows(torch.from_numpy(np.array(items, kind)), "array", never_changes=True)
    if kind in (list, tuple):
        if len(set(map(len, items))) != 1:
            raise NotRecognised("The items of one of its lists differ in length.")
        inner = stack(list(itertools.chain.from_iterable(items)))
        if inner.form != "python":
            raise NotRecognised("One of its lists holds lists of arrays. Stack each into one array.")
        return Rows(inner.data.unflatten(0, (len(items), -1)), "python", never_changes=True)
    if kind not in (np.ndarray, torch.Tensor):
        raise NotRecognised(f"One of its lists holds {kind.__name__} objects, which cannot be gathered as an array.")
    traits = ("shape", "dtype") if kind is np.ndarray else ("dtype", "requires_grad")  # `torch.stack` checks the rest
    try:
        forms, first = set(map(attrgetter(*traits), items)), items[0][None]
    except RuntimeError:  # a sparse or nested tensor may take no new axis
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
    try:
        with torch.inference_mode(False):
            return replace(Rows.of(torch.stack(tuple(items))), never_changes=True)
    except RuntimeError as error:
        if devices.is_out_of_memory(error):
            raise MemoryError from None
        raise NotRecognised("The arrays in one of its lists differ in shape, dtype or device.") from None
