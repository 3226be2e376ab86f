"""cache=True on a dataset whose own code has to run."""

import functools
import gc
import itertools
import multiprocessing
import random
import types
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torchvision import transforms

import gpufeed
from gpufeed import transforms as T
from tests.support.swapping import Counted, assert_same, epoch


def record(index):
    return {"x": torch.full((2, 3), index / 7), "name": f"row {index}", "more": (index, np.float32(index), "a", 0.5)}


def ragged(index):
    return torch.arange(1 + index // 40), index


def padded(samples):
    return torch.nn.utils.rnn.pad_sequence([tokens for tokens, _ in samples]), [label for _, label in samples]


def failing(index):
    if index in (9, 40):
        raise KeyError(index)
    return torch.tensor([index]), str(index)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (record, {"batch_size": 8}),
        (record, {"batch_size": None}),
        (ragged, {"batch_size": 1}),
        (ragged, {"batch_size": 8, "collate_fn": padded}),
    ],
)
def test_it_is_read_once_and_gives_the_stock_batches(make, arguments):
    dataset = Counted(make)
    expected = epoch(data.DataLoader(Counted(make), shuffle=True, **arguments))
    state = torch.get_rng_state()
    loader = gpufeed.DataLoader(dataset, shuffle=True, cache=True, **arguments)
    assert loader.explain().engine == "resident"
    assert dataset.reads == 0
    for one in (loader, loader, gpufeed.DataLoader(dataset, shuffle=True, cache=True, **arguments)):
        assert_same(epoch(one), expected)
        assert torch.equal(torch.get_rng_state(), state)
    assert dataset.reads == len(dataset)
    assert loader.explain().engine == "resident"


@pytest.mark.parametrize("collate", [None, padded])
def test_it_is_read_in_workers(collate):
    dataset, arguments = Counted(ragged, 40), {"batch_size": 8, "collate_fn": collate}
    loader = gpufeed.DataLoader(dataset, num_workers=1, cache=True, **arguments)
    assert_same(list(loader), list(data.DataLoader(Counted(ragged, 40), **arguments)))
    assert dataset.reads == 0


@pytest.mark.parametrize("collate", [None, lambda samples: samples[0]])
def test_neither_an_edited_batch_nor_a_reused_buffer_reaches_the_copies(collate):
    buffer = torch.zeros(2)
    loader = gpufeed.DataLoader(Counted(lambda index: buffer.fill_(index), 5), cache=True, collate_fn=collate)
    for _ in range(2):
        assert [batch.add_(1).flatten()[0].item() for batch in loader] == [1, 2, 3, 4, 5]


def test_what_does_not_fit_keeps_streaming():
    dataset = Counted(record)
    loader = gpufeed.DataLoader(dataset, 8, cache=True, memory_budget=500)
    with pytest.warns(UserWarning, match="keeps streaming"):
        assert_same(list(loader), list(data.DataLoader(Counted(record), 8)))
    assert loader.explain().engine == "workers"
    assert "memory_budget" in str(loader.explain())


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda index: torch.rand(2),
        lambda index: random.random() if index == 69 else 0.0,
        lambda index: GENERATOR.random(2),
        lambda index: np.random.default_rng().random(2),
        lambda index: random.Random().random(),
        lambda index, kept={}: kept.setdefault(0, np.random.default_rng(5)).random(),
        lambda index, count=itertools.count(): np.random.default_rng(next(count)).random(),  # noqa: B008
    ],
    ids=["torch", "one sample", "a global's", "a new one", "Python's new one", "one that it keeps", "a counted seed"],
)
def test_random_samples_are_never_frozen(draw):
    loader = gpufeed.DataLoader(Counted(draw), 70, cache=True)
    with pytest.warns(UserWarning, match="draws random numbers.*kept nothing"):
        assert not torch.equal(*loader, *loader)
    assert loader.explain().accelerated == ()


class Patches(transforms.RandomCrop):
    """Only its parent's name says that it draws."""


@pytest.mark.parametrize(
    "draw",
    [
        functools.partial(np.random.default_rng(0).integers, 9),
        functools.partial(random.expovariate, 1),
        functools.partial(Patches(2), torch.eye(4)),
        torch.distributions.Beta(1.0, 1.0).rsample,
    ],
)
def test_no_sample_is_read_to_find_out_that_it_draws(draw):
    dataset = Counted(lambda index: draw())
    list(gpufeed.DataLoader(dataset, 70, cache=True))
    assert dataset.reads == 70


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_draws_is_called_as_under_torch(workers):
    def calls_and_batches(kind, **arguments):
        calls = torch.zeros(16, dtype=torch.int64).share_memory_()
        loader = kind(Counted(lambda index: (calls[index].add_(1).item(), torch.rand(())), 16), 4, True, **arguments)
        return epoch(loader), list(loader), calls

    with pytest.warns(UserWarning, match="draws random numbers"):
        ours = calls_and_batches(gpufeed.DataLoader, num_workers=workers, cache=True)
    assert_same(ours, calls_and_batches(data.DataLoader, num_workers=workers))


def test_code_that_could_draw_and_does_not_is_copied_in_its_second_pass():
    dataset = Counted(lambda index: random.random() if index < 0 else index)
    loader = gpufeed.DataLoader(dataset, 70, cache=True)
    for passes in (1, 2, 2):
        assert_same(list(loader), [torch.arange(70)])
        assert dataset.reads == passes * 70


