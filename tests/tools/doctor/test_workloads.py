"""The five workloads: each faulty script gets its real cause first, and its corrected example does not."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.doctor import diagnose, doctor, lines_of, marked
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
    report = diagnose("--steps", steps, script, write_mnist(tmp_path, train=1280))
    first = report["findings"][0]
    assert (first["kind"], first["file"], first["line"]) == (cause, str(script), marked(script, cause)[0])
    for kind in (cause, *others):
        assert lines_of(report, kind) == marked(script, kind)
    if cause == "data_wait":
        assert "resident engine, and made a batch in" in first["fix"]


def test_the_detectors_loader_is_not_the_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = doctor("--steps", 4, FAULTY / "detection.py", runpy.run_path(EXAMPLES / "sample_data.py")["shapes"]())
    assert done.returncode == 0
    for sentence in ("Nothing is wrong", "The loader is not the limit", "Task Manager does not show CUDA load"):
        assert sentence in done.stdout


@pytest.mark.parametrize("name", ["table_mlp", "mnist_cnn", "detection", "weather_unet", "iris"])
def test_the_corrected_example_learns_and_gets_no_finding(name, tmp_path):
    done = doctor("--steps", 10_000, "--seconds", 250, EXAMPLES / f"{name}.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ended by itself" in done.stdout
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", done.stdout)]
    assert losses[-1] < losses[0]
    if name == "iris":  # so quick that a pause of the machine is a large share of it
        assert "small_step" not in done.stdout and "nested_loop" not in done.stdout
    else:
        assert "Nothing is wrong" in done.stdout, done.stdout
