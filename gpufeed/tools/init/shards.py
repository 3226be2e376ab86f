"""Recognise WebDataset's tar shards, and the part of each sample that is its label."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from gpufeed.errors import ConfigError, DataError, suggest
from gpufeed.io.locations import Location, is_inside, open_file
from gpufeed.io.tar import members
from gpufeed.sources.listing.scan import is_hidden, is_image
from gpufeed.tools.init.folders import common_folder
from gpufeed.tools.init.survey import Candidate, Omission, Survey

_MEMBERS_READ, _LABEL_BYTES = 64, 2**16
_LABEL_PARTS = re.compile("(cls|class|label|target)[a-z_.]*")
_LABEL_KEYS = {"label", "cls", "class"}


def webdataset(survey: Survey) -> Iterator[Candidate]:
    shards = [path for path in survey.files("tar") if path.suffix.lower() == ".tar"]
    groups = defaultdict(list)
    # The source says what is wrong with compressed shards. Beside other data, such a file is only its download.
    for shard in shards or (survey.files("tar", "tgz") if _has_only_archives(survey) else []):
        groups[survey.split_of(shard)].append(shard)
    for split, own in groups.items():
        parts = _parts(own[0])
        label = _label(parts, survey.target if split in ("train", None) else [])
        source: dict[str, Any] = {"type": "webdataset", "path": _pattern(own, shards)}
        source |= {} if label in ("cls", None) else {"label": label}
        why = "they are not the labels." if label else "they may hold the labels. If so, name them with --target."
        omissions = tuple(Omission(f"the shards' .{part} files", why, not label) for part in parts if part != label)
        reasons = {} if survey.target else {"label": "the part of a sample that is its class (--target)"}
        yield Candidate(source, split, reasons, omissions, labelled=bool(parts) or split != "test")


def _has_only_archives(survey: Survey) -> bool:
    return survey.file is not None or not (survey.holding("image") or survey.files("npy", "npz", "csv", "parquet"))


def _pattern(own: list[Location], every: list[Location]) -> Location:
    """The shortest `path` that gives these shards and no others."""
    if len(own) == 1:
        return own[0]
    folder = common_folder(own)
    names = ["/".join(path.parts[len(folder.parts) :]) for path in own]
    beside = [path for path in set(every).difference(own) if is_inside(path, folder)]
    others = ["/".join(path.parts[len(folder.parts) :]) for path in beside]
    flat = not any("/" in name for name in names)
    if not others:
        return folder if flat else folder / "**/*.tar"
    start = re.split("[0-9*?[{]", names[0])[0]
    if flat and all(name.startswith(start) for name in names) and not any(name.startswith(start) for name in others):
        return folder / f"{start}*.tar"
    return folder / f"{{{','.join(names)}}}"


def _parts(shard: Location) -> dict[str, bytes]:
    """By extension, an example of each part of the first samples, other than images."""
    found: dict[str, bytes] = {}
    # Opening the source says what is wrong.
    with contextlib.suppress(OSError, DataError), open_file(shard) as file:
        for member in list(itertools.islice(members(file, str(shard)), _MEMBERS_READ)):
            name = member.name.rpartition("/")[2]
            if "." in name and not is_hidden(name) and not is_image(name):
                file.seek(member.offset)
                found.setdefault(name.partition(".")[2].lower(), file.read(min(member.size, _LABEL_BYTES)))
    return found


def _label(parts: dict[str, bytes], target: list[str]) -> str | None:
    if target:
        if len(target) > 1 or (wanted := target[0].lower().lstrip(".")) not in parts:
            raise ConfigError(
                f"--target {target[-1]}: give one extension that the samples have. {suggest(target[-1], parts)}"
            )
        return wanted
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if "cls" not in parts and _LABEL_KEYS.intersection(json.loads(parts.get("json", b""))):
            return "json"
    return min(filter(_LABEL_PARTS.fullmatch, parts), key=len, default=None)