def test_a_frame_with_text_is_read_again_only_if_it_has_changed():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"name": list("abc"), "kind": pd.Categorical(list("xyx")), "day": pd.date_range("2020", periods=3)}
    )
    dataset = Counted(lambda index: frame.iloc[index]["name"] + frame.kind[index], 3)
    loader = gpufeed.DataLoader(dataset, 3, cache=True)
    assert [list(loader) for _ in range(3)] == [[["ax", "by", "cx"]]] * 3
    assert dataset.reads == 3
    frame.loc[1, "name"] = "d"
    assert list(loader) == [["ax", "dy", "cx"]]


def test_samples_that_are_quicker_to_make_than_to_copy_are_not_kept():
    samples = [[torch.zeros(size % 5) for _ in range(8)] for size in range(320)]
    loader = gpufeed.DataLoader(Counted(samples.__getitem__, 320), 32, collate_fn=len, cache=True)
    assert list(loader) == list(loader) == [32] * 10
    assert "as quick as copying" in str(loader.explain())


def test_explain_sees_the_draws_before_any_pass():
    assert gpufeed.DataLoader(Counted(lambda index: random.random()), cache=True).explain().accelerated == ()


def test_samples_that_follow_from_their_index_are_kept_until_a_shared_epoch_moves_on():
    number = multiprocessing.Value("i", 0)
    dataset = Counted(lambda index: np.random.default_rng([number.value, index]).random(2))
    loader = gpufeed.DataLoader(dataset, 70, cache=True)
    for number.value in range(2):
        assert_same(list(loader), list(data.DataLoader(dataset, 70)))
        assert "cache" in loader.explain().accelerated


class Scaled(data.Dataset):
    def __init__(self):
        self.rows, self.settings, self.reads = np.arange(8), types.SimpleNamespace(factor=1), []
        self.transform = transforms.Compose([transforms.Lambda(lambda x: x + SHIFT[0]), transforms.CenterCrop(2)])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads.append(index)
        return self.transform(torch.full((1, 4, 4), self.rows[index] * self.settings.factor))


SHIFT = [0]


@pytest.mark.parametrize(
    "edit",
    [
        lambda subset, inner: setattr(inner, "transform", transforms.CenterCrop(3)),
        lambda subset, inner: setattr(inner.transform.transforms[1], "size", (1, 1)),
        lambda subset, inner: inner.transform.transforms.pop(),
        lambda subset, inner: setattr(inner.settings, "factor", 2),
        lambda subset, inner: inner.rows.__setitem__(..., inner.rows[::-1]),
        lambda subset, inner: subset.indices.reverse(),
        lambda subset, inner: setattr(subset, "indices", [0, 7, 2]),
        lambda subset, inner: SHIFT.__setitem__(0, SHIFT[0] + 1),
    ],
)
def test_a_dataset_that_has_changed_is_read_again_and_only_then(edit):
    subset = data.Subset(inner := Scaled(), [5, 1, 2])
    loader = gpufeed.DataLoader(subset, 2, cache=True)
    list(loader), list(loader)
    assert len(inner.reads) == 3
    edit(subset, inner)
    batches = list(loader), list(gpufeed.DataLoader(subset, 2, cache=True))
    assert len(inner.reads) == 6
    assert_same(batches, (list(data.DataLoader(subset, 2)),) * 2)


def test_a_dataset_that_changes_for_each_pass_is_named():
    loader = gpufeed.DataLoader(dataset := Scaled(), 2, cache=True)
    with pytest.warns(UserWarning, match="keeps changing between passes, last in `settings`"):
        for dataset.settings.factor in range(5):
            list(loader)


def test_an_exception_arrives_with_its_batch():
    batches = iter(gpufeed.DataLoader(Counted(failing), 8, cache=True))
    assert next(batches)[0].flatten().tolist() == list(range(8))
    with pytest.raises(KeyError):
        next(batches)
    assert next(batches)[1] == tuple(map(str, range(16, 24)))


def test_unreadable_samples_can_be_skipped():
    loader = gpufeed.DataLoader(Counted(failing), 8, cache=True, on_error="skip")
    with pytest.warns(UserWarning, match="KeyError"):
        seen = torch.cat([numbers for numbers, _ in loader]).flatten().tolist()
    assert seen == [index for index in range(70) if index not in (9, 40)]
    assert [sample.index for sample in loader.bad_samples] == [9, 40]


def test_the_copies_go_with_the_dataset():
    dataset = Counted(record)
    list(gpufeed.DataLoader(dataset, 8, cache=True))
    alive = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("held", [Image.fromarray, np.asarray, lambda pixels: np.float32(pixels / 255)])
@pytest.mark.parametrize(
    "step", [T.RandomRotation(30, "bilinear"), T.RandomPerspective(p=1), T.Resize(11, "nearest"), T.Grayscale()]
)
def test_a_pipeline_treats_a_datasets_copies_as_it_treats_the_dataset(step, held):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 20, 24, 3), np.uint8)
    pipeline = gpufeed.Pipeline([(held(one), one[..., 0] // 64, 1) for one in pixels], [step])
    cached, plain = (gpufeed.DataLoader(pipeline, 3, seed=0, cache=cache, device="cpu") for cache in (True, False))
    for _ in range(3):
        assert_same(list(cached), list(plain))
