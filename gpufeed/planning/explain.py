"""Put a plan into words."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import data

from gpufeed.backends.dali.program import graph_takes
from gpufeed.base import devices
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.units import counted, size_text
from gpufeed.errors import DataError, plain
from gpufeed.memory.holdings import Holdings
from gpufeed.memory.uploads import needs_upload
from gpufeed.order.epochs import OrderOptions
from gpufeed.pipeline import Pipeline
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.outline import Outline, leading_field, outline
from gpufeed.planning.plan import Plan, arrays_of, reads_files
from gpufeed.planning.recipe import FieldGroup, Recipe
from gpufeed.primitives import Branch
from gpufeed.primitives.base import all_equal
from gpufeed.primitives.fusion import fuse
from gpufeed.runtime.engine import cache_keys
from gpufeed.runtime.maker import for_field, last_step
from gpufeed.sources.columns import Array, Decoded, ImageFiles, MaskFiles
from gpufeed.transforms import Albumentations, OnBatch, Standardize
from gpufeed.transforms.base import flatten

Line = tuple[str, str]

_MEASURED_FILES = 32


def explained(
    plan: Plan, loader: data.DataLoader[Any], settings: LoaderOptions, holdings: Holdings, rules: OrderOptions
) -> Plan:
    lines = [("engine", _engine(plan, loader)), ("data", _data(loader)), ("order", _order(rules, settings))]
    notes = list(plan.reasons)
    if (recipe := plan.recipe) is not None:
        outlines = {group: _measured(recipe, group) for group in recipe.groups}
        lines += _steps(plan, recipe, outlines, loader.dataset)
        lines += _fields(recipe, outlines, loader.batch_size)
        lines += _memory(plan, recipe, outlines, settings, holdings)
        notes += recipe.samples.notes
        if rules.sampling and rules.sampling.kind == "custom" and rules.seed is None and not loader.num_workers:
            notes.append(
                "A custom sampler is asked when torch would ask it, so nothing is read ahead. Set num_workers."
            )
    elif not settings.cache and not isinstance(loader.dataset, data.IterableDataset):
        notes.append("If each sample is the same in every epoch, cache=True reads it once and serves it resident.")
        if not isinstance(loader.dataset, Pipeline) and not any("Pipeline(" in note for note in notes):
            notes.append("If it gives images, Pipeline(dataset, transforms) runs their transforms on the device.")
    if settings.device is None and not isinstance(loader.dataset, Pipeline) and devices.gpu_count():
        notes.append("This machine has a GPU, but `device` was not given, so batches are not moved to it.")
    lines += [("note", note) for note in notes]
    headings = ["", *(heading for heading, _ in lines)]
    return replace(
        plan,
        lines=tuple(
            ("" if heading == above else heading, plain(line))
            for (heading, line), above in zip(lines, headings, strict=False)
        ),
    )


def _engine(plan: Plan, loader: data.DataLoader[Any]) -> str:
    parts = [plan.engine if plan.device is None else f"{plan.engine} on {plan.device}"]
    if plan.device is not None and plan.device.type == "cuda":
        parts[0] += f" ({devices.name(plan.device)})"
    if plan.engine == "workers":
        parts.append(f"{loader.num_workers} worker processes" if loader.num_workers else "in the loop's own process")
    if plan.setup and plan.setup.threads:
        parts.append(f"{plan.setup.threads} threads")
    if plan.setup and plan.setup.block > 1:
        parts.append(f"{plan.setup.block} batches at a time")
    return ", ".join(parts)


def _data(loader: data.DataLoader[Any]) -> str:
    dataset = loader.dataset
    source = dataset.source if isinstance(dataset, Pipeline) else dataset
    parts = [str(source)[:200] if hasattr(source, "_open") else type(source).__name__]
    with contextlib.suppress(TypeError, NotImplementedError):
        parts.append(counted(len(dataset), "sample"))  # type: ignore[arg-type]
        if isinstance(dataset, Pipeline) and dataset.classes:
            parts.append(counted(len(dataset.classes), "class"))
        parts.append(counted(len(loader), "batch"))
    return ", ".join(parts)


def _order(rules: OrderOptions, settings: LoaderOptions) -> str:
    if rules.sampling is None:
        return "the dataset's own"
    words = {"sequential": "as stored", "random": "shuffled", "listed": "as listed"}
    parts = [words.get(rules.sampling.kind) or f"from {type(rules.sampling.sampler).__name__}"]
    parts.append("drawing from torch's generator" if rules.seed is None else f"seed {rules.seed}")
    if settings.shard:
        parts.append(f"{settings.shard} shard {rules.sampling.shard.rank} of {rules.sampling.shard.world}")
    return ", ".join(parts)


def _measured(recipe: Recipe, group: FieldGroup) -> Outline | None:
    """The group's outline for a spread of its real samples, or None if none of them can be read or transformed."""
    name, count = leading_field(group, recipe.columns), len(recipe.samples)
    sizes = []
    if not isinstance(recipe.columns[name], Array):
        spread = np.unique(np.linspace(0, count - 1, min(count, _MEASURED_FILES)).astype(np.int64))
        for row in recipe.samples.rows_of(spread):
            # A user's code may run here, and may draw or fail.
            with contextlib.suppress(Exception), PrivateRandomness():
                columns, rows = recipe.samples.columns_for(np.array([row]))
                picture = columns[name].read(int(rows[0]))  # type: ignore[union-attr]
                sizes.append((picture.height, picture.width))
        if not sizes:
            return None
    with contextlib.suppress(DataError):
        return outline(recipe, group, np.array(sizes))
    return None


