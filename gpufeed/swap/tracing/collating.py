"""Gather through a `collate_fn` that only stacks. It is traced on a batch of proxies, once for each batch size."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from gpufeed.base.nested import leaves
from gpufeed.base.process import process
from gpufeed.columns import Array, Items
from gpufeed.errors import Declined
from gpufeed.recipes.recipe import Recipe
from gpufeed.recipes.watch import Watch
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.pure.assemble import FieldPlace, Packer, axes_of_fields
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing.proxies import NoMatch, each_part, handler_of
from gpufeed.swap.tracing.real_objects import RealObject
from gpufeed.swap.tracing.trace import Trace
from gpufeed.swap.tracing.varying import Varying
from gpufeed.swap.values import Rows

#: The tag of a proxy is its field and its place in the batch. This is the place of a whole batch.
_ALL = -1
_FIRST_SIZE = 3
_FROM_NUMBERS = ("torch.tensor", "torch.as_tensor", "torch.Tensor", "torch.FloatTensor", "torch.LongTensor")


@dataclass(frozen=True, eq=False)
class _Untouched:
    """Images or texts, which the function may only put together."""

    form: str


class _BatchTrace(Trace):
    """Traces a `collate_fn` on a batch of a given size.

    A batch is described as Rows whose samples have one more axis in front, along which nothing changes.
    """

    def __init__(self, size: int, watch: Watch) -> None:
        super().__init__(0, Stacker(watch=watch))
        self._size = size
        self._results: dict[Any, Any] = {}

    def step(self, subject: Any, operation: Any, compute: Callable[[], Any]) -> Any:
        """Compute each operation once. All samples then get the very same description, by which a stack knows them."""
        key = subject, repr(operation)
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def call(self, callee: RealObject, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Follow a call that stacks samples. Any other is treated as in a `__getitem__`."""
        function = callee.value
        if function is default_collate and len(given) == 1:
            return self._collated(given[0])
        if not any(function is one for one in (torch.stack, torch.cat, np.stack)):
            if callee.pattern in _FROM_NUMBERS and given and type(given[0]) in (list, tuple):
                first = getattr(handler_of(given[0][0]), "value", None)
                if getattr(first, "form", None) == "tensor" and getattr(first, "ndim", 1):
                    raise NoMatch  # torch takes only single numbers from a list of tensors
            return super().call(callee, given, named)
        if len(given) + len(named) > 2 or any(axis != 0 for axis in (*given[1:], *named.values())):
            raise NoMatch
        batch = self._stack(given[0])
        if (batch.value.form == "tensor") != (function is not np.stack):
            raise NoMatch
        if function is torch.cat:
            if not isinstance(batch.value, Rows) or batch.value.data.shape[2:3] != (1,):
                raise NoMatch
            return self.varying(replace(batch.value, data=batch.value.data.squeeze(2)), batch.tag)
        return self.varying(replace(batch.value, form="array") if function is np.stack else batch.value, batch.tag)

    def subject(self, given: tuple[Any, ...]) -> Varying | None:
        if not given or type(given[0]) not in (list, tuple) or not any(map(handler_of, given[0])):
            return None
        return self._stack(given[0])

    def whole_field(self, parts: Any) -> Varying:
        """The handler of the first sample, if `parts` are the same thing for each sample, in the batch's order."""
        handlers = [handler_of(part) for part in parts] if type(parts) in (list, tuple) else []
        if len(handlers) != self._size or any(type(one) is not Varying for one in handlers):
            raise NoMatch("It does not put one part of every sample together.")
        first = handlers[0]
        if any(one.value is not first.value or one.tag != (first.tag[0], at) for at, one in enumerate(handlers)):
            raise NoMatch("It does not put one part of every sample together, in their order.")
        return first

    def _stack(self, parts: Any) -> Varying:
        """Describe the stack of one field of all samples."""
        first = self.whole_field(parts)
        value = first.value
        if isinstance(value, Rows):
            data = value.data
            value = replace(value, data=data.unsqueeze(1).expand(len(data), self._size, *data.shape[1:]))
        elif not isinstance(value, _Untouched):
            raise NoMatch
        return Varying(self.weakly, value, (first.tag[0], _ALL))

    def _collated(self, samples: Any) -> Any:
        """Describe what `default_collate` gives for the samples."""
        first = samples[0]
        if type(first) is dict:
            return {key: self._collated([sample[key] for sample in samples]) for key in first}
        if type(first) in (list, tuple):
            return [self._collated(parts) for parts in zip(*samples, strict=True)]
        batch = self._stack(samples)
        if batch.value.form == "text":
            return samples
        if batch.value.form == "python" and batch.value.ndim > 1:
            raise NoMatch
        return self.varying(replace(batch.value, form="tensor"), batch.tag)


@dataclass(frozen=True)
class _Output:
    """A part of the collated batch: the field that it comes from, and how."""

    field: str
    #: For texts, the container that holds them. For rows, how the view of the field's data lies in memory.
    form: Any


