"""Choose the engine, and say why."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from gpufeed.backends.dali.executor import dali_problem
from gpufeed.base.devices import CPU
from gpufeed.base.machine import cores_per_rank
from gpufeed.base.units import size_text
from gpufeed.errors import ConfigError
from gpufeed.memory.holdings import Holdings
from gpufeed.memory.uploads import needs_upload, upload_key
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.outline import outline
from gpufeed.planning.recipe import FieldGroup, Recipe
from gpufeed.primitives import Window
from gpufeed.runtime.engine import Setup
from gpufeed.sources.columns import PIXEL_KINDS, Array, Decoded, ImageFiles, MaskFiles
from gpufeed.transforms import Albumentations
from gpufeed.transforms.base import flatten

_BLOCK_BYTES = 8_000_000
# Batches and their tensors. 700 new objects start Python's garbage collector, which costs a table a tenth of its speed.
_BLOCK_OBJECTS = 600
# Images of this many values are worth a thread each. Smaller ones go through torch's operations together.
_LARGE_SAMPLE = 2**15
# Beyond this, threads that take turns with the interpreter only get in each other's way.
_MOST_THREADS = 32
_IMPORTING_PID = os.getpid()


@dataclass(frozen=True, eq=False)
class Plan:
    """How a loader will run. `engine` is the engine's name, and `str()` explains the rest."""

    engine: str
    #: None where batches stay wherever the dataset puts them.
    device: torch.device | None
    recipe: Recipe | None = field(default=None, repr=False)
    setup: Setup | None = field(default=None, repr=False)
    #: Why a faster path was not taken.
    reasons: tuple[str, ...] = ()
    #: The explanation, as pairs of a heading and a line.
    lines: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n".join(f"{heading:<10}{line}" for heading, line in self.lines)

    def __repr__(self) -> str:
        return str(self) or f"Plan({self.engine!r})"


@dataclass(frozen=True, eq=False)
class Request:
    """What a loader asks for."""

    settings: LoaderOptions
    device: torch.device | None
    batch_size: int
    num_workers: int
    pin: bool
    holdings: Holdings
    #: Engines that have failed this loader, with the reasons.
    failed: Mapping[str, str]
    give_up: Callable[[str, str], None]


def make_plan(recipe: Recipe | str, request: Request) -> Plan:
    """`recipe` is a string where there is none, and then says why."""
    wanted = request.settings.engine
    if not isinstance(recipe, str) and request.device is None and _home(recipe) is None:
        recipe = "Its tensors lie on several devices. Give the loader a `device`."
    if isinstance(recipe, str):
        if wanted not in ("auto", "workers"):
            raise ConfigError(
                f"The {wanted} engine cannot run this dataset. {recipe} Or use engine='auto'.", key="engine"
            )
        return Plan("workers", request.device, reasons=(recipe,))
    if wanted == "workers" and not recipe.samples.in_workers:
        return Plan("workers", request.device, reasons=("The workers engine was asked for by name.",))

    device = request.device or _home(recipe) or CPU
    obstacles = _obstacles(recipe, device, request)
    if wanted != "auto" and (obstacle := obstacles[wanted]()):
        raise ConfigError(f"The {wanted} engine cannot run this: {obstacle}. Use engine='auto'.", key="engine")
    reasons = []
    engine: str = wanted
    for engine in _preference(recipe) if wanted == "auto" else ():
        if not (obstacle := obstacles[engine]()):
            break
        reasons.append(f"The {engine} engine was not used: {obstacle}.")
    return Plan(engine, device, recipe, _setup(engine, recipe, device, request), tuple(reasons))


def reads_files(recipe: Recipe) -> bool:
    return any(isinstance(column, ImageFiles | MaskFiles) for column in recipe.columns.values())


def arrays_of(recipe: Recipe) -> list[Array]:
    return [column for column in recipe.columns.values() if isinstance(column, Array)]


def _home(recipe: Recipe) -> torch.device | None:
    """The one device on which the stock loader's batches would be."""
    homes = {column.data.device if isinstance(column.data, torch.Tensor) else CPU for column in arrays_of(recipe)}
    homes |= {CPU} if len(arrays_of(recipe)) < len(recipe.columns) else set()
    return homes.pop() if len(homes) == 1 else None


