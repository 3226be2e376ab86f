"""The five workloads: each faulty script gets its real cause first, and its corrected example does not."""

import re
import runpy
from pathlib import Path

import pytest

from gpufeed.tools.doctor.report import Report
from tests.support.doctor import lines_of, marked, watched
from tests.support.torchvision_files import write_mnist

FAULTY = Path(__file__).parent / "workloads"
EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "steps", "cause", "others"),
    [
        ("table_mlp", 11, "data_wait", ["loader_rebuilt", "discarded_to"]),
        ("mnist_cnn", 40, "data_wait", ["host_sync"]),
        ("weather_unet", 8, "host_sync", []),
        ("iris", 60, "small_step", ["nested_loop"]),
    ],
)
def test_the_real_cause_comes_first_on_its_line(name, steps, cause, others, tmp_path):
    script = FAULTY / f"{name}.py"
    report = Report(watched(script, write_mnist(tmp_path, train=1280), steps=steps)[0]).as_json()
    first = report["findings"][0]
    assert (first["kind"], first["file"], first["line"]) == (cause, str(script), marked(script, cause)[0])
    for kind in (cause, *others):
        assert lines_of(report, kind) == marked(script, kind)
    if cause == "data_wait":
        assert "resident engine, and made a batch in" in first["fix"]


def test_the_detectors_loader_is_not_the_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, _ = watched(FAULTY / "detection.py", runpy.run_path(EXAMPLES / "sample_data.py")["shapes"](), steps=4)
    for sentence in ("Nothing is wrong", "The loader is not the limit", "Task Manager does not show CUDA load"):
        assert sentence in str(Report(run))


@pytest.mark.parametrize("name", ["table_mlp", "mnist_cnn", "detection", "weather_unet", "iris"])
def test_the_corrected_example_learns_and_gets_no_finding(name, tmp_path):
    run, printed = watched(EXAMPLES / f"{name}.py", cwd=tmp_path)
    report = str(Report(run))
    assert "ended by itself" in report
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < losses[0]
    if name == "iris":  # so quick that gathering a batch is a large share of it
        assert "small_step" not in report and "nested_loop" not in report
    else:
        assert "Nothing is wrong" in report, report
