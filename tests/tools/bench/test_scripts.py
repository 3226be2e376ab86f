"""The scripts in benchmarks/ stay runnable."""

import importlib
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_run_all_lists_every_script_and_each_imports(script):
    with_cases = {path.stem for path in FOLDER.glob("*.py") if "    main(__doc__, " in path.read_text("utf-8")}
    assert set(script("run_all").SCRIPTS) == with_cases
    for name in with_cases:
        assert script(name).__doc__


def test_a_case_prints_a_row_and_shrunken_data_gets_no_verdict(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "cnn", "--seconds", "0.001", "--scale", "0.001", "--data", str(tmp_path)])
    script("harness").main("", script("training_ceiling").cnn)
    *_, heading, _, row = capsys.readouterr().out.splitlines()
    assert heading.count("|") == row.count("|")
    assert row.endswith("| ≥ 90% | not judged |")
