"""Which backends could run on a device, best first. The choice never depends on timing."""

from __future__ import annotations

import os
from dataclasses import replace

import torch

from gpufeed.backends.base import Backend, say_slower
from gpufeed.backends.host_calls import HostCalls
from gpufeed.backends.native.backend import NativeBackend
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.backends.triton.backend import TritonBackend
from gpufeed.base.devices import CPU
from gpufeed.errors import ConfigError, suggest

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (TritonBackend(), NativeBackend(), TorchBackend())}
_FUSED = {"cuda": "triton", "cpu": "native"}


def forced_backend() -> str | None:
    """The name in GPUFEED_BACKEND."""
    name = os.environ.get("GPUFEED_BACKEND") or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ConfigError(f"GPUFEED_BACKEND cannot be {name!r}. {suggest(name, BACKENDS)}")
    return None if name == "auto" else name


def candidates(device: torch.device, forced: str | None) -> list[Backend]:
    if forced:
        return [replace(BACKENDS[forced], required=True)]
    return [BACKENDS[name] for name in (_FUSED.get(device.type), "torch") if name]


def led_by(backend: Backend) -> tuple[Backend, ...]:
    """`backend`, and those that run what it does not take."""
    return backend, HostCalls(), TorchBackend()


def cannot_force(backend: Backend, problem: str) -> ConfigError:
    return ConfigError(f"GPUFEED_BACKEND asks for the {backend.name} backend, but {problem}. Unset the variable.")


def on_the_cpu() -> tuple[Backend, ...]:
    """The backends for work outside a loader, such as `pipeline[i]`."""
    forced = forced_backend()
    for backend in candidates(CPU, forced):
        if (problem := backend.problem(CPU)) is None:
            break
        if forced:
            raise cannot_force(backend, problem)
        say_slower(backend.name, problem)
    return led_by(backend)
