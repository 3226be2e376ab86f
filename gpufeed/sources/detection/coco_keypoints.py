"""The keypoints of COCO's annotations."""

from __future__ import annotations

import reprlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from gpufeed.columns.keypoints import Keypoints, with_visibility
from gpufeed.errors import DataError
from gpufeed.sources.flip_pairs import FlipPairs, mirror_order


class CocoKeypoints:
    """Gathers the points of one annotation after another. One that has none gets invisible ones."""

    def __init__(self, content: Mapping[str, Any], file: str) -> None:
        self._names = sorted({tuple(map(str, names)) for names in _listed(content.get("categories"))})
        counts = sorted({len(names) for names in self._names})
        if len(counts) > 1:
            raise DataError(
                f"{file}, categories: one has {counts[0]} keypoints and another {counts[-1]}, but a batch needs one "
                "number. Give all the same list of `keypoints`, with zeros for those that an object lacks."
            )
        lengths = (
            Counter(np.array(points, object).size // 3 for points in _listed(content.get("annotations")))
            if not counts
            else {}
        )
        self._count = counts[0] if counts else max(lengths, key=lengths.__getitem__, default=0)
        if not self._count:
            raise DataError(
                f"{file}: it has no keypoints. Give a file that does, such as COCO's person_keypoints_train2017.json, "
                "or remove `keypoints`.",
                key="keypoints",
            )
        self._values = array("f")
        #: By an annotation's place among those that were added, what is wrong with its points.
        self.faults: dict[int, str] = {}

    def add(self, entry: Mapping[str, Any]) -> None:
        try:
            values = self._parsed(entry)
        except ValueError as error:
            self.faults[len(self._values) // (3 * self._count)] = f"{error}."
            values = np.zeros(3 * self._count, np.float32)
        self._values.frombytes(values.tobytes())

    def _parsed(self, entry: Mapping[str, Any]) -> np.ndarray:
        """An annotation's numbers, or a ValueError that says what is wrong with them."""
        given = entry.get("keypoints")
        try:
            values = np.ravel(np.array([] if given is None else given, np.float32))
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"its `keypoints` are {reprlib.repr(given)}. Give a list of numbers") from None
        if len(values) not in (0, 3 * self._count):
            whose = "the categories name" if self._names else "the other annotations have"
            raise ValueError(
                f"its `keypoints` has {len(values)} numbers, but {whose} {self._count} keypoints, which take "
                f"{3 * self._count}. Give x, y and visibility for each, and 0, 0, 0 for one that is not labelled"
            )
        return values if len(values) else np.zeros(3 * self._count, np.float32)

    def column(self, pairs: FlipPairs | None) -> Keypoints:
        """Categories that name their points differently must agree on the pairs, or those are not known."""
        orders = [mirror_order(pairs, self._count, names) for names in self._names or [()]]
        agree = all(np.array_equal(order, orders[0]) for order in orders)  # type: ignore[arg-type]
        points = with_visibility(np.array(self._values).reshape(-1, self._count, 3))
        return Keypoints(points, orders[0] if agree else None)


def _listed(entries: Any) -> Iterable[Any]:
    """The `keypoints` of those entries that have some. What is wrong with the others is said elsewhere."""
    found = (
        (entry.get("keypoints") for entry in entries if isinstance(entry, dict))
        if isinstance(entries, list | tuple)
        else ()
    )
    return (points for points in found if isinstance(points, Sized) and not isinstance(points, str) and len(points))
