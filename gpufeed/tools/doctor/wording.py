"""Places, quantities and paragraphs as the doctor writes them."""

from __future__ import annotations

import os
import signal
import textwrap

from gpufeed.tools.doctor.record import Place


def where(place: Place) -> str:
    """Relative to the working directory, if it lies within it."""
    return f"{place.file.removeprefix(os.path.join(os.getcwd(), ''))}:{place.line}"


def exit_text(status: int) -> str:
    """What a process did to end with this status. A negative one is a signal's number."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"


def wrap(text: str, indent: str = "") -> str:
    """Lines break between sentences where they can, so that a search for a phrase finds it."""
    lines: list[str] = []
    for sentence in text.replace(". ", ".\0").split("\0"):
        if lines and len(lines[-1]) + len(sentence) < 117:
            lines[-1] += f" {sentence}"
        else:
            lines += textwrap.wrap(sentence, 117, break_long_words=False, break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)
