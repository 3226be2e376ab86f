"""Training a two-layer CNN on 32×32 images at batch 128, against the ceiling of replaying one batch."""

from __future__ import annotations

import time
from collections.abc import Iterator

import torch
from harness import Row, Run, main
from small_images import cifar_pipeline
from torch import nn

import gpufeed
from gpufeed.base.devices import synchronize
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours
from gpufeed.tools.bench.timing import Contender, Runner

BATCH, STEPS_A_TURN, AT_LEAST = 128, 4, 0.9


def cnn(run: Run) -> Iterator[Row]:
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 8 * 8, generated.CLASSES))
    optimiser = torch.optim.SGD(model.to(run.device).parameters(), 1e-3)

    def step(batch) -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        optimiser.step()

    pipeline = cifar_pipeline(*generated.small_images(run.size(50_000, 4 * BATCH)))
    arguments = {"shuffle": True, "drop_last": True, "engine": "resident"}
    loader = gpufeed.DataLoader(pipeline, BATCH, device=run.device, **arguments)
    if loader.explain().threads:
        raise SystemExit("The resident engine now prefetches here, so its turns would need a `race`.")
    one = next(iter(loader))
    contenders = ours("resident", pipeline, run.device, BATCH, **arguments), Contender("replay", lambda: [one], BATCH)
    seconds, turns = {Runner(contender, run.device, step): 0.0 for contender in contenders}, 0
    for runner in seconds:
        runner.start()
        runner.take(STEPS_A_TURN, step)
    # Nothing is made ahead, so the loops can alternate far more often than a race's turns do.
    while not turns or sum(seconds.values()) < 8 * run.seconds:
        for runner in list(seconds)[:: -1 if turns % 2 else 1]:
            synchronize(run.device)
            began = time.perf_counter()
            runner.take(STEPS_A_TURN, step)
            synchronize(run.device)
            seconds[runner] += time.perf_counter() - began
        turns += 1
    loaded, replayed = (turns * STEPS_A_TURN * BATCH / taken for taken in seconds.values())
    yield Row(
        f"CNN training: pad 4, crop, flip, normalise, alternating every {STEPS_A_TURN} steps",
        f"resident engine: {loaded:,.0f}/s",
        f"one batch, replayed: {replayed:,.0f}/s",
        f"{loaded / replayed:.1%}",
        f"≥ {AT_LEAST:.0%}",
        loaded / replayed >= AT_LEAST,
    )


if __name__ == "__main__":
    main(__doc__, cnn)
