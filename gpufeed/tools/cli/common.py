"""What the commands share: their options, their printing, and what becomes of an error.

A command is a function with parameters of these types. `guarded` finds `debug` and `as_json` by name.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from gpufeed.config.nodes import Place
from gpufeed.config.reading import read_value
from gpufeed.errors import ConfigError, GpufeedError, plain

DEFAULT_PIPELINE = "pipeline.yaml"
FAILED, WRONG_CALL, INTERRUPTED = 1, 2, 130

PipelinePath = Annotated[str, typer.Argument(metavar="PIPELINE", help="A pipeline file.")]
OptionalPipelinePath = Annotated[str | None, typer.Argument(metavar="[PIPELINE]", help="A pipeline file.")]
Split = Annotated[str | None, typer.Option("--split", metavar="NAME", help="One of the file's splits.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in source.root=data. May be repeated."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Debug = Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")]


def overrides(settings: list[str] | None) -> dict[str, Any]:
    """The values of `--set`, as the `overrides` of `load`."""
    found: dict[str, Any] = {}
    for setting in settings or ():
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ConfigError(f"--set {setting}: there is no value. Write key=value, as in --set source.root=data.")
        found.pop(key, None)  # a repeated key counts at its last place
        found[key] = read_value(text, Place(f"--set {key}", 0, Path.cwd()))
    return found


def say(text: object = "", file: TextIO | None = None) -> None:
    """Print as it stands: no markup, no control characters, and no failure on a console that lacks a character."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(plain(str(text)).encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def say_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=2, allow_nan=False), flush=True)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep what libraries print, such as a download's progress, off standard output."""
    with contextlib.redirect_stdout(sys.stderr):
        yield


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with one-line warnings, and with errors turned into a message and an exit status."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            with _plain_warnings():
                command(**options)
        except (typer.Exit, typer.BadParameter):
            raise
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:  # as under `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(FAILED) from None
        except Exception as error:
            message = str(error)
            if options.get("debug"):
                sys.excepthook(type(error), error, error.__traceback__)
            else:
                if not isinstance(error, GpufeedError):
                    message = f"{type(error).__name__}: {error}. Run again with --debug to see where."
                say("\n".join(f"error: {line}" for line in message.splitlines()), sys.stderr)
            if options.get("as_json"):
                say_json({"error": message})
            raise typer.Exit(WRONG_CALL if isinstance(error, ConfigError) else FAILED) from None

    return run


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    seen: set[str] = set()

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        text = " ".join(str(message).removeprefix("gpufeed: ").splitlines())
        if text not in seen:  # each split opens its source again
            seen.add(text)
            say(f"warning: {text}", sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
