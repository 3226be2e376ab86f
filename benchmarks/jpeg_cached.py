"""ImageNet-sized JPEGs with `cache=True` at batch 64, from the second epoch on."""

from __future__ import annotations

from collections.abc import Iterator

import imagenet
import jpeg_peers
from harness import Row, Run, main, ratio
from imagenet import BATCH, V1, V2

from gpufeed.bench.contenders import ours

CACHED = "cached"


def compare(run: Run, work: str, cached_recipe, stock_recipe, at_least: float) -> Iterator[Row]:
    root = run.photos()
    cached = ours(CACHED, imagenet.pipeline(root, cached_recipe), run.device, BATCH, shuffle=True, cache=True)
    results = run.race(
        [*imagenet.torchvision_loaders(run, root, stock_recipe), jpeg_peers.plain_copy(run.device), cached]
    )
    yield ratio(work, results, CACHED, V1, at_least)
    yield ratio(work, results, CACHED, V2, at_least)
    yield ratio(work, results, CACHED, jpeg_peers.COPY)


def training(run: Run) -> Iterator[Row]:
    work = "resize 256 (not in the baseline), random resized crop, flip, normalise"
    return compare(run, work, imagenet.resized_training, imagenet.training, 8)


def validation(run: Run) -> Iterator[Row]:
    return compare(run, "resize 256, centre crop, normalise", imagenet.validation, imagenet.validation, 25)


if __name__ == "__main__":
    main(__doc__, training, validation)
