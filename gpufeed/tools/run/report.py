"""The closing lines of `gpufeed run`: for each loader, what was taken over, the wait, and what would help most."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

from gpufeed.base.process import ProcessBound
from gpufeed.base.units import counted, duration
from gpufeed.errors import plain

if TYPE_CHECKING:
    from gpufeed.planning.plan import Plan
    from gpufeed.runtime.resources import LoaderResources
    from gpufeed.runtime.stats import Stats

_WORTH_HELPING, _MOST_LINES = 0.05, 20


@dataclass
class _Line:
    """A loader, or all that one place builds in turn. It keeps none of them alive."""

    place: str
    dataset: str
    loader: weakref.ref[Any]
    #: Of its loaders that are gone.
    ended: list[Stats] = field(default_factory=list)
    accelerated: tuple[str, ...] = ()
    #: For a dataset whose own code runs, only its batches show what was taken over, and so which advice holds.
    findings: Any = None
    advise: Callable[[tuple[str, ...], tuple[str, ...]], str] = lambda accelerated, blockers: ""

    def absorb(self, resources: LoaderResources) -> None:
        self.ended[:] = [sum(self.ended, resources.stats)]

    def text(self) -> str | None:
        from gpufeed.loader import DataLoader
        from gpufeed.runtime.stats import Stats

        loader = self.loader()
        stats = sum(self.ended, Stats() if loader is None else DataLoader.stats.__get__(loader))  # type: ignore[attr-defined]
        if not stats.batches:
            return None
        accelerated = self.findings.accelerated if self.findings else self.accelerated
        advice = self.advise(accelerated, tuple(self.findings.blockers) if self.findings else ())
        return (
            f"{self.place}, {self.dataset}: took over {', '.join(accelerated) or 'nothing'}; waited "
            f"{stats.wait_share:.0%} of {duration(stats.seconds)} for {counted(stats.batches, 'batch')}. "
            + (advice if stats.wait_share >= _WORTH_HELPING else "The loader is not the limit.")
        )


class Report(ProcessBound):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[_Line] = []
        #: By the id of each living loader, as a subclass need not be hashable: its place, or its line once it has run.
        self._known: dict[int, str | _Line] = {}
        self._registered = False

    def disown(self) -> None:
        self._lines, self._known, self._registered = [], {}, False

    def print_at_exit(self) -> None:
        from multiprocessing.util import Finalize

        if not self._registered:
            self._registered = True
            Finalize(None, self._print, exitpriority=0)  # unlike atexit, it also runs in forked processes

    def note_built(self, loader: Any, frame: FrameType) -> None:
        from gpufeed.tools.doctor.watch.places import Places
        from gpufeed.tools.doctor.wording import where

        # The place is the line that calls a subclass, and not one within it.
        inits = {
            getattr(inspect.unwrap(vars(cls).get("__init__", id)), "__code__", None) for cls in type(loader).__mro__
        }
        for one, _ in list(traceback.walk_stack(frame)):
            frame = one.f_back if one.f_code in inits and one.f_back else frame
        self._known[id(loader)] = where(Places(os.path.abspath(sys.argv[0])).stack(frame)[0])
        weakref.finalize(loader, self._known.pop, id(loader), None).atexit = False

    def note_pass(self, loader: Any, plan: Plan) -> None:
        line = self._known.get(id(loader))
        if line is None:
            return
        if isinstance(line, str):
            line = self._known[id(loader)] = self._line_for(loader, line)
        line.accelerated, line.findings, line.advise = plan.accelerated, plan.findings, _adviser(loader, plan)

    def _line_for(self, loader: Any, place: str) -> _Line:
        dataset = type(loader.dataset).__name__
        free = (one for one in self._lines if (one.place, one.dataset) == (place, dataset) and one.loader() is None)
        if (line := next(free, None)) is None:
            self._lines.append(line := _Line(place, dataset, weakref.ref(loader)))
        line.loader = weakref.ref(loader)
        weakref.finalize(loader, line.absorb, loader._resources).atexit = False
        self.print_at_exit()
        return line

    def _print(self) -> None:
        lines = [text for line in self._lines if (text := line.text())]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"and {counted(len(lines) - _MOST_LINES, 'more loader')}."]
        start = f"gpufeed, rank {os.environ['RANK']}: " if "RANK" in os.environ else "gpufeed: "
        text = "".join(f"{start}{plain(line)}\n" for line in lines or ["this process took no batch from a DataLoader."])
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the script may have closed its streams
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))  # in one piece, as ranks end together


def _adviser(loader: Any, plan: Plan) -> Callable[[tuple[str, ...], tuple[str, ...]], str]:
    from gpufeed.base import devices, machine

    # These are worked out now, as the plan holds the data.
    cores, reasons = machine.cores_per_rank(), plan.reasons
    workers = f"Try num_workers={cores}." if plan.in_workers and loader.num_workers < cores else ""
    idle_gpu = plan.device in (None, devices.CPU) and loader._resources.options.device is None and devices.gpus_in_use()

    def advise(accelerated: tuple[str, ...], blockers: tuple[str, ...]) -> str:
        if not accelerated or blockers:
            return " ".join([*(blockers or reasons)[:1], workers]).replace("\n", " ").strip()
        if idle_gpu:
            return "`gpufeed run --device auto` would make its batches on the GPU."
        if "decode" in accelerated and "cache" not in accelerated:
            return "If the files do not change, `gpufeed run --cache` would decode each only once."
        return workers or "It is on the fastest path. Larger batches would cost less for each sample."

    return advise
