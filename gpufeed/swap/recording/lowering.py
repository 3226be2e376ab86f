"""Turn the steps of many images, which differ from one to the next, into one list of primitives for them all."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpufeed import primitives
from gpufeed.primitives import Branch, Geometry, Primitive, Window, pillow_blurs
from gpufeed.primitives.spatial import whole_of
from gpufeed.swap.recording.steps import Pixels, Step

Kind = tuple[Any, ...]
Steps = tuple[Step, ...]
#: These change the dtype or the channels, which all images of a batch share. So no Branch can hold one.
_FOR_ALL = ("convert", "channels", "reorder")


def shared_steps(pixels: Pixels) -> tuple[Kind, ...]:
    """What has to be equal for images to be lowered together."""
    return tuple([step.kind for step in pixels.steps if step.kind[0] in _FOR_ALL])


def lowered(each: Sequence[Steps], batch: Geometry) -> tuple[list[Primitive], Geometry]:
    """The primitives for images whose `shared_steps` are equal, and the geometry after them."""
    found: list[Primitive] = []
    for kind, places, numbers in _aligned(each):
        chosen = np.zeros(len(batch), bool)
        chosen[places] = True
        if kind[0] == "lookup":
            rows = np.frombuffer(b"".join(numbers), np.uint8).reshape(-1, 256).astype(np.int64)
        else:
            rows = np.array(numbers)
        # The others get numbers that change nothing, so that the step can fuse with its neighbours.
        if len(places) < len(batch) and kind[0] in ("crop", "flip"):
            idle = whole_of(batch.sizes) if kind[0] == "crop" else np.zeros((len(batch), 3), bool)
            idle[chosen], rows, chosen = rows, idle, np.ones(len(batch), bool)
        if chosen.all():
            new = list(_BUILDERS[kind[0]](rows, batch, *kind[1:]))
        else:
            new = [Branch(chosen, tuple(_BUILDERS[kind[0]](rows, batch.part(chosen), *kind[1:])))]
        for step in new:
            batch = step.move(batch)
        found += new
    return found, batch


def _aligned(each: Sequence[Steps]) -> Iterator[tuple[Kind, list[int], list[Any]]]:
    """Merge the images' lists of steps into one short list, which keeps each image's own order.

    Each entry has a kind of step, and the places and the numbers of the images that take it.
    """
    alike = collections.defaultdict(list)
    for place, steps in enumerate(each):
        alike[tuple([step.kind for step in steps])].append(place)
    done = dict.fromkeys(alike, 0)
    while left := [kinds for kinds, count in done.items() if count < len(kinds)]:
        ready = collections.defaultdict(list)
        for kinds in left:
            ready[kinds[done[kinds]]].append(kinds)
        # The best kind is one that no other image will come to later, as it would then have to run again.
        later = collections.Counter(
            kind for kinds in left for kind in set(kinds[done[kinds] :]) - {kinds[done[kinds]]} if kind in ready
        )
        possible = [kind for kind in ready if kind[0] not in _FOR_ALL or len(ready[kind]) == len(alike)]
        kind = min(possible, key=lambda one: (later[one] / len(ready[one]), -len(ready[one])))
        picked = sorted((place, done[kinds]) for kinds in ready[kind] for place in alike[kinds])
        yield kind, [place for place, _ in picked], [each[place][at].numbers for place, at in picked]
        for kinds in ready[kind]:
            done[kinds] += 1


def same_each_epoch(images: Sequence[Pixels]) -> list[int]:
    """How many of each image's leading steps a cache should keep.

    A step is taken to draw nothing if it does the same to all: a resize to one size or to one length of a side, or a
    crop of one size from the middle. A wrong guess only wastes room, as the steps are part of an image's key.
    """
    counts = [0] * len(images)
    sizes = np.array([(one.source.height, one.source.width) for one in images])
    for name in ("resize", "crop", "resize"):
        steps = [one.steps[count : count + 1] for one, count in zip(images, counts, strict=True)]
        places = [place for place, step in enumerate(steps) if step and step[0].kind[0] == name]
        if not places:
            continue
        after, numbers = sizes.copy(), np.array([steps[place][0].numbers for place in places])
        after[places] = numbers[:, -2:]
        if name == "crop":
            is_alike = (after == after[0]).all() and np.abs(2 * numbers[:, :2] - (sizes - after)[places]).max() <= 1
        else:
            sides = (after, after.min(axis=1), after.max(axis=1))
            is_alike = any((side == side[0]).all() for side in sides) and after.prod(1).sum() <= sizes.prod(1).sum()
        if not is_alike:
            break
        sizes = after
        for place in places:
            counts[place] += 1
    return counts


def _resize(sizes: np.ndarray, batch: Geometry, interpolation: str, antialias: bool) -> list[Primitive]:
    return [Window.resizing(batch, sizes, interpolation, antialias)]


def _flip(flags: np.ndarray, batch: Geometry) -> list[Primitive]:
    horizontal, vertical, transpose = (column.copy() if column.any() else None for column in flags.T)
    return [primitives.Flip(horizontal, vertical, transpose, batch.sizes if transpose is None else None)]


def _warp(rows: np.ndarray, _: Geometry, tilts: bool, interpolation: str, fill: Any, *style: Any) -> list[Primitive]:
    matrix = np.linalg.inv(rows[:, :9].reshape(-1, 3, 3))
    sizes = rows[:, 9:].astype(np.int64)
    return [primitives.Warp(matrix if tilts else matrix[:, :2], sizes, interpolation, fill, **dict(style))]


def _convolve(sigmas: np.ndarray, _: Geometry, across: int, down: int) -> list[Primitive]:
    def weights(size: int, sigma: np.ndarray) -> np.ndarray:
        bell = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma[:, None]) ** 2)
        return bell / bell.sum(axis=1, keepdims=True)

    return [primitives.Convolve(weights(down, sigmas[:, 1]), weights(across, sigmas[:, 0]))]


def _blur(radii: np.ndarray, _: Geometry, gaussian: bool) -> Sequence[Primitive]:
    return (pillow_blurs.gaussian_blur if gaussian else pillow_blurs.box_blur)(radii.astype(np.float64))


def _erase(rows: np.ndarray, _: Geometry) -> list[Primitive]:
    return [primitives.Erase(rows[:, :4].astype(np.int64), rows[:, 4:], np.zeros(len(rows), np.uint64))]


#: By a step's name: from its images' numbers, their geometry and the rest of its kind, to primitives.
_BUILDERS: dict[str, Callable[..., Sequence[Primitive]]] = {
    "crop": lambda rows, _: [Window.cropping(rows)],
    "resize": _resize,
    "flip": _flip,
    "pad": lambda rows, _, fill, mode: [primitives.Pad(rows, fill, mode)],
    "warp": _warp,
    "blend": lambda rows, _, pillow: [primitives.Blend(rows[:, 0], rows[:, 1].astype(np.int64), as_pillow=pillow)],
    "sharpen": lambda rows, _, pillow: [primitives.Blend(rows[:, 0], "smooth", as_pillow=pillow)],
    "hue": lambda rows, _, pillow: [primitives.Hue(rows[:, 0].astype(np.float64), pillow)],
    "grey": lambda rows, _, pillow: [primitives.Gray(3, pillow)],
    "tone": lambda rows, _, curve: [primitives.Tone(curve, np.zeros(len(rows)))],
    "lookup": lambda rows, _: [primitives.Lookup(rows)],
    "blur": _blur,
    "convolve": _convolve,
    "erase": _erase,
    "channels": lambda rows, _, channels, pillow: [primitives.Gray(channels, pillow)],
    "reorder": lambda rows, _, order: [primitives.Reorder(order)],
    "convert": lambda rows, _, scaling, mean, std: [primitives.Convert(mean=mean, std=std, scaling=scaling)],
}
