"""A grid of sounds as spectrograms: each as stored, beside what the loader makes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed import transforms as T
from gpufeed.backends.torch import mel
from gpufeed.pipeline import Pipeline
from gpufeed.recipes.sound import SoundGroup
from gpufeed.tools.preview.drawing import CELL, Cell, as_rgb, grid
from gpufeed.tools.preview.pictures import Sample, label_of, loader_of, samples_of, some_samples

_ROWS, _AUGMENTATIONS, _HEIGHT = 8, 4, 96
#: Of a longer original, only the middle is shown.
_LONGEST_S = 60
#: How waveforms are shown, and how far below the loudest value the colours end.
_SHOWN, _RANGE_DB = T.MelSpectrogram(n_fft=1024, hop_length=128, n_mels=64), 80


def draw_sounds(pipeline: Pipeline, arguments: Mapping[str, Any]) -> tuple[Image.Image, list[int]]:
    """As `draw_preview`."""
    recipe, group = pipeline._recipe, pipeline._recipe.sound
    assert group is not None
    bare = replace(group, transforms=(T.CenterClip(_LONGEST_S),), dtype=torch.float32)
    originals = some_samples(replace(recipe, sound=bare), _ROWS, arguments.get("on_error"))
    indices, versions = list(originals), _AUGMENTATIONS if recipe.random else 1
    with loader_of(pipeline, indices, versions, arguments) as loader:
        delivered = [sample for batch in loader for sample in samples_of(batch)]

    def cell(sample: Sample, made_by: SoundGroup, whole: bool) -> Cell:
        values = sample[group.field] if whole else sample[group.field][..., : max(int(sample["length"]), 1)]
        extent = f"{values.shape[-1] / group.rate:.3g} s" if values.ndim == 2 else "{1}x{0}".format(*values.shape[1:])
        label = label_of(sample, recipe, (group.field, "length"))
        return Cell(_picture(values, made_by), ", ".join(filter(None, [label, extent])))

    rows = [
        [cell(original, bare, False), *(cell(one, group, bool(group.clip)) for one in delivered[at :: len(indices)])]
        for at, original in enumerate(originals.values())
    ]
    headings = [f"augmentation {number + 1}" for number in range(versions)] if versions > 1 else ["as delivered"]
    return grid(["original", *headings], rows, []), indices


def _picture(values: np.ndarray, group: SoundGroup) -> np.ndarray:
    """The first channel in decibels, with low notes at the bottom."""
    shown = torch.from_numpy(values[:1])
    if shown.ndim == 2:
        tables = mel.window(_SHOWN), mel.filters(_SHOWN, group.rate)
        shown = mel.spectrogram(_SHOWN, shown[None], np.array(shown.shape[1:]), *tables)[0]
    if values.ndim == 2 or not any(isinstance(step, T.AmplitudeToDB) for step in group.transforms):
        shown = 10 * shown.clamp(min=1e-10).log10()
    high = float(shown.max())
    pixels = as_rgb(shown.flip(1).numpy(), max(float(shown.min()), high - _RANGE_DB), high, False)
    return np.array(Image.fromarray(pixels).resize((CELL, _HEIGHT), Image.Resampling.BOX))
