"""`audio_folder` and `audio_table`, streamed and cached."""

import pickle
import sys

import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Loading, Selection, sound
from gpufeed.io.sound.file import SoundFile
from gpufeed.memory.cache import SampleCache
from gpufeed.memory.holdings import Budget
from tests.support.pipelines import assert_same
from tests.support.sounds import FIELDS, decoded, epochs, sound_pipeline, soundfile, write_sound, write_sounds

STEPS = [T.RandomClip(0.4), T.RandomGain(), T.MelSpectrogram(n_mels=20), T.AmplitudeToDB(), T.TimeMasking(9)]
MIXED = [
    ("wav", 16000, 1),
    ("flac", 44100, 2),
    ("ogg", 22050, 1),
    ("mp3", 48000, 2),
    ("flac", 16000, 1),
    ("WAV", 8000, 1),
]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("sounds")
    return [
        write_sound(root / "ab"[number // 3] / f"{number}.{extension}", 0.25 * (number + 1), rate, channels, number)
        for number, (extension, rate, channels) in enumerate(MIXED)
    ]


@pytest.fixture
def root(paths):
    return paths[0].parents[1]


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that have been opened."""
    names, measure = [], SoundFile.measure
    monkeypatch.setattr(SoundFile, "measure", lambda self: (names.append(self.name), measure(self)))
    return names


def assert_whole_files(pipeline, paths, channels=1):
    [(audio, labels, lengths, _)] = epochs(pipeline, batch_size=len(paths))
    expected = [decoded(path, 16000, channels).T for path in paths]
    assert torch.equal(audio, torch.nn.utils.rnn.pad_sequence(expected, batch_first=True).mT)
    assert (audio.dtype, lengths.dtype) == (torch.float32, torch.int64)
    assert (lengths.tolist(), labels.tolist()) == (list(map(len, expected)), [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("channels", [1, 2])
def test_a_folder_of_mixed_files_is_soundfile_with_soxr(root, paths, channels):
    assert_whole_files(sound_pipeline(root, sample_rate=16000, channels=channels), paths, channels)


def test_a_table_names_files_and_its_own_length_column_is_not_the_field(root, paths, tmp_path):
    rows = [f"{path.relative_to(root)},{path.parent.name},7" for path in paths]
    (tmp_path / "t.csv").write_text("\n".join(["wav_path,kind,length", *rows]))
    source = sources.AudioTable(tmp_path / "t.csv", root, target="kind", sample_rate=16000)
    assert_whole_files(Pipeline(source, output=FIELDS), paths)


def test_the_hubs_parquet_holds_the_files(paths, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    table = pa.table({"file": ["/gone.flac"] * 6, "audio": cells, "kind": list("aaabbb"), "text": list("uvwxyz")})
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet", row_group_size=4)
    source = sources.AudioTable(tmp_path / "train.parquet", target="kind", sample_rate=16000)
    assert_whole_files(Pipeline(source, output=FIELDS), paths)
    assert epochs(Pipeline(source, output={"fields": ["audio", "text"]}))[0][1] == list("uvwx")


def test_a_bucket_gives_what_the_disk_does_and_is_read_once(s3, tmp_path):
    write_sounds(tmp_path / "sounds", [0.5, 0.2, 0.7], extension="flac")
    remote = sound_pipeline(f"{s3.publish()}/sounds", STEPS, sample_rate=8000, storage_options=s3.options)
    assert_same(epochs(remote, 2, cache=True), epochs(sound_pipeline(tmp_path / "sounds", STEPS, sample_rate=8000), 2))
    assert len(s3.fetched(".flac")) == 3


def test_a_clip_is_a_stretch_of_the_whole_and_a_short_file_ends_in_silence(root, paths):
    [(audio, _, lengths, _)] = epochs(sound_pipeline(root, [T.CenterClip(0.6)], sample_rate=16000), batch_size=6)
    for clip, length, path in zip(audio, lengths, paths, strict=True):
        whole = decoded(path, 16000)
        expected = whole[:, max(whole.shape[1] - 9600, 0) // 2 :][:, :9600]
        assert length == expected.shape[1]
        assert torch.equal(clip, torch.nn.functional.pad(expected, (0, 9600 - length)))


def test_without_a_rate_the_files_must_agree(root, tmp_path):
    with pytest.raises(DataError, match=r"44,100 Hz.*16,000.*`sample_rate`"):
        sound_pipeline(root)
    paths = write_sounds(tmp_path, [0.01] * 70, 8000)
    write_sound(paths[1], 0.01, 11025)  # not among those that are looked at first
    with pytest.raises(DataError, match=r"001\.wav has a rate of 11,025"):
        epochs(sound_pipeline(tmp_path), on_error="skip")


def test_another_split_must_have_the_rate_of_the_training_data(root):
    train = sound_pipeline(root, sample_rate=16000)
    with pytest.raises(ConfigError, match="`sample_rate` is 8000 here, but 16000"):
        Pipeline(sources.AudioFolder(root, sample_rate=8000), fit_on=train.fitted)


def test_an_image_folder_says_what_reads_sounds(root):
    with pytest.raises(DataError, match="`audio_folder`"):
        Pipeline(sources.ImageFolder(root))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_U8", "ULAW", "ALAW", "PCM_24", "FLOAT"])
def test_the_cache_rounds_nothing(tmp_path, subtype):
    path = write_sound(tmp_path / "a.wav")
    soundfile.write(path, torch.linspace(-1, 1, 999).numpy(), 16000, subtype)
    *_, (audio,) = epochs(sound_pipeline(tmp_path, output=None), 4, cache=True)
    assert torch.equal(audio[0], decoded(path))


def test_a_missing_library_is_named(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(ConfigError, match=r"soxr.*\.\[audio\]"):
        sound_pipeline(root)


@pytest.mark.parametrize("cache", [False, True])
def test_on_error_covers_bad_files(tmp_path, cache):
    paths = write_sounds(tmp_path, [0.5] * 8)
    paths[0].write_bytes(b"")
    paths[5].write_bytes(paths[5].read_bytes()[:5000])
    pipeline = sound_pipeline(tmp_path, STEPS)
    with pytest.raises(DataError, match=r"000\.wav: the file is empty"):
        epochs(pipeline, cache=cache)
    assert_same(skipped := epochs(pipeline, 2, cache=cache, on_error="skip"), epochs(pipeline, 2, on_error="skip"))
    assert torch.cat([batch[-1] for batch in skipped]).tolist() == [1, 2, 3, 4, 6, 7] * 2


def test_a_whole_file_past_the_limit_is_refused_and_a_clip_of_it_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sound, "MAX_VALUES", 8000)
    write_sounds(tmp_path, [1])
    with pytest.raises(DataError, match=r"000\.wav: .*above the limit.*random_clip"):
        epochs(sound_pipeline(tmp_path))
    assert epochs(sound_pipeline(tmp_path, [T.RandomClip(0.1)]), cache=True)[0][0].shape == (1, 1, 1600)


@pytest.mark.parametrize("steps", [STEPS, STEPS[1:]], ids=["clips", "whole"])
@pytest.mark.parametrize(
    "arguments",
    [{"cache": True}, {"cache": "disk"}, {"cache": True, "memory_budget": 150_000}, {"cache": True, "device": "cpu:0"}],
    ids=str,
)
def test_cached_passes_have_the_bits_of_streamed_ones(root, steps, arguments):
    streamed, cached = (sound_pipeline(root, steps, sample_rate=16000, channels=2) for _ in range(2))
    assert_same(epochs(cached, 3, shuffle=True, **arguments), epochs(streamed, 3, shuffle=True))


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_a_batch_comes_in_pieces_from_the_cache_and_the_files_together(root, device):
    column = sound_pipeline(root, sample_rate=16000)._recipe.columns["audio"]
    workspace = Workspace(torch.device(device), piece_bytes=1)
    loading = Loading(workspace, cache=SampleCache(6, 6, workspace.device, Budget(2**24), None))
    column.load_waves(Selection.of([4, 1]), loading, None)
    everything = Selection.of(range(6))
    assert torch.equal(
        column.load_waves(everything, loading, None)[0], column.load_waves(everything, Loading(), None)[0]
    )


def test_later_epochs_and_later_runs_draw_new_clips_and_open_no_file(root, opened):
    with gpufeed.DataLoader(sound_pipeline(root, STEPS[:1], sample_rate=16000), 6, cache=True) as loader:
        first, second = list(loader), list(loader)
    assert len(opened) == 6 and not torch.equal(first[0][0], second[0][0])
    runs = [epochs(sound_pipeline(root, STEPS, sample_rate=rate), cache="disk") for rate in (16000, 16000, 8000)]
    assert len(opened) == 18
    assert_same(*runs[:2])


def test_explain_gives_the_size_of_the_cache_beforehand(tmp_path):
    write_sounds(tmp_path, [4.5] * 8)
    for rate, size in (16000, "1.1 MiB"), (32000, "4.4 MiB"):  # 16 bits are kept where they lose nothing
        pipeline = sound_pipeline(tmp_path, STEPS, sample_rate=rate)
        with gpufeed.DataLoader(pipeline, 4, cache=True) as loader:
            text = str(plan := loader.explain())
            shape = list(next(iter(loader))[0].shape)
        assert "0.01 hours" in text and f"about {size} decoded" in text and f"float32 {shape}" in text
        assert (plan.accelerated, plan.draws) == (("decode", "transforms", "cache"), "gpufeed")


@pytest.mark.parametrize("cache", [False, True])
def test_a_resumed_pass_goes_on_with_the_same_batches(root, cache):
    pipeline, arguments = sound_pipeline(root, [*STEPS, T.MixUp()], sample_rate=16000), {"shuffle": True, "seed": 1}
    with gpufeed.DataLoader(pipeline, 2, **arguments) as first:
        next(batches := iter(first))
        with gpufeed.DataLoader(pickle.loads(pickle.dumps(pipeline)), 2, cache=cache, **arguments) as second:
            second.load_state_dict(first.state_dict())
            assert_same(second, batches)


def test_subsets_and_joined_pipelines_keep_their_own_steps(paths):
    def part(own, seconds):
        return Pipeline(
            sources.AudioFolder(own, labels=[0] * 3, sample_rate=8000), [T.CenterClip(seconds)], output=FIELDS
        )

    for second in (0.1, 0.2):
        joined = data.ConcatDataset([part(paths[:3], 0.1), data.Subset(part(paths[3:], second), [2, 0])])
        found = [batch[0][0] for batch in epochs(joined, batch_size=1)]
        assert_same([found], [[joined[index][0] for index in range(5)]])
        assert (gpufeed.DataLoader(joined).explain().engine == "workers") == (second == 0.2)
