"""A whole pipeline file, checked, from which splits are opened."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpufeed.config.layers import HOMES, SECTIONS, Layered, for_new_rows, layer, overridden
from gpufeed.config.loader_keys import LoaderKeys
from gpufeed.config.nodes import Node, Problems
from gpufeed.config.overrides import Override, read_overrides
from gpufeed.config.source import SOURCES, build_source, missing_paths
from gpufeed.config.specs import build
from gpufeed.config.steps import build_steps
from gpufeed.errors import ConfigError, DataError, GpufeedError, suggest, warn
from gpufeed.pipeline import Pipeline
from gpufeed.recipes.output import Output
from gpufeed.sources.base import Source, whole
from gpufeed.sources.splitting.splits import TRAIN, HeldOut
from gpufeed.sources.tables.base import TableSource
from gpufeed.sources.tables.options import NoTarget
from gpufeed.transforms.base import Transform, is_random

VERSION = 1


@dataclass(frozen=True)
class Description:
    """One split, as the file describes it."""

    source: Source
    transforms: tuple[Transform, ...]
    output: Output
    #: The DataLoader's arguments that the file gives.
    loader: dict[str, Any]
    #: Its sections, and the file's `splits`.
    settings: Node

    @contextlib.contextmanager
    def locating(self, section: str | None = None, but: Collection[str] = ()) -> Iterator[None]:
        """Put the file and the line before an error about a setting.

        With a `section`, errors' keys are its settings, and those in `but` did not come from the file.
        """
        try:
            yield
        except GpufeedError as error:
            if section:
                key = (section, *error.key)
                ours = len(key) > 1 and key[1] not in but and self.settings.find(key[:2]) is not None
            else:
                key = error.key
                ours = len(key) > 1 or isinstance(error, ConfigError)
            if not ours:
                raise
            kind = ConfigError if isinstance(error, ConfigError) else DataError
            located = kind(f"{self.settings.nearest(key).place}: {error}", key=key)
            raise located.with_traceback(error.__traceback__) from None


class Document:
    """Checks all of a file, and raises one ConfigError with everything that is wrong.

    `chosen` is the split that was asked for. `splits` has it and, unless there is a `fit_on`, `train`. With `every` it
    has them all.
    """

    def __init__(
        self,
        root: Node,
        problems: Problems,
        split: str | None,
        overrides: Mapping[str, Any] | None,
        every: bool,
        fit_on: Pipeline | Mapping[str, Any] | None = None,
    ) -> None:
        given = read_overrides(overrides)
        if not isinstance(root.value, dict):
            found = "is empty" if root.value is None else "is not a pipeline"
            problems.add(root.place, f"the file {found}. It needs `version: 1` and a `source`: see `gpufeed init`.")
            raise problems.error()
        for override in given:
            if override.path[0] not in SECTIONS:
                root = override.apply(root, problems)
        _check_top(root, problems)

        layers = layer(root, problems)
        new_rows = fit_on is not None and split is None and any(map(_moves_source, given))
        self._target = _target_settings(layers[TRAIN])
        layers = for_new_rows(layers[TRAIN]) if new_rows else layers
        self.chosen = TRAIN if split is None else str(split)
        if self.chosen not in layers:
            place = root.nearest(("splits",)).place
            problems.add(place, f"there is no split {self.chosen!r}. {suggest(self.chosen, layers)}")
            self.chosen = TRAIN
        layers = overridden(layers, self.chosen, [one for one in given if one.path[0] in SECTIONS], problems)
        needed = list(layers) if every else [TRAIN, self.chosen] if fit_on is None else [self.chosen]
        listed = root.nearest(("splits",))
        described = {name: _describe(name, own, listed, problems, name in needed) for name, own in layers.items()}
        if problems:
            for name in needed:
                for node, message in missing_paths(layers[name].settings.entries["source"]):
                    problems.add(node.place, message)
            raise problems.error()

        self.splits = {name: found for name, found in described.items() if found and name in needed}
        self._holdouts = {name: own.holdout for name, own in layers.items() if own.holdout}
        self._fit_on, self._opened = fit_on, dict[str, Pipeline]()
        if new_rows and (random := _first_random(self.splits[TRAIN].transforms)):
            warn(
                f"the new rows go through {random.tag}, which is random. For inference, override `transforms`. "
                'To train on them, give split="train".'
            )

    def pipeline(self, name: str) -> Pipeline:
        """Open a split. Unless there is a `fit_on`, any other than `train` is fitted on `train`."""
        if name not in self._opened:
            split = self.splits[name]
            fit_on = self.pipeline(TRAIN) if self._fit_on is None and name != TRAIN else self._fit_on
            held_out = name in self._holdouts or (self._holdouts and name == TRAIN)
            rows = HeldOut(self._holdouts, name, target=self._target) if held_out else whole
            with split.locating():
                try:
                    opened = Pipeline._of_split(split.source, split.transforms, split.output, fit_on, rows)
                except NoTarget:
                    if self._fit_on is None or held_out:
                        raise
                    split = _unlabelled(split)
                    opened = Pipeline._of_split(split.source, split.transforms, split.output, fit_on, rows)
            self._opened[name] = opened
        return self._opened[name]


def _first_random(steps: Iterable[Any]) -> Transform | None:
    """Other libraries' steps come from `overrides`, so they were chosen for this very split."""
    return next((step for step in steps if isinstance(step, Transform) and is_random(step)), None)


