"""Recognise the files that are parts of one table, by their names."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from gpufeed.errors import GpufeedError
from gpufeed.sources.tables.finding import find_files
from gpufeed.tools.init.sketch import origin
from gpufeed.tools.init.survey import Survey, split_named

_COUNTER = r"(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])[0-9a-f]{16,}|[0-9]+)"
#: As in the hub's `train-00001-of-00004-<hash>`, Spark's `part-00001-<uuid>-c000` and pyarrow's `<uuid>-0`.
_COUNTERS = re.compile(rf"{_COUNTER}(?:(?:-of-|[-_.]|-c){_COUNTER})*")
_VERSIONS = re.compile(r"(?<![a-z])(v|version|fold|split|seed|run|copy)[-_ =]?\*|\(\*\)", re.I)
_SURELY_PARTS = re.compile(r"=\*|(^|/)part[-_.]|\.(parquet|pq)$")


def grouped(files: list[Path], survey: Survey, read: Callable[[Path], object]) -> dict[Path, list[Path]]:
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


def _pattern(file: Path, root: Path) -> Path:
    *folders, name = file.relative_to(root).parts
    # `split=train` and `split=test` are two tables.
    folders = [one if split_named(one) else re.sub("(?<=.)=.*", "=*", one) for one in folders]
    return root.joinpath(*folders, _COUNTERS.sub("*", name))


def _are_parts(pattern: Path, files: list[Path], survey: Survey, read: Callable[[Path], object]) -> bool:
    name = pattern.relative_to(survey.root).as_posix()
    with contextlib.suppress(GpufeedError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if _VERSIONS.search(name):
            return False
        if {found.place for found in find_files(origin(pattern)).files} == set(map(origin, files)):
            return bool(_SURELY_PARTS.search(name) or read(pattern))
    return False
