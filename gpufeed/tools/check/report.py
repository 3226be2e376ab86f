"""What a check finds, as data and as text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpufeed.base.units import counted, duration, hours

#: The kinds of finding, with their headings.
KINDS = {
    "source": "the split cannot be opened, so its samples were not read",
    "annotation": "annotations that cannot be read, or name an unknown class",
    "unreadable": "unreadable files",
    "rate": "files of another sample rate",
    "box": "bad boxes",
    "mask": "bad masks",
    "pair": "bad pairs",
    "caption": "captions that cannot be read",
    "declared_size": "annotation sizes that disagree with the image",
    "transform": "samples that the transforms cannot take",
    "batch": "batches that cannot be made",
    "non_finite": "non-finite values",
    "class": "classes without a training sample",
    "duplicate": "identical data in two splits",
    "cache": "samples that `cache: disk` will not keep",
}
_LISTED = 20


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    #: Whether a training run would fail on it.
    fatal: bool
    #: The sample's index in its split, if it is about one.
    index: int | None = None


@dataclass
class SplitReport:
    samples: int = 0
    #: What `classes` counts, and the count for each class name.
    counted: str = "samples"
    classes: dict[str, int] = field(default_factory=dict)
    #: (N, 2) heights and widths of the images that could be read.
    sizes: np.ndarray | None = None
    #: (N, 2) seconds and rates of the sounds that could be read.
    sounds: np.ndarray | None = None
    #: (N, 2) seconds and frames of the videos that could be read.
    videos: np.ndarray | None = None
    findings: list[Finding] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    splits: dict[str, SplitReport]

    @property
    def ok(self) -> bool:
        return not any(finding.fatal for split in self.splits.values() for finding in split.findings)

    def as_json(self) -> dict[str, Any]:
        splits = {
            name: {
                "samples": split.samples,
                "classes": split.classes,
                "counted": split.counted,
                "image_sizes": _sizes(split.sizes),
                **({"sounds": sounds} if (sounds := _sounds(split.sounds)) else {}),
                **({"videos": videos} if (videos := _videos(split.videos)) else {}),
                "findings": [dataclasses.asdict(finding) for finding in split.findings],
            }
            for name, split in self.splits.items()
        }
        return {"ok": self.ok, "splits": splits}

    def lines(self) -> Iterator[str]:
        for name, split in self.splits.items():
            yield f"{name}: {counted(split.samples, 'sample')}" if split.samples else f"{name}:"
            yield from _summary(split)
            yield from _findings(split.findings)
            yield ""
        findings = [finding for split in self.splits.values() for finding in split.findings]
        errors = sum(finding.fatal for finding in findings)
        counts = f"Errors: {errors:,}. Warnings: {len(findings) - errors:,}. " if findings else "No problems found. "
        yield counts + ("A training run would fail." if errors else "A training run can read this data.")


def _sizes(sizes: np.ndarray | None) -> dict[str, Any] | None:
    """Widths come first, as people say them."""
    if sizes is None or not len(sizes):
        return None
    ordered = sizes[np.argsort(sizes.prod(axis=1), kind="stable"), ::-1]
    picks = {"smallest": 0, "median": len(ordered) // 2, "largest": -1}
    return {name: ordered[at].tolist() for name, at in picks.items()} | {"distinct": len(np.unique(sizes, axis=0))}


def _sounds(sounds: np.ndarray | None) -> dict[str, Any] | None:
    if sounds is None or not len(sounds):
        return None
    seconds = dict(zip(("shortest", "median", "longest"), np.quantile(sounds[:, 0], (0, 0.5, 1)).tolist(), strict=True))
    return seconds | {"hours": float(sounds[:, 0].sum()) / 3600, "rates": np.unique(sounds[:, 1]).astype(int).tolist()}


def _videos(videos: np.ndarray | None) -> dict[str, Any] | None:
    """Their lengths are in frames, as clips are."""
    if videos is None or not len(videos):
        return None
    counts = np.quantile(videos[:, 1], (0, 0.5, 1)).astype(int).tolist()
    return dict(zip(("shortest", "median", "longest"), counts, strict=True)) | {"hours": videos[:, 0].sum() / 3600}


def _total(in_hours: float) -> str:
    """A length of time, in the unit that suits it."""
    seconds = 3600 * in_hours
    return duration(seconds) if seconds < 60 else f"{seconds / 60:.1f} minutes" if in_hours < 1 else hours(seconds)


def _summary(split: SplitReport) -> Iterator[str]:
    if videos := _videos(split.videos):
        spread = "shortest {shortest:,}, median {median:,}, longest {longest:,}".format(**videos)
        yield f"  videos: {_total(videos['hours'])}; in frames, {spread}"
    if sounds := _sounds(split.sounds):
        spread = "shortest {shortest:,.2f} s, median {median:,.2f} s, longest {longest:,.2f} s".format(**sounds)
        rates = ", ".join(map(str, sounds["rates"][:_LISTED]))
        yield f"  sounds: {_total(sounds['hours'])} at {rates} Hz; {spread}"
    if sizes := _sizes(split.sizes):
        smallest, median, largest = ("{}×{}".format(*sizes[name]) for name in ("smallest", "median", "largest"))
        spread = f"{sizes['distinct']:,} different; by area, smallest {smallest}, median {median}, largest {largest}"
        yield f"  image sizes: {spread if sizes['distinct'] > 1 else f'all {median}'}"
    if split.classes:
        counts = sorted(split.classes.items(), key=lambda entry: -entry[1])
        words = [f"{name}: {count:,}" for name, count in counts]
        if len(words) > _LISTED:
            words[_LISTED // 2 : -_LISTED // 2] = ["..."]
        yield f"  {split.counted} by class ({len(counts):,}): {', '.join(words)}"


def _findings(findings: list[Finding]) -> Iterator[str]:
    for fatal in (True, False):
        for kind, heading in KINDS.items():
            if alike := [finding for finding in findings if (finding.kind, finding.fatal) == (kind, fatal)]:
                count = "" if kind == "source" else f" ({len(alike):,})"
                yield f"  {'error' if fatal else 'warning'}: {heading}{count}"
                yield from (f"    {line}" for finding in alike[:_LISTED] for line in finding.message.split("\n"))
                if len(alike) > _LISTED:
                    yield f"    and {len(alike) - _LISTED:,} more, which --json lists"
