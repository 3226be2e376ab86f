"""ImageNet-sized JPEGs, decoded in every epoch: random resized crop 224, flip, normalise, at batch 64."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

import imagenet
import jpeg_peers
from harness import Row, Run, main, ratio
from imagenet import ALBUMENTATIONS, BATCH, V1, V2, training
from jpeg_peers import COPY, DALI, DECODING, SPDL
from torchvision.datasets import ImageFolder

from gpufeed.backends.dali.decoder import dali_problem
from gpufeed.tools.bench.contenders import ours, stock
from gpufeed.tools.bench.timing import Contender

WORK = "JPEGs, training recipe"


def engines(run: Run) -> list[Contender]:
    pipeline = imagenet.pipeline(run.photos(), training)
    names = ["torch"] if dali_problem(run.device) else ["dali", "torch"]
    return [ours(f"{name} engine", pipeline, run.device, BATCH, shuffle=True, engine=name) for name in names]


def against_stock(run: Run) -> Iterator[Row]:
    root = run.photos()
    swapped = ours(
        "swapped ImageFolder", ImageFolder(root, imagenet.with_v1(training)), run.device, BATCH, shuffle=True
    )
    results = run.race([*imagenet.torchvision_loaders(run, root, training), *engines(run), swapped])
    for baseline in V1, V2:
        yield ratio(WORK, results, "dali engine", baseline, 1.4)
        yield ratio(WORK, results, "torch engine", baseline, 1.5)
    yield ratio(WORK, results, swapped.name, V1, 1.4)


def against_dali(run: Run) -> Iterator[Row]:
    results = run.race([*jpeg_peers.hand_written_dali(run.photos(), run.device), *engines(run)])
    yield ratio(WORK, results, "dali engine", DALI, 0.93)
    yield ratio(WORK, results, "torch engine", DALI)


def against_others(run: Run) -> Iterator[Row]:
    root, others = run.photos(), []
    if importlib.util.find_spec("albumentations"):
        others += stock(ALBUMENTATIONS, imagenet.AlbumentationsFolder(root), run.device, BATCH, shuffle=True)
    others += [*jpeg_peers.spdl(root, run.device), jpeg_peers.decoding_alone(root), jpeg_peers.plain_copy(run.device)]
    results = run.race([*others, *engines(run)])
    for other in ALBUMENTATIONS, SPDL, DECODING, COPY:
        for engine in "dali engine", "torch engine":
            yield ratio(WORK, results, engine, other)


if __name__ == "__main__":
    main(__doc__, against_stock, against_dali, against_others)
