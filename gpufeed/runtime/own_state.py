"""Save and restore a dataset's own `state_dict` between passes. During a pass, the workers' bookmarks hold it."""

from __future__ import annotations

import contextlib
import copy
import pickle
from typing import Any

from gpufeed.base.randomness import PrivateRandomness
from gpufeed.recipes.recipe import stateful_part


def saved_state(dataset: Any) -> bytes | None:
    """What its `state_dict` gives now, pickled, or None if it has no state that the next pass would start from."""
    part = stateful_part(dataset)
    # Hugging Face's streams describe their last pass, and start the next one afresh.
    if part is None or type(part).__module__.startswith("datasets."):
        return None
    with contextlib.suppress(Exception):  # some libraries' `state_dict` takes arguments
        return pickle.dumps(part.state_dict())
    return None


def restore_state(dataset: Any, state: Any, seeded: bool) -> None:
    """Give the dataset its saved state back.

    This happens at once, as a state that holds a global generator would otherwise undo the draws for the next shuffle.
    """
    part = stateful_part(dataset)
    if part is None or is_in_state(part, state):
        return
    with PrivateRandomness() if seeded else contextlib.nullcontext():
        part.load_state_dict(copy.deepcopy(state))


def is_in_state(dataset: Any, state: Any) -> bool:
    """Whether the dataset has this state already, so that it need not be loaded.

    Loading could do harm: a state from before the first read may not fit a worker's part of the data.
    """
    with contextlib.suppress(Exception):  # arrays refuse to be compared
        return bool(state == dataset.state_dict())
    return False
