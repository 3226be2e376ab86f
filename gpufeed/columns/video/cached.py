"""Videos behind a cache, which holds all their frames as they are after the steps that never change.

On the device a video is one run of frames, which clips are read from in place. On disk each frame is a part of its own,
so that a clip reads no more than it shows. A video that has room in neither is streamed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpufeed.backends.images import ImageBatch
from gpufeed.base.devices import CPU
from gpufeed.columns.base import Loading, Selection
from gpufeed.columns.video.filling import COUNT, ORIGINAL, SHAPE, Filling, StepsFor, fill, load_from_disk
from gpufeed.columns.video.streamed import Videos, decode_clips, open_videos
from gpufeed.errors import UnreadableSamples
from gpufeed.io.files import Files
from gpufeed.io.video.video import Video
from gpufeed.memory.disk import identify
from gpufeed.memory.packed import NUMBERS, Packed
from gpufeed.primitives import Geometry, Primitive
from gpufeed.transforms.clips import Clip

#: Some of a part's samples by their places in it, and the frames of their clips.
Found = tuple[np.ndarray, ImageBatch]


class CachedVideos(Videos):
    """Files that a cache holds are not read. If the cache holds `only` one clip of each, that is all that is loaded."""

    def __init__(
        self, video: Callable[[int], Video], files: Files, only: Clip | None, selection: Selection, loading: Loading
    ) -> None:
        assert loading.cache is not None
        self._video, self._files, self._only, self._loading = video, files, only, loading
        self._rows, self._keys, self._cache = selection.rows, selection.keys, loading.cache
        #: The numbers that are kept with each video, which videos lie on disk, and the identities of the others.
        self._described = np.zeros((len(self._rows), NUMBERS), np.int64)
        self._on_disk = np.zeros(len(self._rows), bool)
        self._identities: dict[int, bytes | None] = {}
        found, missing = self._cache.find(self._keys)
        for places, samples in found:
            self._described[places] = samples.numbers
        if self._cache.disk is not None and len(missing):
            self._find_on_disk(missing)
        self._opened = open_videos(video, self._rows, missing[~self._on_disk[missing]], loading.workspace)
        for place, one in self._opened.items():
            self._described[place, ORIGINAL], self._described[place, COUNT] = one.index.upright_size, len(one.stretch)
        super().__init__(self._described[:, ORIGINAL], self._described[:, COUNT])
        for places, _ in found:  # they are read in place
            self.weights[places] = 0

    def load_cached(self, part: slice, same_each_epoch: list[Primitive], rest: list[Primitive]) -> ImageBatch:
        places, frames = np.arange(part.start, part.stop), self.numbers.shape[1]

        def steps_for(own: np.ndarray) -> list[Primitive]:
            """The steps for one frame of the video at each of these places."""
            return [step.take((own - part.start) * frames) for step in same_each_epoch]

        try:
            if len(lacking := self._lacking(places)):
                with self._cache.filling:  # another batch may be about to keep the same videos
                    self._fill(self._lacking(lacking), steps_for)
            found = self._on_the_device(places)
            found += self._from_disk(_others(places, found))
            if len(left := _others(places, found)):
                found.append(self._streamed(left, steps_for))
        except UnreadableSamples as error:
            raise error.among(range(-part.start, len(places))) from None
        each_frame = [(((own - part.start) * frames)[:, None] + np.arange(frames)).ravel() for own, _ in found]
        return ImageBatch.merged([(rows, images) for rows, (_, images) in zip(each_frame, found, strict=True)])

    def _find_on_disk(self, places: np.ndarray) -> None:
        disk, workspace = self._cache.disk, self._loading.workspace
        assert disk is not None
        records, identities = disk.find(self._files, self._rows[places], self._keys[places], workspace)
        self._identities.update((int(places[at]), identity) for at, identity in identities.items())
        listed = records["size"] > 0
        while len(lost := disk.load(records[listed], workspace)[1]):  # only reading shows that a record is true
            listed[listed.nonzero()[0][lost]] = False
        self._on_disk[places], self._described[places[listed]] = listed, records["numbers"][listed, 1:]

    def _notice_on_disk(self, places: np.ndarray) -> None:
        """Find those that have been put on disk since they were opened."""
        disk = self._cache.disk
        if disk is not None and len(new := places[disk.seen_on_disk(self._keys[places]) & ~self._on_disk[places]]):
            self._find_on_disk(new)

    def _lacking(self, places: np.ndarray) -> np.ndarray:
        """Those that are not on the device by now. The host has what is on disk in its page cache, for all ranks."""
        places = places[~self._cache.holds(self._keys[places])]
        self._notice_on_disk(places)
        return places[~self._on_disk[places]] if self._loading.workspace.device == CPU else places

    def _stored_numbers(self, places: np.ndarray) -> np.ndarray:
        """Where the frames of these videos' clips are among those that a cache holds of them."""
        numbers = self.numbers[places]
        return numbers if self._only is None else np.broadcast_to(np.arange(numbers.shape[1]), numbers.shape)

    def _fill(self, places: np.ndarray, steps_for: StepsFor) -> None:
        """Put these videos into the caches that have room for them."""
        after = Geometry(self.sizes[places], 3, True)
        for step in steps_for(places):
            after = step.move(after)
        self._described[places, SHAPE] = np.column_stack([after.sizes, np.full(len(places), after.channels)])
        fillings: dict[int, Filling] = {}
        for place in places.tolist():
            numbers = np.arange(self.counts[place]) if self._only is None else self.numbers[place]
            video, described = None if self._on_disk[place] else self._opened[place], self._described[place]
            row, key, identity = int(self._rows[place]), int(self._keys[place]), self._identities.get(place)
            fillings.setdefault(key, Filling(place, video, numbers, described, self._files, row, key, identity))
        fill(list(fillings.values()), steps_for, self._loading)

    def _on_the_device(self, places: np.ndarray) -> list[Found]:
        found, _ = self._cache.find(self._keys[places])
        return [(places[own], _frames(videos, self._stored_numbers(places[own]))) for own, videos in found]

    def _from_disk(self, places: np.ndarray) -> list[Found]:
        self._notice_on_disk(places)
        if not len(places := places[self._on_disk[places]]):
            return []
        described = self._described[places]
        clips, whole = load_from_disk(self._keys[places], described, self._stored_numbers(places), self._loading)
        own = np.tile(np.arange(self.numbers.shape[1]), (int(whole.sum()), 1))
        return [(places[whole], _frames(clips.take(whole), own))] if whole.any() else []

    def _streamed(self, places: np.ndarray, steps_for: StepsFor) -> Found:
        workspace = self._loading.workspace
        if len(lost := places[self._on_disk[places]]):
            self._mend(lost, steps_for)
        videos = [self._opened[place] for place in places.tolist()]
        steps = steps_for(places.repeat(self.numbers.shape[1]))
        try:
            images, steps = decode_clips(videos, self.numbers[places], steps, workspace)
        except UnreadableSamples as error:
            raise error.among(places.tolist()) from None
        return places, self._loading.runner.result(steps, images, workspace, True) if steps else images

    def _mend(self, places: np.ndarray, steps_for: StepsFor) -> None:
        """Open the videos whose frames on disk are damaged or gone, and keep them again."""
        disk, workspace = self._cache.disk, self._loading.workspace
        assert disk is not None
        identities = identify(self._files, self._rows[places], workspace)
        self._identities.update(zip(places.tolist(), identities, strict=True))
        opened = open_videos(self._video, self._rows, places, workspace)
        if changed := {
            place: f"{one.name}: it has changed since it was cached. Build the pipeline again."
            for place, one in opened.items()
            if (*one.index.upright_size, len(one.stretch)) != (*self.sizes[place], self.counts[place])
        }:
            raise UnreadableSamples(reasons=changed)
        self._opened.update(opened)
        self._on_disk[places] = False
        with self._cache.filling:
            for place in places.tolist():  # only those that are known to be damaged are written again
                disk.check_parts(int(self._keys[place]), self.numbers.shape[1] if self._only else self.counts[place])
            self._fill(places, steps_for)


def _others(places: np.ndarray, found: list[Found]) -> np.ndarray:
    return np.setdiff1d(places, np.concatenate([places[:0], *(own for own, _ in found)]), assume_unique=True)


def _frames(videos: Packed, numbers: np.ndarray) -> ImageBatch:
    """The frames with these (N, T) numbers, where they lie."""
    heights, widths, channels = videos.numbers[:, SHAPE].T
    offsets = videos.offsets[:, None] + numbers * (heights * widths * channels)[:, None]
    strides = np.column_stack([np.ones_like(widths), widths * channels, channels])
    firsts = ImageBatch(
        videos.buffers, videos.homes, videos.offsets, videos.numbers[:, SHAPE][:, :2], strides, int(channels[0])
    )
    return replace(firsts.take(np.arange(len(numbers)).repeat(numbers.shape[1])), offsets=offsets.ravel())
