"""What the fast engines run: the form shared by a Pipeline and a recognised Dataset."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch.utils.data import Dataset

from gpufeed.base import private
from gpufeed.columns import Array, Column, Selection
from gpufeed.errors import DataError, Declined, UnreadableSamples, unreadable
from gpufeed.io.files import Files
from gpufeed.order.requests import BatchRequest
from gpufeed.primitives import Convert
from gpufeed.recipes.fetcher import Fetcher, Part, Values
from gpufeed.recipes.output import TargetForm
from gpufeed.recipes.sound import SoundGroup
from gpufeed.recipes.watch import Watch
from gpufeed.sources.detection.objects import Objects
from gpufeed.sources.fetching import Fetched, Known
from gpufeed.sources.samples import Samples
from gpufeed.transforms.base import Transform, is_alike_for_all, is_per_batch, is_random
from gpufeed.transforms.mosaic import Mosaic

_PROBES = 8


class Fallback(Protocol):
    """A dataset's own code. It makes any batch on which the fast path meets trouble, and so gives its own result."""

    def fetch(self, indices: list[Any], why: str, known: Known | None) -> Fetched:
        """The finished batch. `why` is what the fast path met. Without `known`, a failure raises its own exception."""


@dataclass(frozen=True, eq=False)
class FieldGroup:
    """Fields that one draw moves together: pixels, and perhaps the objects on them."""

    pixels: tuple[str, ...]
    transforms: tuple[Transform, ...] = ()
    #: The last step of each image.
    finish: Convert = field(default_factory=Convert)
    objects: str | None = None
    #: The field that MixUp and CutMix mix.
    labels: str | None = None
    #: For a swapped dataset: the number that keys each random transform's draws, which groups may share. Fixed steps
    #: have none, so adding one shifts no draw. With None, each group draws for itself, keyed by the transforms' places.
    draw_numbers: tuple[int, ...] | None = None
    #: Whether images of different sizes give a list, and not an error.
    ragged: bool = False
    #: The steps of each view, which follow `transforms`. With any, each field is a list with a batch for each.
    views: tuple[tuple[Transform, ...], ...] = ()
    #: The fields of keypoints that belong to no object.
    points: tuple[str, ...] = ()
    targets: TargetForm = field(default_factory=TargetForm)

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        """All that it moves."""
        return *self.pixels, *self.points, *filter(None, [self.objects])

    @functools.cached_property
    def mosaic(self) -> int | None:
        """The place of the step that makes mosaics, if it has one."""
        return next((place for place, step in enumerate(self.transforms) if isinstance(step, Mosaic)), None)

    @property
    def needs_whole_batch(self) -> bool:
        """Whether a sample's pixels or their size depend on the others of its batch, even before any are mixed."""
        return self.mosaic is not None or self.targets.padded

    @functools.cached_property
    def each_view(self) -> tuple[FieldGroup, ...]:
        """For each view, a group with all the steps that lead to it. Without views, this one."""
        return tuple(replace(self, transforms=self.transforms + view, views=()) for view in self.views) or (self,)

    @functools.cached_property
    def numbers(self) -> list[int]:
        """The number that keys each transform's draws."""
        if self.draw_numbers is None:
            return list(range(len(self.transforms)))
        numbers = iter(self.draw_numbers)
        return [next(numbers) if is_random(transform) else 0 for transform in self.transforms]

    @functools.cached_property
    def per_sample(self) -> int:
        """How many leading transforms need no other sample."""
        return _leading(self.transforms, lambda transform: not is_per_batch(transform))

    @functools.cached_property
    def drawn(self) -> int:
        """How many of those are lowered for each batch. The others only convert, and are lowered once."""
        closing = () if self.views else self.transforms[: self.per_sample][::-1]
        return self.per_sample - _leading(closing, is_alike_for_all)

    @functools.cached_property
    def same_each_epoch(self) -> int:
        """How many leading transforms give the same 8-bit pixels in every epoch."""
        return _leading(self.transforms, lambda one: not (is_random(one) or one.leaves_eight_bits))

    @functools.cached_property
    def random(self) -> bool:
        return any(map(is_random, itertools.chain(self.transforms, *self.views)))

    @property
    def mixes(self) -> bool:
        return self.per_sample < len(self.transforms)


