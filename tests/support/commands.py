"""Run the command line in this process, and write the files that it reads."""

import contextlib
import io
import json
import textwrap
from typing import NamedTuple

import pytest

from gpufeed.tools.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return Result(stop.value.code, out.getvalue(), err.getvalue())


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def write_pipeline(folder, source, **sections):
    """JSON is YAML too."""
    return write(folder / "pipeline.yaml", json.dumps({"version": 1, "source": source, **sections}, indent=1))
