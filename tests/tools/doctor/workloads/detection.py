"""Faster R-CNN with boxes in a CSV. Nothing is slow, but augmented boxes are paired with the unaugmented image."""

import sys
from pathlib import Path

import albumentations as A
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.rpn import AnchorGenerator


class Boxes(Dataset):
    def __init__(self, root):
        table = pd.read_csv(root / "boxes.csv")
        by_image = table.groupby("filename")
        self.samples = [(root / "images" / name, rows.iloc[:, 2:].to_numpy()) for name, rows in by_image]
        self.augment = A.Compose([A.HorizontalFlip()], bbox_params=A.BboxParams("pascal_voc", ["labels"]))

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, boxes = self.samples[index]
        image = np.array(Image.open(path))
        moved = self.augment(image=image, bboxes=boxes, labels=[1] * len(boxes))
        boxes = torch.tensor(moved["bboxes"], dtype=torch.float32)
        target = {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}
        return torch.from_numpy(image).permute(2, 0, 1) / 255, target


device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
loader = DataLoader(Boxes(Path(sys.argv[1])), 2, shuffle=True, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
backbone = nn.Sequential(nn.Conv2d(3, 32, 7, 4), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU())
backbone.out_channels = 64
anchors = AnchorGenerator(((32, 64),), ((1.0,),))
model = FasterRCNN(backbone, 2, 256, 256, rpn_anchor_generator=anchors, box_batch_size_per_image=256).to(device)
optimiser = torch.optim.SGD(model.parameters(), 0.001)

for _ in range(1000):
    for images, targets in loader:
        images = [image.to(device) for image in images]
        targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        loss = sum(model(images, targets).values())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
