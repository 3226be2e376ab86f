"""A run's loops, weighed against each other and set beside the GPU's readings."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import cached_property

from gpufeed.tools.doctor.record import Loop
from gpufeed.tools.doctor.supervisor import Run

# The driver averages over up to a second, so fewer readings may show what came before the loop.
_FEWEST_READINGS = 5


@dataclass(frozen=True)
class Profile:
    run: Run

    @cached_property
    def loops(self) -> list[Loop]:
        """Those that have finished a step, in the order in which they began."""
        return [loop for loop in self.run.recording.loops if loop.steps.count]

    @cached_property
    def judged(self) -> list[Loop]:
        """Those with steps after the warm-up, less what ran only before the training, such as a pass for the mean."""
        timed = [loop for loop in self.loops if loop.later.count]
        start = min((loop.spans[0][0] for loop in timed if loop.training), default=0.0)
        nested = {inner for loop in timed for inner in loop.later.nested}
        return [loop for loop in timed if loop.spans[-1][1] > start or loop in nested]

    @cached_property
    def main(self) -> Loop | None:
        """The loop that trains, or else the one that took longest."""
        return max(self.judged, key=lambda loop: (bool(loop.training), loop.later.seconds), default=None)

    @cached_property
    def seconds(self) -> float:
        """The time of which each cost is a share."""
        return sum(self.seconds_of(loop) for loop in self.judged if self.outer(loop) is None)

    @cached_property
    def other_seconds(self) -> float:
        """What the script does between its loops, such as saving a checkpoint. Building loaders is their own cost."""
        building = sum(source.build_seconds for source in {loop.source for loop in self.loops})
        return max(self.run.recording.between_seconds - building, 0.0)

    @property
    def on_gpu(self) -> bool:
        if self.main and self.main.training:
            return self.main.training.device != "cpu"
        return bool(self.run.recording.gpus_used)

    def seconds_of(self, loop: Loop) -> float:
        """With the loops within it."""
        return loop.later.seconds + sum(tally.seconds for tally in loop.later.nested.values())

    def share(self, seconds: float) -> float:
        return min(max(seconds / self.seconds, 0.0), 1.0) if self.seconds else 0.0

    def outer(self, loop: Loop) -> Loop | None:
        return next((other for other in self.loops if other is not loop and loop in other.later.nested), None)

    def utilisation(self, loop: Loop) -> float | None:
        """The mean over the GPUs that the script used, while the loop ran."""
        values = [
            statistics.fmean(mine)
            for at, reading in self.run.readings
            if (mine := [reading[uuid] for uuid in self.run.recording.gpus_used if uuid in reading])
            and any(began <= at <= ended for began, ended in loop.spans)
        ]
        return statistics.fmean(values) if len(values) >= _FEWEST_READINGS else None
