"""Hugging Face's datasets whose columns are numbers and texts, and its tokenizers' results."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import torch

from gpufeed.base.units import size_text
from gpufeed.recipes.watch import Watch
from gpufeed.swap.inspecting import NotRecognised, on_class, origin, package_of
from gpufeed.swap.memo import memo
from gpufeed.swap.pure.lists import MOST_BYTES

_CHUNK_ROWS = 4096


def is_dataset(thing: Any) -> bool:
    """Whether it is a `datasets.Dataset` that is indexed by the library's own code."""
    own = (origin(on_class(thing, name)) for name in ("__getitem__", "__getitems__", "_getitem"))
    return all(name.startswith("datasets.arrow_dataset.Dataset.") for name in own)


def as_dict(thing: Any) -> Any:
    """The dict in a tokenizer's or a processor's result. Anything else stays as it is."""
    kind = type(thing)
    theirs = kind.__name__ in ("BatchEncoding", "BatchFeature") and package_of(kind) == "transformers"
    return vars(thing)["data"] if theirs else thing


def columns_of(dataset: Any, watch: Watch) -> dict[str, Any]:
    """A dataset's columns, as tensors and lists of texts in the library's format.

    Its tables never change, so each format is read once.
    """
    watch.add_container(vars(dataset).values())
    form = dataset.format
    if form["type"] != "torch" or form["format_kwargs"] or form["output_all_columns"]:
        raise NotRecognised(
            'Its columns are not formatted as plain tensors. If they are numbers, use `with_format("torch")`.'
        )
    kept, key = memo(dataset), (repr(form), id(dataset.data), len(dataset))
    if kept.get("format") != key:
        try:
            kept.update(format=key, columns=_read(dataset, form["columns"]))
        except NotRecognised as reason:
            kept.update(format=key, columns=str(reason))
    if isinstance(kept["columns"], str):
        raise NotRecognised(kept["columns"])
    return kept["columns"]


def _read(dataset: Any, names: list[str]) -> dict[str, torch.Tensor | list[str]]:
    """Read whole columns through the library, a chunk at a time. Refuses those that do not stack, or are too large."""
    for name in names:
        if not _is_whole(dataset.data.column(name)):
            raise NotRecognised(
                f"Its column {name!r} holds missing values, or neither numbers nor text. Fill it or drop it. For "
                "images, use `with_transform` in place of the format."
            )
    chunks: list[dict[str, Any]] = []
    for start in range(0, len(dataset), _CHUNK_ROWS):
        chunks.append(chunk := dataset[start : start + _CHUNK_ROWS])
        for name, part in chunk.items():
            first = chunks[0][name]
            alike = isinstance(part, torch.Tensor) and part.shape[1:] == first.shape[1:]
            if not alike and type(part[0]) is not str:
                raise NotRecognised(
                    f"The rows of its column {name!r} differ in length. Pad them to one length in `map`."
                )
        size = (
            sum(getattr(part, "nbytes", 0) for part in chunks[0].values())
            * len(dataset)
            / min(len(dataset), _CHUNK_ROWS)
        )
        if size > MOST_BYTES:
            raise NotRecognised(
                f"Its columns take {size_text(size)} as tensors, too much to copy. Drop some, or `select` rows."
            )
    if not chunks:
        raise NotRecognised("It has no rows.")
    with torch.inference_mode(False):
        return {name: _joined([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _joined(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], torch.Tensor) else [text for part in parts for text in part]


def _is_whole(column: Any, nested: bool = False) -> bool:
    """Whether it holds texts, or numbers in lists of any depth, and no nulls, which would change a batch's dtype."""
    kind = getattr(column.type, "storage_type", column.type)
    if column.null_count:
        return False
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        chunks = (getattr(chunk, "storage", chunk) for chunk in getattr(column, "chunks", [column]))
        return all(_is_whole(chunk.flatten(), True) for chunk in chunks)
    text = not nested and (pa.types.is_string(kind) or pa.types.is_large_string(kind))
    return text or pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
