"""What `fit_on` may be, and whether a pipeline agrees with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from gpufeed.errors import ConfigError


class _Statistics(TypedDict):
    mean: dict[str, float]
    std: dict[str, float]


class _Standardized(_Statistics, total=False):
    target: _Statistics


class _Channels(TypedDict):
    mean: list[FiniteFloat]
    std: list[Annotated[FiniteFloat, Field(gt=0)]]


class Fitted(TypedDict, total=False):
    """Users store this with their models. A key may be added, but none may change or be required."""

    classes: list[Any]
    target_type: Literal["class", "float", "multi_label"]
    targets: list[str]
    separator: str
    decimal: Literal[".", ","]
    features: list[str]
    categories: dict[str, list[Any]]
    fill: dict[str, float]
    standardize: _Standardized
    #: By the name of a map.
    normalize: dict[str, _Channels]
    #: A table's settings that decide what its numbers mean.
    settings: dict[str, Any]


_FITTED = TypeAdapter(Fitted)


def require_fitted(given: Mapping[str, Any]) -> None:
    fix = "Give the training Pipeline, or its `fitted` as it was saved."
    if given and not given.keys() & Fitted.__annotations__.keys():
        raise ConfigError(f"`fit_on` has the keys {[*given][:5]}, of which no pipeline fits any. {fix}")
    try:
        _FITTED.validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(
            f"`fit_on` is wrong at {'.'.join(map(str, problem['loc']))}: {problem['msg']}. {fix}"
        ) from None


def require_same_labels(classes: Sequence[Any], fitted: Mapping[str, Any]) -> None:
    """For sources that cannot number their classes as the training data does, such as a user's Dataset."""
    trained = list(fitted.get("classes", ()))
    label_of = {str(name): label for label, name in enumerate(trained)}
    for label, name in enumerate(map(str, classes)):
        if name in label_of and list(map(str, trained[label : label + 1])) != [name]:
            raise ConfigError(
                f"The class {name!r} has the label {label} here, but {label_of[name]} in the training data. "
                "Give both the same classes, in the same order."
            )


def settings_like(settings: dict[str, Any], fitted: Mapping[str, Any] | None) -> dict[str, Any]:
    """The `settings` entry of what is fitted. A setting that only one side has, such as a target, is no conflict."""
    if fitted is None:
        return {"settings": settings}
    trained = fitted.get("settings", {})
    for key in settings.keys() & trained.keys():
        if settings[key] != trained[key]:
            raise ConfigError(
                f"`{key}` is {settings[key]} here, but {trained[key]} in the training data. Give both the same.",
                key=key,
            )
    return {"settings": trained} if trained else {}
