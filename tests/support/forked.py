"""Run a script in a fresh process that is forked with torch already imported, which saves seconds each time.

gpufeed is not imported beforehand, so it starts there as in any new process.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.scripts import REPOSITORY

_CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "torchvision"])
#: torchrun, with ranks that are forked too.
TORCHRUN = ["-m", "torch.distributed.run", "--run-path", "--start-method=fork"]


def forked_python(*arguments, cwd=None):
    """Like `python ARGUMENTS` with this process's variables, and one thread for torch. It must succeed."""
    arguments = [str(argument) for argument in arguments]
    variables = {**os.environ, "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "out"), Path(folder, "err")
        child = _CONTEXT.Process(target=_main, args=(arguments, cwd or os.getcwd(), variables, logs))
        child.start()
        child.join(300)
        child.kill()
        out, err = (log.read_text("utf-8") for log in logs)
    assert child.exitcode == 0, out + err
    return subprocess.CompletedProcess(arguments, 0, out, err)


def _main(arguments, cwd, variables, logs):
    import torch

    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them
