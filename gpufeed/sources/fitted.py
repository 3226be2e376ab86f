"""What `fit_on` may be, and whether a pipeline agrees with it.

A pipeline that would give other numbers than the training one is refused. It may leave out the target. It must agree on
whether there is a `standardize`, on each category's encoding and each fill value, on `target_type`, `horizon`,
`target_steps` and the order of the targets, and on each class's label. Pipelines that a ConcatDataset joins must number
their classes and categories alike too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from gpufeed.errors import ConfigError
from gpufeed.sources.samples import Samples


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
    #: The target's columns, where they decided the members of a split.
    split_by: list[str]
    #: The columns of a table's landmarks, in their order.
    keypoints: list[str]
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


def require_same_numbering(parts: Sequence[Samples]) -> None:
    """For Pipelines that are joined: a label, a category's code and a feature's place must mean the same in all."""
    _require_agreement(
        "label",
        [part.classes for part in parts],
        "Give the others `fit_on` the one that has all the classes, or give each `fit_on={'classes': [...]}`.",
    )
    fix = "Give the others `fit_on` the first."
    features = [part.fitted.get("features", []) for part in parts]
    # Columns of other names may be meant to line up, but the same ones in another order cannot be.
    _require_agreement("feature", [own for own in features if set(own) == set(features[0])], fix)
    categories = [part.fitted.get("categories", {}) for part in parts]
    for name in dict.fromkeys(name for own in categories for name in own):
        _require_agreement(f"{name!r} category", [own.get(name, ()) for own in categories], fix)


def _require_agreement(what: str, lists: list[Sequence[Any]], fix: str) -> None:
    """Each list must be the start of the longest. Plain numbers say nothing against names, nor do COCO's unused ids."""
    named = [own for own in lists if own and isinstance(own[0], str)]
    if named:
        lists = [own for own in lists if list(own) != list(range(len(own)))]
    longest = max(lists, key=len)
    for own in (own for own in lists if own != longest):
        for number, pair in enumerate(zip(longest, own, strict=False)):
            if "N/A" not in pair and str(pair[0]) != str(pair[1]):
                raise ConfigError(
                    f"The ConcatDataset joins Pipelines in which {what} {number} is {pair[0]!r} in one and {pair[1]!r} "
                    f"in another. {fix}"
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
