"""Write a recognised data set out as a commented pipeline file."""

from __future__ import annotations

import contextlib
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from gpufeed.config.document import VERSION
from gpufeed.config.layers import TRAIN
from gpufeed.errors import plain
from gpufeed.io.urls import Url
from gpufeed.tools.init.survey import Candidate, Omission

_NORMALIZE = "normalize: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}  # ImageNet's statistics"
_PLAIN_TEXT = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)$)([^\W\d]|/|\.\.?/)([\w./ -]*[\w/])?", re.I)


@dataclass(frozen=True)
class _Steps:
    """The lines of `transforms`: for training, and for the other splits if theirs differ."""

    batch_size: int
    training: tuple[str, ...] = ()
    evaluation: tuple[str, ...] | None = None


_CLASSIFICATION = _Steps(
    64,
    ("random_resized_crop: {size: 224}", "random_horizontal_flip", _NORMALIZE),
    ("resize: {size: 256}", "center_crop: {size: 224}", _NORMALIZE),
)
_DETECTION = _Steps(
    4, ("random_horizontal_flip  # boxes follow. torchvision's detectors resize and normalise for themselves",), ()
)
_LOG_MEL = (
    "mel_spectrogram: {n_fft: 400, hop_length: 160, n_mels: 64}",
    "amplitude_to_db: {top_db: 80}",
    "normalize: {mean: -20, std: 20}  # rough figures for recordings in decibels",
)
_SOUND = _Steps(
    64,
    (
        "random_clip: {seconds: $seconds}  # a shorter file ends in silence",
        "random_gain: {decibels: [-6, 6]}",
        *_LOG_MEL,
        "frequency_masking: {freq_mask_param: 8}",
        "time_masking: {time_mask_param: 40, p: 0.2}",
    ),
    ("center_clip: {seconds: $seconds}", *_LOG_MEL),
)
#: A clip would no longer match its text.
_TRANSCRIBED = _Steps(16, _SOUND.training[1:], _LOG_MEL)
_VIDEO = _Steps(
    8,
    ("random_clip: {frames: 16, stride: 2}  # its frames get the same crop and flip", *_CLASSIFICATION.training),
    ("center_clip: {frames: 16, stride: 2}", *(_CLASSIFICATION.evaluation or ())),
)
_LANDMARKS = _Steps(
    64,
    ("resize: {size: [256, 256]}  # keypoints follow", "random_affine: {degrees: 15, scale: [0.9, 1.1]}", _NORMALIZE),
    ("resize: {size: [256, 256]}", _NORMALIZE),
)
_TO_SIGNED = "normalize: {mean: 0.5, std: 0.5}  # from [0, 1] to [-1, 1]"
_CAPTIONED = _Steps(4, ("resize: {size: 512}", "center_crop: {size: 512}", _TO_SIGNED))
_STEPS = {
    **dict.fromkeys(("audio_folder", "audio_table"), _SOUND),
    **dict.fromkeys(("video_folder", "video_table"), _VIDEO),
    **dict.fromkeys(("image_folder", "image_table", "webdataset"), _CLASSIFICATION),
    **dict.fromkeys(("detection_csv", "coco", "voc", "yolo"), _DETECTION),
    "segmentation": _Steps(
        8,
        ("random_resized_crop: {size: 256, scale: [0.5, 1.0]}  # masks follow", "random_horizontal_flip", _NORMALIZE),
        ("resize: {size: [256, 256]}", _NORMALIZE),
    ),
    "image_pairs": _Steps(
        16,
        (
            "random_crop: {size: $crop, pad_if_needed: true}  # in the smaller picture's pixels",
            "random_horizontal_flip",
        ),
        ("center_crop: {size: $crop}",),
    ),
    "torchvision": _Steps(128, (_TO_SIGNED,)),
    "table": _Steps(256, ("standardize  # with the training split's means and deviations",)),
    "arrays": _Steps(64),
}

Part = Candidate | float | dict[str, Any]


@dataclass(frozen=True)
class Draft:
    train: Candidate
    #: The other splits: each with its own data, or the fraction or the `where` that it holds out.
    others: dict[str, Part]
    #: Splits that cannot be had, each with the reason.
    dropped: tuple[tuple[Part, Omission], ...] = ()
    #: The length of a clip of sound.
    seconds: float = 4

    @property
    def used(self) -> dict[str, Candidate]:
        others = {name: own for name, own in self.others.items() if isinstance(own, Candidate)}
        return {TRAIN: self.train, **others}


def pipeline_text(draft: Draft, file: Path, left_out: Iterable[Omission] = ()) -> str:
    """The text of `file`, whose folder its paths start from."""
    return "".join(f"{plain(line)}\n" for line in _lines(draft, file, left_out))


