"""Run primitives on a plan's backends.

Which steps fuse, and which backend takes which, depends on the steps' kinds and not on their numbers. So it is worked
out for the first batch that has these kinds, and every later one only replays the result.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpufeed.backends.base import Backend, room_for
from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.errors import ConfigError
from gpufeed.primitives import Branch, Convert, Primitive
from gpufeed.primitives.base import flattened, for_field, leaf
from gpufeed.primitives.fusion import Rewrite, fusions

#: Steps that apply by chance give a small batch many forms, of which only this many are remembered.
_MOST_FORMS = 256
_PLAIN = (str, bool, int, float, type(None), torch.dtype, tuple, np.generic)


@dataclass(frozen=True, eq=False)
class Runner:
    """Any number of threads may use one. `backends` are tried in their order."""

    backends: Sequence[Backend]
    _rewrites: dict[Hashable, list[Rewrite]] = field(default_factory=dict)
    _shares: dict[Hashable, list[tuple[Backend | None, int]]] = field(default_factory=dict)

    def fused(
        self, steps: Sequence[Primitive], kind: str, fill: float, name: str, ending: Sequence[Primitive] = ()
    ) -> list[Primitive]:
        """The steps as `for_field` applies them to one field, and then its own `ending`, with all fused that can be."""
        key = kind, fill, name, len(steps), *map(_form, steps), *map(_form, ending)
        if (rewrites := self._rewrites.get(key)) is None:
            rewrites = _remember(self._rewrites, key, _rewrites_for(steps, kind, fill, name, ending))
        steps = [*steps, *ending]
        for part, rule in rewrites:
            steps[part] = rule(*steps[part])
        return steps

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> ImageBatch:
        """Write the result of the steps into `out`, and return that."""
        if Branch in map(type, steps):
            steps = list(flattened(steps))
        steps = steps or [Convert(images.dtype, scaling="none")]
        key = images.dtype, *map(_form, steps)
        if (shares := self._shares.get(key)) is None:
            shares = _remember(self._shares, key, self._shared_out(steps, images.dtype))
        for backend, count in shares:
            taken, steps = steps[:count], steps[count:]
            if backend is not None:
                result = room_for(taken, images, workspace, interleaved=True) if steps else out
                backend.run(taken, images, result, workspace)
                images = result
        return out

    def result(
        self, steps: Sequence[Primitive], images: ImageBatch, workspace: Workspace, interleaved: bool
    ) -> ImageBatch:
        """What the steps make of `images`, packed in new memory."""
        return self.run(steps, images, room_for(steps, images, workspace, interleaved), workspace)

    def _shared_out(self, steps: Sequence[Primitive], dtype: torch.dtype) -> list[tuple[Backend | None, int]]:
        """Each run of steps, with the first backend that takes it. A step that changes nothing needs none."""
        shares: list[tuple[Backend | None, int]] = []
        while steps:
            first = steps[0]
            if len(steps) > 1 and isinstance(first, Convert) and first.mean is None and first.dtype == dtype:
                shares.append((None, 1))
            elif share := next(((one, count) for one in self.backends if (count := one.takes(steps))), None):
                shares.append(share)
            else:
                name = type(leaf(first)).__name__
                raise ConfigError(f"No backend runs a {name}. Let `lower` give the primitives of gpufeed.primitives.")
            taken, steps = steps[: shares[-1][1]], steps[shares[-1][1] :]
            dtype = next((step.dtype for step in reversed(taken) if isinstance(step, Convert)), dtype)
        return shares


def _form(value: Any) -> Hashable:
    """All about a step but the numbers that it has for each sample."""
    if type(value) is Branch:
        return bool(value.chosen.any()), *map(_form, value.steps)
    form: list[Any] = [type(value)]
    for part in vars(value).values():
        if type(part) is np.ndarray:
            form.append(np.ndarray)
        elif isinstance(part, _PLAIN):
            form.append(part)
        else:
            form.append(
                _form(part) if isinstance(part, Primitive) else tuple(part) if type(part) is list else type(part)
            )
    return tuple(form)


def _rewrites_for(
    steps: Sequence[Primitive], kind: str, fill: float, name: str, ending: Sequence[Primitive]
) -> list[Rewrite]:
    own = functools.partial(_for_field, kind, fill, name)
    changed = [place for place, step in enumerate(steps) if own(step) != [step]]
    selecting = [Rewrite(slice(place, place + 1), own) for place in reversed(changed)]
    return selecting + fusions([*for_field(steps, kind, fill, name), *ending])


def _for_field(kind: str, fill: float, name: str, step: Primitive) -> list[Primitive]:
    return for_field([step], kind, fill, name)


def _remember(known: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(known) >= _MOST_FORMS:
        known.clear()
    known[key] = value
    return value
