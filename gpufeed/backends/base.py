"""What a backend and a decoder are, where they work, and how several share one program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base.workspace import Workspace
from gpufeed.errors import ConfigError, warn_once
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Convert, Primitive
from gpufeed.primitives.base import flattened, leaf


@dataclass(frozen=True)
class PlanPart:
    """A part of a plan. Making one starts nothing."""

    name: ClassVar[str]

    def problem(self, device: torch.device) -> str | None:
        """Why it cannot run on `device`, if it cannot. The first call may import libraries and run a trial."""
        return None


@dataclass(frozen=True)
class Backend(PlanPart):
    """Runs primitives. Its steps are flattened, and its images are uint8 or float32, or a mask's wider numbers."""

    #: It was asked for by name, so no other may stand in for it.
    required: bool = False

    def takes(self, steps: Sequence[Primitive]) -> int:
        """How many of the leading steps it runs in one go."""
        raise NotImplementedError

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        """Write the result into `out`, which is packed, and has its sizes and dtype. `images` are only read."""
        raise NotImplementedError


@dataclass(frozen=True)
class Decoder(PlanPart):
    """Decodes pictures, and may run the leading steps as it does. `finishes` allows it to take the last one too."""

    #: What `explain()` says of it, with a place for the device.
    description: ClassVar[str]

    def takes(self, steps: Sequence[Primitive], finishes: bool) -> int:
        """How many of the leading steps it runs."""
        return 0

    def run(
        self, pictures: list[Picture], how: Decoding, steps: list[Primitive], finishes: bool, workspace: Workspace
    ) -> tuple[ImageBatch, list[Primitive]]:
        """The images on the device, and the steps that they still need."""
        raise NotImplementedError

    def close(self) -> None:
        """Free what `run` has started."""


def run_steps(
    backends: Sequence[Backend], steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace
) -> ImageBatch:
    """Give each run of steps to the first of `backends` that takes it, and return `out` with the result."""
    steps = list(flattened(steps)) or [Convert(images.dtype, scaling="none")]
    while steps:
        if len(steps) > 1 and _changes_nothing(steps[0], images):
            steps = steps[1:]
            continue
        backend, count = next(((one, count) for one in backends if (count := one.takes(steps))), (backends[0], 0))
        if not count:
            name = type(leaf(steps[0])).__name__
            raise ConfigError(f"No backend runs a {name}. Let `lower` give the primitives of gpufeed.primitives.")
        taken, steps = steps[:count], steps[count:]
        result = room_for(taken, images, workspace, interleaved=True) if steps else out
        backend.run(taken, images, result, workspace)
        images = result
    return out


def _changes_nothing(step: Primitive, images: ImageBatch) -> bool:
    return isinstance(step, Convert) and step.mean is None and step.dtype == images.dtype


def room_for(steps: Sequence[Primitive], images: ImageBatch, workspace: Workspace, interleaved: bool) -> ImageBatch:
    """Room for what `steps` make of `images`."""
    batch, dtype = images.geometry, images.dtype
    for step in steps:
        batch, dtype = step.move(batch), step.dtype if isinstance(step, Convert) else dtype
    return ImageBatch.empty(workspace, batch.sizes, batch.channels, dtype, interleaved)


def say_slower(backend: str, problem: str) -> None:
    warn_once(
        f"The {backend} backend was not used: {problem}. The slower torch backend runs instead. "
        "Set GPUFEED_BACKEND=torch to silence this."
    )
