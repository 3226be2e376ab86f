"""Calls of other libraries' transforms. Steps up to the last one that cannot be put off run as they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile

from gpufeed.base.nested import parts_of, replaced
from gpufeed.swap.inspecting import NotRecognised, package_of
from gpufeed.swap.lazy.arrays import LazyArray, real_array, stays_in_sight
from gpufeed.swap.lazy.hooks import running
from gpufeed.swap.lazy.pillow import LazyImage
from gpufeed.swap.lazy.run import LazyRun, owns_memory
from gpufeed.swap.lazy.tensors import lazy_tensor
from gpufeed.swap.lazy.values import Original, Value, decoded, real_of, value_of
from gpufeed.swap.translate import library_of, translate_steps
from gpufeed.swap.values import TORCH_DTYPES, TracedImage

#: A decoded image with more pixels takes longer to send than to shrink, so the user's steps shrink it first.
_MOST_PIXELS = 1_000_000
#: A crop, and OpenCV's resize, read only the pixels that they keep. So they beat sending far smaller images.
_MOST_PIXELS_TO_CROP, _CROPS = 100_000, ("RandomCrop", "CenterCrop")
_OPENCVS_RESIZES = ("Resize", "RandomResizedCrop", "SmallestMaxSize", "LongestMaxSize")
_TO_THE_FRONT = ", or move it to the front"
_LAZY: dict[str, Callable[[Value], Any]] = {"pillow": LazyImage, "tensor": lazy_tensor, "array": LazyArray}


def call_transform(run: LazyRun, original: Callable[..., Any], transform: Any, *given: Any, **named: Any) -> Any:
    library = library_of(transform)
    if library is None or _is_users(transform):
        return _as_it_is(functools.partial(original, transform), given, named)
    by_keyword = library == "albumentations"
    inputs = named if by_keyword else given
    known = run.defers and not (given if by_keyword else named) and run.steps_of(transform)
    if not known or not known.steps or (by_keyword and not _fits_albumentations(run, named)):
        return _for_real(functools.partial(original, transform), given, named)
    steps, keys = known.steps, known.keys
    if by_keyword and steps != [transform]:
        transform.py_random.random()  # its own `p`, from a generator that its steps may share
    reasons: dict[str, tuple[str, Any]] = {}  # of the steps that one reason holds up, the last is its cause
    for first, step in enumerate(steps):
        try:
            inputs = _put_off(run, steps[first:], keys[first:], inputs, library)
            break
        except NotRecognised as reason:
            if reason.args and (first or not _is_users(step)):  # that one may not even look at the image
                reasons[str(reason)] = _way_out(steps, first), step
        inputs = _after(functools.partial(_as_it_is if _is_users(step) else _for_real, step), inputs)
    for text, (way_out, step) in reasons.items():
        run.note(text.replace(_TO_THE_FRONT, way_out), about=step)
    return _result(inputs)


def _way_out(steps: list[Any], place: int) -> str:
    """A step that follows the conversion to a tensor would not work before it."""
    if any("Tensor" in _name(step) or _name(step) == "ToImage" for step in steps[:place]):
        return ", or apply it to each batch in your loop"
    return _TO_THE_FRONT if place else ""


def _is_users(step: Any) -> bool:
    return library_of(step) is None or type(step).__name__ == "Lambda"


def _after(call: Callable[[Any, Any], Any], inputs: Any) -> Any:
    """What the next step of a Compose gets."""
    if isinstance(inputs, dict):
        return call((), inputs)
    return tuple(call(inputs, {})) if len(inputs) > 1 else (call(inputs, {}),)


def _result(inputs: Any) -> Any:
    return inputs if isinstance(inputs, dict) or len(inputs) > 1 else inputs[0]


def _for_real(step: Any, given: Any, named: Any) -> Any:
    given, named = replaced(given, real_of), replaced(named, real_of)
    with running(None):
        return step(*given, **named)


def _as_it_is(step: Any, given: Any, named: Any) -> Any:
    return step(*given, **replaced(named, real_array))


def _fits_albumentations(run: LazyRun, named: dict[str, Any]) -> bool:
    """Whether a Compose would find nothing to check or to convert around its steps."""
    if "image" not in named or named.keys() - {"image", "mask"}:
        run.note("The transform gets more than `image` and `mask`, so it runs as it is. For boxes, use a Pipeline.")
        return False
    found = [_described(run, part) for part in named.values()]
    return all(one and one[0].form == "array" and one[1] == found[0][1] for one in found)  # type: ignore[index]


def _put_off(run: LazyRun, steps: list[Any], keys: Hashable, inputs: Any, library: str) -> Any:
    """What a step after `steps` would get, made of lazy values, or NotRecognised. That is empty if nothing is amiss."""
    things, before, size = _pictures(run, steps, inputs)
    values = [value if (value := value_of(thing)) and value.pending else None for thing in things]
    after = run.remembered((keys, before), lambda: _translated(run, steps, before, library))
    if isinstance(after, NotRecognised):
        raise NotRecognised(*after.args)
    if not values[0] and before[0].dtype != torch.uint8:
        raise NotRecognised(
            f"{_name(steps[0])} gets an image of {before[0].dtype}. Give it 8-bit pixels, and make floats last."
        )
    shrinks = _name(steps[0]) in _CROPS + _OPENCVS_RESIZES * (library == "albumentations")
    most = _MOST_PIXELS_TO_CROP if shrinks else _MOST_PIXELS
    if not values[0] and (not after[0].steps or size[0] * size[1] > most):
        raise NotRecognised
    if after[0].overwrites and not (len(steps) == len(values) == 1 and values[0] and owns_memory(values[0])):
        raise NotRecognised(
            "With inplace=True a transform writes into an image that your code holds. Remove `inplace`."
        )
    if len(after[0].draws) > len(before[0].draws) and _replays_draws(run, library):
        raise NotRecognised(
            "Your code seeds a random generator, or saves its state, so only the transform itself gives the draws that "
            "it expects. Remove that: give a mask to the same call as its image, and give the loader a `seed`."
        )
    if any(traced.form == "array" for traced in after) and not _arrays_stay_in_sight(run):
        raise NotRecognised("The transform gives an array to code that may need a real one. End it with ToTensorV2().")
    rows = zip(values, things, before, strict=True)
    sources = [value or _held(run, real_of(thing), traced) for value, thing, traced in rows]
    places = {id(thing): _Place(place) for place, thing in enumerate(things)}
    form = replaced(inputs, lambda part: places.get(id(part), part))
    outputs = run.call(functools.partial(_compute, steps, form), sources, after)
    if after[0].overwrites:
        return (run.overwrite(things[0], outputs[0]),)
    return _filled(form, [_LAZY[value.traced.form](value) for value in outputs])


def _name(step: Any) -> str:
    return type(step).__name__


class _Place(int):
    """Stands for an image or a mask among a transform's inputs."""


