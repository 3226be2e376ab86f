import itertools
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from gpufeed import ConfigError, DataLoader, GpufeedError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base import devices
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from gpufeed.decoders.dali import graph, trial
from gpufeed.decoders.dali.program import GraphSpec
from gpufeed.planning import planner, sizing
from gpufeed.planning.plan import Plan
from tests.support.pipelines import assert_same, loader_for, write_folder

dali = pytest.importorskip("nvidia.dali")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "trials", {})
    monkeypatch.setattr(planner, "_engines_to_try", lambda fetcher, device: ["dali", "torch"])  # as on a GPU
    write_folder(tmp_path)
    return tmp_path


def test_where_dali_is_preferred_auto_takes_it_and_explains_what_runs_in_the_graph(folder):
    steps = [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.Normalize([0.5], [0.5])]
    plan = loader_for("dali", folder, steps, engine="auto").explain()
    assert (plan.engine, str(plan).count("DALI on cpu"), "float32 [4, 3, 64, 64]" in str(plan)) == ("dali", 4, True)
    text = str(loader_for("dali", folder, [steps[0], T.ColorJitter(hue=0.1), steps[2]]).explain())
    assert (text.count("DALI on cpu"), text.count("native on cpu")) == (2, 2)


def test_without_dali_auto_uses_torch_and_says_so(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    loader = loader_for("dali", folder, engine="auto", seed=0)
    assert (loader.explain().engine, "DALI is not installed" in str(loader.explain())) == ("torch", True)
    with pytest.warns(UserWarning, match="DALI is not installed"):
        assert_same(loader, loader_for("torch", folder, seed=0))
    with pytest.raises(ConfigError, match="dali engine cannot run this: DALI is not installed"):
        list(loader_for("dali", folder))


def test_when_dali_fails_on_its_first_batch_auto_goes_on_with_torch(folder, monkeypatch):
    def fail(self):
        raise RuntimeError("CUDA driver version is insufficient")

    loader = loader_for("dali", folder, engine="auto", seed=0)
    assert loader.explain().engine == "dali"
    monkeypatch.setattr(dali.Pipeline, "run", fail)
    with pytest.warns(UserWarning, match="driver version is insufficient.*torch engine"):
        assert_same(loader, loader_for("torch", folder, seed=0))
    assert loader.explain().engine == "torch"
    with pytest.raises(GpufeedError, match=r"dali engine failed.*insufficient"):
        list(loader_for("dali", folder))


@pytest.mark.parametrize("roi_decoding", ["0", "1"])
def test_every_gpu_graph_serialises_with_all_its_work_on_the_gpu(monkeypatch, roi_decoding):
    monkeypatch.setenv("GPUFEED_DALI_ROI_DECODING", roi_decoding)
    placed = {"mixed": dali.ops.mixed_ops(), "gpu": dali.ops.gpu_ops()}
    windows = [
        (False, None),
        (True, None),
        (True, ("bilinear", False)),
        (True, ("bicubic", True)),
        (False, ("bilinear", True)),
    ]
    finishes = [None, (torch.float32, (0.0,), (255.0,), False), (torch.float16, (1.0,), (2.0,), True)]
    for mode, window, flips, finish in itertools.product(["rgb", "gray"], windows, [False, True], finishes):
        pipeline = graph.build(GraphSpec(mode, *window, flips, finish), True, None, 4, 1, (500, 600))
        assert pipeline.serialize()
        working = [node._op for node in pipeline._ops if "ExternalSource" not in type(node._op).__name__]
        assert [op.device for op in working] == ["mixed"] + ["gpu"] * (len(working) - 1)
        assert all(op.schema_name in placed[op.device] for op in working)


@pytest.mark.parametrize(("asked", "on_gpu", "regions"), [(None, True, False), ("1", True, True), (None, False, True)])
def test_a_gpu_decodes_regions_only_when_asked_to_and_reserves_little(monkeypatch, asked, on_gpu, regions):
    monkeypatch.delenv("GPUFEED_DALI_ROI_DECODING", raising=False)
    if asked:
        monkeypatch.setenv("GPUFEED_DALI_ROI_DECODING", asked)
    pipeline = graph.build(GraphSpec("rgb", True, ("bilinear", True)), on_gpu, None, 4, 1, (500, 600))
    pipeline.serialize()
    (decoder,) = (node._op for node in pipeline._ops if "decoders" in getattr(node._op, "schema_name", ""))
    assert ("Slice" in decoder.schema_name) == regions
    if on_gpu:
        assert decoder._init_args["device_memory_padding"] == decoder._init_args["host_memory_padding"] == 2**20
        assert [decoder._init_args[f"preallocate_{side}_hint"] for side in ("height", "width")] == [500, 600]


@pytest.mark.parametrize(("engine", "decoder"), [("resident", "DALI"), ("torch", "libjpeg-turbo")])
def test_explain_names_the_decoder_that_fills_the_cache(folder, monkeypatch, engine, decoder):
    runs, run = [], graph.Graph.run
    loader = loader_for("torch-cached", folder, engine=engine)
    assert f"{decoder} on" in str(loader.explain()).split("steps     decode")[1].splitlines()[0]
    monkeypatch.setattr(graph.Graph, "run", lambda *given: runs.append(1) or run(*given))
    list(loader)
    assert bool(runs) == (decoder == "DALI")


def test_making_a_plan_reads_no_file_and_starts_nothing(folder, monkeypatch):
    loader = loader_for("dali-cached", folder)
    shutil.rmtree(folder)
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    before, resources = threading.active_count(), loader._resources
    plan = resources.planner.parts.plan(loader.dataset._recipe, loader, torch.device("cpu"))
    assert (plan.decoders[0].name, plan.backend, list(plan.store.caches)) == ("dali", "native", ["image"])
    assert threading.active_count() <= before
    assert process.trials == resources.holdings._held == {}


@pytest.mark.parametrize("failures", [1, 1000])
def test_a_lack_of_memory_in_dali_is_one_and_blames_no_file(folder, monkeypatch, failures):
    loader, runs, run = loader_for("dali", folder, batch_size=22, seed=0), [], dali.Pipeline.run
    expected = list(loader_for("dali", folder, batch_size=22, seed=0))

    def scarce(self):
        runs.append(self)
        if len(runs) <= failures:
            raise RuntimeError("Critical error in pipeline:\nCan't allocate 1073741824 bytes on device 0.")
        return run(self)

    monkeypatch.setattr(dali.Pipeline, "run", scarce)
    monkeypatch.setattr(Plan, "runs_into_next_epoch", False)
    if failures == 1:
        assert_same(loader, expected)
    else:
        with pytest.raises(torch.OutOfMemoryError, match=r"Lower `batch_size`.*Can't allocate") as caught:
            list(loader)
        assert ".jpg" not in str(caught.value)
    assert len(runs) == 2


@pytest.mark.parametrize(("side", "slices"), [(40, True), (60, False)])
def test_without_region_decoding_the_resize_takes_its_region_unless_that_would_show(
    tmp_path, monkeypatch, side, slices
):
    monkeypatch.setenv("GPUFEED_DALI_ROI_DECODING", "0")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 100, 3), np.uint8)).save(tmp_path / "a.png")
    pipeline = Pipeline(sources.ImageFolder([tmp_path / "a.png"]), [T.CenterCrop(side), T.Resize(96)])
    specs, build = [], graph.build
    expected = list(DataLoader(pipeline, engine="torch", device="cpu"))
    monkeypatch.setattr(graph, "build", lambda *given: specs.append(given[0]) or build(*given))
    assert_same(DataLoader(pipeline, engine="dali", device="cpu"), expected, levels=1)
    assert specs[-1].crops == slices


