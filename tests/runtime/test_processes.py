import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.pipelines import write_folder
from tests.support.scripts import ENVIRONMENT, run_python

SCRIPTS = Path(__file__).parent / "scripts"


def test_fast_engines_need_no_main_guard_and_survive_pickling_and_a_fork(tmp_path):
    pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    assert run_python(SCRIPTS / "unguarded.py", tmp_path).split() == ["started", "finished"]


@pytest.mark.skipif(os.name != "posix", reason="it signals a process group")
@pytest.mark.parametrize("engine", ["dali", "workers"])
def test_ctrl_c_ends_the_script_and_its_workers(tmp_path, engine):
    write_folder(tmp_path)
    script = subprocess.Popen(
        [sys.executable, SCRIPTS / "interrupted.py", tmp_path, engine],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=ENVIRONMENT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    )
    try:
        assert script.stdout.readline() == b"running\n"
        children = psutil.Process(script.pid).children(recursive=True)
        os.killpg(script.pid, signal.SIGINT)
        assert b"KeyboardInterrupt" in script.communicate(timeout=60)[1]
    finally:
        script.kill()
    assert script.returncode in (-signal.SIGINT, 1)
    assert len(children) == (2 if engine == "workers" else 0)
    assert not psutil.wait_procs(children, timeout=10)[1]


ENDS_IN_MID_PASS = """
import atexit, sys, time, weakref

weakref.finalize(sys, int)  # as many imports do. Finalizers then run after DALI's own exit handler.
from tests.support.pipelines import loader_for

sys.stderr = sys.stdout
atexit.register(lambda: time.sleep(1) or print("torchvision" in sys.modules))
batches = iter(loader_for("dali", sys.argv[1], batch_size=16, sampler=[0, 1, 2] * 99))
next(batches)
"""


def test_batches_that_dali_drops_at_exit_are_neither_decoded_again_nor_warned_about(tmp_path):
    pytest.importorskip("nvidia.dali")
    write_folder(tmp_path, 3, (1200, 1600))
    assert run_python("-c", ENDS_IN_MID_PASS, tmp_path) == "False\n"


ENDS_IN_MID_ITEM = """
import time, torch
from gpufeed.base.threads import ThreadPool

def slow_item():
    end, x = time.monotonic() + 1.5, torch.rand(300, 300)
    while time.monotonic() < end:
        x @ x
    print("finished")

ThreadPool(1, "work").submit(slow_item)
ThreadPool(1, "stuck").submit(lambda: time.sleep(1000))
"""


def test_the_exit_waits_for_a_thread_that_computes_but_not_for_one_that_is_stuck():
    assert run_python("-c", ENDS_IN_MID_ITEM) == "finished\n"


def test_importing_loads_no_heavy_library_and_starts_no_cuda_context():
    code = (
        "import sys, gpufeed; assert 'torch' not in sys.modules; import torch;"
        "gpufeed.DataLoader(gpufeed.Pipeline(gpufeed.sources.Arrays({'x': [1]}))); gpufeed.transforms.Resize(1);"
        "print(torch.cuda.is_initialized(), {'nvidia.dali', 'albumentations', 'torchvision'} & set(sys.modules))"
    )
    assert run_python("-c", code).strip() == "False set()"
