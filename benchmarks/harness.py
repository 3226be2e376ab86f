"""What the benchmark scripts share: options, generated files that are kept between runs, and the table."""

from __future__ import annotations

import argparse
import gc
import getpass
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from gpufeed.base import devices
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.host import hardware
from gpufeed.tools.bench.race import race
from gpufeed.tools.bench.timing import Contender, Result

PIPELINES = Path(__file__).resolve().parent.parent / "pipelines"
DATA = Path(tempfile.gettempdir(), f"gpufeed-benchmarks-{getpass.getuser()}")


@dataclass(frozen=True)
class Row:
    """A line of the table. `met` is None where there is no target."""

    work: str
    measured: str
    against: str
    result: str
    target: str = ""
    met: bool | None = None


@dataclass(frozen=True)
class Run:
    """The options, as each case gets them."""

    seconds: float
    device: torch.device
    folder: Path
    scale: float

    def size(self, full: int, least: int = 1) -> int:
        """How many samples to use."""
        return max(round(full * self.scale), least)

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        """A folder that `write` fills unless an earlier run has."""
        path, partial = self.folder / name, self.folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write(partial)
            partial.rename(path)
        return path

    def photos(self, count: int = 1536) -> Path:
        """ImageNet-sized JPEGs. The default gives 24 batches of 64, which most worker counts share evenly."""
        count = self.size(count, 64)
        return self.kept(f"photos-{count}", lambda root: generated.write_photos(root, count))

    def race(self, contenders: Sequence[Contender]) -> dict[str, Result]:
        outcome = race(contenders, self.device, self.seconds)
        for note in outcome.notes:
            print(note, file=sys.stderr)
        return outcome.results


def into_page_cache(folder: Path) -> None:
    """Read every file, as some machines drop pages that have lain unused for a minute."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            while file.read(2**24):
                pass


def ratio(work: str, results: dict[str, Result], measured: str, against: str, at_least: float | None = None) -> Row:
    """The speed of one contender over another's."""
    target = f"≥ {at_least:g}×" if at_least else ""
    if measured not in results or against not in results:
        return Row(work, measured, against, "did not run", target, False if at_least else None)
    value = results[measured].samples_per_s / results[against].samples_per_s
    cells = speed(results[measured]), speed(results[against]), f"{value:.{2 if value < 10 else 1}f}×"
    return Row(work, *cells, target, value >= at_least if at_least else None)


def speed(result: Result) -> str:
    detail = f" ({result.detail})" if result.detail not in result.name else ""
    return f"{result.name}{detail}: {result.samples_per_s:,.0f}/s ±{result.spread:.0%}"


class Passes:
    """A hand-written loader: `one_pass` yields `length` batches."""

    def __init__(self, length: int, one_pass: Callable[[], Iterable[Any]]) -> None:
        self._length, self._one_pass = length, one_pass

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        return iter(self._one_pass())


Case = Callable[[Run], Iterable[Row]]


def main(description: str | None, *cases: Case) -> None:
    """Run the cases that the command line names, or all, and print their rows as a Markdown table."""
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(by_name)} (default: all)")
    parser.add_argument("--seconds", type=float, default=2, help="measuring time per contender (default: 2)")
    parser.add_argument("--device", default="cpu", help="the targets are set for the CPU, which is the default")
    parser.add_argument("--data", type=Path, default=DATA, help="where generated data is kept")
    parser.add_argument("--scale", type=float, default=1, help="shrink the data to try a script; voids the verdicts")
    options = parser.parse_args()
    for name in options.cases:
        if name not in by_name:
            parser.error(f"there is no case {name!r}. Choose from: {', '.join(by_name)}")
    run = Run(options.seconds, devices.resolve(options.device), options.data, options.scale)

    sys.stdout.reconfigure(encoding="utf-8")
    print(f"Generated data. {hardware(run.device)}\n")
    print("| work | measured | against | result | target | verdict |\n" + "| --- " * 6 + "|", flush=True)
    for name in options.cases or by_name:
        for row in by_name[name](run):
            verdict = "" if row.met is None else "not judged" if run.scale != 1 else "met" if row.met else "**missed**"
            print(f"| {' | '.join([*astuple(row)[:-1], verdict])} |", flush=True)
        gc.collect()  # a DALI pipeline that the next case's workers inherited could hang them
