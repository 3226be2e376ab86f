"""Triton as a backend: whether it works here, and going on without it where it does not."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.backends.base import DoesNotCompile, room_for, say_slower, self_check
from gpufeed.backends.fused import FusedBackend
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.passes import PassTable
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Primitive
from gpufeed.primitives.pillow_blurs import box_blur


@dataclass(frozen=True)
class TritonBackend(FusedBackend):
    name = "triton"
    most_taps = 36

    def problem(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"it runs on CUDA, or on the CPU with TRITON_INTERPRET=1, and the device is {device}"
        if (self.name, device) not in process.trials:
            process.trials[self.name, device] = _try_triton(device)
        return process.trials[self.name, device]

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        """A kernel for dtypes that the trial did not use may still fail to compile."""
        key = self.name, workspace.device
        if process.trials.get(key) is None:
            try:
                return super().run(steps, images, out, workspace)
            except DoesNotCompile as error:
                if self.required:
                    raise
                process.trials[key] = str(error)
                say_slower(self.name, str(error))
        return TorchBackend().run(steps, images, out, workspace)

    def launch(self, table: PassTable, workspace: Workspace) -> None:
        from gpufeed.backends.triton import launching

        launching.launch(table, workspace)

    def disagreement(self, workspace: Workspace) -> str | None:
        """Take a few images of different sizes through each reader and operation, on both backends."""
        sizes = np.array([[37, 45], [52, 31], [40, 40]])
        ramp = np.arange(3 * sizes.prod(axis=1).sum())
        values = (127 + 90 * np.sin(ramp / 41 + ramp % 3) + ramp * 7919 % 23).astype(np.uint8)
        images = ImageBatch.packed(devices.send(values, workspace.device), sizes, 3, True)
        for steps in _trial_programs(images.geometry):
            ours, theirs = (room_for(steps, images, workspace, False) for _ in range(2))
            FusedBackend.run(self, steps, images, ours, workspace)
            TorchBackend().run(steps, images, theirs, workspace)
            levels = float((ours.buffers[0] - theirs.buffers[0]).abs().mean()) * 255
            if not levels <= 0.5:
                names = ", ".join(type(step).__name__ for step in steps)
                return f"its pixels differ from the torch backend's by {levels:.1f} levels on this card, after {names}"
        return None


def _try_triton(device: torch.device) -> str | None:
    try:
        import triton

        from gpufeed.backends.triton import launching, variants  # noqa: F401
    except ImportError as error:
        return "Triton is not installed" if str(error.name).startswith("triton") else f"Triton is broken ({error})"
    except AttributeError as error:
        return f"this Triton is too old ({error})"
    if not devices.is_cuda(device):
        return None
    # Triton builds a module in C, so a user who installs what that needs gets a new check.
    compilers = [shutil.which(name) for name in (os.environ.get("CC", "cc"), "gcc", "clang")]
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return self_check(check_card, device, triton.__version__, variants.sources_digest(), any(compilers), has_headers)


def check_card(device: torch.device) -> str | None:
    """Why the kernels must not be used on `device`, if so. It runs in a process of its own."""
    try:
        return TritonBackend().disagreement(Workspace(device))
    except DoesNotCompile as error:
        return str(error)


def _trial_programs(batch: primitives.Geometry) -> list[list[Primitive]]:
    count, keys = len(batch), np.arange(len(batch), dtype=np.uint64)
    amounts, turn = np.linspace(0.6, 1.4, count), np.tile([[0.9, -0.3, 6.0], [0.3, 0.9, -4.0]], (count, 1, 1))
    resize = primitives.Window.resizing(batch, np.array([20, 24]), "bilinear", True)
    programs: list[list[Primitive]] = [
        [resize, primitives.Flip(keys == 1), primitives.Pad(np.full((count, 4), 2), (9,))],
        [primitives.Blend(amounts, np.arange(count)), primitives.Hue(amounts / 9), primitives.Blend(amounts, "smooth")],
        [primitives.Tone("equalize", amounts), primitives.Warp(turn, batch.sizes, "bilinear", (7,))],
        [primitives.Tone("autocontrast", amounts), primitives.Average(np.ones((count, 3, 3), bool))],
        [
            primitives.ShiftHsv(np.tile([20, 9, -9], (count, 1))),
            primitives.Warp(turn, batch.sizes, "bicubic", border="wrap"),
        ],
        [primitives.Window.resizing(batch, np.array([30, 28]), "lanczos", True), *box_blur(amounts)],
        [primitives.Noise(keys, 0.0, 0.1, True), primitives.Erase(np.tile([3, 4, 9, 8], (count, 1)), (0,), keys)],
    ]
    return [[*steps, primitives.Convert()] for steps in programs]
