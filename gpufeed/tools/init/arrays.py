"""Recognise NumPy files, and which of their arrays are pixels."""

from __future__ import annotations

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io.locations import local_copy, open_file
from gpufeed.io.npy import open_array
from gpufeed.tools.init.sketch import origin
from gpufeed.tools.init.survey import TARGET_NAME, Candidate, Omission, Survey, split_named, without_split

_MOST_FIELDS, _SMALLEST_SIDE = 32, 8
_PART_NUMBER = re.compile(r"(^|[-_. ]|part|shard|chunk|batch)[0-9]+$", re.I)
_FIELDS = "in the order of a batch, with the target last (--target). Each `kind` is a guess: value, image, map or mask"
_JOIN = "Join the parts with numpy.concatenate, and save one array for each field."


class _Stored(NamedTuple):
    settings: dict[str, Any]
    data: np.ndarray
    #: As messages name it.
    place: str


def arrays(survey: Survey) -> Iterator[Candidate]:
    files = survey.files("npy", "npz")
    if len(files) > 3 * _MOST_FIELDS:
        raise DataError(
            f"{survey.root} holds {len(files):,} NumPy files, which look like one for each sample. Stack them into one "
            "array for each field, with the samples along its first axis."
        )
    groups: dict[str | None, dict[str, _Stored]] = defaultdict(dict)
    omissions = []
    for path in files:
        for key in _members(path):
            name = without_split(key or path.stem) or "data"
            place = survey.name(path) + (f" ({key})" if key else "")
            stored = _Stored(
                {"path": path} | ({"key": key} if key else {}),
                open_array(local_copy(origin(path)), str(origin(path)), key, name),
                place,
            )
            first = groups[split_named(key or "") or survey.split_of(path)].setdefault(name, stored)
            if first is not stored:
                omissions.append(Omission(place, f"it is a further part of {first.place}. {_JOIN}", True))
    fields = {split: _sample_arrays(found, survey.target) for split, found in groups.items()}
    if "train" in fields:
        fields.pop(None, None)
    used = [stored for own in fields.values() for stored in own.values()]
    for found in groups.values():
        omissions += [_omission(name, one, used) for name, one in found.items() if not any(one is own for own in used)]
    main = next((fields[split] for split in ("train", None, *fields) if fields.get(split)), {})
    for name in survey.target if main else ():
        if name not in main:
            raise ConfigError(f"--target {name}: there is no such array of samples. {suggest(name, main)}")
    for split, own in fields.items():
        if own:
            kinds = {name: _kind(name, stored.data, name in survey.target) for name, stored in own.items()}
            sides = {kind[1] for kind in kinds.values() if kind}
            settings = {
                name: own[name].settings | (kind[0] if kind and len(sides) == 1 else {}) for name, kind in kinds.items()
            }
            missed = (*omissions, *_numbered_parts(own)) if own is main else ()
            yield Candidate(
                {"type": "arrays", "fields": settings},
                split,
                {"fields": _FIELDS},
                missed,
                labelled=own.keys() >= main.keys(),
            )


def _sample_arrays(found: dict[str, _Stored], target: list[str]) -> dict[str, _Stored]:
    """Those with a row for each sample. Beside them there may be their mean, or the class names."""
    numeric = {name: one for name, one in found.items() if one.data.ndim and one.data.dtype.kind in "biuf"}
    largest = max((one.data for one in numeric.values()), key=lambda data: data.nbytes, default=())
    names = sorted(numeric, key=lambda name: (name in target, bool(TARGET_NAME.search(name))))
    return {name: numeric[name] for name in names if len(numeric[name].data) == len(largest)}


def _omission(name: str, stored: _Stored, used: list[_Stored]) -> Omission:
    data = stored.data
    if data.ndim and data.dtype.kind not in "biuf" and any(len(data) == len(one.data) for one in used):
        fix = "Save it as numbers, as from numpy.unique(values, return_inverse=True)."
        return Omission(stored.place, f"it has a row for each sample, but holds {data.dtype}. {fix}", True)
    alike = any(data.shape[1:] == one.data.shape[1:] for one in used) and data.ndim > 0 and len(data) > 1
    if alike and data.dtype.kind in "biuf" and (data.ndim > 1 or TARGET_NAME.search(name)) and "classes" not in name:
        fix = f"If it is a split, put `val` or `test` in its name. Otherwise: {_JOIN}"
        return Omission(stored.place, f"it holds {len(data):,} rows like those in use. {fix}", True)
    return Omission(stored.place, f"with the shape {list(data.shape)}, it has no row for each sample.")


def _numbered_parts(fields: dict[str, _Stored]) -> Iterator[Omission]:
    """x_0.npy and x_1.npy of equal length would pass for two fields of the same samples."""
    firsts: dict[Any, _Stored] = {}
    for name, one in fields.items():
        if _PART_NUMBER.search(name):
            first = firsts.setdefault((_PART_NUMBER.sub("", name), one.data.shape), one)
            if first is not one:
                why = f"it is read as a field, but is named like a further part of {first.place}. If it is one: {_JOIN}"
                yield Omission(one.place, why, True)


def _members(path: Path) -> list[str | None]:
    try:
        with open_file(origin(path)) as file, zipfile.ZipFile(file) as archive:
            names: list[str | None] = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, OSError):
        return [None]
    return names or [None]


def _kind(name: str, data: np.ndarray, target: bool) -> tuple[dict[str, str], tuple[int, ...]] | None:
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
    target = target or bool(TARGET_NAME.search(name))
    picture = data.dtype == np.uint8 and channels in (1, 3) and not target
    kind = "image" if picture else "map" if floats or not target else "mask"
    return {"kind": kind} | ({"layout": "NHWC" if last else "NCHW"} if data.ndim == 4 else {}), sides
