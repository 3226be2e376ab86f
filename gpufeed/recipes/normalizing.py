"""Give each `normalize` of a named map its numbers: its own, the training data's, or those fitted now."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed.base.machine import cores_per_rank
from gpufeed.base.progress import progress
from gpufeed.base.threads import ThreadPool
from gpufeed.columns import Column
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest
from gpufeed.io import remote
from gpufeed.recipes.centring import needs_centring, with_centring
from gpufeed.sources.arrays.column import ArrayFiles
from gpufeed.sources.samples import Samples
from gpufeed.transforms import Normalize
from gpufeed.transforms.base import Transform, flatten
from gpufeed.transforms.map_scaling import Moments, NormalizeMap

#: Fitting reads all samples, or as many as hold this many values, or this many files if that is fewer.
MOST_VALUES, _MOST_FILES, _FEWEST = 2**28, 2**14, 64
_BLOCK_VALUES = 2**20


def with_named_maps(
    samples: Samples, transforms: Sequence[Transform], given: Mapping[str, Any] | None
) -> tuple[Samples, list[Transform]]:
    """The samples with what was fitted, and the steps to run. `given` is what the training data has fitted."""
    steps, fitted, named, notes = list(transforms), {}, set[str](), list(samples.notes)
    trained = None if given is None else given.get("normalize", {})
    for number, step in enumerate(transforms):
        try:
            if any(isinstance(inner, Normalize) and inner.field for inner in flatten(step.children())):
                raise ConfigError(f"normalize with a `field` cannot stand inside {step.tag}. Move it out.")
            if not isinstance(step, Normalize) or step.field is None:
                continue
            name, channels = step.field, _channels(samples, step.field)
            if name in named:
                raise ConfigError(f"normalize is listed twice for {name!r}. Remove one.", key="field")
            named.add(name)
            own: Any = {"mean": step.mean, "std": step.std}
            is_picture = samples.columns[name].role == "target"
            if step.mean is None and is_picture:
                raise ConfigError(f"normalize fits only maps, and {name!r} is a picture. Give `mean` and `std`.")
            if step.mean is None:
                own = fitted[name] = _fit(samples, name, notes) if trained is None else _trained(trained, name)
            for key in (key for key in own if len(own[key]) not in (channels, channels if name in fitted else 1)):
                whose = "the training data's" if name in fitted else "its"
                raise ConfigError(
                    f"normalize: {whose} `{key}` has {len(own[key])} values, but {name!r} has {channels} channels. "
                    + (
                        "Give both the same channels." if name in fitted else "Give one value, or one for each channel."
                    ),
                    key=key,
                )
            steps[number] = ready = NormalizeMap(name, tuple(own["mean"]), tuple(own["std"]), is_picture)
            if samples.reader is None and not is_picture and needs_centring(ready, name in fitted):
                column, steps[number] = with_centring(samples.columns[name], steps, number, ready)
                samples = replace(samples, columns={**samples.columns, name: column})
                notes.append(f"The mean of {name!r} is taken off sample by sample, as float32 would blur its values.")
        except GpufeedError as error:
            error.key = ("transforms", number, *error.key)
            raise
    for name in (name for name in trained or () if name in samples.columns and name not in named):
        raise ConfigError(
            f"The training data's {name!r} is normalized, and this one is not. Add `normalize: {{field: {name}}}` "
            f"(in Python, `transforms.Normalize(field={name!r})`) to its transforms.",
            key="transforms",
        )
    if fitted:
        samples = replace(samples, fitted={**samples.fitted, "normalize": fitted})
    return replace(samples, notes=tuple(notes)) if named else samples, steps


def _channels(samples: Samples, name: str) -> int:
    maps = {own: column.spec for own, column in samples.columns.items() if column.role in ("map", "target")}
    if (spec := maps.get(name)) is not None:
        return spec.channels
    if name not in samples.columns:
        raise ConfigError(f"normalize: the source has no map {name!r}. {suggest(name, maps)}", key="field")
    fix = "Images need no `field`" if samples.columns[name].kind == "image" else "Make its `kind` map"
    raise ConfigError(f"normalize: `field` names a map, and {name!r} is none. {fix}.", key="field")


def _trained(trained: Mapping[str, Any], name: str) -> dict[str, list[float]]:
    if name not in trained:
        raise ConfigError(
            f"normalize has no statistics for {name!r}, as none were fitted on the training data. "
            f"Add `normalize: {{field: {name}}}` there, or give `mean` and `std`."
        )
    return {key: list(trained[name][key]) for key in ("mean", "std")}


def _fit(samples: Samples, name: str, notes: list[str]) -> dict[str, list[float]]:
    column = samples.columns[name]
    if samples.reader is not None:
        raise ConfigError(f"normalize cannot fit {name!r}, which a Dataset's own code makes. Give `mean` and `std`.")
    assert column.spec is not None
    size, count = math.prod(side or 512 for side in column.spec.shape), len(samples)
    most = max(min(MOST_VALUES // size, count if column.files is None else _MOST_FILES), _FEWEST)
    # An even stride could fall in with a daily or a yearly cycle.
    chosen = np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))
    if count > most:
        notes.append(f"The statistics of {name!r} are fitted on {most:,} of its {count:,} samples.")
    step = max(_BLOCK_VALUES // size, 1) if column.files is None else 1
    blocks = np.split(samples.rows_of(chosen), range(step, len(chosen), step))
    threads = ThreadPool(remote.REQUESTS if column.files and column.files.remote else cores_per_rank(), "fit")
    found: list[Moments | DataError] = []
    try:
        with progress(f"Fitting normalize on {name!r}", len(blocks)) as advance:
            for start in range(0, len(blocks), 4 * len(threads)):
                found += threads.map(
                    lambda rows: _moments(column, rows), some := blocks[start : start + 4 * len(threads)]
                )
                advance(len(some))
    finally:
        threads.stop()
    if not (readable := [part for part in found if isinstance(part, Moments)]):
        raise cast(DataError, found[0])
    return Moments.statistics(readable)


def _moments(column: Column, rows: np.ndarray) -> Moments | DataError:
    """A sample that cannot be read is left out here, and is reported when its batch is made."""
    assert column.spec is not None
    try:
        values = cast(ArrayFiles, column).values(int(rows[0]))[None] if column.data is None else column.data[rows]
    except remote.Unreachable:
        raise
    except DataError as error:
        return error
    values = values.cpu().double().numpy() if isinstance(values, torch.Tensor) else values
    channels = column.spec.channels
    return Moments(values.reshape(len(values), channels, -1).swapaxes(0, 1).reshape(channels, -1))
