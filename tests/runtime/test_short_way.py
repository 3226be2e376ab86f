"""A batch takes a short way, on which Python runs for the batch and never for an image."""

import io
import sys
import tarfile
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.backends import running
from tests.support.pixels import pictures

PACKAGE = str(Path(gpufeed.__file__).parent)
STEPS = [T.RandomResizedCrop(64), T.RandomHorizontalFlip(), T.Normalize([0.5] * 3, [0.25] * 3)]
COUNT = 16


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("way"), []
    (root / "photos" / "a").mkdir(parents=True)
    with tarfile.open(root / "shard.tar", "w") as shard:
        for number, pixels in enumerate(pictures(COUNT, 3, 80, 96)):
            Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), "JPEG")
            files.append(file.getvalue())
            (path := root / "photos" / "a" / f"{number}.jpg").write_bytes(files[-1])
            shard.add(path, path.name)
    pq.write_table(
        pa.table({"image": [{"bytes": one, "path": None} for one in files]}), root / "a.parquet", row_group_size=5
    )
    return root


SOURCES = {
    "files": lambda root: sources.ImageFolder(root / "photos"),
    "tar": lambda root: sources.WebDataset(root / "shard.tar"),
    "parquet": lambda root: sources.ImageTable(root / "a.parquet", file="image"),
}


class Calls:
    """While it is `on`: the Python calls on all threads, the package's files that they are in, and the deepest."""

    on, count, depth = False, 0, 0

    def __init__(self):
        self.files = set()

    def __call__(self, frame, event, argument):
        if self.on and event == "call":
            self.count += 1
            names = []
            while frame is not None:
                names += [frame.f_code.co_filename] * frame.f_code.co_filename.startswith(PACKAGE)
                frame = frame.f_back
            self.files.update(names)
            self.depth = max(self.depth, len(names))


def in_mid_pass(pipeline, size, **arguments):
    """The calls for four batches."""
    calls, order = Calls(), torch.arange(24 * size) % COUNT
    threading.setprofile(calls)
    sys.setprofile(calls)
    try:
        with gpufeed.DataLoader(
            pipeline, size, sampler=order.tolist(), device="cpu", num_workers=2, **arguments
        ) as loader:
            batches = iter(loader)
            for on in [False] * 8 + [True] * 4:
                calls.on = on
                next(batches)
                for job in batches._prefetcher._jobs:
                    job.future.result()
            calls.on = False
    finally:
        threading.setprofile(None)
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize(
    ("source", "arguments"),
    [*((name, {"engine": "torch"}) for name in SOURCES), ("files", {"engine": "dali"}), ("files", {"cache": True})],
)
def test_python_calls_do_not_grow_with_the_batch(root, source, arguments):
    if arguments.get("engine") == "dali":
        pytest.importorskip("nvidia.dali")
    pipeline = Pipeline(SOURCES[source](root), STEPS)
    small, large = (in_mid_pass(pipeline, size, **arguments).count for size in (256, 768))
    assert large - small < 100  # one call for each image would add 2,048


def test_a_jpeg_batch_visits_few_files_and_goes_few_calls_deep(root):
    calls = in_mid_pass(Pipeline(SOURCES["files"](root), STEPS), 64, engine="torch")
    assert len(calls.files) <= 24, sorted(calls.files)
    assert calls.depth <= 14


def test_steps_are_fused_and_given_to_backends_once_for_a_plan(root, monkeypatch):
    worked_out, remember = [], running._remember
    monkeypatch.setattr(running, "_remember", lambda *given: worked_out.append(given[1]) or remember(*given))
    steps = [T.Resize(70), T.RandomHorizontalFlip(), T.CenterCrop(64), *STEPS[2:]]
    in_mid_pass(Pipeline(SOURCES["files"](root), steps), 64, engine="torch")
    assert len(set(worked_out)) == 2 and len(worked_out) <= 4  # two threads may both be the first
