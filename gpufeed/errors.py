"""The exceptions that gpufeed raises, and the helpers that word them."""

from __future__ import annotations

import difflib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Sequence

from gpufeed.base.process import process

Key = tuple[str | int, ...]

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
#: A URL's login, and its query up to the punctuation that follows it. A URL that was taken for a path has one slash.
_LOGIN = re.compile(r"(?<=:/)(/?)[^/\s:]*:[^/\s]*@")
#: Off the web, a `?` without a key after it is a glob's.
_QUERY = re.compile(r"""((?i:https?):/[^\s'"?]*|:/[^\s'"?]*(?=\?[\w%.-]+=))\?[^\s'"]+?(?=[:,.;)]*(?:[\s'"]|$))""")


class GpufeedError(Exception):
    """Base of every error that gpufeed raises.

    `key` is the path of the setting at fault, such as `("source", "root")`, from which a pipeline file finds the line.
    """

    def __init__(self, message: str = "", *, key: str | Key = ()) -> None:
        super().__init__(plain(without_secrets(message)))
        self.key: Key = (key,) if isinstance(key, str) else key


class ConfigError(GpufeedError, ValueError):
    """A wrong argument, or a wrong pipeline file."""


class DataError(GpufeedError):
    """Data that cannot be read, or that contradicts itself."""


class Unreachable(DataError):
    """A server has stopped answering. No sample is at fault, so `on_error` does not cover it."""


class UnreadableSamples(DataError):
    """Some samples of a batch cannot be used. `reasons` maps each one's place in the batch to its message."""

    def __init__(self, message: str = "", reasons: dict[int, str] | None = None) -> None:
        self.reasons = reasons or {}
        super().__init__(message or self.reasons[min(self.reasons)])

    def among(self, places: Sequence[int]) -> UnreadableSamples:
        """The same error for a whole batch, where this one is about its samples at `places`."""
        return UnreadableSamples(reasons={places[place]: reason for place, reason in self.reasons.items()})


class Declined(Exception):
    """The fast path cannot make this batch of a swapped dataset, though no sample need be at fault."""


class NeedsLoopThread(Exception):
    """A batch cannot be finished without a user's sampler or dataset, which only the loop's thread may run."""


def unreadable(reasons: dict[int, str]) -> DataError:
    """What the user gets for the first of a batch's bad samples."""
    return DataError(f"{reasons[min(reasons)]} To train without such samples, set on_error='skip'.")


def plain(text: str) -> str:
    """Spell out control characters, so that a file or class name cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def without_secrets(text: str) -> str:
    """Take the logins and the queries out of URLs, as a message may quote a cell or a setting that holds one."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1", text))


def suggest(name: object, options: Iterable[object]) -> str:
    """A sentence that offers the closest of `options`, or lists them when none is close."""
    names = {str(option).lower(): str(option) for option in options}
    wanted = str(name).lower()
    close = difflib.get_close_matches(wanted, names, n=1)
    words = set(wanted.split("_"))
    if (len(words) > 1 and wanted not in names) or not difflib.get_close_matches(wanted, close, cutoff=0.8):
        # By letters alone, random_flip is closer to random_clip than to random_horizontal_flip.
        close = [option for option in names if words < set(option.split("_"))] or close
    if close:
        return f"Did you mean {names[close[0]]!r}?"
    listed = list(names.values())
    return f"Choose from: {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}." if listed else ""


def warn(message: str) -> None:
    """Warn at the first line outside this package, which is the one that the user can change."""
    package, frame, level = os.path.dirname(__file__) + os.sep, sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"gpufeed: {plain(without_secrets(message))}", stacklevel=level)


def warn_once(message: str) -> None:
    """For what holds for the whole process, whichever loader finds it."""
    if message not in process.said:
        process.said.add(message)
        warn(message)
