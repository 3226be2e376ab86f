"""`gpufeed init`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpufeed.base.units import counted
from gpufeed.errors import ConfigError
from gpufeed.tools.cli import common

Data = Annotated[str, typer.Argument(metavar="DATA", help="A folder of data, or a table, array or annotation file.")]
Out = Annotated[str, typer.Option("--out", metavar="FILE", help="The pipeline file to write. It must not exist.")]


def init(
    data: Data, out: Out = common.DEFAULT_PIPELINE, as_json: common.Json = False, debug: common.Debug = False
) -> None:
    """Write a pipeline file for a data set."""
    file = Path(os.path.abspath(os.path.expanduser(out)))
    if os.path.lexists(file):
        raise ConfigError(f"{out} exists already, and is never overwritten. Give another name with --out.")
    from gpufeed.tools.init.run import propose

    with common.quiet():
        proposal = propose(data, file)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "x", encoding="utf-8") as stream:
            stream.write(proposal.text)
    except OSError as error:
        raise ConfigError(f"--out {out}: cannot be written ({error.strerror}). Give another path.") from None
    if as_json:
        common.say_json(
            {"out": str(file), "type": proposal.source_type, "samples": proposal.samples, "error": proposal.problem}
        )
    else:
        sizes = "".join(f", {name} with {counted(count, 'sample')}" for name, count in proposal.samples.items())
        common.say(f"Wrote {out}: a source of the type {proposal.source_type}{sizes}.")
        common.say(f"Read it, and then run `gpufeed check {out}`.")
    if proposal.problem:
        common.say(f"error: the pipeline does not run yet. {proposal.problem}", sys.stderr)
        raise typer.Exit(common.FAILED)