def test_the_cards_decoder_gets_less_as_the_host_has_more_threads(monkeypatch):
    monkeypatch.delenv("GPUFEED_DALI_HW_DECODER_LOAD", raising=False)
    assert [round(graph.hardware_share(threads), 2) for threads in (4, 70)] == [0.65, 0.12]
    monkeypatch.setenv("GPUFEED_DALI_HW_DECODER_LOAD", "0")
    assert graph.hardware_share(4) == 0


def test_the_copy_from_dali_waits_without_the_gil(monkeypatch):
    calls, running = [], graph.Graph(GraphSpec("rgb"), torch.device("cpu"), 1, 1, (8, 8))
    output = SimpleNamespace(shape=lambda: [(8, 8, 3)], copy_to_external=lambda *given, **named: calls.append(named))
    running.on_gpu, running._pipeline = True, SimpleNamespace(feed_input=lambda *given: None, run=lambda: [output])
    monkeypatch.setattr(devices, "stream_handle", lambda device: 1)
    monkeypatch.setattr(devices, "drain", lambda device: calls.append("drain"))
    running.run([np.zeros(4, np.uint8)], {}, Workspace(torch.device("cpu", 0)))
    assert calls == [{"non_blocking": True}, "drain"]


@pytest.mark.parametrize(("memory", "piece", "block"), [(8 * 2**30, 2**28, 1), (80 * 2**30, 80 * 2**25, 4)])
def test_pieces_and_blocks_follow_the_card_and_not_only_the_cores(folder, monkeypatch, memory, piece, block):
    monkeypatch.setattr(sizing, "cores_per_rank", lambda: 128)
    monkeypatch.setattr(devices, "total_bytes", lambda device: memory)
    loader, card = loader_for("dali-cached", folder, [T.Resize((224, 224))], batch_size=64), torch.device("cuda", 0)
    plan = loader._resources.planner.parts.plan(loader.dataset._recipe, loader, card)
    assert (plan.piece_bytes, plan.block) == (piece, block)


def test_for_a_card_dali_is_tried_once_and_in_another_process(monkeypatch):
    monkeypatch.setattr(trial.devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(trial.devices, "identity", lambda device: "a card")
    monkeypatch.setattr(trial, "Graph", lambda *given: pytest.fail("DALI ran in this process"))
    for _ in range(2):
        monkeypatch.setattr(process, "trials", {})
        assert trial.dali_problem(torch.device("cpu")) is None
        monkeypatch.setattr(subprocess, "Popen", lambda *given, **named: pytest.fail("the verdict was not kept"))


def test_a_lack_of_memory_is_no_verdict_on_dali(monkeypatch):
    def scarce(self):
        raise RuntimeError("Critical error in pipeline:\nCan't allocate 1073741824 bytes on device 0.")

    monkeypatch.setattr(process, "trials", {})
    with monkeypatch.context() as full:
        full.setattr(dali.Pipeline, "run", scarce)
        with pytest.raises(Exception, match="Can't allocate"):
            trial.dali_problem(torch.device("cpu"))
    assert trial.dali_problem(torch.device("cpu")) is None
