"""From each sample's label, as a list or a shard gives it, to the field `label`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gpufeed.columns import Array, Column
from gpufeed.sources.base import Split, fit_classes
from gpufeed.sources.detection.base import MOST_CLASSES
from gpufeed.sources.samples import Samples


def labelled(
    field: str,
    files: Column,
    names: Sequence[Any],
    codes: np.ndarray,
    fitted: Mapping[str, Any] | None,
    split: Split,
    place: Callable[[Any], str],
    notes: Sequence[str] = (),
) -> Samples:
    """Numbers stay those numbers, and text is numbered in sorted order.

    The `files` become the `field`. `codes` gives each sample's label, or row of numbers, by its place in `names`.
    `place` says where a name occurs.
    """
    known, quantities = (fitted or {}).get("classes"), (fitted or {}).get("target_type") == "float"
    numbers = all(isinstance(name, int | float) for name in names)
    whole = numbers and all(abs(name) < 2**63 and name == int(name) for name in names)
    if numbers and (codes.ndim > 1 or (known is None and (quantities or not whole))):
        columns = {field: files, "label": Array(np.array(names, np.float32)[codes], never_changes=True)}
        rows, fitted = split(len(codes), None), {"target_type": "float"}
        return Samples(columns, (field, "label"), len(codes), rows, fitted=fitted, notes=tuple(notes))

    names = [int(name) for name in names] if whole else names
    if whole and (known is None or list(known) == list(range(len(known)))):
        highest = max(names)
        own = range(highest + 1 if highest < MOST_CLASSES else 0)
        in_classes = [name for name in names if name >= 0] if known or own else []
        classes, _ = fit_classes(in_classes, {"classes": known or own}, place)
        label_of = {name: name for name in names}
    else:
        classes, label_of = fit_classes(names, fitted, place)
    labels = np.array([label_of[name] for name in names], np.int64)[codes]
    columns = {field: files, "label": Array(labels, never_changes=True)}
    rows, fitted = split(len(codes), labels), {"classes": list(classes)} if classes else {}
    return Samples(columns, (field, "label"), len(codes), rows, tuple(classes), "label", fitted, tuple(notes))
