"""How Triton's kernels are launched, as far as a CPU can tell."""

import gc
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from gpufeed import transforms as T
from gpufeed.backends.base import DoesNotCompile, room_for
from gpufeed.backends.images import ImageBatch
from gpufeed.backends.triton.backend import TritonBackend
from gpufeed.base.process import process
from gpufeed.base.progress import seconds_compiling
from gpufeed.base.workspace import Workspace
from gpufeed.primitives import Convert
from tests.support.pixels import levels, lowered, needs_the_interpreter, pictures, run
from tests.support.programs import guarded

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@needs_the_interpreter
@pytest.mark.parametrize("sizes", [[(2, 3), (20, 16), (8, 8), (1, 65), (9, 15)], [(9, 15), (15, 9), (12, 12)]])
def test_each_image_gets_just_the_programs_that_it_needs(monkeypatch, sizes):
    from gpufeed.backends.triton import kernels, launching

    grids, real = [], type(kernels.run_passes).run
    monkeypatch.setattr(launching, "_INTERPRETED_SIZE", 64)
    monkeypatch.setattr(
        type(kernels.run_passes), "run", lambda *given, **named: grids.append(named["grid"]) or real(*given, **named)
    )
    images = guarded([pictures(1, 3, *size)[0] for size in sizes], 255, True, random.Random(0))
    steps = lowered([T.RandomHorizontalFlip()], images.geometry)[0]
    for ours, theirs in zip(run(steps, images, "triton").tensors(), run(steps, images).tensors(), strict=True):
        assert levels(ours, theirs) == 0
    assert grids == [(sum(-(-height * width // 64) for height, width in sizes), 1, 1)]


@needs_the_interpreter
@pytest.mark.parametrize(
    "text",
    [
        "Triton Error [CUDA]: out of memory",
        "Triton Error [CUDA]: operation not permitted when stream is capturing",
        "CUDA error: operation failed due to a previous error during capture",
        "[Errno 12] Cannot allocate memory",
    ],
)
def test_a_passing_error_is_raised_and_triton_stays_the_backend(monkeypatch, text):
    from gpufeed.backends.triton import kernels

    def fail(*given, **named):
        raise RuntimeError(text)

    monkeypatch.setattr(process, "trials", {})
    monkeypatch.setattr(type(kernels.run_passes), "run", fail)
    images, steps = ImageBatch.of(pictures(1, 3, 4, 4)), [Convert()]
    with pytest.raises(RuntimeError) as raised:
        TritonBackend().run(steps, images, room_for(steps, images, Workspace(), False), Workspace())
    assert str(raised.value) == text and not process.trials


def idle(target, number, added: tl.constexpr):
    """It is empty, because the interpreter leaves `tl` unfit for the compiler."""


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Triton's own compiler and launch code, on a driver that only notes the launches."""
    from triton.backends.compiler import GPUTarget

    launches = []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: lambda *given: launches.append((given[:4], given[9:])),
        utils=SimpleNamespace(
            load_binary=lambda *given: (1, 2, 32, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
            unload_module=lambda module: None,
        ),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(process, "said", set())
    yield SimpleNamespace(launches=launches, driver=driver)
    gc.collect()  # a compiled kernel asks the driver to unload it


def variants():
    from gpufeed.backends.triton.variants import Variants

    return Variants(triton.JITFunction(idle, do_not_specialize=["number"]), {"num_warps": 1})


def test_a_compiled_kernel_is_launched_in_the_same_way_without_a_lock(card, capfd):
    kernel, target, before = variants(), torch.zeros(4, dtype=torch.int32), seconds_compiling()
    arguments = target.device, (3, 2, 1), (target, 1), (5,)
    kernel.launch(*arguments)
    assert "compiling" in capfd.readouterr().err and (after := seconds_compiling()) > before
    with process.compiling:
        (thread := threading.Thread(target=kernel.launch, args=arguments, daemon=True)).start()
        thread.join(20)
        assert card.launches == [((3, 2, 1, 7), (target, 1, 5))] * 2
    assert seconds_compiling() == after

    process.said.clear()
    variants().launch(*arguments)  # as a later process would, which finds it on disk
    assert capfd.readouterr().err == ""


def test_a_kernel_that_cannot_be_loaded_does_not_compile_unless_memory_was_short(card):
    kernel, target, load = variants(), torch.zeros(4, dtype=torch.int32), card.driver.utils.load_binary
    for text, kind in [("out of memory", RuntimeError), ("device kernel image is invalid", DoesNotCompile)]:

        def fail(*given, text=text):
            raise RuntimeError(f"Triton Error [CUDA]: {text}")

        card.driver.utils.load_binary = fail
        with pytest.raises(kind, match=text):
            kernel.launch(target.device, (1, 1, 1), (target, 1), (5,))
    card.driver.utils.load_binary = load
    kernel.launch(target.device, (1, 1, 1), (target, 1), (5,))
    assert len(card.launches) == 1
