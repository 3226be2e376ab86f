"""The settings that say how a table is read.

`na_values` applies to every format, and also finds a number that float32 has rounded.
"""

from __future__ import annotations

import contextlib
import re
import sys
import unicodedata
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from gpufeed.base.spec import Spec
from gpufeed.errors import ConfigError
from gpufeed.io.text import Encoding

#: A column's name. YAML reads the name `2020` as a number.
Name = str | int
Names = Name | tuple[Name, ...]
TargetType = Literal["class", "float", "multi_label"]

_MARKERS = ("NA", "N/A", "n/a", "null", "NULL", "Null", "NaN", "nan", "NAN", "#N/A", "<NA>")


class NoTarget(ConfigError):
    """The table lacks its target's columns or all their values, as with new rows."""


def _delimiter(value: str) -> str:
    value = "\t" if value in ("tab", "\\t") else value
    if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
        raise ValueError("it should be one ASCII character other than a quote, such as ';', or 'tab'")
    return value


@dataclass(frozen=True)
class Reading(Spec):
    """How a table is read. What is None is guessed from the file."""

    _: KW_ONLY
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Encoding | None = None
    header: bool | Annotated[tuple[Name, ...], Field(min_length=1)] | None = None
    skip_rows: Annotated[int, Field(ge=0)] | None = None
    na_values: str | int | float | tuple[str | int | float, ...] = ()
    keep_default_na: bool = True


def markers(reading: Reading, in_text_file: bool) -> list[str]:
    """The cells that count as missing. Formats with a null of their own need no usual markers."""
    usual = _MARKERS if reading.keep_default_na and in_text_file else ()
    given = several(reading.na_values)
    whole = (int(value) for value in given if isinstance(value, float) and value.is_integer())
    return ["", *usual, *(str(value).strip() for value in (*given, *whole))]


def numeric_markers(reading: Reading) -> list[float]:
    """Those of `na_values` that are numbers. They count however a cell spells them."""
    numbers = []
    for value in several(reading.na_values):
        with contextlib.suppress(ValueError, OverflowError):
            numbers.append(float(value))
    return numbers


def name_key(name: Name) -> str:
    """What is left of a column's name without its letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def words_of(name: str) -> list[str]:
    """The words of a name such as `open_time` or `openTime2`, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_dataset(thing: Any) -> bool:
    """Whether it is a Hugging Face Dataset. If that library has not been imported, nothing is."""
    return isinstance(thing, getattr(sys.modules.get("datasets"), "Dataset", ()))


def several(value: Any) -> tuple[Any, ...]:
    """A setting that takes none, one or a list, as a tuple."""
    return value if isinstance(value, tuple) else () if value is None else (value,)
