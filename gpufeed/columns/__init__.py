"""The kinds of column that a source can hold. Row i of each belongs to the same sample."""

from gpufeed.columns.array import Array
from gpufeed.columns.base import (
    PIXEL_KINDS,
    Column,
    Kind,
    Lengths,
    Loading,
    Opened,
    SampleSpec,
    Selection,
    name_mark,
    value_mark,
    workable,
)
from gpufeed.columns.files import Decoded, FileColumn, ImageFiles, MaskFiles
from gpufeed.columns.host import Host, Items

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
    "Lengths",
    "Loading",
    "MaskFiles",
    "Opened",
    "SampleSpec",
    "Selection",
    "name_mark",
    "value_mark",
    "workable",
]
