"""12-megapixel JPEGs: resize 256, centre crop, normalise, at batch 64."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import imagenet
from footprint import apart, peak_resident
from harness import Row, Run, main
from imagenet import BATCH, V1, V2

import gpufeed
from gpufeed.backends.dali.decoder import dali_problem
from gpufeed.tools.bench import generated
from gpufeed.tools.bench.contenders import ours
from gpufeed.tools.bench.host import cpu_seconds

GIB = 2**30


def photos(run: Run) -> Path:
    """At this quality they take about 3 MB each, as a phone's do."""
    count = run.size(2 * BATCH, 4)
    return run.kept(
        f"large-{count}", lambda root: generated.write_photos(root, count, [(4000, 3000), (3000, 4000)], 85)
    )


def cpu_time(run: Run) -> Iterator[Row]:
    """Over whole passes, as a batch takes seconds. Workers would only add to the stock loader's CPU time."""
    root, times = photos(run), {}
    contenders = [
        *imagenet.torchvision_loaders(run, root, imagenet.validation, workers=[0]),
        ours("gpufeed", imagenet.pipeline(root, imagenet.validation), run.device, BATCH, shuffle=True),
    ]
    for contender in contenders * 2:
        began, count = cpu_seconds(), sum(len(images) for images, _ in contender.build())
        times[contender.name] = min(times.get(contender.name, 1e9), 1000 * (cpu_seconds() - began) / count)
    for baseline, at_least in (V1, 3), (V2, None):
        value, cells = (
            times[baseline] / times["gpufeed"],
            (f"{name}: {times[name]:.0f} ms" for name in ("gpufeed", baseline)),
        )
        target = (f"≥ {at_least}×", value >= at_least) if at_least else ()
        yield Row("12-megapixel photos, CPU time for each", *cells, f"{value:.2f}×", *target)


def peak(root: Path, engine: str) -> int:
    loader = gpufeed.DataLoader(imagenet.pipeline(root, imagenet.validation), BATCH, device="cpu", engine=engine)
    for _ in range(2):
        for _ in loader:
            pass
    return peak_resident()


def memory(run: Run) -> Iterator[Row]:
    for engine in ["auto"] if dali_problem(run.device) else ["auto", "dali"]:
        most = apart(peak, photos(run), engine) / GIB
        target = ("< 1.6 GiB", most < 1.6) if engine == "auto" else ()
        yield Row("12-megapixel photos, the whole process's peak", f"{engine} engine", "", f"{most:.2f} GiB", *target)


if __name__ == "__main__":
    main(__doc__, cpu_time, memory)
