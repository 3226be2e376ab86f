"""Which backends could run on a device, best first. The choice never depends on timing."""

from __future__ import annotations

import os

import torch

from gpufeed.backends.base import Backend
from gpufeed.backends.host_calls import HostCalls
from gpufeed.backends.torch.backend import TorchBackend
from gpufeed.base.devices import CPU
from gpufeed.errors import ConfigError, suggest, warn_once

BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (TorchBackend(),)}
_FUSED: dict[str, str] = {}


def forced_backend() -> str | None:
    """The name in GPUFEED_BACKEND."""
    name = os.environ.get("GPUFEED_BACKEND") or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ConfigError(f"GPUFEED_BACKEND cannot be {name!r}. {suggest(name, BACKENDS)}")
    return None if name == "auto" else name


def candidates(device: torch.device, forced: str | None) -> list[Backend]:
    names = [forced] if forced else [_FUSED.get(device.type), "torch"]
    return [BACKENDS[name] for name in names if name]


def with_host_calls(backend: Backend) -> tuple[Backend, ...]:
    return backend, HostCalls()


def cannot_force(backend: Backend, problem: str) -> ConfigError:
    return ConfigError(f"GPUFEED_BACKEND asks for the {backend.name} backend, but {problem}. Unset the variable.")


def say_slower(backend: str, problem: str) -> None:
    warn_once(
        f"The {backend} backend was not used: {problem}. The slower torch backend runs instead. "
        "Set GPUFEED_BACKEND=torch to silence this."
    )


def on_the_cpu() -> tuple[Backend, ...]:
    """The backends for work outside a loader, such as `pipeline[i]`."""
    forced = forced_backend()
    for backend in candidates(CPU, forced):
        if (problem := backend.problem(CPU)) is None:
            break
        if forced:
            raise cannot_force(backend, problem)
        say_slower(backend.name, problem)
    return with_host_calls(backend)
