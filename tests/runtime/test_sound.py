"""The steps on sound, against torchaudio's on each sample alone."""

import pytest
import torch
from torch.utils import data

from gpufeed import ConfigError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.runtime.batch import BatchMaker
from tests.backends.test_launches import Launches
from tests.support.distributions import assert_distributed_alike
from tests.support.pipelines import assert_same
from tests.support.sounds import FIELDS, decoded, epochs, sound_pipeline, write_sounds

SECONDS = [0.31, 0.1, 0.5, 0.2503]
MEL = T.MelSpectrogram(n_mels=24)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("torchaudio.transforms")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_sounds(tmp_path_factory.mktemp("sounds"), SECONDS, channels=2)


def batch(paths, steps, output=FIELDS, **arguments):
    labels = [number % 3 for number in range(len(paths))]
    pipeline = Pipeline(sources.AudioFolder(paths, labels=labels, channels=2), steps, output=output)
    return epochs(pipeline, batch_size=len(paths), **arguments)[0]


def assert_each_as_alone(paths, steps, reference, **tolerance):
    audio, _, lengths, _ = batch(paths, steps)
    for found, length, path in zip(audio, lengths, paths, strict=True):
        torch.testing.assert_close(found[..., :length], reference(decoded(path, channels=2)), **tolerance)
        assert not found[..., length:].any()


