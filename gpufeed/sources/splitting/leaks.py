"""What a source does so that its held-out samples are not ones that were trained on."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.sources.base import Split
from gpufeed.sources.splitting.splits import HeldOut, dealt_by, has_last


def by_numbered_names(split: Split, names: Iterable[str]) -> Split:
    """The split of files that are sorted by their letters, for whose `last` frame2 comes before frame10."""
    if not (isinstance(split, HeldOut) and has_last(split)):
        return split
    padded = [re.sub("[0-9]+", lambda number: number[0].zfill(24), name) for name in names]
    return replace(split, times=np.argsort(sorted(range(len(padded)), key=padded.__getitem__)))


def refuse_without_classes(split: Split, fix: str, key: str) -> None:
    """For a source that lacks the classes which the training data has, and by which random splits are dealt."""
    if any(not own.last for own in dealt_by(split)):
        raise ConfigError(
            "The training data's classes decided the members of its splits, so without them this split would hold "
            f"rows that were trained on. {fix}, and leave it out with `output.fields`. For new rows, name no split.",
            key=key,
        )
