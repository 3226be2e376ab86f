"""From a pipeline file to a DataLoader."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpufeed.config.nodes import Problems
from gpufeed.config.reading import read_file

# The imports inside the functions bring in torch, which takes seconds. A file that is not even YAML is refused first.
if TYPE_CHECKING:
    from gpufeed.config.document import Document
    from gpufeed.loader import DataLoader
    from gpufeed.pipeline import Pipeline


def load(
    path: str | os.PathLike[str],
    split: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    fit_on: Pipeline | Mapping[str, Any] | None = None,
    **keywords: Any,
) -> DataLoader[Any]:
    """The DataLoader that a pipeline file describes. Its `dataset` is the Pipeline.

    Args:
        path: The pipeline file.
        split: One of the file's `splits`. The default is "train".
        overrides: Settings by dotted path, such as {"source.root": "data"}. Paths start from the working directory.
        fit_on: The training Pipeline, or its `fitted`, in place of fitting on `train`. If `overrides` name other data
            and there is no `split`, all of it is loaded, in order. A table may then lack its target.
        **keywords: Any argument of DataLoader, in place of the file's `loader`. `sampler` may be a name.
    """
    document = read(path, split, overrides, fit_on=fit_on)
    from gpufeed.config.arguments import check_keywords, make_loader

    check_keywords(keywords)
    return make_loader(document.splits[document.chosen], document.pipeline(document.chosen), keywords)


def pipeline_and_arguments(
    path: str | os.PathLike[str], split: str | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[Pipeline, dict[str, Any]]:
    """What `load` would give to DataLoader."""
    document = read(path, split, overrides)
    from gpufeed.config.arguments import loader_arguments, make_loader

    description, pipeline = document.splits[document.chosen], document.pipeline(document.chosen)
    make_loader(description, pipeline, {})  # so that a wrong argument is reported with its line
    return pipeline, loader_arguments(description, pipeline, {})


def read(
    path: str | os.PathLike[str],
    split: str | None,
    overrides: Mapping[str, Any] | None,
    *,
    every: bool = False,
    fit_on: Pipeline | Mapping[str, Any] | None = None,
) -> Document:
    """The checked file, ready to open `split`, or with `every` any split."""
    problems = Problems()
    root = read_file(path, problems)
    from gpufeed.config.document import Document

    return Document(root, problems, split, overrides, every, fit_on)
