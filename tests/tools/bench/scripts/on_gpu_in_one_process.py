"""Run benchmarks/on_gpu.py without DALI and albumentations, with all its parts in this process."""

import runpy
import sys
from pathlib import Path
from unittest import mock

from torch import nn

from tests.support.scripts import REPOSITORY

sys.modules["nvidia.dali"] = sys.modules["albumentations"] = None
sys.path.insert(0, str(REPOSITORY / "benchmarks"))

import on_gpu  # noqa: E402

#: As pytest writes it. The suite itself runs tests/cuda, so here they are only imported.
JUNIT = """<testsuites><testsuite>
<testcase classname="a" name="passes"/>
<testcase classname="a" name="skips"><skipped message="needs a GPU"/></testcase>
</testsuite></testsuites>"""


def supervised(command, seconds):
    if "pytest" in command:
        for path in (REPOSITORY / "tests/cuda").glob("*.py"):
            runpy.run_path(str(path))
        Path(command[command.index("--junitxml") + 1]).write_text(JUNIT)
    else:
        with mock.patch.object(sys, "argv", list(map(str, command))):
            assert on_gpu.main() == 0
    return "done", ""


def small_model(name, num_classes):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))


with (
    mock.patch.object(on_gpu, "supervised", supervised),
    mock.patch("torchvision.models.get_model", small_model),
    mock.patch("gpufeed.tools.bench.host._LOOK_S", 0.002),
):
    sys.exit(on_gpu.main())
