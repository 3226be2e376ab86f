"""12-megapixel JPEGs: resize 256, centre crop, normalise, at batch 64."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import imagenet
import numpy as np
from footprint import apart, peak_resident
from harness import Row, Run, main
from imagenet import BATCH, V1, V2
from PIL import Image

import gpufeed
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours
from gpufeed.tools.bench.host import cpu_seconds

GIB = 2**30


def photos(run: Run) -> Path:
    """Sharp down to the pixel, which makes 4.8 MB each."""
    count, shapes = run.size(BATCH, 4), [(4000, 3000), (3000, 4000)]
    return run.kept(f"large-{count}", lambda root: generated.write_photos(root, count, shapes, 85))


def write_enlarged(root: Path, originals: list[Path], count: int) -> None:
    """With a sensor's noise, they take about 2.7 MB each."""
    noise = np.random.default_rng(0).normal(0, 3, (3000, 4000, 1)).astype(np.float32)
    (root / "all").mkdir()
    for number, path in enumerate(itertools.islice(itertools.cycle(originals), count)):
        pixels = np.asarray(Image.open(path).convert("RGB").resize((4000, 3000))) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / "all" / f"{number}.jpg", quality=92)


def cpu_time(run: Run, work: str, root: Path) -> Iterator[Row]:
    """Over whole passes, as a batch takes seconds. Workers would only add to the stock loader's CPU time."""
    contenders, times = imagenet.torchvision_loaders(run, root, imagenet.validation, workers=[0]), {}
    contenders.append(ours("gpufeed", imagenet.pipeline(root, imagenet.validation), run.device, BATCH, shuffle=True))
    for contender in contenders * 2:
        began, count = cpu_seconds(), sum(len(images) for images, _ in contender.build())
        times[contender.name] = min(times.get(contender.name, 1e9), 1000 * (cpu_seconds() - began) / count)
    for baseline, at_least in (V1, 3), (V2, None):
        value = times[baseline] / times["gpufeed"]
        cells = (f"{name}: {times[name]:.0f} ms" for name in ("gpufeed", baseline))
        target = (f"≥ {at_least}×", value >= at_least) if at_least else ()
        yield Row(f"12 megapixels, {work}: CPU time for each", *cells, f"{value:.2f}×", *target)


def sharp(run: Run) -> Iterator[Row]:
    return cpu_time(run, "generated", photos(run))


def enlarged(run: Run) -> Iterator[Row]:
    folder, count = os.environ.get("GPUFEED_TEST_DATA"), run.size(BATCH, 4)
    if not folder:
        return iter([Row("12 megapixels, real photos enlarged", "", "", "did not run: set GPUFEED_TEST_DATA")])
    originals = sorted(Path(folder, "photos").glob("*/*"))
    root = run.kept(f"enlarged-{count}", lambda root: write_enlarged(root, originals, count))
    return cpu_time(run, "real photos enlarged", root)


def peak(root: Path, engine: str) -> int:
    loader = gpufeed.DataLoader(imagenet.pipeline(root, imagenet.validation), BATCH, device="cpu", engine=engine)
    for _ in range(4):
        for _ in loader:
            pass
    return peak_resident()


def memory(run: Run) -> Iterator[Row]:
    for engine in ["auto"] if dali_problem(run.device) else ["auto", "dali"]:
        most = apart(peak, photos(run), engine) / GIB
        target = ("< 1.6 GiB", most < 1.6) if engine == "auto" else ()
        yield Row("12-megapixel photos, the whole process's peak", f"{engine} engine", "", f"{most:.2f} GiB", *target)


if __name__ == "__main__":
    main(__doc__, sharp, enlarged, memory)
