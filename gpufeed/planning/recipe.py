"""What the fast engines run: the form shared by a Pipeline and a recognised Dataset."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError
from gpufeed.primitives import Convert
from gpufeed.sources.columns import Array, Column
from gpufeed.sources.samples import Samples
from gpufeed.transforms.base import Transform, is_per_batch, is_random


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

    @functools.cached_property
    def per_sample(self) -> int:
        """How many leading transforms need no other sample."""
        return _leading(self.transforms, lambda transform: not is_per_batch(transform))

    @functools.cached_property
    def fixed(self) -> int:
        """How many leading transforms give the same 8-bit pixels in every epoch."""
        return _leading(self.transforms, lambda step: not (is_random(step) or step.leaves_eight_bits))

    @functools.cached_property
    def random(self) -> bool:
        return any(map(is_random, self.transforms))

    @property
    def mixes(self) -> bool:
        return self.per_sample < len(self.transforms)


@dataclass(frozen=True, eq=False)
class Recipe:
    """Data, the steps on it, and the shape of a batch."""

    samples: Samples
    #: The columns of a batch, and what makes the batch from a tuple of their values.
    fields: tuple[str, ...]
    groups: tuple[FieldGroup, ...] = ()
    pack: Callable[[tuple[Any, ...]], Any] = list
    #: The user's functions on each finished batch.
    after: tuple[Callable[[Any], Any], ...] = ()
    #: The object that holds the data. Cached pixels and constant uploads live as long as it does.
    owner: object = None
    #: Makes a batch on the host from a list of indices, as the stock loader would. It takes over any batch on which
    #: the fast path meets a DataError, so that a swapped dataset gives its own result or its own exception.
    #: It is also told the cause.
    fallback: Callable[[list[Any], str | None], Any] | None = None
    #: False where a user's code makes the columns, so that nothing may be read ahead of its epoch.
    steady: bool = True

    @functools.cached_property
    def random(self) -> bool:
        return any(group.random for group in self.groups)

    @functools.cached_property
    def columns(self) -> dict[str, Column]:
        """The columns that a batch reads."""
        names = [*self.fields, *(name for group in self.groups for name in (*group.pixels, group.objects) if name)]
        return {name: self.samples.columns[name] for name in names}

    def class_count(self, group: FieldGroup) -> int:
        """The width of the labels that MixUp and CutMix give, or 0 if the data does not tell."""
        labels = self.samples.columns.get(group.labels or "")
        return (
            labels.data.shape[1] if isinstance(labels, Array) and labels.data.ndim == 2 else len(self.samples.classes)
        )

    def finished(self, batch: Any) -> Any:
        for function in self.after:
            batch = function(batch)
            if batch is None:
                raise ConfigError(f"OnBatch: {function!r} returned None. Return the batch from it.")
        return batch

    def select(self, indices: np.ndarray) -> Recipe:
        """The recipe for some of the samples."""
        return replace(self, samples=replace(self.samples, rows=self.samples.rows_of(indices)))


@dataclass(frozen=True, eq=False)
class BatchRequest:
    """An order for consecutive batches of one epoch."""

    #: The samples: an int64 array, or whatever else a custom sampler gave.
    indices: Any
    #: The size of each batch.
    sizes: Sequence[int]
    #: Each sample's position in the epoch's order, and the epoch's key. All draws follow from these.
    positions: np.ndarray
    key: int
    #: Samples of the same epoch, from which a stand-in for an unreadable one may come.
    peers: Sequence[Any] | np.ndarray = ()
    #: What `Samples.columns_for` gives for the indices, where workers have run it already.
    columns: tuple[Mapping[str, Column], np.ndarray] | None = None

    def listed(self) -> list[Any]:
        """The indices as a sampler would give them to a dataset."""
        return self.indices.tolist() if isinstance(self.indices, np.ndarray) else self.indices

    def slices(self) -> Iterator[slice]:
        return (slice(end - size, end) for size, end in zip(self.sizes, itertools.accumulate(self.sizes), strict=True))

    def batches(self) -> list[BatchRequest]:
        """A request for each batch."""
        return [
            replace(self, indices=self.indices[part], sizes=[size], positions=self.positions[part])
            for part, size in zip(self.slices(), self.sizes, strict=True)
        ]


def _leading(transforms: Sequence[Transform], holds: Callable[[Transform], bool]) -> int:
    return len(list(itertools.takewhile(holds, transforms)))
