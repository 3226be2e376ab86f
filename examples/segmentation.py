"""Semantic segmentation from a folder of images and one of masks. See docs/guides/segmentation-detection.md."""

import sample_data
import torch
from torch import nn

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T

root = sample_data.shapes()
classes = ["background", "ball", "crate", "pill"]
source = sources.Segmentation(root / "images", root / "masks", classes=classes, ignore_index=255)
steps = [T.RandomRotation(20), T.RandomResizedCrop(64, (0.5, 1)), T.ColorJitter(0.2), T.Normalize([0.45], [0.25])]
loader = gpufeed.DataLoader(Pipeline(source, steps), batch_size=4, shuffle=True, seed=0)
gpufeed.preview(loader).save("segmentation.png")

torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, len(classes), 1))
optimizer = torch.optim.Adam(model.to(loader.explain().device).parameters(), 0.03)
for epoch in range(4):
    total = 0
    for images, masks in loader:  # float32 N×3×H×W, and int64 N×H×W
        loss = nn.functional.cross_entropy(model(images), masks, ignore_index=255)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")
