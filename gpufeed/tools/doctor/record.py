"""What is seen of a script, as plain values that pass from its process to the doctor's."""

from __future__ import annotations

import math
import os
import pickle
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

_TINY_WORK = 1_000_000


class Place(NamedTuple):
    file: str
    line: int


@dataclass(frozen=True)
class Swap:
    """What gpufeed's DataLoader does with a dataset."""

    engine: str
    reasons: tuple[str, ...] = ()
    #: Measured with no training beside it. None where nothing is taken over.
    batch_seconds: float | None = None
    #: `cache=True` is allowed for it, and not yet given.
    cacheable: bool = False
    accelerated: tuple[str, ...] = ()
    #: The torch engine was tried in place of the one that a GPU gets for image files.
    without_dali: bool = False


@dataclass(eq=False)
class LoaderSite:
    """A loader, or all the loaders that one line builds in turn."""

    place: Place
    dataset: str
    ours: bool = False
    workers: int = 0
    persistent: bool = False
    #: The script has told gpufeed to stay on the CPU.
    cpu_chosen: bool = False
    loaders: int = 0
    passes: int = 0
    #: Time spent on building loaders, and on starting and ending passes, after the first of each.
    build_seconds: float = 0.0
    restart_seconds: float = 0.0
    swap: Swap | None = None


@dataclass
class Tally:
    count: int = 0
    seconds: float = 0.0
    #: The largest amount: a wait in seconds, or a tensor in elements.
    largest: float = 0.0

    def add(self, count: int, seconds: float, largest: float) -> None:
        self.count, self.seconds, self.largest = self.count + count, self.seconds + seconds, max(self.largest, largest)

    def merge(self, other: Tally) -> None:
        self.add(other.count, other.seconds, other.largest)


class Call(NamedTuple):
    """A tensor method at one line."""

    kind: Literal["host_sync", "discarded_to"]
    place: Place
    name: str
    on_gpu: bool = False


@dataclass
class Steps:
    """One step of a loop, or the sum of many. `seconds` leaves out the loops within."""

    count: int = 0
    samples: int = 0
    seconds: float = 0.0
    waits: dict[LoaderSite, Tally] = field(default_factory=dict)
    calls: dict[Call, Tally] = field(default_factory=dict)
    #: Passes of other loops that began within a step, while this loop still had batches to come.
    nested: dict[Loop, Tally] = field(default_factory=dict)

    @property
    def wait(self) -> float:
        return sum(tally.seconds for tally in self.waits.values())

    @property
    def sync(self) -> float:
        return sum(tally.seconds for call, tally in self.calls.items() if call.kind == "host_sync")

    def absorb(self, other: Steps) -> None:
        """Take over what happened within `other`."""
        pairs: Any = (self.waits, other.waits), (self.calls, other.calls), (self.nested, other.nested)
        for mine, theirs in pairs:
            for key, tally in theirs.items():
                mine.setdefault(key, Tally()).merge(tally)


@dataclass(frozen=True)
class Training:
    """The first `backward()` of a loop, or its optimiser's step."""

    place: Place
    device: str
    parameters: int = 0
    #: It has no convolution, so each parameter is used about once for a sample.
    dense: bool = False


@dataclass(eq=False)
class Loop:
    """The steps that take their batches from one source at one line. `stack` has that line first, then its callers."""

    stack: tuple[Place, ...]
    source: LoaderSite
    batches: int = 0
    batch_size: int = 0
    training: Training | None = None
    #: The first step pays for imports, allocation and the loader's start, so it is kept apart, as is any that compiles.
    warm_up: Steps = field(default_factory=Steps)
    later: Steps = field(default_factory=Steps)
    #: The quickest full training step, without its waits. Noise only ever adds time.
    least_work: float = math.inf
    #: When its passes ran, on the clock that all processes share.
    spans: list[list[float]] = field(default_factory=list)

    @property
    def place(self) -> Place:
        return self.stack[0]

    @property
    def is_tiny(self) -> bool:
        """Its model's size alone shows that a step is all overhead."""
        model = self.training
        return model is not None and model.dense and model.parameters * self.batch_size < _TINY_WORK

    @property
    def steps(self) -> Steps:
        return self.later if self.later.count else self.warm_up


@dataclass
class Recording:
    loops: list[Loop] = field(default_factory=list)
    #: Every dropped result, in a loop or not.
    discarded: dict[Call, Tally] = field(default_factory=dict)
    gpus: int = 0
    #: The UUIDs of the GPUs on which the script has held memory.
    gpus_used: tuple[str, ...] = ()
    ranks: int = 1
    cores: int = 1
    compile_seconds: float = 0.0
    #: From the end of one pass to the start of the next, once training has begun.
    between_seconds: float = 0.0
    #: Loaders were iterated in threads other than the main one, which are not watched.
    other_threads: bool = False


@dataclass(frozen=True)
class Ending:
    how: Literal["steps", "seconds", "interrupted", "finished", "failed"]
    #: The error, or what the script was doing when it was stopped.
    detail: str = ""
    place: Place | None = None
    hint: str = ""
    #: How long it had then gone without a batch.
    stalled: float = 0.0


@dataclass(frozen=True)
class Job:
    """A script to watch, and the private folder through which the processes talk."""

    script: str
    arguments: tuple[str, ...]
    steps: int
    seconds: float
    debug: bool
    folder: Path
    doctor_pid: int

    def put(self, name: str, value: object) -> None:
        data = pickle.dumps(value)
        draft = self.folder / f"{name}.{os.getpid()}.{threading.get_ident()}"
        draft.write_bytes(data)
        os.replace(draft, self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def get(self, name: str) -> Any:
        return pickle.loads((self.folder / name).read_bytes()) if self.has(name) else None
