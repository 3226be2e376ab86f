"""Results as a bar chart."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpufeed.errors import ConfigError, plain
from gpufeed.tools.bench.findings import Comparison, ratio_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_INK, _FAINT = "#1f2328", "#656d76"
_STOCK, _OURS, _CEILING = "#a8b1bb", "#1f6feb", "#d4a72c"
_FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf", ".svg")
_WIDTH_INCHES, _ROW_INCHES, _DPI, _LINE_CHARACTERS = 10, 0.3, 160, 120
#: Shares of the width.
_MARGIN, _NAMES = 0.025, 0.33
# File and model names are the user's text, in which a $ starts no formula.
_STYLE = {"text.parse_math": False, "text.color": _INK, "svg.fonttype": "none"}


def check_path(path: Path) -> None:
    """Refuse now what could not be written after minutes of measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {path}: the name should end in one of {', '.join(_FORMATS)}.")
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"--plot {path}: give a file's name in a folder that exists.")


def save_chart(comparisons: Sequence[Comparison], hardware: str, path: Path) -> None:
    """A panel for each workload, with its own scale."""
    from matplotlib import style

    with style.context(["default", _STYLE]):
        _chart(comparisons, hardware).savefig(path, dpi=_DPI)


def _chart(comparisons: Sequence[Comparison], hardware: str) -> Figure:
    from matplotlib.figure import Figure

    rows = [1.8 + _rows(hardware), *map(_height, comparisons), 1]
    figure = Figure((_WIDTH_INCHES, _ROW_INCHES * sum(rows)))
    head, *panels, foot = figure.subfigures(len(rows), height_ratios=rows, hspace=0)  # type: ignore[misc]
    head.text(_MARGIN, 0.8, "Samples a second: longer is better", va="top", size=15)
    head.text(_MARGIN, 0, _wrapped(hardware), va="bottom", size=9, color=_FAINT)
    for panel, comparison in zip(panels, comparisons, strict=True):
        _draw(panel, comparison)
    key = "Bars are medians, and lines span the repeats. Ratios are to the fastest stock loader."
    foot.text(_MARGIN, 0.6, key, va="center", size=9, color=_FAINT)
    return figure


def _draw(panel: SubFigure, comparison: Comparison) -> None:
    results, row = comparison.rows, 1 / _height(comparison)
    bottom = row * (0.4 + _rows(comparison.verdict))
    panel.text(_MARGIN, bottom + row * (len(results) + 0.1), _wrapped(comparison.title), va="bottom", size=10.5)
    panel.text(_MARGIN, bottom - row * 0.2, _wrapped(comparison.verdict), va="top")
    axes = panel.add_axes((_NAMES, bottom, 1 - _NAMES - _MARGIN, row * len(results)), frame_on=False)
    lowest, medians, highest = np.array([(min(one.rates), one.samples_per_s, max(one.rates)) for one in results]).T
    bars = axes.barh(
        range(len(results)),
        medians,
        0.68,
        xerr=[medians - lowest, highest - medians],
        color=[_STOCK if one.baseline else _CEILING if one is comparison.ceiling else _OURS for one in results],
        tick_label=[plain(comparison.label(one)) for one in results],
        error_kw={"ecolor": _INK, "linewidth": 1},
    )
    figures = [f"{one.samples_per_s:,.0f}   {ratio_text(comparison.ratio(one))}" for one in results]
    axes.bar_label(bars, figures, padding=6)
    axes.set(xticks=[], xlim=(0, 1.35 * highest.max()), ylim=(len(results) - 0.5, -0.5))
    axes.tick_params(length=0, pad=8)


def _height(comparison: Comparison) -> float:
    """In rows of one bar."""
    return _rows(comparison.title) + len(comparison.rows) + _rows(comparison.verdict) + 1.1


def _rows(text: str | None) -> float:
    return 0.6 * len(_wrapped(text).splitlines())


def _wrapped(text: str | None) -> str:
    return textwrap.fill(plain(text or ""), _LINE_CHARACTERS)
