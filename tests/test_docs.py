"""The code, the YAML and the commands in the manual run, and its links lead somewhere."""

import inspect
import itertools
import json
import os
import re
import runpy
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from ruamel.yaml import YAML
from torch.utils import data
from torchvision.transforms import v2

import gpufeed
from docs import generate
from gpufeed import sources
from tests.support import datasets, hub
from tests.support.array_files import write_samples
from tests.support.commands import run, write
from tests.support.manual import GUIDES, README, RECIPES, REFERENCE, blocks
from tests.support.poses import write_pairs
from tests.support.torchvision_files import write_cifar
from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]
PAGES = [README, *REFERENCE]


def pages_with(*languages):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, *languages)], ids=lambda page: page.name
    )


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the files that the manual names."""
    monkeypatch.chdir(tmp_path)
    for folder in "data/train", "data/val":
        datasets.classes(Path(folder), 4)
    write(Path("pipeline.yaml"), blocks(ROOT / "docs/pipelines.md", "yaml")[0])
    penguins = {"species": ["Adelie", "Gentoo"] * 10, "island": "Dream", "sex": "male", "mass": range(20), "year": 2007}
    pd.DataFrame(penguins).to_csv("penguins.csv", index=False)
    pd.DataFrame(penguins).drop(columns="species").to_csv("new.csv", index=False)
    write(Path("pipelines/table.yaml"), (ROOT / "pipelines/table.yaml").read_text("utf-8"))
    return tmp_path


def write_source(kind, monkeypatch):
    """The data for the manual's examples of one type of source."""
    if kind == "torchvision":
        write_cifar(Path("data"), monkeypatch)
    elif kind == "webdataset":
        for number in range(128):
            datasets.shard(Path(f"shards/train-{number:03}.tar"), 2)
    elif kind == "arrays":
        np.save("forecast.npy", np.zeros((4, 16, 16, 3), np.float32))
        np.savez("observed.npz", rain=np.zeros((4, 1, 16, 16), np.float32))
        np.save("hour.npy", np.arange(4))
        write_samples(Path("tiles/bands"), np.zeros((4, 5, 16, 16), np.uint16), "tiff")
        write_samples(Path("tiles"), np.zeros((4, 16, 16), np.uint8), name="cover_{:03}")
        with h5py.File("weather.nc", "w") as file:
            file["t2m"] = np.zeros((8, 16, 16), np.float32)
    elif kind == "segmentation":
        datasets.segmentation(Path("images"), Path("masks"), 2, (128, 64, 128))
    elif kind == "image_pairs":
        write_pairs(Path(), 2, 4, names=("DIV2K_train_LR_bicubic/X4/{}x4.png", "DIV2K_train_HR/{}.png"))
    elif kind == "coco":
        path = datasets.coco(Path("annotations/instances_train.json"), Path("train"), 2)
        content = json.loads(path.read_text())
        for annotation in content["annotations"]:
            annotation["segmentation"] = [[8, 12, 32, 12, 32, 36]]
        path.write_text(json.dumps(content))
    elif kind == "voc":
        datasets.voc(Path("Annotations"), Path("JPEGImages"), 2)
        write(Path("ImageSets/Main/train.txt"), "\n".join(datasets.stems(2)))
    elif kind == "yolo":
        datasets.yolo(Path("labels/train"), Path("images/train"), 2)
    elif kind == "table":
        weather = {"temperature": np.arange(300) + 0.5, "wind": 2.5, "station": "a"}
        pd.DataFrame(weather).to_csv("weather.csv", index=False)
        visits = {"patient": [*"abcde"] * 4, "year": [2022, 2023, 2024, 2025] * 5, "site": "north", "age": 50.5}
        frame = pd.DataFrame(visits | {"outcome": ["ill"] * 10 + ["well"] * 10})
        frame.to_csv("visits.csv", index=False)
    elif kind == "image_table":
        datasets.picture(Path("images/a.jpg"))
        write(Path("train.csv"), "image_id,tags\na,sky sea\n")
        write(Path("faces.csv"), "file,left_eye_x,left_eye_y,right_eye_x,right_eye_y\nimages/a.jpg,9,5,4,5\n")
        write(Path("images/metadata.jsonl"), '{"file_name": "a.jpg", "text": "The sky over the sea."}')
        hub.write_shards(Path("food101"), hub.dataset(3))
    elif kind in ("video_folder", "video_table"):
        write_video(Path("videos/pour/kitchen.mp4"), 8)
        write(Path("actions.csv"), "file,start,end,action\npour/kitchen.mp4,0.1,0.3,pour\n")
    elif kind.startswith("audio"):
        from tests.support.sounds import write_sounds

        write_sounds(Path("sounds"), [0.1, 0.2])
        write(Path("speech/train.csv"), "file,text\n../sounds/a/000.wav,Hello.\n")
    elif kind == "detection_csv":
        write(Path("labels.csv"), *blocks(ROOT / "docs/tables.md", "csv"))
        for name in "ab":
            datasets.picture(Path(f"images/{name}.jpg"), (640, 480))


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, "yaml"))
    ],
)
def test_each_piece_of_yaml_gives_a_batch_in_each_split(project, monkeypatch, request, text):
    if "s3://" in text:
        s3 = request.getfixturevalue("s3")
        datasets.classes(Path("photos"), 4)
        monkeypatch.setenv("S3_ENDPOINT", s3.options["endpoint_url"])
        text = text.replace("s3://my-bucket", s3.publish())
    if isinstance(YAML(typ="safe").load(text), list):
        text = f"transforms:\n{text}"
    for key, value in ("version", 1), ("source", "{type: image_folder, root: data/train}"):
        text += "" if re.search(f"^{key}:", text, re.MULTILINE) else f"{key}: {value}\n"
    if re.search("fraction|folds", text):
        datasets.classes(Path("data/train"), 20)
    written = YAML(typ="safe").load(text)
    write_source(written["source"]["type"], monkeypatch)
    for split in written.get("splits", [None]):
        with gpufeed.load(write(project / "shown.yaml", text), split) as loader:
            batch = next(iter(loader))
            *_, last = batch.values() if isinstance(batch, dict) else batch  # the first may be a list of views
            last = last["labels"] if isinstance(last, dict) else last
            assert len(last) == min(loader.batch_size, len(loader.dataset))


