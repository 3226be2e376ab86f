"""Send samples from a worker: all their arrays in one block of shared memory, and the rest as one pickle."""

from __future__ import annotations

import io
import itertools
import pickle
from typing import Any

import numpy as np
import torch

from gpufeed.base import private

#: A smaller array is copied with the pickle, so that a label which is kept does not hold on to the block.
_SMALL_BYTES, _ALIGNMENT = 4096, 64


class Parcel:
    """It arrives as the value itself. Building it raises if that does not pickle."""

    def __init__(self, value: Any) -> None:
        arrays: list[np.ndarray] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _SMALL_BYTES:
                arrays.append(np.frombuffer(raw, np.uint8))
            return raw.nbytes < _SMALL_BYTES

        pickled = dumps(value, is_small)
        starts = [0, *itertools.accumulate(-(-len(array) // _ALIGNMENT) * _ALIGNMENT for array in arrays)]
        block = private.shared_bytes(starts[-1]) if arrays else None
        for array, start in zip(arrays, starts, strict=False):
            block.numpy()[start : start + len(array)] = array  # type: ignore[union-attr]
        self._parts = pickled, block, [(start, start + len(one)) for start, one in zip(starts, arrays, strict=False)]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, self._parts


def _unpacked(pickled: bytes, block: Any, spans: list[tuple[int, int]]) -> Any:
    return pickle.loads(pickled, buffers=[block.numpy()[start:end] for start, end in spans])


class _Pickler(pickle.Pickler):
    """torch would give each tensor a file descriptor of its own, or write out all the storage behind a view."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is np.ndarray and not thing.flags.forc:
            return np.ascontiguousarray(thing).__reduce_ex__(5)
        plain = type(thing) is torch.Tensor and thing.is_cpu and thing.layout == torch.strided
        if plain and not thing.requires_grad and thing.dtype != torch.bfloat16:
            return torch.from_numpy, (thing.numpy(force=True),)
        return NotImplemented


def dumps(value: Any, is_small: Any = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=is_small).dump(value)
    return file.getvalue()
