"""The device branches with real values: a second CPU device plays the GPU, with streams that record their use."""

import contextlib
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed import GpufeedError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends.images import ImageBatch
from gpufeed.base import devices
from gpufeed.base.nested import tensors_in
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali import graph
from gpufeed.memory.cache import SampleCache
from gpufeed.memory.holdings import Budget
from gpufeed.memory.packed import NUMBERS, Packed
from gpufeed.runtime.batch import BatchMaker
from gpufeed.runtime.collating import Collator
from tests.support.pipelines import array_source, assert_same, loader_for, write_folder
from tests.support.pixels import needs_the_interpreter

CARD = torch.device("cpu", 0)


class Event:
    def __init__(self, log):
        self.log = log

    def synchronize(self):
        self.log.append(("host waits", None, self))


class Stream:
    """Each call goes into the log, as (what, this stream, its argument)."""

    def __init__(self, log):
        self.log = log

    def note(self, what, argument=None):
        self.log.append((what, self, argument))
        return argument

    def record_event(self):
        return self.note("record", Event(self.log))

    def wait_event(self, event):
        self.note("wait", event)

    def synchronize(self):
        self.note("drain")


class Card:
    def __init__(self):
        self.log, self._own = [], threading.local()
        self.loop = Stream(self.log)

    def current(self, device=None):
        return getattr(self._own, "stream", None) or self.loop

    @contextlib.contextmanager
    def on(self, stream):
        self._own.stream = stream
        yield
        self._own.stream = None

    def place(self, what, argument):
        """Where that call is in the log, and on which stream it was."""
        return next(
            (at, stream) for at, (did, stream, given) in enumerate(self.log) if (did, given) == (what, argument)
        )


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


@pytest.fixture
def card(monkeypatch):
    card, resolve, batches = Card(), devices.resolve, BatchMaker.stages

    def noted(self, request, fetched):
        made = batches(self, request, fetched)
        for tensor in tensors_in(made):
            card.current().note("make", memory_of(tensor))
        return made

    monkeypatch.setenv("GPUFEED_BACKEND", "torch")
    monkeypatch.setattr(process, "idle_streams", {})
    monkeypatch.setattr(process, "trials", {})
    monkeypatch.setattr(devices, "resolve", lambda wanted: CARD if wanted == "cpu:0" else resolve(wanted))
    monkeypatch.setattr(devices, "is_cuda", lambda device: device == CARD)
    monkeypatch.setattr(BatchMaker, "stages", noted)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(card.log))
    monkeypatch.setattr(torch.cuda, "current_stream", card.current)
    monkeypatch.setattr(torch.cuda, "stream", card.on)
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: card.current().note("synchronize"))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, stream: stream.note("keep", memory_of(self)))
    return card


@pytest.mark.parametrize(
    ("way", "backend"),
    [
        *((way, "torch") for way in ("resident", "streamed", "torch", "dali", "dali-cached", "partly-cached")),
        pytest.param("partly-cached", "triton", marks=needs_the_interpreter),
    ],
)
def test_a_devices_batches_are_the_cpus(tmp_path, card, monkeypatch, way, backend):
    if "dali" in way:
        pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    steps = [T.Resize(64), T.RandomCrop(40, 2), T.RandomHorizontalFlip(), T.Albumentations("ToGray"), T.CutMix()]
    arguments = {"seed": 0, "shuffle": True}
    on_host = loader_for(way, tmp_path, steps, **arguments)
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    on_card = loader_for(way, tmp_path, steps, device="cpu:0", **arguments)
    assert (on_card.explain().device, on_card.explain().backend) == (CARD, backend)
    for _ in range(2):
        assert_same(on_card, on_host, levels=0.1)


