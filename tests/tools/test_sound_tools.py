"""`init`, `check`, `preview` and the baseline of `bench`, on sound."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import gpufeed
from gpufeed import transforms as T
from gpufeed.tools.bench.baselines.choice import usable_baselines
from gpufeed.tools.bench.baselines.dataset import stock_arguments
from gpufeed.tools.bench.baselines.with_torchaudio import WithTorchaudio
from tests.support.commands import run, write, write_pipeline
from tests.support.sounds import epochs, sound_pipeline, soundfile, write_sound, write_sounds
from tests.support.videos import write_video

LOG_MEL = [T.MelSpectrogram(n_mels=20), T.AmplitudeToDB(top_db=60)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def initialised(kind, *arguments):
    """What `init` says, and the first batch of its pipeline."""
    result = run("init", *arguments, "--json")
    assert (result.status, result.json["type"]) == (0, kind), result.err
    with gpufeed.load("pipeline.yaml", device="cpu", batch_size=2) as loader:
        return result.json, next(iter(loader))


def test_init_finds_class_folders_of_mixed_rates_and_fits_the_clip_to_them(tmp_path):
    write_sounds(tmp_path / "data/train", [0.5] * 6, 22050, extension="flac")
    write_sounds(tmp_path / "data/val", [0.5] * 2, 8000)
    Image.new("RGB", (8, 8)).save(tmp_path / "data/cover.png")
    found, (audio, _) = initialised("audio_folder", "data")
    assert found["samples"] == {"train": 6, "val": 2} and audio.shape == (2, 1, 64, 51)
    assert not any(one["serious"] for one in found["left_out"])


@pytest.mark.parametrize("data", ["data", "data/meta/labels.csv"])
def test_init_finds_the_table_that_names_the_sounds(tmp_path, data):
    names = [write_sound(tmp_path / f"data/audio/{number}x.ogg", 0.1).name for number in range(20)]
    write(tmp_path / "data/meta/labels.csv", "clip,label\n" + "".join(f"{n},{'xy'[len(n) % 2]}\n" for n in names))
    assert sum(initialised("audio_table", data)[0]["samples"].values()) == 20


def test_init_finds_the_sounds_inside_parquet(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    cell = {"bytes": write_sound(tmp_path / "a.flac", 0.1).read_bytes(), "path": "a.flac"}
    pyarrow.parquet.write_table(pa.table({"recording": [cell] * 20, "label": ["x", "y"] * 10}), "train.parquet")
    assert initialised("audio_table", "train.parquet")[1][0].shape == (2, 1, 64, 11)


@pytest.mark.parametrize("inside", [False, True])
def test_init_gives_speech_whole_with_its_transcription(tmp_path, inside):
    files = [write_sound(tmp_path / f"data/{number}.flac", 0.1 + number / 50) for number in range(20)]
    said = [f"call number {number}" for number in range(20)]
    cells = [{"bytes": file.read_bytes(), "path": file.name} if inside else file.name for file in files]
    frame = pd.DataFrame({"audio": cells, "transcription": said, "speaker_id": [1, 2] * 10})
    frame.to_parquet(tmp_path / "data/train.parquet")
    _, (audio, length, texts) = initialised("audio_table", "data/train.parquet")
    assert length.tolist() == [11 + 2 * said.index(text) for text in texts] and audio.shape[-1] == length.max()


@pytest.mark.parametrize("column", ["file", "take"])
def test_init_does_not_take_labels_for_the_names_of_other_files(tmp_path, column):
    pytest.importorskip("av")
    (tmp_path / "data/videos").mkdir(parents=True)
    write_video(tmp_path / "one.mp4")
    write_sound(tmp_path / "data/sounds/x.wav", 0.1)
    for number in range(6):
        shutil.copy(tmp_path / "one.mp4", tmp_path / f"data/videos/{number}v.mp4")
    write(tmp_path / "data/a.csv", f"label,{column}\n" + "".join(f"{'xy'[n % 2]},{n}v.mp4\n" for n in range(6)))
    assert run("init", "data/a.csv", "--json").json["type"] == "video_table"


def test_init_finds_videos_in_the_same_ways(tmp_path):
    pytest.importorskip("av")
    write_video(tmp_path / "one.mp4")
    names = [f"{kind}/{number}.mp4" for kind in "ab" for number in range(2)]
    for name in names:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("one.mp4", tmp_path / "data" / name)
    assert initialised("video_folder", "data")[1][0].shape == (2, 16, 3, 224, 224)
    write(tmp_path / "data/labels.csv", "clip,label\n" + "".join(f"{name},{name[0]}\n" for name in names))
    (tmp_path / "pipeline.yaml").unlink()
    assert initialised("video_table", "data")[1][0].shape == (2, 16, 3, 224, 224)


def test_check_reads_every_file_to_its_end(tmp_path):
    paths = write_sounds(tmp_path / "train", [0.05] * 69 + [9], extension="flac")
    write_sound(paths[1], 0.05, 8000)
    damaged = bytearray(paths[-1].read_bytes())
    damaged[50_000:60_000] = bytes(10_000)
    paths[-1].write_bytes(damaged)
    (tmp_path / "val/a").mkdir(parents=True)
    shutil.copy(paths[2], tmp_path / "val/a/copy.flac")
    splits = {"train": {}, "val": {"source": {"root": "val"}}}
    file = write_pipeline(
        tmp_path, {"type": "audio_folder", "root": "train"}, loader={"on_error": "skip"}, splits=splits
    )
    result = run("check", file, "--json")
    train, val = result.json["splits"].values()
    found = {(one["kind"], one["index"], one["fatal"]) for one in train["findings"] + val["findings"]}
    assert result.status == 1 and found == {("rate", 1, True), ("unreadable", 69, False), ("duplicate", 0, False)}
    assert (train["sounds"]["rates"], train["sounds"]["median"]) == ([8000, 16000], 0.05)
    assert "at 8000, 16000 Hz; shortest 0.05 s" in run("check", file).out


@pytest.mark.parametrize("steps", [[], [T.RandomClip(0.4), *LOG_MEL, T.MixUp()], [T.MelSpectrogram(n_mels=20)]])
def test_a_preview_shows_a_high_note_above_a_low_one(tmp_path, steps):
    peaks = []
    for hertz in (300, 5000):
        path = write_sound(tmp_path / f"{hertz}/a/a.wav")
        soundfile.write(path, np.sin(np.arange(8000) * 2 * np.pi * hertz / 16000) / 2, 16000)
        shown = gpufeed.preview(sound_pipeline(path.parents[1], steps, None))
        assert shown.indices == [0]
        green = np.array(shown.image)[24:120, :, 1]
        peaks.append([green[:, column].argmax() for column in (100, 330)])
    assert (np.array(peaks[1]) + 40 < peaks[0]).all()


def test_the_preview_command_writes_a_picture(tmp_path):
    write_sounds(tmp_path / "data", [0.2, 0.3])
    file = write_pipeline(tmp_path, {"type": "audio_folder", "root": "data"}, transforms=["random_gain"])
    assert run("preview", file).status == 0 and Image.open("preview.png").width > 5 * 224


@pytest.mark.parametrize("clip", [[], [T.CenterClip(0.3)]])
def test_the_baseline_does_the_same_work(tmp_path, clip):
    pytest.importorskip("torchaudio")
    write_sounds(tmp_path, [0.2, 0.5, 0.4, 0.3], 22050, 2)
    pipeline = sound_pipeline(tmp_path, [*clip, *LOG_MEL, T.Normalize(1, 2)], sample_rate=16000)
    dataset, arguments = stock_arguments(pipeline, None, WithTorchaudio)
    torch.testing.assert_close(epochs(pipeline), [arguments["collate_fn"](list(dataset))], rtol=0, atol=1e-3)
    optional = T.RandomChoice([T.RandomGain(), T.RandomApply([T.GaussianNoise()])], [1, 2])
    pipeline.transforms, notes = [*clip, optional, *LOG_MEL, T.TimeMasking(3), T.FrequencyMasking(3), T.MixUp()], []
    assert [one.name for one in usable_baselines(pipeline, 4, torch.device("cpu"), notes)] == [
        "DataLoader + torchaudio"
    ]
