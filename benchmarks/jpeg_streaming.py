"""ImageNet-sized JPEGs, decoded in every epoch: random resized crop 224, flip, normalise, at batch 64."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

import imagenet
import jpeg_peers
from harness import Row, Run, main, ratio
from imagenet import ALBUMENTATIONS, BATCH, V1, V2, training
from jpeg_peers import DALI, DECODING, SPDL
from torchvision.datasets import ImageFolder

from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench.contenders import ours, stock
from gpufeed.tools.bench.timing import Contender

WORK, DEFAULT, ON_DALI = "JPEGs, training recipe", "gpufeed", "dali engine"


def default(run: Run, recipe=training) -> Contender:
    return ours(DEFAULT, imagenet.pipeline(run.photos(), recipe), run.device, BATCH, shuffle=True)


def on_dali(run: Run) -> list[Contender]:
    pipeline = imagenet.pipeline(run.photos(), training)
    return [] if dali_problem(run.device) else [ours(ON_DALI, pipeline, run.device, BATCH, shuffle=True, engine="dali")]


def against_stock(run: Run) -> Iterator[Row]:
    root = run.photos()
    swapped = ours(
        "swapped ImageFolder", ImageFolder(root, imagenet.with_v1(training)), run.device, BATCH, shuffle=True
    )
    others = imagenet.torchvision_loaders(run, root, training)
    if importlib.util.find_spec("albumentations"):
        others += stock(ALBUMENTATIONS, imagenet.AlbumentationsFolder(root), run.device, BATCH, shuffle=True)
    results = run.race([*others, default(run), *on_dali(run), swapped])
    for baseline, at_least in (V1, 2.6), (V2, 1.5), (ALBUMENTATIONS, 1.6):
        yield ratio(WORK, results, DEFAULT, baseline, at_least)
    for baseline in V1, V2:
        yield ratio(WORK, results, ON_DALI, baseline, 1.4)
    yield ratio(WORK, results, swapped.name, V1, 1.4)


def small_batches(run: Run) -> Iterator[Row]:
    root, size = run.photos(), 8
    others = stock(V1, ImageFolder(root, imagenet.with_v1(training)), run.device, size, shuffle=True)
    results = run.race([*others, ours(DEFAULT, imagenet.pipeline(root, training), run.device, size, shuffle=True)])
    yield ratio(f"{WORK}, batch {size}", results, DEFAULT, V1, 2.1)


def policy(run: Run) -> Iterator[Row]:
    results = run.race(
        [*imagenet.torchvision_loaders(run, run.photos(), imagenet.policy), default(run, imagenet.policy)]
    )
    for baseline, at_least in (V1, 2.3), (V2, None):
        yield ratio("JPEGs, with jitter, TrivialAugment and erasing", results, DEFAULT, baseline, at_least)


def against_dali(run: Run) -> Iterator[Row]:
    results = run.race([*jpeg_peers.hand_written_dali(run.photos(), run.device), *on_dali(run), default(run)])
    yield ratio(WORK, results, ON_DALI, DALI, 0.93)
    yield ratio(WORK, results, DEFAULT, DALI, 1.4)


def against_others(run: Run) -> Iterator[Row]:
    root = run.photos()
    results = run.race([*jpeg_peers.spdl(root, run.device), jpeg_peers.decoding_alone(root), default(run)])
    for other in SPDL, DECODING:
        yield ratio(WORK, results, DEFAULT, other)


if __name__ == "__main__":
    main(__doc__, against_stock, small_batches, policy, against_dali, against_others)
