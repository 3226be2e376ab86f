"""What the methods of tensors and of arrays do to recorded pixels: indexing, changes of axes, casts and arithmetic.

Each function takes the pixels and the method's arguments. It gives new pixels, or raises Unrecordable.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import ImageFilter

from gpufeed.swap.recording import steps
from gpufeed.swap.recording.steps import Patch, Pixels, Unrecordable, need

#: What a description raises where the call has other arguments than it knows. The library then judges them.
NOT_RECORDABLE = (Unrecordable, TypeError, ValueError, LookupError, ArithmeticError)
_ALL = slice(None)
_UNCHANGING = frozenset({int, float, bool, str, type(None)})


def frozen(value: Any) -> Any:
    """A copy of a call's arguments, which the user's code may go on to change."""
    kind = type(value)
    if kind is tuple and _UNCHANGING.issuperset(map(type, value)):
        return value
    if kind is tuple or kind is list:
        return kind(value) if len(value) > 16 else kind(map(frozen, value))
    if kind is dict:
        return value and {key: frozen(part) for key, part in value.items()}
    if kind is torch.Tensor:
        return value.clone()
    if issubclass(kind, ImageFilter.Filter):
        value = copy.copy(value)
        vars(value).update(frozen(vars(value)))
    return value.copy() if kind is np.ndarray else value


def _listed(values: Sequence[Any]) -> list[int]:
    """Whole numbers that were given one by one, or as one sequence."""
    values = values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values
    need(not any(isinstance(value, bool) for value in values))
    return list(map(operator.index, values))


def same(pixels: Pixels) -> Pixels:
    return pixels


def permute(pixels: Pixels, *order: Any) -> Pixels:
    places = [range(len(pixels.axes))[place] for place in _listed(order)]
    need(sorted(places) == list(range(len(pixels.axes))))
    return pixels._replace(axes="".join(pixels.axes[place] for place in places))


def swap_axes(pixels: Pixels, first: int, second: int) -> Pixels:
    order = list(range(len(pixels.axes)))
    order[first], order[second] = order[second], order[first]
    return permute(pixels, order)


def move_axis(pixels: Pixels, source: int, destination: int) -> Pixels:
    order = list(range(len(pixels.axes)))
    destination = order[destination]
    order.insert(destination, order.pop(source))
    return permute(pixels, order)


def add_axis(pixels: Pixels, axis: int) -> Pixels:
    place = range(len(pixels.axes) + 1)[axis]
    return pixels._replace(axes=f"{pixels.axes[:place]}1{pixels.axes[place:]}")


def squeeze(pixels: Pixels, axis: int | None = None) -> Pixels:
    shape = list(pixels.shape)
    if axis is None:
        return reshape(pixels, [side for side in shape if side != 1])
    need(shape.pop(axis) == 1)
    return reshape(pixels, shape)


def reshape(pixels: Pixels, *shape: Any) -> Pixels:
    """Record a reshape, but only one that adds or drops axes of one entry."""
    need(min(pixels.height, pixels.width) > 1)
    sides, long = _listed(shape), [pair for pair in zip(pixels.axes, pixels.shape, strict=True) if pair[1] != 1]
    need([side for side in sides if side != 1] == [side for _, side in long])
    return pixels._replace(axes="".join("1" if side == 1 else long.pop(0)[0] for side in sides))


def flatten(pixels: Pixels, start_dim: int = 0) -> Pixels:
    kept = range(len(pixels.axes))[start_dim] + 1
    return pixels._replace(axes=pixels.axes[:kept] + pixels.axes[kept:].replace("1", "").lower())


def mirror(pixels: Pixels, *axes: Any) -> Pixels:
    """Record `flip` along some axes. Along the channels, that reverses their order."""
    names = [pixels.axes[place] for place in _listed(axes)]
    need(len(set(names)) == len(names))
    if "C" in names:
        pixels = steps.reorder(pixels, range(pixels.channels)[::-1])
    return steps.flip(pixels, "W" in names, "H" in names) if {"H", "W"} & set(names) else pixels


def _keys(pixels: Pixels, key: Any) -> list[Any]:
    """Spell a subscript out, with one key for each axis, and None for each new one."""
    keys = list(key) if type(key) is tuple else [key]
    need(all(one is None or one is ... or type(one) in (slice, int) for one in keys))
    keys += [] if ... in keys else [...]
    left_out = len(pixels.axes) - sum(one is not None and one is not ... for one in keys)
    need(left_out >= 0 and keys.count(...) == 1)
    keys[keys.index(...) : keys.index(...) + 1] = [_ALL] * left_out
    return keys


def index(pixels: Pixels, key: Any, reverses: bool = False) -> Pixels:
    """Record a subscript as a crop, a flip and a choice of channels. `reverses` allows a negative step, as in NumPy."""
    axes, names = "", iter(pixels.axes)
    kept = {"C": range(pixels.channels), "H": range(pixels.height), "W": range(pixels.width)}
    for one in _keys(pixels, key):
        name = "1" if one is None else next(names)
        picked = kept.get(name, range(1))[_ALL if one is None else one]
        if isinstance(picked, int):
            need(name in "C1")
            picked = range(picked, picked + 1)
        else:
            need(len(picked) > 0 and (picked.step == 1 or (reverses and picked.step == -1)))
            axes += name
        if name != "1":
            kept[name] = picked
    rows, columns = kept["H"], kept["W"]
    pixels = steps.crop(pixels, min(rows[0], rows[-1]), min(columns[0], columns[-1]), len(rows), len(columns))
    if min(rows.step, columns.step) < 0:
        pixels = steps.flip(pixels, columns.step < 0, rows.step < 0)
    return steps.reorder(pixels, kept["C"])._replace(axes=axes)


def assign(pixels: Pixels, key: Any, value: Any) -> Pixels:
    """Paint a rectangle of a (C, H, W) tensor: with a colour, or as the last step with a tensor such as noise."""
    channels, rows, columns = _keys(pixels, key)
    need(pixels.axes in ("CHW", "1HW") and channels == _ALL and type(rows) is type(columns) is slice)
    rows, columns = range(pixels.height)[rows], range(pixels.width)[columns]
    need(rows.step == columns.step == 1 and len(rows) and len(columns))
    if type(value) is torch.Tensor:
        need(value.is_cpu and not value.requires_grad and value.dtype in (torch.float32, torch.uint8))
        if value.shape == (pixels.channels, len(rows), len(columns)) and pixels.dtype == value.dtype == torch.float32:
            need(pixels.patch is None)
            return pixels._replace(patch=Patch(rows[0], columns[0], value.numpy().copy()))
        need(value.shape in ((), (1, 1, 1), (pixels.channels, 1, 1)))
        value = value.reshape(-1).tolist()
    else:
        value = steps.number(value)
    return steps.erase(pixels, (rows[0], columns[0], len(rows), len(columns)), value)


def arithmetic(pixels: Pixels, sign: str, operand: Any, dtype: torch.dtype, reflected: bool = False) -> Pixels:
    """Record `pixels sign operand`, or the reverse. The operand is a number, or varies only by channel."""
    if isinstance(operand, np.ndarray | torch.Tensor):
        need(operand.ndim <= len(pixels.axes))
        axes = pixels.axes[len(pixels.axes) - operand.ndim :]
        need(all(side == 1 or (axis, side) == ("C", pixels.channels) for axis, side in zip(axes, operand.shape)))  # noqa: B905
        values = list(map(steps.number, operand.reshape(-1).tolist()))
    else:
        values = [steps.number(operand)]
    need(dtype in (torch.float32, torch.float64))
    pixels = steps.cast(pixels, dtype)
    if reflected and sign in "-/":
        need(sign == "-")
        pixels, sign = steps.calculate(pixels, "*", [-1]), "+"
    return steps.calculate(pixels, sign, values)
