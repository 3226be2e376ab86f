"""The datasets that torch and torchvision ship, each known by its `__getitem__`."""

from __future__ import annotations

import copy
import functools
import operator
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from gpufeed.columns import ImageFiles
from gpufeed.io.files import Paths
from gpufeed.recipes.recipe import Recipe
from gpufeed.swap.inspecting import NotRecognised, origin, place_of
from gpufeed.swap.memo import memo
from gpufeed.swap.pure import openers
from gpufeed.swap.pure.assemble import assemble, same_groups
from gpufeed.swap.pure.lists import at, listed, stack
from gpufeed.swap.pure.stacker import Stacker
from gpufeed.swap.tracing import unwrap
from gpufeed.swap.translate import forms, without_effect
from gpufeed.swap.values import Listed, Rows, TracedImage
from gpufeed.swap.watching import watch_settings, watched


def _tensors(dataset: Any, length: int, stacker: Stacker) -> Recipe:
    tensors = watched(stacker.watch, dataset, "tensors")
    watch_settings(stacker.watch, tensors)
    return assemble(tuple(map(Rows.of, tensors)), length, dataset)


def _transformed(dataset: Any, stacker: Stacker, image: TracedImage) -> TracedImage:
    """The image after the dataset's `transform`. A `target_transform` is refused."""
    if (function := watched(stacker.watch, dataset, "target_transform")) is not None:
        raise NotRecognised(
            f"It has a `target_transform`{place_of(function)}. Apply that to the stored labels once instead."
        )
    transform = watched(stacker.watch, dataset, "transform")
    watch_settings(stacker.watch, transform)
    return image if transform is None else without_effect(transform, image, functools.partial(unwrap, stacker))


def _labels(stored: Any, stacker: Stacker, whole: bool) -> Rows | Listed:
    """The description of stored labels. `whole` says that the dataset takes `int()` of each."""
    if type(stored) in (list, tuple) and not whole:
        return listed(stored)
    rows = stacker.rows(listed(stored)) if type(stored) in (list, tuple) else Rows.of(stored)
    if whole and (rows.ndim or rows.dtype.is_floating_point or rows.dtype.is_complex):
        raise NotRecognised("Its labels are not whole numbers, and the dataset would truncate them. Store integers.")
    return replace(rows, cast=torch.int64) if whole and rows.dtype != torch.int64 else rows


def _in_memory(
    axes: str, form: str, labels: Callable[[Any, Stacker], Rows | Listed]
) -> Callable[[Any, int, Stacker], Recipe]:
    """Make the function that describes one of torchvision's datasets whose images lie in its `data`."""

    def describe(dataset: Any, length: int, stacker: Stacker) -> Recipe:
        rows = Rows.of(watched(stacker.watch, dataset, "data"))
        image = forms.to_pillow(forms.as_pixels(rows, axes))
        # CIFAR's class takes grey images too, if somebody has stored them there.
        if rows.form != form or (image.channels, rows.ndim) not in ((3, len(axes)), (1, 2)) or rows.ndim > len(axes):
            raise NotRecognised(
                f"Its `data` is not the {form} of {axes} images that torchvision stores. Restore that form."
            )
        return assemble((_transformed(dataset, stacker, image), labels(dataset, stacker)), length, dataset, stacker)

    return describe


def _whole(name: str) -> Callable[[Any, Stacker], Rows | Listed]:
    return lambda dataset, stacker: _labels(watched(stacker.watch, dataset, name), stacker, whole=True)


def _qmnist_labels(dataset: Any, stacker: Stacker) -> Rows | Listed:
    rows = Rows.of(watched(stacker.watch, dataset, "targets"))
    return (
        _labels(rows.data[:, 0], stacker, whole=True)
        if watched(stacker.watch, dataset, "compat") and rows.ndim == 1
        else rows
    )


