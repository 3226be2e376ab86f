"""Datasets as they are written today give the stock batches, and say what was taken over."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import gpufeed
from tests.support.swapping import assert_same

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


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", STYLES)
def test_each_style_under_fork(name, workers, files):
    if workers and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("there is no fork")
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


def every_style(styles, files):
    return data.ConcatDataset([Numbered(number, style.make(files)) for number, style in enumerate(styles)])


class EveryCollate:
    def __init__(self, styles):
        self.functions = [style.collate or data.default_collate for style in styles]

    def __call__(self, samples):
        in_worker = data.get_worker_info() is not None
        return self.functions[samples[0][0]]([sample for _, sample in samples]), in_worker


def test_each_style_under_spawn(files):
    """A batch of which nothing was taken over is collated in its worker, so that shows what was."""
    gathered = [style for style in STYLES.values() if "gather" in style.accelerated]
    styles = [style for style in STYLES.values() if style not in gathered]
    arguments = {"batch_size": COUNT, "num_workers": 2, "collate_fn": EveryCollate(styles)}
    ours = batches(gpufeed.DataLoader(every_style(styles, files), multiprocessing_context="spawn", **arguments))
    theirs = batches(data.DataLoader(every_style(styles, files), **arguments))
    for style, (batch, in_worker), (expected, _) in zip(styles, ours, theirs, strict=True):
        assert_same(batch, expected, LEVEL)
        assert in_worker == (not style.accelerated)
    for make, accelerated, collate in STYLES.values():
        arguments = {"batch_size": 4, "collate_fn": collate}
        loader = gpufeed.DataLoader(make(files), num_workers=2, multiprocessing_context="spawn", **arguments)
        assert loader.explain().accelerated == accelerated
        if "gather" in accelerated:
            assert_same(list(loader), list(data.DataLoader(make(files), **arguments)))
