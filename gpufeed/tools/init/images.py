"""Recognise data that needs no annotation file: class folders, and torchvision's downloads."""

from __future__ import annotations

from collections.abc import Iterator

from gpufeed.io.locations import Location, is_inside
from gpufeed.tools.init.folders import common_folder
from gpufeed.tools.init.survey import Candidate, Omission, Survey, split_named

_TORCHVISION = {
    "cifar-10-batches-py": "CIFAR10",
    "cifar-100-python": "CIFAR100",
    "train_32x32.mat": "SVHN",
    **{f"{name}/raw": name for name in ("MNIST", "FashionMNIST", "KMNIST", "QMNIST", "EMNIST")},
}
_IF_PAIRS = ". If their files of equal names are pairs, use `type: image_pairs` with `root` and `targets`"
_NO_CLASSES = ("images", "imgs", "img", "photos", "data", "audio", "wav", "wavs", "clips", "recordings", "videos")


def torchvision(survey: Survey) -> Iterator[Candidate]:
    given = survey.file or survey.root
    for place, name in _TORCHVISION.items():
        # The user may name the folder that torchvision calls its root, or one that torchvision made inside it.
        for root in (given, *given.parents[:2]):
            if is_inside(root / place, given) and survey.tree.exists(root / place):
                source = {"type": "torchvision", "name": name, "root": root}
                omissions: tuple[Omission, ...] = ()
                if name == "EMNIST":
                    files = survey.tree.matching(root / place, "emnist-*-train-images*")
                    subsets = sorted(file.name.split("-")[1] for file in files)
                    source["subset"] = subsets[0] if subsets else "balanced"
                    omissions = tuple(Omission(f"the subset {other}", "`subset` takes one.") for other in subsets[1:])
                own = survey.tree.matching(root, "*_32x32.mat") if name == "SVHN" else [root / place]
                reasons = {"subset": "one of several, each with its own classes"}
                lists = tuple(path for path in own if "extra" not in path.name)
                yield Candidate(source, "train", reasons, omissions, lists)
                yield Candidate({**source, "train": False}, "val")
                return


def class_folders(survey: Survey) -> Iterator[Candidate]:
    """Of images, sounds or videos: whichever there are most of."""
    kind = survey.media.field
    holders = [] if survey.file else [folder.path for folder in survey.holding(kind)]
    if not holders:
        return
    # A picture or two beside the data, such as a figure for its README, is no reason to stop short of the classes.
    stray = [folder.path for folder in survey.holding(kind) if folder.path == survey.root and folder.counts[kind] < 3]
    holders = [path for path in holders if path not in stray] or holders
    root = common_folder(holders)
    if holders == [root] and root != survey.root and survey.split_of(root) is None and root.parent == survey.root:
        root = root if root.name.lower() in _NO_CLASSES else survey.root
    children = sorted({path.parts[len(root.parts)] for path in holders if path != root})
    splits = {child: split for child in children if (split := split_named(child))}
    inside = {child: [path for path in holders if is_inside(path, root / child)] for child in splits}
    train = next((inside[child] for child in splits if splits[child] == "train"), [])
    reasons = {"root": "each folder in it is a class" + _IF_PAIRS * _are_two_with_equal_names(survey)}
    # `train` may as well be a class, beside `car` and `ship`.
    if len(train) < 2 and not (train and len(splits) == len(children)):
        yield Candidate({"type": f"{kind}_folder", "root": root}, None, reasons if children else {})
        return
    for child, split in splits.items():
        source = {"type": f"{kind}_folder", "root": _above_classes(root / child, inside[child])}
        # Unlabelled images often lie in one folder, such as test/unknown, to please torchvision's ImageFolder.
        labelled = len(inside[child]) > 1 or len(train) == 1 or inside[child][0].name in {path.name for path in train}
        yield Candidate(source, split, reasons if len(train) > 1 else {}, labelled=labelled)


def _are_two_with_equal_names(survey: Survey) -> bool:
    """Whether two folders of pictures could be pairs, though nothing but the files' names says so."""
    folders = [folder for folder in survey.holding("image") if survey.split_of(folder.path) in (None, "train")]
    return len(folders) == 2 and folders[0].image_stems == folders[1].image_stems


def _above_classes(folder: Location, holders: list[Location]) -> Location:
    """An archive often unpacks into a folder of its own name, as in train/train/cat."""
    common = common_folder(holders)
    return common if len(holders) > 1 else common.parent if common != folder else folder


def is_mostly_media(survey: Survey) -> bool:
    """Whether a table or an archive in the folder is more likely an extra than the data."""
    kind = survey.media.field
    holders = [] if survey.file else survey.holding(kind)
    return len(holders) > 1 or sum(folder.counts[kind] for folder in holders) >= 20
