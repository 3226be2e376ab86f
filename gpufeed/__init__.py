"""GPU-resident data loading for PyTorch, behind a drop-in DataLoader."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from gpufeed.errors import ConfigError, DataError, GpufeedError

if TYPE_CHECKING:
    from gpufeed import sources, transforms
    from gpufeed.config.load import load
    from gpufeed.loader import DataLoader
    from gpufeed.pipeline import Pipeline
    from gpufeed.tools.bench.compare import compare
    from gpufeed.tools.preview.result import preview
    from gpufeed.tools.run.patching import patch

__version__ = "0.2.0"

__all__ = [
    "ConfigError",
    "DataError",
    "DataLoader",
    "GpufeedError",
    "Pipeline",
    "compare",
    "load",
    "patch",
    "preview",
    "sources",
    "transforms",
]

# Importing torch takes seconds, which `gpufeed --help` should not pay.
_HOMES = {
    "DataLoader": "loader",
    "Pipeline": "pipeline",
    "load": "config.load",
    "compare": "tools.bench.compare",
    "patch": "tools.run.patching",
    "preview": "tools.preview.result",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        value = globals()[name] = getattr(importlib.import_module(f"gpufeed.{_HOMES[name]}"), name)
        return value
    if name in ("sources", "transforms"):
        return importlib.import_module(f"gpufeed.{name}")
    raise AttributeError(f"module 'gpufeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
