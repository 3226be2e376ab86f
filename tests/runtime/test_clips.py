"""Image steps apply to a clip with one draw, and cached, streamed and resumed passes agree."""

import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import gpufeed
from gpufeed import ConfigError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.columns.video import cached, filling
from gpufeed.io.video import video as video_module
from gpufeed.planning import sizing
from gpufeed.runtime.batch import BatchMaker
from tests.backends.test_launches import Launches
from tests.support.videos import numbers_in, plain_decode, write_video

RAW = {"dtype": "uint8"}
NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.2])
CLIP = T.RandomClip(frames=3, stride=2)
AUGMENTED = [CLIP, T.Resize(40), T.RandomResizedCrop(24), T.RandomHorizontalFlip(), NORMALIZE]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    for at in range(6):
        write_video(root / "ab"[at % 2] / f"{at}.mp4", 12 + at, first=30 * at)
    return root


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Of several sizes and lengths, and one on its side."""
    root = tmp_path_factory.mktemp("mixed")
    for at, (count, size) in enumerate([(20, (48, 64)), (2, (64, 48)), (9, (50, 90)), (30, (48, 64)), (12, (44, 44))]):
        write_video(root / "ab"[at % 2] / f"{at}.mp4", count, size, first=30 * at, turn=(90,) if at == 2 else None)
    return root


def loader_of(root, steps, size=2, output=None, **arguments):
    pipeline = Pipeline(sources.VideoFolder(root), steps, output=output)
    return gpufeed.DataLoader(pipeline, size, device="cpu", seed=3, **arguments)


def epochs(loader, count=2):
    return [batch for _ in range(count) for batch in loader]


def decodes(monkeypatch):
    """The names of the videos from which frames are decoded from now on."""
    names, read = [], video_module.read_frames
    monkeypatch.setattr(video_module, "read_frames", lambda *given: names.append(given[1]) or read(*given))
    return names


def test_fixed_steps_equal_torchvisions_on_the_frames(root):
    ((video, _),) = loader_of(root, [T.UniformClip(2), T.Resize(32), T.CenterCrop(28), NORMALIZE], 6)
    steps = v2.Compose([v2.Resize(32), v2.CenterCrop(28), v2.ToDtype(torch.float32, True)])
    frames = [torch.from_numpy(plain_decode(path)[[0, -1]]).permute(0, 3, 1, 2) for path in sorted(root.glob("*/*"))]
    expected = v2.Normalize(NORMALIZE.mean, NORMALIZE.std)(steps(torch.stack(frames)))
    torch.testing.assert_close(video, expected, atol=1.01 / 255 / 0.2, rtol=0)


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(24), T.RandomVerticalFlip(), T.ColorJitter(0.4, 0.4, 0.4, 0.1), NORMALIZE],
        [T.RandAugment(), T.RandomErasing(value="random"), T.GaussianNoise()],
        [T.RandomApply([T.GaussianBlur(3), T.RandomRotation(30)]), T.RandomCrop(40, padding=4), T.Grayscale()],
        [T.RandomChoice([T.MixUp(), T.CutMix()]), T.RandomErasing(), NORMALIZE],
        [T.CutMix()],
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_each_frame_is_what_the_steps_make_of_it_as_an_image_with_the_same_draw(steps, backend, root, monkeypatch):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    ((frames, labels),) = loader_of(root, [T.UniformClip(3)], 6, RAW)
    ((video, weights),) = loader_of(root, [T.UniformClip(3), *steps], 6)
    for number in (0, 2):
        arrays = sources.Arrays({"image": {"data": frames[:, number].contiguous(), "kind": "image"}, "label": labels})
        steps = [step if not isinstance(step, T.MixUp) else type(step)(num_classes=2) for step in steps]
        ((images, expected),) = gpufeed.DataLoader(Pipeline(arrays, steps), 6, device="cpu", seed=3)
        torch.testing.assert_close((video[:, number], weights), (images, expected))


def test_a_mixed_clip_is_as_long_as_the_longer_of_its_two(mixed):
    steps, output = [T.UniformClip(10), T.Resize((8, 8)), T.MixUp()], {"fields": ["video", "length"]}
    assert next(iter(loader_of(mixed, steps, 5, output)))[1].tolist() == [10, 10, 10, 10, 10]
    assert next(iter(loader_of(mixed, steps, 2, output, sampler=[1, 3])))[1].tolist() == [9, 9]


def test_random_clips_start_at_every_frame_that_leaves_room(root):
    loader = loader_of([root / "a" / "0.mp4"], [CLIP], 64, RAW, sampler=[0] * 64, cache=True)
    clips = {tuple(clip) for clip in numbers_in(next(iter(loader))[0])}
    assert clips == {(first, first + 2, first + 4) for first in range(8)}


@pytest.mark.parametrize("clip", [CLIP, T.CenterClip(frames=4, stride=3)])
@pytest.mark.parametrize("cache", [True, "disk"])
def test_later_epochs_come_from_the_cache_and_equal_streamed_ones(clip, cache, mixed, monkeypatch):
    steps, output = [clip, *AUGMENTED[1:]], {"fields": ["video", "label", "length"]}
    expected = epochs(loader_of(mixed, steps, output=output, shuffle=True), 3)
    monkeypatch.setattr(filling, "_CHUNK_FRAMES", 7)
    loader = loader_of(mixed, steps, output=output, shuffle=True, cache=cache)
    first = list(loader)
    with loader_of(mixed, steps, output=output, shuffle=True, cache=cache) as again:
        decoded = decodes(monkeypatch)
        torch.testing.assert_close([*first, *epochs(loader)], expected, atol=0, rtol=0)
        if cache == "disk":  # as in another run
            torch.testing.assert_close(epochs(again, 3), expected, atol=0, rtol=0)
    assert not decoded


def test_a_resumed_pass_goes_on_with_the_same_clips(mixed):
    expected, loader = epochs(loader_of(mixed, AUGMENTED, shuffle=True)), loader_of(mixed, AUGMENTED, shuffle=True)
    next(batches := iter(loader))
    resumed = loader_of(mixed, AUGMENTED, shuffle=True, cache=True)
    resumed.load_state_dict(loader.state_dict())
    del batches
    torch.testing.assert_close(epochs(resumed), expected[1:], atol=0, rtol=0)


@pytest.mark.parametrize("cache", [False, True])
def test_batches_that_are_made_in_pieces_are_the_same(cache, mixed, monkeypatch):
    expected = epochs(loader_of(mixed, AUGMENTED, 5))
    monkeypatch.setattr(sizing, "piece_bytes", lambda device: 40_000)
    torch.testing.assert_close(epochs(loader_of(mixed, AUGMENTED, 5, cache=cache)), expected, atol=0, rtol=0)


@pytest.mark.parametrize("cache", [True, "disk"])
def test_a_video_without_room_streams_and_leaves_the_room_to_the_others(cache, tmp_path, monkeypatch, recwarn):
    paths = [write_video(tmp_path / f"{count}.mp4", count) for count in (60, 5, 6)]
    expected = epochs(loader_of(paths, [CLIP], 1))
    monkeypatch.setenv("GPUFEED_CACHE_LIMIT", "200KB")
    loader = loader_of(paths, [CLIP], 1, cache=cache, memory_budget=200_000 if cache is True else 1)
    first, decoded = list(loader), decodes(monkeypatch)
    torch.testing.assert_close([*first, *loader], expected)
    list(loader)
    assert set(decoded) == {str(paths[0])}
    assert any("not kept on disk" in str(one.message) for one in recwarn) == (cache == "disk")


def test_damaged_frames_on_disk_are_made_again(mixed, cache_dir, monkeypatch):
    expected = list(loader_of(mixed, AUGMENTED, 5, cache="disk"))
    (data,) = cache_dir.glob("*/data")
    data.write_bytes(bytes(value if value < 2 else value ^ 1 for value in data.read_bytes()))
    with pytest.warns(UserWarning, match="is damaged, and is made again"):
        torch.testing.assert_close(epochs(loader := loader_of(mixed, AUGMENTED, 5, cache="disk"), 5)[:1], expected)
    decoded = decodes(monkeypatch)
    epochs(loader)
    assert not decoded


def test_a_changed_file_is_not_served_from_disk(tmp_path):
    for first in (0, 100):
        path = write_video(tmp_path / "a.mp4", 3 + first // 100, first=first)
        ((video,),) = loader_of([path], [T.RandomClip(frames=9)], output=RAW, cache="disk")
        assert numbers_in(video)[0][:3] == [first, first + 1, first + 2]


def test_a_device_that_is_not_the_host_takes_its_copy_from_disk(mixed, cache_dir, monkeypatch):
    expected = epochs(loader_of(mixed, AUGMENTED, 5, cache="disk"), 4)
    monkeypatch.setattr(cached, "CPU", torch.device("cpu", 0))
    decoded, loader = decodes(monkeypatch), loader_of(mixed, AUGMENTED, 5, cache="disk")
    first = epochs(loader)
    shutil.rmtree(cache_dir)
    torch.testing.assert_close([*first, *epochs(loader)], expected)
    assert not decoded


@pytest.mark.parametrize("cache", [False, True])
def test_views_share_a_clip_or_each_have_their_own(cache, root):
    output = {**RAW, "fields": ["video", "length"]}
    shared = T.Views([[], [T.RandomHorizontalFlip(1)]])
    (plain, mirrored), lengths = next(iter(loader_of(root, [CLIP, shared], 3, output, cache=cache)))
    assert torch.equal(plain.flip(-1), mirrored) and [one.tolist() for one in lengths] == [[3] * 3] * 2
    own = T.Views([[CLIP], [CLIP], [T.UniformClip(2)]])
    (first, second, ends), lengths = next(iter(loader_of(root, [own], 3, output, cache=cache)))
    assert numbers_in(first) != numbers_in(second) and (np.diff(numbers_in(second)) == 2).all()
    assert (numbers_in(ends), lengths[2].tolist()) == ([[0, 11], [60, 73], [120, 135]], [2] * 3)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.RandomClip(seconds=1)], "`seconds` is for sound"),
        ([CLIP, T.UniformClip(2)], "uniform_clip follows another clip"),
        ([T.Views([[CLIP], []])], "random_clip is in some views only"),
    ],
)
def test_clips_that_make_no_sense_are_refused(steps, message, root):
    with pytest.raises(ConfigError, match=message):
        Pipeline(sources.VideoFolder(root), steps)


def test_channels_last_lays_out_each_frame(root):
    video, _ = next(iter(loader_of(root, AUGMENTED, output={"channels_last": True})))
    assert video.transpose(1, 2).is_contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(video, next(iter(loader_of(root, AUGMENTED)))[0])


@pytest.mark.parametrize("steps", [[T.UniformClip(3)], []])
def test_a_pipeline_of_videos_is_a_dataset_for_the_stock_loader(steps, root):
    pipeline = Pipeline(sources.VideoFolder(root), steps, output={"fields": ["video", "label", "length"]})
    expected = list(gpufeed.DataLoader(pipeline, 4, device="cpu"))
    pipeline = pickle.loads(pickle.dumps(pipeline))
    torch.testing.assert_close(list(torch.utils.data.DataLoader(pipeline, 4, collate_fn=pipeline.collate)), expected)


@pytest.mark.parametrize("cache", [False, True])
def test_launches_grow_with_neither_the_batch_nor_the_clip(cache, mixed, monkeypatch):
    counts, stages = {}, BatchMaker.stages

    def counting(self, request, fetched):
        with Launches() as launches:
            batches = stages(self, request, fetched)
        shape = batches[0][0].shape[:2]
        counts[shape] = min(counts.get(shape, launches.count), launches.count)  # the first fills the cache
        return batches

    monkeypatch.setattr(BatchMaker, "stages", counting)
    for size, frames in (5, 2), (15, 2), (5, 8):
        pipeline = Pipeline(sources.VideoFolder(mixed), [T.RandomClip(frames=frames), *AUGMENTED[2:]])
        epochs(
            gpufeed.DataLoader(
                pipeline, size, sampler=np.arange(size) % 5, device="meta", cache=cache, memory_budget="1GB"
            ),
            3,
        )
    assert len(counts) == 3 and len(set(counts.values())) == 1


def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    peaks = []
    for count in (50, 1000):
        pipeline = Pipeline(sources.VideoFolder([write_video(tmp_path / f"{count}.mp4", count)]), AUGMENTED)
        pipeline[0]
        tracemalloc.start()
        pipeline[0]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


def test_explain_gives_the_caches_size_beforehand(root):
    text = str(loader_of(root, AUGMENTED, cache=True, memory_budget="1GiB").explain())
    # 87 frames of 53 by 40 pixels, at 25 a second.
    assert (
        "about 540 KiB decoded, and the budget leaves 1.0 GiB (about 0.00097 hours of video, and the budget holds 1.9 "
        in text
    )
    assert "video  float32 [2, 3, 3, 24, 24]" in text and "random_clip(frames=3, stride=2)" in text


@pytest.mark.parametrize(("frames", "block"), [(2, 16), (16, 2), (32, 1)])
def test_each_frame_counts_when_small_batches_are_made_together(root, frames, block):
    assert loader_of(root, [T.RandomClip(frames=frames), T.CenterCrop(24)]).explain().block == block
