"""The scripts in benchmarks/ stay runnable."""

import importlib
import json
import re
import sys
from pathlib import Path

import pytest

from tests.support.forked import forked_python
from tests.support.pixels import one_thread  # noqa: F401

FOLDER = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_run_all_lists_every_script_and_each_imports(script):
    with_cases = {
        path.stem for path in FOLDER.glob("*.py") if re.search(r" main\(\s*__doc__,", path.read_text("utf-8"))
    }
    assert set(script("run_all").SCRIPTS) == with_cases
    for name in with_cases:
        assert script(name).__doc__


def test_a_case_prints_a_row_and_shrunken_data_gets_no_verdict(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "cnn", "--seconds", "0.001", "--scale", "0.001", "--data", str(tmp_path)])
    script("harness").main("", script("training_ceiling").cnn)
    *_, heading, _, row = capsys.readouterr().out.splitlines()
    assert heading.count("|") == row.count("|")
    assert row.endswith("| ≥ 90% | not judged |")


def test_on_gpu_runs_small_on_the_cpu_without_dali_and_albumentations(tmp_path):
    options = ["--device", "cpu", "--scale", "0.01", "--seconds", "0.001", "--data", "data"]
    forked_python(Path(__file__).parent / "scripts" / "on_gpu_in_one_process.py", *options, cwd=tmp_path)
    parts = json.loads((tmp_path / "gpufeed-report.json").read_text())["parts"]
    assert (parts["tests"]["passed"], parts["tests"]["skipped"], parts["tests"]["failures"]) == (1, 1, {})
    for name in "crop", "policy", "detection":
        names = [result["name"].split()[-2] for result in parts[name]["results"] if result["samples_per_s"] > 0]
        assert (names, parts[name]["notes"]) == (["+", "the", "native", "torch"], [])
    assert parts["dali"]["notes"][0].startswith("The dali engine is left out")
    assert [result["name"] for result in parts["kernels"]["results"]] == ["native kernels", "a device copy"]
    assert (parts["training"]["model"], parts["training"]["ceiling"]["name"]) == ("resnet50", "one batch, replayed")


@pytest.mark.parametrize(
    ("code", "seconds", "ending"),
    [("pass", 60, "done"), ("os.abort()", 60, "exit status"), ("time.sleep(60)", 2, "stopped after 2 s")],
)
def test_on_gpu_reports_a_part_that_ends_crashes_or_hangs(script, code, seconds, ending):
    found, output = script("on_gpu").supervised(["-c", f"import os, time; print('begun', flush=True); {code}"], seconds)
    assert (found.startswith(ending), output.startswith("begun")) == (True, True)
