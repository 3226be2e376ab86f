"""What a pipeline's batches look like."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from gpufeed.base.spec import Spec
from gpufeed.errors import ConfigError, suggest

DType = Annotated[
    Literal["float32", "float16", "bfloat16", "uint8"], BeforeValidator(lambda value: str(value).removeprefix("torch."))
]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]


class TargetForm(NamedTuple):
    """How the targets of a detection source arrive. `Output` describes each setting."""

    padded: bool = False
    pixel_mask: bool = False
    box_format: BoxFormat = "xyxy"
    relative: bool = False


@dataclass(frozen=True)
class Output(Spec):
    """The dtype of images and features, the images' layout, and the fields of a batch, as a list or a dict.

    `rename` maps fields to their keys in the dict, so it makes a batch a dict.

    The other settings are for detection. With `padded`, the images are one tensor and the targets one dict of tensors,
    to which `pixel_mask` adds a mask of the pixels that are no padding. Boxes have the `box_format`, and with
    `relative` they and the keypoints are shares of their own image's sides.
    """

    dtype: DType = "float32"
    channels_last: bool = False
    fields: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    dict: bool = False
    rename: Mapping[str, str] | None = None
    padded: bool = False
    pixel_mask: bool = False
    box_format: BoxFormat = "xyxy"
    relative: bool = False

    @property
    def targets(self) -> TargetForm:
        return TargetForm(self.padded, self.pixel_mask, self.box_format, self.relative)

    def _check(self) -> None:
        if self.pixel_mask and not self.padded:
            raise ConfigError("output: `pixel_mask` marks the padding. Set `padded`, or remove it.", key="pixel_mask")
        if self.fields and len(set(self.fields)) < len(self.fields):
            raise ConfigError(f"output: `fields` names a field twice: {list(self.fields)}.", key="fields")
        if self.rename:
            object.__setattr__(self, "dict", True)

    def keys(self, fields: tuple[str, ...]) -> tuple[str, ...]:
        """What a dict calls `fields`."""
        keys = tuple((self.rename or {}).get(name, name) for name in fields)
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise ConfigError(f"output: two fields would be called {twice!r}. Rename one.", key=("output", "rename"))
        return keys

    @classmethod
    def of(cls, given: Output | Mapping[str, Any] | None) -> Output:
        if isinstance(given, Output):
            return given
        if not isinstance(given, Mapping | None):
            raise ConfigError(f"`output` cannot be {given!r}. Give a dict, such as {{'dtype': 'float16'}}.")
        known = [field.name for field in dataclasses.fields(cls)]
        for key in set(given or ()) - set(known):
            raise ConfigError(f"output: unknown key {key!r}. {suggest(key, known)}", key=str(key))
        return cls(**(given or {}))
