"""Triton as a backend: whether it works here, and going on without it where it does not."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed import primitives
from gpufeed.backends.base import room_for, say_slower
from gpufeed.backends.fused import FusedBackend
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.passes import PassTable
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.progress import activity
from gpufeed.base.workspace import Workspace
from gpufeed.errors import GpufeedError
from gpufeed.primitives import Primitive


@dataclass(frozen=True)
class TritonBackend(FusedBackend):
    name = "triton"
    most_taps = 36

    def problem(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"it runs on CUDA, or on the CPU with TRITON_INTERPRET=1, and the device is {device}"
        with process.compiling:
            if (self.name, device) not in process.trials:
                process.trials[self.name, device] = self._try(device)
        return process.trials[self.name, device]

    def run(self, steps: Sequence[Primitive], images: ImageBatch, out: ImageBatch, workspace: Workspace) -> None:
        """A kernel for dtypes that the trial did not use may still fail to compile."""
        key = self.name, workspace.device
        if process.trials.get(key) is None:
            try:
                return super().run(steps, images, out, workspace)
            except _DoesNotCompile as error:
                if self.required:
                    raise
                process.trials[key] = str(error)
                say_slower(self.name, str(error))
        return TorchBackend().run(steps, images, out, workspace)

    def launch(self, table: PassTable, workspace: Workspace) -> None:
        from gpufeed.backends.triton import launching

        try:
            launching.launch(table, workspace)
        except Exception as error:
            if devices.is_out_of_memory(error):
                raise
            text = " ".join(str(error).split())[-200:]
            raise _DoesNotCompile(f"its kernels do not run here ({type(error).__name__}: {text})") from error

    def _try(self, device: torch.device) -> str | None:
        try:
            from gpufeed.backends.triton import launching  # noqa: F401

            if devices.is_cuda(device):
                with activity("gpufeed checks its GPU kernels"), devices.using(device), torch.inference_mode(False):
                    return self.disagreement(Workspace(device))
        except ImportError as error:
            return "Triton is not installed" if str(error.name).startswith("triton") else f"Triton is broken ({error})"
        except _DoesNotCompile as error:
            return str(error)
        except AttributeError as error:
            return f"this Triton is too old ({error})"
        return None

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


class _DoesNotCompile(GpufeedError):
    pass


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
        [primitives.Noise(keys, 0.0, 0.1, True), primitives.Erase(np.tile([3, 4, 9, 8], (count, 1)), (0,), keys)],
    ]
    return [[*steps, primitives.Convert()] for steps in programs]
