"""The types of transforms' arguments. Each accepts what torchvision's does, and has one normal form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpufeed.base.spec import no_flag

#: The longest side that a transform may be asked to produce, and the most pixels in one output image.
MAX_SIDE = 65_535
MAX_OUTPUT_PIXELS = 250_000_000

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def _listed(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list | tuple) else (value,)


def _sequence(item: Any, lengths: tuple[int, ...] | None, normal: Callable[[tuple[Any, ...]], Any] = tuple) -> Any:
    """One `item`, or a list of them with one of `lengths`, put in normal form."""

    def check(values: tuple[Any, ...]) -> Any:
        if not values or (lengths and len(values) not in lengths):
            raise ValueError(f"it should have {' or '.join(map(str, lengths or ['some']))} values")
        return normal(values)

    accepted = list[item] if lengths and 1 not in lengths else item | list[item]
    return Annotated[tuple[item, ...], BeforeValidator(_listed, json_schema_input_type=accepted), AfterValidator(check)]


def _ordered(values: tuple[float, ...]) -> tuple[float, ...]:
    if any(low > high for low, high in zip(values[::2], values[1::2], strict=True)):
        raise ValueError("it should be (lowest, highest)")
    return values


def _both(values: tuple[int, ...]) -> tuple[int, ...]:
    return (values * 2)[:2]


def _size(values: tuple[int, ...]) -> tuple[int, ...]:
    if values[0] * values[-1] > MAX_OUTPUT_PIXELS:
        raise ValueError(f"it should give at most {MAX_OUTPUT_PIXELS:,} pixels")
    return values


def _odd(values: tuple[int, ...]) -> tuple[int, ...]:
    if not all(value % 2 for value in values):
        raise ValueError("it should be odd")
    return values


def _around_zero(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) == 1 and values[0] < 0:
        raise ValueError("a single number should be 0 or more")
    return _ordered((-values[0], values[0]) if len(values) == 1 else values)


def _filter_name(value: Any) -> Any:
    value = getattr(value, "value", value)
    if isinstance(value, str):
        return value.lower().replace("_", "-")
    return _PILLOW_FILTERS.get(value, value) if isinstance(value, int) else value


Number = Annotated[float, BeforeValidator(no_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(no_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(no_flag)]
Probability = Annotated[float, Field(ge=0, le=1), BeforeValidator(no_flag)]
Count = Annotated[int, Field(ge=0, le=MAX_SIDE), BeforeValidator(no_flag)]
Side = Annotated[int, Field(gt=0, le=MAX_SIDE), BeforeValidator(no_flag)]
_Taps = Annotated[int, Field(gt=0, le=255), BeforeValidator(no_flag)]

Interpolation = Annotated[
    Literal["nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"], BeforeValidator(_filter_name)
]
WarpInterpolation = Annotated[Literal["nearest", "bilinear", "bicubic"], BeforeValidator(_filter_name)]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]

# Type checkers see the normal forms as Any, so that callers may pass a bare number or a list.
#: (height, width), from one number for a square.
Size: Any = _sequence(Side, (1, 2), lambda values: _both(_size(values)))
#: (shorter side,) or (height, width).
ResizeSize: Any = _sequence(Side, (1, 2), _size)
#: (left, top, right, bottom), from one number or from (left and right, top and bottom).
Padding: Any = _sequence(Count, (1, 2, 4), lambda values: (values * 4)[:4])
Numbers: Any = _sequence(Number, None)
Deviations: Any = _sequence(Positive, None)
Probabilities: Any = _sequence(NonNegative, None)
Point: Any = _sequence(Number, (2,))
Shares: Any = _sequence(Probability, (2,))
#: (lowest, highest).
Range: Any = _sequence(Positive, (2,), _ordered)
Bounds: Any = _sequence(Number, (2,), _ordered)
AreaRange: Any = _sequence(NonNegative, (2,), _ordered)
Sigma: Any = _sequence(Positive, (1, 2), lambda values: _ordered(_both(values)))
Direction: Any = _sequence(Annotated[float, Field(ge=-1, le=1), BeforeValidator(no_flag)], (2,), _ordered)
#: (lowest, highest), from d for (-d, d).
Degrees: Any = _sequence(Number, (1, 2), _around_zero)
Shear: Any = _sequence(Number, (1, 2, 4), _around_zero)
#: (width, height), as torchvision has it.
KernelSize: Any = _sequence(_Taps, (1, 2), lambda values: _odd(_both(values)))
#: (smallest, largest), from the largest alone.
BlurLimit: Any = _sequence(_Taps, (1, 2), lambda values: _ordered(_odd((3, *values)[-2:])))


def jitter(centre: float, lowest: float, highest: float) -> Any:
    """(lowest, highest) factor, from a spread around `centre`."""

    def normal(values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) == 1:
            low, high = (centre + bound for bound in _around_zero(values))
            values = (max(low, 0.0) if centre else low, high)
        if values[0] < lowest or values[1] > highest:
            raise ValueError(f"it should stay between {lowest} and {highest}")
        return _ordered(values)

    return _sequence(Number, (1, 2), normal)


Factor: Any = jitter(1, 0, float("inf"))
HueShift: Any = jitter(0, -0.5, 0.5)
