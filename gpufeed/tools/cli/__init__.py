"""The command line. Nothing here imports torch before a command runs, so `gpufeed --help` is instant."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from gpufeed import __version__
from gpufeed.tools.cli.bench import bench
from gpufeed.tools.cli.cache import cache
from gpufeed.tools.cli.check import check
from gpufeed.tools.cli.common import guarded
from gpufeed.tools.cli.doctor import doctor
from gpufeed.tools.cli.explain import explain
from gpufeed.tools.cli.init import init
from gpufeed.tools.cli.preview import preview
from gpufeed.tools.cli.run import run, with_cache_value
from gpufeed.tools.cli.schema import schema

app = typer.Typer(
    help="GPU-resident data loading for PyTorch.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpufeed {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


app.command()(guarded(init))
app.command()(guarded(check))
app.command()(guarded(preview))
app.command()(guarded(explain))
app.command()(guarded(bench))
app.command()(guarded(cache))
app.command()(guarded(schema))
app.command(context_settings={"allow_interspersed_args": False})(guarded(doctor))
app.command(context_settings={"allow_interspersed_args": False})(guarded(run))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["--debug"] and len(words) > 1:  # each command has the option, and it may come before the name
        words[:2] = words[1], words[0]
    if words[:1] == ["run"]:
        words[1:] = with_cache_value(words[1:])
    app(words, prog_name="gpufeed", obj={"owns_process": arguments is None})
