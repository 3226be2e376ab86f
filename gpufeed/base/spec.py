"""Frozen descriptions whose fields are validated, and described to editors, from their annotations."""

from __future__ import annotations

import dataclasses
import functools
import re
import reprlib
import typing
from typing import Any, ClassVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from gpufeed.errors import ConfigError, suggest

_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


class InvalidFields(ConfigError):
    """Every field of one description that is wrong: `problems` maps each name to what is wrong with it."""

    def __init__(self, message: str = "", problems: dict[str, str] | None = None) -> None:
        self.problems = problems or {}
        super().__init__(message, key=tuple(self.problems)[:1])


@dataclasses.dataclass(frozen=True)
class Spec:
    """Base of sources, transforms and settings. Subclasses are frozen dataclasses."""

    #: The name in YAML. It is the class's name in snake case unless the class sets it.
    tag: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "tag" not in vars(cls):
            cls.tag = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        values, problems = validate(type(self), {name: getattr(self, name) for name in adapters(type(self))})
        if problems:
            raise InvalidFields("\n".join(f"{self.tag}: {problem}" for problem in problems.values()), problems)
        for name, value in values.items():
            object.__setattr__(self, name, value)
        self._check()

    def _check(self) -> None:
        """Raise a ConfigError, with the field as its `key`, where valid fields contradict each other."""

    def __str__(self) -> str:
        given = [
            f"{field.name}={_brief(getattr(self, field.name))}"
            for field in dataclasses.fields(self)
            if not _is_default(getattr(self, field.name), field.default)
        ]
        return f"{self.tag}({', '.join(given)})" if given else self.tag


def no_flag(value: Any) -> Any:
    """A validator for numbers, to which `true` is not 1. NumPy's and torch's scalars become Python's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def adapters(spec: type[Spec]) -> dict[str, TypeAdapter[Any]]:
    """A validator, which also gives the JSON Schema, for each field of `spec`."""
    return _adapters(typing.cast(Any, spec))


@functools.cache
def _adapters(spec: Any) -> dict[str, TypeAdapter[Any]]:
    # Python 3.10 refuses the marker of keyword-only fields, as it is no type.
    hints = typing.get_type_hints(spec, localns={"KW_ONLY": Any}, include_extras=True)
    return {field.name: TypeAdapter(hints[field.name], config=_CONFIG) for field in dataclasses.fields(spec)}


def validate(spec: type[Spec], given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The `given` fields of `spec` in their normal form, and a message for each one that is wrong."""
    values, problems = {}, {}
    for name, value in given.items():
        try:
            values[name] = adapters(spec)[name].validate_python(value)
        except ValidationError as error:
            shown = (
                f"a {type(value).__name__}" if name == "storage_options" else reprlib.repr(value)
            )  # it holds secrets
            problems[name] = f"`{name}` cannot be {shown}: {_reason(error)}"
    return values, problems


def _reason(error: ValidationError) -> str:
    details = error.errors(include_url=False)
    # Where a union failed, the member whose type fitted has the useful complaint.
    fitting = [detail for detail in details if not re.search("_type$|_parsing$|^is_instance_of$", detail["type"])]
    reasons = []
    for detail in fitting or details:
        reason = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        if detail["type"] == "literal_error" and isinstance(detail["input"], str):
            hint = suggest(detail["input"], re.findall(r"'([^']*)'", detail["ctx"]["expected"]))
            if hint.endswith("?"):
                return f"{reason}. {hint}"
        reasons.append(reason[:1].lower() + reason[1:])
    text = ", or ".join(dict.fromkeys(reasons))
    return text if text.endswith("?") else f"{text}."


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (isinstance(value, str | int | float | tuple) and value == default)


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(_brief(item) for item in value[:8])}{', ...' if len(value) > 8 else ''}]"
    if isinstance(value, float):
        return f"{value:g}"
    return f"{type(value).__name__}{list(value.shape)}" if hasattr(value, "shape") else str(value)
