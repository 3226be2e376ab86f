"""Run a small batch through each engine on a device, and compare it with what the CPU makes of the same images."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import datasets
from torchvision.transforms import v2

from gpufeed import sources
from gpufeed import transforms as T
from gpufeed.backends.dali.decoder import dali_problem
from gpufeed.base.devices import CPU
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline

ENGINES = ("resident", "dali", "torch", "workers")
#: The mean difference, in levels of 255, within which engines agree.
TOLERANCE = 1.0
_IMAGES = 8


@dataclass(frozen=True)
class Trial:
    engine: str
    available: bool
    #: In levels of 255. None if no batch came.
    difference: float | None = None
    #: Why it is unavailable, or what went wrong.
    reason: str | None = None


def try_engines(device: torch.device) -> list[Trial]:
    with _images() as root:
        return [_try(engine, device, root) for engine in ENGINES]


def _try(engine: str, device: torch.device, root: Path) -> Trial:
    if engine == "dali" and (problem := dali_problem(device)):
        return Trial(engine, False, reason=problem)
    differences = []
    try:
        for (images, labels), (expected, expected_labels) in _pairs(engine, device, root):
            if images.device != device or labels.device != device:
                return Trial(engine, True, reason=f"its batch arrives on {images.device}, not on {device}")
            if images.shape != expected.shape or not torch.equal(labels.cpu(), expected_labels):
                return Trial(engine, True, reason="its shapes or labels are not the CPU's")
            differences.append(float((images.cpu() - expected).abs().nan_to_num(1.0).mean()) * 255)
    except Exception as error:
        return Trial(engine, True, reason=f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    worst = max(differences)
    reason = f"its pixels differ from the CPU's by {worst:.1f} levels of 255" if worst > TOLERANCE else None
    return Trial(engine, True, worst, reason)


def _pairs(engine: str, device: torch.device, root: Path) -> Iterator[tuple[Any, Any]]:
    """Fixed steps against torchvision, and then random ones against the torch engine on the CPU."""
    source: Any = sources.ImageFolder(root)
    if engine == "resident":
        pixels, labels = zip(*datasets.ImageFolder(root, np.array), strict=True)
        source = sources.Arrays({"image": {"data": np.stack(pixels), "kind": "image"}, "label": np.array(labels)})
    steps = [
        v2.Resize(112),
        v2.CenterCrop(96),
        v2.RandomHorizontalFlip(1),
        v2.ToImage(),
        v2.ToDtype(torch.float32, True),
    ]
    reference = datasets.ImageFolder(root, v2.Compose(steps))
    fixed = Pipeline(source, [T.Resize(112), T.CenterCrop(96), T.RandomHorizontalFlip(1)])
    yield _batch(fixed, engine, device), torch.utils.data.default_collate(list(reference))
    if engine != "workers":  # it draws from torch's generator
        drawn = Pipeline(source, [T.RandomResizedCrop(96), T.RandomHorizontalFlip(), T.ColorJitter(brightness=0.3)])
        yield _batch(drawn, engine, device), _batch(drawn, "torch", CPU)


def _batch(pipeline: Pipeline, engine: Any, device: torch.device) -> Any:
    with DataLoader(pipeline, batch_size=_IMAGES, engine=engine, device=device, seed=0) as loader:
        return next(iter(loader))


@contextlib.contextmanager
def _images() -> Iterator[Path]:
    """Smooth, as photographs are, and unlike each other and their mirror images."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="gpufeed-doctor-", ignore_cleanup_errors=True) as folder:
        for index in range(_IMAGES):
            path = Path(folder, f"class{index % 2}", f"{index}.jpg")
            path.parent.mkdir(exist_ok=True)
            coarse = Image.fromarray(rng.integers(0, 256, (3, 4, 3), np.uint8))
            coarse.resize((256, 192), Image.Resampling.BICUBIC).save(path, quality=95, subsampling=0)
        yield Path(folder)
