"""The transforms that albumentations has too, as its nearest. Its resizing does not antialias, which saves it work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpufeed import transforms as T
from gpufeed.recipes.recipe import Recipe
from gpufeed.tools.bench.baselines.reading import Inexpressible, Stage
from gpufeed.transforms.base import Transform
from gpufeed.transforms.mosaic import grey

# OpenCV's constants.
_FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 4, "nearest-exact": 6}
_BORDERS = {"constant": 0, "edge": 1, "symmetric": 2, "reflect": 4}


@dataclass(frozen=True)
class _Context:
    library: Any
    eight_bit: bool
    mask_fill: float

    def all(self, transforms: Sequence[Transform]) -> list[Any]:
        steps = []
        for transform in transforms:
            if (build := STEPS.get(type(transform))) is None:
                raise Inexpressible(f"has no {transform.tag}")
            steps.append(build(self.library, transform, self))
        return steps

    def fills(self, fill: tuple[float, ...]) -> dict[str, Any]:
        return {"fill": fill[0] if len(fill) == 1 else fill, "fill_mask": self.mask_fill}


def _resize(A: Any, step: Any, at: _Context) -> Any:
    interpolation = _FILTERS[step.interpolation]
    if step.size is None:
        return A.LongestMaxSize(step.max_size, interpolation=interpolation)
    if step.max_size:
        raise Inexpressible("has no resize with both `size` and `max_size`")
    return (A.Resize if len(step.size) == 2 else A.SmallestMaxSize)(*step.size, interpolation=interpolation)


def _pad(A: Any, step: Any, at: _Context) -> Any:
    return A.Pad(step.padding, border_mode=_BORDERS[step.padding_mode], **at.fills(step.fill))


def _random_crop(A: Any, step: Any, at: _Context) -> Any:
    border = _BORDERS[step.padding_mode]
    crop = A.RandomCrop(*step.size, pad_if_needed=step.pad_if_needed, border_mode=border, **at.fills(step.fill))
    return A.Sequential([_pad(A, step, at), crop], p=1) if step.padding else crop


def _letterbox(A: Any, step: Any, at: _Context) -> Any:
    resize = A.LongestMaxSize(max_size_hw=step.size, interpolation=_FILTERS[step.interpolation])
    return A.Sequential([resize, A.PadIfNeeded(*step.size, **at.fills(step.fill))], p=1)


def _warp(A: Any, step: Any, at: _Context, **more: Any) -> Any:
    if step.center:
        raise Inexpressible(f"has no {step.tag} with a `center`")
    more |= {"interpolation": _FILTERS[step.interpolation], "keep_ratio": True, "p": 1, **at.fills(step.fill)}
    if getattr(step, "size", None) is None:
        return A.Affine(**more)
    from gpufeed.tools.bench.baselines.albumentations_affine import SizedAffine

    sized = SizedAffine(**more)
    sized.size = step.size
    return sized


def _mosaic(A: Any, step: Any, at: _Context) -> Any:
    """It fits each image into a quarter of the canvas, which costs nothing where they have that size already."""
    quarter = tuple(-(-side // 2) for side in step.size)
    return A.Mosaic(
        (2, 2), step.size, quarter, fit_mode="contain", p=step.p, **at.fills(step.fill or grey(at.eight_bit))
    )


def _rotation(A: Any, step: Any, at: _Context) -> Any:
    return _warp(A, step, at, rotate=step.degrees, fit_output=step.expand)


def _affine(A: Any, step: Any, at: _Context) -> Any:
    (across, down), shear = step.translate or (0, 0), (*(step.shear or ()), 0, 0, 0, 0)
    return _warp(
        *(A, step, at),
        rotate=(-step.degrees[1], -step.degrees[0]),
        translate_percent={"x": (-across, across), "y": (-down, down)},
        scale=step.scale or (1, 1),
        shear={"x": shear[:2], "y": shear[2:4]},
    )


def _perspective(A: Any, step: Any, at: _Context) -> Any:
    """Its corners move by normal numbers, and the image is zoomed to their quadrangle. The work is the same."""
    scale, interpolation = (0, step.distortion_scale / 4), _FILTERS[step.interpolation]
    return A.Perspective(scale, interpolation=interpolation, p=step.p, **at.fills(step.fill))


def _jitter(A: Any, step: Any, at: _Context) -> Any:
    factors = (factor or (1, 1) for factor in (step.brightness, step.contrast, step.saturation))
    return A.ColorJitter(*factors, step.hue or (0, 0), p=1)


def _choice(A: Any, step: Any, at: _Context) -> Any:
    weights = step.p or [1] * len(step.transforms)
    options = zip(at.all(step.transforms), weights, strict=True)
    # OneOf takes each option's own probability as its weight.
    return A.OneOf([A.Sequential([option], p=weight / sum(weights)) for option, weight in options], p=1)


def _erasing(A: Any, step: Any, at: _Context) -> Any:
    fill = step.value if step.value == "random" or len(step.value) > 1 else step.value[0]
    return A.Erasing(step.scale, step.ratio, fill=fill, p=step.p)


def _noise(A: Any, step: Any, at: _Context) -> Any:
    if not step.clip or step.sigma > 1:
        raise Inexpressible("has no such gaussian_noise")
    return A.GaussNoise((step.sigma, step.sigma), (step.mean, step.mean), p=1)


def _posterize(A: Any, step: Any, at: _Context) -> Any:
    if step.bits in (0, 8):
        raise Inexpressible(f"has no random_posterize to {step.bits} bits")
    return A.Posterize((step.bits, step.bits), p=step.p)


def _solarize(A: Any, step: Any, at: _Context) -> Any:
    share = min(step.threshold / (255 if at.eight_bit else 1), 1)
    return A.Solarize((share, share), p=step.p)


#: A step needs no row. Without one, its pipelines are timed without albumentations. MixUp and CutMix are
#: torchvision's, in the collate function.
STEPS: dict[type[Transform], Callable[[Any, Any, _Context], Any]] = {
    T.Albumentations: lambda A, step, at: step.build(),
    T.Blur: lambda A, step, at: A.Blur(step.blur_limit, p=step.p),
    T.CenterCrop: lambda A, step, at: A.CenterCrop(*step.size, pad_if_needed=True, **at.fills((0,))),
    T.ColorJitter: _jitter,
    T.GaussianBlur: lambda A, step, at: A.GaussianBlur((max(step.kernel_size),) * 2, step.sigma, p=1),
    T.GaussianNoise: _noise,
    T.Grayscale: lambda A, step, at: A.ToGray(step.num_output_channels, p=1),
    T.Letterbox: _letterbox,
    T.Mosaic: _mosaic,
    T.MotionBlur: lambda A, step, at: A.MotionBlur(
        step.blur_limit, step.allow_shifted, direction_range=step.direction_range, p=step.p
    ),
    T.Normalize: lambda A, step, at: A.Normalize(step.mean, step.std, max_pixel_value=255 if at.eight_bit else 1),
    T.Pad: _pad,
    T.RandomAffine: _affine,
    T.RandomApply: lambda A, step, at: A.Sequential(at.all(step.transforms), p=step.p),
    T.RandomAutocontrast: lambda A, step, at: A.AutoContrast(method="pil", p=step.p),
    T.RandomChoice: _choice,
    T.RandomCrop: _random_crop,
    T.RandomEqualize: lambda A, step, at: A.Equalize("pil", p=step.p),
    T.RandomErasing: _erasing,
    T.RandomGrayscale: lambda A, step, at: A.ToGray(p=step.p),
    T.RandomHorizontalFlip: lambda A, step, at: A.HorizontalFlip(p=step.p),
    T.RandomInvert: lambda A, step, at: A.InvertImg(p=step.p),
    T.RandomPerspective: _perspective,
    T.RandomPosterize: _posterize,
    T.RandomResizedCrop: lambda A, step, at: A.RandomResizedCrop(
        step.size, step.scale, step.ratio, interpolation=_FILTERS[step.interpolation]
    ),
    T.RandomRotate90: lambda A, step, at: A.RandomRotate90(p=step.p),
    T.RandomRotation: _rotation,
    T.RandomSolarize: _solarize,
    T.RandomVerticalFlip: lambda A, step, at: A.VerticalFlip(p=step.p),
    T.Resize: _resize,
}


def sample_steps(library: Any, recipe: Recipe, stages: list[Stage]) -> list[Any]:
    """The images become floats where ours do."""
    steps, fills = [], [getattr(column, "fill", 0) for column in recipe.columns.values() if column.kind == "mask"]
    for transform, eight_bit, converts in stages:
        if converts and not isinstance(transform, T.Normalize):
            steps.append(library.ToFloat(255))
        steps += _Context(library, eight_bit, fills[0] if fills else 0).all([transform])
    return steps
