"""The arguments that gpufeed's DataLoader adds to torch's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, WithJsonSchema

from gpufeed.base.spec import Spec, no_flag

Engine = Literal["auto", "resident", "dali", "torch", "workers"]
Cache = bool | Literal["disk"]


@dataclass(frozen=True)
class LoaderOptions(Spec):
    """The checked values of those arguments. The DataLoader's docstring describes each."""

    device: Annotated[Any, WithJsonSchema({"type": ["string", "integer", "null"]})] = None
    engine: Engine = "auto"
    seed: Annotated[int, BeforeValidator(no_flag)] | None = None
    cache: Cache = False
    memory_budget: Annotated[ByteSize, BeforeValidator(no_flag)] | None = None
    on_error: Literal["raise", "skip", "replace"] = "raise"
    shard: Literal["even", "exact", "fixed"] | None = None
    tag = "loader"
