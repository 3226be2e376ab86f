"""Faster R-CNN, with boxes in a CSV file and a step from albumentations.

A hand-written Dataset can pair augmented boxes with the unaugmented image, and nothing complains. In a Pipeline, one
draw moves an image and its boxes together. It does not train faster: a detector's step dwarfs its loading.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator

import gpufeed
from gpufeed import Pipeline, sources
from gpufeed import transforms as T


def write_shapes(root, count):
    rng = np.random.default_rng(0)
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for index in range(count):
        image = Image.new("RGB", (160, 128), "gray")
        draw = ImageDraw.Draw(image)
        for shape, paint, colour in (("ball", draw.ellipse, "red"), ("crate", draw.rectangle, "blue")):
            left, top, side = rng.integers([0, 0, 24], [100, 70, 56]).tolist()
            paint((left, top, left + side, top + side), fill=colour)
            rows.append(f"{index}.jpg,{shape},{left},{top},{left + side},{top + side}")
        image.save(root / f"{index}.jpg")
    (root / "boxes.csv").write_text("\n".join(rows))


def small_detector(classes):
    """Quick on a CPU. For real images, take torchvision's `fasterrcnn_resnet50_fpn`."""
    backbone = nn.Sequential(nn.Conv2d(3, 16, 7, 4, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 32
    anchors = AnchorGenerator(((32, 48),), ((1.0,),))
    return FasterRCNN(backbone, classes, 128, 160, rpn_anchor_generator=anchors, box_batch_size_per_image=128)


def train(root, epochs):
    pipeline = Pipeline(
        sources.DetectionCsv(root / "boxes.csv", root),
        [T.RandomHorizontalFlip(), T.RandomRotate90(), T.Albumentations("RandomBrightnessContrast")],
    )
    with gpufeed.DataLoader(pipeline, batch_size=2, shuffle=True, seed=0) as loader:
        plan = loader.explain()
        print(plan)

        torch.manual_seed(0)
        model = small_detector(len(pipeline.classes)).to(plan.device)
        optimiser = torch.optim.Adam(model.parameters(), 3e-4)
        for epoch in range(epochs):
            total = 0
            for images, targets in loader:  # a list of images and a list of dicts, both on the device
                loss = sum(model(images, targets).values())
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total += loss.detach()
            print(f"epoch {epoch}: loss {total / len(loader):.4f}")
        print(loader.stats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_shapes(Path(folder), 16)
        train(Path(folder), args.epochs)


if __name__ == "__main__":
    main()
