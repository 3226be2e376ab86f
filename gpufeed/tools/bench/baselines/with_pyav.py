"""PyAV decodes a clip as its users usually do, and torchvision v2 transforms its frames as one uint8 tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torchvision.transforms.v2 import functional as F

from gpufeed.base.rng import Draws
from gpufeed.columns.video.column import VideoFiles
from gpufeed.io.video.container import video_stream
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines import reading
from gpufeed.tools.bench.baselines.torchvision_steps import sample_steps


class WithPyAV:
    def __init__(self, recipe: Recipe) -> None:
        if recipe.groups[0].views:
            raise reading.Inexpressible("has no views of a clip")
        self._steps = sample_steps(recipe, reading.stages(recipe)[0])
        self._dtype = reading.output_dtypes(recipe)["video"]

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        group, column, made = cast(ClipGroup, recipe.groups[0]), cast(VideoFiles, recipe.columns["video"]), {}

        def choose(count: int) -> np.ndarray:
            draws = Draws(int(torch.randint(2**62, ())), np.arange(1))
            [numbers], [made["length"]] = group.frames_of(np.array([count]), draws)
            return numbers

        with (
            column.files.open(row) as file,
            video_stream(file, column.name(row), column.decoding.max_pixels, probes=True) as stream,
        ):
            clip = read_clip(stream, choose, *column.stretch(row))
        for step in self._steps:
            clip = step(clip)
        return made | {"video": F.to_dtype_video(clip, self._dtype, scale=True)}


def read_clip(stream: Any, choose: Callable[[int], np.ndarray], start: float = 0, end: float = np.inf) -> torch.Tensor:
    """The T×C×H×W frames that `choose` picks, given their count. It trusts the header's duration and rate."""
    import av

    container, rate, first_tick = stream.container, float(stream.guessed_rate), stream.start_time or 0
    duration = float(stream.duration * stream.time_base) if stream.duration else container.duration / av.time_base
    numbers = (round(start * rate) + choose(max(round((min(end, duration) - start) * rate), 1))).tolist()
    container.seek(first_tick + int(numbers[0] / rate / stream.time_base), stream=stream)
    converter, frames = av.video.reformatter.VideoReformatter(), list[np.ndarray]()
    for frame in container.decode(stream):
        number = round(float((frame.pts - first_tick) * stream.time_base) * rate)
        while len(frames) < len(numbers) and numbers[len(frames)] <= number:
            frames.append(converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        if len(frames) == len(numbers):
            break
    frames += [frame.to_ndarray(format="rgb24") for _ in numbers[len(frames) :]]  # the header has promised too many
    clip = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    return clip.rot90(round(frame.rotation / 90), (2, 3)) if frame.rotation else clip
