"""Load a batch of sound, and run its steps on all of it at once, in torch.

Two kinds of padding lie behind a sound. A clip fills a short file up with silence, which is the sample's own and goes
through the steps with it. Without a clip, the batch is as long as its longest sample. That padding depends on the
neighbours, so no step may read it, and it is zero after each.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch

from gpufeed import transforms as T
from gpufeed.backends import noise
from gpufeed.backends.torch import mel
from gpufeed.base import devices
from gpufeed.base.rng import Draws
from gpufeed.columns import Loading, Selection
from gpufeed.columns.sound import Cut, SoundFiles
from gpufeed.primitives import Mix
from gpufeed.recipes.fetcher import Part, Values
from gpufeed.recipes.sound import SoundGroup
from gpufeed.runtime.mixing import mix_labels, require_classes
from gpufeed.transforms.base import Transform, flatten, is_per_batch

#: What torchaudio takes for silence, before the logarithm.
_QUIETEST = 1e-10


@dataclass(frozen=True)
class Sounds:
    """A batch of sound between two steps. A step may change its `values` in place."""

    #: (N, C, T), or (N, C, bands, T).
    values: torch.Tensor
    #: How much of the last axis comes from each file, and how much is the sample's own, with a clip's silence.
    lengths: np.ndarray
    sizes: np.ndarray
    labels: torch.Tensor | None = None

    def on_device(self, numbers: np.ndarray, dtype: type = np.float32) -> torch.Tensor:
        """Numbers for the leading axes, in a shape that the values broadcast with."""
        shape = (*numbers.shape, *[1] * (self.values.ndim - numbers.ndim))
        return devices.send(numbers.astype(dtype).reshape(shape), self.values.device)

    def past(self, ends: np.ndarray) -> torch.Tensor:
        """True from each sample's end on."""
        return torch.arange(self.values.shape[-1], device=self.values.device) >= self.on_device(ends, np.int64)

    def fill_past(self, ends: np.ndarray, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
        return values if ends.min() == values.shape[-1] else values.masked_fill_(self.past(ends), fill)

    def with_values(self, values: torch.Tensor) -> Sounds:
        return replace(self, values=self.fill_past(self.sizes, values))


class SoundProgram:
    """Loads a group of sound and runs its steps on one device. Any number of threads may use one."""

    def __init__(self, group: SoundGroup, device: torch.device) -> None:
        self._group = group
        if group.mel is not None:
            self._tables = [
                devices.send(one, device) for one in (mel.window(group.mel), mel.filters(group.mel, group.rate))
            ]
            devices.drain(device)  # other streams will read them
        steps = flatten(group.transforms)
        mixup = next((step for step in steps if isinstance(step, T.MixUp)), None)
        #: Gives labels the form of mixed ones, which they must also have in a batch that happens not to be mixed.
        self._unmixed = None if mixup is None else Mix(1.0, mixup.num_classes or group.classes)

    def make(self, part: Part, plain: Values, loadings: Mapping[str, Loading], draws: Draws, mixes: bool) -> Values:
        """Load and transform one batch's sound, and return the fields that depend on it.

        `plain` has the other fields. Without `mixes`, the steps that mix samples are left out.
        """
        group = self._group
        sounds = self._load(cast(SoundFiles, part.columns[group.field]), part.selection, loadings[group.field], draws)
        if mixes and group.mixes:
            labels, on_host = None, None
            if group.labels in plain:
                labels, on_host = plain[group.labels][0], part.columns[group.labels].data[part.selection.rows]
            sounds = self.mix(sounds, labels, on_host, draws)
        return {
            name: [value] for name, value in self.fields(sounds, part.recipe.fields, mixes or not group.mixes).items()
        }

    def _load(self, column: SoundFiles, selection: Selection, loading: Loading, draws: Draws) -> Sounds:
        """The clips, after all steps that need no other sample."""
        group, cut = self._group, None
        if (clip := group.clip) is not None and (span := group.span):
            own = draws.step(group.transforms.index(clip))
            cut = Cut(span, lambda places, lengths: clip.starts(lengths, span, own.take(places)))
        values, lengths = column.load_waves(selection, loading, cut)
        sounds = Sounds(values, lengths, lengths if cut is None else np.full(len(lengths), cut.span))
        return self._run(sounds, range(group.per_sample), draws)

    def mix(self, sounds: Sounds, labels: torch.Tensor | None, on_host: Any, draws: Draws) -> Sounds:
        """Apply the steps from the first that mixes samples. `on_host` holds the same labels."""
        assert self._unmixed is not None
        if labels is not None:
            require_classes(self._unmixed, on_host)
            sounds = replace(sounds, labels=mix_labels(self._unmixed, labels))
        return self._run(sounds, range(self._group.per_sample, len(self._group.transforms)), draws)

    def fields(self, sounds: Sounds, names: Sequence[str], finished: bool = True) -> dict[str, torch.Tensor]:
        """Those of the `names` that this program makes. Sound that is yet to be mixed stays float32."""
        group = self._group
        made = {group.field: sounds.values.to(group.dtype) if finished else sounds.values}
        if "length" in names:
            made["length"] = devices.send(sounds.lengths, sounds.values.device)
        if sounds.labels is not None and group.labels is not None:
            made[group.labels] = sounds.labels
        return made

    def _run(self, sounds: Sounds, numbers: range, draws: Draws) -> Sounds:
        steps = self._group.transforms
        for number in numbers:
            sounds = self._apply(steps[number], sounds, draws.step(number), {type(step) for step in steps[:number]})
        return sounds

    def _apply(self, step: Transform, sounds: Sounds, draws: Draws, before: set[type]) -> Sounds:
        """Run one step. `before` are the kinds of step that have run, which say what the values are by now."""
        values = sounds.values
        match step:
            case T.RandomGain():
                values.mul_(sounds.on_device(step.factors(draws)))
            case T.GaussianNoise():
                full_scale = before.isdisjoint((T.MelSpectrogram, T.AmplitudeToDB, T.Normalize))
                _add_noise(step, sounds, draws, step.clip and full_scale)
            case T.MelSpectrogram():
                values = mel.spectrogram(step, values, sounds.sizes, *self._tables)
                sounds = Sounds(values, step.frames(sounds.lengths), step.frames(sounds.sizes), sounds.labels)
                return sounds.with_values(values)
            case T.AmplitudeToDB():
                return _in_decibels(step, sounds)
            case T.FrequencyMasking():
                _mask(sounds, step.runs(np.full(len(values), values.shape[2]), values.shape[1], draws), axis=2)
            case T.TimeMasking():
                _mask(sounds, step.runs(sounds.lengths, values.shape[1], draws), axis=3)
            case T.Normalize():
                mean, std = (sounds.on_device(np.array([numbers])) for numbers in (step.mean, step.std))
                return sounds.with_values(values.sub_(mean).div_(std))
            case T.MixUp():
                [mix] = step.lower(self._group.for_mixing, draws)
                assert isinstance(mix, Mix)
                return _mixed(mix, sounds, zero_is_silence=T.AmplitudeToDB not in before)
            case T.RandomApply() | T.RandomChoice():
                return self._choose(step, sounds, draws, before)
        return sounds

    def _choose(self, step: T.RandomApply | T.RandomChoice, sounds: Sounds, draws: Draws, before: set[type]) -> Sounds:
        """Run a random choice of steps.

        Each option runs on the whole batch, and each sample keeps the result of the one that it has drawn.
        """
        options, choice = step.drawn(draws)
        result = sounds
        for number, option in enumerate(options):
            if not option or (is_per_batch(step) and number != choice[0]):
                continue
            changed = replace(sounds, values=sounds.values.clone())
            for place, inner in enumerate(option):
                changed = self._apply(inner, changed, draws.step(number).step(place), before)
            if is_per_batch(step):
                return changed
            chosen = sounds.on_device(choice == number, bool)
            result = replace(sounds, values=torch.where(chosen, changed.values, result.values))
        return result


def _add_noise(step: T.GaussianNoise, sounds: Sounds, draws: Draws, clip: bool) -> None:
    """Add Gaussian noise in place.

    A value's noise follows from its time and its row, so it is the same however long the batch is.
    """
    values = sounds.values
    rows = values.shape[1:-1].numel()
    places = torch.arange(values.shape[-1] * rows, dtype=torch.int32, device=values.device)
    places = places.view(-1, rows).T.contiguous().view(values.shape[1:])
    low, high = (sounds.on_device(half, np.int32) for half in noise.halves(draws.bits()).T)
    values.add_(sounds.fill_past(sounds.lengths, noise.hashed(places, low, high).mul_(step.sigma).add_(step.mean)))
    if clip:
        values.clamp_(-1, 1)


def _in_decibels(step: T.AmplitudeToDB, sounds: Sounds) -> Sounds:
    values = sounds.values.clamp_(min=_QUIETEST).log10_().mul_(10 if step.stype == "power" else 20)
    if step.top_db is not None:  # the padding is as quiet as can be, so it is never a sample's highest value
        values.clamp_(min=values.amax(dim=tuple(range(1, values.ndim)), keepdim=True) - step.top_db)
    return sounds.with_values(values)


def _mask(sounds: Sounds, runs: np.ndarray, axis: int) -> None:
    """Set each sample's run of frequencies or of frames to zero, in place."""
    starts, ends = devices.send(runs, sounds.values.device)[..., None]
    places = torch.arange(sounds.values.shape[axis], device=starts.device)
    sounds.values.masked_fill_(((places >= starts) & (places < ends)).unsqueeze(5 - axis), 0)


def _mixed(mix: Mix, sounds: Sounds, zero_is_silence: bool) -> Sounds:
    """Each sample blended with the one before it. In decibels, where one of the two has ended, the other goes on."""
    own, others = sounds.values, sounds.values.roll(1, 0)
    values = others.lerp(own, mix.share)
    if not zero_is_silence and sounds.sizes.min() < own.shape[-1]:
        values = torch.where(sounds.past(np.minimum(sounds.sizes, np.roll(sounds.sizes, 1))), own + others, values)
    lengths, sizes = (np.maximum(ends, np.roll(ends, 1)) for ends in (sounds.lengths, sounds.sizes))
    return Sounds(values, lengths, sizes, None if sounds.labels is None else mix_labels(mix, sounds.labels))


def collated(group: SoundGroup, batch: dict[str, Any], draws: Draws) -> dict[str, torch.Tensor]:
    """The sound's fields for `Pipeline.collate`. In its `batch`, the sound is still a list of single samples."""
    parts, program = batch[group.field], SoundProgram(group, devices.CPU)
    sizes = np.array([part.shape[-1] for part in parts])
    values = torch.stack([torch.nn.functional.pad(part, (0, int(sizes.max()) - part.shape[-1])) for part in parts])
    sounds = Sounds(values, batch["length"].numpy() if "length" in batch else sizes, sizes)
    if group.mixes:
        labels = batch.get(group.labels or "")
        sounds = program.mix(sounds, labels, labels, draws)
    return program.fields(sounds, list(batch))
