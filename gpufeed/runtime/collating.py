"""Call the user's `collate_fn` on finished samples."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.base.nested import map_tensors, tensors_in
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.recipes.fetcher import Uncollated


class Collator:
    """Calls a `collate_fn` with tensors on the device, or with copies on the host once that has failed."""

    def __init__(self, collate: Callable[[Any], Any], workers: bool) -> None:
        """`workers` says that torch would call it in workers, so it must not use up the loop's generators."""
        self._collate, self._workers = collate, workers
        self._takes_device: bool | None = None

    def __call__(self, samples: Uncollated, key: int) -> Any:
        with PrivateRandomness.seeded(key) if self._workers else contextlib.nullcontext():
            return self._collated(list(samples))

    def _collated(self, samples: list[Any]) -> Any:
        """Call the function, and remember whether it can take tensors on the device."""
        if all(tensor.is_cpu for tensor in tensors_in(samples)):
            return self._collate(samples)
        if self._takes_device is not False:
            # An attempt may change its samples before it fails.
            attempt = map_tensors((lambda tensor: tensor) if self._takes_device else torch.Tensor.clone, samples)
            with contextlib.suppress(Exception):
                batch, self._takes_device = self._collate(attempt), True
                return batch
        batch, self._takes_device = self._collate(_on_host(samples)), False
        return batch


def _on_host(samples: list[Any]) -> list[Any]:
    """Copy the samples' tensors to the host.

    All copies are queued first, so that there is one wait for the GPU and not one for each tensor.
    """
    sources = {tensor.device for tensor in tensors_in(samples)}
    # Unlike `cpu()`, `to` keeps the class of torchvision's tensors.
    copies = map_tensors(lambda tensor: tensor.to("cpu", non_blocking=devices.is_cuda(tensor.device)), samples)
    for device in sources:
        devices.drain(device)
    return copies
