"""Which keypoints trade places in a mirror."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator

from gpufeed.base.spec import no_flag
from gpufeed.errors import ConfigError, suggest

_Point = Annotated[int | str, BeforeValidator(no_flag)]
#: Each point by its number from 0, or by its name.
FlipPairs = tuple[tuple[_Point, _Point], ...]

#: A side as a word of its own or as a capital, as in left_eye, LeftEye, lefteye, l_eye, LEye and eyeL.
_SIDE = re.compile(r"(?i:left|right)|(?<![A-Za-z])[lr](?![a-z])|(?<![A-Z])[LR](?![a-z])(?![A-Z]{2})")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def check_flip_pairs(keypoints: object, flip_pairs: object) -> None:
    if flip_pairs is not None and not keypoints:
        raise ConfigError("`flip_pairs` is for keypoints. Set `keypoints`, or remove it.", key="flip_pairs")


def mirror_order(pairs: FlipPairs | None, count: int, names: Sequence[str] = ()) -> np.ndarray | None:
    """For each of `count` points, the one that takes its place in a mirror. None if that is not known.

    Without `pairs` it follows from `names` that tell left from right.
    """
    if pairs is None:
        return np.zeros(1, np.int64) if count == 1 else _by_names(names)
    numbers = [_number(point, count, names) for pair in pairs for point in pair]
    if twice := [number for number in numbers if numbers.count(number) > 1]:
        raise ConfigError(f"`flip_pairs` has the point {twice[0]} twice. Give each one partner.", key="flip_pairs")
    order = np.arange(count)
    order[numbers[::2]], order[numbers[1::2]] = numbers[1::2], numbers[::2]
    return order


def _number(point: int | str, count: int, names: Sequence[str]) -> int:
    if isinstance(point, str) and point in names:
        return list(names).index(point)
    if isinstance(point, int) and 0 <= point < count:
        return point
    hint = suggest(point, names) if isinstance(point, str) and names else f"Number them from 0 to {count - 1}."
    raise ConfigError(f"`flip_pairs`: there is no keypoint {point!r}. {hint}", key="flip_pairs")


def _by_names(names: Sequence[str]) -> np.ndarray | None:
    """Names without any side, such as those of corners, do not show that no point has a partner."""
    places = {name.lower(): place for place, name in enumerate(names)}
    others = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower() for name in names]
    if len(places) < len(names) or others == list(places) or not places.keys() >= set(others):
        return None
    return np.array([places[name] for name in others])
