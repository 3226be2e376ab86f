"""How a loader will run: a value that holds the parts which do the work."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from gpufeed.backends.base import Backend, PlanPart
from gpufeed.base import devices
from gpufeed.base.workspace import PIECE_BYTES
from gpufeed.decoders.base import Decoder
from gpufeed.planning.edits import Checks
from gpufeed.planning.store import Store
from gpufeed.recipes.fetcher import Fetcher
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
        """The refusal of a named part, whose `kind` is "engine" or "backend"."""
        return cls(f"The {part} {kind} was not used: {cause}.", part, cause)


@dataclass(frozen=True, eq=False)
class Plan:
    """How a loader will run. `str()` explains it.

    Attributes:
        engine: `"resident"`, `"dali"`, `"torch"` or `"workers"`.
        device: Where batches arrive. None where they stay wherever the dataset puts them.
        backend: `"triton"`, `"native"` or `"torch"`: what runs the steps that DALI does not. None if there are none.
        accelerated: What gpufeed took over, from `"gather"`, `"decode"`, `"transforms"` and `"cache"`.
        draws: `"library"` if random steps draw just as under the stock loader, `"gpufeed"` if gpufeed draws with their
            distributions, and None if there are none.
    """

    engine: str
    device: torch.device | None
    backend: str | None = None
    accelerated: tuple[str, ...] = ()
    draws: Literal["library", "gpufeed"] | None = None
    #: None only while nothing is known, as before `cache=True` has read a dataset.
    fetcher: Fetcher | None = None
    #: Whether the fetcher runs in torch's workers, and their number. With 0, it runs on the loop's thread.
    in_workers: bool = False
    processes: int = 0
    #: Whether they make whole batches, as the dataset's own code does, or as they have a `collate_fn` to call.
    whole: bool = False
    #: Each decoder gets the files that those before it leave, and each backend the steps.
    decoders: tuple[Decoder, ...] = ()
    backends: tuple[Backend, ...] = ()
    store: Store = field(default_factory=Store)
    #: The threads that work on batches. With 0, the loop's thread makes each when it asks for it.
    threads: int = 0
    #: The threads that help whichever makes a batch: to compute, and to read files.
    helpers: int = 0
    readers: int = 0
    #: Whether requests are taken before the loop asks for their batches.
    reads_ahead: bool = False
    #: What is checked when the loop asks for a batch, and whether the batch is gathered only then.
    checks: Checks = field(default_factory=Checks)
    gathers: bool = False
    #: Batches that are made at once, and the bytes of the pictures that are loaded at once.
    block: int = 1
    piece_bytes: int = PIECE_BYTES
    refusals: tuple[Refusal, ...] = ()
    #: For a dataset whose code is recorded: what its batches show, which grows as a pass goes on, and for `explain()`,
    #: the names of the steps that some samples have shown.
    findings: Any = None
    recorded_steps: tuple[str, ...] = ()
    #: The explanation, as pairs of a heading and a line.
    lines: tuple[tuple[str, str], ...] = ()

    def with_findings(self) -> Plan:
        """This plan, with `accelerated` and the refusals updated from what recorded batches have shown so far."""
        if self.findings is None:
            return self
        refusals = (*map(Refusal, self.findings.blockers), *self.refusals)
        return replace(self, accelerated=self.findings.accelerated, refusals=refusals, findings=None)

    def with_note(self, text: str, part: str = "") -> Plan:
        """This plan, with one more reason why a faster path is not taken."""
        return replace(self, refusals=(*self.refusals, Refusal(text, part)))

    @property
    def recipe(self) -> Recipe | None:
        """The fetcher, if all its columns and steps are known beforehand."""
        return self.fetcher if isinstance(self.fetcher, Recipe) else None

    @property
    def reads_a_map(self) -> bool:
        """Whether a pass reads a memory-mapped file.

        No thread may then read between passes: if the user saved that file again, the process would die of SIGBUS.
        """
        arrays = self.recipe.arrays.values() if self.recipe else ()
        return any(column.mapped and column not in self.store.uploads for column in arrays)

    @property
    def runs_into_next_epoch(self) -> bool:
        """Whether the next epoch's first batches may be begun before its pass."""
        if self.recipe is None or not self.threads or self.reads_a_map:
            return False
        if self.store.declared_constant:
            return self.recipe.same_all_pass
        # torch reads each epoch's files anew, and one can be replaced without a change of its size or time.
        return self.recipe.same_in_every_pass and self.recipe.fallback is None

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
        return (*self.decoders, *self.backends)

    def __str__(self) -> str:
        return "\n".join(f"{heading:<10}{line}" for heading, line in self.lines)

    def __repr__(self) -> str:
        return str(self) or f"Plan({self.engine!r})"
