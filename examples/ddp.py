"""Train on all GPUs with DistributedDataParallel, and resume from a checkpoint. See docs/guides/large-data.md."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gpufeed

parser = argparse.ArgumentParser()
parser.add_argument("root", help="a folder or a URL, with a subfolder for each class")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--checkpoint", type=Path, default="ddp.pt")
options = parser.parse_args()

device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

file, overrides = Path(__file__).with_suffix(".yaml"), {"source.root": options.root}
train, val = (gpufeed.load(file, split, overrides, device=device) for split in ("train", "val"))

torch.manual_seed(0)
layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
model = nn.Sequential(*layers, nn.Linear(16, len(train.dataset.classes))).to(device)
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(parallel.parameters(), lr=0.03)

parts, first_epoch = {"model": model, "optimizer": optimizer, "loader": train}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location="cpu")
    first_epoch = saved["epoch"] + 1
    for name, part in parts.items():
        part.load_state_dict(saved[name])  # rank 0's loader state is valid on every rank

for epoch in range(first_epoch, options.epochs):
    for images, labels in train:
        optimizer.zero_grad()
        nn.functional.cross_entropy(parallel(images), labels).backward()
        optimizer.step()

    counts = torch.zeros(2, device=device)
    with torch.no_grad():
        for images, labels in val:  # the bare model, as the ranks may have unequal numbers of batches
            counts[0] += (model(images).argmax(1) == labels).sum()
            counts[1] += len(labels)
    dist.all_reduce(counts)
    if dist.get_rank() == 0:
        print(f"epoch {epoch}: accuracy {counts[0] / counts[1]:.0%} on {counts[1]:.0f} samples")
        torch.save({"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, options.checkpoint)
dist.destroy_process_group()
