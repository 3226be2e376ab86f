"""Send each batch's plain JPEGs and PNGs through a DALI graph, with as many of their steps as it takes."""

from __future__ import annotations

import threading
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.base import DecodedImages, Decoder, Pictures, as_stored, upright
from gpufeed.decoders.dali.graph import Graph, decodes_regions, release_memory
from gpufeed.decoders.dali.program import GraphSpec, graph_takes, translate
from gpufeed.decoders.dali.trial import dali_problem, gist, try_dali
from gpufeed.errors import GpufeedError, warn
from gpufeed.io.headers import CHANNELS, FORMAT, ODD
from gpufeed.primitives import Primitive, Window

#: Requests grow at the start of a pass, and building a graph again is slow.
_LEAST_CAPACITY = 64


@dataclass(frozen=True)
class DaliDecoder(Decoder):
    """If DALI stops working in mid-pass, that is an error where it is `required`, and else is noted in `failures`."""

    required: bool
    failures: MutableMapping[str, str] = field(compare=False)
    #: Each thread that makes batches has its own graphs, so two batches overlap and one's error spares the other.
    _graphs: dict[tuple[int, GraphSpec], Graph] = field(default_factory=dict, compare=False)
    #: By thread, the name of the first file of a batch that DALI has just refused, and its error.
    _refusals: dict[int, tuple[str, str]] = field(default_factory=dict, compare=False)
    _warned: threading.Event = field(default_factory=threading.Event, compare=False)

    name = "dali"
    description = "DALI on {device} (Pillow on the host if not plain JPEG or PNG)"

    def problem(self, device: torch.device) -> str | None:
        return dali_problem(device)

    def accepts(self, pictures: Pictures) -> np.ndarray:
        self._refusals.pop(threading.get_ident(), None)
        table, how = pictures.files.table, pictures.how
        has_its_grey = how.y_plane | (table[:, CHANNELS] <= how.channels)  # DALI's grey is the Y plane
        return (table[:, FORMAT] != ODD) & has_its_grey & (self.name not in self.failures)

    def takes(self, steps: Sequence[Primitive], finishes: bool) -> int:
        return graph_takes(steps, finishes)

    def release(self) -> None:
        on_gpu = any(graph.on_gpu for graph in list(self._graphs.values()))
        self._graphs.clear()
        if on_gpu:
            release_memory()

    def run(
        self, pictures: Pictures, steps: list[Primitive], finishes: bool, workspace: Workspace
    ) -> DecodedImages | None:
        """DALI's errors name no file, so after one the whole batch is left to the host, which does."""
        taken = self.takes(steps, finishes and pictures.orientations is None)
        try:
            return DecodedImages(self._through_graph(pictures, steps[:taken], workspace), steps[taken:])
        except Exception as error:
            # A thread that is still decoding when the interpreter ends aborts the process.
            if process.exiting or devices.is_out_of_memory(error):
                raise
            self._refusals[threading.get_ident()] = pictures.name(0), gist(error)
        return None

    def others_succeeded(self, device: torch.device) -> None:
        """No file was at fault, so either DALI has stopped working, or it refuses a file that Pillow reads."""
        if (refusal := self._refusals.pop(threading.get_ident(), None)) is None:
            return
        if problem := try_dali(device):
            if self.required:
                raise GpufeedError(f"The dali engine failed: {problem}. Use engine='auto' to fall back.")
            if self.name not in self.failures:
                self.failures[self.name] = problem
                warn(f"{problem}, so the torch engine streams the data instead.")
        elif not self._warned.is_set():
            self._warned.set()
            warn(
                "DALI refused the batch that starts with {} ({}). Such batches are decoded on the host.".format(
                    *refusal
                )
            )

    def _through_graph(self, pictures: Pictures, steps: list[Primitive], workspace: Workspace) -> ImageBatch:
        """The graph sees images as they are stored, since DALI and Pillow read odd EXIF differently."""
        if process.exiting:
            raise GpufeedError("DALI has shut down, as the interpreter is exiting. Use engine='torch' this late.")
        count, window = len(pictures.sizes), steps[0] if steps and isinstance(steps[0], Window) else None
        if window is not None and pictures.orientations is not None:
            steps = [_on_stored(window, pictures.sizes, pictures.orientations)]
        spec, feed = translate(steps, pictures.how.mode, count, decodes_regions(workspace.device.type == "cuda"))
        key = threading.get_ident(), spec
        graph = self._graphs.pop(key, None)  # a graph that fails is not put back
        if graph is None or graph.capacity < count:
            capacity, largest = max(1 << (count - 1).bit_length(), _LEAST_CAPACITY), pictures.sizes.max(axis=0).tolist()
            graph = Graph(spec, workspace.device, capacity, workspace.width, largest)
        images = graph.run(pictures.files.contents(), feed, workspace)
        images = images if pictures.orientations is None else upright(images, pictures.orientations)
        self._graphs[key] = graph
        # Kernels trust these sizes, and the steps that follow were drawn for the ones in the headers.
        expected = pictures.sizes if window is None else window.crop[:, 2:]
        if not np.array_equal(images.sizes, expected) or images.channels != pictures.how.channels:
            raise ValueError("an image has another size than its header gives")
        return images


def _on_stored(window: Window, sizes: np.ndarray, orientations: np.ndarray) -> Window:
    """The window whose result, once it is upright, is this one's."""
    scaled = np.where(orientations[:, None] >= 5, window.scaled[:, ::-1], window.scaled)
    source, crop = as_stored(window.source, sizes, orientations), as_stored(window.crop, window.scaled, orientations)
    return replace(window, source=source, scaled=scaled, crop=crop)
