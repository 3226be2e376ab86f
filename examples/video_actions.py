"""A 3-D network that tells rising from falling in short videos. See docs/guides/video.md."""

from pathlib import Path

import sample_data
import torch
from torch import nn

import gpufeed

file, root = Path(__file__).with_suffix(".yaml"), {"source.root": sample_data.videos()}
train, val = gpufeed.load(file, "train", root), gpufeed.load(file, "val", root)

torch.manual_seed(0)
layers = nn.Conv3d(3, 16, (3, 5, 5), (1, 2, 2)), nn.ReLU(), nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, 2)
model = nn.Sequential(*layers).to(train.explain().device)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(6):
    for clips, labels in train:  # clips are N×T×C×H×W, and Conv3d wants the channels first
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(clips.transpose(1, 2)), labels).backward()
        optimizer.step()

    with torch.no_grad():
        right = sum((model(clips.transpose(1, 2)).argmax(1) == labels).sum() for clips, labels in val)
    print(f"epoch {epoch}: accuracy {right / len(val.dataset):.0%}")
