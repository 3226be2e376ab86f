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

    A keyword replaces the file's key of that name, and ignores the keys that conflict with it:

    - `sampler` ignores `shuffle`, and `shuffle=False` ignores `sampler`.
    - `batch_sampler` ignores `batch_size`, `shuffle`, `sampler` and `drop_last`.
    - `batch_size=None` ignores `drop_last`.
    - `num_workers=0` ignores the settings for workers, such as `persistent_workers`.

    An override that is a mapping is merged into a mapping, and any other replaces the setting. A step's argument may be
    named with its step, as in `transforms.0.resize.size`. To leave out a table's target, set `source.target` to None. A
    split whose source has another `type` inherits only the settings that this type has.

    The file is YAML 1.2, with anchors, aliases and `<<`. It is in UTF-8 or has a byte-order mark. Tags such as
    `!!python/object`, tabs as indentation, duplicate or unknown keys and a second document are errors. Values are read
    as their setting needs them:

    - `1e-3` is a number. `2024` and `007` are names where a path or a column is needed.
    - `yes`, `no`, `on` and `off` are true and false where a flag is needed, and otherwise text.
    - `${DATA}/train` needs no quotes, even between braces.
    - Backslashes in a path separate folders on any system, and a Windows path may stand in double quotes.

    The limits are 1 MiB, 32 levels of nesting, 100 splits, and 200 steps in a split, counting those inside others. With
    its aliases expanded, a file may hold 25,000 values, and a text counts once more for each 100 characters. An error
    lists up to 50 mistakes. `sampler: balanced` takes up to 16,777,216 samples.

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
