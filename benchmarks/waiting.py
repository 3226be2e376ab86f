"""How long a loop waits for streamed JPEGs when its own step takes 1.5 times the loader's time per batch."""

from __future__ import annotations

import time
from collections.abc import Iterator

import imagenet
from harness import Row, Run, main, speed
from imagenet import BATCH

import gpufeed
from gpufeed.backends.dali.decoder import dali_problem
from gpufeed.tools.bench.contenders import ours

AT_MOST = 0.03


def share_of_waiting(run: Run, engine: str) -> Iterator[Row]:
    pipeline = imagenet.pipeline(run.photos(), imagenet.training)
    arguments = {"shuffle": True, "seed": 0, "engine": engine}
    alone = run.race([ours(f"{engine} engine", pipeline, run.device, BATCH, **arguments)])[f"{engine} engine"]
    step_s = 1.5 * BATCH / alone.samples_per_s

    def epoch() -> float:
        """The time spent in steps."""
        stepping = 0.0
        for _ in loader:
            began = time.perf_counter()
            time.sleep(step_s)
            stepping += time.perf_counter() - began
        return stepping

    with gpufeed.DataLoader(pipeline, BATCH, device=run.device, **arguments) as loader:
        epoch()
        began, stepping = time.perf_counter(), epoch()
        while time.perf_counter() - began < 2 * run.seconds:
            stepping += epoch()
        share = 1 - stepping / (time.perf_counter() - began)
    work = f"waiting, over whole epochs of {len(loader)} batches after the first, seed 0"
    yield Row(
        work, speed(alone), f"a sleep of {step_s * 1000:.0f} ms", f"{share:.1%}", f"< {AT_MOST:.0%}", share < AT_MOST
    )


def dali(run: Run) -> Iterator[Row]:
    if problem := dali_problem(run.device):
        return iter([Row("waiting", "dali engine", "", problem, f"< {AT_MOST:.0%}", False)])
    return share_of_waiting(run, "dali")


def torch(run: Run) -> Iterator[Row]:
    return share_of_waiting(run, "torch")


if __name__ == "__main__":
    main(__doc__, dali, torch)
