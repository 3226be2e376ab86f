"""Photos with boxes in a CSV file, for the detection example."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np
from harness import PIPELINES, Run
from PIL import Image

import gpufeed
from gpufeed.tools.bench import generated

CORNERS = ["xmin", "ymin", "xmax", "ymax"]


def _write(root: Path, count: int) -> None:
    rng, rows = np.random.default_rng(0), [["filename", "class", *CORNERS]]
    for path in generated.write_photos(root, count):
        with Image.open(path) as image:
            half = np.array(image.size) // 2
        for _ in range(rng.integers(1, 6)):
            corner, name = rng.integers(half), path.relative_to(root).as_posix()
            rows.append([name, rng.choice(["cat", "dog"]), *corner, *(corner + rng.integers(16, half))])
    with open(root / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)


def photos(run: Run) -> Path:
    count = run.size(600, 32)
    return run.kept(f"detection-{count}", lambda root: _write(root, count))


def example(run: Run) -> gpufeed.DataLoader:
    root = photos(run)
    paths = {"source.path": str(root / "labels.csv"), "source.root": str(root)}
    return gpufeed.load(PIPELINES / "detection_csv.yaml", overrides=paths, device=run.device)
