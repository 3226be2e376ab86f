"""Put whole videos into the caches a few frames at a time, so that a long one takes no more memory on its way."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from gpufeed.base.devices import CPU
from gpufeed.columns.base import Loading
from gpufeed.decoders.video import NextFrames, decode_frames
from gpufeed.io.files import Files
from gpufeed.io.video.video import Video
from gpufeed.memory.cache import Reserved, SampleCache
from gpufeed.memory.packed import Packed
from gpufeed.primitives import Primitive

#: The numbers that are kept with a video: its frames' height, width and channels, their size before the steps, and how
#: many frames the video has.
SHAPE, ORIGINAL, COUNT = slice(0, 3), slice(3, 5), 5
#: What the frames of one video may take on their way.
_CHUNK_BYTES, _CHUNK_FRAMES = 2**24, 256
#: From the places of videos in the batch to the steps that never change, with a row for each place.
StepsFor = Callable[[np.ndarray], list[Primitive]]


@dataclass(eq=False)
class Filling:
    """One video on its way into the caches."""

    #: Its place in the batch, and its file, unless it comes from disk.
    place: int
    video: Video | None
    #: The frames to keep, and the numbers that are kept with them.
    numbers: np.ndarray
    described: np.ndarray
    files: Files
    row: int
    key: int
    #: What the disk knows it by. It is set to None if it has no room there.
    identity: bytes | None
    #: Its room on the device, if it has some, and how many of its `frames` have been kept.
    room: Reserved | None = None
    frames: Iterator[np.ndarray] = field(default_factory=lambda: iter(()))
    done: int = 0

    @property
    def frame_bytes(self) -> int:
        return int(self.described[SHAPE].prod())

    @property
    def next_count(self) -> int:
        """How many frames come next."""
        largest = max(self.frame_bytes, 3 * int(self.described[ORIGINAL].prod()))
        return min(max(_CHUNK_BYTES // largest, 1), _CHUNK_FRAMES, len(self.numbers) - self.done)


def fill(fillings: Sequence[Filling], steps_for: StepsFor, loading: Loading) -> None:
    """Keep the videos that have room. Each of the host's threads decodes one, and this one runs their steps.

    One that fails to decode is not kept. Its clips are streamed, so that they fail just where they do without a cache.
    """
    workspace = loading.workspace
    for one in fillings:
        if one.video is None:
            _upload(one, loading)
    waiting, active = (one for one in fillings if _begin(one, loading)), list[Filling]()
    while active := [*active, *itertools.islice(waiting, workspace.width - len(active))]:
        wanted = [NextFrames(one.video.index, one.frames, one.next_count) for one in active if one.video]
        steps = steps_for(np.repeat([one.place for one in active], [one.count for one in wanted]))
        images, steps, failures = decode_frames(wanted, steps, workspace)
        values = loading.runner.result(steps, images, workspace, interleaved=True).buffers[0]
        chunks = values.split([one.next_count * one.frame_bytes for one in active])
        kept = [one for at, one in enumerate(active) if at not in failures and _keep(one, chunks[at], loading)]
        active = [one for one in kept if one.done < len(one.numbers)]


def load_from_disk(
    keys: np.ndarray, described: np.ndarray, numbers: np.ndarray, loading: Loading
) -> tuple[Packed, np.ndarray]:
    """The frames with these (N, T) numbers on the device, a run for each video, and which of the runs are whole."""
    assert loading.cache is not None and loading.cache.disk is not None
    disk, workspace = loading.cache.disk, loading.workspace
    lengths = described[:, SHAPE].prod(axis=1) * numbers.shape[1]
    buffer = workspace.staging(int(lengths.sum()), torch.uint8)
    runs = np.split(buffer.numpy(), lengths.cumsum()[:-1])
    whole = workspace.map(lambda at: disk.load_parts(int(keys[at]), numbers[at], runs[at]), range(len(keys)))
    return Packed.in_order(workspace.send(buffer), lengths, described), np.array(whole)


def _begin(one: Filling, loading: Loading) -> bool:
    """Find room for a video that has to be decoded, and say whether there is any."""
    cache, size = loading.cache, len(one.numbers) * one.frame_bytes
    assert cache is not None
    if one.video is None:
        return False
    is_current = one.identity and not one.files.gave_other_version(one.row)
    if not (is_current and cache.disk and cache.disk.can_take(size, len(one.numbers))):
        one.identity = None
    if one.identity is None or loading.workspace.device != CPU:
        one.room = cache.reserve(one.key, size, one.described.tolist())
    one.frames = one.video.frames(one.numbers)
    return bool(one.room or one.identity)


def _keep(one: Filling, chunk: torch.Tensor, loading: Loading) -> bool:
    """Write the next frames, and say whether it still has room somewhere. After the last, the video can be found."""
    assert loading.cache is not None
    if one.room:
        one.room.values[one.done * one.frame_bytes :][: len(chunk)].copy_(chunk)
    if one.identity and loading.cache.disk:
        frames = chunk.cpu().numpy().reshape(-1, one.frame_bytes)
        if not loading.cache.disk.keep_parts(one.files, one.row, one.identity, one.done, frames):
            one.identity = None
    one.done += one.next_count
    if one.done == len(one.numbers):
        _publish(one, loading.cache)
    return bool(one.room or one.identity)


def _publish(one: Filling, cache: SampleCache) -> None:
    if one.room:
        cache.publish(one.room)
    if one.identity and cache.disk:  # a sample of one byte lists it there
        byte = torch.zeros(1, dtype=torch.uint8, device=CPU)
        listing = Packed.in_order(byte, np.ones(1, np.int64), one.described[None])
        cache.disk.keep(one.files, np.array([one.row]), np.array([one.key]), [one.identity], listing)


def _upload(one: Filling, loading: Loading) -> None:
    """Copy a video from disk to the device, if it has room there."""
    assert loading.cache is not None
    one.identity = None
    one.room = loading.cache.reserve(one.key, len(one.numbers) * one.frame_bytes, one.described.tolist())
    while one.room and one.done < len(one.numbers):
        numbers = np.arange(one.done, one.done + one.next_count)
        chunk, whole = load_from_disk(np.array([one.key]), one.described[None], numbers[None], loading)
        if not whole.all():
            return
        _keep(one, chunk.buffers[0], loading)
