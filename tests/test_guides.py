"""Follow the README and each guide as a new user does, in a folder that holds only examples/."""

import contextlib
import io
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support import commands, manual
from tests.support.forked import TORCHRUN, forked_python
from tests.support.pixels import one_thread  # noqa: F401
from tests.support.scripts import REPOSITORY

#: A figure that may differ between machines: a loss, a price or a share.
FIGURE = r"\d+(?:[.,]\d+)+|\d+%"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Runs a guide's blocks in order, and yields what each command printed."""
    shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "examples")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def follow(name, bucket="s3://my-bucket"):
        names = {}
        for language, text in manual.written_blocks(REPOSITORY / f"docs/guides/{name}.md"):
            assert language in ("console", "python", "csv")
            if language == "python":
                names = runpy.run_path(str(commands.write(Path(f"block{len(names)}.py").absolute(), text)), names)
            text = text.replace("s3://my-bucket", bucket)
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                printed = output_of(command)
                assert looks_like(printed, shown), f"{command} printed:\n{printed}"
                yield printed

    return follow


def output_of(command):
    """Importing torch takes longer than most commands, so only those that need a process of their own get one."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "torchrun":
        return forked_python(*TORCHRUN, "--local-addr=127.0.0.1", *arguments).stdout
    if arguments[0] == "examples/houses_predict.py":
        return forked_python(*arguments).stdout
    if arguments[0] in ("run", "doctor"):
        done = subprocess.run(
            [sys.executable, "-m", "gpufeed", *arguments], capture_output=True, encoding="utf-8", timeout=300
        )
        status, out, err = done.returncode, done.stdout, done.stderr
    elif program == "gpufeed":
        status, out, err = commands.run(*arguments)
    else:
        with contextlib.redirect_stdout(io.StringIO()) as printed, mock.patch.object(sys, "argv", arguments):
            runpy.run_path(arguments[0], run_name="__main__")
        return printed.getvalue()
    assert status == 0, out + err
    return out + "".join(re.findall(r"^gpufeed.*\n", err, re.MULTILINE))


def looks_like(printed, shown):
    """In `shown`, three dots stand for any text."""
    printed, shown = (re.sub(FIGURE, "#", " ".join(text.split())) for text in (printed, shown))
    return re.fullmatch(".*".join(re.escape(part.strip()) for part in shown.split("...")), printed)


def figures(text, before):
    return [float(number.replace(",", "")) for number in re.findall(rf"{before} ([\d.,]*\d)", text)]


def learns(text, factor=2):
    losses = figures(text, "loss")
    return losses[-1] < losses[0] / factor


def test_every_guide_has_a_test():
    assert {f"test_{page.stem.replace('-', '_')}" for page in manual.GUIDES} <= set(globals())


def test_the_readmes_first_python_runs_in_an_empty_folder(tmp_path):
    script = commands.write(tmp_path / "first.py", manual.blocks(manual.README, "python")[0])
    printed = forked_python(script, cwd=tmp_path).stdout
    assert printed.startswith("engine    resident")
    assert figures(printed, "loss")[0] < 0.01


def test_existing_script(follow):
    _, swapped = follow("existing-script")
    assert learns(swapped)
    assert Path("preview.png").exists()


def test_timm(follow):
    (printed,) = follow("timm")
    assert min(figures(printed, "accuracy")) > 80


def test_segmentation_detection(follow):
    *_, segmentation, detection, _ = follow("segmentation-detection")
    assert learns(segmentation) and learns(detection, 1.1)
    assert Path("segmentation.png").exists() and Path("mosaic.png").exists()


def test_tables(follow):
    *_, trained, predicted = follow("tables")
    assert figures(trained, "houses:")[0] < 12_000  # the noise in the prices alone gives 6,400
    # The made-up prices are the area times the district's rate, and 500 for each year after 1950.
    assert figures(predicted, r"N[12]:") == pytest.approx([100 * 5200 + 500 * 40, 60 * 2500 + 500 * 35], rel=0.1)
    (sample,) = manual.blocks(REPOSITORY / "docs/guides/tables.md", "csv")
    assert Path("data/houses/sold.csv").read_text().startswith(sample)


def test_large_data(follow, s3):
    steps = follow("large-data", f"{s3.url}/data")
    next(steps)
    s3.publish()
    next(steps)
    assert len(set(s3.fetched(".jpg"))) == 120
    s3.requests.clear()
    _, resumed = steps
    assert figures(resumed, "accuracy")[-1] > 90
    assert s3.requests and not s3.fetched(".jpg")


def test_hugging_face(follow):
    (printed,) = follow("hugging-face")
    assert figures(printed, "\nloss")[-1] < 0.3  # guessing gives 1.1


def test_sound(follow):
    pytest.importorskip("soxr")
    printed, *_ = follow("sound")
    assert figures(printed, "accuracy")[-1] > 90


def test_weather(follow):
    printed, _ = follow("weather")
    assert figures(printed, "loss")[-1] < 0.2  # the mean alone gives 0.68


def test_video(follow):
    printed, _ = follow("video")
    assert figures(printed, "accuracy")[-1] > 90  # guessing, or looking at one frame, gives 50
