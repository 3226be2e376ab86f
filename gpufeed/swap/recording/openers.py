"""With `cache`, keep what the functions that read a file return: those of OpenCV, NumPy and the sound libraries."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image

from gpufeed.swap.recording.hooks import Hook, recording_in
from gpufeed.swap.recording.images import open_image
from gpufeed.swap.recording.records import Recording

#: Each module's function gives an array, or an array or a tensor with its rate. `opencv.py` adds `cv2.imread`.
_OPENERS = {"numpy": "load", "soundfile": "read", "librosa": "load", "torchaudio": "load"}
LIBRARIES = set(_OPENERS)
_PLAIN = (bool, int, float, str, type(None), np.dtype)
#: A part that is read from one of these places is mostly drawn, and would never be asked for again.
_PLACES = {"soundfile": ("start", 1), "librosa": ("offset", None), "torchaudio": ("frame_offset", 0)}


def kept_result(library: str, recording: Recording, original: Any, path: Any, /, *given: Any, **named: Any) -> Any:
    """What `original` returns for the file at `path` and for these arguments, from the cache if that has it."""
    recording.opens, kept = True, recording.kept
    if kept is None or not isinstance(path, str | os.PathLike) or not _may_keep(library, given, named):
        return original(path, *given, **named)
    opener = f"{library} {sys.modules[library].__version__} {given} {sorted(named.items())}"
    if (found := kept.find(opener, path)) is not None:
        (dtype, shape, layout, is_tensor, rate), values = found
        array = values.view(dtype).reshape(shape, order=layout)
        samples, recording.has_kept = torch.from_numpy(array) if is_tensor else array, True
        return samples if rate is None else (samples, rate)
    stamp = kept.stamp(path)
    with recording_in(None):  # librosa calls soundfile
        result = original(path, *given, **named)
    samples, rate = result if type(result) is tuple and len(result) == 2 else (result, None)
    array = samples.numpy() if type(samples) is torch.Tensor else samples
    plain = type(array) is np.ndarray and array.dtype.kind in "biufc" and type(rate) in (int, float, type(None))
    if plain and kept.wants(array.nbytes, 0 if library == "numpy" else stamp[0] if stamp else 0):
        order: Any = "F" if np.isfortran(array) else "C"
        description = array.dtype.str, array.shape, order, array is not samples, rate
        recording.has_kept |= kept.add(opener, path, description, array.tobytes(order), stamp)
    return result


def _may_keep(library: str, given: tuple[Any, ...], named: dict[str, Any]) -> bool:
    """Whether the arguments are plain values that can be part of a key, and ask for the file from its start."""
    arguments = (*given, *named.values())
    if not all(isinstance(one, _PLAIN) or one is np.float32 or one is np.float64 for one in arguments):
        return False
    name, place = _PLACES.get(library, ("", None))
    return not (named.get(name) or (place is not None and any(given[place : place + 1])))


def hooks() -> Iterator[Hook]:
    """The hooks for `Image.open`, and for the opener of each other library that has been imported."""
    yield Hook(Image, "open", open_image)
    for library, name in _OPENERS.items():
        if (module := sys.modules.get(library)) is not None and hasattr(module, name):
            intercept: Callable[..., Any] = functools.partial(kept_result, library)
            yield Hook(module, name, intercept)
