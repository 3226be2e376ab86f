"""Recognise images that need no annotation file: class folders, shards and torchvision's downloads."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from gpufeed.tools.init.survey import Candidate, Survey, split_named

_TORCHVISION = {
    "cifar-10-batches-py": "CIFAR10",
    "cifar-100-python": "CIFAR100",
    "train_32x32.mat": "SVHN",
    **{f"{name}/raw": name for name in ("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "EMNIST")},
}


def torchvision(survey: Survey) -> Iterator[Candidate]:
    given = survey.file or survey.root
    for place, name in _TORCHVISION.items():
        # The user may name the folder that torchvision calls its root, or one that torchvision made inside it.
        for root in (given, *given.parents[:2]):
            if (root / place).exists() and (root / place).is_relative_to(given):
                source = {"type": "torchvision", "name": name, "root": root}
                if name == "EMNIST":
                    subsets = sorted(file.name.split("-")[1] for file in (root / place).glob("emnist-*-train-images*"))
                    source["subset"] = subsets[0] if subsets else "balanced"
                yield Candidate(source, "train")
                yield Candidate({**source, "train": False}, "val")
                return


def webdataset(survey: Survey) -> Iterator[Candidate]:
    groups: dict[tuple[str | None, Path], list[str]] = defaultdict(list)
    for shard in survey.files("tar"):
        if shard.suffix.lower() == ".tar":
            groups[survey.split_of(shard), shard.parent].append(shard.name)
    for (split, folder), names in groups.items():
        path = folder / names[0]
        if len(names) > 1:
            alone = sum(other == folder for _, other in groups) == 1
            start = re.split("[0-9]", names[0])[0]
            named = split is not None and split_named(start) == split and all(name.startswith(start) for name in names)
            path = folder if alone else folder / (f"{start}*.tar" if named else f"{{{','.join(names)}}}")
        yield Candidate({"type": "webdataset", "path": path}, split)


def image_folder(survey: Survey) -> Iterator[Candidate]:
    holders = [] if survey.file else [folder.path for folder in survey.holding("image")]
    if not holders:
        return
    # A picture or two beside the data, such as a figure for its README, is no reason to stop short of the classes.
    stray = [
        folder.path for folder in survey.holding("image") if folder.path == survey.root and folder.counts["image"] < 3
    ]
    holders = [path for path in holders if path not in stray] or holders
    root = Path(os.path.commonpath(holders))
    if holders == [root] and root != survey.root and survey.split_of(root) is None and root.parent == survey.root:
        root = root if root.name.lower() in ("images", "imgs", "img", "photos", "data") else survey.root
    children = sorted({path.relative_to(root).parts[0] for path in holders if path != root})
    named = {child: split_named(child) for child in children}
    # `train` may as well be a class, beside `car` and `ship`.
    others = [child for child in children if named[child] is None]
    has_classes = any(len(path.relative_to(root).parts) > 1 for path in holders)
    if "train" in named.values() and (not others or (has_classes and len(set(named.values())) > 2)):
        for child, split in named.items():
            if split:
                inside = [path for path in holders if path.is_relative_to(root / child)]
                yield Candidate({"type": "image_folder", "root": _above_classes(root / child, inside)}, split)
    else:
        yield Candidate({"type": "image_folder", "root": root}, None)


def _above_classes(folder: Path, holders: list[Path]) -> Path:
    """An archive often unpacks into a folder of its own name, as in train/train/cat."""
    common = Path(os.path.commonpath(holders))
    return common if len(holders) > 1 else common.parent if common != folder else folder


def is_mostly_images(survey: Survey) -> bool:
    """Whether a table or an archive in the folder is more likely an extra than the data."""
    holders = [] if survey.file else survey.holding("image")
    return len(holders) > 1 or sum(folder.counts["image"] for folder in holders) >= 20
