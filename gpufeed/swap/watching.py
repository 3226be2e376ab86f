"""Read a user's objects, and note in a Watch where each value came from."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import numpy as np
import torch

from gpufeed.base import private
from gpufeed.recipes.watch import Watch
from gpufeed.swap.inspecting import NotRecognised, attribute, is_installed, is_written_in_python
from gpufeed.swap.translate import library_of

#: A container up to this length is a setting, and is compared whole for each batch.
SHORT = 256
_DEEPEST = 12
#: What albumentations notes on a transform each time that it is called.
_SCRATCH = ("params", "applied_config")


def watched(watch: Watch, owner: Any, name: str) -> Any:
    """Return `owner.name`, if it is plainly stored, and watch it for changes."""
    value = attribute(owner, name)
    watch_attribute(watch, owner, name, value)
    return value


def watch_attribute(watch: Watch, owner: Any, name: str, value: Any) -> None:
    """Watch that `owner.name` stays `value`. The names in a library's modules are not watched."""
    in_a_library = isinstance(owner, types.ModuleType) and is_installed(getattr(owner, "__file__", None) or "<frozen")
    if isinstance(value, types.MethodType):  # a new object each time
        watch.add_fact(functools.partial(getattr, owner, name))
    elif not in_a_library and getattr(owner, name) is value:
        watch.attributes.append((owner, name, value))
    watch_memory(watch, value)


def watch_memory(watch: Watch, value: Any) -> None:
    """Watch where a tensor's values lie, and how it or an array lays them out."""
    if type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested:
        watch.tensors.append((value, value.data_ptr()))
        watch.add_fact(lambda: (value.shape, value.stride(), value.dtype, value.requires_grad))
    elif isinstance(value, np.ndarray):
        watch.add_fact(lambda: (value.shape, value.strides, value.dtype, value.ctypes.data))


def watch_settings(watch: Watch, value: Any, depth: int = _DEEPEST) -> None:
    """Watch a transform or a short container, and all of either kind that it holds."""
    if isinstance(value, list | tuple | dict) and len(value) <= SHORT:
        parts = value.values() if isinstance(value, dict) else value
        if not isinstance(value, tuple):
            watch.add_container(parts)
    elif library_of(value) and is_written_in_python(type(value)):
        members = vars(value)
        parts = [part for name, part in members.items() if name not in _SCRATCH]
        if len(parts) == len(members):
            watch.add_container(members.values())
        else:
            watch.entries += [(members, name, part) for name, part in members.items() if name not in _SCRATCH]
        if isinstance(value, torch.nn.Module):  # it has a dozen dicts of hooks that never run here
            hooks = members.get("_forward_hooks"), members.get("_forward_pre_hooks"), members.get("_modules")
            parts = [*hooks, *(part for name, part in members.items() if "hook" not in name and name != "_modules")]
    else:
        watch_memory(watch, value)
        return
    for part in parts if depth else ():
        watch_settings(watch, part, depth - 1)


def watch_table(watch: Watch, table: Any) -> None:
    """Watch a DataFrame or a Series. While a shallow copy lives, pandas replaces each array that it would write to."""
    pandas = sys.modules["pandas"]
    writes_in_place = int(pandas.__version__.partition(".")[0]) < 3 and pandas.options.mode.copy_on_write is not True
    if writes_in_place and watch.checks_rows:
        raise NotRecognised(
            "This release of pandas would hide an edit of the table. "
            "Set `pandas.options.mode.copy_on_write = True`, or pass `cache=True` if you never edit it."
        )
    watch.add_container([table.copy(deep=False)])
    watch.attributes.append((table, "index" if table.ndim == 1 else "columns", table.axes[-1]))
    watch.attributes += [(owner, name, getattr(owner, name)) for owner, name in private.table_parts(table)]
