"""Run a few steps of a tiny model on one thread, to learn how little work they really are.

On a busy machine torch's threads wait for each other in every operation, which can make such a step fifty times longer.
"""

from __future__ import annotations

from gpufeed.tools.doctor.watch.timeline import Visit

_STEPS, _SLOW_SECONDS = 6, 2e-3


class OneThread:
    def __init__(self) -> None:
        self._left, self._threads = _STEPS, 0

    def follow(self, visit: Visit) -> None:
        """Called as each step begins."""
        self.restore()
        loop, model = visit.loop, visit.loop.training
        if not self._left or model is None or not loop.later.count or visit.complete:
            return
        if model.device == "cpu" and loop.is_tiny and loop.least_work > _SLOW_SECONDS:
            import torch

            self._left, self._threads = self._left - 1, torch.get_num_threads()
            torch.set_num_threads(1)

    def restore(self) -> None:
        if self._threads:
            import torch

            torch.set_num_threads(self._threads)
            self._threads = 0
