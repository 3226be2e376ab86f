"""Log-mel spectrograms of 4 s of 15 s files at batch 32, the padding of `by_length`, and the memory that an hour takes.

The baselines need torchaudio: `pip install --no-deps torchaudio`.
"""

from __future__ import annotations

import collections
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from footprint import MB, apart, watching
from harness import Row, Run, into_page_cache, main, ratio

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench.contenders import ours, stock

BATCH, SECONDS, CLIP_S, STORED_RATE, RATE = 32, 15, 4, 44100, 16000
MEL = {"n_fft": 400, "hop_length": 160, "n_mels": 80}
STEPS = [T.RandomClip(CLIP_S), T.MelSpectrogram(**MEL), T.AmplitudeToDB()]


def write_sound(path: Path, seconds: int, rate: int, seed: int = 0) -> None:
    """Mono: a note with overtones for each second, in faint noise."""
    rng, times = np.random.default_rng(seed), np.arange(rate) / rate
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for hertz in rng.uniform(100, 400, seconds):
            note = sum(np.sin(2 * np.pi * hertz * number * times) / number for number in range(1, 6))
            file.write(0.2 * note * np.exp(-3 * times) + rng.normal(0, 0.005, rate))


def write_sounds(root: Path, count: int, extension: str) -> None:
    (root / "a").mkdir()
    paths = [root / "a" / f"{number:03}.{extension}" for number in range(count)]
    for number, path in enumerate(paths):
        if number < 4:
            write_sound(path, SECONDS, STORED_RATE, number)
        else:
            shutil.copy(paths[number % 4], path)


class LogMels(torch.utils.data.Dataset):
    """With `seeks` it decodes only the clip, whose edges then differ from those of a whole decode."""

    def __init__(self, paths: list[Path], seeks: bool) -> None:
        from torchaudio import transforms

        self.paths, self.seeks = paths, seeks
        self.steps = torch.nn.Sequential(transforms.MelSpectrogram(RATE, **MEL), transforms.AmplitudeToDB())

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with soundfile.SoundFile(self.paths[index]) as file:
            if self.seeks:
                file.seek(int(torch.randint(file.frames - CLIP_S * file.samplerate + 1, ())))
            samples = file.read(CLIP_S * file.samplerate if self.seeks else -1, "float32")
            samples = soxr.resample(samples, file.samplerate, RATE)
        start = int(torch.randint(len(samples) - CLIP_S * RATE + 1, ()))
        return self.steps(torch.from_numpy(samples)[None, start : start + CLIP_S * RATE]), 0


def speed(run: Run) -> Iterator[Row]:
    count, whole, seeking = run.size(64, 4), "DataLoader + torchaudio", "DataLoader + torchaudio, seeking"
    for extension, kind in ("ogg", "Ogg"), ("flac", "FLAC"):
        root = run.kept(f"{extension}-{count}", functools.partial(write_sounds, count=count, extension=extension))
        into_page_cache(root)
        paths, order = sorted(root.glob("a/*")), {"sampler": list(range(count)) * 6}
        contenders = stock(whole, LogMels(paths, False), run.device, BATCH, **order)
        contenders += stock(seeking, LogMels(paths, True), run.device, BATCH, **order)
        for name, cache in ("streamed", False), ("cached", True):
            pipeline = Pipeline(sources.AudioFolder(root, sample_rate=RATE), STEPS)
            contenders.append(ours(name, pipeline, run.device, BATCH, cache=cache, **order))
        results, work = run.race(contenders), f"4 s of 15 s {kind} files, resampled, as a log-mel spectrogram"
        yield ratio(work, results, "streamed", whole, 1.1)
        yield ratio(work, results, "cached", whole, 4)
        yield from (ratio(work, results, name, seeking) for name in ("streamed", "cached"))


def write_lengths(root: Path, count: int) -> None:
    for number, seconds in enumerate(np.random.default_rng(0).uniform(1, 20, count)):
        soundfile.write(root / f"{number}.wav", np.zeros(round(seconds * 100)), 100)


def padding(run: Run) -> Iterator[Row]:
    count = run.size(2000, 64)
    root = run.kept(f"lengths-{count}", functools.partial(write_lengths, count=count))
    pipeline = Pipeline(sources.AudioFolder(root), output={"fields": ["length"]})

    def share(**order: object) -> float:
        with gpufeed.DataLoader(pipeline, BATCH, seed=0, device="cpu", **order) as loader:
            batches = [lengths for (lengths,) in loader]
        return 1 - float(sum(one.sum() for one in batches) / sum(one.max() * len(one) for one in batches))

    found, shuffled = share(sampler="by_length"), share(shuffle=True)
    cells = "by_length", f"shuffled: {shuffled:.1%}", f"{found:.1%}"
    yield Row(f"padding, {count:,} sounds of 1 to 20 s", *cells, "< 10%", found < 0.1)


def write_long(root: Path, minutes: int, extension: str) -> None:
    write_sound(root / f"long.{extension}", 60 * minutes, 8000)


def peak_for(path: Path, warm_up: Path, arguments: dict) -> int:
    """The most that memory grows in four batches."""

    def batches(path: Path) -> None:
        pipeline = Pipeline(sources.AudioFolder([path], sample_rate=RATE), STEPS)
        with gpufeed.DataLoader(pipeline, 2, sampler=[0] * 8, device="cpu", **arguments) as loader:
            collections.deque(loader, maxlen=0)

    batches(warm_up)
    with watching() as seen:
        batches(path)
    return max(seen)


def memory(run: Run) -> Iterator[Row]:
    """The hour does not fit the cache's budget."""
    cached = {"cache": True, "memory_budget": "100MB"}
    for extension, name, arguments in ("flac", "FLAC", {}), ("mp3", "MP3", {}), ("flac", "FLAC, 100 MB cache", cached):
        write = functools.partial(write_long, extension=extension)
        minute, hour = (
            run.kept(f"{extension}-of-{minutes}", functools.partial(write, minutes=minutes)) / f"long.{extension}"
            for minutes in (1, run.size(60))
        )
        short, long = (apart(peak_for, path, minute, arguments) for path in (minute, hour))
        cells = f"an hour: {long / MB:+.0f} MB", f"a minute: {short / MB:+.0f} MB", f"{(long - short) / MB:+.0f} MB"
        yield Row(f"peak memory, {name}", *cells, "flat (< 50 MB)", long - short < 50 * MB)


if __name__ == "__main__":
    main(__doc__, speed, padding, memory)
