"""Kernels are compiled once for all processes, with a word to the user, and by a shortened Numba."""

import gc
import multiprocessing
import sys
import threading
from pathlib import Path

import numba
import pytest
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_machinery import _pass_registry
from numba.core.cpu import CPUContext

from gpufeed.base import compiling, numba_pipeline
from gpufeed.base.process import process
from gpufeed.base.progress import seconds_compiling

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
SOURCE = """
import numpy as np
from gpufeed.base.pointers import helper, larger

@helper
def times(value, factor):
    return value * factor

def double(value):
    return times(larger(value, 0), 2)

def multiplying(factor):
    def multiply(value):
        return times(value, factor)
    return multiply

def with_numpy(count):
    return np.arange(count).sum()
"""


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """Functions that no process has compiled yet."""
    (file := tmp_path / "fresh.py").write_text(SOURCE)
    monkeypatch.setattr(process, "said", set())
    module = type(sys)("fresh")
    monkeypatch.setitem(sys.modules, "fresh", module)
    exec(compile(SOURCE, str(file), "exec"), vars(module))
    return module


def call(function, value):
    return compiling.compiled(function, (numba.int64,), (Path(function.__code__.co_filename),)).ctypes(value)


def in_children(count, function):
    def work():
        assert call(function, 21) == 42

    children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    return children


def assert_succeed(children):
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * len(children)


def test_one_process_compiles_and_says_so_and_a_later_one_is_silent(kernels, capfd):
    assert_succeed(in_children(3, kernels.double))
    assert capfd.readouterr().err.count("compiling kernels") == 1
    assert call(kernels.double, -4) == 0
    assert capfd.readouterr() == ("", "")


def test_a_process_says_it_once_and_each_closure_is_a_kernel_of_its_own(kernels, capfd):
    before = seconds_compiling()
    assert [call(kernels.multiplying(factor), 5) for factor in (2, 3)] == [10, 15]
    assert capfd.readouterr().err.count("gpufeed") == 1
    assert seconds_compiling() > before and gc.isenabled()


def test_a_suspended_process_is_not_waited_for_for_ever(kernels, capfd, monkeypatch):
    monkeypatch.setattr(compiling, "_PATIENCE_S", 0.1)
    with FileLock(Path(FunctionCache(kernels.double).cache_path, "gpufeed.lock")):
        assert call(kernels.double, 4) == 8
    assert "waiting for another process" in capfd.readouterr().err


def test_a_fork_beside_a_thread_that_compiles_gives_a_child_that_can(kernels, monkeypatch):
    begun, real = threading.Event(), numba_pipeline.KernelCompiler.define_pipelines
    monkeypatch.setattr(numba_pipeline.KernelCompiler, "define_pipelines", lambda self: begun.set() or real(self))
    (thread := threading.Thread(target=call, args=(kernels.multiplying(7), 1))).start()
    assert begun.wait(60)
    assert_succeed(in_children(1, kernels.double))
    thread.join()


def test_a_folder_that_cannot_be_written_costs_a_warning(kernels, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(FunctionCache, "save_overload", full)
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert call(kernels.double, 4) == 8


def test_a_kernel_may_still_use_numpy(kernels):
    assert call(kernels.with_numpy, 10) == 45


def test_a_plain_kernel_is_optimised_once_and_without_the_rest_of_numba(kernels, monkeypatch):
    call(kernels.multiplying(2), 1)  # Numba compiles its own runtime first
    for owner, name in [
        (CPUContext, "load_additional_registries"),
        (JITCodeLibrary, "_optimize_functions"),
        (JITCodeLibrary, "_optimize_final_module"),
    ]:
        monkeypatch.setattr(owner, name, None)
    assert call(kernels.double, 4) == 8
    assert {kind.name() for kind in _pass_registry._registry} >= numba_pipeline.UNUSED_PASSES
