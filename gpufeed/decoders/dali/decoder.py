"""Send each batch's encoded pictures through a DALI graph, with as many of their steps as it takes."""

from __future__ import annotations

import io
import threading
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image

from gpufeed.backends.base import Decoder
from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali.graph import Graph, release_memory
from gpufeed.decoders.dali.program import GraphSpec, graph_takes, translate
from gpufeed.decoders.host import HostDecoder
from gpufeed.errors import GpufeedError, UnreadableSamples, warn
from gpufeed.io.pictures import Decoding, Picture
from gpufeed.primitives import Branch, Convert, Geometry, Primitive, Window


def dali_problem(device: torch.device) -> str | None:
    """Why DALI cannot run on `device`, or None if it has decoded and resized a small JPEG there."""
    if "dali" in process.started and process.started["dali"].inherited:
        return "DALI was started before this process was forked, and does not survive that"
    if ("dali", device) not in process.trials:
        process.trials["dali", device] = _try_dali(device)
    return process.trials["dali", device]


def _try_dali(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"DALI does not run on {device.type}"
    jpeg = io.BytesIO()
    Image.new("RGB", (96, 96), (200, 100, 50)).save(jpeg, "JPEG")
    window = Window.resizing(Geometry(np.array([[80, 80]]), 3, True), np.array([8, 8]), "bilinear", True)
    spec, feed = translate([window, Convert()], "rgb", True, 1)
    try:
        images = Graph(spec, device, 1, 1).run([np.array(jpeg.getbuffer())], feed, Workspace(device))
        colour = images.tensor()[0].mean((1, 2)).cpu() * 255
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("nvidia")
        return "DALI is not installed" if missing else f"DALI cannot be imported ({_gist(error)})"
    except Exception as error:
        return f"DALI does not start on this machine ({_gist(error)})"
    return None if np.allclose(colour, (200, 100, 50), atol=4) else "DALI decodes a test image wrongly on this machine"


def _gist(error: Exception) -> str:
    lines = [line.strip() for line in str(error).split("C++ context")[0].splitlines() if line.strip()]
    return " ".join(lines[-2:])[:300] or type(error).__name__


@dataclass(frozen=True)
class DaliDecoder(Decoder):
    """If DALI stops working in mid-pass, that is an error where it is `required`, and else is noted in `failures`."""

    required: bool
    failures: MutableMapping[str, str] = field(compare=False)
    #: Each thread that makes batches has its own graphs, so two batches overlap and one's error spares the other.
    _graphs: dict[tuple[int, GraphSpec], Graph] = field(default_factory=dict, compare=False)
    _refused: list[str] = field(default_factory=list, compare=False)

    name = "dali"
    description = "DALI on {device} (Pillow on the host if not plain JPEG or PNG)"

    def problem(self, device: torch.device) -> str | None:
        return dali_problem(device)

    def takes(self, steps: Sequence[Primitive], finishes: bool) -> int:
        return graph_takes(steps, finishes)

    def close(self) -> None:
        on_gpu = any(graph.on_gpu for graph in list(self._graphs.values()))
        self._graphs.clear()
        if on_gpu:
            release_memory()

    def run(
        self, pictures: list[Picture], how: Decoding, steps: list[Primitive], finishes: bool, workspace: Workspace
    ) -> tuple[ImageBatch, list[Primitive]]:
        encoded = np.array([picture.data is not None for picture in pictures])
        if self.name in self.failures or not encoded.any():
            return HostDecoder().run(pictures, how, steps, finishes, workspace)
        ours, others = np.flatnonzero(encoded), np.flatnonzero(~encoded)
        taken = self.takes(steps, finishes and not len(others))
        try:
            head = [step.take(ours) for step in steps[:taken]] if len(others) else steps[:taken]
            images = self._through_graph([pictures[place] for place in ours], how, head, workspace)
        except Exception as error:
            # A thread that is still decoding when the interpreter ends aborts the process.
            if process.exiting or devices.is_out_of_memory(error):
                raise
            failure = _gist(error)
        else:
            if not len(others):
                return images, steps[taken:]
            try:  # Pillow has decoded these, so they still need what the graph did to the others
                decoded, _ = HostDecoder().run([pictures[place] for place in others], how, [], False, workspace)
            except UnreadableSamples as error:
                raise error.among(others.tolist()) from None
            behind = Branch(~encoded, tuple(step.take(others) for step in steps[:taken]))
            return ImageBatch.merged([(ours, images), (others, decoded)]), [behind, *steps[taken:]]
        # DALI's errors name no file. The host's decoders either name the one at fault, or read it.
        result = HostDecoder().run(pictures, how, steps, finishes, workspace)
        self._explain_failure(failure, pictures[0].name, workspace.device)
        return result

    def _through_graph(
        self, pictures: list[Picture], how: Decoding, steps: list[Primitive], workspace: Workspace
    ) -> ImageBatch:
        if process.exiting:
            raise GpufeedError("DALI has shut down, as the interpreter is exiting. Use engine='torch' this late.")
        spec, feed = translate(steps, how.mode, how.exif, len(pictures))
        key = threading.get_ident(), spec
        graph = self._graphs.pop(key, None)  # a graph that fails is not put back
        if graph is None or graph.capacity < len(pictures):
            capacity = 1 << (len(pictures) - 1).bit_length()
            graph = Graph(spec, workspace.device, capacity, workspace.width)
        images = graph.run([np.frombuffer(picture.data, np.uint8) for picture in pictures], feed, workspace)  # type: ignore[arg-type]
        self._graphs[key] = graph
        # Kernels trust these sizes, and the steps that follow were drawn for the ones in the headers.
        expected = Geometry(np.array([(picture.height, picture.width) for picture in pictures]), how.channels, True)
        expected = steps[0].move(expected) if steps else expected
        if not np.array_equal(images.sizes, expected.sizes) or images.channels != expected.channels:
            raise ValueError("an image has another size than its header gives")
        return images

    def _explain_failure(self, failure: str, first: str, device: torch.device) -> None:
        if problem := _try_dali(device):
            if self.required:
                raise GpufeedError(f"The dali engine failed: {problem}. Use engine='auto' to fall back.")
            if self.name not in self.failures:
                self.failures[self.name] = problem
                warn(f"{problem}, so the torch engine streams the data instead.")
        elif not self._refused:
            self._refused.append(first)
            warn(f"DALI refused the batch that starts with {first} ({failure}). Such batches are decoded on the host.")
