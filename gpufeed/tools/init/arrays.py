"""Recognise NumPy files, and which of their arrays are pixels."""

from __future__ import annotations

import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpufeed.errors import DataError
from gpufeed.io.npy import open_array
from gpufeed.tools.init.survey import Candidate, Survey, split_named, without_split

_MOST_FIELDS, _SMALLEST_SIDE = 32, 8
_TARGET = re.compile(r"^y$|^y[-_]|target|label|class|mask|out|truth|obs", re.I)


def arrays(survey: Survey) -> Iterator[Candidate]:
    groups: dict[str | None, dict[str, tuple[dict[str, Any], np.ndarray]]] = defaultdict(dict)
    files = survey.files("npy", "npz")
    if len(files) > 3 * _MOST_FIELDS:
        raise DataError(
            f"{survey.root} holds {len(files):,} NumPy files, which look like one for each sample. Stack them into one "
            "array for each field, with the samples along its first axis."
        )
    for path in files:
        for key in _members(path):
            name = without_split(key or path.stem) or "data"
            field: dict[str, Any] = {"path": path} | ({"key": key} if key else {})
            groups[split_named(key or "") or survey.split_of(path)][name] = field, open_array(path, key, name)
    for split, found in groups.items():
        # Beside the samples there may be their mean, or the class names.
        numeric = {name: pair for name, pair in found.items() if pair[1].ndim and pair[1].dtype.kind in "biuf"}
        if not numeric:
            continue
        length = len(max((data for _, data in numeric.values()), key=lambda data: data.nbytes))
        names = sorted(
            (name for name in numeric if len(numeric[name][1]) == length), key=lambda name: bool(_TARGET.search(name))
        )
        kinds = {name: _kind(name, numeric[name][1]) for name in names}
        sides = Counter(kind[1] for kind in kinds.values() if kind)
        fields = {
            name: numeric[name][0] | (kind[0] if kind and len(sides) == 1 else {}) for name, kind in kinds.items()
        }
        reason = "in the order of a batch. Each `kind` is a guess: value, image, map or mask"
        if left_out := sorted(found.keys() - fields.keys()):
            reason += f". Left out, as they are not {length:,} rows of numbers: {', '.join(left_out)}"
        yield Candidate({"type": "arrays", "fields": fields}, split, {"fields": reason})


def _members(path: Path) -> list[str | None]:
    try:
        with zipfile.ZipFile(path) as archive:
            names: list[str | None] = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, OSError):
        return [None]
    return names or [None]


def _kind(name: str, data: np.ndarray) -> tuple[dict[str, str], tuple[int, ...]] | None:
    """The settings of an array of pixels, and its height and width."""
    if data.ndim not in (3, 4):
        return None
    last = data.ndim == 4 and data.shape[3] < data.shape[1]
    sides = data.shape[1:3] if last else data.shape[-2:]
    floats = data.dtype.kind == "f"
    # Three axes of floats are as often a series of feature vectors.
    if min(sides) < _SMALLEST_SIDE or (data.ndim == 3 and floats and sides[0] != sides[1]):
        return None
    channels = 1 if data.ndim == 3 else data.shape[3 if last else 1]
    picture = data.dtype == np.uint8 and channels in (1, 3) and not _TARGET.search(name)
    kind = "image" if picture else "map" if floats or not _TARGET.search(name) else "mask"
    return {"kind": kind} | ({"layout": "NHWC" if last else "NCHW"} if data.ndim == 4 else {}), sides
