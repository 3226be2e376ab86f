"""Faults that only a real GPU shows: races between streams, hidden waits, and memory that is not returned."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1

import gpufeed
from gpufeed import Pipeline
from gpufeed import transforms as T
from tests.support.pipelines import COUNT, WAYS, array_source, assert_same, loader_for, write_folder


def keep_the_gpu_busy():
    torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_is_not_overwritten_while_the_loops_stream_lags_behind(tmp_path, way):
    if "dali" in way:
        pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    calm, lagging = (loader_for(way, tmp_path, device="cuda", seed=0, shuffle=True) for _ in range(2))
    expected = [[field.cpu() for field in batch] for _ in range(3) for batch in calm]
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            for batch in lagging:
                keep_the_gpu_busy()
                copies.append([field.clone() for field in batch])
    torch.cuda.synchronize()
    assert_same(copies, expected, levels=0.5)


class Numbers(data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"values": [torch.full((50_000,), float(index))], "name": str(index)}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_workers_engine_copies_ahead_without_a_race(workers):
    sums = []
    for batch in gpufeed.DataLoader(Numbers(), 4, num_workers=workers, device="cuda"):
        keep_the_gpu_busy()
        sums.append(batch["values"][0][:, -1].clone())
    assert torch.cat(sums).tolist() == list(range(64))


def test_resident_batches_never_wait_for_the_gpu():
    steps = [
        T.RandomResizedCrop(24),
        T.RandomHorizontalFlip(),
        T.TrivialAugmentWide(),
        T.Normalize([0.5], [0.5]),
        T.MixUp(),
    ]
    loader = gpufeed.DataLoader(Pipeline(array_source(), steps), 8, shuffle=True, cache=True)
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(batch[0].is_cuda for batch in loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("way", ["torch", "dali", "torch-cached", "streamed"])
def test_a_loop_that_never_waits_does_not_fill_the_card(tmp_path, way):
    if way == "dali":
        pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    steps, order, reserved = [T.Resize((512, 512))], [*range(COUNT)] * 200, []
    with loader_for(way, tmp_path, steps, device="cuda", batch_size=COUNT, sampler=order) as loader:
        for images, *_ in loader:
            keep_the_gpu_busy()
            images.sum()
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[len(reserved) // 4] <= 4 * images.nbytes


@pytest.mark.parametrize("way", ["torch", "dali", "torch-cached", "streamed"])
def test_a_cuda_graph_can_be_captured_in_mid_pass(tmp_path, way):
    if way == "dali":
        pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    dropped = loader_for(way, tmp_path, device="cuda")
    list(dropped)
    batches = iter(loader_for(way, tmp_path, device="cuda", sampler=[*range(COUNT)] * 50))
    given, graph = next(batches)[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del dropped  # as the garbage collector may do at any time
        time.sleep(0.3)
        total = given.sum()
    for images, *_ in batches:
        given.copy_(images)
        graph.replay()
        torch.testing.assert_close(total, images.sum())


class Opening(data.Dataset):
    """It has a `try`, so its own code has to run."""

    def __init__(self, paths):
        self.paths, self.transform = paths, v1.Compose([v1.Resize((64, 64)), v1.ToTensor()])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            return self.transform(Image.open(self.paths[index]).convert("RGB")), index
        except OSError:
            return self[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_runs_as_written_gives_the_stock_loaders_batches(tmp_path, workers):
    dataset, copies = Opening(write_folder(tmp_path)), []
    for batch in gpufeed.DataLoader(dataset, 11, num_workers=workers, device="cuda"):
        keep_the_gpu_busy()
        assert all(field.is_cuda for field in batch)
        copies.append([field.clone() for field in batch])
    assert_same(copies, data.DataLoader(dataset, 11), levels=1)


def test_a_step_on_the_host_gets_cached_images_and_gives_them_back(tmp_path):
    pytest.importorskip("albumentations")
    write_folder(tmp_path)
    steps = [T.Resize((32, 32)), T.RandomHorizontalFlip(), T.Albumentations("ToGray")]
    on_gpu, on_cpu = (loader_for("torch-cached", tmp_path, steps, device=to, seed=0) for to in ("cuda", "cpu"))
    for _ in range(2):
        assert_same(on_gpu, on_cpu, levels=1)


RANK = """
import json, sys, torch, gpufeed
loader = gpufeed.DataLoader(torch.utils.data.TensorDataset(torch.arange(64)), 4, True, shard="even", device="cuda")
batches = [batch for (batch,) in loader]
with open(f"{sys.argv[1]}/{batches[0][0]}.json", "w") as file:
    json.dump([batches[0].device.index, torch.cat(batches).tolist()], file)
"""


def test_two_ranks_take_their_own_gpus_and_samples(tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", script, tmp_path]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)})
    gpus, samples = zip(*(json.loads(path.read_text()) for path in tmp_path.glob("*.json")), strict=True)
    assert set(gpus) == set(range(min(torch.cuda.device_count(), 2)))
    assert sorted(samples[0] + samples[1]) == list(range(64))


def test_an_edit_through_numpy_reaches_the_next_pass():
    values = torch.zeros(8)
    loader = gpufeed.DataLoader(data.TensorDataset(values), 8, device="cuda")
    assert next(iter(loader))[0].sum() == 0
    values.numpy()[:] = 1
    assert next(iter(loader))[0].sum() == 8


def test_close_returns_the_memory():
    before = torch.cuda.memory_allocated()
    with gpufeed.DataLoader(data.TensorDataset(torch.zeros(2**20, 8)), 2**10, device="cuda", cache=True) as loader:
        next(iter(loader))
        assert torch.cuda.memory_allocated() >= before + 2**25
    assert torch.cuda.memory_allocated() == before


def test_without_a_device_batches_stay_where_the_stock_loader_puts_them():
    on_host = gpufeed.DataLoader(data.TensorDataset(torch.zeros(8)), 4, pin_memory=True)
    on_gpu = gpufeed.DataLoader(data.TensorDataset(torch.zeros(8, device="cuda")), 4)
    assert next(iter(on_host))[0].is_pinned()
    assert next(iter(on_gpu))[0].is_cuda


@pytest.mark.parametrize(
    "step",
    [
        T.RandomResizedCrop(24, interpolation="bicubic"),
        T.Pad(3, padding_mode="reflect"),
        T.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5, "bilinear", fill=7),
        T.RandomRotate90(),
        T.ColorJitter(0.3, 0.3, 0.3, 0.1),
        T.RandAugment(1, interpolation="bilinear"),
        T.GaussianBlur(5),
        T.MotionBlur(),
        T.RandomErasing(),
        T.CutMix(),
    ],
    ids=lambda step: step.tag,
)
def test_each_kind_of_kernel_gives_the_cpus_result(step):
    pipeline = Pipeline(array_source(), [step])
    for on_gpu, on_cpu in zip(
        *(gpufeed.DataLoader(pipeline, 11, seed=0, device=to) for to in ("cuda", "cpu")), strict=True
    ):
        assert_same([on_gpu[:1]], [on_cpu[:1]], levels=1)
        torch.testing.assert_close(on_gpu[1].cpu(), on_cpu[1])
