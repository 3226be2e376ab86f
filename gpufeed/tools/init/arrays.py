"""Recognise NumPy and HDF5 files of many samples, and which of their arrays are pixels."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io import variables
from gpufeed.io.array_files import format_of
from gpufeed.io.axes import axis_of_samples, order_of_sample
from gpufeed.io.locations import Location, local_copy, open_file
from gpufeed.io.npy import member_names, open_array
from gpufeed.tools.init.survey import TARGET_NAME, Candidate, Omission, Survey, kind_of, split_named, without_split

_NUMPY = ("npy", "npz")
KINDS = (*_NUMPY, "h5", "hdf5", "he5", "nc", "nc4")
_MOST_FIELDS, _SMALLEST_SIDE = 32, 8
_PART_NUMBER = re.compile(r"(^|[-_. ]|part|shard|chunk|batch)[0-9]+$", re.I)
FIELDS = "in the order of a batch, with the target last (--target). Each `kind` is a guess: value, image, map or mask"
_JOIN = "Join the parts with numpy.concatenate, and save one array for each field."


class Found(NamedTuple):
    settings: dict[str, Any]
    #: The samples, or an array of their shape and dtype.
    data: np.ndarray
    #: As messages name it.
    place: str
    #: Whether its file says that it lies on a grid, and where its channels are. They then come first in `data`.
    gridded: bool = False
    channels_first: bool = False


def arrays(survey: Survey) -> Iterator[Candidate]:
    # Beside a table, an HDF5 file alone is more likely a model.
    files = survey.files(*KINDS) if survey.files(*_NUMPY) or not survey.files("csv", "parquet") else []
    if len(files) > 3 * _MOST_FIELDS:
        raise DataError(
            f"{survey.root} holds {len(files):,} array files, which seem to hold many samples each. {_JOIN}"
        )
    groups: dict[str | None, dict[str, Found]] = defaultdict(dict)
    omissions = []
    for path in files:
        for name, stored in arrays_in(survey, path):
            key, place = stored.settings.get("key"), stored.place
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
    for split, own in fields.items():
        if own:
            settings = field_settings(own, survey.target, own is main)
            missed = (*omissions, *_numbered_parts(own)) if own is main else ()
            yield Candidate(
                {"type": "arrays", "fields": settings},
                split,
                {"fields": FIELDS},
                missed,
                labelled=own.keys() >= main.keys(),
            )


def _sample_arrays(found: dict[str, Found], target: list[str]) -> dict[str, Found]:
    """Those with a row for each sample. Beside them there may be their mean, or the class names."""
    numeric = {name: one for name, one in found.items() if one.data.ndim and one.data.dtype.kind in "biuf"}
    largest = max((one.data for one in numeric.values()), key=lambda data: data.nbytes, default=())
    return in_batch_order({name: one for name, one in numeric.items() if len(one.data) == len(largest)}, target)


def in_batch_order(found: dict[str, Found], target: list[str]) -> dict[str, Found]:
    return {
        name: found[name] for name in sorted(found, key=lambda name: (name in target, bool(TARGET_NAME.search(name))))
    }


def field_settings(fields: dict[str, Found], target: list[str], is_main: bool) -> dict[str, dict[str, Any]]:
    for name in target if is_main else ():
        if name not in fields:
            raise ConfigError(f"--target {name}: there is no such array of samples. {suggest(name, fields)}")
    kinds = {name: _kind(name, found, name in target) for name, found in fields.items()}
    sides = {kind[1] for kind in kinds.values() if kind}
    return {name: fields[name].settings | (kind[0] if kind and len(sides) == 1 else {}) for name, kind in kinds.items()}


def _omission(name: str, stored: Found, used: list[Found]) -> Omission:
    data = stored.data
    if data.ndim and data.dtype.kind not in "biuf" and any(len(data) == len(one.data) for one in used):
        fix = "Save it as numbers, as from numpy.unique(values, return_inverse=True)."
        return Omission(stored.place, f"it has a row for each sample, but holds {data.dtype}. {fix}", True)
    alike = any(data.shape[1:] == one.data.shape[1:] for one in used) and data.ndim > 0 and len(data) > 1
    if alike and data.dtype.kind in "biuf" and (data.ndim > 1 or TARGET_NAME.search(name)) and "classes" not in name:
        fix = f"If it is a split, put `val` or `test` in its name. Otherwise: {_JOIN}"
        return Omission(stored.place, f"it holds {len(data):,} rows like those in use. {fix}", True)
    return Omission(stored.place, f"with the shape {list(data.shape)}, it has no row for each sample.")


def _numbered_parts(fields: dict[str, Found]) -> Iterator[Omission]:
    """x_0.npy and x_1.npy of equal length would pass for two fields of the same samples."""
    firsts: dict[Any, Found] = {}
    for name, one in fields.items():
        if _PART_NUMBER.search(name):
            first = firsts.setdefault((_PART_NUMBER.sub("", name), one.data.shape), one)
            if first is not one:
                why = f"it is read as a field, but is named like a further part of {first.place}. If it is one: {_JOIN}"
                yield Omission(one.place, why, True)


def arrays_in(survey: Survey, path: Location) -> Iterator[tuple[str, Found]]:
    """Each array of a file, with a name for its field."""
    datasets = {} if kind_of(path.name) in _NUMPY else _datasets(path)
    for key in members(path) if kind_of(path.name) in _NUMPY else datasets:
        name = without_split((key or path.stem).replace("/", "_")) or "data"
        data, *told = datasets[key] if key in datasets else (open_array(local_copy(path), str(path), key, name),)
        place = survey.name(path) + (f" ({key})" if key else "")
        yield name, Found({"path": path} | ({"key": key} if key else {}), data, place, *told)


def _datasets(path: Location) -> dict[str | None, tuple[np.ndarray, bool, bool]]:
    """An outline of each but the coordinates, whether it names its axes, and whether those show its channels."""
    found: dict[str | None, tuple[np.ndarray, bool, bool]] = {}
    name = str(path)
    with open_file(path) as file, contextlib.ExitStack() as stack:
        is_hdf5 = format_of(file, name) != "netcdf3"
        listed = stack.enter_context(variables.listed(path if isinstance(path, Path) else file, is_hdf5, name))
        for one in listed:
            axes, dtype = one.axes(), one.dtype.base
            dtype = one.packing(name, None).chosen(None, dtype, "value").without_gaps().dtype(dtype)
            first = axis_of_samples(axes, pixels=True, windowed=False)
            others = [at for at in range(len(axes)) if at != first]
            outline = np.broadcast_to(np.zeros((), dtype), one.stored.shape)
            if order := order_of_sample([axes[at] for at in others], None, name):
                outline = outline.transpose(first, *(others[at] for at in order))
            found[one.key] = outline, any(axis.name for axis in axes), order is not None
    return found


def members(path: Location) -> list[str | None]:
    """The keys in a file, or None alone if it has none or cannot be read."""
    with contextlib.suppress(DataError, OSError), open_file(path) as file:
        if (kind := format_of(file, "")) in ("npz", "hdf5", "netcdf3"):
            return list(member_names(file, "") if kind == "npz" else _datasets(path)) or [None]
    return [None]


def _kind(name: str, found: Found, target: bool) -> tuple[dict[str, str], tuple[int, ...]] | None:
    """The settings of an array of pixels, and its height and width."""
    data = found.data
    if data.ndim not in (3, 4):
        return None
    last = data.ndim == 4 and not found.channels_first and data.shape[3] < data.shape[1]
    sides = data.shape[1:3] if last else data.shape[-2:]
    floats = data.dtype.kind == "f"
    # Three axes of floats are as often a series of feature vectors.
    if min(sides) < _SMALLEST_SIDE or (data.ndim == 3 and floats and sides[0] != sides[1] and not found.gridded):
        return None
    channels = 1 if data.ndim == 3 else data.shape[3 if last else 1]
    target = target or bool(TARGET_NAME.search(name))
    is_variable = found.gridded and "key" in found.settings
    picture = data.dtype == np.uint8 and channels in (1, 3) and not (target or is_variable)
    kind = "image" if picture else "map" if floats or not target else "mask"
    needs_layout = data.ndim == 4 and not found.channels_first
    return {"kind": kind} | ({"layout": "NHWC" if last else "NCHW"} if needs_layout else {}), sides
