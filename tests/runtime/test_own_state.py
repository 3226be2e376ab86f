"""A dataset's own state between passes, and torch's samplers left as they are."""

import pytest
import torch
from torch.utils import data

from gpufeed import DataLoader


class Cursor(data.IterableDataset):
    """It goes on from where it is, and counts its passes as soon as it is asked for an iterator."""

    def __init__(self, at=0):
        self.at, self.passes = at, 0

    def __iter__(self):
        self.passes += 1
        return self.samples()

    def samples(self):
        while self.at < 4:
            self.at += 1
            yield 10 * self.passes + self.at

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("arguments", [{}, {"seed": 0}, {"num_workers": 1}], ids=str)
@pytest.mark.parametrize("earlier_passes", [0, 1])
@pytest.mark.parametrize("after_iter", [False, True])
def test_a_checkpoint_before_the_first_batch_holds_the_datasets_state(arguments, earlier_passes, after_iter):
    loader = DataLoader(stream := Cursor(), None, **arguments)
    for _ in range(earlier_passes):
        list(loader)
    stream.at = 1
    batches = iter(loader) if after_iter else loader
    state = loader.state_dict()
    expected = list(batches)
    resumed = DataLoader(Cursor(3), None, **arguments)
    resumed.load_state_dict(state)
    assert list(resumed) == expected
    assert len(expected) == 3


class KeepsTheGenerator(data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize("batches", [0, 1, 2, None])
def test_a_state_that_holds_torchs_generator_gives_the_shuffles_of_an_unbroken_run(batches):
    def orders(loader):
        return [torch.cat(list(loader)).tolist() for _ in range(3)]

    torch.manual_seed(1)
    expected = orders(data.DataLoader(KeepsTheGenerator(), 10, True))
    torch.manual_seed(1)
    before, after = (DataLoader(KeepsTheGenerator(), 10, True) for _ in range(2))
    seen = list(before) if batches is None else [batch for _, batch in zip(range(batches), before, strict=False)]
    if batches == 0:
        torch.manual_seed(1)
    state = before.state_dict()
    torch.manual_seed(5)
    after.load_state_dict(state)
    rest = [index for order in orders(after) for index in order]
    assert ([index for batch in seen for index in batch.tolist()] + rest)[:60] == [i for one in expected for i in one]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_sampler_is_torchs_own_unless_the_order_follows_the_epoch(shuffle):
    numbers = torch.arange(8)
    assert type(DataLoader(numbers, shuffle=shuffle).sampler) is type(data.DataLoader(numbers, shuffle=shuffle).sampler)
    for arguments in ({"seed": 0}, {"shard": "even"}):
        assert hasattr(DataLoader(numbers, shuffle=shuffle, **arguments).sampler, "set_epoch")


def test_a_samplers_class_is_left_as_it_is():
    class ByEpoch(data.DistributedSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

    method, numbers = ByEpoch.set_epoch, torch.arange(8)
    list(DataLoader(numbers, sampler=ByEpoch(numbers, 1, 0)))
    assert ByEpoch.set_epoch is method
