"""Samples whose paths and labels the user's own code gives, and whose images the engines decode and transform."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpufeed.base.nested import Way, leaves, mapped, part_at
from gpufeed.errors import DataError, Declined
from gpufeed.recipes.recipe import Recipe
from gpufeed.sources.fetching import Fetched, UserCode
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.swap.memo import memo
from gpufeed.swap.pure.assemble import assemble, field_name
from gpufeed.swap.pure.openers import Named, Opened, pillow_decoding
from gpufeed.swap.syntax.images import OpenerCall
from gpufeed.swap.values import TracedImage, Unknown

_TRIED = 8
_NOTE = "Your `__getitem__` still runs for each sample, in one thread, but without opening or transforming its images."


class _Ledger:
    """Which file each row has named. It owns the pixels, cached by row, so they go when a row names another."""

    def __init__(self, length: int) -> None:
        self.length, self.outdated = length, False
        self._marks: dict[str, np.ndarray] = {}

    def require_same(self, name: str, files: Mapping[int, str | bytearray]) -> None:
        known = self._marks.get(name)
        known = self._marks.setdefault(name, np.zeros(self.length, np.int64)) if known is None else known
        rows = np.fromiter(files, np.int64)
        marks = np.array([hash(file if isinstance(file, str) else bytes(file)) | 1 for file in files.values()])
        known[rows] = np.where(known[rows] == 0, marks, known[rows])
        if (known[rows] != marks).any():
            self.outdated = True
            raise Declined("a sample names another file than the one that was cached, so the next pass caches anew")


@dataclass(frozen=True, eq=False)
class Deferred(UserCode):
    """The `examples` hold no files and no items. They are filled in for each batch, by row."""

    residue: Callable[[int], Any]
    examples: Mapping[str, Any]
    ways: Mapping[str, Way]
    ledger: _Ledger | None

    def read(self, row: int) -> Any:
        return self.residue(row)

    def columns_of(self, samples: list[Any], rows: np.ndarray) -> Fetched:
        columns = dict(self.examples)
        for name, column in self.examples.items():
            parts = {row: part_at(sample, self.ways[name]) for row, sample in zip(rows.tolist(), samples, strict=True)}
            if column.files is not None:
                files = {row: file.content for row, file in parts.items()}
                if self.ledger:
                    self.ledger.require_same(name, files)
                columns[name] = replace(column, files=Named(files))
            elif column.data is None:
                columns[name] = replace(column, items=parts)
        return Fetched(columns, rows)


def _column(opening: OpenerCall) -> Opened:
    decoding = replace(
        pillow_decoding("rgb" if opening.channels == 3 else "gray"),
        exif=opening.exif,
        y_plane=opening.library != "pillow",
    )
    return Opened(Named({}), decoding, opening.library, opening.converts)


def deferred_recipe(sample: Any, read: Callable[[int], Any], length: int, dataset: Any, cached: bool) -> Recipe:
    columns = {id(leaf.source): _column(leaf.source) for _, leaf in _openings(sample)}

    def described(leaf: Any) -> Any:
        return (
            replace(leaf, source=columns.get(id(leaf.source), leaf.source))
            if isinstance(leaf, TracedImage)
            else Unknown()
        )

    kept = memo(dataset) if cached and columns else {}
    if "ledger" not in kept or kept["ledger"].outdated or kept["ledger"].length != length:
        kept["ledger"] = _Ledger(length)
    ledger = kept["ledger"] if cached and columns else None
    recipe = assemble(mapped(sample, described), length, ledger or dataset)
    ways = {field_name(way): way for way, _, _ in leaves(sample)}
    samples = replace(recipe.samples, notes=(_NOTE,), reader=Deferred(read, recipe.samples.columns, ways, ledger))
    return replace(recipe, samples=samples, same_all_pass=False)


def _openings(sample: Any) -> list[tuple[Way, TracedImage]]:
    found = ((way, leaf) for way, leaf, _ in leaves(sample) if isinstance(leaf, TracedImage))
    return [(way, leaf) for way, leaf in found if isinstance(leaf.source, OpenerCall)]


def probe(sample: Any, read: Callable[[int], Any], length: int, seen: dict[Any, int]) -> dict[int, int]:
    """By site, the channels of the files that the user's code leaves unconverted, from one sample.

    A path whose channels are in `seen` is not read again.
    """
    unconverted = [(way, leaf.source) for way, leaf in _openings(sample) if not leaf.source.converts]
    if not unconverted:
        return {}
    failure = "It has no samples."
    for row in np.unique(np.linspace(0, length - 1, min(length, _TRIED)).astype(np.int64)).tolist():
        try:
            real = read(row)
        except Exception as error:
            failure = f"Every sample that was tried fails, the last with {type(error).__name__}: {error}"
            continue
        with contextlib.suppress(DataError):
            return {opening.site: _channels(opening, part_at(real, way).content, seen) for way, opening in unconverted}
        failure = "None of the files that were tried can be read, so their channels are unknown."
    raise NotRecognised(failure)


def _channels(opening: OpenerCall, content: str | bytearray, seen: dict[Any, int]) -> int:
    files, key = Named({0: content}), (opening.library, content) if isinstance(content, str) else None
    channels = seen.get(key) or _column(opening).channels_of(files.read(0), files.name(0))
    if channels is None:
        raise NotRecognised(
            f"{files.name(0)} is neither 8-bit grey nor RGB, and is not converted. Convert it as it is opened."
        )
    if key:
        seen[key] = channels
    return channels
