"""How long a loop waits for streamed JPEGs when its own step takes longer than the loader needs for a batch."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import imagenet
from harness import Row, Run, main, speed
from imagenet import BATCH

import gpufeed
from gpufeed.tools.bench.contenders import ours


def hold_the_gil(seconds: float) -> None:
    """Pure Python, which gives the interpreter away only when it is made to."""
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def share_of_waiting(run: Run, step: Callable[[float], None], times: float, at_most: float) -> Iterator[Row]:
    pipeline = imagenet.pipeline(run.photos(), imagenet.training)
    arguments = {"shuffle": True, "seed": 0}
    alone = run.race([ours("gpufeed", pipeline, run.device, BATCH, **arguments)])["gpufeed"]
    step_s = times * BATCH / alone.samples_per_s

    def epoch() -> float:
        """The time spent in steps."""
        stepping = 0.0
        for _ in loader:
            began = time.perf_counter()
            step(step_s)
            stepping += time.perf_counter() - began
        return stepping

    with gpufeed.DataLoader(pipeline, BATCH, device=run.device, **arguments) as loader:
        epoch()
        began, stepping = time.perf_counter(), epoch()
        while time.perf_counter() - began < 2 * run.seconds:
            stepping += epoch()
        share = 1 - stepping / (time.perf_counter() - began)
    work = f"waiting, over whole epochs of {len(loader)} batches after the first, seed 0"
    against = f"{step.__name__.replace('_', ' ')} for {step_s * 1000:.0f} ms"
    yield Row(work, speed(alone), against, f"{share:.1%}", f"< {at_most:.0%}", share < at_most)


def sleeping(run: Run) -> Iterator[Row]:
    return share_of_waiting(run, time.sleep, 1.5, 0.03)


def pure_python(run: Run) -> Iterator[Row]:
    return share_of_waiting(run, hold_the_gil, 3, 0.05)


if __name__ == "__main__":
    main(__doc__, sleeping, pure_python)