def _traced(collate: Any, sample: Any, size: int, watch: Watch) -> tuple[Any, dict[_Output, Rows]]:
    """Trace `collate` for one size. Returns the batch with an _Output for each part, and the rows of those parts."""
    trace, views = _BatchTrace(size, watch), dict[_Output, Rows]()

    def at(place: int) -> Any:
        return each_part(
            sample, lambda part: trace.varying(part.value, (part.tag, place)) if type(part) is Varying else part
        )

    def output(part: Any) -> Any:
        if type(part) is dict and all(type(key) in (str, int) for key in part):
            return {key: output(value) for key, value in part.items()}
        if type(part) in (list, tuple):
            if part and getattr(getattr(handler_of(part[0]), "value", None), "form", None) == "text":
                return _Output(trace.whole_field(part).tag[0], type(part))
            return type(part)(map(output, part))
        handler = handler_of(part)
        if type(handler) is not Varying or handler.tag[1] != _ALL or handler.value.form != "tensor":
            raise NotRecognised("It returns something other than stacked tensors and lists of texts.")
        if isinstance(rows := handler.value, _Untouched):
            return _Output(handler.tag[0], None)
        if not isinstance(rows, Rows) or rows.data.shape[1:2] != (size,) or (size > 1 and rows.data.stride(1)):
            raise NotRecognised("It does not keep the samples along the first axis.")
        data = rows.data.select(1, 0)
        steps = [step for step, count in zip(data.stride(), data.shape, strict=True) if count > 1]
        found = _Output(handler.tag[0], (data.shape, *steps, data.storage_offset(), rows.dtype))
        views[found] = replace(rows, data=data)
        return found

    return output(trace.run(collate, list(map(at, range(size))))), views


@dataclass(frozen=True, eq=False)
class _ForEachSize:
    """Packs a batch once the function has been seen to do the same for that many samples."""

    pack: Callable[[Any], Any]
    does_the_same: Callable[[int], bool]
    verdicts: dict[int, bool]

    def __call__(self, values: Any) -> Any:
        size = len(values[0])
        if size not in self.verdicts:
            with process.users_code:
                self.verdicts[size] = self.does_the_same(size)
        if not self.verdicts[size]:
            raise Declined(f"the `collate_fn` does more than stack a batch of {size}")
        return self.pack(values)


def stacked_by(collate: Any, recipe: Recipe, example: Any, watch: Watch) -> Recipe:
    """The recipe whose batches are what `collate` makes of samples like `example`."""
    sample = _described(recipe, example)
    shape, views = _traced(collate, sample, _FIRST_SIZE, watch)
    outputs = list(dict.fromkeys(leaf for _, leaf, _ in leaves(shape)))
    if not outputs or len({one.field for one in outputs if one not in views}) < len(outputs) - len(views):
        raise NotRecognised("It returns nothing, or one part twice.")
    names = {one: f"batch[{number}]" if one in views else one.field for number, one in enumerate(outputs)}
    columns, axes = dict(recipe.samples.columns), axes_of_fields(recipe)
    for one, name in names.items():
        source = columns[one.field]
        if one in views:
            columns[name] = replace(source, data=views[one].data, dtype=views[one].cast)  # type: ignore[type-var]
        elif isinstance(source, Items):
            columns[name] = replace(source, container=one.form)

    def does_the_same(size: int) -> bool:
        try:
            return bool(_traced(collate, sample, size, Watch())[0] == shape)
        except NotRecognised:
            return False

    places = each_part(shape, lambda one: FieldPlace(outputs.index(one), axes[one.field]) if one in names else one)
    return replace(
        recipe,
        samples=replace(recipe.samples, columns=columns),
        fields=tuple(names.values()),
        groups=tuple(group for group in recipe.groups if group.pixels[0] in names.values()),
        picks={name: recipe.picks[one.field] for one, name in names.items() if one.field in recipe.picks},
        pack=_ForEachSize(Packer(places), does_the_same, {_FIRST_SIZE: True}),
    )


def _described(recipe: Recipe, example: Any) -> Any:
    """The example, with a handler that holds the description and the name of each field in that field's place."""
    names, unused = iter(recipe.fields), Trace(0, Stacker())

    def described(part: Any, shape: Any) -> Any:
        if type(shape) is dict and type(part) is dict:
            return {key: described(part[key], inner) for key, inner in shape.items()}
        if type(shape) is not FieldPlace:
            if type(part) not in (list, tuple):
                raise NoMatch
            return type(part)(itertools.starmap(described, zip(part, shape, strict=True)))
        column = recipe.columns[name := next(names)]
        form: Any = "tensor" if type(part) is torch.Tensor else "array" if hasattr(part, "dtype") else "python"
        if isinstance(column, Items) or column.kind == "image":
            return Varying(unused, _Untouched("text" if isinstance(column, Items) else form), name)
        if not isinstance(column, Array) or not isinstance(column.data, torch.Tensor):
            raise NoMatch
        return Varying(unused, Rows(column.data, form, column.dtype), name)

    flat = [FieldPlace(number) for number in range(len(recipe.fields))]
    return described(example, recipe.pack.shape if isinstance(recipe.pack, Packer) else flat)
