"""soundfile decodes each file, soxr resamples it, and torchaudio transforms its clip."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.utils.data import default_collate
from torchvision.transforms import v2

from gpufeed import transforms as T
from gpufeed.columns.sound import SoundFiles
from gpufeed.io.sound.file import libraries
from gpufeed.recipes.recipe import Recipe
from gpufeed.recipes.sound import SoundGroup
from gpufeed.tools.bench.baselines.reading import Inexpressible
from gpufeed.transforms.base import Transform

Step = Callable[[torch.Tensor], torch.Tensor]


class WithTorchaudio:
    def __init__(self, recipe: Recipe) -> None:
        self._group = group = cast(SoundGroup, recipe.sound)
        if any(not isinstance(step, T.MixUp) for step in group.transforms[group.per_sample :]):
            raise Inexpressible("can only mix as its last step")
        own = group.transforms[: group.per_sample]
        self._steps = [_step(step, group.rate) for step in own if step is not group.clip]

    def __call__(self, recipe: Recipe, row: int) -> dict[str, Any]:
        (soundfile, soxr), group = libraries(), self._group
        with cast(SoundFiles, recipe.columns[group.field]).files.open(row) as file:
            samples, rate = soundfile.read(getattr(file, "name", file), dtype="float32", always_2d=True)
        sound = torch.from_numpy(samples)
        if sound.shape[1] != group.channels:
            sound = sum(sound.unbind(1), torch.zeros(())).div_(sound.shape[1])[:, None].repeat(1, group.channels)
        sound = (sound if rate == group.rate else torch.from_numpy(soxr.resample(sound.numpy(), rate, group.rate))).T
        length = sound.shape[1]
        if group.clip is not None and group.span:
            spare, length = max(length - group.span, 0), min(length, group.span)
            start = int(torch.randint(spare + 1, ())) if group.clip.random else spare // 2
            sound = torch.nn.functional.pad(sound[:, start : start + length], (0, group.span - length))
        for step in self._steps:
            sound = step(sound)
        length = int(group.mel.frames(cast(Any, length))) if group.mel else length
        return {group.field: sound.to(group.dtype), "length": length}


class PaddingCollate:
    """Pads sounds to the longest, and mixes them."""

    def __init__(self, recipe: Recipe) -> None:
        self._fields, self._pack, self._group = recipe.fields, recipe.pack, cast(SoundGroup, recipe.sound)

    def __call__(self, samples: Sequence[tuple[Any, ...]]) -> Any:
        group, batch = self._group, dict[str, Any]()
        for name, parts in zip(self._fields, zip(*samples, strict=True), strict=True):
            if name == group.field and not group.clip:
                longest = max(part.shape[-1] for part in parts)
                parts = tuple(torch.nn.functional.pad(part, (0, longest - part.shape[-1])) for part in parts)
            batch[name] = default_collate(list(parts))
        for step in cast(Sequence[T.MixUp], group.transforms[group.per_sample :]):
            sound, labels = (
                batch[group.field],
                batch.get(group.labels or "", torch.zeros(len(samples), dtype=torch.long)),
            )
            mix = v2.MixUp(alpha=step.alpha, num_classes=step.num_classes or group.classes)
            mixed, batch[group.labels or ""] = mix(sound.reshape(len(sound), 1, -1, sound.shape[-1]), labels)
            batch[group.field] = mixed.view_as(sound)
        return self._pack(tuple(batch[name] for name in self._fields))


@dataclasses.dataclass(frozen=True)
class _ByHand:
    """The steps that torchaudio lacks, as its users write them."""

    step: T.RandomGain | T.GaussianNoise | T.Normalize

    def __call__(self, sound: torch.Tensor) -> torch.Tensor:
        step = self.step
        if isinstance(step, T.RandomGain):
            return sound * 10 ** (float(torch.empty(()).uniform_(*step.decibels)) / 20)
        if isinstance(step, T.GaussianNoise):
            noisy = torch.empty_like(sound).normal_(step.mean, step.sigma).add_(sound)
            return noisy.clamp_(-1, 1) if step.clip and sound.ndim == 2 else noisy
        mean, std = (torch.tensor(numbers).view(-1, *[1] * (sound.ndim - 1)) for numbers in (step.mean, step.std))
        return (sound - mean) / std


def _step(step: Transform, rate: int) -> Step:
    if isinstance(step, T.RandomGain | T.GaussianNoise | T.Normalize):
        return _ByHand(step)
    if isinstance(step, T.RandomApply | T.RandomChoice):
        inner = [_step(child, rate) for child in step.transforms]
        return getattr(v2, type(step).__name__)(inner, list(step.p) if isinstance(step.p, tuple) else step.p)
    try:
        import torchaudio
    except (ImportError, OSError):
        raise Inexpressible("is not installed") from None
    arguments = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
    if isinstance(step, T.MelSpectrogram):
        arguments |= {"sample_rate": rate, "window_fn": getattr(torch, step.window_fn), "onesided": None}
    return getattr(torchaudio.transforms, type(step).__name__)(**arguments)
