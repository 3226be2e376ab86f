"""Join a file's `loader` with the keywords of `load`, and build the DataLoader."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from gpufeed.config.document import Description
from gpufeed.errors import ConfigError, GpufeedError, suggest
from gpufeed.loader import DataLoader
from gpufeed.pipeline import Pipeline
from gpufeed.planning.named_samplers import named_sampler


def check_keywords(keywords: Mapping[str, Any]) -> None:
    known = [name for name in inspect.signature(DataLoader.__init__).parameters if name not in ("self", "dataset")]
    for name in keywords:
        if name not in known:
            raise ConfigError(f"load has no keyword {name!r}. {suggest(name, [*known, 'split', 'overrides'])}")


def loader_arguments(split: Description, pipeline: Pipeline, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords win, also over those of the file's settings that torch would refuse beside them."""
    displaced: list[str] = []
    if keywords.get("batch_sampler") is not None:
        displaced += ["batch_size", "shuffle", "sampler", "drop_last"]
    if keywords.get("sampler") is not None:
        displaced += ["shuffle"]
    if keywords.get("shuffle") is False:
        displaced += ["sampler"]
    if keywords.get("batch_size", 1) is None:
        displaced += ["drop_last"]
    if keywords.get("num_workers") == 0:
        displaced += ["persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"]
    arguments = {name: value for name, value in split.loader.items() if name not in displaced} | dict(keywords)
    if isinstance(name := arguments.get("sampler"), str):
        with split.locating("loader", but=keywords):
            by_epoch = arguments.get("seed") is not None or arguments.get("shard") is not None
            arguments["sampler"] = named_sampler(
                name, pipeline, arguments.get("batch_size", 1), arguments.get("generator"), by_epoch
            )
        arguments.pop("shuffle", None)
    return arguments


def make_loader(split: Description, pipeline: Pipeline, keywords: Mapping[str, Any]) -> DataLoader[Any]:
    arguments = loader_arguments(split, pipeline, keywords)
    with split.locating("loader", but=keywords):
        if arguments.get("timeout") and not arguments.get("num_workers"):
            raise ConfigError("`timeout` needs `num_workers` above 0. Set that, or remove it.", key="timeout")
        try:
            return DataLoader(pipeline, **arguments)
        except GpufeedError:
            raise
        except ValueError as error:  # torch's own refusals start with the argument's name
            named = sorted((name for name in arguments if name in str(error)), key=str(error).index)
            raise ConfigError(str(error), key=tuple(named[:1])) from None
