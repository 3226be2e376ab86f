import itertools
import shutil
import sys
import threading

import pytest
import torch

from gpufeed import ConfigError, GpufeedError
from gpufeed import transforms as T
from gpufeed.base.process import process
from gpufeed.decoders.dali import graph
from gpufeed.decoders.dali.program import GraphSpec
from gpufeed.planning import planner
from tests.support.pipelines import assert_same, loader_for, write_folder

dali = pytest.importorskip("nvidia.dali")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "trials", {})
    monkeypatch.setattr(planner, "_preference", lambda recipe, device: ["dali", "torch"])  # as on a GPU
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
