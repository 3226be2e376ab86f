"""The `resident` engine: arrays are uploaded once, and gathered on the device."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np
import torch

from gpufeed.base import devices
from gpufeed.memory.holdings import Holdings
from gpufeed.memory.uploads import Upload, needs_upload, upload_key
from gpufeed.planning.recipe import Recipe
from gpufeed.runtime.engine import EngineExecutor, EngineFailed, Setup
from gpufeed.sources.columns import Array


class ResidentExecutor(EngineExecutor):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._uploads: dict[int, tuple[Array, torch.Tensor]] = {}

    def bind(self, recipe: Recipe, holdings: Holdings) -> set[Hashable]:
        """Data that its user can still reach is copied again: no flag of torch's proves that it is unchanged."""
        keys, uploads = super().bind(recipe, holdings), {}
        for column in recipe.columns.values():
            if isinstance(column, Array) and needs_upload(column, self.device):
                keys.add(key := upload_key(column, self.device))
                lasting = column.constant or self.setup.cache
                make = functools.partial(Upload, column, self.device, holdings.budget(self.device))
                try:
                    with torch.inference_mode(False):
                        upload = holdings.get(key, make, recipe.owner if lasting else None)
                        if not (lasting and upload.filled):
                            upload.fill()
                except (RuntimeError, MemoryError) as error:
                    if not devices.is_out_of_memory(error):
                        raise
                    raise EngineFailed(f"{self.device} ran out of memory while the data was uploaded") from None
                uploads[id(column)] = column, upload.tensor
        self._uploads = uploads
        return keys

    def close(self) -> None:
        super().close()
        self._uploads = {}

    def stored(self, column: Array) -> torch.Tensor | np.ndarray:
        return self._uploads[id(column)][1] if id(column) in self._uploads else column.readable
