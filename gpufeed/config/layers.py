"""Work out each split's settings: the top of the file, then the split's own, then the overrides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpufeed.config.loader_keys import LoaderKeys
from gpufeed.config.nodes import Node, Problems
from gpufeed.config.overrides import Override
from gpufeed.config.source import merge_source, spelt_out
from gpufeed.config.specs import build, settings_of
from gpufeed.recipes.output import Output
from gpufeed.sources.splitting.splits import TRAIN, Holdout

MAX_SPLITS = 100
SECTIONS = ("source", "transforms", "loader", "output")

#: The section of each setting that people write outside it.
HOMES = {
    **dict.fromkeys(("type", "root", "path"), "source"),
    **dict.fromkeys(settings_of(LoaderKeys), "loader"),
    **{key: "output" for key in settings_of(Output) if key not in ("box_format", "relative")},  # a source has them too
}
_TRAINING_ONLY = ("shuffle", "drop_last", "sampler")


@dataclass(frozen=True)
class Layered:
    """One split. `settings` maps each of the sections to its node."""

    settings: Node
    holdout: Holdout | None = None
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
        own = problems.known(node, f"splits.{name}", (*SECTIONS, *settings_of(Holdout)), HOMES)
        settings = dict(base.entries)
        if name != TRAIN:
            settings["loader"] = settings["loader"].without(_TRAINING_ONLY)
        for section in own.keys() & SECTIONS:
            if section == "transforms" or own[section].value is not None:
                merge = merge_source if section == "source" else Node.merged
                settings[section] = merge(settings[section], own[section])
        holds_out = bool(own.keys() - SECTIONS)
        holdout = _holdout(name, own, splits, problems) if holds_out else None
        if holds_out and name != TRAIN:
            settings["source"] = splits[TRAIN].settings.entries["source"]
        splits[name] = Layered(Node(settings, node.place), holdout, name != TRAIN and "transforms" not in own)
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


def for_new_rows(train: Layered) -> dict[str, Layered]:
    """The only split of data that a trained model is to see: all of it, in order."""
    return {
        TRAIN: Layered(train.settings.updated({"loader": train.settings.entries["loader"].without(_TRAINING_ONLY)}))
    }


def _holdout(name: str, own: dict[str, Node], earlier: dict[str, Layered], problems: Problems) -> Holdout | None:
    keys = {key: node for key, node in own.items() if key not in SECTIONS}
    key, place = next(iter(keys)), next(iter(keys.values())).place
    if name == TRAIN and (other := next((key for key in keys if key != "where"), None)):
        problems.add(keys[other].place, f"`train` takes no `{other}`: it is what the other splits leave. Remove it.")
        return None
    if name != TRAIN and "source" in own and own["source"].value is not None:
        problems.add(place, f"splits.{name}: a `{key}` is part of the training source. Remove it, or the `source`.")
    typed = {"where": keys["where"].plain(as_typed=True)} if "where" in keys else {}  # 1.10 may be a name
    holdout = build(Holdout, Node(keys, place), problems, typed)
    if holdout == Holdout():
        problems.add(place, f"splits.{name}: this `{key}` holds nothing out. Give it a value, or remove it.")
    if holdout is None:
        return None
    others = {other: split.holdout for other, split in earlier.items() if split.holdout}
    total = sum(one.fraction or 0 for one in (*others.values(), holdout))
    if holdout.fraction and total > 1 - 1e-9:
        problems.add(place, f"the fractions add up to {total:g}, which leaves nothing to train on. Lower them.")
    for other, one in others.items() if holdout.folds else ():
        if one.folds and ((one.folds, one.group) != (holdout.folds, holdout.group) or one.fold == holdout.fold):
            fix = "Give both the same `folds` and `group`, and another `fold`."
            problems.add(place, f"splits.{name}: its fold would overlap that of {other!r}. {fix}")
    return holdout
