"""Read the arrays of a split, and count its classes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpufeed.base.progress import progress
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.samples import Samples
from gpufeed.tools.check.report import Finding

_BLOCK_BYTES = 2**24
_EXAMPLES = 5


def scan_arrays(recipe: Recipe, title: str, gaps_are_meant: bool) -> tuple[list[Finding], bytes]:
    """The values that would make a loss NaN, and a digest of all values."""
    arrays = recipe.arrays
    rows = recipe.samples.rows_of(np.arange(len(recipe.samples)))
    findings, digest = [], hashlib.blake2b()
    with progress(title, len(rows) * len(arrays)) as advance:
        for name, column in arrays.items():
            data, step = np.asarray(column.data), max(_BLOCK_BYTES // max(column.row_bytes, 1), 1)
            wrong_rows, wrong_entries = [], np.zeros(len(column.names), bool)
            for part in np.split(rows, range(step, len(rows), step)):
                block = np.ascontiguousarray(data[part])
                digest.update(block.reshape(-1).view(np.uint8).data)
                if block.dtype.kind in "fc" and (wrong := ~np.isfinite(block)).any():
                    wrong_rows.append(part[wrong.reshape(len(part), -1).any(axis=1)])
                    if column.names:
                        wrong_entries |= wrong.reshape(-1, len(column.names)).any(axis=0)
                advance(len(part))
            if wrong_rows:
                entries = [column.names[at] for at in np.flatnonzero(wrong_entries)]
                message = _non_finite(name, np.concatenate(wrong_rows), entries, gaps_are_meant)
                findings.append(Finding("non_finite", message, not gaps_are_meant))
    return findings, digest.digest()


def non_finite_files(found: list[tuple[str, str]]) -> Iterator[Finding]:
    """A finding for each field, from the pairs of a field and a file."""
    for name in dict(found):
        files = [file for own, file in found if own == name]
        examples = ", ".join(files[:_EXAMPLES]) + (", ..." if len(files) > _EXAMPLES else "")
        message = f"The field {name!r} has NaN or infinity in {len(files):,} of its samples ({examples})."
        yield Finding("non_finite", f"{message} Replace or remove them.", True)


def class_counts(samples: Samples, mask_pixels: Mapping[int, int]) -> tuple[str, dict[str, int]]:
    """What is counted, and its count for each class name."""
    names, rows = [str(name) for name in samples.classes], samples.rows_of(np.arange(len(samples)))
    if mask_pixels:
        values = sorted({*range(len(names)), *mask_pixels})
        return "pixels", {names[at] if 0 <= at < len(names) else str(at): mask_pixels.get(at, 0) for at in values}
    column: Any = samples.columns.get(samples.label_field or ("label" if "label" in samples.columns else "target"))
    if column is not None and column.kind == "objects":
        chosen = np.zeros(samples.length, bool)
        chosen[rows] = True
        counts = np.bincount(column.labels[np.repeat(chosen, np.diff(column.starts))], minlength=len(names))
        return "boxes", dict(zip(names[1:], counts[1:].tolist(), strict=True))
    if not names or column is None or column.data is None:
        return "samples", {}
    labels = np.asarray(column.data)[rows]
    several = labels.ndim == 2
    counts = (
        (labels > 0).sum(axis=0) if several else np.bincount(labels[labels >= 0].astype(np.int64), minlength=len(names))
    )
    names += map(str, range(len(names), len(counts)))
    return "samples", dict(zip(names, counts.tolist(), strict=True))


def _non_finite(name: str, rows: np.ndarray, entries: list[str], meant: bool) -> str:
    examples = ", ".join(map(str, rows[:_EXAMPLES].tolist())) + (", ..." if len(rows) > _EXAMPLES else "")
    inside = f" in {', '.join(map(repr, entries[:_EXAMPLES]))}" if entries else ""
    fix = "`missing: keep` leaves them for the model to handle." if meant else "Replace or remove them."
    return f"The field {name!r} has NaN or infinity{inside}, in {len(rows):,} of its rows ({examples}). {fix}"
