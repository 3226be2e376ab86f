"""Send each batch's encoded pictures through a DALI graph, and finish with torch's kernels what the graph cannot."""

from __future__ import annotations

import io
import os
import threading

import numpy as np
import torch
from PIL import Image

from gpufeed.backends.dali.graph import Graph, exiting, release_memory
from gpufeed.backends.dali.program import GraphSpec, graph_takes, translate
from gpufeed.backends.torch import Pixels
from gpufeed.backends.torch.pixels import apart, together
from gpufeed.base.devices import CPU
from gpufeed.errors import warn
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Convert, Geometry, Primitive, Window
from gpufeed.runtime.engine import EngineFailed, Setup
from gpufeed.runtime.executor import Canvas
from gpufeed.runtime.torch import TorchExecutor

_verdicts: dict[tuple[int, torch.device], str | None] = {}


def dali_problem(device: torch.device, again: bool = False) -> str | None:
    """Why DALI cannot run on `device`, or None if it has just decoded and resized a small JPEG there."""
    if any(pid != os.getpid() and verdict is None for (pid, _), verdict in _verdicts.items()):
        return "DALI was started before this process was forked, and does not survive that"
    key = os.getpid(), device
    if again or key not in _verdicts:
        verdict = _try_dali(device)
        return verdict if again else _verdicts.setdefault(key, verdict)
    return _verdicts[key]


def _try_dali(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"DALI does not run on {device.type}"
    jpeg = io.BytesIO()
    Image.new("RGB", (96, 96), (200, 100, 50)).save(jpeg, "JPEG")
    window = Window.resizing(Geometry(np.array([[80, 80]]), 3, True), np.array([8, 8]), "bilinear", True)
    shape, feed = translate([window, Convert()], "rgb", True, 1)
    try:
        colour = Graph(shape, device, 1, 1).run([np.array(jpeg.getbuffer())], feed)[0].mean((1, 2)).cpu() * 255
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("nvidia")
        return "DALI is not installed" if missing else f"DALI cannot be imported ({_gist(error)})"
    except Exception as error:
        return f"DALI does not start on this machine ({_gist(error)})"
    return None if np.allclose(colour, (200, 100, 50), atol=4) else "DALI decodes a test image wrongly on this machine"


def _gist(error: Exception) -> str:
    lines = [line.strip() for line in str(error).split("C++ context")[0].splitlines() if line.strip()]
    return " ".join(lines[-2:])[:300] or type(error).__name__


class DaliExecutor(TorchExecutor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        #: Each thread that makes batches has its own graphs, so two batches overlap and one's error spares the other.
        self._graphs: dict[tuple[int, GraphSpec], Graph] = {}
        self._broken = self._warned = False

    def close(self) -> None:
        super().close()
        used, self._graphs = bool(self._graphs), {}
        if used and self.device != CPU:
            release_memory()

    def pictures(self, pictures: list[Picture], how: Decoding, steps: list[Primitive], canvas: Canvas | None) -> Pixels:
        native = [place for place, picture in enumerate(pictures) if picture.data is not None]
        if self._broken or not native:
            return super().pictures(pictures, how, steps, canvas)
        whole = len(native) == len(pictures)
        taken = graph_takes(steps, may_finish=whole and canvas is not None and not canvas.ragged)
        head, rest = steps[:taken], steps[taken:]
        try:
            images = self._run(
                [pictures[place] for place in native], how, [step.take(np.array(native)) for step in head]
            )
        except Exception as error:
            if exiting.is_set():  # a thread that is still decoding when the interpreter ends aborts the process
                raise
            failure = _gist(error)
        else:
            if not whole:
                images = self._with_others(apart(images), native, pictures, how, head)
            if not rest:
                return images if canvas is None or isinstance(images, torch.Tensor) else torch.cat(images)
            return self._finish(images, rest, canvas)
        # DALI's errors name no file. torchvision and Pillow either name the one at fault, or read it.
        result = super().pictures(pictures, how, steps, canvas)
        self._explain_failure(failure, pictures)
        return result

    def _run(self, pictures: list[Picture], how: Decoding, steps: list[Primitive]) -> Pixels:
        if exiting.is_set():
            raise EngineFailed("DALI has shut down, as the interpreter is exiting. Use engine='torch' this late.")
        shape, feed = translate(steps, how.mode, how.exif, len(pictures))
        key = threading.get_ident(), shape
        graph = self._graphs.pop(key, None)  # a graph that fails is not put back
        if graph is None or graph.capacity < len(pictures):
            graph = Graph(shape, self.device, 1 << (len(pictures) - 1).bit_length(), self.setup.threads)
        images = graph.run([np.frombuffer(picture.data, np.uint8) for picture in pictures], feed)  # type: ignore[arg-type]
        self._graphs[key] = graph
        return images

    def _with_others(
        self,
        images: list[torch.Tensor],
        native: list[int],
        pictures: list[Picture],
        how: Decoding,
        head: list[Primitive],
    ) -> list[torch.Tensor]:
        """Add the pictures that Pillow has decoded."""
        others = [place for place, picture in enumerate(pictures) if picture.data is None]
        steps = [step.take(np.array(others)) for step in head]
        made = apart(super().pictures([pictures[place] for place in others], how, steps, None))
        placed = dict(zip(native + others, images + made, strict=True))
        return [placed[place] for place in range(len(pictures))]

    def _finish(self, images: Pixels, steps: list[Primitive], canvas: Canvas | None) -> Pixels:
        def load_one(place: int) -> np.ndarray:
            return (images[place : place + 1] if isinstance(images, torch.Tensor) else images[place]).numpy()

        if isinstance(images, torch.Tensor):
            load, volumes = images.__getitem__, np.full(len(images), images[0].numel())
            return self.compute(load, volumes, steps, canvas, load_one=load_one)
        volumes = np.array([image.numel() for image in images])
        return self.compute(lambda part: together(images[part]), volumes, steps, canvas, load_one=load_one)

    def _explain_failure(self, failure: str, pictures: list[Picture]) -> None:
        if problem := dali_problem(self.device, again=True):
            self.setup.give_up(problem)
            self._broken = True
        elif not self._warned:
            self._warned = True
            warn(
                f"DALI refused the batch that starts with {pictures[0].name} ({failure}). "
                "Such batches are decoded by torchvision and Pillow instead."
            )
