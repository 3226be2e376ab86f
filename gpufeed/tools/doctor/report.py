"""A watched run as one JSON object, and as text."""

from __future__ import annotations

import linecache
from typing import Any

from gpufeed.base.units import counted, duration
from gpufeed.tools.doctor.findings import Finding, findings
from gpufeed.tools.doctor.profile import Profile
from gpufeed.tools.doctor.record import Loop, Place
from gpufeed.tools.doctor.supervisor import Run
from gpufeed.tools.doctor.wording import where, wrap

TASK_MANAGER = (
    "Windows' Task Manager does not show CUDA load by default: switch one of its GPU graphs to Cuda, or use nvidia-smi."
)
_FEW_STEPS, _STALL_STEPS = 10, 20
_OF_THE_LOADER = ("data_wait", "loader_rebuilt")
#: Shares of the time.
_NEGLIGIBLE, _MAIN_LIMIT = 0.05, 0.5
_COMPILING_WORTH_TELLING_S = 1.0


class Report:
    def __init__(self, run: Run) -> None:
        self._run, self._profile = run, Profile(run)
        self.findings = findings(self._profile)

    @property
    def failed(self) -> bool:
        return self._run.ending.how == "failed"

    def as_json(self) -> dict[str, Any]:
        ending = self._run.ending
        return {
            "script": self._run.script,
            "ending": {"how": ending.how, "message": self._ending(), **_place(ending.place)},
            "loops": [self._loop(loop) for loop in self._profile.loops],
            "findings": [_finding(finding) for finding in self.findings],
            "compile_s": self._run.recording.compile_seconds,
            "summary": self._summary(),
            "notes": self._notes(),
        }

    def __str__(self) -> str:
        parts = [wrap(self._ending()), self._table()]
        for number, finding in enumerate(self.findings, 1):
            cost = f"{finding.cost:.0%} of the time, {'measured' if finding.measured else 'estimated'}"
            lines = [f"{number}. {finding.kind} at {where(finding.place)} ({cost})"]
            lines += [f"   > {code}"] if (code := linecache.getline(*finding.place).strip()[:110]) else []
            parts.append("\n".join([*lines, wrap(finding.evidence, "   "), wrap(f"Fix: {finding.fix}", "   ")]))
        parts += [wrap(self._summary()), "\n".join(wrap(f"Note: {note}") for note in self._notes())]
        return "\n\n".join(filter(None, parts))

    def _ending(self) -> str:
        ending, main = self._run.ending, self._profile.main
        at = f" at {where(ending.place)}" if ending.place else ""
        steps = f" after {counted(main.warm_up.count + main.later.count, 'step')}" if main else ""
        if ending.how == "failed":
            return f"The script failed{at}{steps}: it {ending.detail.removesuffix('.')}. {ending.hint}".strip()
        if ending.how == "finished":
            return f"The script ended by itself{steps}."
        cause = {"steps": "by --steps", "seconds": "by --seconds", "interrupted": "by Ctrl-C"}[ending.how]
        return f"The script was stopped {cause}{steps}{f', while {ending.detail}{at}' if ending.detail else ''}."

    def _loop(self, loop: Loop) -> dict[str, Any]:
        steps, outer = loop.steps, self._profile.outer(loop)
        wait, sync = (part / steps.seconds if steps.seconds else 0.0 for part in (steps.wait, steps.sync))
        return {
            **_place(loop.place),
            "dataset": loop.source.dataset,
            "trains": loop.training is not None,
            "inside": _place(outer.place) if outer else None,
            "steps": loop.warm_up.count + loop.later.count,
            "step_s": steps.seconds / steps.count,
            "wait_share": wait,
            "sync_share": sync,
            "rest_share": max(1 - wait - sync, 0.0),
            "gpu_utilisation": self._profile.utilisation(loop),
        }

    def _table(self) -> str:
        rows = [["loop", "", "steps", "step", "waiting for data", "host syncs", "the rest", "GPU load"]]
        for loop in self._profile.loops:
            facts = self._loop(loop)
            role = "trains" if facts["trains"] else "nested" if facts["inside"] else ""
            shares = [facts[key] for key in ("wait_share", "sync_share", "rest_share", "gpu_utilisation")]
            cells = ["-" if share is None else f"{share:.0%}" for share in shares]
            rows.append([where(loop.place), role, f"{facts['steps']:,}", duration(facts["step_s"]), *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = (
            "  ".join(f"{cell:{'<' if index < 2 else '>'}{widths[index]}}" for index, cell in enumerate(row))
            for row in rows
        )
        return "\n".join(lines) if self._profile.loops else ""

    def _summary(self) -> str:
        main = self._profile.main
        if main is None:
            if self._run.recording.loops:
                return "No loop got past its first steps, so there is nothing to judge."
            return "The script did not iterate a DataLoader, so there were no steps to time."
        ending = self._run.ending
        if ending.place and ending.stalled > max(_STALL_STEPS * self._profile.seconds / main.later.count, 1.0):
            return (
                f"No batch was taken in the last {duration(ending.stalled)}, which the figures leave out. "
                f"See what holds the script at {where(ending.place)}."
            )
        if loaders := [one for one in self.findings if one.kind in _OF_THE_LOADER and one.cost > _NEGLIGIBLE]:
            return self._about_the_loader(min(sum(finding.cost for finding in loaders), 1.0), main)
        verdict = f"The loader is not the limit: the loop waits {main.later.wait / main.later.seconds:.0%} of its time."
        if self.findings or self.failed:
            return verdict
        return f"Nothing is wrong that the doctor can see. {verdict} {TASK_MANAGER}"

    def _about_the_loader(self, cost: float, main: Loop) -> str:
        """What follows where loaders take the share `cost` of the loops' time."""
        load = self._profile.utilisation(main)
        if (first := self.findings[0].kind) not in _OF_THE_LOADER:
            return f"The loader costs time, but mend {first} first."
        # A GPU works off its queue while the host waits, and only the time in which it idles can be won.
        if load is not None and 1 - load < min(cost, _MAIN_LIMIT):
            return f"The GPU is busy {load:.0%} of the time, so a faster loader can save at most {1 - load:.0%}."
        looping, other = self._profile.seconds, self._profile.other_seconds
        overall = cost * looping / (looping + other)
        if overall >= _MAIN_LIMIT:
            return f"The loader is the main limit. It takes {overall:.0%} of the time."
        if other > (1 - cost) * looping:
            return (
                f"The script spends {duration(other)} between its loops, and {duration(looping)} in them. "
                f"A faster loader can save at most {overall:.0%}."
            )
        return f"The steps themselves take most of the time. A faster loader can save at most {overall:.0%}."

    def _notes(self) -> list[str]:
        profile, recording, how = self._profile, self._run.recording, self._run.ending.how
        notes = []
        if recording.compile_seconds >= _COMPILING_WORTH_TELLING_S:
            notes.append(
                f"gpufeed took {duration(recording.compile_seconds)} to compile and load kernels. That is no wait for "
                "data, so the figures leave it out. Later runs find the kernels on disk."
            )
        if profile.main and not profile.on_gpu:
            notes.append(
                "These steps ran on the CPU. On a GPU the arithmetic would be shorter, so waits would weigh more. "
                "Estimated costs are rules of thumb, not measurements."
            )
        if profile.main and profile.on_gpu and profile.utilisation(profile.main) is None:
            notes.append("The GPU's load was not read: the run was too short (raise --steps), or NVML does not say.")
        if how == "seconds" and not recording.loops:
            notes.append("If the script needs longer to reach its first batch, raise --seconds.")
        if profile.main and profile.main.later.count < _FEW_STEPS:
            more = f" Raise --{how}." if how in ("steps", "seconds") else ""
            notes.append(f"Only {counted(profile.main.later.count, 'step')} followed the warm-up, which is few.{more}")
        if profile.main and not profile.main.training and how in ("steps", "seconds"):
            notes.append(f"No loop was seen to train. If the training comes later, raise --{how}.")
        if recording.other_threads:
            notes.append("A loader was iterated outside the main thread, where the doctor does not watch.")
        if recording.ranks > 1:
            notes.append(f"One of {recording.ranks} ranks was watched.")
        return notes


def _place(place: Place | None) -> dict[str, Any]:
    return {"file": place.file if place else None, "line": place.line if place else None}


def _finding(finding: Finding) -> dict[str, Any]:
    facts = {name: value for name, value in vars(finding).items() if name != "place" and value is not None}
    return {"kind": finding.kind, **_place(finding.place), **facts}