@pytest.mark.filterwarnings("ignore:.*(mel filterbank|hold no frequency)")
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"n_fft": 512, "win_length": 401, "hop_length": 160, "n_mels": 80, "f_min": 20, "f_max": 7600},
        {"n_fft": 255, "power": 1, "norm": "slaney", "mel_scale": "slaney", "n_mels": 40, "f_min": 1200},
        {"center": False, "normalized": True, "pad": 7},
        {"normalized": "frame_length", "pad": 50, "window_fn": torch.hamming_window, "wkwargs": {"periodic": False}},
        *({"pad_mode": mode, "mel_scale": "slaney"} for mode in ("constant", "replicate", "circular")),
    ],
    ids=" ".join,
)
def test_a_mel_spectrogram_is_torchaudios(paths, theirs, arguments):
    assert_each_as_alone(
        paths, [T.MelSpectrogram(**arguments)], theirs.MelSpectrogram(**arguments), rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("arguments", [{}, {"top_db": 20}, {"stype": "magnitude", "top_db": 50}], ids=str)
def test_decibels_and_normalize_are_theirs(paths, theirs, arguments):
    mean, std = torch.tensor([[-4.0, 1.0], [2.0, 5.0]])
    steps = [MEL, T.AmplitudeToDB(**arguments), T.Normalize(mean, std)]
    both = torch.nn.Sequential(theirs.MelSpectrogram(n_mels=24), theirs.AmplitudeToDB(**arguments))
    assert_each_as_alone(
        paths, steps, lambda x: (both(x) - mean[:, None, None]) / std[:, None, None], rtol=0, atol=1e-3
    )


def test_a_clips_silence_goes_through_the_steps_and_length_counts_the_files_frames(paths, theirs):
    mel = theirs.MelSpectrogram(n_mels=24)
    audio, _, lengths, _ = batch(paths, [T.CenterClip(0.3), MEL, T.AmplitudeToDB()])
    clips, _, samples, _ = batch(paths, [T.CenterClip(0.3)])
    torch.testing.assert_close(audio, theirs.AmplitudeToDB()(mel(clips)), rtol=0, atol=1e-3)
    assert lengths.tolist() == [mel(torch.zeros(count)).shape[-1] for count in samples]


@pytest.mark.parametrize(("center", "frames"), [(True, 1), (False, 0)])
def test_a_sound_may_be_shorter_than_a_frame(tmp_path, center, frames):
    audio, _, lengths, _ = batch(
        write_sounds(tmp_path, [1 / 16000, 0.005]), [T.MelSpectrogram(n_mels=9, center=center)]
    )
    assert audio.isfinite().all() and lengths.tolist() == [frames] * 2


def test_no_sample_depends_on_its_neighbours(paths):
    steps = [
        *(T.RandomApply([T.RandomGain()], 0.9), T.GaussianNoise(), T.Normalize(0.3, 2), MEL, T.GaussianNoise()),
        *(
            T.AmplitudeToDB(top_db=15),
            T.FrequencyMasking(9),
            T.RandomChoice([T.TimeMasking(9), T.TimeMasking(50, p=0.5)]),
        ),
    ]
    (alone, _, [length], _), (among, *_) = batch(paths[:1], steps), batch(paths, steps)
    torch.testing.assert_close(among[:1, ..., :length], alone)


def test_gain_is_drawn_for_each_sample_and_random_apply_leaves_the_others(paths):
    plain, *_ = batch(paths[1:2], [])
    audio, *_ = batch(paths[1:2] * 300, [T.RandomApply([T.RandomGain((3, 9))], 0.7)])
    decibels = 20 * (audio.norm(dim=(1, 2)) / plain.norm()).log10()
    torch.testing.assert_close(audio, plain * 10 ** (decibels[:, None, None] / 20))
    drawn = torch.rand(2, 3000, generator=torch.Generator().manual_seed(0))
    assert_distributed_alike(decibels.round(decimals=3).numpy(), ((3 + 6 * drawn[0]) * (drawn[1] < 0.7)).numpy())


def test_noise_is_normal_stays_within_full_scale_and_spares_the_padding(paths):
    clip = T.CenterClip(0.4)
    (plain, _, lengths, _), (noisy, *_) = batch(paths, [clip]), batch(paths, [T.GaussianNoise(0.01, 0.02), clip])
    added = noisy - plain
    normal = torch.randn(6400, generator=torch.Generator().manual_seed(0)) * 0.02 + 0.01
    assert_distributed_alike(added[2, 0].numpy(), normal.numpy())
    assert torch.corrcoef(added[:, :, :1600].flatten(0, 1)).triu(1).abs().max() < 0.1
    assert not any(one[:, length:].any() for one, length in zip(noisy, lengths, strict=True))
    assert batch(paths, [T.GaussianNoise(sigma=1)])[0].abs().max() == 1
    assert batch(paths, [T.GaussianNoise(sigma=1, clip=False)])[0].abs().max() > 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("FrequencyMasking", (10,)),
        ("TimeMasking", (6, True)),
        ("TimeMasking", (15,)),
        ("TimeMasking", (15, False, 0.5)),
    ],
)
def test_masks_are_distributed_as_torchaudios_within_each_length(paths, theirs, name, arguments):
    plain, ours = (
        batch(paths[1:2], [MEL])[0][0],
        batch([*paths[1:2] * 250, paths[2]], [MEL, getattr(T, name)(*arguments)]),
    )
    ours = ours[0][:-1, ..., : plain.shape[-1]]
    torch.manual_seed(0)
    expected = torch.stack([getattr(theirs, name)(*arguments)(plain) for _ in range(250)])
    torch.testing.assert_close(ours, plain * (ours != 0))
    masks = [(one == 0).all(dim=3 if name == "FrequencyMasking" else 2).float() for one in (ours, expected)]
    for measure in (lambda mask: mask[:, 0].sum(dim=1), lambda mask: mask[:, 0].argmax(dim=1)):
        assert_distributed_alike(*(measure(mask).numpy() for mask in masks))
    assert len({torch.equal(mask[:, 0], mask[:, 1]) for mask in masks}) == 1


def test_mixup_blends_sounds_and_labels_alike_and_the_longer_length_holds(paths):
    plain, classes, lengths, _ = batch(paths, [])
    audio, labels, mixed_lengths, _ = batch(paths, [T.MixUp()])
    share, one_hot = labels[1, 1], torch.nn.functional.one_hot(classes).float()
    assert 0 < share < 1
    torch.testing.assert_close(audio, share * plain + (1 - share) * plain.roll(1, 0))
    torch.testing.assert_close(labels, share * one_hot + (1 - share) * one_hot.roll(1, 0))
    assert torch.equal(mixed_lengths, torch.maximum(lengths, lengths.roll(1)))
    assert torch.equal(batch(paths, [T.RandomApply([T.MixUp()], 0)])[1], one_hot)


