"""Whatever a script does, the report is sensible and no process is left."""

import json
import signal
import subprocess
import sys
import time

import pytest

from gpufeed.tools.doctor import supervisor
from gpufeed.tools.doctor.report import Report
from tests.support.commands import run
from tests.support.doctor import COMMAND, ONE_THREAD, diagnose, doctor, lines_of, marked, still_running, watched, write

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals or fork")


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "src").mkdir()
    write(tmp_path / "src", "VALUE = 7", "sibling.py")
    script = """
        import sys, sibling, __main__
        def typed(a: int): ...
        print(__name__, __file__, __spec__, sys.argv, sys.path[0], sibling.VALUE, __main__.typed.__annotations__)
        print("torch" in sys.modules, "" in sys.path)
    """
    write(tmp_path / "src", script)
    arguments = ["src/train.py", "--steps", "x", "--json", "-h", "--", "a b"]
    plain = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=tmp_path, check=True)
    done = doctor(*arguments, cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.startswith(plain.stdout)
    assert "did not iterate a DataLoader" in done.stdout and "Nothing is wrong" not in done.stdout


def test_json_is_alone_on_standard_output(tmp_path):
    script = write(tmp_path, "import os; print('python'); os.write(1, b'raw'); os.system('echo shell')")
    done = doctor("--json", script)
    assert json.loads(done.stdout)["findings"] == []
    assert all(word in done.stderr for word in ("python", "raw", "shell"))


@pytest.mark.parametrize(
    ("code", "status", "words", "line"),
    [
        ("def f():\n    raise KeyError('lr')\nf()", 1, "raised KeyError: 'lr'", 2),
        ("import json\njson.loads('')", 1, "raised JSONDecodeError", 2),
        ("x = 1\ndef f(:", 1, "raised SyntaxError", 2),
        ("import sys\nsys.exit(3)", 1, "exited with status 3", 2),
        ("import sys\nsys.exit('no data')", 1, "exited with: no data", 2),
        ("import sys\nsys.exit()", 0, "ended by itself", None),
        ("import argparse\np = argparse.ArgumentParser(); p.add_argument('a')\np.parse_args()", 1, "status 2", 3),
        ("import os\nos._exit(4)", 1, "exited with status 4", None),
        pytest.param("import os\nos.kill(os.getpid(), 9)", 1, "memory runs out", None, marks=posix),
    ],
)
def test_each_ending_is_named_at_its_line(code, status, words, line, tmp_path, capfd):
    done = run("doctor", "--json", write(tmp_path, code))
    ending = done.json["ending"]
    assert (done.status, ending["line"]) == (status, line)
    assert words in ending["message"]
    assert "Traceback" not in done.err + capfd.readouterr().err


def test_debug_shows_the_scripts_traceback(tmp_path, capfd):
    run("doctor", "--debug", write(tmp_path, "1 / 0"))
    assert "Traceback" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.py"], "cannot be read"),
        (["."], "cannot be read"),
        (["train.ipynb"], "nbconvert"),
        (["--steps", "0", "a.py"], "--steps cannot be 0"),
        (["--seconds", "nan", "a.py"], "--seconds cannot be nan"),
    ],
)
def test_a_wrong_call_is_refused(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("doctor", *arguments)
    assert done.status == 2 and words in done.err


HANGS = """
    import os, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], start_new_session=True)
    print(os.getpid(), child.pid, file=sys.stderr, flush=True)
    while True:
        try:
            time.sleep(300)  # hangs
        except {caught}:
            pass
"""


def test_a_hanging_script_is_stopped_though_it_catches_everything(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(supervisor, "_GRACE_SECONDS", 0.5)
    script = write(tmp_path, HANGS.format(caught="BaseException"))
    ending = run("doctor", "--json", "--seconds", 1, script).json["ending"]
    assert (ending["how"], [ending["line"]]) == ("seconds", marked(script, "hangs"))
    assert not still_running(capfd.readouterr().err.split())


@posix
@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
def test_the_script_ends_with_the_doctor(how, tmp_path):
    command = [*COMMAND, "--json", write(tmp_path, HANGS.format(caught="Exception"))]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=ONE_THREAD,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        pids = process.stderr.readline().split()
        process.send_signal(getattr(signal, how))
        output, _ = process.communicate(timeout=60)
    deadline = time.monotonic() + 10
    while still_running(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids) == 2 and not still_running(pids)
    if how == "SIGINT":
        assert json.loads(output)["ending"]["how"] == "interrupted"


@posix
def test_the_wait_is_the_one_that_the_script_measures_and_its_workers_end(tmp_path):
    script = """
        import multiprocessing, sys, time
        from torch.utils.data import DataLoader

        class Slow:
            def __len__(self):
                return 10_000
            def __getitem__(self, index):
                time.sleep(0.015)
                return index

        waited, steps, began = 0.0, 0, None
        batches = iter(DataLoader(Slow(), 4, num_workers=2, persistent_workers=True, multiprocessing_context="fork"))
        workers = [child.pid for child in multiprocessing.active_children()]
        try:
            while True:
                try:
                    asked = time.perf_counter()
                    next(batches)  # data_wait
                    waited += time.perf_counter() - asked if steps else 0
                    time.sleep(0.01)
                    steps, ended = steps + 1, time.perf_counter()
                    began = began or ended
                except Exception:
                    pass
        finally:
            print(waited / (ended - began), steps, *workers, file=sys.stderr)
    """
    done = doctor("--json", "--steps", 40, path := write(tmp_path, script))
    truth, steps, *workers = done.stderr.splitlines()[-1].split()
    report = json.loads(done.stdout)
    assert report["loops"][0]["wait_share"] == pytest.approx(float(truth), abs=0.1)
    assert report["loops"][0]["steps"] == int(steps) == 40
    assert lines_of(report, "data_wait") == marked(path, "data_wait")
    assert "workers engine" in report["findings"][0]["fix"]
    assert len(workers) == 2 and not still_running(workers)


def test_compiling_counts_neither_as_waiting_nor_against_the_seconds(tmp_path):
    script = """
        import time, torch
        from gpufeed.base.progress import compiling

        class Compiles(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from range(2)
                with compiling():
                    time.sleep(3.5)
                yield from range(2)

        for _ in torch.utils.data.DataLoader(Compiles()):
            time.sleep(0.1)
    """
    report = diagnose("--seconds", 2, write(tmp_path, script))
    assert (report["ending"]["how"], report["loops"][0]["steps"]) == ("finished", 4)
    assert report["loops"][0]["step_s"] < 1 and report["compile_s"] >= 3.5
    assert any("to compile" in note for note in report["notes"])


def test_a_loader_that_hangs_is_not_called_healthy(tmp_path):
    script = """
        import time, torch

        class Stuck(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from range(5)
                time.sleep(300)  # hangs

        for _ in torch.utils.data.DataLoader(Stuck()):
            time.sleep(0.005)
    """
    report = diagnose("--seconds", 2, path := write(tmp_path, script))
    assert "waiting for a batch" in report["ending"]["message"]
    assert report["summary"].endswith(f"train.py:{marked(path, 'hangs')[0]}.")


SPAWNS = """
    import os
    from torch.utils.data import DataLoader

    class Pids:
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return os.getpid()

    def main():
        loader = DataLoader(Pids(), 2, num_workers=1, multiprocessing_context="spawn")  # loader_rebuilt
        while True:
            try:
                for pids in loader:
                    print("worker", int(pids[0]), flush=True)
            except RuntimeError:
                raise
            except BaseException:
                pass

"""


def test_spawned_workers_that_start_each_epoch_are_found(tmp_path):
    script = write(tmp_path, SPAWNS + "    if __name__ == '__main__': main()")
    done = doctor("--json", "--steps", 3, script)
    first = json.loads(done.stdout)["findings"][0]
    assert (first["kind"], [first["line"]]) == ("loader_rebuilt", marked(script, "loader_rebuilt"))
    assert "persistent_workers=True" in first["fix"]
    pids = {line.split()[1] for line in done.stderr.splitlines() if line.startswith("worker ")}
    assert len(pids) == 2 and not still_running(pids)


def test_a_missing_main_guard_is_named(tmp_path):
    report = diagnose(write(tmp_path, SPAWNS + "    main()"), status=1)
    assert 'if __name__ == "__main__":' in report["ending"]["message"]


@posix
def test_rank_zero_of_a_spawned_training_is_watched(tmp_path):
    script = """
        import os, torch

        def train(rank):
            print("rank", os.getpid(), flush=True)
            while True:
                for batch in torch.utils.data.DataLoader(range(1000)):
                    batch.item()  # host_sync

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """
    done = doctor("--json", "--steps", 20, path := write(tmp_path, script))
    report = json.loads(done.stdout)
    assert report["loops"][0]["steps"] == 20 and "One of 2 ranks was watched." in report["notes"]
    assert lines_of(report, "host_sync") == marked(path, "host_sync")
    assert not still_running(line.split()[1] for line in done.stderr.splitlines() if line.startswith("rank "))


def test_lightnings_loops_are_told_apart(tmp_path):
    script = """
        import lightning, torch
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)
            def training_step(self, batch):
                loss = self.layer(batch).mean()
                self.last = loss.item()  # host_sync
                return loss
            def validation_step(self, batch):
                self.log("loss", self.layer(batch).mean())
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = lightning.Trainer(max_epochs=-1, logger=False, enable_checkpointing=False, accelerator="cpu")
        trainer.fit(Model(), DataLoader(torch.ones(20, 4), 4), DataLoader(torch.ones(40, 4), 4))
    """
    report = Report(watched(path := write(tmp_path, script), steps=17, cwd=tmp_path)[0]).as_json()
    assert report["ending"]["how"] == "steps"
    assert [(loop["trains"], loop["inside"]) for loop in report["loops"]] == [(False, None), (True, None)]
    assert report["loops"][1]["steps"] == 17
    assert lines_of(report, "host_sync") == marked(path, "host_sync")
    assert not lines_of(report, "nested_loop") and not lines_of(report, "loader_rebuilt")
