"""A self-check runs in another process, and its verdict is kept. Each such process has to import torch."""

import ctypes
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch

from gpufeed.base import self_checks
from gpufeed.base.devices import CPU
from gpufeed.base.process import process
from gpufeed.base.progress import seconds_compiling


def check(device):
    """It notes its process, and does what the test has asked for."""
    with open(os.environ["CHECK_LOG"], "a") as log:
        print(os.getpid(), file=log)
    match os.environ["CHECK_DOES"]:
        case "crash":
            os.write(2, b"an illegal access")
            ctypes.string_at(0)
        case "hang":
            time.sleep(100)
        case "run out of memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        case "be killed once" if len(runs()) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise OSError("libfoo.so is missing")


def runs():
    return [int(line) for line in Path(os.environ["CHECK_LOG"]).read_text().split()]


@pytest.fixture
def verdict(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECK_LOG", str(tmp_path / "log"))
    monkeypatch.setattr(process, "said", set())

    def ask(does, facts=("1.0",), folder=tmp_path / "kept"):
        monkeypatch.setenv("CHECK_DOES", does)
        return self_checks.verdict(check, CPU, facts, folder)

    return ask


@pytest.fixture
def no_other_process(monkeypatch):
    monkeypatch.setattr("sys.executable", "")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_is_a_verdict_that_ranks_share(verdict, capfd):
    def rank():
        assert "crashed (Segmentation fault: an illegal access)" in verdict("crash")

    ranks = [multiprocessing.get_context("fork").Process(target=rank) for _ in range(3)]
    for one in ranks:
        one.start()
    for one in ranks:
        one.join()
    assert [one.exitcode for one in ranks] == [0] * 3
    assert capfd.readouterr().err.count("checking") == 1
    assert "to check again" in verdict("pass")
    assert len(runs()) == 1 and capfd.readouterr().err == ""


def test_a_hang_is_a_verdict_and_its_process_is_ended(verdict, monkeypatch, tmp_path):
    now, before = time.monotonic, seconds_compiling()
    # Once the check has begun, time flies.
    clock = type("Clock", (), {"monotonic": lambda: now() * (1000 if (tmp_path / "log").exists() and runs() else 1)})
    monkeypatch.setattr(self_checks, "time", clock)
    assert "hung" in verdict("hang") and "hung" in verdict("pass")
    assert seconds_compiling() > before + 0.1
    (child,) = runs()
    assert not Path(f"/proc/{child}").exists()


def test_a_lack_of_memory_is_no_verdict(verdict):
    with pytest.raises(torch.OutOfMemoryError):
        verdict("run out of memory")
    assert verdict("pass") is None and verdict("raise") is None
    assert [one == os.getpid() for one in runs()] == [False, True, False]


def test_a_process_that_is_killed_from_outside_is_no_verdict(verdict):
    assert verdict("be killed once") is None
    assert runs()[1:] == [os.getpid()]


def test_other_facts_a_damaged_file_and_no_folder_each_mean_a_new_check(verdict, no_other_process, tmp_path):
    assert "OSError: libfoo.so is missing" in verdict("raise")
    for file in (tmp_path / "kept").glob("*.json"):
        file.write_text("")
    assert verdict("pass") is None
    assert verdict("raise", facts=("1.1",))
    for folder in (None, tmp_path / "log" / "below a file"):
        assert verdict("raise", folder=folder).endswith("is missing)")
    assert len(runs()) == 5
