"""Datasets in the styles of today's training scripts. Each of STYLES says what gpufeed should take over.

Their code and their transforms draw for themselves, so that every batch can be compared with the stock loader's.
"""

import io
import pathlib
import random
import urllib.request
from typing import Any, NamedTuple

import albumentations as A
import cv2
import numpy as np
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageFilter, ImageOps
from torch.utils import data
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from tests.support.swapping import photo, write_photos

COUNT = 10
BOTH, TRANSFORMS, GATHER = ("decode", "transforms"), ("transforms",), ("gather",)
SQUARE = v1.Compose([v1.Resize((32, 32)), v1.ToTensor()])


class Files(NamedTuple):
    root: pathlib.Path
    photos: list[str]
    masks: list[str]
    arrays: list[str]
    #: Photos again, of which one is cut short, one is no image, and one fails only once it is decoded.
    damaged: list[str]


def write_files(root):
    photos, damaged = write_photos(root / "photos", COUNT), write_photos(root / "damaged", COUNT)
    masks, arrays = ([str(root / f"{number}.{ending}") for number in range(COUNT)] for ending in ("png", "npy"))
    for number, path in enumerate(photos):
        width, height = Image.open(path).size
        mask = Image.fromarray(photo(height, width, number)[:, :, 0] // 64)
        mask.putpalette(range(12))
        mask.save(masks[number])
        np.save(arrays[number], photo(40, 50, number))
    cut, text, broken = (pathlib.Path(damaged[number]) for number in (1, 4, 5))
    cut.write_bytes(cut.read_bytes()[:900])
    text.write_text("not an image")
    whole = broken.read_bytes()
    broken.write_bytes(whole[:200] + bytes(300) + whole[500:])
    return Files(root, photos, masks, arrays, damaged)


class Base(data.Dataset):
    def __init__(self, files, transform=SQUARE):
        self.files, self.transform, self.reads = files, transform, 0

    def __len__(self):
        return COUNT


class TriesAndMeasures(Base):
    def __getitem__(self, index):
        try:
            with Image.open(self.files.damaged[index]) as file:
                image = file.convert("RGB")
        except OSError:
            image = Image.new("RGB", (50, 40), "red")
        width, height = image.size
        return {"pixels": self.transform(image), "size": torch.tensor([height, width])}


class KeepsState(Base):
    def __getitem__(self, index):
        self.reads += 1
        image = ImageOps.exif_transpose(Image.open(self.files.photos[index]))
        return self.transform(image if image.mode == "RGB" else image.convert("RGB")), self.reads


class Triplets(Base):
    def __getitem__(self, index):
        picks = index, random.randrange(COUNT), int(torch.randint(COUNT, ())), np.random.randint(COUNT)
        return [self.transform(Image.open(self.files.photos[pick]).convert("RGB")) for pick in picks], picks


class OwnCrops(Base):
    def __getitem__(self, index):
        image = Image.open(self.files.photos[index]).convert("RGB")
        left, top = random.randint(0, image.width - 40), random.randint(0, image.height - 40)
        return self.transform(image.crop((left, top, left + 40, top + 40))), index


class OpenCvCrops(Base):
    def __getitem__(self, index):
        image = cv2.cvtColor(cv2.imread(self.files.photos[index]), cv2.COLOR_BGR2RGB)
        top, left = np.random.randint(0, 20, 2)
        return self.transform(image=image[top : top + 40, left : left + 40])["image"], index


class AlbumentationsMasks(Base):
    def __getitem__(self, index):
        image = np.array(Image.open(self.files.photos[index]).convert("RGB"))
        mask = (np.array(Image.open(self.files.masks[index])) > 1).astype(np.float32)
        both = self.transform(image=image, mask=mask)
        return both["image"], both["mask"].unsqueeze(0)


class ArraysAfterAlbumentations(Base):
    def __getitem__(self, index):
        image, mask = cv2.imread(self.files.photos[index]), np.array(Image.open(self.files.masks[index]))
        if self.transform:
            sample = self.transform(image=image, mask=mask)
            image, mask = sample["image"], sample["mask"]
        image = np.transpose(image, (2, 0, 1)).astype(np.float32)
        return torch.tensor(image, dtype=torch.float), torch.from_numpy(mask).long()


class OpenCvAfterAlbumentations(Base):
    def __getitem__(self, index):
        image = self.transform(image=cv2.imread(self.files.photos[index]))["image"]
        try:
            edges = cv2.Canny(image, 50, 100)
        except cv2.error:
            edges = np.zeros((32, 32), np.uint8)
        return image, edges


class TvTensors(Base):
    def __getitem__(self, index):
        image = Image.open(self.files.photos[index]).convert("RGB")
        image, target = self.transform(
            image, {"mask": tv_tensors.Mask(Image.open(self.files.masks[index])), "id": index}
        )
        return image, target["mask"].squeeze(0), target["id"]


class ReplaysItsSeed(Base):
    def __getitem__(self, index):
        seed = random.getrandbits(31)
        torch.manual_seed(seed)
        image = self.transform(Image.open(self.files.photos[index]).convert("RGB"))
        torch.manual_seed(seed)
        return image, (self.transform(Image.open(self.files.masks[index])) * 255).long()


class FromNumpyFiles(Base):
    def __getitem__(self, index):
        return self.transform(Image.fromarray(np.load(self.files.arrays[index]))), index


class OverTheNetwork(Base):
    def __getitem__(self, index):
        with urllib.request.urlopen(pathlib.Path(self.files.photos[index]).as_uri()) as response:
            return self.transform(Image.open(io.BytesIO(response.read())).convert("RGB"))


class AddsNoise(Base):
    def __getitem__(self, index):
        clean = self.transform(Image.open(self.files.photos[index]).convert("RGB"))
        return clean + 0.1 * torch.randn_like(clean), clean


class Detection(Base):
    def __getitem__(self, index):
        image = Image.open(self.files.photos[index]).convert("RGB")
        return self.transform(image), {"boxes": torch.tensor([[0, 0, *image.size]] * (index % 3), dtype=torch.float32)}


class Wraps(data.Dataset):
    def __init__(self, inner, transform):
        self.inner, self.transform = inner, transform

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        item = self.inner[index]
        return self.transform(item["image"].convert("RGB")), item["label"]


class Encodings(data.Dataset):
    def __init__(self, encodings, labels):
        self.encodings, self.labels = encodings, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        item = {key: torch.tensor(values[index]) for key, values in self.encodings.items()}
        item["labels"] = torch.tensor(self.labels[index])
        return item


class WindowsByTable(data.Dataset):
    def __init__(self):
        self.series, self.starts = np.arange(120.0).reshape(40, 3), [0, 7, 7, 30, 2, 19, 11, 4, 25]

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        start = self.starts[index]
        return torch.from_numpy(self.series[start : start + 5]).float(), self.series[start + 5, 0]


class ByIloc(data.Dataset):
    def __init__(self):
        import pandas as pd

        self.frame = pd.DataFrame({"a": np.linspace(0, 1, COUNT), "b": range(COUNT), "label": np.arange(COUNT) % 3})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return torch.tensor(self.frame.iloc[index, :-1].values, dtype=torch.float32), self.frame.iloc[index, -1]


class TwoCrops:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, image):
        views = []
        for transform in (self.first, self.second):
            views.append(transform(image))
        return views


