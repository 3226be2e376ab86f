"""Read a few rows of a tensor on the host. NumPy does that in half of torch's time."""

from __future__ import annotations

import types
from collections.abc import Callable

import numpy as np
import torch

#: Any other dtype is read as whole numbers of its size.
NUMPYS_TYPES = {
    getattr(torch, name): np.dtype(name).str
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex128")
}


def host_view(tensor: torch.Tensor, writable: bool = False) -> np.ndarray:
    """The tensor's memory, for as long as its `data_ptr()` stays. After `numpy()`, its user could never resize it."""
    size = tensor.itemsize
    if not tensor.numel():
        return np.empty(tensor.shape, NUMPYS_TYPES.get(tensor.dtype) or f"i{size}")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), not writable),
        "typestr": NUMPYS_TYPES.get(tensor.dtype) or f"i{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple([step * size for step in tensor.stride()]),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, tensor=tensor))


def taker(array: np.ndarray) -> Callable[[np.ndarray, int], np.ndarray]:
    """`array.take`, for the axis 0. NumPy's own would first copy all of an array that is not contiguous."""
    return array.take if array.flags.c_contiguous else lambda rows, axis: np.ascontiguousarray(array[rows])


def row_reader(data: torch.Tensor | np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives `data[rows]` as it is then, in a new and contiguous array."""
    if isinstance(data, np.ndarray):
        return lambda rows: np.ascontiguousarray(data[rows])
    data = data.detach()
    view, address, address_now = host_view(data), data.data_ptr(), data.data_ptr
    take = taker(view)
    # The memory moves with `resize_` or `share_memory_`.
    return lambda rows: (take if address_now() == address else taker(host_view(data)))(rows, 0)


def in_memory_order(data: torch.Tensor | np.ndarray) -> torch.Tensor | np.ndarray:
    """The same rows with their axes as they lie in memory, which is the quickest way to read them."""
    if isinstance(data, np.ndarray):
        return data
    return data.permute(0, *sorted(range(1, data.ndim), key=data.stride().__getitem__, reverse=True))
