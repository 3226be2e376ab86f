"""Subset and ConcatDataset, over the recipes of the datasets that they hold."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpufeed.base import private
from gpufeed.base.devices import CPU
from gpufeed.columns import Column
from gpufeed.columns.rows import row_reader
from gpufeed.recipes.recipe import Recipe, RecipeDataset
from gpufeed.recipes.watch import RowCheck, Watch
from gpufeed.sources.fetching import ColumnReader, Fetched, Known
from gpufeed.sources.fitted import require_same_numbering
from gpufeed.sources.samples import Samples
from gpufeed.swap.inspecting import NotRecognised, attribute
from gpufeed.swap.memo import memo
from gpufeed.swap.pure.assemble import same_groups
from gpufeed.swap.pure.lists import picker

# Arrays up to this size are joined by a copy for each pass. Larger ones are gathered from each part, batch by batch.
_MOST_COPIED_BYTES = 2**29


def subset(dataset: Any, parent: Recipe, length: int) -> Recipe:
    """The recipe of a Subset: its `parent`'s, with only the rows that it picks."""
    indices, kept = attribute(dataset, "indices"), memo(dataset)
    if type(indices) not in (list, tuple, range) or indices != kept.get("indices"):
        rows, kept["dtype"] = _as_rows(indices)
        if "rows" not in kept or not np.array_equal(rows, kept["rows"]):
            kept.update(rows=rows, parent=None, bounds=(rows.min(initial=0), rows.max(initial=-1)))
        plain = type(indices) is range or (type(indices) in (list, tuple) and set(map(type, indices)) == {int})
        kept["indices"] = indices[:] if plain else None
    lowest, highest = kept["bounds"]
    if lowest < 0 or highest >= len(parent.samples) or length != len(kept["rows"]):
        raise NotRecognised(f"The indices of a Subset are not all from 0 to {len(parent.samples) - 1}. Correct them.")
    if parent.shows_index and (
        kept["dtype"] != np.int64 or (isinstance(indices, torch.Tensor) and not parent.same_all_pass)
    ):
        raise NotRecognised(
            "The indices of a Subset are not Python's integers, and reach its samples. Give it `.tolist()`."
        )
    if kept["parent"] is parent:
        return kept["recipe"]
    recipe = replace(parent.select(kept["rows"]), shows_index=False)
    if parent.same_in_every_pass:
        kept.update(parent=parent, recipe=recipe)
    return recipe


def watch_subset(dataset: Any, watch: Watch, parent: Watch) -> None:
    """Note how to tell that a Subset still picks the same rows, and that its parent still has the same there."""
    indices, kept = attribute(dataset, "indices"), memo(dataset)
    rows, before = kept["rows"], list(indices) if type(indices) is list else None
    read = row_reader(indices) if isinstance(indices, np.ndarray) or getattr(indices, "is_cpu", False) else None
    if before is not None:
        watch.row_checks.append(lambda samples: (pick := picker(samples))(indices) == pick(before))
    elif read is not None:
        watch.row_checks.append(lambda samples: bool((read(samples) == rows[samples]).all()))
    elif isinstance(indices, torch.Tensor):
        version = private.version_of(indices)
        watch.row_checks.append(lambda samples: private.version_of(indices) == version)
    if parent.row_checks:
        watch.row_checks.append(lambda samples: parent.rows_hold(rows[samples]))


