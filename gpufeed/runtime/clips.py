"""The program for video. A clip's frames run as images, and all get the random parameters of their sample."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from gpufeed.base.rng import Draws
from gpufeed.columns.video.streamed import Videos
from gpufeed.errors import UnreadableSamples
from gpufeed.order.requests import BatchRequest
from gpufeed.primitives import Geometry
from gpufeed.recipes.clips import ClipGroup
from gpufeed.recipes.fetcher import Part, Values
from gpufeed.runtime.joining import Transformed, joined
from gpufeed.runtime.mixing import mix
from gpufeed.runtime.program import Drawn, Piece, Program, Span
from gpufeed.transforms.arguments import MAX_OUTPUT_PIXELS

#: Of all the frames of one clip, as they are decoded. That is 3 GiB.
MAX_CLIP_PIXELS = 2**30


class ClipPiece(NamedTuple):
    """The frames of some clips, and how many of each clip's are no padding."""

    frames: Piece
    lengths: np.ndarray


class ClipProgram(Program):
    """Loads and transforms clips as one batch of frames.

    The frames are grouped into clips only at the end, so the number of kernel launches grows with neither batch nor
    clip.
    """

    def load(self, part: Part, request: BatchRequest) -> Iterator[ClipPiece]:  # type: ignore[override]
        """Open the videos, choose each one's frames, and decode them a bounded piece at a time."""
        group = cast(ClipGroup, self._recipe.groups[0])
        [name], draws = group.pixels, Draws(request.key, request.positions[part.places])
        videos = cast(Videos, part.columns[name].open(part.selection, self._loadings[name]))
        everything = slice(0, len(part.places))
        start = self._geometry(part, group, Span([videos], everything, everything))
        drawn = self._draw(group, start, draws)
        for number, own in enumerate(group.each_clip):
            views = drawn.views if own is group else drawn.views[number : number + 1]
            if not own.clips:  # before the others are filled up to one that is too long
                require_sane_clips(videos.counts, start, [end for _, end in views])
            numbers, lengths = own.frames_of(videos.counts, draws.step(1 + number))
            require_sane_clips(numbers.shape[1], start, [end for _, end in views])
            clips = videos.cut(numbers)
            for places in _pieces(numbers.shape[1] * videos.weights, self._workspace.piece_bytes):
                each_frame = _for_frames(drawn._replace(views=views), places, numbers.shape[1])
                try:
                    fields = self._load_fields(part, own, Span([clips], places, places), each_frame)
                except UnreadableSamples as error:
                    raise error.among(range(places.start, places.stop)) from None
                piece = Piece(own, places, part.selection.rows[places], each_frame, fields, part.columns)
                yield ClipPiece(piece, lengths[places])
                del fields, piece  # before the next ones are decoded

    def transform(self, piece: ClipPiece) -> Transformed:  # type: ignore[override]
        """Run the steps on a piece's frames, and add the clips' lengths if they are a field."""
        done = super().transform(piece.frames)
        if "length" in self._recipe.fields:
            lengths = self._workspace.send(torch.from_numpy(piece.lengths.copy()))
            done.fields["length"] = [lengths.clone() for _ in done.group.views] or lengths
        return done

    def collate(self, part: Part, request: BatchRequest, pieces: list[Transformed], mixes: bool = True) -> Values:
        """Join the pieces, group their frames into clips, and apply the steps that mix samples."""
        group, values = cast(ClipGroup, self._recipe.groups[0]), super().collate(part, request, [], False)
        each_clip = [joined([piece for piece in pieces if piece.group is own]) for own in group.each_clip]
        for name, value in each_clip[0].items():
            views = [view for whole in each_clip for view in whole[name]] if group.views else [value]
            batches = zip(*(self._batches(view, part) for view in views), strict=True)
            values[name] = [list(batch) if group.views else batch[0] for batch in batches]
        if mixes and self._recipe.mixes:  # such a recipe is made one batch at a time
            batch: dict[str, Any] = {name: value[0] for name, value in values.items()}
            mix(self._recipe, batch, Draws(request.key, request.positions), self._runner, self._workspace, part)
            values = {name: [value] for name, value in batch.items()}
        return values

    def _batches(self, values: torch.Tensor, part: Part) -> list[torch.Tensor]:
        """Lengths, or frames as N×T×C×H×W, for each batch."""
        frames = len(values) // len(part.places)
        batches = self._workspace.split(values, [size * frames for size in part.selection.sizes])
        return batches if values.ndim == 1 else [batch.unflatten(0, (-1, frames)) for batch in batches]


def require_sane_clips(frames: int | np.ndarray, start: Geometry, ends: list[Geometry]) -> None:
    """Refuse clips of so many `frames` that they would take too much memory, as decoded or as they arrive."""
    counts = np.broadcast_to(frames, len(start))
    for batch, limit in (start, MAX_CLIP_PIXELS), *((end, MAX_OUTPUT_PIXELS) for end in ends):
        if reasons := {
            place: f"{start.name(place)}: {counts[place]:,} frames of {batch.widths[place]}×{batch.heights[place]} "
            f"pixels are above the limit of {limit:,} for one clip. Take fewer `frames`, with a step such as "
            "`random_clip: {frames: 16}`."
            for place in np.flatnonzero(counts * batch.sizes.prod(axis=1, dtype=np.float64) > limit).tolist()
        }:
            raise UnreadableSamples(reasons=reasons)


def _pieces(weights: np.ndarray, limit: int) -> Iterator[slice]:
    """Consecutive samples that take about `limit` bytes."""
    starts = np.flatnonzero(np.diff((weights.cumsum() - weights) // limit, prepend=-1)).tolist()
    return itertools.starmap(slice, itertools.pairwise([*starts, len(weights)]))


def _for_frames(drawn: Drawn, places: slice, frames: int) -> Drawn:
    """What was drawn for some of the clips, with a row for each of their frames."""
    rows = np.arange(places.start, places.stop).repeat(frames)

    def geometry(batch: Geometry) -> Geometry:
        return replace(batch, sizes=batch.sizes[rows], name=lambda place: batch.name(int(rows[place])))

    return drawn._replace(
        start=geometry(drawn.start),
        same_each_epoch=[step.take(rows) for step in drawn.same_each_epoch],
        rest=[step.take(rows) for step in drawn.rest],
        views=[([step.take(rows) for step in steps], geometry(end)) for steps, end in drawn.views],
    )
