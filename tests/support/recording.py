"""Compare a dataset whose own code runs with the stock loader's batches, under the same seeds."""

import random

import numpy as np
import torch
from PIL import Image
from torch.utils import data


class Calls(data.Dataset):
    """Its samples are what `make` gives for each path. It keeps state, so its code has to run."""

    def __init__(self, make, paths):
        self.make, self.paths, self.asked = make, paths, []

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.asked.append(index)
        return self.make(self.paths[index])


def rgb(path):
    return Image.open(path).convert("RGB")


def seed_all(seed=0):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


def batches(loader):
    seed_all()
    return list(loader)


def next_draws():
    """Equal for runs that have left the global generators in the same state."""
    return torch.rand(1).item(), random.random(), np.random.rand()
