"""The measurements of on_gpu.py. Each gives one comparison, in the form of `gpufeed bench --json`."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import boxed
import imagenet
import jpeg_peers
import numpy as np
import torch
from harness import Passes, Run
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpufeed
from gpufeed import Pipeline
from gpufeed import transforms as T
from gpufeed.backends import choice
from gpufeed.backends.base import room_for
from gpufeed.backends.images import ImageBatch
from gpufeed.base.rng import Draws
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.bench.baselines.reading import stages
from gpufeed.tools.bench.baselines.torchvision_steps import sample_steps
from gpufeed.tools.bench.baselines.with_torchvision import WithTorchvision
from gpufeed.tools.bench.contenders import ours, stock, worker_counts
from gpufeed.tools.bench.findings import Comparison
from gpufeed.tools.bench.race import race
from gpufeed.tools.bench.timing import Contender
from gpufeed.tools.bench.training import CEILING, Training
from gpufeed.tools.bench.workloads import Workload
from gpufeed.transforms.base import lower_all

STOCK, ON_DEVICE = "DataLoader + torchvision", "torchvision v2 on images that lie on the device"


class Lineup:
    """Contenders on one order, which repeats the files so that every worker of the stock loader has work."""

    def __init__(self, run: Run, batch_size: int, samples: int) -> None:
        self.run, self.size, self.contenders, self.notes = run, run.size(batch_size, 2), [], []
        self._order = np.random.default_rng(0).permutation(run.size(96, 4) * self.size) % samples

    def stock(self, pipeline: Pipeline) -> None:
        dataset, arguments = stock_arguments(pipeline, self._order, WithTorchvision)
        workers = worker_counts()[-2:] if self.run.scale == 1 else [0]
        self.contenders += stock(STOCK, dataset, self.run.device, self.size, workers=workers, **arguments)

    def ours(self, name: str, pipeline: Pipeline, backend: str = "auto", **arguments: Any) -> None:
        contender = ours(name, pipeline, self.run.device, self.size, sampler=self._order, **arguments)
        self.contenders.append(
            replace(contender, build=mock.patch.dict(os.environ, GPUFEED_BACKEND=backend)(contender.build))
        )

    def each_backend(self, name: str, pipeline: Pipeline, **arguments: Any) -> None:
        """A backend is forced, so that no other can stand in for it unseen."""
        for backend in choice.candidates(self.run.device, None):
            if problem := backend.problem(self.run.device):
                self.notes.append(f"The {backend.name} backend is left out: {problem}.")
            else:
                self.ours(f"{name}, {backend.name} backend", pipeline, backend.name, engine="torch", **arguments)

    def dali(self, pipeline: Pipeline) -> None:
        if problem := dali_problem(self.run.device):
            self.notes.append(f"The dali engine is left out: {problem}.")
        else:
            self.ours("gpufeed dali", pipeline, engine="dali")

    def on_device(self, stored: list[Any], transform: Callable[[Any], Any], join: Callable[[list[Any]], Any]) -> None:
        """torchvision draws once for each call, so each sample takes a call of its own."""

        def one_pass() -> Iterator[Any]:
            yield join([transform(sample) for sample in random.choices(stored, k=self.size)])

        self.contenders.append(Contender(ON_DEVICE, lambda: Passes(1, one_pass), self.size))

    def compare(self, name: str, description: str, model: str | None = None, step: Any = None) -> dict[str, Any]:
        outcome = race(self.contenders, self.run.device, self.run.seconds, step)
        ceiling, notes = outcome.results.pop(CEILING, None), (*self.notes, *outcome.notes)
        results = tuple(outcome.results.values())
        return Comparison(name, description, True, self.size, results, notes, model, ceiling).as_json()


def _cached_images(run: Run, name: str, description: str, recipe, resized_first) -> dict[str, Any]:
    root = run.photos()
    lineup = Lineup(run, 256, len(plain := imagenet.pipeline(root, recipe)))
    lineup.stock(plain)
    folder = imagenet.ImageFolder(root, v2.Compose([v2.PILToTensor(), v2.Resize(256)]))
    stored = [folder[index][0].to(run.device) for index in range(lineup.size)]
    lineup.on_device(stored, v2.Compose(imagenet.with_v2(recipe).transforms[1:]), torch.stack)
    lineup.each_backend("gpufeed cached", imagenet.pipeline(root, resized_first), cache=True)
    return lineup.compare(name, f"kept after a resize to 256, which the stock loader skips; {description}")


def crop(run: Run) -> dict[str, Any]:
    return _cached_images(run, "crop", "resized crop, flip, normalise", imagenet.training, imagenet.resized_training)


def policy(run: Run) -> dict[str, Any]:
    description = "resized crop, flip, jitter, TrivialAugment, normalise, erase"
    return _cached_images(run, "policy", description, imagenet.policy, imagenet.resized_policy)


def detection(run: Run) -> dict[str, Any]:
    turn, blur = T.RandomRotation((90, 90), expand=True), T.GaussianBlur(5)
    moves = [T.RandomHorizontalFlip(), T.RandomVerticalFlip(), T.RandomApply([turn]), T.RandomApply([blur], p=0.3)]
    pipeline = Pipeline(boxed.example(run).dataset.source, moves)
    lineup = Lineup(run, 64, len(pipeline))
    lineup.stock(pipeline)
    images, targets = next(iter(gpufeed.DataLoader(Pipeline(pipeline.source), lineup.size, device="cpu")))
    stored = [
        {
            "image": tv_tensors.Image(v2.functional.to_dtype(image, torch.uint8, scale=True), device=run.device),
            "boxes": tv_tensors.BoundingBoxes(
                target["boxes"], format="XYXY", canvas_size=image.shape[1:], device=run.device
            ),
        }
        for image, target in zip(images, targets, strict=True)
    ]
    steps = sample_steps(pipeline._recipe, stages(pipeline._recipe)[0])
    lineup.on_device(stored, v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True)]), list)
    lineup.each_backend("gpufeed cached", pipeline, cache=True)
    return lineup.compare("detection", "flips, a quarter turn and a blur, with boxes")


def streamed(run: Run) -> dict[str, Any]:
    pipeline = imagenet.pipeline(run.photos(), imagenet.training)
    lineup = Lineup(run, 256, len(pipeline))
    lineup.stock(pipeline)
    lineup.each_backend("gpufeed, decoded on the host", pipeline)
    return lineup.compare("streamed", "decoded in every epoch; resized crop, flip, normalise")


def _against_dali(run: Run, name: str, regions: bool) -> dict[str, Any]:
    pipeline = imagenet.pipeline(run.photos(), imagenet.training)
    lineup = Lineup(run, 256, len(pipeline))
    os.environ["GPUFEED_DALI_ROI_DECODING"] = str(int(regions))
    lineup.ours("gpufeed torch", pipeline, engine="torch")
    lineup.dali(pipeline)
    lineup.contenders += jpeg_peers.hand_written_dali(run.photos(), run.device, lineup.size, regions)
    return lineup.compare(
        name, f"resized crop, flip, normalise; DALI decodes {'the crop' if regions else 'whole images'}"
    )


def dali(run: Run) -> dict[str, Any]:
    return _against_dali(run, "dali", regions=False)


def dali_regions(run: Run) -> dict[str, Any]:
    """A part of its own, as it is reported to crash on some cards."""
    return _against_dali(run, "dali_regions", regions=True)


def kernels(run: Run) -> dict[str, Any]:
    """One table of passes, launched again and again, against a copy of as many bytes as it writes."""
    lineup, backend = Lineup(run, 1024, 1), choice.candidates(run.device, None)[0]
    workspace, sizes = Workspace(run.device), np.tile([256, 341], (lineup.size, 1))
    images = ImageBatch.empty(workspace, sizes, 3, torch.uint8, interleaved=True)
    images.buffers[0].random_()
    steps, _ = lower_all(imagenet.normalised(imagenet.training, T), images.geometry, Draws(0, np.arange(len(sizes))))
    out, tables = room_for(steps, images, workspace, interleaved=False), []
    with mock.patch.object(type(backend), "launch", lambda self, table, workspace: tables.append(table)):
        backend.run(steps, images, out, workspace)
    target, source = out.buffers[0], torch.rand_like(out.buffers[0])

    def launch() -> Iterator[Any]:
        backend.launch(tables[0], workspace)
        yield target

    lineup.contenders.append(Contender(f"{backend.name} kernels", lambda: Passes(1, launch), lineup.size))
    lineup.contenders.append(Contender("a device copy", lambda: Passes(1, lambda: [target.copy_(source)]), lineup.size))
    return lineup.compare("kernels", "resized crop, flip and normalise of cached images, without the host's share")


def training(run: Run) -> dict[str, Any]:
    """In mixed precision on a GPU, as a step in float32 would hide a slow loader."""
    pipeline, model = imagenet.pipeline(run.photos(), imagenet.training), "resnet50"
    lineup = Lineup(run, 64, len(pipeline))
    lineup.stock(pipeline)
    lineup.ours("gpufeed", pipeline)
    lineup.ours("gpufeed cached", pipeline, cache=True)
    mixed = torch.autocast(run.device.type, torch.float16, enabled=run.device.type == "cuda")
    trained = mixed(Training)(model, Workload("training", "", pipeline, {"batch_size": lineup.size}), run.device)
    lineup.contenders.append(trained.ceiling)
    return lineup.compare("training", "resized crop, flip, normalise", model, mixed(trained.step))


PATHS = {path.__name__: path for path in (crop, kernels, policy, training, streamed, dali, detection, dali_regions)}
