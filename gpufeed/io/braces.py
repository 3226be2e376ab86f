"""Patterns such as `train-{000..127}.tar` and `{a,b}.csv`."""

from __future__ import annotations

import math
import re

from braceexpand import braceexpand

from gpufeed.errors import ConfigError

MOST_PATHS = 1_000_000

_INNERMOST = re.compile(r"\{([^{}]*)\}")
_RANGE = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?\d+)?")


def expand_braces(pattern: str, key: str = "path") -> list[str]:
    """The paths that a shell makes of the setting `key`. A brace without its partner is part of a name."""
    if not _count(pattern) <= MOST_PATHS:
        raise ConfigError(f"`{key}`: {pattern} names more than the limit of {MOST_PATHS:,} files. Check it.", key=key)
    try:
        return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        return [pattern]


def _count(pattern: str) -> float:
    """The library writes out every range before it gives the first path, so they are counted beforehand."""

    def product(text: str) -> float:
        return math.prod(map(float, text.split("\0")[1::2]))

    def counted(match: re.Match[str]) -> str:
        if ends := _RANGE.fullmatch(match[1]):
            first, last, step = (float(number or 1) for number in ends.groups())
            return f"\0{abs(last - first) // (step or 1) + 1}\0"
        if ends := _LETTERS.fullmatch(match[1]):
            return f"\0{abs(ord(ends[2]) - ord(ends[1])) + 1}\0"
        return f"\0{sum(map(product, match[1].split(',')))}\0"

    while _INNERMOST.search(pattern):
        pattern = _INNERMOST.sub(counted, pattern)
    return product(pattern)
