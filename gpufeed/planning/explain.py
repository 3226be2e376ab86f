"""Put a plan into words."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import data

from gpufeed.base import devices
from gpufeed.base.machine import local_ranks
from gpufeed.base.randomness import PrivateRandomness
from gpufeed.base.units import counted, hours, size_text
from gpufeed.columns import Lengths, Loading, Selection
from gpufeed.errors import DataError, plain
from gpufeed.io import remote
from gpufeed.io.cache_folder import cache_folder, listed, size_limit
from gpufeed.memory.disk import unidentified
from gpufeed.memory.holdings import Holdings
from gpufeed.order.epochs import OrderOptions
from gpufeed.order.sampling import NO_LENGTH
from gpufeed.planning import sound
from gpufeed.planning.options import LoaderOptions
from gpufeed.planning.plan import Plan, Refusal
from gpufeed.planning.planner import cache_keys
from gpufeed.planning.videos import VideoOutline, clip_steps, measured_videos
from gpufeed.primitives import Branch
from gpufeed.primitives.base import all_equal, for_field
from gpufeed.primitives.fusion import fuse
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.outline import Outline, outline
from gpufeed.recipes.output import Output
from gpufeed.recipes.recipe import FieldGroup, Recipe, RecipeDataset
from gpufeed.transforms import Albumentations, OnBatch, Standardize
from gpufeed.transforms.base import Transform, flatten

Line = tuple[str, str]

_MEASURED_FILES = 32


def explained(
    plan: Plan, loader: data.DataLoader[Any], options: LoaderOptions, holdings: Holdings, order: OrderOptions
) -> Plan:
    """The plan with the `lines` that `explain()` prints. This may read a few files to estimate sizes."""
    lines = [("engine", _engine_line(plan)), ("data", _data_line(loader)), ("order", _order_line(order, options))]
    notes = list(plan.reasons)
    if plan.recipe is None and plan.decoders:
        lines += [("steps", "your `__getitem__` runs for each sample, as written, and draws for itself")]
        if "decode" in plan.accelerated:
            lines += [("steps", f"decode: {plan.decoders[0].description.format(device=plan.working_device)}")]
        if plan.recorded_steps:
            lines += [("steps", f"{', '.join(plan.recorded_steps)}: {plan.backend} on {plan.working_device}")]
        lines += [("memory", plan.store.keeps_opened)] if plan.store.keeps_opened else []
    elif (recipe := plan.recipe) is not None:
        outlines = {group: _measured(recipe, group) for group in recipe.groups}
        in_decoder = {group: _in_decoder(plan, recipe, group, measured) for group, measured in outlines.items()}
        if all(count > len(group.transforms) and len(group.pixels) == 1 for group, count in in_decoder.items()):
            plan = replace(plan, backend=None)
        lines += _step_lines(plan, recipe, in_decoder, loader.dataset)
        lines += _field_lines(recipe, outlines, loader)
        average = recipe.sound and sound.average(recipe)
        each = average.size if average else _cached_bytes(recipe, outlines)
        if average:
            lines.insert(2, ("data", f"about {hours(average.seconds * len(recipe.samples))} of sound"))
        lines += _memory_lines(plan, recipe, outlines, each, holdings)
        if plan.store.on_disk:
            line, shortfalls = _disk_line(plan, recipe, each)
            plan = replace(plan, refusals=(*plan.refusals, *shortfalls))
            notes += [one.text for one in shortfalls]
            lines.append(("disk", line))
        notes += [*recipe.samples.notes, *filter(None, [plan.store.keeps_opened])]
        if order.sampling and order.sampling.kind == "custom" and order.seed is None and not loader.num_workers:
            notes.append(
                "A custom sampler is asked when torch would ask it, so nothing is read ahead. Set num_workers."
            )
    elif not options.cache and not isinstance(loader.dataset, data.IterableDataset):
        notes.append("If each sample is the same in every epoch, cache=True reads it once and serves it resident.")
    if plan.fetcher is not None and plan.fetcher.collate_fn is not None:
        where = "in the workers" if plan.whole else "on the loop's thread"
        lines += [("collate", f"your `collate_fn` gets the finished samples, {where}")]
    if options.device is None and not isinstance(loader.dataset, RecipeDataset) and devices.gpu_count():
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


def _engine_line(plan: Plan) -> str:
    """The line on the engine, the device, and the processes or threads."""
    parts = [plan.engine if plan.device is None else f"{plan.engine} on {plan.device}"]
    if plan.device is not None and plan.device.type == "cuda":
        parts[0] += f" ({devices.name(plan.device)})"
    if plan.in_workers:
        parts.append(f"{plan.processes} worker processes" if plan.processes else "in the loop's own process")
    if plan.threads:
        parts.append(f"{plan.threads} threads")
    if plan.block > 1 and not plan.gathers:
        parts.append(f"{plan.block} batches at a time")
    return ", ".join(parts)


def _data_line(loader: data.DataLoader[Any]) -> str:
    """The line on the dataset, with its numbers of samples, classes and batches."""
    dataset = loader.dataset
    source = dataset.source if isinstance(dataset, RecipeDataset) else dataset
    name = str(source) if hasattr(source, "_open") else type(source).__name__
    parts = [name if len(name) <= 200 else f"{name[:200]}...)"]
    with contextlib.suppress(*NO_LENGTH):
        parts.append(counted(len(dataset), "sample"))  # type: ignore[arg-type]
        if isinstance(dataset, RecipeDataset) and (classes := dataset._recipe.samples.classes):
            parts.append(counted(len(classes), "class"))
        parts.append(counted(len(loader), "batch"))
    return ", ".join(parts)


def _order_line(order: OrderOptions, options: LoaderOptions) -> str:
    """The line on the sampler, the seed and the shard."""
    if order.sampling is None:
        return "the dataset's own"
    words = {"sequential": "as stored", "random": "shuffled", "listed": "as listed", "by_length": "by length"}
    parts = [words.get(order.sampling.kind) or f"from {type(order.sampling.sampler).__name__}"]
    parts.append("drawing from torch's generator" if order.seed is None else f"seed {order.seed}")
    if options.shard:
        parts.append(f"{options.shard} shard {order.sampling.shard.rank} of {order.sampling.shard.world}")
    if order.sampling.shard.fixed:
        own = order.sampling.shard.own(order.sampling.population)
        parts.append(f"the same {counted(len(own), 'sample')} in every epoch")
    return ", ".join(parts)


def _measured(recipe: Recipe, group: FieldGroup) -> Outline | None:
    """The group's outline for a spread of its real samples, or None if none of them can be read or transformed."""
    name, count = recipe.leading_field(group), len(recipe.samples)
    sizes = []
    if name not in recipe.arrays:
        spread = np.unique(np.linspace(0, count - 1, min(count, _MEASURED_FILES)).astype(np.int64))
        if isinstance(group, ClipGroup):
            return measured_videos(recipe, group, recipe.samples.rows_of(spread).tolist())
        for row in recipe.samples.rows_of(spread):
            # A user's code may run here, and may draw or fail.
            with contextlib.suppress(Exception), PrivateRandomness():
                fetched = recipe.samples.fetch(np.array([row]), {})
                try:
                    opened = fetched.columns[name].open(Selection.of(fetched.rows), Loading())
                except remote.Unreachable:  # each further file would be waited for as long
                    break
                sizes.append(opened.sizes[0] // recipe.columns[name].scale)
        if not sizes:
            return None
    with contextlib.suppress(DataError):
        return outline(recipe, group, np.array(sizes))
    return None


def _step_lines(plan: Plan, recipe: Recipe, in_decoder: dict[FieldGroup, int], dataset: Any) -> Iterator[Line]:
    """A line for each step, which says where it runs."""
    device, rows = plan.working_device, list[Line]()
    if recipe.sound is not None:
        rows += sound.step_rows(recipe.sound, device, bool(plan.store.caches))
    for group, taken in in_decoder.items():
        leading = recipe.leading_field(group)
        cached = leading in plan.store.caches
        if leading in recipe.files and recipe.files[leading].remote and not any(step == "fetch" for step, _ in rows):
            kept = ", and kept in the cache folder" if plan.store.declared_constant else ""
            rows.append(("fetch", f"up to {remote.REQUESTS} requests at a time, ahead of decoding{kept}"))
        if isinstance(group, ClipGroup):
            rows += clip_steps(group)
        elif leading in recipe.files and not recipe.decodes_images:
            rows.append(("read", "arrays on host threads"))
        elif plan.decoders and leading in recipe.files and recipe.columns[leading].kind == "image":
            rows.append(("decode", plan.decoders[0].description.format(device=device)))
        for number, transform in enumerate(group.transforms):
            where = f"DALI on {device}" if number < taken else _backend(plan, transform)
            rows.append(
                (str(transform), where + (", once, then cached" if cached and number < group.same_each_epoch else ""))
            )
        for number, view in enumerate(group.views, 1):
            steps = [(f"view {number}: {transform}", _backend(plan, transform)) for transform in view]
            rows += steps or [(f"view {number}: unchanged", f"{plan.backend} on {device}")]
    for transform in dataset.transforms if isinstance(dataset, RecipeDataset) else ():
        if isinstance(transform, Standardize):
            rows.insert(0, (str(transform), "on the host, once"))
        elif isinstance(transform, OnBatch):
            rows.append((getattr(transform.function, "__name__", "function"), f"your function on {plan.device}"))
    width = min(max((len(step) for step, _ in rows), default=0), 64)
    return (("steps", f"{step:<{width}}  {where}") for step, where in rows)


def _backend(plan: Plan, transform: Transform) -> str:
    if any(isinstance(part, Albumentations) for part in flatten([transform])):
        return "albumentations on host threads"
    return f"{plan.backend} on {plan.working_device}"


def _in_decoder(plan: Plan, recipe: Recipe, group: FieldGroup, measured: Outline | None) -> int:
    """How many leading transforms the decoder takes whole, and one more if it also finishes the batch."""
    if measured is None or not plan.decoders:
        return 0
    cached = recipe.leading_field(group) in plan.store.caches
    for count in range(group.same_each_epoch if cached else group.per_sample, -1, -1):
        lowered = [step for steps in measured.steps[:count] for step in steps]
        if any(isinstance(step, Branch) for step in lowered):  # even one that the measured sample did not take
            continue
        steps = for_field(lowered, "image")
        whole = count == len(group.transforms) and not (cached or group.objects or group.views)
        for finishes in (True, False) if whole else (False,):
            fused = fuse([*steps, group.finish] if finishes else steps)
            if plan.decoders[0].takes(fused, finishes) == len(fused):
                return count + finishes
    return 0


def _field_lines(
    recipe: Recipe, outlines: dict[FieldGroup, Outline | None], loader: data.DataLoader[Any]
) -> Iterator[Line]:
    """A line for each field of a batch, with its dtype and shape."""
    count, output = loader.batch_size or "N", getattr(loader.dataset, "_output", None)
    keys = output.keys(recipe.fields) if isinstance(output, Output) else recipe.fields
    width = max(map(len, keys))
    for name, key in zip(recipe.fields, keys, strict=True):
        column = recipe.columns[name]
        group = next((group for group in recipe.groups if name in (*group.fields, group.labels)), None)
        text = "made on the host"
        if recipe.sound and (of_sound := sound.field_text(recipe.sound, name, count)):
            text = of_sound
        elif group is not None and name == group.objects:
            form = "a dict of padded tensors" if group.targets.padded else f"a list of {count} dicts of tensors"
            text = "for each view, " * bool(group.views) + form
        elif group is not None and name in group.points and column.spec is not None:
            several, shape = len(column.spec.shape) > 2, column.spec.shape[-2:]
            form = f"a list of {count} " * several + _tensor_text(column.spec.dtype, "M" if several else count, *shape)
            text = "for each view, " * bool(group.views) + form
        elif group is not None and name in group.pixels and group.views:
            texts = [_pixels_text(recipe, view, name, _measured(recipe, view), count) for view in group.each_view]
            runs = ((len(list(same)), one) for one, same in itertools.groupby(texts))
            text = "a list of views: " + "; ".join(f"{number} of {one}" for number, one in runs)
        elif group is not None and name in group.pixels:
            text = _pixels_text(recipe, group, name, outlines[group], count)
        elif group is not None and group.mixes:
            text = f"float32 [{count}, classes]"
        elif isinstance(column, Lengths):
            text = "for each view, " * bool(recipe.groups[0].views) + f"int64 [{count}]"
        elif column.spec is not None:
            text = _tensor_text(column.dtype or column.spec.dtype, count, *column.spec.shape)
        yield "batch", f"{key:<{width}}  {text}"


def _pixels_text(recipe: Recipe, group: FieldGroup, name: str, measured: Outline | None, count: int | str) -> str:
    """The dtype and shape of a field of images or masks, in words."""
    column = recipe.columns[name]
    dtype = (group.finish if column.kind == "image" else recipe.last_step(group, name)).dtype
    end = measured.stages[-1] if measured else None
    size = (end.sizes[0] * column.scale).tolist() if end and all_equal(end.sizes) else ["H", "W"]
    channels: list[Any] = [end.channels if end else "C"] if column.kind == "image" else []
    channels = [column.decoding.channels] if column.role == "target" else channels
    if column.spec and column.kind != "image" and (name in recipe.arrays or not column.from_images):
        channels = list(column.spec.shape[:-2])
    if group.objects and not group.targets.padded:
        return f"a list of {count} {_tensor_text(dtype, *channels, *size)}"
    frames = [group.frames or "T"] if isinstance(group, ClipGroup) else []
    text = _tensor_text(dtype, count, *frames, *channels, *size)
    text += ", channels last" if group.finish.channels_last and column.kind != "mask" else ""
    clash = end and size[0] == "H" and count != 1 and not group.objects
    return text + (", but the sizes differ, which is an error: add a resize" if clash else "")


def _tensor_text(dtype: Any, *shape: Any) -> str:
    return f"{str(dtype).removeprefix('torch.')} [{', '.join(map(str, shape))}]"


def _memory_lines(
    plan: Plan, recipe: Recipe, outlines: dict[FieldGroup, Outline | None], each: float, holdings: Holdings
) -> Iterator[Line]:
    """The lines on where the data lies, and how much room it takes."""
    size = size_text(sum(column.stored_bytes for column in recipe.arrays.values()))
    if recipe.files:
        yield "memory", _cache_line(plan, recipe, outlines, each, holdings)
    elif plan.decoders:
        yield "memory", "decoded images cross from the host, a batch at a time"
    elif not plan.store.resident:
        yield "memory", f"{size} stays on the host, and streams a block at a time"
    elif not plan.store.uploads:
        yield "memory", f"{size}, read in place"
    elif plan.store.declared_constant or all(column.never_changes for column in plan.store.uploads):
        yield "memory", f"{size}, uploaded once"
    else:
        yield "memory", f"{size}, copied again for each pass in case it was edited; cache=True copies it once"
    if plan.store.share and (plan.store.uploads or recipe.copied):
        yield "memory", "each rank holds all of this: only images that gpufeed decodes are kept by share"


def _cached_bytes(recipe: Recipe, outlines: dict[FieldGroup, Outline | None]) -> float:
    """What the cache takes for an average sample."""
    size: float = sum(recipe.columns[name].row_bytes for name in recipe.files)
    for group, measured in outlines.items():
        if isinstance(measured, VideoOutline):
            return measured.cached_bytes
        for name in recipe.files.keys() & group.pixels if measured else ():
            stage, column = measured.stages[group.same_each_epoch], recipe.columns[name]  # type: ignore[union-attr]
            channels = (stage.channels if column.role == "image" else column.decoding.channels) * column.scale**2
            size += stage.sizes.prod(axis=1).mean() * channels * np.dtype(column.decoding.dtype).itemsize
    return size


def _disk_line(plan: Plan, recipe: Recipe, each: float) -> tuple[str, list[Refusal]]:
    """A line on the cache folder, and why some samples will not be in it."""
    folder, paths = cache_folder(), {entry.path for entry in plan.store.on_disk.values()}
    count = min(plan.store.count(recipe.samples) * local_ranks(), len(recipe.samples))
    entries, estimate = listed(folder), each * count
    there = sum(entry.size for entry in entries if entry.path in paths)
    taken = sum(entry.size for entry in entries if entry.users and entry.path not in paths)
    room = max(size_limit(folder, sum(entry.size for entry in entries)) - taken, 0)
    reasons = []
    if estimate > room:
        reasons.append(
            f"Only {room / estimate:.0%} of the samples fit the cache folder, and the rest are decoded in each run. "
            "Raise GPUFEED_CACHE_LIMIT, move GPUFEED_CACHE_DIR to a larger disk, or start the steps with a resize."
        )
    if recipe.samples.reader is None and len(recipe.samples):
        row = int(recipe.samples.rows_of(np.zeros(1, np.int64))[0])
        for files in (recipe.files[name] for name in plan.store.on_disk):
            with contextlib.suppress(DataError):  # a file that is missing has no identity either
                if files.identity(row) is None and files.read(row):
                    reasons.append(unidentified(files.name(row)))
    line = f"about {size_text(estimate)} in {folder}, whose limit leaves {size_text(room)}; {size_text(there)} so far"
    return line, [Refusal(text, "disk") for text in reasons]


def _cache_line(
    plan: Plan, recipe: Recipe, outlines: dict[FieldGroup, Outline | None], each: float, holdings: Holdings
) -> str:
    """The line on how much the decoded files take, and how much of that the budget holds."""
    device = plan.working_device
    if None in outlines.values() or not each:
        return "files stream a batch at a time"
    estimate = each * plan.store.count(recipe.samples)
    keys = plan.store.caches or cache_keys(recipe, device, holdings)
    caches = [cache for key in keys.values() if (cache := holdings.find(key))]
    room = holdings.limit or holdings.budget(device).left + sum(cache.size for cache in caches)
    kept = "sounds" if recipe.sound else "videos" if isinstance(next(iter(outlines), None), ClipGroup) else "images"
    whose = " for this rank's share" if plan.store.share else ""
    sizes = f"about {size_text(estimate)} decoded{whose}, and the budget leaves {size_text(room)}"
    for videos in (one for one in outlines.values() if isinstance(one, VideoOutline)):
        sizes += f" ({videos.in_hours(plan.store.count(recipe.samples), room)})"
    if plan.store.on_disk and device == devices.CPU:
        return f"cache: {sizes}, which only {kept} that are not on disk take"
    if plan.store.caches:
        rest = "come from disk" if plan.store.on_disk else "stream"
        share = f"all {kept} are kept" if estimate <= room else f"{room / estimate:.0%} are kept, and the rest {rest}"
        return f"cache: {sizes}, so {share}" + (f"; {caches[0].count:,} so far" if caches else "")
    if estimate <= room:
        return f"files stream; they take {sizes}, so cache=True would decode each only once"
    return f"files stream; they take {sizes}" + (
        "" if recipe.sound or any(group.same_each_epoch for group in outlines) else ". A leading resize shrinks that"
    )