def _stl10_labels(dataset: Any, stacker: Stacker) -> Rows | Listed:
    if watched(stacker.watch, dataset, "labels") is None:
        raise NotRecognised("Its labels are None, which cannot be collated.")
    return _whole("labels")(dataset, stacker)


def _folder(dataset: Any, length: int, stacker: Stacker) -> Recipe:
    """The recipe of an ImageFolder.

    It is the same object as last time if nothing has changed, and has the same files if only labels or transforms have.
    """
    loader, samples, kept = (
        watched(stacker.watch, dataset, "loader"),
        watched(stacker.watch, dataset, "samples"),
        memo(dataset),
    )
    if origin(loader).startswith(_VISION) and not openers.is_rgb_loader(loader):
        raise NotRecognised("`Image.open` or torchvision's image backend was replaced, and has to open its files.")
    if not openers.is_rgb_loader(loader):
        raise NotRecognised(
            f"It has a `loader` of its own{place_of(loader)}. Use the default, or Pipeline(dataset, transforms)."
        )
    if not _same_items(samples, kept.get("samples")):
        try:
            paths, labels = (list(map(operator.itemgetter(at), samples)) for at in (0, 1))
            if set(map(len, samples)) - {2}:
                raise TypeError
            if paths != kept.get("paths"):
                kept.update(files=Paths(map(os.fsdecode, paths)), paths=paths)
        except (TypeError, LookupError):
            raise NotRecognised("Its `samples` are not pairs of a path and a label.") from None
        frozen = type(samples) is list and set(map(type, samples)) == {tuple} and set(map(type, labels)) == {int}
        kept.update(samples=list(samples) if frozen else None, recipe=None)
        kept["labels"] = stack(labels) if frozen else listed(labels)
    if stacker.watch.checks_rows:
        pairs = kept["samples"] or list(map(copy.copy, samples))
        stacker.watch.row_checks.append(lambda rows: at(samples, rows) == at(pairs, rows))
    files = ImageFiles(kept["files"], openers.pillow_decoding("rgb"))
    image = _transformed(dataset, stacker, TracedImage(files, "pillow", "HWC", 3))
    recipe, last = assemble((image, kept["labels"]), length, kept["files"]), kept["recipe"]
    if length > len(files):
        raise NotRecognised("Its length exceeds the number of its `samples`. Correct `__len__`.")
    if last is None or not same_groups(recipe, last) or (recipe.pack, length) != (last.pack, last.samples.length):
        kept["recipe"] = recipe
    return kept["recipe"]


def _same_items(items: Any, snapshot: list[Any] | None) -> bool:
    """Whether a list holds the very same objects as its snapshot. A label of 1.0 equals 1, but has another dtype."""
    return snapshot is not None and len(items) == len(snapshot) and all(map(operator.is_, items, snapshot))


_VISION = "torchvision.datasets."
#: By the origin of `__getitem__`, so that a subclass counts only if it does not override that.
KNOWN: dict[str, Callable[[Any, int, Stacker], Recipe]] = {
    "torch.utils.data.dataset.TensorDataset.__getitem__": _tensors,
    f"{_VISION}mnist.MNIST.__getitem__": _in_memory("HW", "tensor", _whole("targets")),
    f"{_VISION}mnist.QMNIST.__getitem__": _in_memory("HW", "tensor", _qmnist_labels),
    f"{_VISION}usps.USPS.__getitem__": _in_memory("HW", "array", _whole("targets")),
    f"{_VISION}cifar.CIFAR10.__getitem__": _in_memory(
        "HWC",
        "array",
        lambda dataset, stacker: _labels(watched(stacker.watch, dataset, "targets"), stacker, whole=False),
    ),
    f"{_VISION}svhn.SVHN.__getitem__": _in_memory("CHW", "array", _whole("labels")),
    f"{_VISION}stl10.STL10.__getitem__": _in_memory("CHW", "array", _stl10_labels),
    f"{_VISION}folder.DatasetFolder.__getitem__": _folder,
}
