"""The group of a video: its image steps, and apart from them the clip that they apply to."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch

from gpufeed.base.rng import Draws
from gpufeed.columns.video.column import VideoFiles
from gpufeed.errors import ConfigError
from gpufeed.recipes.recipe import FieldGroup
from gpufeed.transforms.base import Transform
from gpufeed.transforms.clips import Clip, Frames

#: A step, after the key of its place.
Placed = tuple[tuple[str | int, ...], Transform]


@dataclass(frozen=True, eq=False)
class ClipGroup(FieldGroup):
    """All frames of a clip share one draw, so it is the same whether the clip is cut before an image step or after.

    It is therefore cut first when streaming, which decodes the least, and last from a cache, which then holds the
    frames after all the steps that never change.
    """

    #: The clip of all views, or one for each view. Without any, whole videos are taken.
    clips: tuple[Clip, ...] = ()

    @functools.cached_property
    def each_view(self) -> tuple[FieldGroup, ...]:
        views = [(group, view) for group in self.each_clip for view in group.views]
        return tuple(replace(group, transforms=self.transforms + view, views=()) for group, view in views) or (self,)

    @functools.cached_property
    def each_clip(self) -> tuple[ClipGroup, ...]:
        """If each view has a clip of its own, a group for each. Otherwise this one."""
        if len(self.clips) < 2:
            return (self,)
        return tuple(
            replace(self, views=(view,), clips=(clip,)) for view, clip in zip(self.views, self.clips, strict=True)
        )

    @functools.cached_property
    def random(self) -> bool:
        return super().random or any(clip.random for clip in self.clips)

    @functools.cached_property
    def frames(self) -> int | None:
        """How many frames the first clip has."""
        return self.frames_of(np.ones(1, np.int64), Draws(0, np.arange(1))).numbers.shape[1] if self.clips else None

    def frames_of(self, counts: np.ndarray, draws: Draws) -> Frames:
        """The frames of the first clip. Whole videos are filled up to the longest with their last frames."""
        if self.clips:
            return self.clips[0].frames_of(counts, draws)
        return Frames(np.minimum(np.arange(counts.max()), counts[:, None] - 1), counts)

    def stacked(self, clips: Sequence[torch.Tensor]) -> torch.Tensor:
        """A batch of clips that were made one by one, as it would have been made at once."""
        longest = max(map(len, clips))
        frames = torch.cat([part for one in clips for part in (one, one[-1:].expand(longest - len(one), -1, -1, -1))])
        layout = torch.channels_last if self.finish.channels_last else torch.contiguous_format
        return frames.contiguous(memory_format=layout).unflatten(0, (len(clips), longest))


def take_clips(shared: list[Placed], views: list[list[Placed]]) -> tuple[Clip, ...]:
    """Remove the clips from the steps before `views` and from those of each view, and give them."""
    first, *own = found = [[one for one in steps if isinstance(one[1], Clip)] for steps in (shared, *views)]
    for clips in [first + clips for clips in own] or [first]:
        for key, clip in clips:
            try:
                clip.frames_of(np.ones(1, np.int64), Draws(0, np.arange(1)))  # type: ignore[attr-defined]
            except ConfigError as error:
                raise ConfigError(str(error), key=(*key, *error.key)) from None
        if len(clips) > 1:
            key, clip = clips[1]
            raise ConfigError(f"{clip.tag} follows another clip. Keep one, and give it a `stride`.", key=key)
    if any(own) and not all(own):
        key, clip = next(filter(None, own))[0]
        raise ConfigError(
            f"{clip.tag} is in some views only. Give each view a clip, or move it above `views`.", key=key
        )
    for steps in (shared, *views):
        steps[:] = [one for one in steps if not isinstance(one[1], Clip)]
    return tuple(clip for clips in found for _, clip in clips)  # type: ignore[misc]


def with_clips(group: FieldGroup, column: VideoFiles, clips: Sequence[Clip]) -> tuple[ClipGroup, VideoFiles]:
    """The group with its clips, and the column that knows whether they are the same in every epoch."""
    only = clips[0] if len(clips) == 1 and not clips[0].random else None
    settings = {field.name: getattr(group, field.name) for field in fields(group)}
    return ClipGroup(**settings, clips=tuple(clips)), replace(column, decoding=replace(column.decoding, only=only))
