"""Train on all GPUs with DistributedDataParallel, and resume from a checkpoint.

    torchrun --standalone --nproc-per-node 2 examples/ddp.py

Without GPUs it runs on the CPU. The data is generated.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T


def generated(count: int, seed: int) -> sources.Arrays:
    """Noise images whose class is their brightest channel."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    images = torch.randint(200, (count, 3, 32, 32), generator=generator, dtype=torch.uint8)
    images[torch.arange(count), labels] += 40
    return sources.Arrays({"image": {"path": images, "kind": "image", "layout": "NCHW"}, "label": labels})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to after each epoch, and to resume from")
    options = parser.parse_args()

    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    normalize = T.Normalize([0.45], [0.25])
    train = Pipeline(generated(2000, 0), [T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), normalize])
    val = Pipeline(generated(501, 1), [normalize], fit_on=train)
    # Every rank must take as many training steps as the others. Validation must count each sample once.
    train_loader = gpufeed.DataLoader(train, 64, shuffle=True, shard="even", device=device, cache=True)
    val_loader = gpufeed.DataLoader(val, 128, shard="exact", device=device, cache=True)

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    parallel = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.Adam(parallel.parameters(), lr=0.02)
    parts = {"model": model, "optimizer": optimizer, "loader": train_loader}
    first_epoch = 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location="cpu")
        first_epoch = saved["epoch"] + 1
        for name, part in parts.items():
            part.load_state_dict(saved[name])  # rank 0's loader state is valid on every rank

    for epoch in range(first_epoch, options.epochs):
        for images, labels in train_loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(images), labels).backward()
            optimizer.step()

        counts = torch.zeros(2, device=device)
        with torch.no_grad():
            for images, labels in val_loader:  # the bare model, as the ranks may have unequal numbers of batches
                counts[0] += (model(images).argmax(1) == labels).sum()
                counts[1] += len(labels)
        dist.all_reduce(counts)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: accuracy {counts[0] / counts[1]:.1%} on {counts[1]:.0f} samples")
            if options.checkpoint:
                torch.save(
                    {"epoch": epoch} | {name: part.state_dict() for name, part in parts.items()}, options.checkpoint
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
