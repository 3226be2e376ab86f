"""What is known about one part of every sample, without reading any."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from gpufeed.columns import Array
from gpufeed.swap.inspecting import NotRecognised
from gpufeed.transforms.base import Transform, is_random

TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex64")
} | {np.dtype("complex128"): torch.complex128}
# Token streams are kept in these. torch can read them, but not compute with them.
_STORED_ONLY = np.dtype("uint16"), np.dtype("uint32")


@dataclass(frozen=True, eq=False)
class Rows:
    """Describes a part of every sample that is a row of an array.

    Sample i is `data[i]`, cast to `cast`. Its `form` is a tensor, NumPy's array or number, or Python's number or list.
    """

    data: torch.Tensor
    form: Literal["tensor", "array", "python"]
    cast: torch.dtype | None = None
    #: Whether `data` is our own copy.
    never_changes: bool = False
    #: Whether it is computed from the sample's index, whose type is the sampler's choice.
    numbered: bool = False
    #: If there are any, sample i is `data[picks[i]]`.
    picks: np.ndarray | None = None
    #: The `mode` of the memory map that `data` is a view of.
    map_mode: str | None = None

    @classmethod
    def of(cls, data: Any) -> Rows:
        """The rows of a stored tensor or NumPy array. Refuses one whose indexing is not plain."""
        if type(data) in (np.ndarray, np.memmap) and data.ndim and data.dtype in (*TORCH_DTYPES, *_STORED_ONLY):
            if isinstance(view := Array(data).readable, np.ndarray):
                raise NotRecognised("One of its arrays has strides that a tensor cannot have. Store a `.copy()` of it.")
            return cls(view, "array", map_mode=getattr(data, "mode", None))
        if type(data) is not torch.Tensor:
            kind = f"NumPy array of {data.dtype}" if type(data) is np.ndarray else type(data).__name__
            raise NotRecognised(f"Its data is a {kind}, whose indexing may do anything. Store a plain tensor or array.")
        if data.requires_grad:
            raise NotRecognised(
                "One of its tensors requires grad, which batches would have to carry. Store `.detach()`."
            )
        odd = data.is_nested or data.is_quantized or data.is_meta or data.is_conj() or data.is_neg()
        if odd or data.layout != torch.strided or not data.ndim:
            raise NotRecognised("One of its tensors is sparse, nested, quantized or lazy. Store a dense one.")
        return cls(data, "tensor")

    @property
    def dtype(self) -> torch.dtype:
        return self.cast or self.data.dtype

    @property
    def ndim(self) -> int:
        """The number of axes of one sample."""
        return self.data.ndim - 1

    def permuted(self, order: Sequence[int]) -> Rows:
        return replace(self, data=self.data.permute(0, *(axis + 1 for axis in order)))


@dataclass(frozen=True, eq=False)
class Listed:
    """Describes a part of every sample that is an item of a Python list, or is found inside one.

    Sample i is `items[i]`. The items are only collected if something needs them.
    """

    #: The user's list, and the way from it to the items.
    stored: Sequence[Any]
    way: tuple[Any, ...]
    #: Gives the items at some places as they are now, or with None all of them.
    collect: Callable[[np.ndarray | None], Sequence[Any]]
    #: If there are any, sample i is `items[picks[i]]`.
    picks: np.ndarray | None = None
    #: The items of which these are parts.
    parent: Listed | None = None

    @functools.cached_property
    def items(self) -> Sequence[Any]:
        return self.collect(None)

    def places(self, samples: np.ndarray) -> np.ndarray:
        """Where the items of these samples are."""
        return samples if self.picks is None else self.picks[samples]


@dataclass(frozen=True, eq=False)
class TracedImage:
    """Describes an image of every sample: where it comes from, and the `steps` that it has been through.

    Its `source` is a column, or a file that the user's code names.
    """

    source: Any
    form: Literal["pillow", "array", "tensor"]
    #: The order of axes as the user's code sees it. Engines always hold CHW.
    axes: Literal["CHW", "HWC", "HW"]
    channels: int
    dtype: torch.dtype = torch.uint8
    steps: tuple[Transform, ...] = ()
    #: If there are any, sample i starts from row `picks[i]` of a stored `source`.
    picks: np.ndarray | None = None
    #: A token for each random step so far. Images that share one share its draws.
    draws: tuple[object, ...] = ()
    #: Whether it may lie in the memory that the transform was given, and whether a step has written there.
    borrowed: bool = True
    overwrites: bool = False
    #: Whether floats are known to lie between 0 and 1. None where that depends on the stored array.
    bounded: bool | None = None
    #: Whether it is still the image that Pillow opened, with its file's mode, palette and EXIF tags.
    opened: bool = False
    #: Whether it is an array with a negative stride, of which torch refuses to make a tensor.
    backwards: bool = False
    #: Its class in torchvision's `tv_tensors`, if it has one.
    tv_type: Literal["", "Image", "Mask"] = ""

    def __post_init__(self) -> None:
        if self.backwards and self.form == "tensor":
            raise NotRecognised("torch gets an array whose channels were reversed by a slice. Add `.copy()`.")
        object.__setattr__(self, "opened", self.opened and self.form == "pillow" and not self.steps)
        object.__setattr__(self, "tv_type", self.tv_type if self.form == "tensor" else "")

    @property
    def stored(self) -> bool:
        """Whether it starts from an array that the dataset holds, and not from a file."""
        return getattr(self.source, "data", None) is not None

    def then(self, step: Transform, **changes: Any) -> TracedImage:
        if self.dtype not in (torch.uint8, torch.float32):
            raise NotRecognised(f"{step.tag} would run on {self.dtype} pixels. Convert to that dtype last.")
        draws = (*self.draws, object()) if is_random(step) else self.draws
        return replace(self, steps=(*self.steps, step), draws=draws, backwards=False, **changes)

    def as_form(self, form: Literal["pillow", "array"]) -> TracedImage:
        """Pillow's image, or the array that NumPy makes of it."""
        return replace(self, form=form, backwards=False, axes="HW" if self.channels == 1 else "HWC")


@dataclass(frozen=True, eq=False)
class Unknown:
    """A value that only running the user's code can give."""
