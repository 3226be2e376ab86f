"""Datasets as they are written today give the stock batches, and say what was taken over."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from gpufeed.planning.datasets import DatasetPlanner
from tests.support.swapping import assert_same, skip_before_python_3_11

for name in ("albumentations", "datasets", "pandas", "timm", "transformers"):
    pytest.importorskip(name)

from tests.support.todays import COUNT, STYLES, write_files  # noqa: E402

LEVEL = 1 / 255


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("todays"))


def batches(loader):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return list(loader)


WITH_ARRAYS = "opencv crops", "albumentations masks", "arrays after albumentations"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STYLES)
def test_each_style_under_fork(name, workers, files):
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("there is no fork")
    skip_before_python_3_11(name in WITH_ARRAYS)
    make, accelerated, collate = STYLES[name]
    arguments = {"batch_size": 4, "shuffle": True, "collate_fn": collate, "num_workers": workers}
    arguments["multiprocessing_context"] = "fork" if workers else None
    with gpufeed.DataLoader(make(files), **arguments) as loader:
        assert loader.explain().accelerated == accelerated, loader.explain()
        assert_same(batches(loader), batches(data.DataLoader(make(files), **arguments)), LEVEL)


class Numbered(data.Dataset):
    """In a ConcatDataset of these, each batch comes from another style, and all share one start of the workers."""

    def __init__(self, number, dataset):
        self.number, self.dataset = number, dataset

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.number, self.dataset[index]


class EveryCollate:
    def __init__(self, styles):
        self.functions = [style.collate for style in styles]

    def __call__(self, samples):
        return self.functions[samples[0][0]]([sample for _, sample in samples])


@pytest.mark.parametrize("collates", [False, True])
def test_the_styles_with_images_under_spawn(collates, files, monkeypatch):
    def every_style():
        return data.ConcatDataset([Numbered(number, style.make(files)) for number, style in enumerate(styles)])

    styles = [one for one in STYLES.values() if "gather" not in one.accelerated and bool(one.collate) == collates]
    arguments = {"batch_size": COUNT, "num_workers": 2, "collate_fn": EveryCollate(styles) if collates else None}
    plans, plan = [], DatasetPlanner.plan
    monkeypatch.setattr("gpufeed.swap.recording.fetcher._FEW_SAMPLES", COUNT * len(styles))
    monkeypatch.setattr(
        DatasetPlanner, "plan", lambda *given, **named: plans.append(plan(*given, **named)) or plans[-1]
    )
    ours = batches(gpufeed.DataLoader(every_style(), multiprocessing_context="spawn", **arguments))
    theirs = batches(data.DataLoader(every_style(), **arguments))
    assert_same(ours, theirs, LEVEL)
    assert {"decode", "transforms"} <= {name for found in plans for name in found.findings.accelerated}


@pytest.mark.parametrize("name", STYLES)
def test_each_style_is_planned_alike_under_spawn(name, files):
    skip_before_python_3_11(name in WITH_ARRAYS)
    make, accelerated, collate = STYLES[name]
    loader = gpufeed.DataLoader(make(files), 4, collate_fn=collate, num_workers=2, multiprocessing_context="spawn")
    plan = loader.explain()
    assert (plan.accelerated, plan.processes) == (accelerated, 0 if "gather" in accelerated else 2)
    if "gather" in accelerated:
        assert_same(list(loader), list(data.DataLoader(make(files), 4, collate_fn=collate)))


class Converts(data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index].float(), self.tensors[1][index]


def test_a_spawned_worker_gathers_for_a_collate_fn():
    dataset = Converts(torch.rand(6, 2), torch.arange(6))
    loader = gpufeed.DataLoader(dataset, 4, collate_fn=list, num_workers=1, multiprocessing_context="spawn")
    first, second = loader
    assert_same([first, second], list(data.DataLoader(dataset, 4, collate_fn=list)))
    assert second[0][0].storage_offset() == 0  # a row of the dataset's own tensor would have its offset there
