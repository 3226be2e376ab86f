"""Compile each variant of a Triton kernel at its first launch, and from then on launch it directly."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
import xxhash

from gpufeed.backends.base import DoesNotCompile
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.self_checks import is_passing
from gpufeed.base.turns import COMPILING, compiling_alone, turn_to_make

#: No kernel takes this long, so a process that keeps its turn longer has been suspended.
_PATIENCE_S = 120


class Variants:
    """One kernel, for any devices and `constexpr` arguments. Any number of threads may launch it at once."""

    def __init__(self, kernel: Any, options: dict[str, Any]) -> None:
        self._kernel, self._options = kernel, options
        self._compiled: dict[tuple[torch.device, tuple[Any, ...]], Any] = {}

    def launch(
        self, device: torch.device, grid: tuple[int, int, int], given: tuple[Any, ...], fixed: tuple[Any, ...]
    ) -> None:
        """`fixed` are the `constexpr` arguments, which come last.

        Triton must find no reason for another variant in those `given`: its tensors start at multiples of 16 bytes,
        and the kernel names its numbers in `do_not_specialize`.
        """
        if (compiled := self._compiled.get((device, fixed))) is not None:
            compiled[grid](*given, *fixed)
        elif isinstance(self._kernel, triton.JITFunction):
            mark = self._mark(device, fixed)
            with compiling_alone(), turn_to_make(mark, COMPILING, _PATIENCE_S):
                self._compiled[device, fixed] = self._through_triton(grid, (*given, *fixed))
                with contextlib.suppress(OSError):
                    mark.touch()
        else:  # the interpreter, which keeps its state in globals
            with process.compiling, np.errstate(all="ignore"):
                self._through_triton(grid, (*given, *fixed))

    def _through_triton(self, grid: tuple[int, int, int], arguments: tuple[Any, ...]) -> Any:
        try:
            return self._kernel[grid](*arguments, **self._options)
        except Exception as error:
            if is_passing(error):
                raise
            text = " ".join(str(error).split())[-200:]
            raise DoesNotCompile(f"its kernels do not run here ({type(error).__name__}: {text})") from error

    def _mark(self, device: torch.device, fixed: tuple[Any, ...]) -> Path:
        """An empty file in Triton's cache, which says that the variant is there too. Triton cannot be asked."""
        key = repr((triton.__version__, devices.identity(device), sources_digest(), self._kernel.__name__, fixed))
        return Path(triton.knobs.cache.dir, "gpufeed", xxhash.xxh3_64_hexdigest(key.encode()))


def sources_digest() -> str:
    """It changes with the kernels' code."""
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
