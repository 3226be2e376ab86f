"""Work out each split's settings: the top of the file, then the split's own, then the overrides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from gpufeed.base.spec import Spec
from gpufeed.config.loader_keys import LoaderKeys
from gpufeed.config.nodes import Node, Problems
from gpufeed.config.overrides import Override
from gpufeed.config.source import merge_source, spelt_out
from gpufeed.config.specs import build, settings_of
from gpufeed.planning.output import Output

TRAIN = "train"
MAX_SPLITS = 100
SECTIONS = ("source", "transforms", "loader", "output")

#: The section of each setting that people write outside it.
HOMES = {
    **dict.fromkeys(("type", "root", "path"), "source"),
    **dict.fromkeys(settings_of(LoaderKeys), "loader"),
    **dict.fromkeys(settings_of(Output), "output"),
}
_TRAINING_ONLY = ("shuffle", "drop_last", "sampler")


@dataclass(frozen=True)
class Share(Spec):
    """The share of the training source that this split holds out, stratified by class."""

    fraction: Annotated[float, Field(gt=0, lt=1)]
    tag = "splits"


@dataclass(frozen=True)
class Layered:
    """One split. `settings` maps each of the sections to its node."""

    settings: Node
    fraction: float | None = None
    inherits_steps: bool = False


def layer(root: Node, problems: Problems) -> dict[str, Layered]:
    """Every split by name, `train` first, before any override."""
    base = Node({name: root.entries.get(name, Node(None, root.place)) for name in SECTIONS}, root.place)
    base = base.updated({"source": spelt_out(base.entries["source"])})
    listed = root.entries.get("splits", Node(None, root.place))
    if not isinstance(listed.value, dict | None):
        problems.add(listed.place, f"`splits` cannot be {listed.brief()}. Give a mapping, such as `{{val: {{...}}}}`.")
    if len(listed.entries) > MAX_SPLITS:
        problems.add(listed.place, f"there are more splits than the limit of {MAX_SPLITS}. Use several files.")
        raise problems.error()
    splits: dict[str, Layered] = {}
    for name, node in {TRAIN: Node(None, root.place), **listed.entries}.items():
        if name != TRAIN and name.lower() in (TRAIN, "training") and TRAIN not in listed.entries:
            problems.add(node.place, f"the split {name!r} would not be the one that is trained on. Call it `train`.")
        own = problems.known(node, f"splits.{name}", (*SECTIONS, "fraction"), HOMES)
        settings = dict(base.entries)
        if name != TRAIN:
            settings["loader"] = settings["loader"].without(_TRAINING_ONLY)
        for section in own.keys() & SECTIONS:
            if section == "transforms" or own[section].value is not None:
                merge = merge_source if section == "source" else Node.merged
                settings[section] = merge(settings[section], own[section])
        fraction = _fraction(name, own, splits, problems) if "fraction" in own else None
        if "fraction" in own and name != TRAIN:
            settings["source"] = splits[TRAIN].settings.entries["source"]
        splits[name] = Layered(Node(settings, node.place), fraction, name != TRAIN and "transforms" not in own)
    return splits


def overridden(
    splits: dict[str, Layered], chosen: str, overrides: Sequence[Override], problems: Problems
) -> dict[str, Layered]:
    """Apply each override to the chosen split, and to the others that share the setting with it.

    So another file for `val` leaves alone the training data, on which its statistics are fitted.
    """
    result = dict(splits)
    for override in overrides:
        target = override.target(splits[chosen].settings)
        for name, split in result.items():
            if override.target(splits[name].settings) is target:
                settings = split.settings
                if override.path == ("source", "type"):
                    source = merge_source(settings.entries["source"], Node({"type": override.value}, settings.place))
                    settings = settings.updated({"source": source})
                inherits = split.inherits_steps and override.path != ("transforms",)
                result[name] = replace(split, settings=override.apply(settings, problems), inherits_steps=inherits)
    return result


def _fraction(name: str, own: dict[str, Node], earlier: dict[str, Layered], problems: Problems) -> float | None:
    place = own["fraction"].place
    if name == TRAIN:
        problems.add(place, "`train` takes no `fraction`: it is what the other splits leave. Remove it.")
        return None
    if "source" in own and own["source"].value is not None:
        problems.add(place, f"splits.{name}: a `fraction` is part of the training source. Remove it, or the `source`.")
    share = build(Share, Node({"fraction": own["fraction"]}, place), problems)
    total = sum(split.fraction or 0 for split in earlier.values()) + (share.fraction if share else 0)
    if total > 1 - 1e-9:
        problems.add(place, f"the fractions add up to {total:g}, which leaves nothing to train on. Lower them.")
    return share.fraction if share else None
