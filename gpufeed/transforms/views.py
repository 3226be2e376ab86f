"""Several versions of each image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainValidator, WithJsonSchema

from gpufeed.base.rng import Draws
from gpufeed.errors import ConfigError
from gpufeed.primitives import Geometry, Primitive
from gpufeed.transforms.base import Transform


def _step_lists(value: Any) -> tuple[tuple[Any, ...], ...]:
    """The Pipeline translates other libraries' steps, and refuses what is no step."""
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("it should be a list with a list of steps for each view")
    if any(isinstance(view, Transform) for view in value):
        raise ValueError("each view should be a list of steps, even if it has only one")
    return tuple(tuple(view) if isinstance(view, list | tuple) else (view,) for view in value)


StepLists = Annotated[Sequence[Any], PlainValidator(_step_lists), WithJsonSchema({"type": "array"})]


@dataclass(frozen=True)
class Views(Transform):
    """Make several versions of each image, which is decoded only once.

    The image field becomes a list with a batch for each view, and so do masks, maps and boxes. The steps before this
    one run once for all views. Those after it run on each view, with random numbers of its own. Only the steps before
    it are cached, and only they let `draft` decode a large JPEG at a reduced scale.

    A pipeline has at most one, which cannot stand inside another step. MixUp and CutMix cannot be used with it, as the
    views share their labels.

    Args:
        views: For each view, a list of its steps, which may be empty. In Python, a Compose can stand for a list.
    """

    views: StepLists
    needs = "nothing"

    def children(self) -> tuple[Transform, ...]:
        return tuple(step for view in self.views for step in view if isinstance(step, Transform))

    def lower(self, batch: Geometry, draws: Draws) -> list[Primitive]:
        raise ConfigError("views cannot stand inside another step. Move it out, and put that step in its lists.")

    def __str__(self) -> str:
        return f"views({', '.join('[' + ', '.join(map(str, view)) + ']' for view in self.views)})"