def _steps(plan: Plan, recipe: Recipe, outlines: dict[FieldGroup, Outline | None], dataset: Any) -> Iterator[Line]:
    kernels = f"torch on {plan.device}"
    cached = bool(plan.setup and plan.setup.cache and reads_files(recipe))
    rows: list[Line] = []
    for group, measured in outlines.items():
        in_graph = _in_graph(group, measured, cached) if plan.engine == "dali" else 0
        if isinstance(recipe.columns[leading_field(group, recipe.columns)], ImageFiles):
            decoder, formats = ("DALI", "JPEG or PNG") if plan.engine == "dali" else ("torchvision", "JPEG")
            rows.append(("decode", f"{decoder} on {plan.device} (Pillow on the host if not plain {formats})"))
        for number, transform in enumerate(group.transforms):
            where = f"DALI on {plan.device}" if number < in_graph else kernels
            if any(isinstance(part, Albumentations) for part in flatten([transform])):
                where = "albumentations on host threads"
            rows.append((str(transform), where + (", once, then cached" if cached and number < group.fixed else "")))
    for transform in dataset.transforms if isinstance(dataset, Pipeline) else ():
        if isinstance(transform, Standardize):
            rows.insert(0, (str(transform), "on the host, once"))
        elif isinstance(transform, OnBatch):
            rows.append((getattr(transform.function, "__name__", "function"), f"your function on {plan.device}"))
    width = min(max((len(step) for step, _ in rows), default=0), 64)
    return (("steps", f"{step:<{width}}  {where}") for step, where in rows)


def _in_graph(group: FieldGroup, measured: Outline | None, cached: bool) -> int:
    """How many leading transforms lie wholly in the DALI graph."""
    if measured is None:
        return 0
    for count in range(group.fixed if cached else group.per_sample, 0, -1):
        lowered = [step for steps in measured.steps[:count] for step in steps]
        if any(isinstance(step, Branch) for step in lowered):  # even one that the measured sample did not take
            continue
        steps = for_field(lowered, "image")
        finishes = count == len(group.transforms) and not (cached or group.objects)
        steps = fuse([*steps, group.finish] if finishes else steps)
        if graph_takes(steps, finishes) == len(steps):
            return count
    return 0


