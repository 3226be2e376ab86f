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

    For a table, print the first rows and each column's statistics.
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
