"""The kinds of column that a source can hold. Row i of each belongs to the same sample."""

from gpufeed.columns.base import (
    PIXEL_KINDS,
    Array,
    Column,
    Decoded,
    FileColumn,
    Host,
    ImageFiles,
    Items,
    Kind,
    MaskFiles,
    SampleSpec,
    name_mark,
    value_mark,
    workable,
)

__all__ = [
    "PIXEL_KINDS",
    "Array",
    "Column",
    "Decoded",
    "FileColumn",
    "Host",
    "ImageFiles",
    "Items",
    "Kind",
    "MaskFiles",
    "SampleSpec",
    "name_mark",
    "value_mark",
    "workable",
]
