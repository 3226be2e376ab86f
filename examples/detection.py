"""Faster R-CNN, with boxes in a CSV file. See docs/guides/segmentation-detection.md."""

import sample_data
import torch
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T

root = sample_data.shapes()
source = sources.DetectionCsv(root / "boxes.csv", root / "images")
pipeline = Pipeline(source, [T.RandomHorizontalFlip(), T.RandomRotate90(), T.ColorJitter(0.2, 0.2)])
loader = gpufeed.DataLoader(pipeline, batch_size=2, shuffle=True, seed=0)

# Small enough for a CPU. For real images, take fasterrcnn_resnet50_fpn(num_classes=len(pipeline.classes)).
torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(3, 16, 7, 4, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.ReLU())
backbone.out_channels = 16
anchors = AnchorGenerator(((32, 48),), ((1.0,),))
model = FasterRCNN(backbone, len(pipeline.classes), 128, 160, rpn_anchor_generator=anchors, box_batch_size_per_image=64)

optimizer = torch.optim.Adam(model.to(loader.explain().device).parameters(), 3e-4)
for epoch in range(2):
    total = 0
    for images, targets in loader:  # a list of images, and a list of dicts with boxes and labels
        loss = sum(model(images, targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")
