"""Run a script as `python script.py` would, under a Session."""

from __future__ import annotations

import builtins
import functools
import importlib.machinery
import multiprocessing
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufeed.base.process import process
from gpufeed.tools.doctor.record import Ending, Job, Place
from gpufeed.tools.doctor.watch.session import Session, Stop
from gpufeed.tools.scripts import after_import

_GUARD_HINT = (
    "Processes start here by importing the script again, as on Windows and macOS, so they run its training too. "
    'Move that into a function, and call it under `if __name__ == "__main__":`.'
)
_PICKLE_HINT = (
    "Workers start here by pickling the dataset and `collate_fn`, as on Windows and macOS. "
    "Replace lambdas and local functions with ones at the top level of a module."
)


def main() -> None:
    job: Job = pickle.loads(Path(sys.argv[1]).read_bytes())
    session = Session(job)
    module = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", job.script)
    vars(module).update(__file__=job.script, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"], sys.argv = module, list(job.arguments)
    sys.path.insert(0, os.path.dirname(os.path.realpath(job.script)))

    def hook() -> None:
        session.hook_torch()
        _follow_rank_zero(session)

    session.start()
    after_import("torch", hook)
    try:
        exec(compile(session.source, job.script, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        if process.forked:  # the script's own fork
            raise
        ending = _ending(error, session)
    else:
        ending = Ending("finished")
    if not process.forked:
        session.finish(ending)


def _ending(error: BaseException, session: Session) -> Ending:
    if isinstance(error, Stop) or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return Ending("finished")
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno or 1))
    place = next((Place(*frame) for frame in reversed(frames) if session.places.is_users(frame[0])), None)
    if isinstance(error, SystemExit):
        detail = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited with: {error.code}"
        return Ending("failed", detail, place)
    if session.job.debug:
        traceback.print_exception(error)
    # A worker's error arrives with its whole traceback as the message, and says what it is last.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    message = lines[-1] if any("Traceback (most recent" in line for line in lines) else " ".join(lines)
    detail = f"raised {type(error).__name__}: {message[:600]}".removesuffix(": ")
    return Ending("failed", detail, place, _hint(error, session.source))


def _hint(error: BaseException, source: bytes) -> str:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    starting = any(os.path.dirname(file) == os.path.dirname(multiprocessing.__file__) for file in files)
    if starting and ("pickle" in str(error) or "local object" in str(error)):
        return _PICKLE_HINT
    spawns = multiprocessing.get_start_method(allow_none=True) != "fork" or b"spawn" in source
    died = "exited unexpectedly" in str(error) or (starting and isinstance(error, BrokenPipeError))
    return _GUARD_HINT if spawns and died and b"__main__" not in source else ""


def _follow_rank_zero(session: Session) -> None:
    """Where the script hands its training to `torch.multiprocessing.spawn`, watch the first of those processes."""
    import torch.multiprocessing

    module: Any = sys.modules["torch.multiprocessing.spawn"]
    original = module.start_processes

    @functools.wraps(original)
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **keywords: Any) -> Any:
        session.stand_down()
        return original(_Ranked(fn, session.job, nprocs), args, nprocs, *more, **keywords)

    module.start_processes = torch.multiprocessing.start_processes = start_processes


@dataclass(frozen=True)
class _Ranked:
    function: Callable[..., Any]
    job: Job
    ranks: int

    def __call__(self, rank: int, *args: Any) -> Any:
        if rank:
            return self.function(rank, *args)
        session = Session(self.job, self.ranks)
        session.start()
        session.hook_torch()
        try:
            return self.function(rank, *args)
        except Stop:
            # An orderly exit would break the others' collectives, and fill the terminal with their errors.
            sys.stdout.flush()
            self.job.put("unwound", True)
            return threading.Event().wait()
        except Exception as error:
            session.finish(_ending(error, session))
            raise
        finally:
            session.finish(None)