def _preference(recipe: Recipe) -> list[str]:
    # DALI leads for files because its decoding needs no GIL, which a training loop may hold.
    if recipe.samples.in_workers:
        return ["workers"]
    return ["dali", "torch"] if reads_files(recipe) else ["resident", "torch"]


def _obstacles(recipe: Recipe, device: torch.device, request: Request) -> dict[str, Callable[[], str | None]]:
    """For each engine, a function that says what keeps it from running the recipe."""
    user_code = "a Dataset of your own has to run in workers, unless cache=True" if recipe.samples.in_workers else None

    def resident() -> str | None:
        if reads_files(recipe) and not request.settings.cache:
            return "image files have to be decoded, so they are only resident with cache=True"
        return request.failed.get("resident") or _over_budget(recipe, device, request.holdings)

    def dali() -> str | None:
        if not reads_files(recipe):
            return "it decodes image files, and this data has none"
        return request.failed.get("dali") or dali_problem(device)

    return {
        "resident": lambda: user_code or resident(),
        "dali": lambda: user_code or dali(),
        "torch": lambda: user_code,
        "workers": lambda: None,
    }


def _over_budget(recipe: Recipe, device: torch.device, holdings: Holdings) -> str | None:
    arrays = arrays_of(recipe)
    if holdings.limit is not None:
        size, room = sum(column.stored_bytes for column in arrays), holdings.limit
    else:
        new = (
            column
            for column in arrays
            if needs_upload(column, device) and not holdings.find(upload_key(column, device))
        )
        size = sum(column.stored_bytes for column in new)
        room = holdings.budget(device).left if size else 0
    return f"the data takes {size_text(size)}, and `memory_budget` leaves {size_text(room)}" if size > room else None


def _setup(engine: str, recipe: Recipe, device: torch.device, request: Request) -> Setup:
    ragged = reads_files(recipe) or any(isinstance(column, Decoded) for column in recipe.columns.values())
    on_host = any(isinstance(step, Albumentations) for group in recipe.groups for step in flatten(group.transforms))
    values = 0 if ragged else sum(_most_values(recipe, group) for group in recipe.groups)
    # After a fork, torch's own threads hang if the parent had used them. Our threads do without them.
    forked = os.getpid() != _IMPORTING_PID and recipe.steady
    threaded = engine != "resident" or ragged or on_host or (device == CPU and (values >= _LARGE_SAMPLE or forked))
    if not recipe.groups and not recipe.steady:
        threaded = False  # all the work is the user's code, which keeps to the loop's thread
    threads = (request.num_workers or min(cores_per_rank(), _MOST_THREADS)) if threaded else 0

    block = 1
    if not (ragged or recipe.after or not recipe.steady or any(group.mixes for group in recipe.groups)):
        row = 4 * values + sum(column.row_bytes for column in arrays_of(recipe) if column.kind not in PIXEL_KINDS)
        most = _BLOCK_BYTES if engine == "resident" else _BLOCK_BYTES // 2  # streaming has five blocks in flight
        fitting = most // max(row * request.batch_size, 1)
        block = max(min(fitting, _BLOCK_OBJECTS // (len(recipe.fields) + 1)), 1)
    give_up = request.give_up
    pin = request.pin and device == CPU
    return Setup(engine, device, threads, block, request.settings.cache, pin, lambda reason: give_up(engine, reason))


def _most_values(recipe: Recipe, group: FieldGroup) -> int:
    """The most values that one sample's pixels have at any step."""
    measured = outline(recipe, group)
    first = measured.steps[0] if measured.steps else []
    cropped_as_gathered = len(first) == 1 and isinstance(first[0], Window) and first[0].interpolation is None
    stages = measured.stages[cropped_as_gathered:]
    columns = (recipe.columns[name] for name in group.pixels)
    planes = sum([math.prod(column.data.shape[1:-2]) for column in columns if isinstance(column, Array)])
    return max(max(stage.channels, planes) * int(stage.sizes.prod()) for stage in stages)