def concatenation_check(joined: Recipe, parts: list[tuple[Recipe, Watch]]) -> RowCheck:
    """A check of whether the parts of a ConcatDataset still have the rows of `joined`, which may hold copies."""
    ends = np.cumsum([len(part.samples) for part, _ in parts])
    copies = {name: one for name, one in joined.arrays.items() if not one.never_changes and one.device == CPU}
    if joined.samples.reader is not None or joined.samples.columns is parts[0][0].samples.columns:
        copies = {}
    if not copies and not any(watch.row_checks for _, watch in parts):
        return lambda samples: True
    kept = [row_reader(column.readable) for column in copies.values()]
    originals = [[row_reader(part.arrays[name].readable) for name in copies] for part, _ in parts]

    def check(samples: np.ndarray) -> bool:
        samples = np.sort(samples)
        stops, now = samples.searchsorted(ends).tolist(), []
        for (part, watch), readers, end, first, stop in zip(
            parts, originals, ends.tolist(), [0, *stops], stops, strict=False
        ):
            if first < stop:
                own = samples[first:stop] - (end - len(part.samples))
                if watch.row_checks and not watch.rows_hold(own):
                    return False
                now.append([read(part.samples.rows_of(own)).tobytes() for read in readers])
        rows = joined.samples.rows_of(samples)
        return list(map(b"".join, zip(*now, strict=True))) == [read(rows).tobytes() for read in kept]

    return check


def _as_rows(indices: Any) -> tuple[np.ndarray, np.dtype]:
    """A Subset's indices as int64, and the dtype that they had."""
    try:
        if type(indices) in (list, tuple, range, np.ndarray, torch.Tensor):
            rows = np.array(indices.cpu().numpy() if isinstance(indices, torch.Tensor) else indices)
            if rows.ndim == 1 and (rows.dtype.kind in "iu" or not len(rows)):
                return rows.astype(np.int64, copy=False), rows.dtype
    except (TypeError, ValueError, RuntimeError):
        pass
    raise NotRecognised(
        f"The indices of a Subset are a {type(indices).__name__}, not plainly integers. Give a list of them."
    )


def require_pipelines_agree(dataset: Any) -> None:
    """Refuse joined Pipelines in which one number stands for different things, whichever way they would run."""
    pipelines = list({id(one): one for one in pipelines_in(dataset)}.values())
    if len(pipelines) > 1:
        require_same_numbering([one._recipe.samples for one in pipelines])


def pipelines_in(dataset: Any) -> Iterator[Any]:
    """The dataset if it is a Pipeline, or those that it picks from or joins."""
    if isinstance(dataset, RecipeDataset):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from pipelines_in(getattr(dataset, "dataset", None))
    elif isinstance(dataset, ConcatDataset):
        for part in getattr(dataset, "datasets", ()):
            yield from pipelines_in(part)


def concatenation(dataset: Any, parts: list[Recipe], length: int) -> Recipe:
    """The recipe of a ConcatDataset, from those of its `parts`.

    Small arrays are joined by a copy. Other columns are joined for each batch.
    """
    ends = np.cumsum([len(part.samples) for part in parts]).tolist()
    if not parts or ends != attribute(dataset, "cumulative_sizes") or ends[-1] != length:
        raise NotRecognised("A part of the ConcatDataset has changed its length. Build the ConcatDataset again.")
    kept, first = memo(dataset), parts[0]
    if len(kept.get("parts", ())) == len(parts) and all(map(operator.is_, kept["parts"], parts)):
        return kept["recipe"]
    if any(part.picks for part in parts):
        raise NotRecognised(
            "A part of the ConcatDataset reads through a table of indices. Make that part a Subset instead."
        )
    for part in parts[1:]:
        if not same_groups(first, part) or (first.after, first.sound) != (part.after, part.sound):
            raise NotRecognised("The parts of the ConcatDataset have different transforms. Give them the same.")
        if _form(first) != _form(part):
            raise NotRecognised("The samples of the ConcatDataset's parts differ in structure, shape or dtype.")

    first = replace(first, shows_index=any(part.shows_index for part in parts))
    # Subsets of one parent share its columns.
    wholes = list({id(part.samples.columns): part.samples for part in parts}.values())
    starts = np.cumsum([0, *(whole.length for whole in wholes)])
    start_of = {id(whole.columns): start for whole, start in zip(wholes, starts, strict=False)}
    rows = np.concatenate(
        [start_of[id(part.samples.columns)] + part.samples.rows_of(np.arange(len(part.samples))) for part in parts]
    )
    if len(wholes) == 1:
        return replace(first, samples=replace(first.samples, rows=rows))
    if any(whole.in_workers for whole in wholes):
        raise NotRecognised("The ConcatDataset holds Pipelines over Datasets. Put one Pipeline over the ConcatDataset.")

    arrays = [column for part in parts for column in part.arrays.values()]
    size = sum(len(column) * column.row_bytes for column in arrays)
    classes = max((whole.classes for whole in wholes), key=len)
    common = {"fields": first.fields, "length": int(starts[-1]), "rows": rows, "classes": classes}
    owner = _owner(kept, [part.owner for part in parts], starts)
    if all(part.same_all_pass for part in parts) and size <= _MOST_COPIED_BYTES:
        pieces = [(whole.columns, np.arange(whole.length)) for whole in wholes]
        recipe = replace(first, samples=Samples(_joined(list(first.columns), pieces), **common), owner=owner)  # type: ignore[arg-type]
        if all(part.same_in_every_pass for part in parts):
            kept.update(parts=parts, recipe=recipe)
        return recipe
    examples = {name: column.head(1) for name, column in first.columns.items()}
    samples = Samples(examples, **common, reader=_Joining(list(examples), wholes, starts))  # type: ignore[arg-type]
    return replace(first, samples=samples, same_all_pass=False, owner=owner)


