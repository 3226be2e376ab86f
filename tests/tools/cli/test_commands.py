"""What all commands share, and `gpufeed explain`."""

import importlib.metadata
import io
import subprocess
import sys

import pytest

import gpufeed
from gpufeed.tools.cli import common
from tests.support import datasets
from tests.support.commands import run, write, write_pipeline

FOLDER = {"type": "image_folder", "root": "data"}


@pytest.fixture
def path(tmp_path):
    datasets.classes(tmp_path / "data", 10)
    return write_pipeline(tmp_path, FOLDER, transforms=[{"resize": [8, 8]}], splits={"val": {"fraction": 0.2}})


def test_help_lists_the_commands_without_importing_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpufeed", "--help"], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert all(
        name in done.stdout for name in ("bench", "check", "doctor", "explain", "init", "preview", "run", "schema")
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "nvidia.dali", "albumentations"}


def test_the_version_is_the_packages():
    assert run("--version") == (0, f"gpufeed {gpufeed.__version__}\n", "")
    assert gpufeed.__version__ == importlib.metadata.version("gpufeed")


def test_explain_prints_the_loaders_plan(path):
    settings = ("--split", "val", "--set", "loader.engine=torch", "--set", "loader.memory_budget=1GiB")
    plan = gpufeed.load(path, "val", engine="torch", memory_budget="1GiB").explain()
    assert run("explain", path, *settings) == (0, f"{plan}\n", "")
    result = run("explain", path, *settings, "--json").json
    assert (result["engine"], result["split"], result["samples"]) == ("torch", "val", 2)
    assert result["plan"]["batch"] == ["image  float32 [1, 3, 8, 8]", "label  int64 [1]"]


@pytest.mark.parametrize("command", ["explain", "check", "preview"])
@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        (["--set", "source.root=empty"], 1, "holds no images"),
        (["--set", "source.root=dta"], 2, "Did you mean 'data'?"),
        (["--set", "loader.engine=resident"], 2, "--set loader.engine: The resident engine cannot"),
        (["--split", "vall"], 2, "Did you mean 'val'?"),
        (["--nonsense"], 2, "--nonsense"),
    ],
)
def test_a_failure_has_its_status_and_no_traceback(path, monkeypatch, command, arguments, status, expected):
    monkeypatch.chdir(path.parent)
    (path.parent / "empty").mkdir()
    result = run(command, *arguments)
    assert (result.status, expected in result.out + result.err, "Traceback" in result.err) == (status, True, False)


def test_debug_shows_the_traceback_wherever_it_stands(tmp_path):
    for arguments in (["--debug", "explain", tmp_path], ["explain", tmp_path, "--debug"]):
        result = run(*arguments)
        assert (result.status, "Traceback" in result.err) == (2, True)


def test_with_json_an_error_is_one_object_too(tmp_path):
    result = run("check", write(tmp_path / "p.yaml", "version: 1\nsource: 5\nloader: 6"), "--json")
    assert result.status == 2
    assert [f"error: {line}" for line in result.json["error"].splitlines()] == result.err.splitlines()
    assert len(result.err.splitlines()) == 2


def test_a_warning_is_one_line_on_standard_error_however_many_splits_give_it(path):
    datasets.picture(path.parent / "data/stray.png")
    result = run("check", path, "--json")
    assert result.json["ok"]
    (line,) = result.err.splitlines()
    assert line.startswith("warning: 1 images directly in")


@pytest.mark.parametrize("command", ["explain", "check", "preview"])
def test_names_cannot_drive_the_terminal(tmp_path, command):
    write(tmp_path / "t.csv", "\x1b[2Jx,y\n1.5,\x1b]0;[red]a\n2.5,b\n")
    source = {"type": "table", "path": "t.csv", "target": "y", "features": ["\x1b[2Jx"]}
    result = run(command, write_pipeline(tmp_path, source))
    assert (result.status, "\\x1b" in result.out, "\x1b" in result.out + result.err) == (0, True, False)


def test_a_console_that_lacks_a_character_gets_its_code():
    console = io.TextIOWrapper(io.BytesIO(), "ascii", newline="")
    common.say("64×48", console)
    assert console.buffer.getvalue() == b"64\\xd748\n"
