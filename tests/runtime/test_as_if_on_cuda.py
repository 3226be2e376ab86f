"""What can be known about the CUDA paths without a GPU. tests/cuda has the rest."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends.choice import BACKENDS
from gpufeed.backends.running import Runner
from gpufeed.base import devices
from gpufeed.base.nested import send_objects, send_tensors
from gpufeed.base.workspace import Workspace
from gpufeed.columns import Loading
from gpufeed.order.requests import BatchRequest
from gpufeed.planning.store import Stored
from gpufeed.runtime.batch import BatchMaker
from tests.support.pipelines import array_source, loader_for, write_folder

NORMALIZE = T.Normalize([0.4, 0.5, 0.6], [0.2, 0.2, 0.3])
CHAINS = [
    [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), NORMALIZE],
    [T.RandomResizedCrop(24), T.RandomVerticalFlip(), T.RandomRotate90(), NORMALIZE, T.RandomErasing()],
    [T.Resize(20), T.RandomAffine(20, fill=9, interpolation="bilinear"), T.GaussianBlur(3), T.Blur(p=1), T.MixUp()],
]


class Operations(TorchDispatchMode):
    """Counts what runs off the host, and refuses a copy back to it."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            from_device = any(isinstance(arg, torch.Tensor) and arg.device.type != "cpu" for arg in args)
            assert not (from_device and result.device.type == "cpu"), f"{function} copies to the host"
            self.count += result.device.type != "cpu"
        return result


@pytest.mark.parametrize("chain", CHAINS)
def test_resident_images_take_as_many_operations_at_any_batch_size(chain):
    pipeline, counts = Pipeline(array_source(), chain), []
    for size in (8, 64):
        batches = iter(gpufeed.DataLoader(pipeline, size, sampler=np.arange(size) % 22, device="meta", seed=0))
        with Operations() as operations:
            assert next(batches)[0].shape[0] == size
        counts.append(operations.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("chain", [*CHAINS, [T.TrivialAugmentWide(), T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.CutMix()]])
def test_resident_batches_mix_no_devices_and_wait_for_nothing(chain, monkeypatch):
    cuda, recipe = torch.device("cuda", 0), Pipeline(array_source(), chain)._recipe
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: True)  # pinning needs a driver
    monkeypatch.setattr(devices, "total_bytes", lambda device: 2**33)
    with FakeTensorMode(allow_non_fake_inputs=True), Operations():
        uploads = {column: torch.empty_like(column.readable, device=cuda) for column in recipe.arrays.values()}
        maker = BatchMaker(recipe, Loading(Workspace(cuda), runner=Runner([BACKENDS["torch"]])), Stored(uploads))
        request = BatchRequest(np.arange(88) % 22, [88], np.arange(88), 0)
        (batch,) = maker.make(request).batches
    assert [field.device for field in batch] == [cuda, cuda]


@pytest.mark.parametrize("arguments", [{}, {"cache": True}, {"cache": True, "memory_budget": 150_000}])
def test_files_stream_and_are_cached_on_a_device_that_is_not_the_host(tmp_path, arguments):
    write_folder(tmp_path)
    loader = loader_for("torch", tmp_path, device="meta", **arguments)
    for _ in range(2):
        assert [(batch[0].device.type, len(batch[0])) for batch in loader] == [("meta", 4)] * 5 + [("meta", 2)]


def test_a_table_sends_one_index_tensor_for_a_whole_block():
    loader = gpufeed.DataLoader(Pipeline(sources.Arrays({"x": torch.rand(6400, 4)})), 64, device="meta", cache=True)
    list(loader)
    with Operations() as operations:
        assert len(list(loader)) == 100
    assert operations.count <= 3


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Held:
    value: torch.Tensor
    name: str


class Movable:
    def to(self, device):
        return str(device)


def test_tensors_move_in_any_nesting_and_all_else_stays():
    one, meta = torch.ones(2), torch.device("meta")
    packed = torch.nn.utils.rnn.pack_sequence([one])
    batch = {"a": [one, ("x", None)], "b": Pair(collections.OrderedDict(c=one), 3), "d": Held(one, "y"), "e": packed}
    moved = send_objects(send_tensors(batch | {"f": Movable()}, meta), meta)
    assert all(found.is_meta for found in (moved["a"][0], moved["b"].first["c"], moved["d"].value, moved["e"].data))
    assert (moved["a"][1], moved["b"].second, moved["d"].name, moved["f"]) == (("x", None), 3, "y", "meta")
    assert type(moved["b"].first) is collections.OrderedDict
    assert moved["e"].batch_sizes.is_cpu and batch["a"][0] is one


@pytest.mark.parametrize(
    ("started", "current", "contexts", "local_rank", "expected"),
    [
        (False, 0, [], None, 0),
        (False, 0, [], 2, 2),
        (False, 0, [], 5, 0),
        (True, 3, [3], 2, 3),
        (True, 0, [2], 2, 2),
        (True, 0, [0], 2, 0),
    ],
)
def test_a_gpu_without_an_index_is_the_chosen_one_else_the_local_ranks(
    monkeypatch, started, current, contexts, local_rank, expected
):
    monkeypatch.setattr(devices, "gpu_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, raising=False)
    monkeypatch.setenv("LOCAL_RANK", str(local_rank or 0))
    assert devices.resolve("cuda") == devices.resolve("auto") == torch.device("cuda", expected)


def test_explain_says_when_a_gpu_goes_unused(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    assert "`device` was not given" in str(gpufeed.DataLoader(torch.utils.data.TensorDataset(torch.rand(3))).explain())
