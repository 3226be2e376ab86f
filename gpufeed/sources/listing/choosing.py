"""Choose some of the images under a folder."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from gpufeed.errors import DataError
from gpufeed.io.locations import Location
from gpufeed.sources import faults
from gpufeed.sources.listing.pairing import portable, tidy


def in_folders(root: Location, pictures: list[str], folders: Sequence[str]) -> list[str]:
    """Those that lie in one of `folders`, which start from `root`."""
    chosen: dict[str, None] = {}
    for folder in folders:
        inside = [name for name in pictures if Path(name).is_relative_to(portable(folder))]
        if not inside:
            raise DataError(f"{root / folder} holds no images. Correct it, or remove it from `folders`.", key="folders")
        chosen |= dict.fromkeys(inside)
    return list(chosen)


def in_list(root: Location, pictures: list[str], file: Location, text: str) -> list[str]:
    """Those that the lines of `text` name. Their paths start anywhere above `root`, often on another machine."""
    known, chosen = {Path(tidy(name)).parts: name for name in pictures}, []
    for number, line in enumerate(text.splitlines(), 1):
        parts = Path(tidy(portable(line))).parts
        if name := next((known[parts[at:]] for at in range(len(parts)) if parts[at:] in known), None):
            chosen.append(name)
        elif parts:
            message = f"{file}, line {number}: {line.strip()[:200]!r} is no image under {root}."
            faults.report("annotation", [f"{message} Correct the line or `root`, or remove the line."])
    if not chosen:
        raise DataError(f"{file}: it lists no images. Give the path of one on each line.", key="image_set")
    return chosen
