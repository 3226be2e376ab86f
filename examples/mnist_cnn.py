"""A CNN on torchvision's MNIST.

torch's loader takes each digit through Pillow, and its workers need a `__main__` guard on Windows. gpufeed recognises
the dataset and its transforms, keeps the pixels on the device, and starts no process. Only the loader's line changes.
"""

import argparse
import struct
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision import datasets, transforms

import gpufeed


def write_digits(root, count):
    """Printed digits in MNIST's file format, so that nothing has to be downloaded."""
    rng = np.random.default_rng(0)
    glyphs = [Image.new("L", (28, 28)) for _ in range(10)]
    for digit, glyph in enumerate(glyphs):
        ImageDraw.Draw(glyph).text((8, 2), str(digit), fill=255, font_size=20)
    labels = rng.integers(0, 10, count, np.uint8)
    images = np.stack([np.roll(glyphs[label], rng.integers(-3, 4, 2), (0, 1)) for label in labels])
    raw = Path(root, "MNIST", "raw")
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, *images.shape) + images.tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + labels.tobytes())


def train(root, epochs):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
    dataset = datasets.MNIST(root, transform=steps, download=True)
    loader = gpufeed.DataLoader(dataset, batch_size=64, shuffle=True, device="auto")
    plan = loader.explain()
    print(plan)

    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(800, 10)).to(plan.device)
    optimiser = torch.optim.Adam(model.parameters())
    for epoch in range(epochs):
        total = 0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()
        print(f"epoch {epoch}: loss {total / len(loader):.4f}")
    print(loader.stats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--root", help="use the real MNIST, which torchvision downloads to this folder")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not args.root:
            write_digits(folder, 2048)
        train(args.root or folder, args.epochs)


if __name__ == "__main__":
    main()
