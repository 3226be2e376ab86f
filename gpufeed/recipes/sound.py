"""The steps of a sound field, checked against each other and against the source."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpufeed import transforms as T
from gpufeed.backends.torch import mel
from gpufeed.base.rng import Draws
from gpufeed.columns.sound import MAX_VALUES
from gpufeed.errors import ConfigError, GpufeedError, warn
from gpufeed.primitives import Geometry
from gpufeed.transforms.base import Transform, flatten, is_per_batch, is_random
from gpufeed.transforms.clips import Stretch

_CONTAINERS = (T.RandomApply, T.RandomChoice)
_MASKS = (T.FrequencyMasking, T.TimeMasking)
#: These treat every moment alike and leave padding silent, so a clip that follows them may be cut first.
_BEFORE_CLIPS = (T.RandomGain, T.GaussianNoise, *_CONTAINERS)
#: These keep what the values mean, so that only some samples of a batch may take them.
_OPTIONAL = (*_BEFORE_CLIPS, *_MASKS, T.MixUp)
_STEPS = (T.RandomClip, T.CenterClip, T.MelSpectrogram, T.AmplitudeToDB, T.Normalize, *_OPTIONAL)


@dataclass(frozen=True)
class SoundGroup:
    """A sound field, and what is done to it. The place of a step is the number of its stream of draws."""

    field: str
    rate: int
    channels: int
    transforms: tuple[Transform, ...]
    dtype: torch.dtype
    #: The field that MixUp mixes, and its number of classes if the data tells.
    labels: str | None = None
    classes: int = 0

    @functools.cached_property
    def clip(self) -> Stretch | None:
        return next((step for step in self.transforms if isinstance(step, Stretch)), None)

    @functools.cached_property
    def span(self) -> int | None:
        """The samples of a clip."""
        return None if self.clip is None else max(round((self.clip.seconds or 0) * self.rate), 1)

    @functools.cached_property
    def mel(self) -> T.MelSpectrogram | None:
        return next((step for step in self.transforms if isinstance(step, T.MelSpectrogram)), None)

    @functools.cached_property
    def shape(self) -> tuple[int | None, ...]:
        """Of one finished sample. Without a clip, its last axis is None."""
        if self.mel is None:
            return self.channels, self.span
        return self.channels, self.mel.n_mels, self.span and int(self.mel.frames(np.array(self.span)))

    @functools.cached_property
    def per_sample(self) -> int:
        """How many leading transforms need no other sample."""
        return len(list(itertools.takewhile(lambda step: not is_per_batch(step), self.transforms)))

    @property
    def mixes(self) -> bool:
        return self.per_sample < len(self.transforms)

    @functools.cached_property
    def random(self) -> bool:
        return any(map(is_random, self.transforms))

    @property
    def for_mixing(self) -> Geometry:
        """What MixUp needs to know of a batch."""
        return Geometry(np.ones((1, 2), np.int64), self.channels, False, classes=self.classes)


def check_steps(group: SoundGroup, transforms: Sequence[Transform]) -> None:
    """`transforms` are all of the pipeline's. An error's `key` starts with "transforms" or "output"."""
    if not group.dtype.is_floating_point:
        raise ConfigError("output: sound cannot be uint8. Use a float `dtype`.", key=("output", "dtype"))
    for number, step in enumerate(transforms):
        try:
            for part in () if isinstance(step, T.OnBatch) else flatten([step]):
                _check_place(part, flatten(transforms[:number]), inside=None if part is step else step)
                _check_arguments(part, group)
        except GpufeedError as error:
            error.key = ("transforms", number, *error.key)
            raise
    in_decibels = any(isinstance(step, T.AmplitudeToDB) for step in transforms)
    if group.dtype == torch.float16 and group.mel and not in_decibels:
        raise ConfigError(
            "output: float16 cannot hold the range of a spectrogram. Add `amplitude_to_db`, or use bfloat16.",
            key=("output", "dtype"),
        )


def _check_place(step: Transform, before: list[Transform], inside: Transform | None) -> None:
    def earlier(*kinds: type) -> Transform | None:
        return next((one for one in before if isinstance(one, kinds)), None)

    if type(step) not in _STEPS:
        known = ", ".join(kind.tag for kind in _STEPS)
        raise ConfigError(f"{step.tag} does not apply to sound. Remove it. The steps for sound are: {known}.")
    if last := earlier(T.OnBatch):
        raise ConfigError(f"{step.tag} follows OnBatch, which sees finished batches. Move it up.")
    if inside is not None and not isinstance(step, _OPTIONAL):
        raise ConfigError(f"{inside.tag} cannot hold {step.tag}, which all samples must take. Move it out.")
    if isinstance(step, _MASKS) and not earlier(T.MelSpectrogram):
        raise ConfigError(f"{step.tag} needs a spectrogram. Put `mel_spectrogram` before it.")
    if isinstance(step, Stretch):
        last = next((one for one in before if not isinstance(one, _BEFORE_CLIPS)), None)
    elif isinstance(step, T.MelSpectrogram | T.RandomGain):
        last = earlier(T.MelSpectrogram, T.AmplitudeToDB)
    elif isinstance(step, T.AmplitudeToDB):
        last = earlier(T.AmplitudeToDB)
    if last is not None:
        raise ConfigError(f"{step.tag} cannot follow {last.tag}. Move it up, or remove one of them.")


def _check_arguments(step: Transform, group: SoundGroup) -> None:
    if isinstance(step, Stretch) and step.seconds is None:
        raise ConfigError(f"{step.tag}: `frames` is for video. For sound, give `seconds`.", key="frames")
    if isinstance(step, Stretch) and (group.span or 0) * group.channels > MAX_VALUES:
        raise ConfigError(f"{step.tag}: a clip may have at most {MAX_VALUES:,} values. Shorten it.", key="seconds")
    if isinstance(step, T.MelSpectrogram):
        _check_mel(step, group)
    if isinstance(step, T.Normalize):
        if step.field is not None:
            raise ConfigError("normalize: `field` is for maps. For sound, give `mean` and `std`.", key="field")
        for key in (key for key in ("mean", "std") if len(getattr(step, key)) not in (1, group.channels)):
            raise ConfigError(f"normalize: `{key}` needs one value, or one for each of `channels`.", key=key)
    if isinstance(step, T.MixUp):
        if group.labels is None:
            raise ConfigError("mixup needs a class for each sound, which the source does not have. Remove the step.")
        widths = {one.num_classes or group.classes for one in flatten(group.transforms) if isinstance(one, T.MixUp)}
        if len(widths) > 1:
            raise ConfigError(f"mixup: the steps have {sorted(widths)} as `num_classes`. Give them one.")
        step.lower(group.for_mixing, Draws(0, np.arange(1)))


def _check_mel(step: T.MelSpectrogram, group: SoundGroup) -> None:
    if step.sample_rate not in (None, group.rate):
        raise ConfigError(
            f"mel_spectrogram: `sample_rate` is {step.sample_rate}, but the sound has {group.rate}. Remove it here, "
            "and give it to the source, which resamples.",
            key="sample_rate",
        )
    if step.f_min >= (highest := step.f_max or group.rate // 2):
        raise ConfigError(f"mel_spectrogram: `f_min` must be below the highest frequency, {highest:g}.", key="f_min")
    if group.span and not step.frames(np.array(group.span)):
        raise ConfigError(
            f"mel_spectrogram: the clip's {group.span} samples do not fill a frame. Lower `n_fft`.", key="n_fft"
        )
    try:
        mel.window(step)
    except (TypeError, RuntimeError) as error:
        raise ConfigError(f"mel_spectrogram: {step.window_fn} refuses `wkwargs` ({error}).", key="wkwargs") from None
    if empty := int((mel.filters(step, group.rate).amax(dim=1) == 0).sum()):
        warn(
            f"mel_spectrogram: {empty} of the {step.n_mels} bands hold no frequency, and are always 0. Lower `n_mels` "
            "or `f_max`, or raise `n_fft`."
        )
