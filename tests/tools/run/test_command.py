"""`gpufeed run`: the script is as under python, every process has our loader, and the closing lines say what it did."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import run, write
from tests.support.scripts import ENVIRONMENT


def python(*words, cwd, **variables):
    command = [sys.executable, *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=cwd, env=ENVIRONMENT | variables)


def gpufeed_run(*words, **options):
    return python("-m", "gpufeed", "run", *words, **options)


@pytest.mark.parametrize("start", [["src/train.py"], ["-m", "src.train"]])
@pytest.mark.parametrize("ending", ["pass", "sys.exit(3)", "1 / 0", "sys.stdout.flush(); os.abort()"])
def test_output_and_status_are_the_scripts_own(start, ending, tmp_path):
    write(tmp_path / "site/sitecustomize.py", "MINE = 7")
    script = (
        "import os, sys, sitecustomize\nprint(__name__, sys.argv, sys.path, sitecustomize.MINE, 'torch' in sys.modules)"
    )
    write(tmp_path / "src/train.py", f"{script}\n{ending}")
    words = [*start, "--cache", "-h", "--", "a b"]
    options = {"cwd": tmp_path, "PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"}
    plain, ours = python(*words, **options), gpufeed_run(*words, **options)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout) and "7 False" in ours.stdout
    assert ours.stderr.removesuffix("gpufeed: this process took no batch from a DataLoader.\n") == plain.stderr


def test_each_loader_gets_a_closing_line(tmp_path):
    script = """
        import time, torch
        from torch.utils.data import DataLoader, IterableDataset, TensorDataset

        class Slow(IterableDataset):
            def __iter__(self):
                for number in range(3):
                    time.sleep(0.05)
                    yield number

        class Own(DataLoader):
            def __init__(self, dataset):
                super().__init__(dataset)

        rows = TensorDataset(torch.arange(8))
        unused = DataLoader(rows)
        for epoch in range(3):
            for (batch,) in DataLoader(rows, 4):
                print(batch.device)
        kept = Own(Slow())
        list(kept)
        raise SystemExit(5)
    """
    write(tmp_path / "train.py", script)
    done = gpufeed_run("--device", "meta", "--cache", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (5, "meta\n" * 6)
    fast, slow = done.stderr.splitlines()
    assert (
        fast.startswith("gpufeed: train.py:17, TensorDataset: took over gather, cache; waited") and "6 batches" in fast
    )
    assert slow.startswith("gpufeed: train.py:19, Slow: took over nothing; waited") and "An IterableDataset" in slow


TRAIN = """
    import sys, torch

    def train(rank=0):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.arange(8)), 4)
        sys.stdout.write(f"{len(list(loader))} {loader.explain().accelerated}\\n")

    if __name__ == "__main__":
"""


def test_every_rank_of_torchrun_is_swapped(tmp_path):
    write(tmp_path / "train.py", TRAIN + "        train()")
    done = gpufeed_run(
        "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py", cwd=tmp_path
    )
    assert done.stdout == "2 ('gather',)\n" * 2, done.stderr
    lines = sorted(line for line in done.stderr.splitlines() if line.startswith("gpufeed"))
    assert [line.partition(": took over gather")[0] for line in lines] == [
        f"gpufeed, rank {rank}: train.py:4, TensorDataset" for rank in range(2)
    ]


def test_a_patch_under_the_main_guard_reaches_spawned_processes(tmp_path):
    write(tmp_path / "train.py", TRAIN + "        import gpufeed; gpufeed.patch(); torch.multiprocessing.spawn(train)")
    done = python("train.py", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("2 ('gather',)\n", "")


@pytest.mark.parametrize(("script", "words"), [("absent.py", "gpufeed run [OPTIONS]"), ("train.ipynb", "nbconvert")])
def test_what_is_no_script_is_refused(script, words):
    result = run("run", script)
    assert result.status == 2 and words in result.err


def test_called_from_python_it_gives_the_status_back(tmp_path):
    assert run("run", write(tmp_path / "train.py", "raise SystemExit(3)")).status == 3
