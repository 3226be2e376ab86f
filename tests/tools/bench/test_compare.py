"""`gpufeed.compare`. No test judges a speed."""

import itertools

import pytest
import torch
from torch.utils import data
from torchvision import datasets
from torchvision.transforms import v2

import gpufeed
from gpufeed import transforms as T
from gpufeed.tools.bench import contenders, host, workloads
from gpufeed.tools.bench.agreement import agreement
from tests.support.datasets import classes
from tests.support.pipelines import array_source
from tests.support.pixels import one_thread  # noqa: F401

ROWS = data.TensorDataset(torch.arange(40.0).reshape(20, 2), torch.arange(20))
FLOATS = v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize([0.5] * 3, [0.2] * 3)


@pytest.fixture(autouse=True)
def little_waiting(monkeypatch):
    monkeypatch.setattr(host, "_LOOK_S", 0.002)
    for module in contenders, workloads:
        monkeypatch.setattr(module, "worker_counts", lambda: [0])


def compare(*arguments, **keywords):
    return gpufeed.compare(*arguments, seconds=0.003, **keywords)


class Stream(data.IterableDataset):
    def __iter__(self):
        return itertools.count()


class Endless:
    def __iter__(self):
        return itertools.repeat([3, 1])


class Noise(data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(2)


@pytest.mark.parametrize(
    ("given", "batch"),
    [
        (lambda: ROWS, 20),
        (lambda: data.DataLoader(ROWS, 5, shuffle=True), 5),
        (lambda: data.DataLoader(ROWS, batch_sampler=Endless()), 2),
        (lambda: data.DataLoader(ROWS, None), 1),
        (lambda: data.DataLoader(ROWS, 4, collate_fn=list), 4),
        (lambda: gpufeed.DataLoader(ROWS, 5, cache=True), 5),
        (Stream, 64),
        (lambda: gpufeed.Pipeline(array_source(8), [T.CenterCrop(8)]), 8),
    ],
)
def test_any_dataset_or_loader_is_timed_and_agrees(given, batch):
    outcome = compare(given())
    assert outcome.agree and outcome.speedup > 0
    assert all(words in str(outcome) for words in (f"batch {batch}\n", "  DataLoader", "  gpufeed", "agree in"))


def test_the_scripts_generators_are_left_as_they_were():
    generator = torch.Generator().manual_seed(1)
    before = torch.get_rng_state(), generator.get_state()
    compare(data.DataLoader(ROWS, 5, shuffle=True, generator=generator))
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), before)


@pytest.mark.parametrize(
    ("step", "words"),
    [(v2.Resize(20), "agree in batch[0], batch[1], with pixels"), (v2.RandomGrayscale(1e-9), "random: batch[0].")],
)
def test_pixels_are_compared_unless_they_are_random(tmp_path, step, words):
    classes(tmp_path, 4)
    outcome = compare(datasets.ImageFolder(tmp_path, v2.Compose([step, *FLOATS])), 2)
    assert outcome.agree and words in str(outcome) and "decode" in outcome.plan.accelerated


def test_nothing_is_claimed_where_all_is_random():
    assert compare(Noise(), 4).agree is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda images, labels, names: (images.flip(-1), labels, names),
        lambda images, labels, names: (images * float("nan"), labels, names),
        lambda images, labels, names: (images.double(), labels, names),
        lambda images, labels, names: (images, labels + 1, names),
        lambda images, labels, names: (images, labels, names[::-1]),
        lambda images, labels, names: (images, labels),
    ],
)
def test_a_wrong_batch_is_noticed(spoil):
    batch = torch.rand(2, 3, 8, 8), torch.tensor([10**7, 2]), ["a", "b"]
    plan = gpufeed.DataLoader(gpufeed.Pipeline(array_source(), [T.CenterCrop(8)])).explain()
    assert agreement(lambda: [batch], lambda: [batch], plan).holds
    found = agreement(lambda: [batch], lambda: [spoil(*batch)], plan)
    assert found.holds is False and "DIFFER" in found.text


def test_a_wrong_call_is_refused():
    with pytest.raises(gpufeed.ConfigError, match="Give a Dataset"):
        compare(5)
    with pytest.raises(gpufeed.DataError, match="no batch"):
        compare(ROWS, 64, drop_last=True)
