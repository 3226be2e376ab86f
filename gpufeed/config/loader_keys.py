"""The `loader` mapping of a pipeline file: the DataLoader's arguments that are plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from gpufeed.planning.options import LoaderOptions

_Positive = Annotated[int, Field(gt=0, lt=2**63)]


@dataclass(frozen=True)
class LoaderKeys(LoaderOptions):
    """The arguments of gpufeed.DataLoader. `sampler` is `balanced` for classes, or `by_length` for sound."""

    batch_size: _Positive | None = 1
    shuffle: bool = False
    sampler: Literal["balanced", "by_length"] | None = None
    drop_last: bool = False
    num_workers: Annotated[int, Field(ge=0, le=1024)] = 0
    pin_memory: bool = False
    timeout: Annotated[float, Field(ge=0)] = 0
    multiprocessing_context: Literal["fork", "forkserver", "spawn"] | None = None
    prefetch_factor: _Positive | None = None
    persistent_workers: bool = False
    in_order: bool = True
    tag = "loader"
