"""Recognise the files that are parts of one table, by their names."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Callable

from gpufeed.errors import GpufeedError
from gpufeed.io.locations import Location
from gpufeed.sources.tables.finding import find_files
from gpufeed.tools.init.survey import Survey, split_named

_COUNTER = r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])[0-9a-f]{16,}|[0-9]+)"
#: As in the hub's `train-00001-of-00004-<hash>`, Spark's `part-00001-<uuid>-c000` and pyarrow's `<uuid>-0`.
_COUNTERS = re.compile(rf"{_COUNTER}(?:(?:-of-|[-_.]|-c){_COUNTER})*")
_VERSIONS = re.compile(r"(?<![a-z])(v|version|fold|split|seed|run|copy)[-_ =]?\*|\(\*\)", re.I)
_SURELY_PARTS = re.compile(r"=\*|(^|/)part[-_.]|\.(parquet|pq)$")


def grouped(
    files: list[Location], survey: Survey, read: Callable[[Location], object]
) -> dict[Location, list[Location]]:
    """The files of each table, by its path or its glob. Numbered CSV files are parts only if they fit together."""
    alike = defaultdict(list)
    for file in files:
        alike[_pattern(file, survey.root)].append(file)
    tables = {}
    for pattern, own in alike.items():
        if len(own) > 1 and _are_parts(pattern, own, survey, read):
            tables[pattern] = own
        else:
            tables |= {file: [file] for file in own}
    return tables


def _pattern(file: Location, root: Location) -> Location:
    *folders, name = file.parts[len(root.parts) :]
    # `split=train` and `split=test` are two tables.
    folders = [one if split_named(one) else re.sub("(?<=.)=.*", "=*", one) for one in folders]
    return root / "/".join([*folders, _COUNTERS.sub("*", name)])


def _are_parts(pattern: Location, files: list[Location], survey: Survey, read: Callable[[Location], object]) -> bool:
    name = "/".join(pattern.parts[len(survey.root.parts) :])
    with contextlib.suppress(GpufeedError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if _VERSIONS.search(name):
            return False
        if {found.place for found in find_files(pattern).files} == set(files):
            return bool(_SURELY_PARTS.search(name) or read(pattern))
    return False
