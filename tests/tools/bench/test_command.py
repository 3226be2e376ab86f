"""`gpufeed bench` from its arguments to its output. No test judges a speed."""

import importlib.util
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base.devices import CPU
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench import contenders, generated, host, plot, samples, terminal, workloads
from gpufeed.tools.bench.findings import Comparison
from gpufeed.tools.bench.timing import Result
from gpufeed.tools.bench.training import Training
from gpufeed.tools.bench.workloads import Workload, lineup
from tests.support.commands import run, write, write_pipeline
from tests.support.pipelines import array_source, write_folder
from tests.support.pixels import one_thread  # noqa: F401

QUICK = "--seconds", "0.003", "--device", "cpu"


@pytest.fixture(autouse=True)
def little_waiting(monkeypatch):
    monkeypatch.setattr(host, "_LOOK_S", 0.002)
    for module in contenders, workloads:
        monkeypatch.setattr(module, "worker_counts", lambda: [0, 1])


@pytest.fixture
def photos(tmp_path):
    write_folder(tmp_path / "images", 6)
    source, steps = {"type": "image_folder", "root": "images"}, [{"random_resized_crop": {"size": 16}}]
    return write_pipeline(tmp_path, source, transforms=steps, loader={"batch_size": 4, "shuffle": True})


@pytest.fixture
def table(tmp_path):
    write(tmp_path / "table.csv", "x,y,kind\n" + "".join(f"{n}.5,{n % 3}.5,{'ab'[n % 2]}\n" for n in range(10)))
    return write_pipeline(tmp_path, {"type": "table", "path": "table.csv", "target": "kind"}, loader={"batch_size": 16})


def test_json_has_each_contender_with_its_ratio_to_the_fastest_baseline(photos):
    result = run("bench", photos, "--json", *QUICK)
    assert (result.status, result.json["device"]) == (0, "cpu")
    (workload,) = result.json["workloads"]
    expected = {"DataLoader + torchvision": True, "gpufeed torch": False, "gpufeed cached": False}
    expected |= {"DataLoader + albumentations": True} if importlib.util.find_spec("albumentations") else {}
    expected |= {} if dali_problem(CPU) else {"gpufeed dali": False}
    assert {one["name"]: one["baseline"] for one in workload["results"]} == expected
    assert [one["name"] for one in workload["results"] if one["default"]] == ["gpufeed torch"]
    fastest = max(one["samples_per_s"] for one in workload["results"] if one["baseline"])
    for one in workload["results"]:
        assert one["ratio"] == pytest.approx(one["samples_per_s"] / fastest)
        assert min(one["samples_per_s"], one["first_batch_s"], one["cpu_s_per_sample"]) > 0