class Blurs:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def pixel_values(examples):
    examples["pixel_values"] = [SQUARE(image.convert("RGB")) for image in examples.pop("image")]
    return examples


def stack_examples(examples):
    labels = torch.tensor([example["label"] for example in examples])
    return {"pixel_values": torch.stack([example["pixel_values"] for example in examples]), "labels": labels}


def side_by_side(samples):
    return tuple(zip(*samples, strict=True))


def hub_images(files):
    import datasets as hub

    images = [{"bytes": pathlib.Path(path).read_bytes(), "path": None} for path in files.photos]
    return hub.Dataset.from_dict({"image": images, "label": list(range(COUNT))}).cast_column("image", hub.Image())


def hub_numbers(files):
    import datasets as hub

    columns = {"x": np.arange(COUNT * 3.0).reshape(COUNT, 3), "y": range(COUNT), "name": list("abcdefghij")}
    return hub.Dataset.from_dict(columns).shuffle(seed=0).with_format("torch")


def tokenized(files):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    return Encodings(tokenizer(["good " * (number % 4) + "film" for number in range(COUNT)], padding=True), [0, 1] * 5)


def timm_folder(files):
    from timm.data import create_dataset, create_transform

    return create_dataset("", str(files.root / "photos"), transform=create_transform(32, mean=(0.5,) * 3, std=(1,) * 3))


