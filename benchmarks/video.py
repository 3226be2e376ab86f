"""Clips of 16 frames at stride 2 from 480p H.264, at batch 4, and the memory that an hour of video takes.

TorchCodec takes part if it can be imported. It needs FFmpeg's shared libraries.
`speed` takes a few minutes on two cores.
"""

from __future__ import annotations

import collections
import functools
import shutil
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from footprint import MB, apart, watching
from harness import Row, Run, into_page_cache, main, ratio
from PIL import Image
from torchvision.transforms import v2

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.baselines.with_pyav import read_clip
from gpufeed.tools.bench.contenders import ours, stock, worker_counts

BATCH, FRAMES, STRIDE, RATE = 4, 16, 2, 30
HEIGHT, WIDTH, SECONDS = 480, 854, 5
MEAN, STD = [0.45] * 3, [0.225] * 3
STEPS = [T.RandomClip(frames=FRAMES, stride=STRIDE), T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
STEPS += [T.Normalize(MEAN, STD)]


def write_videos(root: Path, count: int) -> None:
    """A camera pans over a scene while a patch crosses it. x264 keeps its default groups and B-frames."""
    (photo,) = generated.write_photos(root / ".scene", 1, [(1800, 1200)])
    scene, rng = Image.open(photo).convert("RGB"), np.random.default_rng(0)
    (root / "a").mkdir()
    for number in range(min(count, 4)):
        with av.open(root / "a" / f"{number:03}.mp4", "w") as container:
            stream = container.add_stream("libx264", RATE, {"preset": "veryfast"})
            stream.height, stream.width = HEIGHT, WIDTH
            for left, top in np.linspace(*rng.uniform(0, [900, 700], (2, 2)), SECONDS * RATE).tolist():
                view = scene.resize((WIDTH, HEIGHT), Image.BILINEAR, (left, top, left + WIDTH, top + HEIGHT))
                view.paste(scene.crop((0, 0, 200, 200)), (int(top * 0.9), int(left * 0.3)))
                container.mux(stream.encode(av.VideoFrame.from_image(view)))
            container.mux(stream.encode())
    for number in range(4, count):
        shutil.copy(root / "a" / f"{number % 4:03}.mp4", root / "a" / f"{number:03}.mp4")


def random_numbers(count: int) -> np.ndarray:
    return int(torch.randint(count - (FRAMES - 1) * STRIDE, ())) + np.arange(FRAMES) * STRIDE


def with_pyav(path: Path) -> torch.Tensor:
    with av.open(path) as container:
        container.streams.video[0].thread_count = 1
        return read_clip(container.streams.video[0], random_numbers)


def with_torchcodec(path: Path) -> torch.Tensor:
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, seek_mode="approximate", num_ffmpeg_threads=1)  # its faster mode
    return decoder.get_frames_at(random_numbers(len(decoder)).tolist()).data


class Clips(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], read: Callable[[Path], torch.Tensor]) -> None:
        self.paths, self.read = paths, read
        to_float = v2.ToDtype(torch.float32, scale=True)
        self.steps = v2.Compose(
            [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), to_float, v2.Normalize(MEAN, STD)]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.steps(self.read(self.paths[index])), 0


def speed(run: Run) -> Iterator[Row]:
    """The baselines never resize first. That step only makes the cache smaller, and would slow them."""
    count = run.size(8, 2)
    root = run.kept(f"videos-{count}", functools.partial(write_videos, count=count))
    into_page_cache(root)
    paths, readers = sorted(root.glob("a/*.mp4")), {"DataLoader + PyAV": with_pyav}
    try:
        with_torchcodec(paths[0])
        readers["DataLoader + TorchCodec"] = with_torchcodec
    except (ImportError, OSError, RuntimeError):
        print("TorchCodec is left out, as it cannot be loaded.", file=sys.stderr)
    order = {"sampler": list(range(count)) * 6}
    contenders = [
        one
        for name, read in readers.items()
        for one in stock(name, Clips(paths, read), run.device, BATCH, workers=worker_counts()[1:], **order)
    ]
    cached = {"cache": True, "memory_budget": "2GB"}
    ways = {
        "streamed": ([], {}, 1.3),
        "cached": ([], cached, 6),
        "cached after a resize to 256": ([T.Resize(256)], cached, 6),
    }
    for name, (first, arguments, _) in ways.items():
        pipeline = Pipeline(sources.VideoFolder(root), [*first, *STEPS])
        contenders.append(ours(name, pipeline, run.device, BATCH, **order, **arguments))
    results = run.race(contenders)
    *slower, fastest = sorted(readers.keys() & results.keys(), key=lambda name: results[name].samples_per_s)
    work = "16 frames at stride 2 of 480p H.264: resized crop, flip, normalise"
    for name, (_, _, target) in ways.items():
        yield ratio(work, results, name, fastest, target)
    for name in slower:
        yield ratio(work, results, "streamed", name)


def write_long(root: Path, minutes: int) -> None:
    """One group of ten seconds at 320×240, over and over."""
    scene = np.array(Image.open(generated.write_photos(root / ".scene", 1, [(640, 240)])[0]))
    with av.open(root / "long.mp4", "w") as container:
        stream, count = container.add_stream("libx264", RATE, {"preset": "veryfast", "crf": "30"}), 10 * RATE
        stream.height, stream.width = 240, 320
        frames = (av.VideoFrame.from_ndarray(scene[:, left : left + 320].copy()) for left in range(count))
        packets = [packet for frame in (*frames, None) for packet in stream.encode(frame)]
        for start in range(0, minutes * 60 * RATE, count):
            for packet in packets:
                again = av.Packet(bytes(packet))
                again.stream, again.time_base, again.is_keyframe = stream, Fraction(1, RATE), packet.is_keyframe
                again.pts, again.dts = start + packet.pts, start + packet.dts
                container.mux(again)


def peak_for(path: Path, warm_up: Path, arguments: dict) -> int:
    """The most that memory grows in four batches."""

    def batches(path: Path) -> None:
        pipeline = Pipeline(sources.VideoFolder([path]), STEPS)
        with gpufeed.DataLoader(pipeline, 2, sampler=[0] * 8, device="cpu", **arguments) as loader:
            collections.deque(loader, maxlen=0)

    batches(warm_up)
    with watching() as seen:
        batches(path)
    return max(seen)


def memory(run: Run) -> Iterator[Row]:
    """With the cache, neither video fits its budget."""
    minute, hour = (
        run.kept(f"video-of-{minutes}", functools.partial(write_long, minutes=minutes)) / "long.mp4"
        for minutes in (1, run.size(60))
    )
    for name, arguments in ("streamed", {}), ("with a cache of 100 MB", {"cache": True, "memory_budget": "100MB"}):
        short, long = (apart(peak_for, path, minute, arguments) for path in (minute, hour))
        cells = f"an hour: {long / MB:+.0f} MB", f"a minute: {short / MB:+.0f} MB", f"{(long - short) / MB:+.0f} MB"
        yield Row(f"peak memory, {name}", *cells, "flat (< 50 MB)", long - short < 50 * MB)


if __name__ == "__main__":
    main(__doc__, speed, memory)
