"""Which backend runs, and what happens where the best one cannot."""

import sys
import warnings

import numpy as np
import pytest
import torch

import gpufeed
from gpufeed import ConfigError, GpufeedError, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends import choice
from gpufeed.base.process import process
from gpufeed.base.workspace import Workspace
from tests.support.pipelines import assert_same, loader_for, write_folder
from tests.support.pixels import needs_the_interpreter


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(process, "trials", {})
    monkeypatch.setattr(process, "said", set())


@pytest.fixture
def triton_first(monkeypatch):
    """As on a GPU."""
    monkeypatch.setitem(choice._FUSED, "cpu", "triton")


def small_loader(**arguments):
    return loader_for("resident", None, [T.RandomCrop(8)], seed=0, sampler=range(3), **arguments)


def test_the_plan_names_the_backend_and_what_was_taken_over(tmp_path):
    write_folder(tmp_path)
    table = gpufeed.DataLoader(Pipeline(sources.Arrays({"x": np.ones(3)})))
    loaders = table, small_loader(), small_loader(device="meta"), loader_for("torch-cached", tmp_path, engine="auto")
    assert [(plan.engine, plan.backend, plan.accelerated) for plan in (loader.explain() for loader in loaders)] == [
        ("resident", None, ("gather",)),
        ("resident", "native", ("gather", "transforms")),
        ("resident", "torch", ("gather", "transforms")),
        ("torch", "native", ("decode", "transforms", "cache")),
    ]


def test_the_variable_holds_for_the_loaders_that_are_built_while_it_is_set(monkeypatch):
    monkeypatch.setenv("GPUFEED_BACKEND", "torch")
    forced = small_loader()
    monkeypatch.setenv("GPUFEED_BACKEND", "nativ")
    assert forced.explain().backend == "torch"
    with pytest.raises(ConfigError, match="Did you mean 'native'"):
        small_loader()


@pytest.mark.parametrize(
    ("name", "device", "cause"), [("native", "meta", "on the CPU"), ("triton", "cpu", "INTERPRET")]
)
def test_a_forced_backend_that_cannot_run_is_an_error(monkeypatch, name, device, cause):
    monkeypatch.setenv("GPUFEED_BACKEND", name)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match=f"asks for the {name} backend, but .*{cause}"):
        list(small_loader(device=device))


def test_without_numba_the_torch_backend_runs_and_that_is_said_once(monkeypatch):
    expected = list(small_loader())
    process.trials.clear()
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "gpufeed.backends.native.kernels")
    monkeypatch.delattr("gpufeed.backends.native.kernels")
    with pytest.warns(UserWarning, match="Numba is not installed.*torch backend") as said:
        for loader in (small_loader(), small_loader()):
            assert_same(loader, expected)
            assert loader.dataset[0][0].shape == (3, 8, 8)
    assert (len(said), loader.explain().backend) == (1, "torch")
    assert "Numba is not installed" in str(loader.explain())


@needs_the_interpreter
def test_a_triton_kernel_that_does_not_compile_leaves_its_work_to_torch(monkeypatch, triton_first):
    from gpufeed.backends.triton import kernels

    def fail(*given, **named):
        raise RuntimeError("Failed to find C compiler")

    loader = small_loader()
    assert loader.explain().backend == "triton"
    expected = list(small_loader())
    monkeypatch.setattr(type(kernels.run_passes), "run", fail)
    with pytest.warns(UserWarning, match="C compiler.*torch backend"):
        assert_same(loader, expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(small_loader())) == 1
    assert loader.explain().backend == "torch"
    process.trials.clear()
    monkeypatch.setenv("GPUFEED_BACKEND", "triton")
    with pytest.raises(GpufeedError, match="C compiler"):
        list(small_loader())


@needs_the_interpreter
def test_the_trial_passes_a_sound_card_and_notices_one_that_disagrees(monkeypatch):
    from gpufeed.backends.triton import launching

    backend, launch = choice.BACKENDS["triton"], launching.launch
    gpu_like = Workspace(torch.device("cpu", 0))
    assert backend.disagreement(gpu_like) is None

    def off_by_a_pixel(table, workspace):
        table.passes["numbers"][:, 1] += 1
        launch(table, workspace)

    monkeypatch.setattr(launching, "launch", off_by_a_pixel)
    assert "differ from the torch backend's" in backend.disagreement(gpu_like)
