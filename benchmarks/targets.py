"""The example pipelines whose targets follow the pixels: detection from a CSV file, and paired arrays."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import boxed
import numpy as np
import pandas as pd
import torch
from harness import PIPELINES, Row, Run, main, ratio
from imagenet import ALBUMENTATIONS, V2
from torch.utils.data import Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import gpufeed
from gpufeed.decoders.dali.trial import dali_problem
from gpufeed.tools.bench.contenders import ours, stock

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


class Boxes(Dataset):
    """The example's steps on uint8 pixels. The table is grouped once, not searched for each sample."""

    def __init__(self, root: Path) -> None:
        import albumentations as A

        table = pd.read_csv(root / "labels.csv")
        table["label"] = table["class"].astype("category").cat.codes + 1
        self.images = [
            (str(root / name), rows[boxed.CORNERS].to_numpy(np.float32), rows["label"].to_numpy(np.int64))
            for name, rows in table.groupby("filename")
        ]
        flips = [A.HorizontalFlip(), A.VerticalFlip(), A.RandomRotate90(p=0.5)]
        steps = [*flips, A.MotionBlur(p=0.2), A.Blur(blur_limit=3, p=0.1)]
        self.transform = A.Compose(steps, bbox_params=A.BboxParams("pascal_voc", label_fields=["labels"]))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        import cv2

        cv2.setNumThreads(0)  # as albumentations advises inside a DataLoader
        path, boxes, labels = self.images[index]
        made = self.transform(image=cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB), bboxes=boxes, labels=labels)
        boxes = torch.as_tensor(made["bboxes"], dtype=torch.float32)
        target = {
            "boxes": boxes,
            "labels": torch.as_tensor(made["labels"], dtype=torch.int64),
            "area": (boxes[:, 2:] - boxes[:, :2]).prod(1),
            "iscrowd": torch.zeros(len(boxes), dtype=torch.int64),
            "image_id": torch.tensor(index),
        }
        return torch.from_numpy(np.ascontiguousarray(made["image"])).permute(2, 0, 1) / 255, target


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


def detection(run: Run) -> Iterator[Row]:
    root, example = boxed.photos(run), boxed.example(run)
    contenders = stock(ALBUMENTATIONS, Boxes(root), run.device, example.batch_size, shuffle=True, collate_fn=as_lists)
    for engine in ["torch"] if dali_problem(run.device) else ["torch", "dali"]:
        name = f"{engine} engine"
        contenders.append(ours(name, example.dataset, run.device, example.batch_size, shuffle=True, engine=engine))
    results, work = run.race(contenders), f"detection: flips, rotate90, blurs, batch {example.batch_size}"
    yield ratio(work, results, "torch engine", ALBUMENTATIONS, 2)
    yield ratio(work, results, "dali engine", ALBUMENTATIONS, 1.3)


class Pairs(Dataset):
    def __init__(self, root: Path) -> None:
        self.fields = [torch.from_numpy(np.load(root / f"{name}.npy")) for name in ("input", "target")]
        self.transform = v2.Compose([v2.RandomCrop(64), v2.RandomHorizontalFlip()])

    def __len__(self):
        return len(self.fields[0])

    def __getitem__(self, index):
        return self.transform([tv_tensors.Image(field[index]) for field in self.fields])


def write_pairs(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for name, channels in ("input", 4), ("target", 1):
        np.save(root / f"{name}.npy", rng.random((count, channels, 128, 128), np.float32))


def paired_arrays(run: Run) -> Iterator[Row]:
    count = run.size(2000, 80)
    root = run.kept(f"pairs-{count}", lambda root: write_pairs(root, count))
    paths = {f"source.fields.{name}.path": str(root / f"{name}.npy") for name in ("input", "target")}
    example = gpufeed.load(PIPELINES / "paired_arrays.yaml", overrides=paths)
    baselines = stock(V2, Pairs(root), run.device, example.batch_size, shuffle=True)
    results = run.race([*baselines, ours("Pipeline", example.dataset, run.device, example.batch_size, shuffle=True)])
    yield ratio(f"4 and 1 channels of 128×128: crop 64, flip, batch {example.batch_size}", results, "Pipeline", V2, 5.5)


if __name__ == "__main__":
    main(__doc__, detection, paired_arrays)
