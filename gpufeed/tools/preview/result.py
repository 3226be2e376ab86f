"""`gpufeed.preview`, and the value that it gives."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader

from gpufeed.base.randomness import PrivateRandomness
from gpufeed.columns import Lengths
from gpufeed.config.load import load
from gpufeed.errors import ConfigError
from gpufeed.pipeline import Pipeline
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.output import TargetForm
from gpufeed.tools.preview import datasets
from gpufeed.tools.preview.numbers import Summary, summarise
from gpufeed.tools.preview.pictures import draw_preview
from gpufeed.tools.preview.sound import draw_sounds
from gpufeed.tools.preview.video import draw_videos
from gpufeed.transforms import Mosaic, OnBatch

#: The loader's arguments that bear on how a sample comes out.
_KEPT = ("batch_size", "device", "engine", "seed", "cache", "memory_budget", "on_error")


@dataclass(frozen=True)
class Preview:
    """Some samples. A notebook shows the picture, or the text where there is none.

    Attributes:
        image: A Pillow image with a row for each sample. None for data without pixels.
        text: For data without pixels, its first rows. Otherwise a line about the picture.
        indices: The samples that the picture shows.
    """

    image: Image.Image | None
    text: str
    indices: list[int] = field(default_factory=list)
    _summary: Summary | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the picture, in the format that the name's extension gives."""
        if self.image is None:
            raise ConfigError("This data has no pixels, so its preview has no picture. Print it instead.")
        self.image.save(path)

    def __repr__(self) -> str:
        return self.text

    def _repr_png_(self) -> bytes | None:
        if self.image is None:
            return None
        self.image.save(encoded := io.BytesIO(), "PNG")
        return encoded.getvalue()


def preview(data: Any, split: str | None = None) -> Preview:
    """Look at some samples as training gets them. It leaves the global random generators as they are.

    With a Dataset of your own, each sample is read four times. There is no column of originals, and a `collate_fn` is
    not called. Whole numbers of the image's size are drawn as a mask, and a dict's `boxes` as xyxy pixels. An image
    with values outside 0 to 1, as after a normalisation, is stretched to its own range, which its caption gives.

    Args:
        data: A Pipeline, any Dataset, a loader of either, or the path of a pipeline file.
        split: One of the pipeline file's splits. The default is "train".
    """
    if isinstance(data, str | os.PathLike):
        data = load(data, split)
    elif split is not None:
        raise ConfigError("`split` chooses among a pipeline file's splits, and `data` is no file. Remove it.")
    dataset = data.dataset if isinstance(data, DataLoader) else data
    with PrivateRandomness.seeded(0):
        if isinstance(dataset, Pipeline) and (
            dataset._recipe.groups
            or {*dataset._recipe.arrays, *dataset._recipe.files} >= {*dataset._recipe.samples.fields}
        ):
            return of_pipeline(dataset, vars(data) if isinstance(data, DataLoader) else {"batch_size": 2})
        samples = datasets.some_samples(dataset)
    image = datasets.draw_samples(samples, getattr(dataset, "classes", ()))
    return _of_picture(image, list(samples)) if image else Preview(None, datasets.describe_samples(samples))


def of_pipeline(pipeline: Pipeline, arguments: Mapping[str, Any]) -> Preview:
    # A picture needs the labels and the boxes, even if the training loop does not ask for them.
    steps = [step for step in pipeline.transforms if not isinstance(step, OnBatch)]
    chosen = pipeline._output.fields  # they stay, as a column of text that is named there is no feature
    samples, has_mosaic = pipeline._recipe.samples, any(isinstance(step, Mosaic) for step in steps)
    own = [
        name for name in samples.fields if not has_mosaic or samples.columns[name].kind not in ("value", "keypoints")
    ]
    plain = {"dict": True, "rename": None, **TargetForm()._asdict()}
    fields = tuple(dict.fromkeys((*own, *chosen))) if chosen else None
    if pipeline._recipe.sound:
        fields = tuple(dict.fromkeys((*(fields or own), "length")))
    elif fields and isinstance(samples.columns.get("length"), Lengths):  # it is not drawn, and each view has its own
        fields = tuple(name for name in fields if name != "length")
    whole, output = copy.copy(pipeline), replace(pipeline._output, fields=fields, **plain)
    if (output, len(steps)) != (pipeline._output, len(pipeline.transforms)):
        whole._set_up(pipeline.source, steps, output, pipeline._fit_on, pipeline._split)
    kept = {name: arguments[name] for name in _KEPT if name in arguments}
    if whole._recipe.sound:
        return _of_picture(*draw_sounds(whole, kept))
    if any(isinstance(group, ClipGroup) for group in whole._recipe.groups):
        return _of_picture(*draw_videos(whole, kept))
    if whole._recipe.groups:
        return _of_picture(*draw_preview(whole, kept))
    summary = summarise(whole, kept)
    return Preview(None, "\n".join(summary.lines()), _summary=summary)


def _of_picture(image: Image.Image, indices: list[int]) -> Preview:
    return Preview(
        image, f"A picture of the samples {', '.join(map(str, indices))}. Use `.save(path)` to write it.", indices
    )
