"""Other fast loaders on the ImageNet training recipe, and the limits of any loader."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from harness import Passes
from imagenet import BATCH, MEAN, STD, training, with_v2
from torch.utils.data import default_collate
from torchvision import io
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from gpufeed.base.machine import usable_cores
from gpufeed.tools.bench.contenders import Delivered
from gpufeed.tools.bench.timing import Contender, Manner

DALI, SPDL = "hand-written DALI", "SPDL with torchvision's decoder"
DECODING, COPY = "decoding whole images alone", "a plain copy of each batch"


def thread_counts() -> list[int]:
    cores = usable_cores()
    return sorted({cores, cores + cores // 2})


def hand_written_dali(
    root: Path, device: torch.device, batch_size: int = BATCH, regions: bool = True
) -> list[Contender]:
    """NVIDIA's own ResNet example: its reader, a random crop, and one fused last step, with no copy into torch.

    With `regions` only the crop is decoded. It is tried with several thread counts and, on a GPU, hardware shares.
    """
    if not importlib.util.find_spec("nvidia") or not importlib.util.find_spec("nvidia.dali"):
        return []
    from nvidia.dali import fn, pipeline_def, types

    on_gpu, depth = device.type == "cuda", 2
    crop = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3]}

    @pipeline_def(batch_size=batch_size, device_id=device.index, prefetch_queue_depth=depth, exec_dynamic=True)
    def graph(share):
        files, labels = fn.readers.file(file_root=str(root), shuffle_after_epoch=True, name="files")
        hints = {"hw_decoder_load": share, "preallocate_height_hint": 600, "preallocate_width_hint": 600}
        decoding = {"device": "mixed", **hints} if on_gpu else {}
        if regions:
            images = fn.resize(fn.decoders.image_random_crop(files, **decoding, **crop), size=[224, 224])
        else:
            images = fn.random_resized_crop(fn.decoders.image(files, **decoding), size=[224, 224], **crop)
        images = fn.crop_mirror_normalize(
            images,
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            dtype=types.FLOAT,
        )
        return images, labels.gpu() if on_gpu else labels

    def build(share, threads):
        pipeline = graph(share, num_threads=threads)
        pipeline.build()
        length = math.ceil(pipeline.epoch_size("files") / batch_size)
        return Passes(
            length, lambda: ([torch.from_dlpack(part.as_tensor()) for part in pipeline.run()] for _ in range(length))
        )

    tried = (
        itertools.product([0.3, 0.65, 0.9], [usable_cores()]) if on_gpu else ((0, count) for count in thread_counts())
    )
    return [_threaded(DALI, functools.partial(build, share), count, depth + 1, batch_size) for share, count in tried]


def spdl(root: Path, device: torch.device) -> list[Contender]:
    """SPDL's own decoders need FFmpeg's libraries, which pip does not install."""
    if not importlib.util.find_spec("spdl"):
        return []
    from spdl.dataloader import DataLoader

    samples, transform, depth = ImageFolder(root).samples, v2.Compose(with_v2(training).transforms[1:]), 2

    def load(sample):
        if torch.get_num_threads() > 1:  # for this thread, as in a DataLoader's worker
            torch.set_num_threads(1)
        return transform(_decode(sample[0])), sample[1]

    def build(threads):
        def one_pass():
            order = random.sample(samples, len(samples))
            options = {"batch_size": BATCH, "num_threads": threads, "buffer_size": depth}
            return DataLoader(order, preprocessor=load, aggregator=default_collate, **options)

        loader = Passes(math.ceil(len(samples) / BATCH), one_pass)
        return loader if device.type == "cpu" else Delivered(loader, device)

    return [_threaded(SPDL, build, threads, ahead=depth + 6) for threads in thread_counts()]


def decoding_alone(root: Path) -> Contender:
    """libjpeg-turbo on every core. Decoding only the crop's region can beat it."""
    paths = [path for path, _ in ImageFolder(root).samples]
    batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]

    def build():
        pool = ThreadPoolExecutor(usable_cores())
        return Passes(len(batches), lambda: (list(pool.map(_decode, batch)) for batch in batches))

    return Contender(DECODING, build, BATCH)


def plain_copy(device: torch.device) -> Contender:
    """Writing a finished batch's floats into memory that is already there."""

    def build():
        source, target = torch.rand(2, BATCH, 3, 224, 224, device=device)
        return Passes(1, lambda: [target.copy_(source)])

    return Contender(COPY, build, BATCH)


def _threaded(name: str, build, threads: int, ahead: int, batch_size: int = BATCH) -> Contender:
    manner = Manner(ahead, 1, f"{threads} threads")
    return Contender(name, functools.partial(build, threads), batch_size, lambda loader: manner)


def _decode(path: str) -> torch.Tensor:
    return io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)


warnings.filterwarnings("ignore", ".*torchvision.*deprecated|.*deprecated.*torchvision")