@pytest.mark.parametrize("way", ["torch", "dali", "torch-cached", "streamed"])
def test_the_loop_waits_for_each_batch_and_keeps_its_memory_before_it_gets_it(tmp_path, card, way):
    if way == "dali":
        pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    kept = []
    with loader_for(way, tmp_path, [T.Resize((64, 64))], device="cpu:0", shuffle=True) as loader:
        for batch in loader:
            kept.append(batch)
            card.loop.note("use", len(kept))
    began = next(event for what, stream, event in card.log if (what, stream) == ("record", card.loop))
    for number, batch in enumerate(kept, 1):
        for tensor in batch:
            made, side = card.place("make", memory_of(tensor))
            assert side is not card.loop
            assert ("wait", side, began) in card.log[:made]  # for what the loop has queued on the data
            done = next(event for what, stream, event in card.log[made:] if (what, stream) == ("record", side))
            (waited, waiter), (recorded, keeper) = card.place("wait", done), card.place("keep", memory_of(tensor))
            assert waiter is keeper is card.loop
            assert made < waited < recorded < card.place("use", number)[0]
    assert ("drain", side, None) in card.log[made:]
    assert not any(what == "synchronize" for what, _, _ in card.log)  # which would stall the whole device


class Numbers(data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(2) + index


@pytest.mark.parametrize("way", ["threads", "workers"])
def test_the_host_stays_at_most_two_hand_overs_ahead_and_that_is_no_wait_for_data(tmp_path, card, monkeypatch, way):
    write_folder(tmp_path)
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now + 1)

    def lagging(event):
        card.log.append(("host waits", None, event))
        clock.now += 100

    monkeypatch.setattr(Event, "synchronize", lagging)
    for module in "base.streams", "runtime.iterator":
        monkeypatch.setattr(f"gpufeed.{module}.time", clock)
    if way == "threads":
        loader = loader_for("torch", tmp_path, device="cpu:0", on_error="skip")
    else:
        monkeypatch.setattr(torch.Tensor, "is_cpu", True)
        loader = gpufeed.DataLoader(Numbers(), 4, device="cpu:0")
    for _ in loader:
        card.loop.note("use")
    on_loop = [(what, given) for what, stream, given in card.log if stream in (card.loop, None)]
    marks = [given for what, given in on_loop if what == "record"][-6:]
    waits = [(at, given) for at, (what, given) in enumerate(on_loop) if what == "host waits"]
    assert [event for _, event in waits] == marks[:4]
    assert [[what for what, _ in on_loop[:at]].count("use") for at, _ in waits] == [2, 3, 4, 5]
    assert (loader.stats.seconds, loader.stats.wait_seconds) == (400, 0)


def test_nothing_touches_the_device_while_a_graph_is_captured(tmp_path, card, monkeypatch):
    write_folder(tmp_path)
    stages, begun = BatchMaker.stages, []
    monkeypatch.setattr(BatchMaker, "stages", lambda *given: time.sleep(0.05) or stages(*given))
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda graph, pool: begun.append(pool))
    loaders = [loader_for("torch", tmp_path, device="cpu:0", on_error="skip") for _ in range(2)]
    passes = list(map(iter, loaders))
    first = [next(one) for one in passes]
    torch.cuda.CUDAGraph.capture_begin(None, pool=7)
    before = len(card.log)
    del passes[1], loaders[1]  # as the garbage collector may do at any time
    time.sleep(0.15)
    assert (begun, card.log[before:]) == ([7], [])
    assert len([first[0], *passes[0]]) == 6


def test_a_pass_that_is_cut_short_leaves_dalis_graphs_for_the_next(tmp_path, card, monkeypatch):
    pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    loader, built, build = loader_for("dali", tmp_path, [T.Resize((64, 64))], device="cpu:0"), [], graph.build
    loader.explain()
    monkeypatch.setattr(graph, "build", lambda *given: built.append(given) or build(*given))
    for _ in range(6):
        next(iter(loader))
    loader.close()
    assert 1 <= len(built) <= 2  # one for each thread


def test_a_collate_fn_that_needs_the_host_costs_one_wait(card, monkeypatch):
    copies = []

    def to(tensor, device, non_blocking):
        copies.append(non_blocking)
        return tensor.numpy()

    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "to", to)
    collator = Collator(lambda samples: [part.astype(int) for sample in samples for part in sample], False)
    assert len(collator([(torch.zeros(2), torch.ones(3))] * 8, 0)) == 16
    assert (copies, [what for what, _, _ in card.log]) == ([True] * 16, ["drain"])


