"""Choose a plan's numbers: its threads, how many batches are made at once, and how large a piece of one may be."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from gpufeed.base import devices
from gpufeed.base.devices import CPU
from gpufeed.base.machine import cores_per_rank
from gpufeed.base.process import process
from gpufeed.base.workspace import PIECE_BYTES
from gpufeed.columns import PIXEL_KINDS
from gpufeed.errors import DataError
from gpufeed.planning.store import Store
from gpufeed.primitives import Window
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.fetcher import Fetcher
from gpufeed.recipes.outline import outline
from gpufeed.recipes.recipe import FieldGroup, Recipe
from gpufeed.transforms import Albumentations
from gpufeed.transforms.base import flatten

#: Where each batch is gathered when the loop asks, only the indices of this many are taken from the order at once.
GATHERED_BLOCK = 256
_BLOCK_BYTES = 8_000_000
# Batches and their tensors. 700 new objects start Python's garbage collector, which costs a table a tenth of its speed.
_BLOCK_OBJECTS = 600
#: The Python of one request costs as much as decoding two files, or transforming twenty cached images. So small batches
#: of pictures are made this many samples at a time, within these bytes and this share of a GPU's memory.
_STREAMED_SAMPLES, _CACHED_SAMPLES, _PICTURE_BLOCK_BYTES, _BLOCK_SHARE = 64, 256, 160_000_000, 1 / 256
#: Several blocks are in memory at once, so one is enlarged for a cache to no more than this many batches.
_CACHED_BATCHES = 4
#: A piece may take this much for each core, within this share of a GPU's memory.
_PIECE_BYTES_A_CORE, _PIECE_SHARE = 2**25, 1 / 32
# Images of this many values are worth threads. Smaller ones are made faster than a thread could hand them over.
_LARGE_SAMPLE = 2**15
_MOST_THREADS = 64
#: Threads that share a block of small images, which is a millisecond or two of work.
_MOST_SHARING = 4
#: A network disk needs this many reads under way, however few the cores.
_READERS = 16
_TWO_SIZES = np.array([[8192, 8192], [6001, 7003]])


class Threads(NamedTuple):
    """How many threads make batches ahead of the loop, and how many more help the one that makes a batch."""

    working: int = 0
    helpers: int = 0
    readers: int = 0


def threads_for(fetcher: Fetcher, store: Store, device: torch.device, backend: str | None, asked: int) -> Threads:
    """Choose how many threads make batches, help with them and read files. `asked` is `num_workers`."""
    if _is_worth_threads(fetcher, store, device):
        count = asked or min(cores_per_rank(), _MOST_THREADS)
        on_disk = any(not files.remote for files in fetcher.files.values())
        return Threads(count, count - 1, max(count, _READERS) - 1 if on_disk else 0)
    if backend != "native":
        return Threads()
    # The loop waits for its batches, so the native kernels may use the cores as torch's own operations would.
    return Threads(helpers=min(torch.get_num_threads(), cores_per_rank(), _MOST_SHARING) - 1)


def _is_worth_threads(fetcher: Fetcher, store: Store, device: torch.device) -> bool:
    """Whether making batches ahead on threads is faster than making each when the loop asks."""
    if not (fetcher.groups or fetcher.same_all_pass or fetcher.has_pictures):
        return False  # all the work is the user's code, which keeps to the loop's thread
    steps = [step for group in fetcher.groups for view in group.each_view for step in view.transforms]
    on_host = any(isinstance(one, Albumentations) for one in flatten(steps))
    # After a fork, torch's own threads hang if the parent had used them. Our threads do without them.
    if not store.resident or fetcher.has_pictures or on_host or (device == CPU and process.forked):
        return True
    assert isinstance(fetcher, Recipe)
    return device == CPU and sum(_most_values(fetcher, group) for group in fetcher.groups) >= _LARGE_SAMPLE


def piece_bytes(device: torch.device) -> int:
    """How many bytes of pictures are loaded at once. A larger batch is made in several pieces.

    Each core wants a few pictures of a piece to itself, and on a GPU the pictures take its memory.
    """
    wanted = _PIECE_BYTES_A_CORE * cores_per_rank()
    return max(PIECE_BYTES, min(wanted, _share_of(device, _PIECE_SHARE)))


def block_for(fetcher: Fetcher, store: Store, device: torch.device, loader: data.DataLoader[Any], on_error: str) -> int:
    """How many batches are made at once."""
    if (
        not isinstance(fetcher, Recipe)
        or fetcher.after
        or fetcher.collate_fn
        or fetcher.mixes
        or fetcher.sound
        or not fetcher.same_all_pass
    ):
        return 1
    if any(group.needs_whole_batch for group in fetcher.groups):
        return 1
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    size = size if isinstance(size, int) else 256
    if fetcher.has_pictures:  # one bad file would send a whole block back to the loop's thread
        return _block_of_pictures(fetcher, store, device, size) if on_error == "raise" else 1
    row = 4 * sum(_most_values(fetcher, group) for group in fetcher.groups)
    row += sum(column.row_bytes for column in fetcher.arrays.values() if column.kind not in PIXEL_KINDS)
    most = _BLOCK_BYTES if store.resident else _BLOCK_BYTES // 2  # streaming has five blocks in flight
    return max(min(most // max(row * size, 1), _BLOCK_OBJECTS // (len(fetcher.fields) + 1)), 1)


def _block_of_pictures(recipe: Recipe, store: Store, device: torch.device, size: int) -> int:
    """How many batches of `size` pictures are made at once."""
    pictures = _STREAMED_SAMPLES
    if store.caches:
        pictures = max(pictures, min(_CACHED_SAMPLES, _CACHED_BATCHES * size))
    wanted = pictures // size
    if wanted < 2 or recipe.samples.reader is not None or any(files.remote for files in recipe.files.values()):
        return 1
    row = sum(column.row_bytes for column in recipe.columns.values() if column.kind not in PIXEL_KINDS)
    for view in (view for group in recipe.groups for view in group.each_view):
        try:
            end = outline(recipe, view, _TWO_SIZES).stages[-1]
        except DataError:
            return 1
        frames = view.frames if isinstance(view, ClipGroup) else 1
        if view.objects or not frames or (end.sizes != end.sizes[0]).any():  # nobody knows how large its results are
            return 1
        wanted = min(wanted, pictures // (size * frames))  # each frame of a clip counts as a picture
        for name in view.pixels:
            channels = max(end.channels, recipe.columns[name].decoding.channels) * frames
            pixels = int(end.sizes[0].prod()) * recipe.columns[name].scale ** 2
            row += pixels * channels * recipe.last_step(view, name).dtype.itemsize
    most = min(_PICTURE_BLOCK_BYTES, _share_of(device, _BLOCK_SHARE))
    return max(min(wanted, most // max(row * size, 1)), 1)


def _share_of(device: torch.device, share: float) -> int:
    """The bytes in a share of a GPU's memory. Other devices have no such limit."""
    return int(devices.total_bytes(device) * share) if device.type == "cuda" else 2**62


def _most_values(recipe: Recipe, group: FieldGroup) -> int:
    """The most values that one sample's pixels have at any step."""
    if group.views:
        return sum(_most_values(recipe, view) for view in group.each_view)
    measured = outline(recipe, group)
    first = measured.steps[0] if measured.steps else []
    cropped_as_gathered = len(first) == 1 and isinstance(first[0], Window) and first[0].interpolation is None
    planes = sum(math.prod(recipe.arrays[name].data.shape[1:-2]) for name in group.pixels)
    stages = measured.stages[1:] if cropped_as_gathered else measured.stages
    return max(max(stage.channels, planes) * int(stage.sizes.prod()) for stage in stages)
