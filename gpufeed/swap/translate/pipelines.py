"""Other libraries' transforms among the steps of a Pipeline, which converts between kinds of image by itself."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from gpufeed import transforms
from gpufeed.base.rng import Draws
from gpufeed.columns import PIXEL_KINDS, Column, SampleSpec
from gpufeed.errors import ConfigError, GpufeedError
from gpufeed.primitives import Boxes, Geometry
from gpufeed.swap.inspecting import NotRecognised, place_of
from gpufeed.swap.translate import albumentations, by_table, forms, has_row, library_of, steps_of, vision
from gpufeed.swap.translate.opencv_rows import BORDERS, only
from gpufeed.swap.translate.steps import BesideMask, Cast
from gpufeed.swap.values import TracedImage
from gpufeed.transforms.base import Transform, flatten, lower_all, moves_pixels

#: The kind of image that a step needs, where the other steps of its library take several.
_TAKES: dict[tuple[str | None, str], str] = {
    (library, name): form
    for library, form, names in [
        ("torchvision", "array", ["ToTensor"]),
        ("torchvision", "tensor", ["ToDtype", "ConvertImageDtype", "Normalize", "GaussianNoise", "RandomErasing"]),
        ("timm", "array", ["MaybeToTensor"]),
        ("timm", "tensor", ["RandomErasing"]),
        ("timm", "pillow", ["ToTensor", "RandAugment", "AutoAugment", "AugmentOp"]),
    ]
    for name in names
}
#: These show that the steps before them were written for Pillow's images.
_FROM_PILLOW = {"ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToNumpy"}
_ONLY_TO_TENSOR = {"PILToTensor", "MaybePILToTensor", "ToImage", "ToNumpy"}
_BOX_FILTERS = ("min_area", "min_visibility", "min_width", "min_height", "max_accept_ratio")
_WAYS_ON = "apply it in a Dataset of your own and give that to the Pipeline, or call it on batches with OnBatch."


def translated(given: Sequence[Any], columns: Collection[Column], dtype: torch.dtype) -> tuple[Transform, ...]:
    """Our steps for `given`, on a source with these `columns`, for an output of `dtype`."""
    each = _with_those_of_views(given)
    if all(isinstance(step, Transform) for step in each):
        return tuple(given)
    pictures = sorted((one for one in columns if one.kind in PIXEL_KINDS), key=lambda one: one.kind != "image")
    spec = (pictures[0].spec if pictures else None) or SampleSpec(torch.uint8, (3, None, None))
    eight_bit = spec.dtype == torch.uint8 and (spec.size is None or pictures[0].kind == "image")
    pixels = TracedImage(
        None, "tensor", "CHW", spec.channels, torch.uint8 if eight_bit else torch.float32, bounded=True
    )
    names = {type(step).__name__ for one in each for step in steps_of(one)}
    pixels = _as(pixels, "pillow" if spec.size is None or names & _FROM_PILLOW else "tensor")
    translator = _Translator(
        next((one.fill for one in pictures if one.kind == "mask"), None), any(one.kind == "objects" for one in columns)
    )
    placed = [(("transforms", number), step) for number, step in enumerate(given)]
    at = next((number for number, step in enumerate(given) if isinstance(step, transforms.Views)), None)
    if at is None:
        return _finished(translator.through(placed, pixels), dtype)
    # What a later step becomes depends on the view that it follows, so each view gets a copy of it.
    last = next((number for number in range(at, len(given)) if isinstance(given[number], transforms.OnBatch)), None)
    shared, views = translator.through(placed[:at], pixels), []
    for number, view in enumerate(given[at].views):
        own = [(("transforms", at, "views", number, place), step) for place, step in enumerate(view)]
        views.append(_finished(translator.through([*own, *placed[at + 1 : last]], replace(shared, steps=())), dtype))
    after = translator.through(placed[last:] if last else [], replace(shared, steps=())).steps
    return _without_implied([*shared.steps, transforms.Views(views), *after])


def _with_those_of_views(steps: Sequence[Any]) -> list[Any]:
    inner = (view for step in steps if isinstance(step, transforms.Views) for view in step.views)
    return [*steps, *itertools.chain(*inner)]


def _finished(pixels: TracedImage, dtype: torch.dtype) -> tuple[Transform, ...]:
    """The image's steps, if they end in a dtype that the Pipeline's output can give."""
    if pixels.dtype not in (torch.uint8, torch.float32, dtype):
        raise ConfigError(
            f"The transforms end in {pixels.dtype}, but `output` decides a Pipeline's dtype. Remove that conversion, "
            "or give `output={'dtype': ...}` the same.",
            key="transforms",
        )
    return _without_implied(pixels.steps)


def _without_implied(steps: Sequence[Transform]) -> tuple[Transform, ...]:
    return tuple(step for step, after in itertools.pairwise([*steps, None]) if not _is_implied(step, after))  # type: ignore[misc]


def may_move_pixels(given: Sequence[Any]) -> bool:
    """Whether the steps may crop, flip or warp. This is for a Dataset, whose images are not known yet."""
    try:
        return moves_pixels(translated(given, (), torch.float32))
    except ConfigError:
        return True


def _is_implied(step: Transform | None, after: Transform | None) -> bool:
    """Whether a step only converts to floats, where a Pipeline would do so by itself."""
    scales = isinstance(step, Cast) and step.scaling != "none"
    on_images = getattr(after, "field", None) is None
    return scales and on_images and isinstance(after, transforms.Normalize | transforms.OnBatch | None)


def _as(pixels: TracedImage, form: str) -> TracedImage:
    """The same pixels as another kind of image. What Pillow cannot hold is a tensor."""
    if form == "array" or (form == "pillow" and pixels.dtype == torch.uint8 and pixels.channels in (1, 3)):
        return pixels.as_form(form)  # type: ignore[arg-type]
    return replace(pixels, form="tensor", axes="CHW", tv_type="Image")


@dataclass(frozen=True)
class _Translator:
    """Translates a Pipeline's steps, for a source that may have masks or boxes."""

    #: What the source pads its masks with, if it has some.
    mask_fill: float | None
    has_boxes: bool

    def through(self, placed: Sequence[tuple[tuple[str | int, ...], Any]], pixels: TracedImage) -> TracedImage:
        """The image after all the steps. Each comes with the key of its place, which an error then names."""
        for key, step in placed:
            try:
                pixels = self.outermost(step, pixels)
            except NotRecognised as refusal:
                place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)
                raise ConfigError(f"{place[1:]}: {refusal}", key=key) from None
        return pixels

    def outermost(self, step: Any, pixels: TracedImage) -> TracedImage:
        """The image after one of the Pipeline's own entries. A Compose is taken step by step."""
        if isinstance(step, Transform):
            return _after_our_own(step, pixels)
        if isinstance(step, type) and issubclass(step, Transform):
            raise NotRecognised(f"it is {step!r}, not a gpufeed transform. Call the class: {step.__name__}().")
        if has_row(step) and type(step).__name__ == "Compose" and getattr(step, "processors", None) and step.p >= 1:
            _require_plain_boxes(step)
            parts = list(step.transforms)
        elif (parts := steps_of(step)) == [step]:
            return self(step, pixels)
        for part in parts:
            pixels = self.outermost(part, pixels)
        return pixels

    def __call__(self, theirs: Any, pixels: TracedImage, forced: bool = False) -> TracedImage:
        """The image after one of a library's transforms, which gets the kind of image that it needs."""
        name, library = type(theirs).__name__, library_of(theirs)
        if library == "torchvision" and (name in vision.NEED_MORE or name.endswith("BoundingBoxes")):
            return _on_targets(theirs, pixels)
        if not has_row(theirs):
            raise _untranslated(theirs)
        if name in _ONLY_TO_TENSOR:
            return _as(pixels, "tensor")
        start = _as(pixels, "array" if library == "albumentations" else _TAKES.get((library, name), pixels.form))
        if library != "albumentations" and _needs_floats(theirs) and start.dtype == torch.uint8:
            start = forms.to_dtype(start, torch.float32, "divide")
        try:
            if self.has_boxes and library == "albumentations":
                _require_boxes_just_move(theirs)
            after = by_table(theirs, replace(start, borrowed=False), self, forced)
            after = self._beside_masks(theirs, start, after)
        except NotRecognised as refusal:
            if hasattr(theirs, "transforms"):
                raise
            raise NotRecognised(f"{name} cannot be translated. {refusal} To keep it as it is, {_WAYS_ON}") from None
        return _as(after, after.form if name == "ToPILImage" or hasattr(theirs, "transforms") else pixels.form)

    def _beside_masks(self, theirs: Any, before: TracedImage, after: TracedImage) -> TracedImage:
        """Let the new steps treat masks with their library's fill and nearest pixel, and not the source's."""
        table = {"albumentations": albumentations, "torchvision": vision}.get(library_of(theirs) or "")
        pads_or_resizes = any(hasattr(theirs, name) for name in ("fill", "interpolation", "size"))
        rule = table.mask_rule(theirs) if table and pads_or_resizes and self.mask_fill is not None else None
        if rule is None:
            return after
        if np.ndim(rule.fill) or rule.fill not in (*range(256), self.mask_fill):
            raise NotRecognised(
                f"It would fill masks with {rule.fill}. Give them a number up to 255, or the source's own."
            )
        gained = after.steps[len(before.steps) :]
        return replace(after, steps=(*before.steps, *(BesideMask(step, *rule) for step in gained)))


