"""Run a small batch through each engine on a device, and compare it with what the CPU makes of the same images."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.base.devices import CPU
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline

ENGINES = ("resident", "dali", "torch", "workers")
#: The mean difference, in levels of 255, within which engines agree.
TOLERANCE = 1.0
# nvImageCodec takes another path from about 13 images on, and that is the one that training uses.
_IMAGES = 32
_DRAWN = T.RandomResizedCrop(96), T.RandomHorizontalFlip(), T.ColorJitter(brightness=0.3)


@dataclass(frozen=True)
class Trial:
    engine: str
    available: bool
    #: In levels of 255. None if no batch came.
    difference: float | None = None
    #: Why it is unavailable, or what went wrong.
    reason: str | None = None
    #: What ran the steps that the decoder did not.
    backend: str | None = None
    #: It ended or blocked its process, which no script can catch.
    crashed: bool = False


def try_engines(device: torch.device, engines: Sequence[str] = ENGINES, folder: str | None = None) -> Iterator[Trial]:
    """In this process, which a broken decoder can end. The images are written within `folder`."""
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as root:
        _write_images(Path(root))
        for engine in engines:
            yield _try(engine, device, Path(root))


def _try(engine: str, device: torch.device, root: Path) -> Trial:
    if engine == "dali" and (problem := dali_problem(device)):
        return Trial(engine, False, reason=problem)
    differences, backend, reason = [], None, None
    try:
        for pipeline, (expected, expected_labels) in _cases(engine, root):
            backend = DataLoader(pipeline, engine=engine, device=device).explain().backend  # type: ignore[arg-type]
            images, labels = _batch(pipeline, engine, device)
            if images.device != device or labels.device != device:
                reason = f"its batch arrives on {images.device}, not on {device}"
            elif images.shape != expected.shape or not torch.equal(labels.cpu(), expected_labels):
                reason = "its shapes or labels are not the CPU's"
            else:
                differences.append(float((images.cpu() - expected).abs().nan_to_num(1.0).mean()) * 255)
    except Exception as error:
        reason = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if reason:
        return Trial(engine, True, None, reason, backend)
    worst = max(differences)
    reason = f"its pixels differ from the CPU's by {worst:.1f} levels of 255" if worst > TOLERANCE else None
    return Trial(engine, True, worst, reason, backend)


def _cases(engine: str, root: Path) -> Iterator[tuple[Pipeline, Any]]:
    """Fixed steps with torchvision's batch, and random ones with the torch backend's. Pillow decodes for both."""
    pixels, labels = zip(*datasets.ImageFolder(root, np.array), strict=True)
    decoded = sources.Arrays({"image": {"data": np.stack(pixels), "kind": "image"}, "label": np.array(labels)})
    source = decoded if engine == "resident" else sources.ImageFolder(root)
    steps = [
        v2.Resize(112),
        v2.CenterCrop(96),
        v2.RandomHorizontalFlip(1),
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
    ]
    expected = torch.utils.data.default_collate(list(datasets.ImageFolder(root, v2.Compose(steps))))
    yield Pipeline(source, [T.Resize(112), T.CenterCrop(96), T.RandomHorizontalFlip(1)]), expected
    if engine != "workers":  # it draws from torch's generator
        with mock.patch.dict(os.environ, GPUFEED_BACKEND="torch"):
            expected = _batch(Pipeline(decoded, _DRAWN), "torch", CPU)
        yield Pipeline(source, _DRAWN), expected


def _batch(pipeline: Pipeline, engine: Any, device: torch.device) -> Any:
    with DataLoader(pipeline, batch_size=_IMAGES, engine=engine, device=device, seed=0) as loader:
        return next(iter(loader))


def _write_images(root: Path) -> None:
    """Smooth and with halved colour planes, as photographs are, and unlike each other and their mirror images."""
    rng = np.random.default_rng(0)
    for index in range(_IMAGES):
        path = root / f"class{index % 2}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8))
        coarse.resize((256, 192), Image.Resampling.BICUBIC).save(path, quality=95, subsampling="4:2:0")
