"""`gpufeed preview`."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from gpufeed.config.load import read
from gpufeed.errors import ConfigError
from gpufeed.tools.cli import common

Out = Annotated[str, typer.Option("--out", metavar="FILE", help="The PNG file to write.")]

# What a preview needs, so that the source is opened only once.
_AS_DICTS = {"output.dict": True, "output.rename": None}


def preview(
    pipeline: common.PipelinePath = common.DEFAULT_PIPELINE,
    split: common.Split = None,
    settings: common.Set = None,
    out: Out = "preview.png",
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Draw samples beside their augmentations.

    It shows up to eight samples, each with four augmentations, or one if no step is random. The same data and seed give
    the same picture. A mask's class 0 is left bare. A map has a row of its own, which shows its first channel on the
    original's scale. Sound is a spectrogram of its first channel, and a video or a clip is a strip of six frames.

    For a table, or arrays without pixels, it writes no file. It prints the first five rows and each column's
    statistics, after encoding, filling and standardising.
    """
    target = Path(out).expanduser()
    if target.suffix.lower() != ".png":
        raise ConfigError(f"--out {out}: the preview is a PNG picture. End the name with .png.")
    with common.quiet():
        given = common.overrides(settings)
        read(pipeline, split, given)  # the file's own `output` is checked too
        document = read(pipeline, split, given | _AS_DICTS)
        description, dataset = document.splits[document.chosen], document.pipeline(document.chosen)
        from gpufeed.tools.preview.result import of_pipeline

        with description.locating("loader"):
            shown = of_pipeline(dataset, description.loader)
    if shown.image is None:
        if as_json and shown._summary:
            common.say_json(dataclasses.asdict(shown._summary))
        else:
            common.say(shown)
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        shown.image.save(target)
    except OSError as error:
        raise ConfigError(f"--out {out}: cannot be written ({error.strerror or error}). Give another path.") from None
    if as_json:
        common.say_json({"out": str(target.absolute()), "indices": shown.indices})
    else:
        common.say(f"Wrote {target}, with the samples {', '.join(map(str, shown.indices))} of {document.chosen}.")