def test_a_cached_image_is_listed_only_once_its_stream_has_written_it(card):
    cache, keys = SampleCache(2, 2, CARD, Budget(1000), None), torch.arange(2).numpy()
    images = ImageBatch.empty(Workspace(CARD), torch.tensor([[2, 3], [4, 1]]).numpy(), 3, torch.uint8, True)
    listed = []
    card.loop.synchronize = lambda: listed.append(cache.holds(keys).tolist())
    cache.store(keys, Packed.in_order(images.buffers[0], images.volumes, np.zeros((2, NUMBERS))), keys < 0)
    assert listed == [[False, False]] * 2  # before a new slab is shared, and after the copy
    assert cache.holds(keys).all()


def test_dalis_output_is_copied_into_torchs_memory(tmp_path, card, monkeypatch):
    pytest.importorskip("nvidia.dali")
    write_folder(tmp_path)
    expected = list(loader_for("dali", tmp_path, [T.Resize((64, 64))]))
    monkeypatch.delattr(torch, "from_dlpack")
    loader = loader_for("dali", tmp_path, [T.Resize((64, 64))], engine="auto", device="cpu:0")
    assert (loader.explain().engine, loader.explain().backend) == ("dali", None)
    assert_same(loader, expected)


def test_a_devices_noise_resumes_in_the_middle_of_a_block(card):
    pipeline = Pipeline(array_source(), [T.GaussianNoise(), T.RandomErasing(value="random")])
    loader, resumed = (gpufeed.DataLoader(pipeline, 4, seed=0, device="cpu:0") for _ in range(2))
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert_same(resumed, batches)


def test_a_wrong_label_for_mixup_is_found_on_the_host():
    images = {"path": torch.zeros(2, 3, 4, 4), "kind": "image"}
    pipeline = Pipeline(sources.Arrays({"image": images, "label": [0, -1]}), [T.MixUp(num_classes=3)])
    with pytest.raises(gpufeed.DataError, match="from 0 to 2, but one is -1"):
        list(gpufeed.DataLoader(pipeline, 2, device="meta"))


@pytest.mark.parametrize(("failures", "survives"), [(1, True), (2, False)])
def test_running_out_of_memory_frees_torchs_cache_and_tries_once_more(monkeypatch, failures, survives):
    calls, images = [], Workspace.empty

    def scarce(self, *given):
        calls.append("allocate")
        if calls.count("allocate") <= failures:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
        return images(self, *given)

    monkeypatch.setattr(Workspace, "empty", scarce)
    monkeypatch.setattr(devices, "release_cached", lambda device: calls.append("free"))
    loader = loader_for("resident", None, batch_size=22, device="meta")
    with contextlib.nullcontext() if survives else pytest.raises(GpufeedError, match="Lower `batch_size`") as caught:
        assert len(list(loader)) == 1
    assert calls == ["allocate", "free", "allocate"]
    assert survives or isinstance(caught.value, torch.OutOfMemoryError)


def test_for_an_apple_gpu_batches_are_made_on_the_cpu_and_moved_on_the_loops_thread(tmp_path, monkeypatch):
    moves, to = [], torch.Tensor.to

    def move(self, *given, **named):
        if given != (torch.device("mps"),):
            return to(self, *given, **named)
        moves.append(threading.current_thread())
        return self

    write_folder(tmp_path)
    monkeypatch.setattr(torch.Tensor, "to", move)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *given: pytest.fail("it pins"))
    loader = loader_for("torch", tmp_path, engine="auto", device="mps", pin_memory=True, seed=0)
    assert "native on cpu" in str(loader.explain())
    assert_same(loader, loader_for("torch", tmp_path, seed=0))
    assert moves == [threading.current_thread()] * 18
    with pytest.raises(gpufeed.ConfigError, match="float64"):
        list(gpufeed.DataLoader(data.TensorDataset(torch.zeros(2).double()), device="mps"))


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:1"])
def test_building_a_loader_leaves_the_driver_alone(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("is_available", "current_device", "init"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("a later fork could not use CUDA"))
    assert len(loader_for("resident", None, device=device, pin_memory=True)) == 6


@pytest.mark.parametrize("cache", [False, True])
def test_a_batch_on_the_card_shows_what_torch_has_written_to_a_tensor(card, cache):
    values, seen = torch.zeros(8), []
    loader = gpufeed.DataLoader(data.TensorDataset(values), 2, device="cpu:0", cache=cache)
    assert loader.explain().store.uploads
    for _ in range(2):
        for (batch,) in loader:
            seen.append(batch[0].item())
            values += 1
    assert seen == list(range(8))
