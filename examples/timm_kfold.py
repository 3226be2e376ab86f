"""Cross-validate a timm model, with timm's own transforms. See docs/guides/timm.md."""

from pathlib import Path

import sample_data
import timm
import torch

import gpufeed

FILE, ROOT = Path(__file__).with_suffix(".yaml"), sample_data.photos()


def load(split, fold, model):
    config = timm.data.resolve_data_config({"input_size": (3, 48, 48)}, model=model)
    steps = timm.data.create_transform(**config, is_training=split == "train", scale=(0.5, 1.0))
    return gpufeed.load(FILE, split, {"source.root": ROOT, "splits.val.fold": fold, "transforms": steps})


for fold in range(3):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", pretrained=False, num_classes=3)
    with load("train", fold, model) as train, load("val", fold, model) as val:
        optimizer = torch.optim.AdamW(model.to(train.explain().device).parameters(), 0.003)
        for _ in range(6):
            for images, labels in train:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()

        model.eval()
        with torch.no_grad():
            predicted = torch.cat([model(images).argmax(1) for images, _ in val]).cpu()
        accuracy = (predicted == val.dataset.labels).float().mean()
        print(f"fold {fold}: trained on {len(train.dataset)}, accuracy {accuracy:.0%} on {len(val.dataset)}")
