"""A `collate_fn` that only stacks is gathered through, and any other still gets the samples."""

import numpy as np
import pytest
import torch
from torch.utils import data
from torchvision import transforms

import gpufeed
from tests.support.swapping import Stored, assert_same, epoch


class Rows(data.Dataset):
    def __init__(self):
        rng = np.random.default_rng(0)
        self.x, self.a, self.y = torch.rand(13, 3), rng.random((13, 2, 3)), torch.arange(13)
        self.b, self.ids = rng.integers(0, 9, 13, np.int32), rng.integers(0, 99, (13, 4)).tolist()
        self.names, self.scores = list("abcdefghijklm"), rng.random(13).tolist()

    def __len__(self):
        return 13

    def __getitem__(self, i):
        more = {"a": self.a[i], "b": self.b[i], "ids": self.ids[i], "name": self.names[i], "score": self.scores[i]}
        return self.x[i], self.y[i], more


def unzipping(batch):
    xs, ys, more = zip(*batch, strict=True)
    return torch.stack(xs, 0), torch.tensor(ys).float(), tuple(one["name"] for one in more)


def by_key(batch):
    more = [sample[2] for sample in batch]
    made = {key: torch.tensor([one[key] for one in more]) for key in ("b", "ids", "score")}
    return {**made, "names": [one["name"] for one in more], "a": torch.from_numpy(np.stack([one["a"] for one in more]))}


def in_a_loop(batch):
    xs, ids = [], []
    for x, _, more in batch:
        xs.append(x.unsqueeze(0))
        ids.append(torch.LongTensor(more["ids"]))
    ids = torch.stack(ids)
    return [torch.cat(xs, dim=0).view(len(batch), 1, -1), ids[:, :-1], ids[:, 1:]]


def by_default(batch):
    x, y = data.default_collate([sample[:2] for sample in batch])
    return {"x": x.double(), "y": y.unsqueeze(1), "a": torch.FloatTensor(np.array([one[2]["a"] for one in batch]))}


class ByName:
    def __init__(self):
        self.name = "score"

    def __call__(self, batch):
        return torch.as_tensor([sample[2][self.name] for sample in batch])


def both(dataset, collate, **arguments):
    arguments = {"batch_size": 4, "shuffle": True, "collate_fn": collate, **arguments}
    loader = gpufeed.DataLoader(dataset, **arguments)
    assert_same(epoch(loader), epoch(data.DataLoader(dataset, **arguments)))
    return loader.explain()


def is_gathered_through(plan):
    return "gather" in plan.accelerated and plan.recipe.collate_fn is None


@pytest.mark.parametrize("collate", [unzipping, by_key, in_a_loop, by_default, ByName()])
@pytest.mark.parametrize(
    "kind", [Rows, lambda: data.Subset(Rows(), [7, 1, 1, 3, 0]), lambda: [*map(Rows().__getitem__, range(13))]]
)
def test_a_function_that_only_stacks_is_not_called(kind, collate):
    assert is_gathered_through(both(kind(), collate))


def test_stored_images_are_stacked_too():
    dataset = Stored(transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()]), size=(12, 12))
    assert is_gathered_through(both(dataset, lambda images: {"pixel_values": torch.stack(images)}))


@pytest.mark.parametrize(
    "collate",
    [
        lambda batch: torch.stack([x for x, _, _ in batch][::-1]),
        lambda batch: torch.stack([x for x, _, _ in batch], 1),
        lambda batch: torch.stack([x for x, _, _ in batch]).T,
        lambda batch: torch.stack([x for x, _, _ in batch]).unsqueeze(0),
        lambda batch: torch.stack([x for x, _, _ in batch])[0],
        lambda batch: torch.cat([x for x, _, _ in batch]),
        lambda batch: torch.stack([batch[0][0]] * len(batch)),
        lambda batch: torch.stack([x for x, y, _ in batch if y >= 0]),
        lambda batch: torch.stack([x for x, _, _ in sorted(batch, key=lambda sample: sample[1])]),
        lambda batch: torch.stack([x for x, _, _ in batch]) + torch.rand(1),
        lambda batch: np.stack([more["a"] for _, _, more in batch]).tolist(),
        lambda batch: ([x for x, _, _ in batch], len(batch)),
    ],
)
def test_any_other_function_runs(collate):
    assert not is_gathered_through(both(Rows(), collate))


@pytest.mark.parametrize("size", [2, 5])
def test_a_function_that_only_stacks_some_sizes_runs_for_the_others(size):
    both(Rows(), lambda batch: torch.stack([x for x, _, _ in batch[:4]]), batch_size=size)
    both(Rows(), lambda batch: torch.stack([x for x, _, _ in batch]).squeeze(), batch_size=size + 1)


def holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nested.nested_tensor([torch.ones(3)]),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.nn.Parameter(torch.ones(1)),
        lambda: (1, (), {}),
        lambda: np.array([1, None]),
        holding_itself,
    ],
)
def test_a_list_of_anything_reaches_its_collate_fn(make, cache):
    samples = [make() for _ in range(3)]
    loader = gpufeed.DataLoader(samples, 2, collate_fn=lambda batch: list(map(type, batch)), cache=cache)
    assert list(loader) == [[type(samples[0])] * 2, [type(samples[0])]]
