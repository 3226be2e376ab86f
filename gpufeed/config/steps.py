"""The `transforms` list of a pipeline file."""

from __future__ import annotations

import reprlib
from typing import Any

from gpufeed import transforms
from gpufeed.config.nodes import Node, Problems, advice
from gpufeed.config.specs import WRONG, build, by_tag, look_up, settings_of
from gpufeed.swap.translate import library_of
from gpufeed.transforms.base import Transform

#: Those inside others included.
MAX_STEPS = 200
TRANSFORMS: dict[str, type[Transform]] = by_tag(transforms, transforms.OnBatch)

_NOT_NEEDED = {"totensor", "totensorv2", "toimage", "todtype", "piltotensor", "convertimagedtype"}


def build_steps(node: Node, problems: Problems) -> tuple[Transform, ...] | None:
    """The transforms, or None once `problems` says why not."""
    if library_of(node.value):  # a Compose from `overrides`
        node = Node([node], node.place)
    if _count(node) > MAX_STEPS:
        problems.add(node.place, f"`transforms` holds more than the limit of {MAX_STEPS} steps. Use fewer.")
        return None
    if not isinstance(node.value, list | None):
        problems.add(node.place, f"`transforms` cannot be {node.brief()}. Give a list, with `- ` before each step.")
        return None
    steps = [_step(item, problems) for item in node.value or ()]
    return None if None in steps else tuple(step for step in steps if step is not None)


def parts(step: Node) -> tuple[type[Transform], Node] | None:
    """A well-formed step's class, and its arguments as a mapping. A bare value is the first argument."""
    name, given = _name_and_arguments(step)
    spec = look_up(name, TRANSFORMS)
    if spec is None:
        return None
    if isinstance(given.value, dict | None):
        return spec, given
    return spec, Node({next(iter(settings_of(spec))): given}, given.place)


def _name_and_arguments(step: Node) -> tuple[str | None, Node]:
    if len(step.entries) == 1:
        return next(iter(step.entries.items()))
    return step.value if isinstance(step.value, str) else None, Node(None, step.place)


def _count(steps: Node) -> int:
    if not isinstance(steps.value, list):
        return 0
    if len(steps.value) > MAX_STEPS:
        return len(steps.value)
    arguments = [found[1] for step in steps.value if (found := parts(step))]
    inner = [node for one in arguments if (node := one.find(("transforms",)))]
    for views in (node.value for one in arguments if (node := one.find(("views",))) and isinstance(node.value, list)):
        if len(views) > MAX_STEPS:
            return len(views)
        inner += views
    return len(steps.value) + sum(map(_count, inner))


def _step(node: Node, problems: Problems) -> Transform | None:
    if isinstance(node.value, Transform) or library_of(node.value):  # from `overrides`; the Pipeline translates it
        return node.value
    found = parts(node)
    if found is None:
        problems.add(node.place, _complaint(node))
        return None
    spec, arguments = found
    ready: dict[str, Any] = {}
    if "transforms" in settings_of(spec) and "transforms" in arguments.entries:
        inner = build_steps(arguments.entries["transforms"], problems)
        ready["transforms"] = WRONG if inner is None else inner
    if spec is transforms.Views and isinstance((views := arguments.entries.get("views", arguments)).value, list):
        built = [_view(view, problems) for view in views.value]
        ready["views"] = WRONG if None in built else built
    return build(spec, arguments, problems, ready)


def _view(node: Node, problems: Problems) -> tuple[Transform, ...] | None:
    if isinstance(node.value, str | dict):
        fix = "Start each view with `- - `, or put its steps in square brackets."
        problems.add(node.place, f"a view is a list of steps, and cannot be {node.brief()}. {fix}")
        return None
    return build_steps(node, problems)


def _complaint(step: Node) -> str:
    name, _ = _name_and_arguments(step)
    if name is None:
        fix = "Write a name, or a name with its arguments, as in `- resize: {size: 256}`."
        if len(step.entries) > 1:
            fix += " Start each step with `- `, and indent its arguments further than its name."
        return f"a step cannot be {step.brief()}. {fix}"
    fix = advice(name, TRANSFORMS)
    if name.lower().replace("_", "") in _NOT_NEEDED:
        fix = "Remove it: images arrive as tensors of `output.dtype`, and floats are scaled to [0, 1]."
    elif "(" in name:
        fix = "Write a step's arguments as a mapping, as in `- resize: {size: 256}`."
    elif not fix.endswith("?") and fix.startswith("Choose"):
        fix = f"Choose from: {', '.join(TRANSFORMS)}."
    return f"unknown transform {reprlib.repr(name)}. {fix}"
