"""Keep the engines' trials in another process, so that the doctor outlives a decoder that crashes or hangs."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from gpufeed.errors import GpufeedError
from gpufeed.tools.doctor.engines import ENGINES, Trial, try_engines
from gpufeed.tools.doctor.wording import exit_text

# A trial takes seconds, or up to a minute if it is the first to compile the kernels.
_TRIAL_SECONDS, _IMPORT_SECONDS = 90.0, 300.0


def isolated_trials(device: torch.device, engines: Sequence[str] = ENGINES) -> list[Trial]:
    """One process takes the engines in turn. After a failure, which may have spoilt the GPU's context, another does."""
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory(prefix="gpufeed-doctor-", ignore_cleanup_errors=True) as folder:
        while len(trials) < len(engines):
            trials += _until_one_fails(device, engines[len(trials) :], folder)
    return trials


def _until_one_fails(device: torch.device, engines: Sequence[str], folder: str) -> Iterator[Trial]:
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_trials, args=(sender, device, engines, folder), daemon=True)
    child.start()
    sender.close()

    def receive(seconds: float) -> Trial | str | None:
        """What the child sends next, or else what became of it."""
        try:
            return results.recv() if results.poll(seconds) else f"hung, and was stopped after {seconds:g} s"
        except (EOFError, OSError):
            child.join(seconds)
            return exit_text(child.exitcode or 0)

    try:
        if fate := receive(_IMPORT_SECONDS):
            raise GpufeedError(
                f"The process for the engines' trials {fate} before the first. Try `import torchvision`."
            )
        for engine in engines:
            trial = receive(_TRIAL_SECONDS)
            if not isinstance(trial, Trial):
                trial = Trial(engine, True, reason=f"its process {trial}", crashed=True)
            yield trial
            if trial.available and trial.reason:
                return
    finally:
        child.kill()
        child.join()
        results.close()


def _send_trials(sender: Connection, device: torch.device, engines: Sequence[str], folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the doctor ends this process
    os.dup2(2, 1)  # standard output is the report's
    sender.send(None)
    for trial in try_engines(device, engines, folder):
        sender.send(trial)
