"""Faults that only a real GPU shows: races between streams, hidden waits, and memory that is not returned."""

import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import Pipeline
from gpufeed import transforms as T
from tests.support.pipelines import WAYS, array_source, assert_same, loader_for, write_folder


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
