"""The video sources give the frames of a plain decode, by folder and by table."""

import sys

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.videos import numbers_in, plain_decode, write_video

RAW = {"dtype": "uint8"}


def only_batch(source, steps=(), fields=None, **arguments):
    pipeline = Pipeline(source, steps, output={**RAW, "fields": fields})
    (batch,) = gpufeed.DataLoader(pipeline, 99, device="cpu", **arguments)
    return batch


def test_a_folder_gives_clips_and_the_labels_of_its_subfolders(tmp_path):
    paths = [write_video(tmp_path / name, first=50 * at) for at, name in enumerate(["run/a.MP4", "walk/b/c.mkv"])]
    (tmp_path / "run" / "notes.txt").touch()
    source = sources.VideoFolder(tmp_path)
    video, label = only_batch(source, [T.CenterClip(frames=4, stride=3)])
    assert (label.tolist(), Pipeline(source).classes) == ([0, 1], ["run", "walk"])
    assert np.array_equal(video.permute(0, 1, 3, 4, 2), [plain_decode(path)[7:17:3] for path in paths])


@pytest.mark.parametrize(
    ("steps", "numbers", "lengths"),
    [
        ([T.CenterClip(frames=4, stride=2)], [[0, 2, 2, 2], [0, 2, 4, 6]], [2, 4]),
        ([T.UniformClip(4)], [[0, 1, 2, 2], [0, 2, 4, 6]], [3, 4]),
        ([], [[0, 1, 2, 2, 2, 2, 2], [0, 1, 2, 3, 4, 5, 6]], [3, 7]),
    ],
)
@pytest.mark.parametrize("cache", [False, True, "disk"])
def test_a_short_video_repeats_its_last_frame_and_length_says_so(steps, numbers, lengths, cache, tmp_path):
    source = sources.VideoFolder([write_video(tmp_path / f"{count}.mp4", count) for count in (3, 7)])
    video, length = only_batch(source, steps, ["video", "length"], cache=cache)
    assert (numbers_in(video), length.tolist(), length.dtype) == (numbers, lengths, torch.int64)
    assert only_batch(source, steps, ["length"])[0].tolist() == lengths


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_turned_video_is_upright_as_in_opencv(degrees, tmp_path):
    path = write_video(tmp_path / "a.mp4", 2, turn=(degrees,))
    (video,) = only_batch(sources.VideoFolder([path]))
    frames = video[0].permute(0, 2, 3, 1).numpy()
    assert np.array_equal(frames, np.rot90(plain_decode(path), degrees // 90, (1, 2)))
    assert np.abs(cv2.VideoCapture(str(path)).read()[1][..., ::-1] - frames[0].astype(int)).mean() < 3
    (cropped,) = only_batch(sources.VideoFolder([path]), [T.RandomCrop(31), T.RandomCrop(30)], seed=1)
    windows = video[0].unfold(2, 30, 1).unfold(3, 30, 1).permute(2, 3, 0, 1, 4, 5)
    assert (windows == cropped[0]).flatten(2).all(2).any()


@pytest.mark.parametrize("degrees", [0, 90])
def test_a_mirrored_video_is_shown_mirrored(degrees, tmp_path):
    path = write_video(tmp_path / "a.mp4", 1, turn=(degrees, True))
    (video,) = only_batch(sources.VideoFolder([path]))
    assert np.array_equal(video[0, 0].permute(1, 2, 0), np.rot90(plain_decode(path)[0], degrees // 90)[:, ::-1])


def test_frames_that_change_size_take_the_first_ones(tmp_path):
    parts = [write_video(tmp_path / "a.h264", 2), write_video(tmp_path / "b.h264", 2, (96, 128), first=2)]
    (path := tmp_path / "c.h264").write_bytes(b"".join(part.read_bytes() for part in parts))
    (video,) = only_batch(sources.VideoFolder([path]))
    assert (video.shape, numbers_in(video)) == ((1, 4, 3, 48, 64), [[0, 1, 2, 3]])


@pytest.mark.parametrize("cache", [False, True, "disk"])
def test_a_table_gives_each_row_its_stretch(cache, tmp_path):
    write_video(tmp_path / "a.mp4", times=range(100, 124))
    (path := tmp_path / "t.csv").write_text("video,start,end,act\na,0.2,0.4,x\na,0.8,,y\na,,0.08,x\na,0.88,7,y\n")
    source = sources.VideoTable(path, target="act")
    video, label, length = only_batch(source, [T.UniformClip(3)], ["video", "label", "length"], cache=cache)
    assert numbers_in(video) == [[5, 7, 9], [20, 21, 23], [0, 1, 1], [22, 23, 23]]
    assert (label.tolist(), length.tolist()) == ([0, 1, 0, 1], [3, 3, 2, 2])


def test_the_columns_of_times_can_be_named_or_ignored(tmp_path):
    write_video(tmp_path / "a.mp4", 6)
    (path := tmp_path / "t.csv").write_text("file,start,from,to\na.mp4,late,0.04,0.12\n")
    assert numbers_in(only_batch(sources.VideoTable(path, start="from", end="to"))[0]) == [[1, 2]]
    assert numbers_in(only_batch(sources.VideoTable(path, start=False))[0]) == [[0, 1, 2, 3, 4, 5]]
    with pytest.raises(DataError, match=r"column 'start': 'late' is text, not a number\. Give seconds, or set `start`"):
        Pipeline(sources.VideoTable(path))


def test_each_split_of_a_table_keeps_its_rows_stretches(tmp_path):
    write_video(tmp_path / "a.mp4")
    (tmp_path / "t.csv").write_text("file,start,first\n" + "".join(f"a.mp4,{at / 25},{at}\n" for at in range(10)))
    (path := tmp_path / "p.yaml").write_text(
        "version: 1\nsource: {type: video_table, path: t.csv}\noutput: {dtype: uint8, fields: [video, first]}\n"
        "transforms: [{uniform_clip: {frames: 1}}]\nsplits: {val: {fraction: 0.3}}\n"
    )
    with pytest.warns(UserWarning, match="Some videos are on both sides of the split"):
        ((video, first),) = gpufeed.load(path, "val", device="cpu", batch_size=9)
    assert numbers_in(video[:, 0]) == first.flatten().tolist() and len(first) == 3


def test_videos_inside_a_parquet_file(tmp_path):
    cells = [{"bytes": write_video(tmp_path / "a.mp4", 3, first=at).read_bytes(), "path": "a.mp4"} for at in (0, 9)]
    pq.write_table(pa.table({"video": cells, "start": [0.04, 0], "end": [1, 0.08]}), tmp_path / "t.parquet")
    assert numbers_in(only_batch(sources.VideoTable(tmp_path / "t.parquet"))[0]) == [[1, 2], [9, 10]]


def test_videos_on_a_server_are_fetched_once(web, tmp_path):
    for at, name in enumerate("ab"):
        write_video(tmp_path / name / f"{name}.mp4", 2, first=9 * at)
    loader = gpufeed.DataLoader(Pipeline(sources.VideoFolder(web.publish()), output=RAW), 2, device="cpu", cache=True)
    assert [numbers_in(video) for _ in range(2) for video, _ in loader] == [[[0, 1], [9, 10]]] * 2
    assert len(web.fetched(".mp4")) == 2


@pytest.mark.parametrize("cache", [False, True, "disk"])
def test_bad_videos_are_named_and_on_error_applies(cache, tmp_path):
    data = write_video(tmp_path / "good.mp4", 4, muxing={"movflags": "faststart"}).read_bytes()
    start = data.index(b"mdat") + 4
    bad = {"empty": b"", "cut": data[:-9], "wiped": data[:start] + bytes(len(data) - start)}
    for name, content in bad.items():
        (tmp_path / f"{name}.mp4").write_bytes(content)
    rows = ["good,0,1", "empty,0,1", "cut,0,1", "wiped,0,1", "good,5,6", "good,0.1,0.05", *["good,0.04,1"] * 6]
    (path := tmp_path / "t.csv").write_text("\n".join(["file,start,end", *rows]))
    pipeline = Pipeline(sources.VideoTable(path), [T.UniformClip(2)], output=RAW)
    with pytest.raises(DataError, match=r"empty\.mp4: the file is empty.*on_error='skip'"):
        list(gpufeed.DataLoader(pipeline, 4, device="cpu", cache=cache))
    loader = gpufeed.DataLoader(pipeline, 4, device="cpu", cache=cache, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        assert numbers_in(torch.cat([video for (video,) in loader])) == [[0, 3], *[[1, 3]] * 6]
    causes = "is empty", "cut short", "damaged", "starts at 5 s, but the video ends at 0.16 s", "holds no time"
    found = sorted(loader.bad_samples, key=lambda sample: sample.index)
    assert [(sample.index, cause in str(sample)) for sample, cause in zip(found, causes, strict=True)] == [
        (index, True) for index in range(1, 6)
    ]


def test_a_clip_that_would_take_too_much_memory_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"a\.mp4: 1,000 frames of 600×600 pixels are above the limit of 250,000,000"):
        only_batch(
            sources.VideoFolder([write_video(tmp_path / "a.mp4", 2)]), [T.UniformClip(1000), T.Resize((600, 600))]
        )


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match=r"pip install av.*\.\[video\]"):
        Pipeline(sources.VideoFolder([tmp_path / "a.mp4"]))
