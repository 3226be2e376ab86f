"""Sound files, and what soundfile and soxr make of them."""

import numpy as np
import pytest
import torch

import gpufeed

soundfile, soxr = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
FIELDS = {"fields": ["audio", "label", "length", "index"]}


def write_sound(path, seconds=0.5, rate=16000, channels=1, seed=0, **options):
    """A tone in noise. libsndfile's Vorbis encoder overflows its stack on a long block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = round(seconds * rate)
    tone = np.sin(np.arange(count) * (0.05 + 0.01 * seed))[:, None]
    samples = 0.4 * tone + np.random.default_rng(seed).uniform(-0.2, 0.2, (count, channels))
    with soundfile.SoundFile(path, "w", rate, channels, **options) as file:
        for start in range(0, count, 2**14):
            file.write(samples[start : start + 2**14])
    return path


def write_sounds(root, seconds, rate=16000, channels=1, extension="wav"):
    """The paths in the source's order. The first half is of one class, and the second of another."""
    return [
        write_sound(root / "ab"[2 * number >= len(seconds)] / f"{number:03}.{extension}", one, rate, channels, number)
        for number, one in enumerate(seconds)
    ]


def decoded(path, rate=None, channels=1):
    """The whole file as (C, T)."""
    samples, own = soundfile.read(path, dtype="float32", always_2d=True)
    if samples.shape[1] != channels:
        samples = samples.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    return torch.from_numpy((samples if rate in (None, own) else soxr.resample(samples, own, rate)).T.copy())


def sound_pipeline(root, transforms=(), output=FIELDS, **settings):
    return gpufeed.Pipeline(gpufeed.sources.AudioFolder(root, **settings), transforms, output=output)


def epochs(pipeline, count=1, batch_size=4, **arguments):
    """The batches of some passes, in one list."""
    with gpufeed.DataLoader(pipeline, batch_size, **{"seed": 3} | arguments) as loader:
        return [batch for _ in range(count) for batch in loader]