class _Owner:
    """Stands for some datasets in one order, so that pixels cached by row go when the order changes."""

    def __init__(self, owners: list[object], starts: np.ndarray) -> None:
        self.owners, self.key = owners, (list(map(id, owners)), starts.tolist())


def _owner(kept: dict[Any, Any], owners: list[object], starts: np.ndarray) -> _Owner:
    owner = _Owner(owners, starts)
    if "owner" not in kept or kept["owner"].key != owner.key:
        kept["owner"] = owner
    return kept["owner"]


def _form(recipe: Recipe) -> list[Any]:
    """What has to be equal for the columns of two recipes to be joined."""
    pack = (recipe.pack.func, recipe.pack.args) if isinstance(recipe.pack, functools.partial) else recipe.pack
    form = [recipe.fields, pack, recipe.samples.classes if any(group.mixes for group in recipe.groups) else None]
    if any(column.form is None for column in recipe.columns.values()):
        raise NotRecognised("A ConcatDataset with boxes, keypoints or captions is not joined. Make them one source.")
    return [*form, *((name, column.form) for name, column in recipe.columns.items())]


@dataclass(frozen=True, eq=False)
class _Joining(ColumnReader):
    """Joins the parts' columns for each batch."""

    names: list[str]
    wholes: Sequence[Samples]
    starts: np.ndarray

    @property
    def runs_users_code(self) -> bool:  # type: ignore[override]
        return any(whole.reader and whole.reader.runs_users_code for whole in self.wholes)

    def fetch(self, rows: np.ndarray, known: Known) -> Fetched:
        """Fetch each row from its part, and join the results in the batch's order."""
        owners = np.searchsorted(self.starts, rows, side="right") - 1
        pieces = []
        failures: dict[int, str] = {}
        for number in np.unique(owners).tolist():
            places = np.flatnonzero(owners == number)
            part = self.wholes[number].fetch(rows[places] - self.starts[number], {})
            pieces.append((part.columns, part.rows))
            failures |= {int(places[place]): reason for place, reason in part.failures.items()}
        if failures:
            return Fetched(failures=failures)
        return Fetched(_joined(self.names, pieces), np.argsort(np.argsort(owners, kind="stable")))


def _joined(names: list[str], pieces: list[tuple[Mapping[str, Column], np.ndarray]]) -> dict[str, Column]:
    return {name: pieces[0][0][name].joined([(columns[name], rows) for columns, rows in pieces]) for name in names}
