"""Run under torchrun: write this rank's fixed share, and what it gets after a resume, to <folder>/<rank>.json."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from gpufeed.base.launchers import place
from tests.support.pipelines import augmentations, indices_of, loader_for


def make_loader():
    return loader_for("torch-cached", folder / "images", augmentations(), batch_size=2, shuffle=True, shard="fixed")


def described(batches):
    return [(batch[-1].tolist(), batch[0].sum().item()) for batch in batches]


folder = Path(sys.argv[1])
seen, loader = {"place": place()}, make_loader()
seen["epochs"] = [indices_of(loader)]  # the first one before there is a group
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
seen["epochs"].append(indices_of(loader))

batches = iter(loader)
next(batches)
if rank == 0:
    torch.save(loader.state_dict(), folder / "state.pt")
seen["uninterrupted"] = described(batches) + described(loader)
dist.barrier()
resumed = make_loader()
resumed.load_state_dict(torch.load(folder / "state.pt"))
seen["resumed"] = described(resumed) + described(resumed)
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
