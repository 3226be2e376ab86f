"""What a backend is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import self_checks
from gpufeed.base.workspace import Workspace
from gpufeed.errors import GpufeedError, warn_once
from gpufeed.io.cache_folder import Entry
from gpufeed.primitives import Convert, Primitive


class DoesNotCompile(GpufeedError):
    """A kernel cannot be compiled or loaded here, and a later attempt would fare no better."""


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
        """Write the result into `out`, which has its sizes and dtype. `images` are only read.

        `out` is packed, or is made of rectangles of packed images.
        """
        raise NotImplementedError


def room_for(steps: Sequence[Primitive], images: ImageBatch, workspace: Workspace, interleaved: bool) -> ImageBatch:
    """Room for what `steps` make of `images`."""
    batch, dtype = images.geometry, images.dtype
    for step in steps:
        batch, dtype = step.move(batch), step.dtype if isinstance(step, Convert) else dtype
    return ImageBatch.empty(workspace, batch.sizes, batch.channels, dtype, interleaved)


def self_check(check: self_checks.Check, device: torch.device, *facts: object) -> str | None:
    """`self_checks.verdict`, kept in the cache folder."""
    try:
        entry = Entry("checks", b"", "the verdicts of self-checks")
    except OSError:
        entry = None
    return self_checks.verdict(check, device, facts, entry.path if entry else None)


def say_slower(backend: str, problem: str) -> None:
    warn_once(
        f"The {backend} backend was not used: {problem}. The slower torch backend runs instead. "
        "Set GPUFEED_BACKEND=torch to silence this."
    )
