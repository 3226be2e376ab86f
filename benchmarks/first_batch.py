"""The time to the first batch on a machine that has compiled nothing yet, and once it has."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from harness import Row, Run, main

SCRIPT = """
import sys, time, gpufeed
from gpufeed import sources, transforms as T
{imports}
pipeline = gpufeed.Pipeline(sources.ImageFolder(sys.argv[1]), {steps})
began = time.perf_counter()
next(iter(gpufeed.DataLoader(pipeline, 64, device=sys.argv[2])))
print(time.perf_counter() - began)
"""


def first_batch(run: Run, work: str, steps: str, imports: str = "") -> Iterator[Row]:
    command = [sys.executable, "-c", SCRIPT.format(imports=imports, steps=steps), str(run.photos()), str(run.device)]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "NUMBA_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder}
        for state in "nothing compiled", "compiled":
            seconds = float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)
            yield Row(f"the first batch: {work}", state, "", f"{seconds:.1f} s")


def crop(run: Run) -> Iterator[Row]:
    steps = "[T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.Normalize([0.5] * 3, [0.25] * 3)]"
    return first_batch(run, "resized crop, flip, normalise", steps)


def rand_augment(run: Run) -> Iterator[Row]:
    steps = "timm.data.create_transform(224, True, auto_augment='rand-m9-mstd0.5-inc1', re_prob=0.25, re_mode='pixel')"
    return first_batch(run, "timm's RandAugment", steps, "import timm.data")


if __name__ == "__main__":
    main(__doc__, crop, rand_augment)
