"""The sizes past which a table is refused, before the memory is taken."""

from __future__ import annotations

import psutil

from gpufeed.errors import DataError

MAX_COLUMNS = 1_000_000
MAX_CELL = 64 << 20
#: Arrow's JSON parser takes no more.
MAX_JSON_LINE = 1_000_000
#: A gzip file may always unpack to FREE_UNPACKED bytes, and beyond that to MAX_EXPANSION times its size.
FREE_UNPACKED = 128 << 20
MAX_EXPANSION = 500


def check_memory(needed: int, what: str, fix: str) -> None:
    """Refuse what could not fit in this machine's memory even if nothing else were running."""
    total = psutil.virtual_memory().total
    if needed > total:
        raise DataError(f"{what} would take {needed / 2**30:,.1f} GiB, and this machine has {total / 2**30:.1f}. {fix}")
