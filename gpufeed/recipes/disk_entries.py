"""Name the disk cache's entries, so that two runs share one exactly where they would make the same pixels."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import os
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import PIL
import torch
from torch.utils.data import Subset

from gpufeed import __version__
from gpufeed.errors import GpufeedError
from gpufeed.io.cache_folder import digest
from gpufeed.io.files import Files
from gpufeed.memory.disk import FORMAT, DiskEntry
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.transforms.base import flatten

#: A user's transform may read what its fields do not show, so it is also known by what it does to these sizes.
_PROBES = [[8192, 8192], [3000, 4001]], [[375, 500], [641, 427]], [[32, 47]]
_PLAIN = (type(None), bool, int, float, str, bytes, range, np.generic, np.dtype, torch.dtype, enum.Enum, os.PathLike)


class _Unknown(Exception):
    """Something decides the pixels, and a later run could not tell whether it has changed."""


def disk_entries(
    recipe: Recipe, names: Iterable[str], makers: tuple[str, ...], dataset: object
) -> tuple[dict[str, DiskEntry], list[str]]:
    """An entry for each of these fields that can have one, and a sentence for each that cannot.

    `makers` names the device's type, the decoder and the backends, as each rounds in its own way.
    """
    entries, refusals = {}, []
    for name in names:
        column = recipe.columns[name]
        group = next((group for group in recipe.groups if name in group.pixels), None)
        origin = _origin(recipe.files[name], dataset)
        try:
            reading = _described(column, without="files"), _described(column.decoding), column.kind, column.fill
            steps = _fixed_steps(recipe, group) if group and group.same_each_epoch else None
        except _Unknown as reason:
            refusals.append(f"`{name}` is not kept on disk, as {reason}. It is cached as with cache=True.")
            continue
        after = (
            f", after {', '.join(map(str, group.transforms[: group.same_each_epoch]))}"
            if group and group.same_each_epoch
            else ""
        )
        key = digest(FORMAT, __version__, PIL.__version__, makers, origin, reading, steps)
        entries[name] = DiskEntry(key, f"{column.kind}s of {origin}{after}")
    return entries, refusals


def dataset_name(dataset: object) -> str:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return type(dataset).__name__


def _origin(files: Files, dataset: object) -> str:
    """The folder that holds the files. It only keeps datasets apart, so that each can be removed by itself."""
    if not len(files):  # its code names them, batch by batch
        return dataset_name(dataset)
    names = [files.holder(row) for row in (0, len(files) // 2, len(files) - 1)]
    shared = os.path.commonprefix([name if "://" in name else os.path.abspath(name) for name in names])  # noqa: RUF071
    return shared[: max(shared.rfind("/"), shared.rfind(os.sep), 1)]


def _fixed_steps(recipe: Recipe, group: FieldGroup) -> object:
    fixed = dataclasses.replace(group, transforms=group.transforms[: group.same_each_epoch])
    users = [transform for transform in flatten(fixed.transforms) if not _is_ours(type(transform))]
    if users and group.objects:
        raise _Unknown(f"{users[0].tag} is a step of your own, which may depend on the boxes")
    lowered = []
    for sizes in _PROBES if users else ():
        with contextlib.suppress(GpufeedError):  # it is for other sizes
            lowered.append(outline(recipe, fixed, np.array(sizes)).steps)
    return _described([fixed.transforms, lowered])


def _is_ours(thing: Any) -> bool:
    return thing.__module__.startswith("gpufeed.")


def _described(value: Any, without: str = "") -> object:
    """Plain data whose `repr` is the same in every process, and differs if the value does."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, torch.Tensor):
        return str(value.dtype), _described(value.detach().cpu().double().numpy())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, digest(value.tobytes())
    if isinstance(value, Mapping):
        return [_described(item) for item in value.items()]
    if isinstance(value, Set):
        return sorted(repr(_described(item)) for item in value)
    if isinstance(value, tuple | list):
        return [_described(item) for item in value]
    if isinstance(value, functools.partial):
        return _described([value.func, value.args, value.keywords])
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _described(value.co_consts)
    if isinstance(value, types.FunctionType) and _is_ours(value) and not value.__closure__:
        return value.__module__, value.__qualname__
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}
        fields.pop(without, None)
        return type(value).__qualname__, _described(fields), _users_methods(type(value))
    name = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
    raise _Unknown(f"its pixels depend on {name}, and a later run could not tell whether that has changed")


def _users_methods(kind: type) -> object:
    members = (item for base in kind.__mro__ if not _is_ours(base) for item in vars(base).items())
    functions = {name: one for name, one in members if isinstance(one, types.FunctionType) and name[:2] != "__"}
    return _described({name: function.__code__ for name, function in functions.items()})
