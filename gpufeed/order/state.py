"""The stored form of a loader's position. Every released version of it must open in every later release."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpufeed.errors import ConfigError, warn
from gpufeed.order.bookmarks import Bookmark, Bookmarks
from gpufeed.order.epochs import Epoch, EpochCounter

VERSION = 1

_WORDS = {
    "samples": "the number of samples",
    "batch_size": "`batch_size`",
    "drop_last": "`drop_last`",
    "sampler": "the kind of sampler",
    "seed": "`seed`",
    "shard": "`shard`",
    "world_size": "the number of ranks",
}


def dump(epochs: EpochCounter, identity: dict[str, Any], rank: int) -> dict[str, Any]:
    """`identity` has the keys of `_WORDS`, and `data`: a few numbers read from the samples, or None."""
    epochs.notice_naming()
    epoch, described = epochs.current, None
    if epoch is not None:
        described = {
            "epoch": epoch.number,
            "batches": epoch.delivered,
            "length": epoch.length,
            "ended": epoch.ended,
            "base_seed": epoch.base_seed,
            "sampler_epoch": epoch.sampler_epoch,
            "generators": epoch.record(),
            "rank": rank,
            "checksum": epoch.order.checksum(epoch.delivered) if epoch.order else epoch.checksum,
            "named": epoch.named,
            "workers": epoch.bookmarks.dumped() if epoch.bookmarks and not epoch.unread else None,
        }
    position = {"next_epoch": epochs.next_epoch, "sampler_epoch": epochs.watch.value, "pass": described}
    return {"version": VERSION, "loader": identity, **position}


def restore(epochs: EpochCounter, state: Mapping[str, Any], identity: dict[str, Any], rank: int, workers: int) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if version != VERSION:
        advice = "Upgrade gpufeed." if isinstance(version, int) else "Pass what `loader.state_dict()` returned."
        raise ConfigError(f"The loader state has version {version!r}, and this release reads {VERSION}. {advice}")
    try:
        _check_identity(state["loader"], identity)
        epoch, next_epoch = _epoch(state["pass"], rank), int(state["next_epoch"])
        sampler_epoch = state["sampler_epoch"]
        if epoch is not None:
            _add_bookmarks(epoch, state["pass"], identity, rank, workers)
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"The loader state is damaged ({error!r}). Pass what `state_dict()` returned.") from None
    epochs.restore(epoch, next_epoch, sampler_epoch)


def own_state(state: Mapping[str, Any], rank: int) -> Any:
    """The dataset's own state, if this rank stored one between passes. Another rank's is about other data."""
    stored = state.get("dataset")
    return stored.get("state") if isinstance(stored, Mapping) and stored.get("rank") == rank else None


def _epoch(described: Mapping[str, Any] | None, rank: int) -> Epoch | None:
    if described is None:
        return None
    generators = dict(described["generators"])
    own = described["rank"] == rank
    return Epoch(
        int(described["epoch"]),
        int(described["base_seed"]),
        generators.copy,
        described["sampler_epoch"],
        described["length"],
        int(described["batches"]),
        bool(described["ended"]),
        described["checksum"] if own else None,
        named=described.get("named"),
    )


def _add_bookmarks(
    epoch: Epoch, described: Mapping[str, Any], identity: dict[str, Any], rank: int, workers: int
) -> None:
    """The first release stored none, and another rank's say nothing about this one's part of the data."""
    stream, stored = identity["sampler"] is None, described.get("workers")
    saved = Bookmarks.parsed(stored) if stored else None
    if saved and saved.count != workers and (saved.have_states or (stream and not epoch.ended)):
        raise ConfigError(
            f"The state was saved with num_workers={saved.count}, and this loader has {workers}. Each worker has its "
            f"own place in this dataset, so use num_workers={saved.count}, or set state['pass'] = None to start the "
            "next epoch."
        )
    if saved and saved.count == workers and described["rank"] == rank:
        epoch.bookmarks = saved
    elif stream and not epoch.ended:
        epoch.unread = epoch.delivered
        if saved and identity["seed"] is None:
            epoch.bookmarks = Bookmarks(workers, tuple(map(_only_shared_generators, saved.workers)))
            warn(
                f"Rank {rank} resumes its stream from rank {described['rank']}'s state, which is exact only if the "
                "ranks' generators were seeded alike. Give the loader a `seed`, or let each rank save its own state."
            )


def _only_shared_generators(bookmark: Bookmark) -> Bookmark:
    at_start = bookmark.generators and not bookmark.ended
    return Bookmark({**bookmark.generators, "own": None} if at_start else None)  # type: ignore[dict-item]


def _check_identity(saved: Mapping[str, Any], own: dict[str, Any]) -> None:
    advice = "Build the loader as it was, or start a new epoch with `set_epoch` and no state."
    for key, words in _WORDS.items():
        if saved[key] != own[key]:
            raise ConfigError(
                f"The state is another loader's: {words} was {saved[key]!r} and is {own[key]!r} here. {advice}"
            )
    if saved["data"] is None or own["data"] is None:
        return
    if len(saved["data"]) != len(own["data"]) or not np.allclose(saved["data"], own["data"], rtol=1e-5, atol=1e-4):
        raise ConfigError(f"The state is another dataset's: it had as many samples, but different ones. {advice}")