def test_the_time_is_announced_first_and_a_missing_baseline_is_said(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    result = run("bench", photos, "--set", "transforms=[{letterbox: 16}]", "--model", "mlp", "--json", *QUICK)
    before, _, after = result.err.partition(f"Timing will take up to {result.json['announced_s']} seconds")
    assert "pipeline.yaml" not in before and "pipeline.yaml" in after
    (workload,) = result.json["workloads"]
    assert {(one["baseline"], one["ratio"]) for one in workload["results"]} == {(False, None)}
    assert "torchvision is left out, as it has no letterbox." in workload["notes"]
    assert workload["notes"][-1].startswith("There is no baseline")
    assert workload["verdict"].startswith("With gpufeed")


def test_views_are_timed_and_no_model_is_made_up_for_them(photos):
    source, steps = {"type": "image_folder", "root": "images"}, [{"views": [[{"random_resized_crop": 16}]] * 2}]
    file = write_pipeline(photos.parent, source, transforms=steps, loader={"batch_size": 4})
    (workload,) = run("bench", file, "--json", *QUICK).json["workloads"]
    assert {"DataLoader + torchvision", "gpufeed torch", "gpufeed cached"} <= {
        one["name"] for one in workload["results"]
    }
    refused = run("bench", file, "--model", "mlp", *QUICK)
    assert refused.status and "views" in refused.err


def test_a_model_adds_the_ceiling_a_verdict_and_a_chart(table, tmp_path):
    result = run("bench", table, "--model", "mlp", "--plot", tmp_path / "chart.png", *QUICK)
    lines = result.out.splitlines()
    assert result.status == 0
    assert "no GPU used" in lines[0]
    for name in "DataLoader (", "gpufeed resident (default)", "gpufeed torch", "one batch, replayed":
        assert any(line.startswith(f"  {name}") for line in lines)
    assert lines[-1].endswith("of the speed on one replayed batch.")
    assert (np.array(Image.open(tmp_path / "chart.png").convert("RGB")) == (0x1F, 0x6F, 0xEB)).all(axis=2).any()


def test_without_a_file_the_data_is_labelled_as_generated():
    (workload,) = run("bench", "--model", "mlp", "--json", *QUICK).json["workloads"]
    assert (workload["name"], workload["generated"], workload["model"]) == ("table", True, "mlp")
    assert workload["ceiling"]["samples_per_s"] > 0


def test_generated_photos_are_as_large_as_imagenets(tmp_path):
    paths = generated.write_photos(tmp_path, 8)
    assert 90_000 < np.mean([path.stat().st_size for path in paths]) < 130_000
    assert Image.open(paths[0]).size == (500, 375)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seconds", "0"], "above 0"),
        (["--seconds", "nan"], "above 0"),
        (["--split", "val"], "Name one"),
        (["--device", "gpu"], "`device` cannot be 'gpu'"),
        (["--model", "resnet81"], "Did you mean 'resnet18'"),
        (["--model", "no_such_module:build"], "cannot import"),
        (["--model", "torch.nn:Identty"], "Did you mean 'Identity'"),
        (["--model", "torch.nn:Identity"], "no parameters"),
        (["--plot", "chart.txt"], ".png"),
        (["--plot", "no/such/folder/chart.png"], "a folder that exists"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_timed(arguments, message, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = run("bench", *arguments)
    assert result.status == 2
    assert message in result.err


def test_a_model_that_does_not_fit_the_batches_is_explained(table):
    result = run("bench", table, "--model", "squeezenet1_1")
    assert result.status == 2
    assert "cannot train on batches of shape [10, 2]" in result.err


def test_a_users_model_is_trained(tmp_path, monkeypatch):
    text = """
        from torch import nn
        model = nn.Sequential(nn.Flatten(), nn.Linear(4800, 3))
        def build():
            return model
    """
    write(tmp_path / "bench_model.py", text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    training = Training("bench_model:build", Workload("", "", Pipeline(array_source(6)), {"batch_size": 8}), CPU)
    weight, (batch,) = sys.modules.pop("bench_model").model[1].weight, training.ceiling.build()
    before = weight.detach().clone()
    training.step(batch)
    assert len(batch[0]) == 8
    assert not torch.equal(weight, before)


def test_an_unreadable_file_is_named_or_with_on_error_left_out_for_everyone(photos):
    (photos.parent / "images" / "class0" / "001.jpg").write_text("not an image")
    result = run("bench", photos, *QUICK)
    assert result.status == 1
    assert "001.jpg" in result.err
    pipeline = Pipeline(
        sources.ImageFolder(photos.parent / "images"), [T.Resize((8, 8))], output={"fields": ["image", "index"]}
    )
    found = lineup(Workload("", "", pipeline, {"batch_size": 2, "on_error": "skip"}), CPU)
    assert "Unreadable samples are left out: 1. `gpufeed check` lists them." in found.notes
    for contender in found.contenders:
        assert torch.cat([batch[1] for batch in contender.build()]).tolist() == ([0, 2, 3, 4, 5] * 4)[:16]


def test_a_sample_of_many_files_gets_its_share_of_the_cache(photos, monkeypatch):
    monkeypatch.setattr(samples, "_MOST_FILES", 3)
    pipeline = Pipeline(sources.ImageFolder(photos.parent / "images"), [T.Resize((8, 8))])
    found = lineup(Workload("", "", pipeline, {"memory_budget": "1MB"}), CPU)
    assert found.notes[0].startswith("Measured on 3 of the 6 samples")
    assert found.contenders[-1].build().memory_budget == 500_000


def test_only_the_files_that_can_be_read_in_time_are_used(tmp_path):
    write_folder(tmp_path, 100, size=(8, 8))
    pipeline = Pipeline(sources.ImageFolder(tmp_path), output={"fields": ["image", "index"]})
    found = lineup(Workload("", "", pipeline, {"batch_size": 4}), CPU, reading_s=0)
    assert found.notes[0].startswith("Measured on 64 of the 100 samples")
    (indices,) = {frozenset(torch.cat([batch[1] for batch in one.build()]).tolist()) for one in found.contenders}
    assert len(indices) == 64 and max(indices) > 90


def test_batches_too_slow_to_time_are_made_smaller_for_everyone(photos):
    pipeline = Pipeline(sources.ImageFolder(photos.parent / "images"), [T.Resize((8, 8))])
    workload = Workload("", "", pipeline, {"batch_size": 20})
    assert lineup(workload, CPU).batch_size == 20
    found = lineup(workload, CPU, longest_batch_s=-1)
    assert found.notes[0] == "Batches of 20 take too long to time in these --seconds, so all are of 2."
    assert {len(next(iter(contender.build()))[0]) for contender in found.contenders} == {found.batch_size} == {2}


@pytest.mark.filterwarnings("error:The given NumPy array is not writable")
def test_no_baseline_warns_about_a_mapped_file(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 8, 8), np.uint8))
    pipeline = Pipeline(sources.Arrays({"x": {"path": tmp_path / "x.npy", "kind": "image"}}))
    torch.set_warn_always(True)
    try:
        for contender in lineup(Workload("", "", pipeline, {"batch_size": 2}), CPU).contenders:
            assert next(iter(contender.build()))[0].shape == (2, 1, 8, 8)
    finally:
        torch.set_warn_always(False)


def test_what_cannot_compete_is_left_out_with_a_note(monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    found = lineup(Workload("", "", Pipeline(array_source(), [T.RandAugment()]), {"memory_budget": 10}), CPU)
    assert {contender.name for contender in found.contenders} == {"DataLoader + torchvision", "gpufeed torch"}
    assert found.notes[0] == "albumentations is left out, as it is not installed."
    assert found.notes[1].startswith("The resident engine is left out: the data takes")


def trained(stock, ours, ceiling):
    results = Result("stock", "", True, stock, 1, 1), Result("gpufeed dali", "dali", False, ours, 1, 1)
    return Comparison("photos", "", False, 1, results, (), "mlp", Result("replay", "", False, (ceiling,), 1, 1))


@pytest.mark.parametrize(
    ("stock", "ours", "sentence"),
    [
        ((93,), (99,), "The loader is not the limit: the stock loader already reaches 93%"),
        (
            (40,),
            (90,),
            "Training runs 2.25× as fast with gpufeed dali as with the stock loader, and goes from 40% to 90%",
        ),
        ((50,), (45,), "not measurably faster"),
        ((40, 50, 65), (55, 60, 70), "not measurably faster"),
    ],
)
def test_the_verdict_claims_only_what_was_measured(stock, ours, sentence):
    assert sentence in trained(stock, ours, 100).verdict


def test_bars_are_in_proportion_and_can_do_without_unicode():
    text = terminal.table(trained((20,), (60,), 100), 200, unicode=False)
    assert text.isascii()
    assert (text.count("="), text.count("#")) == (6, 18)


def test_the_chart_draws_a_users_name_as_it_stands(tmp_path):
    name = r"$\frac a_b$ <b>&.yaml"
    plot.save_chart([replace(trained((20,), (60,), 100), name=name, default="gpufeed dali")], "", tmp_path / "c.svg")
    texts = list(ElementTree.parse(tmp_path / "c.svg").getroot().itertext())
    assert any(text.startswith(name) for text in texts)
    assert {"gpufeed dali (default)", "60   3.00×"} <= set(texts)