def folder(*steps):
    return lambda files: datasets.ImageFolder(files.root / "photos", v1.Compose(steps))


def of(kind, *arguments):
    return lambda files: kind(files, *arguments)


class Style(NamedTuple):
    make: Any
    accelerated: tuple[str, ...]
    collate: Any = None


RESIZED = [A.Resize(32, 32), A.Normalize(0.5, 1)]
V2_TAIL = [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True)]

STYLES = {
    "try and size": Style(of(TriesAndMeasures), BOTH),
    "state": Style(of(KeepsState), BOTH),
    "own draws": Style(of(Triplets), BOTH),
    "own crops": Style(of(OwnCrops), BOTH),
    "opencv crops": Style(of(OpenCvCrops, A.Compose([*RESIZED, ToTensorV2()])), BOTH),
    "albumentations masks": Style(of(AlbumentationsMasks, A.Compose([*RESIZED, ToTensorV2()])), BOTH),
    "arrays after albumentations": Style(of(ArraysAfterAlbumentations, A.Compose(RESIZED)), BOTH),
    "opencv after albumentations": Style(of(OpenCvAfterAlbumentations, A.Compose(RESIZED[:1])), ()),
    "an albumentations step that we lack": Style(
        of(AlbumentationsMasks, A.Compose([A.Equalize(p=1), *RESIZED, ToTensorV2()])), TRANSFORMS
    ),
    "tv_tensors": Style(of(TvTensors, v2.Compose([v2.Resize((36, 40)), v2.CenterCrop(32), *V2_TAIL])), BOTH),
    "one seed for image and mask": Style(of(ReplaysItsSeed, v1.Compose([v1.RandomCrop(32), v1.ToTensor()])), BOTH),
    "np.load": Style(of(FromNumpyFiles), TRANSFORMS),
    "urlopen": Style(of(OverTheNetwork), BOTH),
    "noise on the result": Style(of(AddsNoise, v1.Compose([v1.RandomCrop(32), v1.ToTensor()])), ()),
    "detection": Style(of(Detection, v1.ToTensor()), BOTH, side_by_side),
    "two views": Style(folder(TwoCrops(SQUARE, v1.Compose([v1.CenterCrop(24), v1.Grayscale(), v1.ToTensor()]))), BOTH),
    "part of a Compose": Style(folder(v1.RandomCrop(48), v1.RandomApply([Blurs()]), SQUARE), BOTH),
    "timm": Style(timm_folder, BOTH),
    "with_transform": Style(lambda files: hub_images(files).with_transform(pixel_values), BOTH),
    "with_transform and collate_fn": Style(
        lambda files: hub_images(files).with_transform(pixel_values), BOTH, stack_examples
    ),
    "a class over an Image column": Style(lambda files: Wraps(hub_images(files), SQUARE), BOTH),
    "with_format": Style(hub_numbers, GATHER),
    "BatchEncoding": Style(tokenized, GATHER),
    "index table": Style(lambda files: WindowsByTable(), GATHER),
    "iloc": Style(lambda files: ByIloc(), GATHER),
}