def test_mixup_never_takes_padding_for_decibels(paths):
    plain, _, lengths, _ = batch(paths, [MEL, T.AmplitudeToDB()])
    mixed, *_ = batch(paths, [MEL, T.AmplitudeToDB(), T.MixUp()])
    assert torch.equal(mixed[2, ..., lengths[1] :], plain[2, ..., lengths[1] :])


def test_the_stock_loader_gives_the_same_batches_with_the_pipelines_collate(paths):
    output = FIELDS | {"dtype": "float16"}
    pipeline = sound_pipeline(paths[0].parents[1], [MEL, T.AmplitudeToDB()], output)
    torch.testing.assert_close(list(data.DataLoader(pipeline, 4, collate_fn=pipeline.collate)), epochs(pipeline))
    assert pipeline[1][0].shape == (1, 24, 9)
    pipeline.transforms = [T.MixUp()]
    audio, labels, lengths, _ = pipeline.collate([pipeline[0], pipeline[2]])
    assert (audio.dtype, labels.shape, lengths.tolist()) == (torch.float16, (2, 2), [8000, 8000])


def test_length_needs_no_audio_field_and_on_batch_comes_last(paths):
    found = batch(paths, [T.CenterClip(0.2), T.OnBatch(lambda one: one[::-1])], {"fields": ["label", "length"]})
    assert_same([found], [[torch.tensor([3200, 1600, 3200, 3200]), torch.tensor([0, 1, 2, 0])]])


def test_launches_grow_with_neither_the_batch_nor_the_clip(paths, monkeypatch):
    counts, stages = [], BatchMaker.stages

    def counted(self, *arguments):
        with Launches() as launches:
            batches = stages(self, *arguments)
        counts.append(launches.count)
        return batches

    monkeypatch.setattr(BatchMaker, "stages", counted)
    cached = []
    for size, seconds in (4, 0.2), (64, 0.2), (64, 0.45):
        steps = [T.RandomClip(seconds), T.RandomGain(), T.GaussianNoise(), MEL, T.AmplitudeToDB(top_db=80)]
        steps += [T.FrequencyMasking(5), T.TimeMasking(5), T.Normalize(1, 2), T.MixUp()]
        pipeline = Pipeline(sources.AudioFolder(paths * (size // 4), labels=[0, 1] * (size // 2)), steps, output=FIELDS)
        epochs(pipeline, 3, size, cache=True, device="meta", memory_budget=2**24)
        cached.append(min(counts))
        counts.clear()
    assert len(set(cached)) == 1 and 0 < cached[0] < 100


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([T.Resize(8)], "resize does not apply to sound"),
        ([T.CutMix()], "cutmix does not apply"),
        ([T.UniformClip(4)], "uniform_clip does not apply"),
        ([T.RandomClip(frames=4)], "give `seconds`"),
        ([MEL, T.RandomClip(1)], "random_clip cannot follow mel_spectrogram"),
        ([T.CenterClip(1), T.RandomClip(1)], "cannot follow center_clip"),
        ([MEL, T.RandomGain()], "random_gain cannot follow"),
        ([T.TimeMasking(4)], "needs a spectrogram"),
        ([T.RandomApply([MEL])], "cannot hold mel_spectrogram"),
        ([T.MelSpectrogram(8000)], "is 8000, but the sound has 16000"),
        ([T.MelSpectrogram(f_min=9000)], "`f_min` must be below"),
        ([T.MelSpectrogram(wkwargs={"size": 1})], "refuses `wkwargs`"),
        ([T.Normalize([1, 2], [1, 2])], "one for each of `channels`"),
        ([T.MixUp(num_classes=1)], "at least 2"),
    ],
)
def test_steps_that_cannot_work_are_refused_with_their_place(paths, steps, message):
    with pytest.raises(ConfigError, match=message) as caught:
        sound_pipeline(paths[0].parents[1], steps)
    assert caught.value.key[:2] == ("transforms", len(steps) - 1)


def test_an_image_takes_no_step_for_sound():
    with pytest.raises(ConfigError, match="mel_spectrogram needs sound"):
        Pipeline(sources.ImageFolder(["a.png"]), [MEL])
