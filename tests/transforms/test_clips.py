"""Where clips start, and which frames they take."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from gpufeed import ConfigError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.rng import Draws

DRAWS = Draws(1, np.arange(400))


def test_a_random_clip_starts_anywhere_that_it_fits():
    numbers, lengths = T.RandomClip(frames=3, stride=2).frames_of(np.full(400, 8), DRAWS)
    assert {tuple(row) for row in numbers.tolist()} == {tuple(range(8)[start:][:5:2]) for start in range(4)}
    assert (lengths == 3).all()


def test_a_center_clip_leaves_as_much_on_each_side():
    assert T.CenterClip(1).starts(np.array([10, 11, 4, 2]), 4, DRAWS).tolist() == [3, 3, 0, 0]


@pytest.mark.parametrize(("count", "frames"), [(30, 8), (8, 8), (100, 7), (9, 1)])
def test_a_uniform_clip_takes_torchvisions_frames(count, frames):
    expected = v2.UniformTemporalSubsample(frames)(torch.arange(count).view(-1, 1, 1, 1)).flatten()
    assert T.UniformClip(frames).frames_of(np.array([count]), DRAWS).numbers.tolist() == [expected.tolist()]


@pytest.mark.parametrize(
    ("step", "numbers", "length"),
    [(T.CenterClip(frames=4, stride=2), [0, 2, 2, 2], 2), (T.UniformClip(4), [0, 1, 2, 2], 3)],
)
def test_a_short_video_repeats_its_last_frame(step, numbers, length):
    frames = step.frames_of(np.array([3]), DRAWS)
    assert (frames.numbers.tolist(), frames.lengths.tolist()) == ([numbers], [length])


@pytest.mark.parametrize("arguments", [{}, {"seconds": 1, "frames": 2}, {"seconds": 1, "stride": 2}, {"seconds": 0}])
def test_a_clip_is_of_seconds_or_of_frames(arguments):
    with pytest.raises(ConfigError, match="random_clip"):
        T.RandomClip(**arguments)


def test_a_clip_needs_something_that_lasts():
    with pytest.raises(ConfigError, match="needs sound or video"):
        Pipeline(sources.ImageFolder(["a.png"]), [T.RandomClip(1)])
