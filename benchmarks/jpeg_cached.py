"""ImageNet-sized JPEGs with `cache=True` at batch 64: the later epochs, and the first."""

from __future__ import annotations

from collections.abc import Iterator

import imagenet
import jpeg_peers
from harness import Passes, Row, Run, main, ratio
from imagenet import BATCH, V1, V2

import gpufeed
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench.contenders import ours
from gpufeed.tools.bench.timing import Contender, Manner

CACHED, RESIZED = "cached", "cached after a resize to 256"


def compare(run: Run, work: str, recipe, resized_first, v1_target: float, v2_target: float | None) -> Iterator[Row]:
    """The baselines never resize first. That step only makes the cache smaller, and would slow them."""
    root = run.photos()
    recipes = {CACHED: recipe} | ({RESIZED: resized_first} if resized_first else {})
    cached = [
        ours(name, imagenet.pipeline(root, steps), run.device, BATCH, shuffle=True, cache=True)
        for name, steps in recipes.items()
    ]
    results = run.race([*imagenet.torchvision_loaders(run, root, recipe), jpeg_peers.plain_copy(run.device), *cached])
    for name in recipes:
        yield ratio(work, results, name, V1, v1_target)
        yield ratio(work, results, name, V2, v2_target)
    yield ratio(work, results, CACHED, jpeg_peers.COPY)


def training(run: Run) -> Iterator[Row]:
    return compare(run, "random resized crop, flip, normalise", imagenet.training, imagenet.resized_training, 18, 8)


def policy(run: Run) -> Iterator[Row]:
    return compare(run, "with jitter, TrivialAugment and erasing", imagenet.policy, imagenet.resized_policy, 6, None)


def validation(run: Run) -> Iterator[Row]:
    return compare(run, "resize 256, centre crop, normalise", imagenet.validation, None, 25, 25)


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
    main(__doc__, training, policy, validation, first_epoch)
