"""No `__main__` guard, the spawn start method, and then a fork in mid-epoch."""

import gc
import multiprocessing
import os
import pickle
import sys
import warnings

import torch

import gpufeed
from tests.support.pipelines import WAYS, assert_same, loader_for

warnings.simplefilter("ignore")
multiprocessing.set_start_method("spawn")
print("started", flush=True)
fast = [way for way, (_, arguments) in WAYS.items() if arguments["engine"] != "workers"]
loaders = [loader_for(way, sys.argv[1], num_workers=2, shuffle=True, seed=0) for way in fast]
table = gpufeed.DataLoader(torch.utils.data.TensorDataset(torch.rand(20_000, 50)), 64, num_workers=0)
expected = [list(pickle.loads(pickle.dumps(loader))) for loader in loaders]
list(table)
passes = [iter(loader) for loader in loaders]
firsts = [next(batches) for batches in passes]

if hasattr(os, "fork"):
    if (child := os.fork()) == 0:
        del passes
        gc.collect()
        assert len(list(table)) == len(table)
        for loader, batches in zip(loaders, expected, strict=True):
            loader.set_epoch(0)
            try:
                assert_same(loader, batches)
            except gpufeed.ConfigError as error:
                assert loader.engine == "dali" and "fork" in str(error)
        del loaders, loader
        gc.collect()
        sys.exit(0)
    assert (status := os.waitpid(child, 0)[1]) == 0, status

for first, rest, batches in zip(firsts, passes, expected, strict=True):
    assert_same([first, *rest], batches)
print("finished")
