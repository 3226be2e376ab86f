"""Join the pieces in which a batch of huge pictures was made."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from gpufeed.primitives import Geometry
from gpufeed.recipes.recipe import FieldGroup
from gpufeed.runtime.sizes import require_equal_sizes


class Transformed(NamedTuple):
    """The result for one piece of one group: each view's geometry, and each field's value or list of views."""

    group: FieldGroup
    ends: list[Geometry]
    fields: dict[str, Any]


def joined(pieces: list[Transformed]) -> dict[str, Any]:
    """Join the pieces into each field's value for all samples."""
    values: dict[str, Any] = {}
    for group in dict.fromkeys(piece.group for piece in pieces):
        first, *others = own = [piece for piece in pieces if piece.group is group]
        for other in () if group.objects or group.ragged else others:
            _require_equal_sizes(first, other)
        for name in first.fields:
            parts = [piece.fields[name] for piece in own]
            values[name] = list(map(_joined, zip(*parts, strict=True))) if group.views else _joined(parts)
    return values


def _require_equal_sizes(first: Transformed, other: Transformed) -> None:
    for one, two in zip(first.ends, other.ends, strict=True):
        sizes, names = np.stack([one.sizes[0], two.sizes[0]]), (one.name(0), two.name(0))
        require_equal_sizes(Geometry(sizes, 0, False, name=names.__getitem__))


def _joined(parts: Any) -> Any:
    """One tensor if the parts have one shape, and otherwise a list of all their samples."""
    if len(parts) == 1:
        return parts[0]
    alike = all(isinstance(part, torch.Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
    return torch.cat(list(parts)) if alike else [sample for part in parts for sample in part]
