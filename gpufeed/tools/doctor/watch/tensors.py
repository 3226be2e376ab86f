"""Notice the tensor methods that make the host wait for a GPU, results that are dropped, and training.

Only these few methods are wrapped, so other operations run at full speed, and every step can be both timed and counted.
A TorchFunctionMode would see the same calls, but slows every operation and makes torch.compile compile anew.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpufeed.tools.doctor.record import Call, Place, Training
from gpufeed.tools.doctor.watch.loaders import Loaders
from gpufeed.tools.doctor.watch.places import Places, drops_result
from gpufeed.tools.doctor.watch.timeline import Timeline

_PRINTING = "printing a tensor"
_SYNCS = {
    "item": ".item()",
    "cpu": ".cpu()",
    "numpy": ".numpy()",
    "tolist": ".tolist()",
    "__array__": "turning a tensor into an array",
    "__float__": "float(tensor)",
    "__int__": "int(tensor)",
    "__bool__": "testing a tensor's truth",
    "__repr__": _PRINTING,
    "__format__": _PRINTING,
}
#: Their own syncs, in an optimiser or a detector, are nothing that the user can change.
_FRAMEWORKS = ("torch", "torchvision", "gpufeed")


class Tensors:
    def __init__(self, timeline: Timeline, places: Places, loaders: Loaders) -> None:
        self._timeline, self._places, self._loaders = timeline, places, loaders
        self._busy = False
        #: What `.cpu()` has returned. Without a GPU, nothing else tells that `.cpu().numpy()` is one sync.
        self._on_host: weakref.WeakSet[Any] = weakref.WeakSet()
        self._models: weakref.WeakKeyDictionary[Any, tuple[str, int, bool]] = weakref.WeakKeyDictionary()

    def install(self) -> None:
        # Lazy parameters know the methods that they allow by identity, from a list made while torch was imported.
        allowed = getattr(torch.nn.parameter.UninitializedParameter, "_allowed_methods", [])
        for method in (*_SYNCS, "to", "cuda"):
            original = getattr(torch.Tensor, method)
            setattr(torch.Tensor, method, self._wrapped(method, original))
            if original in allowed:
                allowed.append(getattr(torch.Tensor, method))
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def watched_backward(tensors: Any, *args: Any, **keywords: Any) -> None:
            loss = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
            if not torch.compiler.is_compiling() and self._loaders.watching and isinstance(loss, torch.Tensor):
                self._timeline.train(Training(self._places.stack(sys._getframe(1))[0], loss.device.type))
            backward(tensors, *args, **keywords)

        torch.autograd.backward = watched_backward  # type: ignore[assignment]
        register_optimizer_step_pre_hook(self._before_optimiser_step)

    def _wrapped(self, method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original, assigned=("__name__", "__doc__"))
        def watched(tensor: torch.Tensor, *args: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy or not self._loaders.watching or torch.jit.is_tracing():
                return original(tensor, *args, **keywords)
            self._busy, call = True, None
            try:
                with contextlib.suppress(Exception):  # a subclass may refuse any question, as lazy parameters do
                    call = self._classify(method, tensor, args, keywords, sys._getframe(1))
                began = perf_counter()
                result = original(tensor, *args, **keywords)
                if call and call.kind == "host_sync" and (storage := _storage(result)) is not None:
                    self._on_host.add(storage)
                return result
            finally:  # a dropped `.cuda()` is worth reporting even where it fails
                if call:
                    self._timeline.call(call, perf_counter() - began, _elements(tensor))
                self._busy = False

        return watched

    def _classify(self, method: str, tensor: Any, args: Any, keywords: Any, frame: FrameType) -> Call | None:
        direct = self._places.is_users(frame.f_code.co_filename)
        if not direct and frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS:
            return None
        on_gpu = not tensor.is_cpu and not tensor.is_meta
        name = _SYNCS.get(method)
        if method in ("to", "cuda"):
            if direct and drops_result(frame):
                return Call("discarded_to", Place(frame.f_code.co_filename, frame.f_lineno), f".{method}(...)")
            if method == "cuda" or not _copies_to_host(on_gpu, args, keywords, frame):
                return None
            name = '.to("cpu")'
        elif not on_gpu and method != "cpu" and _storage(tensor) in self._on_host:
            return None
        if not (direct or on_gpu or name == _PRINTING):
            return None
        assert name is not None
        return Call("host_sync", self._places.stack(frame)[0], name, on_gpu)

    def _before_optimiser_step(self, optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or not self._loaders.watching:
            return
        if optimiser not in self._models:
            weights = [weight for group in optimiser.param_groups for weight in group["params"]]
            device = next((weight.device.type for weight in weights if not weight.is_cpu), "cpu")
            dense = all(weight.ndim <= 2 for weight in weights)
            self._models[optimiser] = device, sum(map(_elements, weights)), dense
        self._timeline.train(Training(self._places.stack(sys._getframe(1))[0], *self._models[optimiser]))


def _copies_to_host(on_gpu: bool, args: Any, keywords: Any, frame: FrameType) -> bool:
    target = args[0] if args else keywords.get("device")
    if keywords.get("non_blocking") or not isinstance(target, str | torch.device) or str(target) != "cpu":
        return False
    # Without a GPU every `.to(device)` names the CPU, so only a line that spells it out counts.
    return on_gpu or _spells_out_cpu(frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=4096)
def _spells_out_cpu(file: str, line: int) -> bool:
    return bool(re.search(r"""\.to\((device=)?(torch\.device\()?["']cpu["']""", linecache.getline(file, line)))


def _storage(tensor: Any) -> Any:
    """What a tensor shares with its views and with its `detach()`."""
    try:
        return tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
    except Exception:  # sparse, lazy, or within vmap
        return None


def _elements(tensor: torch.Tensor) -> int:
    try:
        return int(tensor.numel())
    except Exception:
        return 0
