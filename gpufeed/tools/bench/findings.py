"""What a run of `gpufeed bench` found, and the conclusions that follow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpufeed.tools.bench.timing import Result

#: A loader that reaches this share of the ceiling leaves nothing worth gaining, and smaller gains than this are noise.
_NEAR_CEILING, _LEAST_GAIN = 0.9, 1.05


@dataclass(frozen=True)
class Comparison:
    """One workload's results."""

    name: str
    description: str
    generated: bool
    batch_size: int
    results: tuple[Result, ...]
    notes: tuple[str, ...] = ()
    #: With a model: its name, and its speed on one batch that is replayed.
    model: str | None = None
    ceiling: Result | None = None
    #: The name of the contender that `engine="auto"` gives.
    default: str | None = None

    @property
    def title(self) -> str:
        name = f"{self.name} (generated data)" if self.generated else self.name
        return f"{name}: {self.description}; batch {self.batch_size:,}" + (
            f"; training {self.model}" * bool(self.model)
        )

    @property
    def rows(self) -> tuple[Result, ...]:
        return (*self.results, self.ceiling) if self.ceiling else self.results

    def label(self, result: Result) -> str:
        """The name, with whatever else sets it apart."""
        if result.name == self.default:
            return f"{result.name} (default)"
        return result.name if result.detail in result.name else f"{result.name} ({result.detail})"

    def fastest(self, baseline: bool) -> Result | None:
        results = (result for result in self.results if result.baseline == baseline)
        return max(results, key=lambda result: result.samples_per_s, default=None)

    def ratio(self, result: Result) -> float | None:
        """To the fastest baseline, if any could run."""
        baseline = self.fastest(baseline=True)
        return None if baseline is None else result.samples_per_s / baseline.samples_per_s

    @property
    def verdict(self) -> str | None:
        """With a model: how much faster training gets, or that the loader is not the limit."""
        stock, best = self.fastest(baseline=True), self.fastest(baseline=False)
        if self.ceiling is None or best is None:
            return None
        after, ceiling = best.samples_per_s / self.ceiling.samples_per_s, "of the speed on one replayed batch"
        if stock is None:
            return f"With {best.name}, training reaches {min(after, 1):.0%} {ceiling}."
        before = stock.samples_per_s / self.ceiling.samples_per_s
        if before >= _NEAR_CEILING:
            return f"The loader is not the limit: the stock loader already reaches {min(before, 1):.0%} {ceiling}."
        if after / before < _LEAST_GAIN or min(best.rates) <= max(stock.rates):
            return f"Training is not measurably faster with gpufeed; the stock loader reaches {before:.0%} {ceiling}."
        return (
            f"Training runs {after / before:.2f}× as fast with {best.name} as with the stock loader, "
            f"and goes from {before:.0%} to {min(after, 1):.0%} {ceiling}."
        )

    def as_json(self) -> dict[str, Any]:
        found = {key: getattr(self, key) for key in ("name", "description", "generated", "batch_size")}
        found |= {"results": [self._result_json(result) for result in self.results], "notes": list(self.notes)}
        if self.ceiling:
            found |= {"model": self.model, "ceiling": self._result_json(self.ceiling), "verdict": self.verdict}
        return found

    def _result_json(self, result: Result) -> dict[str, Any]:
        keys = "name", "detail", "baseline", "samples_per_s", "spread", "first_batch_s", "cpu_s_per_sample"
        found = {key: getattr(result, key) for key in keys}
        return found | {"turns": len(result.rates), "ratio": self.ratio(result), "default": result.name == self.default}


def ratio_text(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}×"
