"""List the files of fields that have one for each sample, and pair them by stem."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpufeed.errors import DataError, warn
from gpufeed.io.array_files import EXTENSIONS
from gpufeed.io.files import Files
from gpufeed.io.locations import Location
from gpufeed.io.remote_files import files_at
from gpufeed.io.urls import Url
from gpufeed.sources.listing.pairing import find_files, stem, tidy
from gpufeed.sources.listing.scan import is_pattern, matching

_WHAT = ".npy, .npz, TIFF, HDF5 or NetCDF files"
_WILD = re.compile(r"(\*\*/|(?:[*?]|\[.+?\]|\{.*?\})+)")
#: A folder such as `2020`, `2020-01-31` or `year=2020`, with all below it.
_DATE = re.compile(r"/(\w+=)?(19|20)\d\d([-_]?\d\d){0,3}(/.*)?$")
_GROUPS = {"**/": "(?:(.*)/)?"}


@dataclass(frozen=True)
class Listing:
    """The files under `folder` that `given` names. For a glob, `pattern` is what their stems match."""

    given: Location
    folder: Location
    names: list[str]
    pattern: str = "*"

    @classmethod
    def of(cls, given: Location, field: str) -> Listing:
        if not is_pattern(given):
            return cls(given, *find_files(given, field, _is_array, _WHAT))
        whole = given if isinstance(given, Url) else Path(os.path.abspath(os.path.expanduser(given)))
        folder = next(one for one in whole.parents if not is_pattern(one))
        found = [place for place, info in matching(given, field, _WHAT) if not info.is_folder]
        any_kind = bool(whole.suffix) and not _WILD.search(whole.suffix)
        names = [os.fspath(place.relative_to(folder)) for place in found if any_kind or _is_array(place.name)]  # type: ignore[arg-type]
        if not names:
            raise DataError(f"{given} gives no {_WHAT}. Check the folder and the pattern.")
        return cls(given, folder, list(dict.fromkeys(names)), stem(whole.relative_to(folder).as_posix()))  # type: ignore[arg-type]

    def keyed(self) -> list[dict[str, str]]:
        """Its files by stem, by what the wildcards stand for, and by the stem's last part, where those are unique."""
        by_stem: dict[str, str] = {}
        for name in self.names:
            if (first := by_stem.setdefault(tidy(stem(name)), name)) != name:
                raise DataError(
                    f"{self.folder / first} and {self.folder / name} have one stem, so either could be the sample. "
                    "Remove one, or choose a kind with a glob such as `*.npy`."
                )
        parts = enumerate(_WILD.split(tidy(self.pattern)))
        wild = re.compile("".join(_GROUPS.get(part, "([^/]*)") if at % 2 else re.escape(part) for at, part in parts))
        matches = {name: wild.fullmatch(key.replace(os.sep, "/")) for key, name in by_stem.items()}
        by_wildcards = {"/".join(filter(None, match.groups())): name for name, match in matches.items() if match}
        by_last = {os.path.basename(key): name for key, name in by_stem.items()}
        return [keyed for keyed in (by_stem, by_wildcards, by_last) if len(keyed) == len(by_stem)]


def _is_array(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def paired(listings: Mapping[Location, Listing], beside_array: bool, notes: list[str]) -> dict[Location, Files]:
    """Lists with a row for each stem. One that lacks a stem fails at that row, where `on_error` can cover it."""
    keyed = _common_keys(list(listings.values()))
    keys = sorted({key for own in keyed for key in own}, key=_natural)
    if beside_array and keys != sorted(keys):
        notes.append(
            f"The files of {next(iter(listings))} are in the order of their numbers, with 2 before 10, and the rows of "
            "the other fields must be too. To leave no doubt, pad the numbers with zeros."
        )
        warn(notes[-1])
    lists, pairs, lone = {}, list(zip(listings.values(), keyed, strict=True)), dict[int, str]()
    for listing, own in pairs:
        gaps = {}
        for row in (row for row, key in enumerate(keys) if key not in own):
            partner = next(other.folder / names[keys[row]] for other, names in pairs if keys[row] in names)
            gaps[row] = f"{partner} has no partner in {listing.given}. Add a file with its stem there, or remove it."
        files = files_at([own.get(key, key) for key in keys], listing.folder)
        lists[listing.given], lone = _WithGaps(files, gaps) if gaps else files, gaps | lone
    if lone:
        message = f"{len(lone):,} of {len(keys):,} samples lack a file. {lone[min(lone)]}"
        if 2 * len(lone) > len(keys):
            raise DataError(message)
        notes.append(message)
        warn(message)
    return lists


def _common_keys(listings: list[Listing]) -> list[dict[str, str]]:
    firsts, *others = (listing.keyed() for listing in listings)
    for first in firsts:
        chosen = [next((keyed for keyed in own if not keyed.keys().isdisjoint(first)), None) for own in others]
        if None not in chosen:
            return [first, *chosen]  # type: ignore[list-item]
    stranger = next(one for one, own in zip(listings[1:], chosen, strict=True) if own is None)
    raise DataError(
        f"{listings[0].folder / listings[0].names[0]} has no partner in {stranger.given}, which has files such as "
        f"{stranger.names[0]}, and nor has any other. Give partners one stem, or name them with globs whose "
        "wildcards stand for the same text, such as `input_*.npy` and `target_*.npy`."
    )


def folders_of(files: Files) -> np.ndarray | None:
    """Each file's folder by number, if the folders are series of their own, as those of patients or videos are.

    They are not if each holds one file, and folders that are named for years or dates continue each other.
    """
    names = (files.name(row).replace(os.sep, "/").rpartition("/")[0] for row in range(len(files)))
    runs = [(folder, sum(1 for _ in own)) for folder, own in itertools.groupby(names)]
    if len(runs) in (1, len(files)):
        return None
    shared = os.path.commonprefix([f"{folder}/" for folder, _ in runs]).rfind("/")  # noqa: RUF071
    series = [folder[shared:] for folder, _ in runs]
    if all(map(_DATE.search, series)):
        series = [_DATE.sub("", folder, 1) for folder in series]
    return np.repeat(np.unique(series, return_inverse=True)[1], [count for _, count in runs])


def _natural(key: str) -> tuple[str, str]:
    """Frame 2 comes before frame 10, which `last` and `window` rely on."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(24), key), key


class _WithGaps(Files):
    """A list in which some rows have no file, but a message."""

    def __init__(self, files: Files, gaps: Mapping[int, str]) -> None:
        self._files, self._gaps, self.remote = files, gaps, files.remote

    def __len__(self) -> int:
        return len(self._files)

    def name(self, row: int) -> str:
        return self._files.name(row)

    def read(self, row: int) -> bytearray:
        if row in self._gaps:
            raise DataError(self._gaps[row])
        return self._files.read(row)

    def identity(self, row: int) -> bytes | None:
        return None if row in self._gaps else self._files.identity(row)