def _fields(recipe: Recipe, outlines: dict[FieldGroup, Outline | None], batch_size: int | None) -> Iterator[Line]:
    count = batch_size or "N"
    width = max(map(len, recipe.fields))
    for name in recipe.fields:
        column = recipe.columns[name]
        group = next((group for group in recipe.groups if name in (*group.pixels, group.objects, group.labels)), None)
        text = "made on the host"
        if group is not None and name == group.objects:
            text = f"a list of {count} dicts of tensors"
        elif group is not None and name in group.pixels:
            text = _pixels(recipe, group, name, outlines[group], count)
        elif group is not None and group.mixes:
            text = f"float32 [{count}, classes]"
        elif isinstance(column, Array):
            text = _tensor(column.dtype or column.data.dtype, count, *column.data.shape[1:])
        yield "batch", f"{name:<{width}}  {text}"


def _pixels(recipe: Recipe, group: FieldGroup, name: str, measured: Outline | None, count: int | str) -> str:
    column = recipe.columns[name]
    dtype = (group.finish if column.kind == "image" else last_step(group, column)).dtype
    end = measured.stages[-1] if measured else None
    size = end.sizes[0].tolist() if end and all_equal(end.sizes) else ["H", "W"]
    channels: list[Any] = [end.channels if end else "C"] if column.kind == "image" else []
    if isinstance(column, Array) and column.kind != "image":
        channels = list(column.data.shape[1:-2])
    if group.objects:
        return f"a list of {count} {_tensor(dtype, *channels, *size)}"
    text = _tensor(dtype, count, *channels, *size)
    text += ", channels last" if group.finish.channels_last and column.kind != "mask" else ""
    clash = end and size[0] == "H" and count != 1
    return text + (", but the sizes differ, which is an error: add a resize" if clash else "")


def _tensor(dtype: Any, *shape: Any) -> str:
    return f"{getattr(dtype, 'name', str(dtype)).removeprefix('torch.')} [{', '.join(map(str, shape))}]"


def _memory(
    plan: Plan, recipe: Recipe, outlines: dict[FieldGroup, Outline | None], settings: LoaderOptions, holdings: Holdings
) -> Iterator[Line]:
    assert plan.device is not None
    arrays = arrays_of(recipe)
    size = size_text(sum(column.stored_bytes for column in arrays))
    if reads_files(recipe):
        yield "memory", _cache(plan, recipe, outlines, settings, holdings)
    elif any(isinstance(column, Decoded) for column in recipe.columns.values()):
        yield "memory", "decoded images cross from the host, a batch at a time"
    elif plan.engine != "resident":
        yield "memory", f"{size} stays on the host, and streams a block at a time"
    elif not (copied := [column for column in arrays if needs_upload(column, plan.device)]):
        yield "memory", f"{size}, read in place"
    elif settings.cache or all(column.constant for column in copied):
        yield "memory", f"{size}, uploaded once"
    else:
        yield "memory", f"{size}, copied again for each pass in case it was edited; cache=True copies it once"


def _cache(
    plan: Plan, recipe: Recipe, outlines: dict[FieldGroup, Outline | None], settings: LoaderOptions, holdings: Holdings
) -> str:
    assert plan.device is not None
    if None in outlines.values():
        return "files stream a batch at a time"
    estimate = 0.0
    for group, measured in outlines.items():
        stage = measured.stages[group.fixed]  # type: ignore[union-attr]
        masks = sum(isinstance(recipe.columns[name], MaskFiles) for name in group.pixels)
        estimate += stage.sizes.prod(axis=1).mean() * (stage.channels + masks) * len(recipe.samples)
    caches = [cache for key in cache_keys(recipe, plan.device, holdings).values() if (cache := holdings.find(key))]
    room = holdings.limit or holdings.budget(plan.device).left + sum(cache.size for cache in caches)
    sizes = f"about {size_text(estimate)} decoded, and the budget leaves {size_text(room)}"
    if settings.cache:
        share = "all images are kept" if estimate <= room else f"{room / estimate:.0%} are kept, and the rest stream"
        return f"cache: {sizes}, so {share}" + (f"; {caches[0].count:,} so far" if caches else "")
    if estimate <= room:
        return f"files stream; they take {sizes}, so cache=True would decode each only once"
    return f"files stream; they take {sizes}" + (
        "" if any(group.fixed for group in outlines) else ". A leading resize shrinks that"
    )
