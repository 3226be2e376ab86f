"""The steps that mix the samples of a batch, and their labels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.backends.running import Runner
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Lengths
from gpufeed.errors import DataError
from gpufeed.primitives import Mix
from gpufeed.recipes.fetcher import Part
from gpufeed.recipes.recipe import Recipe
from gpufeed.runtime.sizes import require_equal_sizes
from gpufeed.transforms.base import lower_all


@torch.inference_mode(False)
def mix(
    recipe: Recipe, batch: dict[str, Any], draws: Draws, runner: Runner, workspace: Workspace, part: Part | None = None
) -> None:
    """Apply the steps from the first that mixes samples to one `batch`, whose `part` has the labels on the host."""
    for number, group in enumerate(recipe.groups):
        for name in group.pixels if group.mixes else ():
            leading, first, finish = batch[name].shape[:-3], group.per_sample, group.finish
            images, frames = ImageBatch.of(batch[name].flatten(0, -4)), leading[1:].numel()  # clips have several
            start = replace(images.take(slice(None, None, frames)).geometry, classes=recipe.class_count(group))
            steps, end = lower_all(group.transforms[first:], start, draws.step(number), first)
            require_equal_sizes(end)
            for step in steps:
                if isinstance(step, Mix) and (field := group.labels) in batch:
                    stored = part.columns[field].data if part else None
                    require_classes(step, stored[part.selection.rows] if part and stored is not None else batch[field])
                    batch[field], part = mix_labels(step, batch[field]), None
                if isinstance(step, Mix) and isinstance(recipe.columns.get("length"), Lengths):
                    batch["length"] = torch.maximum(batch["length"], batch["length"].roll(1))
            rows = np.arange(len(start)).repeat(frames)
            steps = [replace(step, distance=frames) if isinstance(step, Mix) else step.take(rows) for step in steps]
            out = ImageBatch.empty(workspace, end.sizes[rows], end.channels, finish.dtype, finish.channels_last)
            mixed = runner.run(runner.fused(steps, "image", 0, name, [finish]), images, out, workspace).tensor()
            batch[name] = mixed.unflatten(0, leading) if len(leading) > 1 else mixed


def require_classes(step: Mix, labels: Any) -> None:
    """Raise if a label is no valid class. It takes labels that are on the host.

    On a GPU, a wrong one would end the process in a device-side assertion.
    """
    if labels.ndim == 1 and (wrong := labels[(labels < 0) | (labels >= step.classes)].tolist()):
        raise DataError(
            f"mixup and cutmix need labels from 0 to {step.classes - 1}, but one is {wrong[0]}. "
            "Correct it, or raise `num_classes`."
        )


def mix_labels(step: Mix, labels: torch.Tensor) -> torch.Tensor:
    """Class numbers, or rows of weights, mixed as the images were."""
    if labels.ndim == 1:
        rows = torch.zeros(len(labels), step.classes, dtype=torch.float32, device=labels.device)
        labels = rows.scatter_(1, labels.long()[:, None], 1)
    labels = labels.float()
    return labels.roll(1, 0).lerp_(labels, step.share)