def _filled(form: Any, parts: Sequence[Any]) -> Any:
    return replaced(form, lambda part: parts[part] if type(part) is _Place else part)


def _compute(steps: list[Any], form: Any, *reals: Any) -> list[Any]:
    inputs = _filled(form, reals)
    for step in steps:
        inputs = _after(functools.partial(_as_it_is, step), inputs)
    pairs = zip(parts_of(form), parts_of(inputs), strict=True)
    results = {place: part for place, part in pairs if type(place) is _Place}
    return [results[place] for place in sorted(results)]


def _translated(run: LazyRun, steps: list[Any], before: Sequence[TracedImage], library: str) -> list[TracedImage]:
    image, *masks = (replace(traced, borrowed=True) for traced in before)
    return list(map(run.shared, translate_steps(steps, image, masks, library == "albumentations")))


def _pictures(run: LazyRun, steps: list[Any], inputs: Any) -> tuple[list[Any], tuple[TracedImage, ...], Any]:
    """The image and then its masks, the description of each, and their size."""
    if isinstance(inputs, dict):
        things = [inputs[name] for name in ("image", "mask") if name in inputs]
        fits = "image" in inputs and len(things) == len(inputs)
    else:
        things = parts_of(inputs)
        things.sort(key=lambda thing: type(thing).__name__ == "Mask")
        alone = len(inputs) == 1 == len(things) and things[0] is inputs[0]
        fits = alone or all(".v2." in type(step).__module__ or _is_users(step) for step in steps)
    found: list[Any] = [_described(run, thing, len(things) > 1) for thing in things]
    if not (fits and found and all(found)) or found[0][0].tv_type == "Mask" or len(set(map(id, things))) < len(things):
        raise NotRecognised(
            "The transform gets something other than one grey or RGB image and its masks. Convert the image first, "
            "and give a mask to the same v2 call, as a `tv_tensors.Mask`. For boxes, use a detection source."
        )
    if any(size is None or size != found[0][1] for _, size in found[1:]):
        raise NotRecognised(
            "The transform gets a mask that may differ in size from its image. Give both one size first."
        )
    return things, tuple(traced for traced, _ in found), found[0][1]


