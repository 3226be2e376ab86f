"""Refuse files that look like one table and are not: several splits, or several versions of its rows.

A file that is named by a web URL is not known to be part of a Delta, Hudi or Iceberg table, as its folder cannot be
seen.
"""

from __future__ import annotations

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from gpufeed.errors import ConfigError, DataError
from gpufeed.io.locations import Location
from gpufeed.io.overlap import overlapped
from gpufeed.io.remote import Unreachable
from gpufeed.sources.listing.scan import entries
from gpufeed.sources.tables.options import name_key, words_of

#: The words by which Hugging Face's hub, and most people, name splits.
_TRAINING = {"train", "training"}
_HELD_OUT = {"val", "valid", "validation", "dev", "test", "testing", "eval", "evaluation", "holdout", "heldout"}
#: A split's word with another attached, as in `trainset`, `devtest` and `testa`.
_JOINED = re.compile(rf"^({'|'.join(sorted(_TRAINING | _HELD_OUT))})(sets?|data|dataset|split|test|[ab])$")
_HUB_SHARD = re.compile(r"(?:^|/)([^/]+?)-[0-9]{5}-of-[0-9]{5}[^/]*$")
#: For each format that keeps old rows: its folder of records, what that holds, and what reads the current rows.
_VERSIONED = {
    "a Delta": ("_delta_log", "", "deltalake's `DeltaTable(folder).to_pyarrow_table()`"),
    "a Hudi": (".hoodie", "", "Hudi's own reader"),
    "an Iceberg": ("metadata", ".metadata.json", "pyiceberg's `table.scan().to_arrow()`"),
}


def refuse_mixed_splits(pattern: Location, asked: str, names: Sequence[str], split_columns: Collection[str]) -> None:
    """Refuse held-out files among others. `names` are the files, and `asked` the pattern, below their common folder.

    They are meant if the pattern spells out their split, or if they are partitions by one of the `split_columns`.
    """
    by_split = set(map(name_key, split_columns))
    words = [_words(name, by_split) for name in names]
    meant = functools.reduce(operator.and_, words) | _words(asked)
    training = [name for name, own in zip(names, words, strict=True) if own.keys() & _TRAINING]
    trained_shards = {shard[1] for name in training if (shard := _HUB_SHARD.search(name))} & _TRAINING
    for name, own in zip(names, words, strict=True):
        shard = _HUB_SHARD.search(name)
        # Beside the hub's `train`, shards of any other name are another split.
        other_split = shard and trained_shards and not _words(shard[1]).keys() & {*meant, *_TRAINING}
        held_out = (own - meant).keys() & _HELD_OUT
        whole_name = held_out & {part.partition(".")[0] for part in name.lower().split("/")}
        if other_split or whole_name or (held_out and (training or shard)):
            other = next((one for one, its in zip(names, words, strict=True) if its != own), names[0])
            where = " For partitions, give the other splits a `where`." if "=" in name else ""
            raise ConfigError(
                f"`path`: {pattern} has both {other} and {name}, which are named like different splits. Give each "
                f"split its own `path`, such as data/train-*.parquet.{where} To read them as one table, name each in "
                "a list.",
                key="path",
            )


def _words(name: str, skipped_keys: Collection[str] = ()) -> Counter[str]:
    """The words of a path, apart from its partitions by the `skipped_keys`."""
    parts = (
        part for part in name.split("/") if "=" not in part or name_key(part.partition("=")[0]) not in skipped_keys
    )
    return Counter(_JOINED.sub(r"\1", word) for word in words_of("/".join(parts)))


def refuse_versioned(files: Sequence[Location]) -> None:
    """Refuse files that lie anywhere below a Delta, Hudi or Iceberg table's folder, or that link to there."""
    real = [Path(os.path.realpath(file)) for file in files if isinstance(file, Path)]
    parents = dict.fromkeys(file.parent for file in (*files, *real))
    above = dict.fromkeys(folder for parent in parents for folder in (parent, *parent.parents))
    folders = [folder for folder in above if "=" not in folder.name or isinstance(folder, Path)]
    probes = [(folder, kind) for folder in folders for kind in _VERSIONED]
    for (folder, kind), found in zip(probes, overlapped(_is_table, probes, files[0]) if files else (), strict=True):
        if found:
            raise ConfigError(
                f"`path`: {folder} is {kind} table, whose files also hold rows that were changed or deleted. Export "
                f"it as Parquet, outside that folder. In Python, give the result of {_VERSIONED[kind][2]}.",
                key="path",
            )


def _is_table(probe: tuple[Location, str]) -> bool:
    folder, kind = probe
    records, mark, _ = _VERSIONED[kind]
    try:
        return any(mark in name for names in entries(folder / records) for name in names)
    except Unreachable:
        raise
    except DataError:  # it is not there, or we may not look so high
        return False
