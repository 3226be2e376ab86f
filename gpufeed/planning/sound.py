"""What planning needs to know of sound before any is decoded: its lengths, and the words of `explain()`."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, cast

import numpy as np
from torch.utils import data

from gpufeed.base.machine import cores_per_rank
from gpufeed.base.progress import progress
from gpufeed.base.threads import ThreadPool
from gpufeed.columns.sound import SoundFiles
from gpufeed.errors import DataError, Unreachable
from gpufeed.io import remote
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.recipes.sound import SoundGroup
from gpufeed.transforms.clips import Clip

_MEASURED_FILES = 32


class Amount(NamedTuple):
    """How long an average sample lasts, and how many bytes it takes in a cache."""

    seconds: float
    size: float


def lengths_of(dataset: Any) -> np.ndarray | None:
    """Each sample's length by its file's header, or None if the dataset is not one of sound. A bad file has 0."""
    if type(dataset) is data.Subset:
        lengths = lengths_of(dataset.dataset)
        return None if lengths is None else lengths[np.asarray(dataset.indices, np.int64)]
    if type(dataset) is data.ConcatDataset:
        parts = [lengths_of(part) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]
    if not isinstance(dataset, RecipeDataset) or dataset._recipe.sound is None:
        return None
    recipe = dataset._recipe
    column, rows = _column(recipe), recipe.samples.rows_of(np.arange(len(recipe.samples)))
    threads = ThreadPool(remote.REQUESTS if column.files.remote else cores_per_rank() - 1, "lengths")
    with progress("Reading the sounds' lengths", len(rows)) as advance:

        def length(row: int) -> int:
            advance(1)
            try:
                with column.opened(row) as file:
                    return column.stated_length(file)
            except Unreachable:
                raise
            except DataError:  # its batch says what is wrong, where `on_error` applies
                return 0

        try:
            return np.array(threads.map(length, rows.tolist()), np.int64)
        finally:
            threads.stop()


def average(recipe: Recipe) -> Amount | None:
    """Estimate an average sample from a spread of the files. Returns None if none of those can be read."""
    column, count, found = _column(recipe), len(recipe.samples), []
    spread = np.unique(np.linspace(0, count - 1, min(count, _MEASURED_FILES)).astype(np.int64))
    with contextlib.suppress(Unreachable):  # each further file would be waited for as long
        for row in recipe.samples.rows_of(spread).tolist():
            try:
                found.append(_amount(column, row))
            except Unreachable:
                raise
            except DataError:
                continue
    return Amount(*np.mean(found, axis=0).tolist()) if found else None


def _amount(column: SoundFiles, row: int) -> Amount:
    with column.opened(row) as file:
        length = column.stated_length(file)
        return Amount(length / column.rate, length * column.channels * column.kept_as(file).itemsize)


def _column(recipe: Recipe) -> SoundFiles:
    assert recipe.sound is not None
    return cast(SoundFiles, recipe.columns[recipe.sound.field])


def step_rows(group: SoundGroup, device: object, cached: bool) -> list[tuple[str, str]]:
    """Each step, and where it runs."""
    decoding = f"soundfile and soxr on host threads, to {group.rate:,} Hz" + ", once, then cached" * cached
    cutting = "from the cache" if cached else "as the file is read"
    steps = [(str(step), cutting if isinstance(step, Clip) else f"torch on {device}") for step in group.transforms]
    return [("decode", decoding), *steps]


def field_text(group: SoundGroup, name: str, count: int | str) -> str | None:
    """The dtype and shape of a field, if the group makes it."""
    if name == group.field:
        shape = ", ".join(str(side or "T") for side in (count, *group.shape))
        return f"{str(group.dtype).removeprefix('torch.')} [{shape}]" + ", padded to the longest" * (not group.clip)
    if name == group.labels and group.mixes:
        return f"float32 [{count}, classes]"
    return f"int64 [{count}]" if name == "length" else None