def _needs_floats(theirs: Any) -> bool:
    noisy = getattr(theirs, "value", 0) in (None, "random") or getattr(theirs, "mode", "") in ("pixel", "rand")
    return type(theirs).__name__ in ("Normalize", "GaussianNoise") or noisy


def _after_our_own(step: Transform, pixels: TracedImage) -> TracedImage:
    """The image after one of gpufeed's own steps, with the channels and the dtype that it leaves."""
    none = np.empty(0, np.int64)
    batch = Geometry(
        np.array([[8192, 8192]]), pixels.channels, pixels.dtype == torch.uint8, Boxes(np.empty((0, 4)), none, none), 1
    )
    with contextlib.suppress(GpufeedError, NotImplementedError):  # compiling reports it, or it is no step on pixels
        batch = lower_all([step], batch, Draws(0, np.arange(1)), limited=False)[1]
    dtype = torch.float32 if pixels.dtype == torch.uint8 and not batch.eight_bit else pixels.dtype
    bounded = pixels.bounded and not any(isinstance(part, transforms.Normalize) for part in flatten([step]))
    after = replace(pixels, steps=(*pixels.steps, step), channels=batch.channels, dtype=dtype, bounded=bounded)
    return _as(after, pixels.form)


def _on_targets(theirs: Any, pixels: TracedImage) -> TracedImage:
    """Translate one of torchvision's steps that need boxes or labels. A Pipeline clips and drops boxes by itself."""
    name = type(theirs).__name__
    if name in vision.NEED_MORE:
        ours = getattr(transforms, name)
        arguments = {field.name: field.name.removeprefix("sampler_") for field in dataclasses.fields(ours)}
        return pixels.then(ours(**{key: getattr(theirs, attribute) for key, attribute in arguments.items()}))
    if max(getattr(theirs, "min_size", 1), getattr(theirs, "min_area", 1)) > 1:
        raise NotRecognised(f"{name} is implied only with `min_size` and `min_area` at 1. Drop small boxes in OnBatch.")
    return pixels


