"""What the host spends on a batch of 256 cached images of different sizes, on `triton` with the launches stubbed.

It bounds what any GPU can be given. No kernel runs, so it needs no GPU and says nothing of one's speed.
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import boxed
import imagenet
import numpy as np
from harness import Row, Run, main

import gpufeed
from gpufeed.runtime.batch import BatchMaker

BATCH = 256


def jitter_first(library):
    crop, flip, jitter, *rest = imagenet.policy(library)
    return [library.Resize(256), jitter, crop, flip, *rest]


def host_time(run: Run, work: str, pipeline: gpufeed.Pipeline, at_most_ms: float) -> Iterator[Row]:
    """The CPU time of the thread that makes a batch, one batch at a time."""
    arguments = {"device": "cpu", "engine": "torch", "cache": True, "seed": 0}
    list(filling := gpufeed.DataLoader(pipeline, BATCH, **arguments))
    calls, times, batches = [], [], BatchMaker.stages
    with mock.patch.dict(os.environ, GPUFEED_BACKEND="triton", TRITON_INTERPRET="1"):
        from gpufeed.backends.triton import kernels

        with mock.patch.object(type(kernels.run_passes), "run", lambda *given, **named: None):
            with mock.patch.object(BatchMaker, "stages", lambda *given: calls.append(given) or batches(*given)):
                order = np.random.default_rng(0).integers(len(pipeline), size=16 * BATCH)
                loader = gpufeed.DataLoader(pipeline, BATCH, sampler=order, **arguments)
                for _ in loader:
                    pass
            while sum(times) < run.seconds:
                for given in calls:
                    began = time.thread_time()
                    batches(*given)
                    times.append(time.thread_time() - began)
        measured = f"{loader.explain().backend}, launches stubbed"
    filling.close()
    taken = 1000 * statistics.median(times)
    yield Row(work, measured, "", f"{taken:.2f} ms", f"≤ {at_most_ms:g} ms", taken <= at_most_ms)


def crop(run: Run) -> Iterator[Row]:
    return host_time(
        run, "resized crop, flip, normalise", imagenet.pipeline(run.photos(), imagenet.resized_training), 1.5
    )


def policy(run: Run) -> Iterator[Row]:
    for place, recipe in ("after", imagenet.resized_policy), ("before", jitter_first):
        work = f"jitter {place} the crop, TrivialAugment and erasing"
        yield from host_time(run, work, imagenet.pipeline(run.photos(), recipe), 4)


def detection(run: Run) -> Iterator[Row]:
    return host_time(run, "pipelines/detection_csv.yaml", boxed.example(run).dataset, 15)


if __name__ == "__main__":
    main(__doc__, crop, policy, detection)
