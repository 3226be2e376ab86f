"""Videos as strips of frames: each from its start to its end, above the clips that the loader makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
from PIL import Image

from gpufeed.pipeline import Pipeline
from gpufeed.primitives import Convert
from gpufeed.recipes.clips import ClipGroup
from gpufeed.tools.preview.drawing import Cell, as_rgb, grid
from gpufeed.tools.preview.pictures import Sample, delivered_views, label_of, loader_of, some_samples
from gpufeed.transforms import UniformClip

_VIDEOS, _AUGMENTATIONS, _FRAMES = 4, 2, 6


def draw_videos(pipeline: Pipeline, arguments: Mapping[str, Any]) -> tuple[Image.Image, list[int]]:
    """As `draw_preview`."""
    recipe, group = pipeline._recipe, cast(ClipGroup, pipeline._recipe.groups[0])
    bare = replace(group, transforms=(), views=(), finish=Convert(), clips=(UniformClip(_FRAMES),))
    originals = some_samples(replace(recipe, groups=(bare,)), _VIDEOS, arguments.get("on_error"))
    indices, versions = list(originals), _AUGMENTATIONS if recipe.random and not group.views else 1
    with loader_of(pipeline, indices, versions, arguments) as loader:
        delivered = [views for batch in loader for views in delivered_views(batch, recipe)]
    titles = [f"augmentation {number + 1}" for number in range(versions)] if versions > 1 else ["as delivered"]
    titles = [f"view {number + 1}" for number in range(len(group.views))] or titles

    def strip(sample: Sample, title: str, is_clip: bool) -> list[Cell]:
        frames = sample["video"]
        shown = np.unique(np.linspace(0, len(frames) - 1, _FRAMES).round().astype(int)).tolist()
        label, size = label_of(sample, recipe, ("video",)), f"{frames.shape[3]}x{frames.shape[2]}"
        captions = [f"frame {number + 1} of {len(frames)}" if is_clip else "" for number in shown]
        captions[0] = ", ".join(filter(None, [title, label, size]))
        return [Cell(as_rgb(frames[number], 0, 1, True), text) for number, text in zip(shown, captions, strict=True)]

    rows = []
    for place, original in enumerate(originals.values()):
        clips = [clip for views in delivered[place :: len(indices)] for clip in views]
        rows += [strip(original, "original", False), *map(strip, clips, titles, [True] * len(clips))]
    return grid(["first frame", *[""] * (_FRAMES - 2), "last frame"], rows, []), indices
