"""Find the field that holds class labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpufeed.columns import Column
from gpufeed.errors import DataError
from gpufeed.sources.arrays.fields import family_of
from gpufeed.sources.detection.base import MOST_CLASSES

_LABEL_NAMES = ("label", "labels", "class", "classes")
# Whole numbers under these names may as well be counts.
_TARGET_NAMES = ("target", "targets", "y")


def is_named_like_labels(name: str) -> bool:
    return name.lower() in _LABEL_NAMES + _TARGET_NAMES


def find_labels(columns: Mapping[str, Column]) -> tuple[str | None, np.ndarray | None]:
    """The field that plainly holds class labels, if there is one, and its values."""
    named = {name.lower(): name for name in columns}
    for name in (named[usual] for usual in _LABEL_NAMES + _TARGET_NAMES if usual in named):
        data = columns[name].data
        if data is None or data.ndim != 1 or family_of(data) not in "iu":
            continue
        labels = np.asarray(data.cpu() if isinstance(data, torch.Tensor) else data, np.int64)
        most = MOST_CLASSES if name.lower() in _LABEL_NAMES else min(len(labels) // 2, MOST_CLASSES)
        if labels.min() >= 0 and labels.max() < most:
            return name, labels
    return None, None


def classes_of(name: str, labels: np.ndarray, fitted: Mapping[str, Any] | None) -> list[Any]:
    highest = int(labels.max())
    if fitted is None or "classes" not in fitted:
        return list(range(highest + 1))
    classes = list(fitted["classes"])
    if highest >= len(classes) and name.lower() in _LABEL_NAMES:
        row = int(np.argmax(labels >= len(classes)))
        raise DataError(
            f"The field {name!r}, row {row}: the label {labels[row]} does not occur in the training data, whose labels "
            f"end at {len(classes) - 1}. Correct it, or add its class to the training data.",
            key=("fields", name),
        )
    return classes
