"""What a batch of cached images of different sizes asks of a GPU, whatever its size."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends.torch import backend
from gpufeed.base import devices
from gpufeed.runtime.batch import BatchMaker
from tests.support.pixels import needs_the_interpreter

COUNT = 256
CROP, NORMALIZE = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()], T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.2])
JITTER, POLICY = T.ColorJitter(0.4, 0.4, 0.4, 0.1), [T.TrivialAugmentWide(), NORMALIZE, T.RandomErasing()]
#: The steps after the cached resize, and the most launches on `triton` and on `torch`.
PIPELINES = {
    "crop": ([*CROP, NORMALIZE], 3, 100),
    "jitter after": ([*CROP, JITTER, *POLICY], 12, 350),
    "jitter before": ([JITTER, *CROP, *POLICY], 12, 350),
    "detection": (None, 12, 350),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("launches"), np.random.default_rng(0)
    for number in range(COUNT):
        Image.new("RGB", rng.integers(250, 500, 2).tolist()).save(root / f"{number}.jpg")
    rows = (f"{number}.jpg,thing,5,6,90,99" for number in range(COUNT))
    (root / "labels.csv").write_text("\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
    return root


class Launches(TorchDispatchMode):
    """Counts the operations that compute on the meta device, the uploads, and the bytes of the largest result."""

    count = uploads = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_meta and not function.is_view:
            self.count += "empty" not in str(function)
            self.uploads += any(isinstance(given, torch.Tensor) and given.is_cpu and given.ndim for given in args)
            self.largest = max(self.largest, result.nbytes)
        return result


def counted(name, root, monkeypatch, counter, **arguments):
    """A counter for each batch of the second epoch, at two batch sizes."""
    if PIPELINES[name][0] is None:
        file = Path(__file__).parents[2] / "pipelines" / "detection_csv.yaml"
        settings = {"source.path": root / "labels.csv", "source.root": root, "splits.val.fraction": 0.004}
        pipeline = gpufeed.load(
            file, overrides={key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
        ).dataset
    else:
        pipeline = Pipeline(
            sources.ImageFolder(sorted(root.glob("*.jpg")), labels=[0] * COUNT), [T.Resize(256), *PIPELINES[name][0]]
        )
    arguments |= {"cache": True, "engine": "torch", "seed": 0, "memory_budget": "1GB"}
    list(filled := gpufeed.DataLoader(pipeline, 128, **arguments))
    found, batches = {}, BatchMaker.stages

    def counting(self, request, fetched):
        with counter() as counts:
            made = batches(self, request, fetched)
        found.setdefault(len(request.indices), counts)
        return made

    monkeypatch.setattr(BatchMaker, "stages", counting)
    # A detection batch keeps its full sizes, so the torch backend would take a larger one in pieces.
    sizes = (40, 64) if name == "detection" else (160, 256)
    for size in sizes:
        list(gpufeed.DataLoader(pipeline, size, sampler=np.arange(size) % len(pipeline), **arguments))
    return filled.explain().backend, [found[size] for size in sizes]


@pytest.mark.parametrize("name", PIPELINES)
def test_the_torch_backend_has_few_launches_and_one_table(root, monkeypatch, name):
    ran, counts = counted(name, root, monkeypatch, Launches, device="meta")
    launches = [one.count for one in counts]
    assert ran == "torch"
    assert launches[0] == launches[1] <= PIPELINES[name][2]
    assert max(one.uploads for one in counts) == 2  # the table, and the labels' rows or the boxes


def test_the_torch_backends_temporaries_are_bounded(monkeypatch):
    monkeypatch.setattr(backend, "_DEVICE_PIECE", 2**22)
    images = sources.Arrays(
        {"image": {"path": torch.zeros(1, 3, 400, 500, dtype=torch.uint8).expand(64, -1, -1, -1), "kind": "image"}}
    )
    loader = gpufeed.DataLoader(Pipeline(images, [JITTER, T.Resize(20)]), 64, device="meta")
    with Launches() as launches:
        list(loader)
    assert 2**22 < launches.largest <= 4 * 2**22


@needs_the_interpreter
@pytest.mark.parametrize("name", PIPELINES)
def test_the_triton_backend_has_few_launches_and_one_table(root, monkeypatch, name):
    from gpufeed.backends.triton import kernels

    own, send = threading.local(), devices.send_together

    class Counts:
        count = uploads = 0

        def __enter__(self):
            own.counts = self
            return self

        def __exit__(self, *error):
            own.counts = None

    def note(what):
        if getattr(own, "counts", None):
            setattr(own.counts, what, getattr(own.counts, what) + 1)

    monkeypatch.setenv("GPUFEED_BACKEND", "triton")
    monkeypatch.setattr(type(kernels.run_passes), "run", lambda *given, **named: note("count"))
    monkeypatch.setattr(devices, "send_together", lambda *given: note("uploads") or send(*given))
    ran, counts = counted(name, root, monkeypatch, Counts, device="cpu")
    assert ran == "triton"
    assert all(0 < one.count <= PIPELINES[name][1] and one.uploads == 1 for one in counts)


@pytest.mark.parametrize("capability", [75, 86, 90, 120])
def test_every_triton_kernel_compiles_without_spills(capability):
    pytest.importorskip("triton")
    script, environment = Path(__file__).with_name("compile_for_cards.py"), {**os.environ, "TRITON_INTERPRET": "0"}
    needs = json.loads(subprocess.check_output([sys.executable, script, str(capability)], env=environment))
    assert {name.split()[1] for name in needs} == {"run_passes", "measure"}
    for name, need in needs.items():
        assert need["STACK"] == need["LOCAL"] == 0 < need["REG"] <= 128, name
        assert need["SHARED"] == 0 or "measure" in name, f"{name} moves values between threads"
