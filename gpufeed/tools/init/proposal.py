"""What `gpufeed init` has come to, as text and as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpufeed.base.units import counted
from gpufeed.tools.init.survey import Omission

_MOST_LINES = 30


@dataclass(frozen=True)
class Proposal:
    #: Of the pipeline file.
    text: str
    source_type: str
    #: The number of samples in each split that runs.
    samples: dict[str, int]
    used: list[str]
    guessed: list[str]
    left_out: list[Omission]
    #: What the summary says if `left_out` is empty.
    otherwise: str
    #: What keeps the pipeline from running, if anything.
    problem: str | None

    @property
    def error(self) -> str | None:
        if self.problem:
            return f"the pipeline does not run yet. {self.problem}"
        serious = [omission for omission in self.left_out if omission.serious]
        return "\n".join(f"the pipeline runs, but ignores {omission}" for omission in serious[:_MOST_LINES]) or None

    def as_json(self) -> dict[str, Any]:
        found = {"type": self.source_type, "samples": self.samples, "used": self.used, "guessed": self.guessed}
        return found | {"left_out": [one._asdict() for one in self.left_out], "error": self.problem or self.error}

    def __str__(self) -> str:
        sizes = "".join(f", {name} with {counted(count, 'sample')}" for name, count in self.samples.items())
        parts = [f"a source of the type {self.source_type}{sizes}."]
        sections: dict[str, list[Any]] = {"Used": self.used, "Guessed": self.guessed or ["nothing"]}
        sections["Left out"] = self.left_out or [self.otherwise]
        for heading, lines in sections.items():
            more = [f"and {len(lines) - _MOST_LINES:,} more, which --json lists"] * (len(lines) > _MOST_LINES)
            parts.append("\n  ".join(map(str, [f"{heading}:", *lines[:_MOST_LINES], *more])))
        return "\n\n".join(parts)
