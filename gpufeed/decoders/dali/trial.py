"""Find out whether DALI works on a device, by decoding a small JPEG there."""

from __future__ import annotations

import importlib.metadata
import io

import numpy as np
import torch
from PIL import Image

from gpufeed.backends.base import self_check
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.self_checks import is_passing
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali.graph import Graph, decodes_regions
from gpufeed.decoders.dali.program import translate
from gpufeed.primitives import Convert, Geometry, Window


def dali_problem(device: torch.device) -> str | None:
    """Why DALI cannot run on `device`, or None if it can. It is tried once."""
    if "dali" in process.started and process.started["dali"].inherited:
        return "DALI was started before this process was forked, and does not survive that"
    if ("dali", device) not in process.trials:
        process.trials["dali", device] = _try_in_a_subprocess(device) if devices.is_cuda(device) else try_dali(device)
    return process.trials["dali", device]


def _try_in_a_subprocess(device: torch.device) -> str | None:
    """Try it in another process, as DALI can crash on a card, and keep the verdict for NVIDIA's installed packages."""
    packages = sorted(
        (package.name, package.version)
        for package in importlib.metadata.distributions()
        if str(package.name).startswith("nvidia")
    )
    if not any("dali" in name for name, _ in packages):
        return "DALI is not installed"
    return self_check(try_dali, device, packages, decodes_regions(on_gpu=True))


def try_dali(device: torch.device) -> str | None:
    """As `dali_problem`, tried now and in this process. A lack of memory is raised, as it is no verdict."""
    if device.type not in ("cpu", "cuda"):
        return f"DALI does not run on {device.type}"
    jpeg = io.BytesIO()
    Image.new("RGB", (96, 96), (200, 100, 50)).save(jpeg, "JPEG")
    window = Window.resizing(Geometry(np.array([[80, 80]]), 3, True), np.array([8, 8]), "bilinear", True)
    spec, feed = translate([window, Convert()], "rgb", 1, decodes_regions(device.type == "cuda"))
    try:
        images = Graph(spec, device, 1, 1, (96, 96)).run([np.array(jpeg.getbuffer())], feed, Workspace(device))
        colour = images.tensor()[0].mean((1, 2)).cpu() * 255
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("nvidia")
        return "DALI is not installed" if missing else f"DALI cannot be imported ({gist(error)})"
    except Exception as error:
        if is_passing(error):
            raise
        return f"DALI does not start on this machine ({gist(error)})"
    return None if np.allclose(colour, (200, 100, 50), atol=4) else "DALI decodes a test image wrongly on this machine"


def gist(error: Exception) -> str:
    """The part of one of DALI's long messages that gives the cause."""
    lines = [line.strip() for line in str(error).split("C++ context")[0].splitlines() if line.strip()]
    return " ".join(lines[-2:])[:300] or type(error).__name__
