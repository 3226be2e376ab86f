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

# A picture needs the labels and the boxes, even if the training loop does not ask for them.
_ALL_FIELDS = {"output.fields": None, "output.dict": True}


def preview(
    pipeline: common.PipelinePath = common.DEFAULT_PIPELINE,
    split: common.Split = None,
    settings: common.Set = None,
    out: Out = "preview.png",
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Draw samples beside their augmentations.

    For a table, print the first rows and each column's statistics.
    """
    target = Path(out).expanduser()
    if target.suffix.lower() != ".png":
        raise ConfigError(f"--out {out}: the preview is a PNG picture. End the name with .png.")
    with common.quiet():
        given = common.overrides(settings)
        read(pipeline, split, given)  # the file's own `output` is checked too
        document = read(pipeline, split, given | _ALL_FIELDS)
        description, dataset = document.splits[document.chosen], document.pipeline(document.chosen)
    if not dataset._recipe.groups:
        from gpufeed.tools.preview.numbers import summarise

        with description.locating("loader"):
            summary = summarise(description, dataset)
        if as_json:
            common.say_json(dataclasses.asdict(summary))
        else:
            common.say("\n".join(summary.lines()))
        return

    from gpufeed.tools.preview.pictures import draw_preview

    with description.locating("loader"):
        picture, indices = draw_preview(description, dataset)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        picture.save(target)
    except OSError as error:
        raise ConfigError(f"--out {out}: cannot be written ({error.strerror or error}). Give another path.") from None
    if as_json:
        common.say_json({"out": str(target.absolute()), "indices": indices})
    else:
        common.say(f"Wrote {target}, with the samples {', '.join(map(str, indices))} of {document.chosen}.")
