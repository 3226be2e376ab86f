"""`gpufeed run`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from typing import Annotated

import typer

from gpufeed.tools.cli.common import Debug
from gpufeed.tools.run.environment import Options, variables
from gpufeed.tools.scripts import read_script

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "fabric")
_ON_DISK = "--cache-on-disk"


def with_cache_value(words: list[str]) -> list[str]:
    """Typer has no option that may or may not take a value, so `--cache=disk` and `--cache disk` become a flag."""
    for at, word in enumerate(words):
        if word == "--cache=disk" or words[at : at + 2] == ["--cache", "disk"]:
            return [*words[:at], _ON_DISK, *words[at + 1 + (word == "--cache") :]]
        if word == "--" or not (word.startswith("-") or words[at - 1 : at] == ["--device"]):
            break  # the rest is the script's
    return words


def run(
    context: typer.Context,
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]...", help="A script, or a launcher such as torchrun, and its own arguments."
        ),
    ],
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where batches arrive: auto, cpu, cuda or cuda:1.")
    ] = None,
    cache: Annotated[
        bool,
        typer.Option(
            "--cache",
            help="Declare the data constant, and keep what every epoch shares. With --cache=disk, decoded images are "
            "also kept in files, for later runs.",
        ),
    ] = False,
    on_disk: Annotated[bool, typer.Option(_ON_DISK, hidden=True)] = False,
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name, as for python -m.")] = False,
    debug: Debug = False,
) -> None:
    """Run a script as python does, with gpufeed's DataLoader in place of torch's.

    Options for gpufeed come before the script's name. Whatever follows it goes to the script. The exit status is the
    script's own.

    --device and --cache apply to each loader that does not set them itself, and --cache only to map-style datasets.
    Without --device, batches arrive where torch would put them.

    At the end, each process prints a line for each loader on standard error, unless it is killed or leaves by os._exit.
    Loaders that one line of code builds in turn share a line.
    """
    script, *arguments = command
    launcher = shutil.which(script, path=sysconfig.get_path("scripts")) if script in _LAUNCHERS and not module else None
    if not (module or launcher):
        read_script(script, "run")
    words = [launcher, *arguments] if launcher else [sys.executable, *["-m"] * module, script, *arguments]
    environment = os.environ | variables(
        Options(device, "disk" if on_disk else cache, reports=True, expects_loaders=not launcher)
    )
    # The script takes this process over, with its signals. On Windows, exec would return to the shell at once.
    if context.obj["owns_process"] and sys.platform != "win32":
        os.execve(words[0], words, environment)
    raise typer.Exit(subprocess.call(words, env=environment))
