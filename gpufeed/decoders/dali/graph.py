"""Build and run DALI graphs. One builder serves CUDA and the CPU. The host has drawn every number already."""

from __future__ import annotations

import atexit
import ctypes
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices, private
from gpufeed.base.process import ProcessBound, process
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali.program import GraphSpec

# DALI would reserve 16 MB on the device and 16 MB pinned for each thread. Its buffers grow if an image needs more.
_PADDING_BYTES = 2**20
_IN_PIXELS = {"axis_names": "HW", "normalized_anchor": False, "normalized_shape": False}


def decodes_regions(on_gpu: bool) -> bool:
    """nvImageCodec 0.9, which DALI 2.4 needs, is reported to crash when it decodes a region on an H100 or a B200."""
    return os.environ.get("GPUFEED_DALI_ROI_DECODING", "0" if on_gpu else "1") == "1"


def hardware_share(threads: int) -> float:
    """How much of a batch goes to the card's JPEG engines. The rest needs the host's threads for its entropy coding.

    It follows NVIDIA's own settings: 0.65 for a few threads, and 0.12 for 70.
    """
    return float(os.environ.get("GPUFEED_DALI_HW_DECODER_LOAD") or min(0.65, 9.5 / (9.5 + threads)))


def build(
    spec: GraphSpec, on_gpu: bool, device_id: int | None, capacity: int, threads: int, largest: Sequence[int]
) -> Any:
    """A DALI pipeline that has not started yet. `largest` is the likely limit of an image's height and width."""
    from nvidia.dali import Pipeline, fn, types

    if "dali" not in process.started:
        process.started["dali"] = ProcessBound()
        # Exit handlers run in reverse order, so this one comes before DALI's, which fails the batches under way.
        atexit.register(process.begin_exit)

    def fed(name: str, dtype: Any, ndim: int = 1, **options: Any) -> Any:
        return fn.external_source(name=name, dtype=dtype, ndim=ndim, **options)

    pipeline = Pipeline(capacity, threads, device_id, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        data = fed("encoded", types.UINT8, no_copy=True)
        decoding = {"output_type": types.RGB if spec.mode == "rgb" else types.GRAY, "adjust_orientation": False}
        if on_gpu:
            # Fancy upsampling is what libjpeg, and so Pillow, does with the colour planes.
            decoding |= {"device": "mixed", "jpeg_fancy_upsampling": True, "hw_decoder_load": hardware_share(threads)}
            decoding |= {"device_memory_padding": _PADDING_BYTES, "host_memory_padding": _PADDING_BYTES}
            # Growing these buffers later would wait for the whole device.
            decoding |= {"preallocate_height_hint": largest[0], "preallocate_width_hint": largest[1]}
        if spec.crops and decodes_regions(on_gpu):
            region = fed("anchor", types.INT32), fed("extent", types.INT32)
            images = fn.decoders.image_slice(data, *region, **decoding, **_IN_PIXELS)
        else:
            images = fn.decoders.image(data, **decoding)
        if spec.crops and not decodes_regions(on_gpu):
            images = fn.slice(images, fed("anchor", types.INT32), fed("extent", types.INT32), **_IN_PIXELS)
        if spec.resizes:
            interpolation, antialias = spec.resizes
            images = fn.resize(
                images,
                size=fed("size", types.FLOAT),
                roi_start=fed("start", types.FLOAT),
                roi_end=fed("end", types.FLOAT),
                interp_type=types.INTERP_LINEAR if interpolation == "bilinear" else types.INTERP_CUBIC,
                antialias=antialias,
            )
        if spec.flips_vertically:
            images = fn.flip(images, horizontal=0, vertical=fed("upside_down", types.INT32, 0))
        if spec.finish:
            dtype, mean, std, channels_last = spec.finish
            images = fn.crop_mirror_normalize(
                images,
                mirror=fed("mirror", types.INT32, 0),
                mean=list(mean),
                std=list(std),
                dtype=types.FLOAT if dtype == torch.float32 else types.FLOAT16,
                output_layout="HWC" if channels_last else "CHW",
            )
        pipeline.set_outputs(images)
    return pipeline


class Graph(ProcessBound):
    """A running pipeline, for one thread at a time."""

    def __init__(
        self, spec: GraphSpec, device: torch.device, capacity: int, threads: int, largest: Sequence[int]
    ) -> None:
        self.capacity, self.on_gpu = capacity, device.type == "cuda"
        self._dtype, self._interleaved = (spec.finish[0], spec.finish[3]) if spec.finish else (torch.uint8, True)
        self._pipeline = build(spec, self.on_gpu, device.index if self.on_gpu else None, capacity, threads, largest)
        super().__init__()
        self._pipeline.build()

    def disown(self) -> None:
        private.abandon_dali_pipeline(self._pipeline)

    def run(self, encoded: list[np.ndarray], feed: dict[str, np.ndarray], workspace: Workspace) -> ImageBatch:
        from nvidia.dali.tensors import TensorCPU, TensorListCPU

        # Given a plain list, DALI would run Python for each file.
        self._pipeline.feed_input("encoded", TensorListCPU(list(map(TensorCPU, encoded)), contiguous=False))
        for name, values in feed.items():
            self._pipeline.feed_input(name, np.ascontiguousarray(values))
        (images,) = self._pipeline.run()  # without a stream, it returns once the device has finished
        if workspace.device == devices.CPU and images.is_dense_tensor():
            # DALI's own memory, which its dynamic executor never reuses while it is referenced.
            dense = torch.from_dlpack(images.as_tensor())
            return ImageBatch.of(dense.permute(0, 3, 1, 2) if self._interleaved else dense)
        # On a GPU, freeing DALI's memory would wait for the whole device, and so stall the loop and break the capture
        # of CUDA graphs. torch could not record its streams on it either.
        shapes = np.array(images.shape(), np.int64)
        sizes, channels = (shapes[:, :2], shapes[0, 2]) if self._interleaved else (shapes[:, 1:], shapes[0, 0])
        out = ImageBatch.empty(workspace, sizes, int(channels), self._dtype, self._interleaved)
        target = ctypes.c_void_p(out.buffers[0].data_ptr())
        if self.on_gpu:  # DALI would wait for the copy with the GIL held, and torch waits without it
            images.copy_to_external(target, ctypes.c_void_p(devices.stream_handle(workspace.device)), non_blocking=True)
            devices.drain(workspace.device)
        else:
            images.copy_to_external(target)
        return out


def release_memory() -> None:
    """DALI's pools are global, and keep what dead pipelines have used."""
    from nvidia.dali import backend

    backend.ReleaseUnusedMemory()