@dataclass(frozen=True, eq=False)
class Recipe(Fetcher):
    """Data, the steps on it, and the shape of a batch. As a fetcher it gives one part, which is itself."""

    samples: Samples
    #: The columns of a batch, and what makes the batch from a sequence of their values.
    fields: tuple[str, ...]
    groups: tuple[FieldGroup, ...] = ()
    pack: Callable[[Any], Any] = list
    #: The user's functions on each finished batch.
    after: tuple[Callable[[Any], Any], ...] = ()
    #: The object that holds the data. Cached pixels and constant uploads live as long as it does.
    owner: object = None
    fallback: Fallback | None = None
    #: False where a user's code makes the columns, so that nothing may be read ahead of its epoch.
    same_all_pass: bool = True
    #: Whether the columns are copies that `cache=True` has made of a dataset's samples.
    copied: bool = False
    #: Whether a batch may show the type of an index, so that it is only right for those that collate to int64.
    shows_index: bool = False
    #: For arrays that are read through a table of indices: the array's row for each row of the samples.
    picks: Mapping[str, np.ndarray] = field(default_factory=dict)
    #: The user's `collate_fn`, for the batches that are Uncollated.
    collate_fn: Callable[[Any], Any] | None = None
    #: Whether the fields were laid out for a swapped dataset's `collate_fn`, so that the first may be any part.
    for_own_collate: bool = False
    #: For a swapped dataset that the loop may change during a pass: what the recipe was read from.
    watch: Watch | None = None
    #: For a source of sound, which has no `groups`.
    sound: SoundGroup | None = None

    def checked(self, request: BatchRequest) -> BatchRequest:
        """Only a swapped dataset's own code knows what a negative index means to it, so its indices do not wrap."""
        length = self.samples.length if self.samples.rows is None else len(self.samples.rows)
        try:
            indices = np.asarray(request.indices)
        except (TypeError, ValueError, RuntimeError):
            indices = np.empty(0)
        if self.shows_index and indices is not request.indices and indices.dtype != np.int64:
            problem = f"the sampler gave indices of {indices.dtype}, which reach the samples. Let it give Python's"
        elif (plain := self._counted_from_zero(indices, length)) is not None:
            return request if plain is request.indices else replace(request, indices=plain)
        else:
            problem = f"the sampler gave {list(request.indices)[:8]}, which are not all indices below {length}"
        raise IndexError(problem) if self.fallback is None else Declined(problem)

    def _counted_from_zero(self, indices: np.ndarray, length: int) -> np.ndarray | None:
        if indices.ndim != 1 or indices.dtype.kind not in "iu" or not len(indices):
            return None
        lowest = indices.min()
        if lowest < (-length if self.fallback is None else 0) or indices.max() >= length:
            return None
        return (indices % length if lowest < 0 else indices).astype(np.int64, copy=False)

    def fetch(self, request: BatchRequest, known: Known | None) -> Fetched:
        samples = self.samples
        rows = request.indices if samples.rows is None else samples.rows[request.indices]
        return Fetched(samples.columns, rows) if samples.reader is None else samples.reader.fetch(rows, known or {})

    def parts(self, request: BatchRequest, fetched: Fetched) -> list[Part]:
        keys = fetched.rows if self.samples.reader is None else self.samples.rows_of(request.indices)
        return [Part(self, fetched.columns, Selection(fetched.rows, keys, request.sizes), np.arange(len(keys)))]

    def collate(self, fetched: Fetched, made: Sequence[tuple[Part, Values]], device: torch.device) -> list[Any]:
        [(_, values)] = made
        return list(map(self.pack, zip(*map(values.__getitem__, self.fields), strict=True)))

    def falls_back(self, error: Exception, fetched: Fetched | None, raises: bool) -> bool:
        declined = isinstance(error, Declined) or (isinstance(error, DataError) and raises)
        return declined and self.fallback is not None

    def fall_back(self, error: Exception, request: BatchRequest, fetched: Fetched | None, raises: bool) -> Fetched:
        assert self.fallback is not None
        why = unreadable(error.reasons) if isinstance(error, UnreadableSamples) else error
        made = self.fallback.fetch(request.listed(), str(why), None if raises else {})
        return Fetched(failures=made.failures) if made.failures else made

    @property
    def follows_torch(self) -> bool:
        """Whether its steps stand for another library's, and so draw from torch's generator unless there is a seed."""
        return any(group.draw_numbers is not None for group in self.groups)

    @property
    def in_workers(self) -> bool:  # type: ignore[override]
        return self.samples.reader is not None and self.samples.reader.in_workers

    @property
    def holds_objects(self) -> bool:  # type: ignore[override]
        return self.collate_fn is not None

    @functools.cached_property
    def has_pictures(self) -> bool:  # type: ignore[override]
        in_files = bool(self.files) and self.sound is None
        return in_files or any(name not in self.arrays for group in self.groups for name in group.pixels)

    @functools.cached_property
    def mixes(self) -> bool:
        return any(group.mixes for group in self.groups) or bool(self.sound and self.sound.mixes)

    @functools.cached_property
    def random(self) -> bool:
        return any(group.random for group in self.groups) or bool(self.sound and self.sound.random)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        """The columns that a batch reads."""
        names = [*self.fields, *(name for group in self.groups for name in group.fields)]
        names += [self.sound.field] if self.sound else []
        return {name: self.samples.columns[name] for name in names}

    @functools.cached_property
    def arrays(self) -> dict[str, Array]:  # type: ignore[override]
        """The columns from which batches are gathered."""
        return {name: cast(Array, column) for name, column in self.columns.items() if column.data is not None}

    @functools.cached_property
    def files(self) -> dict[str, Files]:  # type: ignore[override]
        """The files of each column that reads some."""
        return {name: column.files for name, column in self.columns.items() if column.files is not None}

    @functools.cached_property
    def decodes_images(self) -> bool:  # type: ignore[override]
        """Whether some of its files are encoded images, and not arrays."""
        return self.has_pictures and any(self.columns[name].from_images for name in self.files)

    @functools.cached_property
    def same_in_every_pass(self) -> bool:
        """Whether it refers to nothing that its user can edit, so that it can be kept from one pass to the next."""
        return self.same_all_pass and not self.picks and all(column.never_changes for column in self.columns.values())

    def rows_in(self, name: str, rows: np.ndarray) -> np.ndarray:
        return self.picks[name][rows] if name in self.picks else rows

    def objects(self, group: FieldGroup) -> Objects | None:
        return cast(Objects, self.columns[group.objects]) if group.objects else None

    def leading_field(self, group: FieldGroup) -> str:
        """The field whose channels and dtype the transforms see."""
        return next((name for name in group.pixels if self.columns[name].kind == "image"), group.pixels[0])

    def last_step(self, group: FieldGroup, name: str) -> Convert:
        """What gives a pixel field its dtype and layout."""
        column = self.columns[name]
        if column.kind == "mask":
            floats = column.spec is not None and column.spec.dtype.is_floating_point
            return Convert(column.dtype or (column.spec.dtype if floats else torch.int64), scaling="none")  # type: ignore[union-attr]
        if column.kind == "map":
            return Convert(torch.float32, scaling="none", channels_last=group.finish.channels_last)
        if group.mixes:
            return replace(group.finish, dtype=torch.float32)
        # Only where nothing is drawn or decoded can a batch have the stock loader's very bits.
        held = name in self.arrays or (group.ragged and name not in self.files)
        return replace(group.finish, exact=True) if held and not group.random else group.finish

    def marks(self) -> list[float] | None:
        """A number for each of a few samples, so that a checkpoint is not resumed on another dataset.

        Only the first field is read, as labels may be edited during training. Stored states hold these numbers, so
        the way that they are made is part of the format.
        """
        count, column = len(self.samples), self.columns[self.fields[0]]
        if not self.same_all_pass or not count or self.for_own_collate:
            return None
        rows = self.samples.rows_of(np.arange(_PROBES) * (count - 1) // (_PROBES - 1))
        rows = self.rows_in(self.fields[0], rows)
        marks = [mark for row in rows.tolist() if (mark := column.mark(row)) is not None]
        return marks or None

    def class_count(self, group: FieldGroup | SoundGroup) -> int:
        """The width of the labels that MixUp and CutMix give, or 0 if the data does not tell."""
        labels = self.samples.columns.get(group.labels or "")
        shape = labels.spec.shape if labels is not None and labels.spec else ()
        return (shape[0] or 0) if len(shape) == 1 else len(self.samples.classes)

    def select(self, indices: np.ndarray) -> Recipe:
        """The recipe for some of the samples."""
        return replace(self, samples=replace(self.samples, rows=self.samples.rows_of(indices)))


class RecipeDataset(Dataset[Any]):
    """A Dataset that says how it is made, as a Pipeline does."""

    source: Any

    @property
    def transforms(self) -> tuple[Transform, ...]:
        raise NotImplementedError

    @property
    def _recipe(self) -> Recipe:
        raise NotImplementedError


def _leading(transforms: Sequence[Transform], holds: Callable[[Transform], bool]) -> int:
    return len(list(itertools.takewhile(holds, transforms)))


def stateful_part(dataset: Any) -> Any:
    """The user's dataset if it saves a state of its own, as torchdata's protocol has it, or else None."""
    dataset = dataset.source if isinstance(dataset, RecipeDataset) else dataset
    saves = all(callable(getattr(type(dataset), name, None)) for name in ("state_dict", "load_state_dict"))
    # A module's state is its weights, and one without its shuffle buffer would lose samples.
    ours = saves and not (isinstance(dataset, torch.nn.Module) or private.has_shuffle_buffer(dataset))
    return dataset if ours else None
