"""Build and run DALI graphs. One builder serves CUDA and the CPU. The host has drawn every number already."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch

from gpufeed.backends.dali.program import GraphSpec
from gpufeed.backends.torch import Pixels

_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
#: Set before DALI ends its pipelines at exit, which fails the batches that are still being made ahead.
exiting = threading.Event()


def _disown() -> None:
    """Ending a pipeline joins threads that do not exist after fork, so a child must neither collect nor stop one."""
    for pipeline in _pipelines:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        pipeline._shutdown = lambda: None  # DALI calls this at exit


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


@functools.cache
def _watch_for_exit() -> None:
    """Call it after DALI is imported, as exit handlers run in reverse order."""
    atexit.register(exiting.set)


def build(shape: GraphSpec, on_gpu: bool, device_id: int | None, capacity: int, threads: int) -> Any:
    """A DALI pipeline that has not started yet."""
    from nvidia.dali import Pipeline, fn, types

    _watch_for_exit()

    def fed(name: str, dtype: Any, ndim: int = 1, **options: Any) -> Any:
        return fn.external_source(name=name, dtype=dtype, ndim=ndim, **options)

    pipeline = Pipeline(capacity, threads, device_id, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        data = fed("encoded", types.UINT8, no_copy=True)
        decoding = {"output_type": types.RGB if shape.mode == "rgb" else types.GRAY, "adjust_orientation": shape.exif}
        if on_gpu:
            # Fancy upsampling is what libjpeg, and so Pillow, does with the colour planes.
            load = float(os.environ.get("GPUFEED_DALI_HW_DECODER_LOAD", 0.65))
            decoding |= {"device": "mixed", "jpeg_fancy_upsampling": True, "hw_decoder_load": load}
        if shape.crops:
            region = fed("anchor", types.INT32), fed("extent", types.INT32)
            in_pixels = {"axis_names": "HW", "normalized_anchor": False, "normalized_shape": False}
            if os.environ.get("GPUFEED_DALI_ROI_DECODING") == "0":
                images = fn.slice(fn.decoders.image(data, **decoding), *region, **in_pixels)
            else:
                images = fn.decoders.image_slice(data, *region, **decoding, **in_pixels)
        else:
            images = fn.decoders.image(data, **decoding)
        if shape.resizes:
            interpolation, antialias = shape.resizes
            images = fn.resize(
                images,
                size=fed("size", types.FLOAT),
                roi_start=fed("start", types.FLOAT),
                roi_end=fed("end", types.FLOAT),
                interp_type=types.INTERP_LINEAR if interpolation == "bilinear" else types.INTERP_CUBIC,
                antialias=antialias,
            )
        if shape.flips_vertically:
            images = fn.flip(images, horizontal=0, vertical=fed("upside_down", types.INT32, 0))
        if shape.finish:
            dtype, mean, std, channels_last = shape.finish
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


class Graph:
    """A running pipeline, for one thread at a time."""

    def __init__(self, shape: GraphSpec, device: torch.device, capacity: int, threads: int) -> None:
        self.capacity = capacity
        self._interleaved = not shape.finish or shape.finish[3]
        self._pipeline = build(shape, device.type == "cuda", device.index, capacity, threads)
        _pipelines.add(self._pipeline)
        self._pipeline.build()

    def run(self, encoded: list[np.ndarray], feed: dict[str, np.ndarray]) -> Pixels:
        """DALI's own memory, as tensors. The dynamic executor never reuses an output that is still referenced."""
        for name, values in {"encoded": encoded, **feed}.items():
            self._pipeline.feed_input(name, values)
        # Without a stream, `run` returns once the device has finished, so any stream may read the result.
        (images,) = self._pipeline.run()
        if images.is_dense_tensor():
            return self._as_nchw(torch.from_dlpack(images.as_tensor()))
        return [self._as_nchw(torch.from_dlpack(image)[None]) for image in images]

    def _as_nchw(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2) if self._interleaved else images


def release_memory() -> None:
    """DALI's pools are global, and keep what dead pipelines have used."""
    from nvidia.dali import backend

    backend.ReleaseUnusedMemory()
