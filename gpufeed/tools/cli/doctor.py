"""`gpufeed doctor`."""

from __future__ import annotations

import math
from typing import Annotated, Any

import typer

from gpufeed.errors import ConfigError
from gpufeed.tools.cli.common import FAILED, Debug, Json, quiet, say, say_json


def doctor(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[SCRIPT [ARGS]...]", help="A training script, and its own arguments.")
    ] = None,
    steps: Annotated[int, typer.Option(metavar="N", help="Stop the script after this many steps.")] = 200,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Stop it after this long in its loops, or this long without a batch.")
    ] = 60,
    as_json: Json = False,
    debug: Debug = False,
) -> None:
    """Say why the GPU is idle: check this machine's set-up, or watch a training script.

    Options for the doctor come before the script's name. Whatever follows it goes to the script.

    The script really runs, and is stopped as by Ctrl-C: its `finally` blocks run, and so does what follows a bare
    `except:`. Your own Ctrl-C stops it early, and still gives a report. If it does not train, --steps counts the
    batches of any loop. Up to two minutes of importing and compiling do not count towards --seconds. With --json, what
    the script prints goes to standard error.

    Without a script, each engine gets 90 seconds for a batch of 32 JPEGs. Its pixels must be within 1 level in 255 of
    the CPU's, on average.
    """
    if steps < 2:
        raise ConfigError(f"--steps cannot be {steps}. The first step is a warm-up, so give at least 2.")
    if not 0 < seconds < math.inf:
        raise ConfigError(f"--seconds cannot be {seconds:g}. Give a number above 0.")
    result: Any
    if command:
        from gpufeed.tools.doctor.report import Report
        from gpufeed.tools.doctor.supervisor import watch

        result = Report(watch(command[0], command[1:], steps, seconds, keep_stdout=as_json, debug=debug))
    else:
        with quiet():
            from gpufeed.tools.doctor.setup import check_setup

            result = check_setup()
    if as_json:
        say_json(result.as_json())
    else:
        say(f"\n{result}" if command else result)
    if result.failed:
        raise typer.Exit(FAILED)