def _target_settings(train: Layered) -> dict[str, Any] | None:
    """What the file says of a table's target, before an override can leave it out."""
    source = train.settings.entries["source"].entries
    given: dict[str, Any] = {
        key: source[key].plain(as_typed=True) for key in ("target", "target_type") if key in source
    }
    return given if given.get("target") else None


def _moves_source(override: Override) -> bool:
    path = override.path
    return path[0] == "source" and any(path[1:2] == (key,) for spec in SOURCES.values() for key in spec.path_keys)


def _unlabelled(split: Description) -> Description:
    assert isinstance(split.source, TableSource)
    fields = tuple(name for name in split.output.fields or () if name not in ("target", "label"))
    return replace(split, source=split.source._without_target(), output=replace(split.output, fields=fields or None))


def _check_top(root: Node, problems: Problems) -> None:
    version = root.entries.get("version")
    if version is None:
        problems.add(root.place, f"the file has no `version`. Start it with `version: {VERSION}`.")
    elif isinstance(version.value, bool) or version.value not in (VERSION, str(VERSION)):
        newer = isinstance(version.value, int) and version.value > VERSION
        fix = "Upgrade gpufeed, or correct it." if newer else f"Write `version: {VERSION}`."
        problems.add(version.place, f"`version` is {version.brief()}, but this gpufeed reads version {VERSION}. {fix}")
        if newer:  # the rest follows rules that we do not know
            raise problems.error()
    problems.known(root, "pipeline", ("version", *SECTIONS, "splits"), HOMES)


def _describe(name: str, split: Layered, listed: Node, problems: Problems, needed: bool) -> Description | None:
    nodes = split.settings.entries
    source = build_source(nodes["source"], problems, needed=needed)
    transforms = build_steps(nodes["transforms"], problems)
    output = build(Output, nodes["output"], problems)
    loader = build(LoaderKeys, nodes["loader"], problems)
    random = _first_random(transforms or ())
    if needed and split.inherits_steps and random:
        problems.add(
            split.settings.place,
            f"the split {name!r} would inherit {random.tag}, which is random. Give the split its own `transforms`.",
        )
    if source is None or transforms is None or output is None or loader is None:
        return None
    arguments = {key: getattr(loader, key) for key in nodes["loader"].entries if hasattr(loader, key)}
    return Description(source, transforms, output, arguments, split.settings.updated({"splits": listed}))
