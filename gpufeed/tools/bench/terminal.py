"""Results as a table with bars, and progress while they are measured."""

from __future__ import annotations

import sys
import textwrap

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from gpufeed.base.units import duration
from gpufeed.errors import plain
from gpufeed.tools.bench.findings import Comparison, ratio_text

_HEADINGS = ("", "samples/s", "spread", "ratio", "first batch", "CPU/sample")
_LONGEST_BAR, _SHORTEST_BAR = 30, 8


def table(comparison: Comparison, width: int, unicode: bool = True) -> str:
    """Text for a terminal of `width` columns. Without `unicode`, our own signs are ASCII."""
    cells = [_HEADINGS] + [
        (
            comparison.label(result),
            f"{result.samples_per_s:,.{0 if result.samples_per_s >= 100 else 1}f}",
            f"±{result.spread:.0%}" if len(result.rates) > 1 else "",
            ratio_text(comparison.ratio(result)),
            duration(result.first_batch_s),
            duration(result.cpu_s_per_sample),
        )
        for result in comparison.rows
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = ["  ".join(["", name.ljust(name_width), *map(str.rjust, rest, widths)]) for name, *rest in cells]
    room = min(max(width - len(lines[0]) - 3, _SHORTEST_BAR), _LONGEST_BAR)
    most = max(result.samples_per_s for result in comparison.rows)
    for number, result in enumerate(comparison.rows, 1):
        mark = "░" if result.baseline else "─" if result is comparison.ceiling else "█"
        lines[number] += "  " + mark * max(round(room * result.samples_per_s / most), 1)
    notes = [
        textwrap.fill(note, max(width, 40), initial_indent="  ", subsequent_indent="  ") for note in comparison.notes
    ]
    text = "\n".join([comparison.title, *lines, *notes, *(["", comparison.verdict] if comparison.verdict else [])])
    return text if unicode else text.translate(str.maketrans("░─█×µ±", "=-#xu~"))


class Status:
    """On standard error: a bar on a terminal, and elsewhere a line for each stage."""

    def __init__(self) -> None:
        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        # A thread that redraws it would compete with what is being timed.
        options = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "redirect_stderr": False}
        self._bar = Progress(*columns, console=Console(stderr=True), **options)  # type: ignore[arg-type]
        self._task = self._bar.add_task("", total=1)
        self._on_terminal, self._stage = self._bar.console.is_terminal, ""

    def report(self, doing: str, share: float) -> None:
        if self._on_terminal:
            self._bar.start()
            self._bar.update(self._task, description=plain(doing), completed=share, refresh=True)
        elif (stage := doing.partition(": ")[0]) != self._stage:
            self._stage = stage
            print(f"[{share:4.0%}] {plain(stage)}", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        """Print a line that stays."""
        self.clear()
        print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        """Take the bar away until the next report."""
        if self._on_terminal:
            self._bar.stop()
