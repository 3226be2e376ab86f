"""`gpufeed init`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from gpufeed.config.nodes import Place
from gpufeed.config.reading import read_value
from gpufeed.errors import ConfigError
from gpufeed.tools.cli import common

Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A folder of data, or a table, array or annotation file. It may be a URL.")
]
Out = Annotated[str, typer.Option("--out", metavar="FILE", help="The pipeline file to write. It must not exist.")]
Target = Annotated[
    list[str] | None,
    typer.Option(
        "--target", metavar="NAME", help="The column, array or extension in shards to predict. May be repeated."
    ),
]
Options = Annotated[
    str | None,
    typer.Option(
        "--storage-options",
        metavar="MAPPING",
        help="For a URL, as in '{anon: true}'. It is written to the file, so give credentials as ${VARIABLE}.",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option("--encoding", metavar="NAME", help="That of text files that are not UTF-8, such as cp1252."),
]


def init(
    data: Data,
    out: Out = common.DEFAULT_PIPELINE,
    target: Target = None,
    storage_options: Options = None,
    encoding: Encoding = None,
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """Write a pipeline file for a data set, and say what it uses, guesses and leaves out.

    The exit status is 1 if the pipeline does not run, or leaves out data that training would miss: labelled samples,
    lists of splits that the source cannot follow, annotations or masks that match no image, or, if the pipeline has no
    labels, any file that may hold them. It is 0 if only unlabelled data, copies, another annotation of the same images
    or unusable columns are left out. If nothing is recognised, or masks or pairs cannot be read, no file is written.

    A folder that holds mostly images is read as images, without its tar files, arrays and unrelated tables. If DATA is
    a file, the files beside it are not judged. From a URL, only the files that have to be looked into are fetched.

    Folders with the same file names are taken for pairs, and not classes, if there is one more sign: folders named like
    an input and a target, file names that are more than a count, or pictures that resemble each other. The smaller
    picture is the input. Pairs of TIFFs of one size are read as arrays.
    """
    file = Path(os.path.abspath(os.path.expanduser(out)))
    if os.path.lexists(file):
        raise ConfigError(f"{out} exists already, and is never overwritten. Give another name with --out.")
    from gpufeed.tools.init.run import propose

    options = read_value(storage_options, Place("--storage-options", 0, Path.cwd())) if storage_options else None
    with common.quiet():
        proposal = propose(data, file, target or (), options, encoding)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "x", encoding="utf-8") as stream:
            stream.write(proposal.text)
    except OSError as error:
        raise ConfigError(f"--out {out}: cannot be written ({error.strerror}). Give another path.") from None
    if as_json:
        common.say_json({"out": str(file), **proposal.as_json()})
    else:
        common.say(f"Wrote {out}: {proposal}\n\nRead it, and then run `gpufeed check {out}`.")
    if proposal.error:
        common.say("\n".join(f"error: {line}" for line in proposal.error.splitlines()), sys.stderr)
        raise typer.Exit(common.FAILED)
