"""ImageNet-sized JPEGs with `cache=True` at batch 64: the later epochs, and the first."""

from __future__ import annotations

from collections.abc import Iterator

import imagenet
import jpeg_peers
from harness import Passes, Row, Run, main, ratio
from imagenet import BATCH, V1, V2

import gpufeed
from gpufeed.backends.dali.decoder import dali_problem
from gpufeed.tools.bench.contenders import ours
from gpufeed.tools.bench.timing import Contender, Manner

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


def first_epoch(run: Run) -> Iterator[Row]:
    """What filling the cache costs. Each pass is the first one of a new pipeline."""
    root = run.photos()

    def anew(name: str, **arguments) -> Contender:
        def build() -> gpufeed.DataLoader:
            pipeline = imagenet.pipeline(root, imagenet.resized_training)
            return gpufeed.DataLoader(pipeline, BATCH, shuffle=True, device=run.device, **arguments)

        length = len(build())
        return Contender(name, lambda: Passes(length, build), BATCH, lambda _: Manner(burst=length), baseline=False)

    for engine in ["torch"] if dali_problem(run.device) else ["dali", "torch"]:
        filling, streaming = anew(f"filling, {engine}", engine=engine, cache=True), anew("uncached", engine=engine)
        yield ratio("the first epoch", run.race([filling, streaming]), filling.name, streaming.name)


if __name__ == "__main__":
    main(__doc__, training, validation, first_epoch)
