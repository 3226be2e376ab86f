"""Classify sounds by their log-mel spectrograms. See docs/guides/sound.md."""

from pathlib import Path

import sample_data
import torch
from torch import nn

import gpufeed

file, root = Path(__file__).with_suffix(".yaml"), {"source.root": sample_data.calls()}
train, val = gpufeed.load(file, "train", root), gpufeed.load(file, "val", root)

torch.manual_seed(0)
layers = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()
model = nn.Sequential(*layers, nn.Linear(32, len(train.dataset.classes))).to(train.explain().device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(3):
    for spectrograms, labels in train:  # N×1×40×81
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(spectrograms), labels).backward()
        optimizer.step()

    with torch.no_grad():
        right = sum((model(spectrograms).argmax(1) == labels).sum() for spectrograms, labels in val)
    print(f"epoch {epoch}: accuracy {right / len(val.dataset):.0%}")