def _described(run: LazyRun, thing: Any, sized: bool = True) -> tuple[TracedImage, Any] | None:
    if (value := value_of(thing)) is not None and value.pending and not value.methods:
        return (value.traced, run.size(value) if sized else None) if value.traced.channels else None
    kind = type(thing := real_of(thing))
    if kind is Image.Image or issubclass(kind, ImageFile.ImageFile):
        channels = {"L": 1, "RGB": 3}.get(thing.mode)
        traced = channels and decoded("pillow", "HW" if channels == 1 else "HWC", channels)
        return (traced, thing.size[::-1]) if traced and min(thing.size) else None
    tv_type = kind.__name__ if package_of(kind) == "torchvision" else ""
    if kind is np.ndarray and thing.dtype in TORCH_DTYPES:
        form, axes, dtype = "array", "HWC", TORCH_DTYPES[thing.dtype]
    elif (kind is torch.Tensor or tv_type in ("Image", "Mask")) and thing.is_cpu and thing.layout == torch.strided:
        form, axes, dtype = "tensor", "CHW", thing.dtype
    else:
        return None
    if thing.ndim not in (2, 3) or 0 in thing.shape or getattr(thing, "requires_grad", False):
        return None
    sides = dict(zip(axes := "HW" if thing.ndim == 2 else axes, thing.shape, strict=True))
    return decoded(form, axes, sides.get("C", 1), dtype, tv_type), (sides["H"], sides["W"])


def _held(run: LazyRun, thing: Any, traced: TracedImage) -> Value:
    """A copy, as the user's code may go on to change the original."""
    if traced.form == "pillow":
        pixels = np.asarray(thing)
        compute = functools.partial(Image.fromarray, pixels)
    else:
        copy = thing.copy() if traced.form == "array" else thing.clone()
        pixels, compute = np.asarray(copy), lambda: copy  # type: ignore[assignment]
    pixels = (
        pixels[:, :, None] if traced.axes == "HW" else pixels.transpose(1, 2, 0) if traced.axes == "CHW" else pixels
    )
    return run.start(Original(pixels, pixels.shape[:2]), traced, compute)


def _replays_draws(run: LazyRun, library: str) -> bool:
    """albumentations has generators of its own, and torchvision draws from torch's alone."""
    by_torch = "torch" in run.seeded or torch.initial_seed() != run.torch_seed
    return library != "albumentations" and (by_torch or (library != "torchvision" and bool(run.seeded)))


def _arrays_stay_in_sight(run: LazyRun) -> bool:
    """Each frame from the transform's caller up to the dataset's own `__getitem__` has to allow it."""
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"].startswith("gpufeed.swap."):
        frame = frame.f_back
    while not frame.f_globals.get("__name__", "").startswith("gpufeed."):
        place = frame.f_code, frame.f_lasti, id(frame.f_locals.get("self"))
        if run.remembered(place, functools.partial(stays_in_sight, frame)) is not True:
            return False
        frame = frame.f_back
    return frame.f_globals["__name__"] != __name__
