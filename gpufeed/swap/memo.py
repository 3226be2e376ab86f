"""What was worked out about a dataset, kept as long as it lives, and never on the object itself."""

from __future__ import annotations

import weakref
from typing import Any

from gpufeed.base.process import process


def memo(dataset: Any) -> dict[Any, Any]:
    """A dict for notes on a dataset, which lasts as long as the dataset does.

    Nothing in it may refer to `dataset`. A plain list takes no weak reference, so its memo is always empty.
    """
    if id(dataset) not in process.memos:
        try:
            weakref.finalize(dataset, process.memos.pop, id(dataset), None).atexit = False
        except TypeError:
            return {}
        process.memos[id(dataset)] = {}
    return process.memos[id(dataset)]
