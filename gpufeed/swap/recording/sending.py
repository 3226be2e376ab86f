"""Get a batch's bytes out of a worker: the large arrays in one block, and samples as one pickle."""

from __future__ import annotations

import contextlib
import ctypes
import io
import mmap
import os
import pickle
import shutil
from typing import Any

import numpy as np
import torch

from gpufeed.base import private
from gpufeed.base.process import ProcessBound

#: A block takes shared memory only if this many times its size are free. torch needs room there too, and fails without.
_ROOM = 8


def new_block(size: int, leaves_process: bool) -> torch.Tensor | np.ndarray:
    """Room for `size` bytes. A tensor is in shared memory, and an array goes through the workers' pipe if it has to."""
    if leaves_process and not (os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < _ROOM * size):
        with contextlib.suppress(RuntimeError):  # another process has taken the room since
            return private.shared_bytes(size)
    return np.empty(size, np.uint8)


def free_pages(block: torch.Tensor, owner: ProcessBound) -> None:
    """Give a block's shared memory back without the GIL. torch would hold that meanwhile, for 30 µs an image."""
    if hasattr(mmap, "MADV_REMOVE") and not owner.inherited:  # a fork must leave it to its parent
        ctypes.CDLL(None).madvise(ctypes.c_void_p(block.data_ptr()), ctypes.c_size_t(len(block)), mmap.MADV_REMOVE)


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its values.

    torch would give each tensor a file descriptor of its own, or write out all the storage behind a view.
    """

    def reducer_override(self, thing: Any) -> Any:
        """Reduce plain tensors, and arrays with gaps, to contiguous arrays."""
        if type(thing) is np.ndarray and not thing.flags.forc:
            return np.ascontiguousarray(thing).__reduce_ex__(5)
        plain = type(thing) is torch.Tensor and thing.is_cpu and thing.layout == torch.strided and not vars(thing)
        if plain and not thing.requires_grad and thing.dtype != torch.bfloat16:
            return torch.from_numpy, (thing.numpy(force=True),)
        return NotImplemented


def dumps(value: Any) -> bytes:
    """Pickle samples, with the values of their tensors."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()
