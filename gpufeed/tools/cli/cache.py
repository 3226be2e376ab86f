"""`gpufeed cache`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufeed.base.units import counted, size_text
from gpufeed.errors import ConfigError
from gpufeed.tools.cli import common

if TYPE_CHECKING:
    from gpufeed.io.cache_folder import ListedEntry

_SHOWN_DIGITS = 8


def cache(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Only the entries whose names start like this, as in pixels."),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove the entries that no process has open.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --clear, remove those that are open too.")] = False,
    as_json: common.Json = False,
    debug: common.Debug = False,
) -> None:
    """List or clear the cache folder: decoded pixels, downloads and unpacked shards.

    GPUFEED_CACHE_DIR moves the folder, and GPUFEED_CACHE_LIMIT sets its size.

    An entry's name says what it holds. pixels: a dataset's decoded images, after its cached steps. opened: what a
    Dataset's own code has opened. files and file: remote files and whole downloads. index: the lists of remote tar
    files' members. unpacked: the images of Parquet files. No name or description holds credentials.

    The old pixels of changed files are freed once they make up a third of an entry. Those of deleted files stay until
    the entry is removed. Nothing but entries is ever removed from the folder.

    Users who share the folder cannot read each other's entries. The limit and this command count only your own. A
    GPUFEED_CACHE_DIR that does not exist yet is made as open as the folder above it.
    """
    from gpufeed.io.cache_folder import cache_folder, listed, size_limit

    if force and not clear:
        raise ConfigError("--force only applies to --clear. Add that, or leave it out.")
    folder = cache_folder()
    every = listed(folder)[::-1]
    limit = size_limit(folder, sum(entry.size for entry in every))
    for name in names or ():
        if not any(entry.path.name.startswith(name) for entry in every):
            fix = "Write `gpufeed cache --clear`." if name == "clear" else "`gpufeed cache` lists them."
            raise ConfigError(f"No entry of {folder} has a name that starts with {name!r}. {fix}")
    chosen = [entry for entry in every if entry.path.name.startswith(tuple(names or [""]))]
    doomed = [entry for entry in chosen if clear and (force or not entry.users)]
    removed = [entry for entry in doomed if entry.remove()]
    left = [entry for entry in chosen if entry not in removed]
    used = sum(entry.size for entry in every if entry not in removed)
    if as_json:
        entries = {"entries": [*map(_as_json, left)], "removed": [*map(_as_json, removed)]}
        common.say_json({"folder": str(folder), "bytes": used, "limit": limit, **entries})
    else:
        if clear:
            common.say(f"Removed {_entries(len(removed))}, {size_text(sum(entry.size for entry in removed))}.")
        common.say(f"{folder}: {size_text(used)} in {_entries(len(every) - len(removed))}, limit {size_text(limit)}")
        for line in _table(left):
            common.say(line)
        if clear and len(doomed) < len(chosen):
            common.say("Entries that are in use were left. --force removes them too.")
    if stuck := [entry for entry in doomed if entry not in removed and not entry.users]:
        if not as_json:
            common.say(f"{stuck[0].path} could not be removed. Check that you may write to it.")
        raise typer.Exit(common.FAILED)


def _entries(count: int) -> str:
    return "1 entry" if count == 1 else f"{count:,} entries"


def _table(entries: list[ListedEntry]) -> list[str]:
    rows = [
        (entry.path.name[: len(entry.kind) + 1 + _SHOWN_DIGITS], size_text(entry.size), _use(entry), entry.about)
        for entry in entries
    ]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [f"{name:<{widths[0]}}  {size:>{widths[1]}}  {use:<{widths[2]}}  {about}" for name, size, use, about in rows]


def _use(entry: ListedEntry) -> str:
    if entry.users:
        return f"in use by {counted(len(set(entry.users)), 'process')}"
    return time.strftime("used %Y-%m-%d %H:%M", time.localtime(entry.last_used))


def _as_json(entry: ListedEntry) -> dict[str, Any]:
    found = {"name": entry.path.name, "kind": entry.kind, "about": entry.about, "bytes": entry.size}
    return found | {"last_used": entry.last_used, "processes": sorted(set(entry.users))}
