"""Walk batches and samples of any structure."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from gpufeed.base.devices import send

_ATOMS = {bool, int, float, str, type(None)}


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """The same structure with `function` applied to each tensor, and `other` to each leaf of another type."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, str | bytes | int | float | None):
        return batch

    def inner(value: Any) -> Any:
        return map_tensors(function, value, other)

    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):  # its batch sizes must stay on the host
        return type(batch)(
            inner(batch.data), batch.batch_sizes, inner(batch.sorted_indices), inner(batch.unsorted_indices)
        )
    if isinstance(batch, tuple):
        values = [inner(value) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if isinstance(batch, list | MutableMapping) and (type(batch) in (list, dict) or not hasattr(batch, "to")):
        result = copy.copy(batch)
        for key in range(len(batch)) if isinstance(batch, list) else batch:
            result[key] = inner(batch[key])
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, inner(getattr(batch, field.name)))
        return record
    if isinstance(batch, Mapping) and not hasattr(batch, "to"):
        return {key: inner(value) for key, value in batch.items()}
    return batch if other is None else other(batch)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    if type(batch) is list and all(type(part) is torch.Tensor for part in batch):  # most batches, and far quicker
        return list(batch)
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, batch)
    return found


def send_tensors(batch: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: send(tensor, device), batch)


def send_objects(batch: Any, device: torch.device) -> Any:
    """Move the parts that know how to move themselves, such as a tokenizer's output or a graph."""

    def sent(part: Any) -> Any:
        return part.to(device) if hasattr(part, "to") and not isinstance(part, type) else part

    return map_tensors(lambda tensor: tensor, batch, sent)


def uncollated(batch: Any) -> Any:
    """The sample of which `default_collate` made this batch of one."""
    if isinstance(batch, Mapping):
        return {key: uncollated(part) for key, part in batch.items()}
    if isinstance(batch, torch.Tensor) or (batch and isinstance(batch[0], str | bytes)):
        return batch[0]
    return [uncollated(part) for part in batch]


#: The keys that lead from a sample to one of its parts.
Way = tuple[Any, ...]


def mapped(sample: Any, change: Callable[[Any], Any]) -> Any:
    """A sample of plain dicts, tuples and lists, with `change` applied to each other part. Lists become tuples."""
    if type(sample) is dict:
        return {key: mapped(part, change) for key, part in sample.items()}
    if not isinstance(sample, tuple | list):
        return change(sample)
    parts = [mapped(part, change) for part in sample]
    return type(sample)(*parts) if hasattr(sample, "_fields") else tuple(parts)


def leaves(sample: Any, way: Way = (), container: type = list) -> Iterator[tuple[Way, Any, type]]:
    """Each part of a sample, the way to it, and the container in which `default_collate` gathers it."""
    if type(sample) is dict:
        for key, part in sample.items():
            yield from leaves(part, (*way, key), list)
    elif isinstance(sample, tuple | list):
        for place, part in enumerate(sample):
            yield from leaves(part, (*way, place), tuple)
    else:
        yield way, sample, container


def part_at(sample: Any, way: Way) -> Any:
    return functools.reduce(operator.getitem, way, sample)


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to each object in its lists, tuples, dicts and dataclasses.

    Numbers and strings are passed over. A container in which nothing changes is not copied.
    """
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        parts = [part if type(part) in _ATOMS else replaced(part, change) for part in value]
        return value if all(map(operator.is_, parts, value)) else getattr(kind, "_make", kind)(parts)
    is_record = hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__")
    if not is_record and kind not in (dict, collections.OrderedDict, collections.defaultdict):
        return change(value)
    entries = vars(value) if is_record else value
    changed = {key: new for key, part in entries.items() if (new := replaced(part, change)) is not part}
    if changed:
        value = copy.copy(value)
        (vars(value) if is_record else value).update(changed)
    return value


def parts_of(value: Any) -> list[Any]:
    """What `replaced` would change, in its order."""
    parts: list[Any] = []
    replaced(value, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
    return parts
