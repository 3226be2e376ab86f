"""Check that our batches are the stock loader's, in each field that is not random."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpufeed.base.nested import Way, leaves, tensors_in
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.units import counted
from gpufeed.planning.plan import Plan

BATCHES = 4
# A field that is random comes out differently in one of these.
_STOCK_RUNS = 3

#: For each field, all its parts in all the batches.
Fields = dict[Way, list[Any]]


@dataclass(frozen=True)
class Agreement:
    #: None where every field is random.
    holds: bool | None
    text: str


def agreement(stock: Callable[[], Any], ours: Callable[[], Any], plan: Plan) -> Agreement:
    """Each function builds a loader that takes the samples in one fixed order."""
    (expected, count), *others = (_fields(stock, seed) for seed in range(_STOCK_RUNS))
    found, _ = _fields(ours, 0)
    resampled = bool({"decode", "transforms"}.intersection(plan.accelerated))
    equal, random = [], []
    for way in {**expected, **found}:
        name, own, theirs = f"batch[{way[0]!r}]" if way else "the batch", found.get(way, []), expected.get(way, [])
        again = [fields.get(way, []) for fields, _ in others]
        # A rare step may not have shown in so few samples.
        drawn = plan.recipe is not None and plan.recipe.random and any(map(_is_pixels, theirs))
        if drawn or any(_difference(parts, theirs, False) for parts in again):
            steady = all(_forms(parts) == _forms(theirs) for parts in again)
            problem = "its shapes or types are not the same" if steady and _forms(own) != _forms(theirs) else None
            random.append(name)
        else:
            problem = _difference(own, theirs, resampled)
            equal.append(name)
        if problem:
            return Agreement(
                False, f"THE BATCHES DIFFER in {name}: {problem}. Use engine='workers', and please report it."
            )
    within = ", with pixels within a level of 255 on average" * (resampled and not random)
    sentences = [f"Over {counted(count, 'batch')}, the loaders agree in {', '.join(equal)}{within}."] * bool(equal)
    sentences += [f"Only shapes and types were compared in what is random: {', '.join(random)}."] * bool(random)
    return Agreement(True if equal else None, " ".join(sentences))


def _fields(build: Callable[[], Any], seed: int) -> tuple[Fields, int]:
    """Also the number of batches."""
    fields: Fields = {}
    count = 0
    with PrivateRandomness.seeded(seed):
        for batch in itertools.islice(build(), BATCHES):
            count += 1
            for way, part, _ in leaves(dict(batch) if isinstance(batch, Mapping) else batch):
                tensors = (
                    [torch.tensor(part)]
                    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf"
                    else tensors_in(part)
                )
                fields.setdefault(way[:1], []).extend(
                    [tensor.detach().cpu().clone() for tensor in tensors] or [repr(part)]
                )
    return fields, count


def _forms(parts: list[Any]) -> list[Any]:
    return [(part.dtype, part.shape) if isinstance(part, torch.Tensor) else None for part in parts]


def _is_pixels(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.ndim >= 3


def _difference(found: list[Any], expected: list[Any], resampled: bool) -> str | None:
    if _forms(found) != _forms(expected):
        return "its shapes or types are not the same"
    for own, theirs in zip(found, expected, strict=True):
        if not isinstance(own, torch.Tensor):
            if own != theirs:
                return f"it holds {own[:80]}, and not {theirs[:80]}"
        elif resampled and _is_pixels(own) and own.numel() and (own.is_floating_point() or own.dtype == torch.uint8):
            # After a normalisation, only the values' range tells what a level is.
            level = max(float(theirs.max() - theirs.min()), 1) / 255 if own.is_floating_point() else 1
            if not (levels := float((own.float() - theirs.float()).abs().mean()) / level) <= 1:
                return f"its pixels are {levels:.1f} levels of 255 apart on average"
        elif not torch.allclose(own, theirs, 1e-5 * own.is_floating_point(), 1e-6 * own.is_floating_point(), True):
            return "its values are not the same"
    return None
