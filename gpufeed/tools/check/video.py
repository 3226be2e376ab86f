"""Decode all of a video, to find what a clip from any part of it would."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from gpufeed.columns.video.column import VideoFiles
from gpufeed.errors import DataError
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.clips import require_sane_clips


class Watched(NamedTuple):
    seconds: float
    frames: int
    size: tuple[int, int]
    #: Of the pixels, so that a copy in another container counts as the same.
    digest: int


def watched(column: VideoFiles, recipe: Recipe, row: int) -> Watched:
    """Raises the DataError that the loader could meet for this row, which `on_error` covers."""
    video, digest = column.video(row), xxhash.xxh3_64()
    count, size = len(video.stretch), video.index.upright_size
    for view in (view for group in recipe.groups for view in group.each_view if isinstance(view, ClipGroup)):
        try:
            stages = outline(recipe, view, np.array([size])).stages
        except DataError:  # a size that the steps cannot take has a finding of its own
            continue
        require_sane_clips(view.frames or count, replace(stages[0], name=lambda _: video.name), stages[-1:])
    for pixels in video.frames(np.arange(count)):
        digest.update(np.ascontiguousarray(pixels).data)
    return Watched(video.seconds, count, size, digest.intdigest())