class Own(data.Dataset):
    """The attributes that the manual's `__getitem__` functions read."""

    def __init__(self, transform):
        self.paths = [datasets.picture(Path(f"photos/{number}.jpg")) for number in range(2)]  # only JPEGs stay encoded
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return Image.open(self.paths[index]), 0


@pages_with("python")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_each_pages_python_runs_in_order_and_its_loaders_give_batches(project, page):
    names = {"gpufeed": gpufeed, "sources": sources, "torch": torch, "os": os, "Image": Image}
    names |= {"dataset": data.TensorDataset(torch.zeros(8, 2), torch.arange(8)), "MyScans": Own}
    names |= {"pixels": np.zeros((4, 3, 16, 16), np.uint8), "labels": np.arange(4), "series": np.arange(30.0)}
    for number, text in enumerate(blocks(page, "python")):
        script = write(project / f"block{number}.py", text.replace('device="cuda"', 'device="auto"'))
        before, names = names, runpy.run_path(str(script), names)
        made = {name: value for name, value in names.items() if value is not before.get(name)}
        if "__getitem__" in made:
            shown = type("Shown", (Own,), {"__getitem__": made["__getitem__"]})
            made["loader"] = gpufeed.DataLoader(shown(v2.Compose([v2.Resize(224), v2.PILToTensor()])), 2)
            assert made["loader"].explain().accelerated == ("decode", "transforms")
        for loader in (value for value in made.values() if isinstance(value, gpufeed.DataLoader)):
            with loader:
                assert len(list(loader)) == len(loader)


@pages_with("sh", "console")
def test_each_pages_commands_succeed(project, page):
    datasets.detection_csv(Path("data/raccoon/labels.csv"), Path("data/raccoon/images"), 10)
    write(Path("train.csv"), Path("penguins.csv").read_text())
    lines = re.findall(r"^(?:\$ )?gpufeed ([^>\n]*)", "".join(blocks(page, "sh", "console")), re.MULTILINE)
    for command, *arguments in (shlex.split(line, comments=True) for line in lines):
        if command in ("bench", "doctor", "run"):  # they take long, and have tests of their own
            usage = run(command, "--help").out
            own = itertools.takewhile(lambda word: word not in ("train.py", "torchrun"), arguments)
            assert all(word in usage for word in own if word.startswith("--"))
            continue
        if command == "init" and "--out" not in arguments:
            Path("pipeline.yaml").unlink()
        result = run(command, *arguments)
        assert result.status == 0, (command, arguments, result.err)


def test_ci_runs_the_readmes_test_command():
    (command,) = (line for text in blocks(README, "sh") for line in text.splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci/run").read_text("utf-8").splitlines()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, *GUIDES, RECIPES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    assert page == README or f"({page.relative_to(ROOT).as_posix()})" in README.read_text("utf-8")


PUBLIC = [getattr(module, name) for module in (gpufeed, sources, gpufeed.transforms) for name in module.__all__]


@pytest.mark.parametrize(
    "public",
    [one for one in PUBLIC if callable(one) and one.__module__ != "gpufeed.errors"],
    ids=lambda public: public.__name__,
)
def test_each_argument_is_documented(public):
    assert sorted(generate.described(public)) == sorted(inspect.signature(public).parameters)


@pytest.mark.parametrize("page", generate.pages(), ids=lambda page: page.name)
def test_the_generated_parts_are_up_to_date(page):
    text = page.read_text("utf-8")
    assert generate.filled(text) == text, "Run `python docs/generate.py`."
