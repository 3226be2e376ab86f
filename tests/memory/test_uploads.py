import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import ConfigError, GpufeedError, Pipeline, sources
from gpufeed.base.workspace import Buffers
from gpufeed.columns import uploads
from gpufeed.memory.holdings import Budget


@pytest.fixture
def table(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(40_000 * 64, dtype=np.float32).reshape(-1, 64))
    return Pipeline(sources.Arrays({"x": tmp_path / "x.npy"}), output={"fields": ["x", "index"]})


@pytest.fixture
def fills(monkeypatch):
    """Each upload that is filled. The meta device stands for one that is not the host."""
    filled, fill = [], uploads.Upload.fill
    monkeypatch.setattr(uploads.Upload, "fill", lambda self: (filled.append(self), fill(self))[1])
    return filled


def test_auto_streams_what_exceeds_the_budget_with_the_same_shuffle(table):
    resident, streamed = (gpufeed.DataLoader(table, 500, True, seed=0, memory_budget=limit) for limit in (None, "1MiB"))
    assert (resident.explain().engine, streamed.explain().engine) == ("resident", "torch")
    assert "`memory_budget` leaves 1.0 MiB" in str(streamed.explain())
    for mine, theirs in zip(resident, streamed, strict=True):
        assert torch.equal(mine[0], theirs[0])
        assert torch.equal(mine[0][:, 0], mine[1] * 64.0)
    with pytest.raises(ConfigError, match=r"resident engine cannot run this: the data takes 10\.1 MiB"):
        gpufeed.DataLoader(table, engine="resident", memory_budget="1MiB").explain()


def test_running_out_of_memory_at_upload_streams_with_a_warning(table, monkeypatch):
    def fail(self):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(uploads.Upload, "fill", fail)
    loader = gpufeed.DataLoader(table, 10_000)
    with pytest.warns(UserWarning, match="out of memory.*streams"):
        assert torch.cat([index for _, index in loader]).tolist() == list(range(40_000))
    assert loader.explain().engine == "torch"
    with pytest.raises(GpufeedError, match="out of memory"):
        list(gpufeed.DataLoader(table, engine="resident"))


def test_files_are_uploaded_once_however_often_the_loader_is_built(table, fills):
    for _ in range(2):
        loader = gpufeed.DataLoader(table, 10_000, device="meta")
        assert [batch[0].device.type for _ in range(2) for batch in loader] == ["meta"] * 8
        del loader
    assert len(fills) == 2  # one for each field


@pytest.mark.parametrize(("cache", "expected"), [(False, 4), (True, 1)])
def test_a_users_tensor_is_copied_for_each_pass_unless_cached_and_subsets_share_the_copy(fills, cache, expected):
    parts = data.random_split(data.TensorDataset(torch.rand(10, 3)), [6, 4])
    loaders = [gpufeed.DataLoader(part, 2, device="meta", cache=cache) for part in parts]
    for loader in loaders * 2:
        list(loader)
    assert (len(fills), len(set(map(id, fills)))) == (expected, 1)


@pytest.mark.parametrize(
    "view",
    [
        lambda array: array,
        lambda array: array[::-1],
        lambda array: array.astype(">f4"),
        lambda array: array.astype(np.uint16),
        lambda array: np.asfortranarray(array),
        lambda array: array[::2, 1:],
        lambda array: np.lib.stride_tricks.sliding_window_view(array, 3, axis=0),
    ],
)
def test_an_upload_holds_the_same_values_in_no_more_memory(view):
    array = view(np.arange(60, dtype=np.float32).reshape(12, 5))
    loader = gpufeed.DataLoader(Pipeline(sources.Arrays({"x": array})), 20)
    upload = uploads.Upload(loader.dataset._recipe.columns["x"], torch.device("cpu"), budget := Budget(0))
    upload.fill()
    assert upload.tensor.tolist() == next(iter(loader))[0].tolist() == array.tolist()
    assert budget.used <= 240


def test_streaming_allocates_only_the_blocks_in_flight(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (100_000, 256))
    tracemalloc.start()
    try:
        loader = gpufeed.DataLoader(Pipeline(sources.Arrays({"x": tmp_path / "x.npy"})), 64, True, memory_budget="10MB")
        assert sum(len(batch[0]) for batch in loader) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 40e6  # of 102e6
    finally:
        tracemalloc.stop()


def test_a_buffer_is_reused_only_once_nothing_reaches_it():
    buffers = Buffers()
    first = buffers.empty(2**19, torch.float32)
    address, survivor = first.data_ptr(), first[5:9].numpy()
    del first
    second = buffers.empty(2**19, torch.float32)
    assert second.data_ptr() != address
    del survivor
    assert buffers.empty(2**19, torch.float32).data_ptr() == address
