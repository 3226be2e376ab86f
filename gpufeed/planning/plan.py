"""How a loader will run: a value that holds the parts which do the work."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gpufeed.backends.base import Backend, Decoder, PlanPart
from gpufeed.base import devices
from gpufeed.planning.store import Store
from gpufeed.recipes.recipe import Recipe


@dataclass(frozen=True)
class Refusal:
    """Why a faster path is not taken."""

    #: A whole sentence or several, for `explain()`.
    text: str
    #: The engine, backend or "disk" that is refused, and the cause alone. Either may be empty.
    part: str = ""
    cause: str = ""

    @classmethod
    def of(cls, part: str, kind: str, cause: str) -> Refusal:
        return cls(f"The {part} {kind} was not used: {cause}.", part, cause)


@dataclass(frozen=True, eq=False)
class Plan:
    """How a loader will run. `str()` explains it.

    Attributes:
        engine: `"resident"`, `"dali"`, `"torch"` or `"workers"`.
        device: Where batches arrive. None where they stay wherever the dataset puts them.
        backend: `"triton"`, `"native"` or `"torch"`: what runs the steps that DALI does not. None if there are none.
        accelerated: What gpufeed took over, from `"gather"`, `"decode"`, `"transforms"` and `"cache"`.
    """

    engine: str
    device: torch.device | None
    backend: str | None = None
    accelerated: tuple[str, ...] = ()
    #: None where the dataset runs as it is, in the stock way.
    recipe: Recipe | None = None
    #: Whether the user's code runs in torch's workers.
    in_workers: bool = False
    #: Their number. With 0, that code runs on the loop's thread.
    processes: int = 0
    #: Whether they make the recipe's whole batches, as they have a `collate_fn` to call on them.
    whole: bool = False
    #: None where there are no pictures.
    decoder: Decoder | None = None
    store: Store = field(default_factory=Store)
    backends: tuple[Backend, ...] = ()
    #: 0 means that batches are made on the loop's thread, when it asks for them.
    threads: int = 0
    #: Batches that are made at once.
    block: int = 1
    refusals: tuple[Refusal, ...] = ()
    #: For a lazy recipe: what its batches show, which grows as a pass goes on.
    findings: Any = None
    #: The explanation, as pairs of a heading and a line.
    lines: tuple[tuple[str, str], ...] = ()

    def as_found(self) -> Plan:
        """With what the `findings` show by now."""
        if self.findings is None:
            return self
        refusals = (*map(Refusal, self.findings.blockers), *self.refusals)
        return replace(self, accelerated=self.findings.accelerated, refusals=refusals, findings=None)

    @property
    def fetches(self) -> bool:
        """Whether the workers only fetch, and leave the recipe's batches to this process."""
        return self.recipe is not None and not self.whole

    @property
    def reasons(self) -> tuple[str, ...]:
        """Why a faster path was not taken."""
        return tuple(refusal.text for refusal in self.refusals)

    @property
    def working_device(self) -> torch.device:
        """Where a recipe's batches are made."""
        return devices.CPU if self.whole else devices.working_on(self.device or devices.CPU)

    @property
    def parts(self) -> tuple[PlanPart, ...]:
        return self.backends if self.decoder is None else (self.decoder, *self.backends)

    def __str__(self) -> str:
        return "\n".join(f"{heading:<10}{line}" for heading, line in self.lines)

    def __repr__(self) -> str:
        return str(self) or f"Plan({self.engine!r})"