def _lines(draft: Draft, file: Path, left_out: Iterable[Omission]) -> Iterator[str]:
    source, folder = draft.train.source, file.parent
    steps = _steps_for(draft.train)
    yield f"# Try it with `gpufeed check {_one_line(file.name)}` and `gpufeed preview {_one_line(file.name)}`."
    yield from (f"# Left out: {_one_line(str(omission))}" for omission in left_out)
    yield f"version: {VERSION}\n"
    is_remote = isinstance(draft.train.paths[0], Url)
    yield "source:" if is_remote else "source:  # paths start from this file's folder"
    yield from _settings(source, draft.train.reasons, folder, "  ")
    if steps.training and draft.train.takes_steps:
        yield "\ntransforms:"
        yield from (f"  - {_filled(step, draft)}" for step in steps.training)
    yield f"\nloader:  # any argument of gpufeed.DataLoader\n  batch_size: {steps.batch_size}\n  shuffle: true"
    if draft.train.fields:
        yield f"\noutput:\n  fields: {_value(list(draft.train.fields), folder)}  # text arrives as a list of strings"
    if draft.others or draft.train.where:
        yield "\nsplits:  # each overrides the above, and takes its classes and statistics from train"
        yield f"  train: {_value({'where': draft.train.where[TRAIN]} if draft.train.where else {}, folder)}"
    for name, own in draft.others.items():
        yield f"  {name}:"
        if isinstance(own, float):
            yield f"    fraction: {own:g}  # held out from train: the same samples in every run"
        elif isinstance(own, dict):
            yield f"    where: {_value(own, folder)}"
        else:
            yield "    source:"
            differing = {key: value for key, value in own.source.items() if source.get(key) != value}
            yield from _settings(differing, {}, folder, "      ")
        if steps.evaluation is not None:
            yield "    transforms:" + ("" if steps.evaluation else " []")
            yield from (f"      - {_filled(step, draft).partition('  #')[0]}" for step in steps.evaluation)


def _steps_for(train: Candidate) -> _Steps:
    if train.source["type"] == "image_table" and "keypoints" in train.source:
        return _LANDMARKS
    if train.fields:
        return _TRANSCRIBED if train.source["type"] == "audio_table" else _CAPTIONED
    return _STEPS[train.source["type"]]


def _filled(step: str, draft: Draft) -> str:
    return step.replace("$seconds", f"{draft.seconds:g}").replace("$crop", str(draft.train.crop))


def guesses(candidate: Candidate, folder: Path) -> Iterator[str]:
    """The settings that are guesses, as the file has them."""
    for key, value in candidate.source.items():
        if key in candidate.reasons:
            if key == "fields":
                value = {name: own.get("kind", "value") for name, own in value.items()}
            yield f"{key}: {textwrap.shorten(_value(value, folder), 200)}  # {candidate.reasons[key]}"


def _settings(settings: Mapping[str, Any], reasons: Mapping[str, str], folder: Path, indent: str) -> Iterator[str]:
    for key, value in settings.items():
        comment = f"  # {_one_line(reasons[key])}" if key in reasons else ""
        if key == "fields":
            yield f"{indent}{key}:{comment}"
            yield from (f"{indent}  {_value(name, folder)}: {_value(own, folder)}" for name, own in value.items())
        else:
            yield f"{indent}{key}: {_value(value, folder)}{comment}"


def _value(value: Any, folder: Path) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_value(key, folder)}: {_value(item, folder)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(_value(item, folder) for item in value)}]"
    if isinstance(value, Path | Url):
        value = _address(value) if isinstance(value, Url) else _from(folder, value)
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    if _PLAIN_TEXT.fullmatch(value):
        return value
    if value.isprintable():
        return "'{}'".format(value.replace("'", "''"))
    return '"{}"'.format(
        "".join(one if one.isprintable() and one not in '"\\' else f"\\U{ord(one):08x}" for one in value)
    )


def _address(url: Url) -> str:
    """On the web a name's special characters stay quoted, but not the signs of a pattern or a partition."""
    return re.sub("%(2A|2C|3D|7B|7D)", lambda sign: unquote(sign[0]), url.address) if url.is_web else url.address


def _from(folder: Path, path: Path) -> str:
    """Relative where the two are likely to be moved together."""
    with contextlib.suppress(ValueError):  # on Windows, another drive
        relative = Path(os.path.relpath(path, folder))
        if relative.parts.count("..") < 2:
            return f"./{relative.as_posix()}" if str(relative).startswith("~") else relative.as_posix()
    return path.as_posix()


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())
