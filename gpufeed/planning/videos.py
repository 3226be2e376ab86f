"""What `explain()` says of a recipe's videos."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np

from gpufeed.base.units import hours
from gpufeed.columns.video.column import VideoFiles
from gpufeed.errors import DataError, Unreachable
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.outline import Outline, outline
from gpufeed.recipes.recipe import Recipe


@dataclass(frozen=True, eq=False)
class VideoOutline(Outline):
    """An outline of videos, which also has how long the average one lasts and what a cache takes for it."""

    seconds: float
    cached_bytes: float

    def in_hours(self, count: int, room: int) -> str:
        """How long `count` videos last, and how much of them `room` bytes hold."""
        fitting = room / self.cached_bytes * self.seconds
        return f"about {hours(count * self.seconds)} of video, and the budget holds {hours(fitting)}"


def measured_videos(recipe: Recipe, group: ClipGroup, rows: Iterable[int]) -> VideoOutline | None:
    """The group's outline for these rows, or None if none of them can be read or transformed."""
    column, found = cast(VideoFiles, recipe.columns[group.pixels[0]]), []
    for row in rows:
        try:
            video = column.video(row)
        except Unreachable:  # each further file would be waited for as long
            break
        except DataError:
            continue
        found.append((video.seconds, len(video.stretch), video.index.upright_size))
    if not found:
        return None
    seconds, counts, sizes = map(np.array, zip(*found, strict=True))
    try:
        measured = outline(recipe, group, sizes)
    except DataError:
        return None
    kept, frames = measured.stages[group.same_each_epoch], counts if column.decoding.only is None else group.frames
    cached_bytes = frames * kept.heights * kept.widths * kept.channels
    return VideoOutline(measured.stages, measured.steps, seconds.mean(), cached_bytes.mean())


def clip_steps(group: ClipGroup) -> list[tuple[str, str]]:
    """The lines for decoding and for cutting clips, each with where it runs."""
    views = [f"view {number}: " if len(group.clips) > 1 else "" for number in range(1, len(group.clips) + 1)]
    clips = [(f"{view}{clip}", "as the frames are read") for view, clip in zip(views, group.clips, strict=True)]
    return [("decode", "PyAV on host threads"), *clips]
