"""Results as a bar chart."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from gpufeed.errors import ConfigError, plain
from gpufeed.tools.bench.findings import Comparison, label, ratio_text

_WIDTH, _MARGIN, _ROW, _BAR = 1600, 48, 48, 32
_INK, _FAINT = "#1f2328", "#656d76"
_STOCK, _OURS, _CEILING = "#a8b1bb", "#1f6feb", "#d4a72c"
_FORMATS = (".png", ".jpg", ".jpeg", ".webp", ".pdf")


def check_path(path: Path) -> None:
    """Refuse now what could not be written after minutes of measuring."""
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {path}: the name should end in one of {', '.join(_FORMATS)}.")
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"--plot {path}: give a file's name in a folder that exists.")


def chart(comparisons: Sequence[Comparison], hardware: str) -> Image.Image:
    """A panel for each workload, with its own scale."""
    page = _Page(sum(600 + _ROW * len(comparison.rows) for comparison in comparisons) + 400)
    page.paragraph("Samples a second: longer is better", 36, _INK)
    page.paragraph(hardware, 22, _FAINT)
    rows = [result for comparison in comparisons for result in comparison.rows]
    left = _MARGIN + max(page.length(label(result), 24) for result in rows) + 20
    for comparison in comparisons:
        page.top += 32
        page.paragraph(comparison.title, 26, _INK)
        page.top += 8
        scale = (_WIDTH - _MARGIN - 300 - left) / max(max(result.rates) for result in comparison.rows)
        for result in comparison.rows:
            middle = page.top + _ROW / 2
            colour = _STOCK if result.baseline else _CEILING if result is comparison.ceiling else _OURS
            end, low, high = (
                left + scale * rate for rate in (result.samples_per_s, min(result.rates), max(result.rates))
            )
            page.text((left - 20, middle), label(result), 24, _INK, "rm")
            page.draw.rectangle((left, middle - _BAR / 2, max(end, left + 2), middle + _BAR / 2), colour)
            page.draw.line((low, middle, high, middle), _INK, 2)
            figures = f"{result.samples_per_s:,.0f}   {ratio_text(comparison.ratio(result))}"
            page.text((high + 14, middle), figures, 24, _INK, "lm")
            page.top += _ROW
        if comparison.verdict:
            page.top += 12
            page.paragraph(comparison.verdict, 24, _INK)
    page.top += 28
    page.paragraph("Bars are medians, and lines span the repeats. Ratios are to the fastest stock loader.", 20, _FAINT)
    return page.image.crop((0, 0, _WIDTH, page.top + _MARGIN))


class _Page:
    """A canvas that is filled from the top."""

    def __init__(self, height: int) -> None:
        self.image = Image.new("RGB", (_WIDTH, height), "white")
        self.draw, self.top = ImageDraw.Draw(self.image), _MARGIN

    def length(self, text: str, size: int) -> float:
        return self.draw.textlength(_drawable(text), ImageFont.load_default(size))

    def text(self, at: Any, text: str, size: int, colour: str, anchor: str = "la") -> None:
        self.draw.text(at, _drawable(text), colour, ImageFont.load_default(size), anchor)

    def paragraph(self, text: str, size: int, colour: str) -> None:
        lines = [""]
        for word in text.split():
            if lines[-1] and self.length(lines[-1] + word, size) > _WIDTH - 2 * _MARGIN:
                lines.append("")
            lines[-1] += f"{word} "
        for line in lines:
            self.text((_MARGIN, self.top), line, size, colour)
            self.top += size * 3 // 2


def _drawable(text: str) -> str:
    """Pillow's own font has no multiplication sign."""
    return plain(text).replace("×", "x")