def _require_plain_boxes(compose: Any) -> None:
    """Refuse a Compose whose `bbox_params` or `keypoint_params` ask for more than a Pipeline does."""
    params = getattr(compose.processors.get("bboxes"), "params", None)
    if len(compose.processors) > 1 or params is None:
        raise NotRecognised(
            "The Compose has `keypoint_params`, but a source's keypoints follow by themselves. Remove them."
        )
    if params.format != "pascal_voc" or any(getattr(params, name, None) for name in _BOX_FILTERS):
        raise NotRecognised(
            "The Compose's `bbox_params` filter boxes, or give them another format than pascal_voc. Remove "
            "`bbox_params`: a detection source's boxes follow by themselves, as xyxy, and OnBatch can filter them."
        )


def _require_boxes_just_move(theirs: Any) -> None:
    """Refuse a step of albumentations that adds or shrinks boxes."""
    only(theirs, rotate_method="largest_box")
    if BORDERS.get(getattr(theirs, "border_mode", 0)) in ("reflect", "symmetric"):
        raise NotRecognised("It adds boxes for the mirrored objects, which gpufeed does not. Use BORDER_CONSTANT.")
    if type(theirs).__name__ == "CoarseDropout":
        raise NotRecognised("It shrinks boxes to what its holes leave. Use transforms.RandomErasing, which keeps them.")


def _untranslated(theirs: Any) -> NotRecognised:
    """The refusal for a step of a Pipeline that has no translation, with a way on."""
    name = getattr(theirs, "__name__", type(theirs).__name__)
    if isinstance(theirs, type) and theirs.__module__.startswith(("torchvision.", "albumentations.", "timm.")):
        return NotRecognised(f"it is the class {name}, not a transform. Call the class: {name}().")
    if library_of(theirs) == "albumentations" and "mask" not in getattr(theirs, "targets", ["mask"]):
        return NotRecognised(
            f"{name} has no translation. Run it on the host with transforms.Albumentations({name!r}, args)."
        )
    inner = getattr(theirs, "lambd", theirs)
    place = "" if inner is theirs and library_of(theirs) else place_of(inner)
    return NotRecognised(f"{name}{place} is not a gpufeed transform, and has no translation. To keep it, {_WAYS_ON}")
