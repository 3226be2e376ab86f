"""`init`, `check`, `preview` and `bench` on videos."""

import av
import numpy as np
import pytest
import torch

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench.baselines.choice import usable_baselines
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.preview.drawing import CELL
from tests.support.commands import run, write_pipeline
from tests.support.videos import copy_packets, numbers_of, write_video

NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.2])


def test_init_takes_a_tables_times_as_its_stretches_and_not_as_a_target(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{write_video(tmp_path / 'data' / name / f'{name}.mp4', 6).name},{name},0.04,0.12" for name in "ab"]
    (tmp_path / "data/t.csv").write_text("\n".join(["file,label,start_time,end", *(f"{row[0]}/{row}" for row in rows)]))
    result = run("init", "data", "--json").json
    assert (result["type"], [one for one in result["left_out"] if "column" in one["what"]]) == ("video_table", [])
    source = gpufeed.load("pipeline.yaml").dataset.source
    assert (source.start, source.end, source.target) == ("start_time", "end", "label")


def test_check_finds_damage_that_few_clips_reach_and_copies_in_another_split(tmp_path):
    good, bad = write_video(tmp_path / "train/a/good.mp4", 10), write_video(tmp_path / "train/a/bad.mp4", 30)
    write_video(tmp_path / "train/b/other.mp4", 15, first=9)
    with av.open(bad) as container:
        late = [packet for packet in container.demux(video=0) if packet.size][25]
    data = bad.read_bytes()
    bad.write_bytes(data[: late.pos] + bytes(late.size) + data[late.pos + late.size :])
    (tmp_path / "val/a").mkdir(parents=True)
    copy_packets(good, tmp_path / "val/a/copy.mkv", list)
    source, splits = {"type": "video_folder", "root": "train"}, {"val": {"source": {"root": "val"}}}
    file = write_pipeline(tmp_path, source, splits=splits, transforms=[{"center_clip": {"frames": 2}}])
    result = run("check", file, "--json")
    train, val = result.json["splits"].values()
    assert result.status == 1 and [one["message"].startswith(str(bad)) for one in train["findings"]] == [True]
    assert train["videos"] == {"shortest": 10, "median": 12, "longest": 15, "hours": pytest.approx(1 / 3600)}
    assert [one["kind"] for one in val["findings"]] == ["duplicate"]
    assert "videos: 1.00 s; in frames, shortest 10, median 12, longest 15" in run("check", file).out


def test_check_names_a_video_that_is_too_long_to_take_whole(tmp_path):
    write_video(tmp_path / "a" / "long.mp4", 30)
    steps = [{"resize": {"size": [3000, 3000]}}]
    result = run("check", write_pipeline(tmp_path, {"type": "video_folder", "root": "."}, transforms=steps))
    assert result.status == 1 and "long.mp4: 30 frames of 3000×3000 pixels are above the limit" in result.out


@pytest.mark.parametrize("has_views", [False, True])
def test_preview_shows_a_strip_of_the_video_above_one_of_each_clip(has_views, tmp_path):
    write_video(tmp_path / "a" / "a.mp4", 21)
    steps = [T.CenterClip(frames=6), T.Views([[], []]), NORMALIZE] if has_views else [T.CenterClip(frames=6), NORMALIZE]
    pipeline = Pipeline(sources.VideoFolder(tmp_path), steps, output={"fields": ["video", "length"]})
    sheet = np.array(gpufeed.preview(pipeline).image)
    tops = range(24, len(sheet) - 168, 168 + 24)
    strips = [[sheet[top + 8 :, left : left + CELL] for left in range(6, 6 * CELL, CELL + 6)] for top in tops]
    clips = [[7, 8, 9, 10, 11, 12]] * (2 if has_views else 1)
    assert [numbers_of(strip).tolist() for strip in strips] == [[0, 4, 8, 12, 16, 20], *clips]


def test_the_baseline_of_bench_makes_the_pipelines_batches(tmp_path):
    for number, count in enumerate((30, 3)):
        write_video(tmp_path / str(number) / "a.mp4", count, turn=(90,))
    steps, output = [T.CenterClip(frames=4, stride=2), T.Resize(32), NORMALIZE], {"fields": ["video", "length"]}
    pipeline, notes = Pipeline(sources.VideoFolder(tmp_path), steps, output=output), []
    (baseline,) = usable_baselines(pipeline, 2, torch.device("cpu"), notes)
    assert (baseline.name, notes) == ("DataLoader + PyAV", [])
    dataset, _ = stock_arguments(pipeline, None, baseline.library)
    theirs, ours = torch.utils.data.DataLoader(dataset, 2), gpufeed.DataLoader(pipeline, 2, device="cpu")
    torch.testing.assert_close(list(theirs), list(ours), atol=1.01 / 255 / 0.2, rtol=0)
