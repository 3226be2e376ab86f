"""Write Datasets at random from ordinary statements. Many of them fail, which the stock loader then shows too."""

import pathlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets.folder import default_loader
from torchvision.io import decode_image
from torchvision.transforms import v2

from tests.support.swapping import photo

COUNT = 6
NEAREST = v1.InterpolationMode.NEAREST

#: The first statement, and what `x` is after it.
OPENERS = [
    *[('x = Image.open(self.paths[i]).convert("RGB")', "pillow")] * 4,
    ('x = Image.open(self.paths[i]).convert("L")', "pillow"),
    ("x = Image.open(self.paths[i])", "pillow"),
    ("x = default_loader(self.paths[i])", "pillow"),
    ('with Image.open(self.paths[i]) as file:\n    x = file.convert("RGB")', "pillow"),
    ('with open(self.paths[i], "rb") as file:\n    x = Image.open(file).convert("RGB")', "pillow"),
    (
        'try:\n    x = Image.open(self.paths[i]).convert("RGB")\nexcept OSError:\n    x = Image.new("RGB", (40, 40))',
        "pillow",
    ),
    ('x = self.hub[int(i)]["image"].convert("RGB")', "pillow"),
    *[("x = cv2.imread(self.paths[i])", "array")] * 2,
    ("x = cv2.imread(self.paths[i], cv2.IMREAD_GRAYSCALE)", "array"),
    ("x = decode_image(self.paths[i])", "tensor"),
    ("x = self.next_readable()", "pillow"),
    ('x = np.array(Image.open(self.paths[i]).convert("RGB"))', "array"),
    *[("x = Image.fromarray(self.arrays[i])", "pillow")] * 2,
    ("x = self.arrays[i]", "array"),
    ("x = self.arrays[self.order[i]]", "array"),
    ("x = self.tensors[i]", "tensor"),
    ("x = self.floats[i]", "tensor"),
]
#: By what `x` is: a statement, and what it is afterwards.
STATEMENTS = {
    "pillow": [
        *((f'x = x.convert("{mode}")', "pillow") for mode in ("RGB", "L", "RGBA")),
        ('if x.mode != "RGB":\n    x = x.convert("RGB")', "pillow"),
        ("x = x.resize((36, 30))", "pillow"),
        ("x = x.resize((36, 30), Image.NEAREST)", "pillow"),
        ("x = x.copy()", "pillow"),
        ("x = ImageOps.exif_transpose(x)", "pillow"),
        ("x = x.crop((random.randrange(5), 0, 30, 30))", "pillow"),
        ("x.paste(0, (0, 0, 9, 9))", "pillow"),
        ("extra.append(x.size)", "pillow"),
        ("extra.append(self.square(x))", "pillow"),
        ("self.last = x", "pillow"),
        ("extra.append(type(x).__name__)", "pillow"),
        ("x = v1.functional.resize(x, [30, 34])", "pillow"),
        ("x = self.on_pillow(x)", "pillow"),
        *[("x = self.square(x)", "tensor")] * 4,
        ("x = v1.functional.to_tensor(x)", "tensor"),
        ("x, mask = self.both(x, tv_tensors.Mask(np.array(x.convert('L')) // 64))\nextra.append(mask)", "tensor"),
        *[("x = np.array(x)", "array")] * 2,
        *[("x = self.drawn(x)", "pillow")] * 4,
        ("x.thumbnail((36, 36))", "pillow"),
        ("x = x.rotate(random.uniform(0, 360), random.choice([0, 2, 3]))", "pillow"),
        ("x = x.filter(ImageFilter.GaussianBlur(np.random.rand()))", "pillow"),
        ("x = ImageEnhance.Contrast(x).enhance(random.uniform(0.5, 1.5))", "pillow"),
        # Seeding, editing, patching and threads.
        (
            "seed = random.getrandbits(9)\nmanual_seed(seed)\nextra.append(self.square(self.drawn(x)))\n"
            "manual_seed(seed)\nx = self.drawn(x)",
            "pillow",
        ),
        ("with torch.random.fork_rng():\n    extra.append(self.square(self.drawn(x)))", "pillow"),
        ("self.turn.degrees = [90 * (self.count() % 4)] * 2\nextra.append(self.square(self.turn(x)))", "pillow"),
        ("with mock.patch.object(v1.functional, 'hflip', v1.functional.vflip):\n    x = self.drawn(x)", "pillow"),
        (
            "with mock.patch.object(Image.Image, 'transpose', lambda x, _: x.rotate(90)):\n    x = self.drawn(x)",
            "pillow",
        ),
        (
            "x = x.convert('RGB')\nwith ThreadPoolExecutor(2) as pool:\n    extra += pool.map(self.square, [x, x])",
            "pillow",
        ),
    ],
    "array": [
        ("x = cv2.cvtColor(x, cv2.COLOR_BGR2RGB)", "array"),
        ("x = cv2.resize(x, (28, 24))", "array"),
        ("x = x[:, :, ::-1]", "array"),
        ("x = x[np.random.randint(4) :][:24, :24]", "array"),
        ("x = x.copy()", "array"),
        ("x = x.astype(np.float32)", "array"),
        ("x = x / 255", "array"),
        ("x /= 255", "array"),
        ("x[:5] = 0", "array"),
        ("extra.append(x.shape)", "array"),
        *[('x = self.on_arrays(image=x)["image"]', "array")] * 2,
        ('both = self.on_arrays(image=x, mask=self.masks(x))\nx = both["image"]\nextra.append(both["mask"])', "array"),
        *[('x = self.from_arrays(image=x)["image"]', "tensor")] * 2,
        ("x = Image.fromarray(x)", "pillow"),
        ("x = torch.from_numpy(x.transpose(2, 0, 1))", "tensor"),
        ("x = torch.tensor(x, dtype=torch.float32).permute(2, 0, 1)", "tensor"),
    ],
    "tensor": [
        *((f"x = x.{cast}()", "tensor") for cast in ("float", "half", "long", "clone", "contiguous", "double")),
        ("x = x / 255", "tensor"),
        ("x.div_(255)", "tensor"),
        ("x = x.float()\nx /= 255", "tensor"),
        ("x = x.permute(1, 2, 0)", "tensor"),
        ("x = x.squeeze(0)", "tensor"),
        *((f"x = x{change}", "tensor") for change in (".unsqueeze(0)", "[0]", ".transpose(1, 2)", ".movedim(0, -1)")),
        ("x = x * random.random()", "tensor"),
        ("x[0] = 0", "tensor"),
        ("self.in_place(x)", "tensor"),
        ("x = self.in_place(x)", "tensor"),
        ("extra.append(x)", "tensor"),
        ("extra.append(x.shape[-1])", "tensor"),
        *[("x = self.on_tensors(x)", "tensor")] * 3,
        ("x = v1.ToPILImage()(x)", "pillow"),
        ("x = x.numpy()", "array"),
        *[("x = self.drawn(x)", "tensor")] * 3,
        ("x = v1.RandomErasing(0.8, value=random.choice([0, 'random']))(x)", "tensor"),
        ("x = (x - 0.5) * 2", "tensor"),
        ("extra.append(x[:, 2:])\nx *= 2", "tensor"),
        ("with ThreadPoolExecutor(2) as pool:\n    extra += pool.map(torch.flipud, [x, x])", "tensor"),
    ],
}
ENDINGS = {"pillow": "x = self.square(x)", "array": 'x = self.from_arrays(image=x)["image"]'}
LABELS = [
    *("i", "self.labels[i]", "self.names[i]", "self.label_of[self.names[i]]", "int(self.reals[i])", "self.reals[i]"),
    *("torch.tensor(self.labels[i], dtype=torch.uint8)", "np.float32(self.reals[i])", "self.labels[i] - 1"),
    *("torch.tensor(self.reals[i]).long()", "torch.FloatTensor([self.labels[i]])", "self.frame.iloc[i].values"),
    *("self.frame.iloc[i, 1]", "self.series[i : i + 3]", "self.series[self.order[i]].astype(np.int8)", "float(i)"),
    *("self.count()", "random.random()", "self.names[i].upper()"),
]
RESULTS = ["x, {label}", "x, {label}", "[x, {label}]", '{{"x": x, "y": {label}}}', "{label}, {other}", "x"]

TRANSFORMS = {
    "square": [
        lambda: v1.Compose([v1.Resize((24, 24)), v1.ToTensor()]),
        lambda: v1.Compose([v1.Resize(26), v1.CenterCrop(24), v1.ToTensor(), v1.Normalize(0.5, 0.5, inplace=True)]),
        lambda: v2.Compose([v2.ToImage(), v2.Resize((24, 24)), v2.ToDtype(torch.float32, scale=True)]),
        lambda: v1.Compose([v1.Lambda(ImageOps.mirror), v1.Resize((24, 24), NEAREST), v1.PILToTensor()]),
        lambda: v1.Compose([v1.CenterCrop(24), v1.ToTensor(), v1.Lambda(torch.sqrt), v1.Normalize(0, 2)]),
        lambda: v1.Compose([v1.CenterCrop(24), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.5] * 3)]),
    ],
    "on_pillow": [
        lambda: v1.RandomHorizontalFlip(1),
        lambda: v1.Grayscale(3),
        lambda: v2.Pad(3, 90),
        lambda: v1.RandomRotation((90, 90)),
        lambda: v1.ColorJitter(brightness=(1.2, 1.2)),
    ],
    "on_tensors": [
        lambda: v1.Resize((20, 20)),
        lambda: v2.CenterCrop(20),
        lambda: v1.Normalize(0.5, 0.5),
        lambda: v2.Compose([v2.RandomVerticalFlip(1), v2.ToDtype(torch.float32, scale=True)]),
        lambda: v1.ColorJitter(hue=(0.1, 0.1)),
        lambda: v1.GaussianBlur(3, 1),
    ],
    "drawn": [
        lambda: v1.Compose([v1.RandomResizedCrop(30), v1.RandomHorizontalFlip()]),
        lambda: v2.Compose([v2.RandomCrop(28, 3), v2.RandomHorizontalFlip(), v2.RandomGrayscale(0.3)]),
        lambda: v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
        lambda: v2.RandomAffine(20, (0.1, 0.1), interpolation=v2.InterpolationMode.BILINEAR),
        lambda: v1.TrivialAugmentWide(),
        lambda: v2.RandAugment(),
        lambda: v2.RandomPhotometricDistort(),
    ],
    "in_place": [lambda: v1.Normalize(0.5, 0.5, inplace=True), lambda: v2.Normalize([0.1], [2.0], inplace=True)],
    "both": [
        lambda: v2.Compose([v2.Resize((24, 24)), v2.ToImage()]),
        lambda: v2.Compose([v2.ToImage(), v2.CenterCrop(60)]),
    ],
    "on_arrays": [
        lambda: A.Compose([A.Resize(24, 24)]),
        lambda: A.Compose([A.HorizontalFlip(p=1), A.CenterCrop(24, 24), A.Normalize(0.5, 0.5)]),
        lambda: A.Compose([A.RandomCrop(20, 20), A.VerticalFlip()], seed=1),
        lambda: A.Compose([A.LongestMaxSize(24), A.PadIfNeeded(24, 24, fill_mask=9), A.Blur((3, 3), p=1)]),
    ],
    "from_arrays": [
        lambda: A.Compose([A.Resize(24, 24), A.Normalize(0.5, 0.5), ToTensorV2()]),
        lambda: A.Compose([A.Posterize(4, p=1), A.CenterCrop(24, 24), ToTensorV2()]),
        lambda: A.Compose(
            [A.RandomResizedCrop((24, 24)), A.RandomGamma(), A.Sharpen(), A.ToFloat(), ToTensorV2()], seed=2
        ),
    ],
}
NAMES = {"Image": Image, "ImageOps": ImageOps, "cv2": cv2, "np": np, "torch": torch, "v1": v1, "tv_tensors": tv_tensors}
NAMES |= {"default_loader": default_loader, "decode_image": decode_image, "manual_seed": torch.manual_seed}
NAMES |= {
    "ImageEnhance": ImageEnhance,
    "ImageFilter": ImageFilter,
    "ThreadPoolExecutor": ThreadPoolExecutor,
    "mock": mock,
}


class Base(torch.utils.data.Dataset):
    def __init__(self, paths, hub, picks, odd_numbers):
        self.paths, self.hub, self.calls, self.turn = paths, hub, 0, v1.RandomRotation(0)
        self.arrays = np.stack([photo(32, 40, seed) for seed in range(COUNT)])
        self.tensors = torch.from_numpy(self.arrays).permute(0, 3, 1, 2).contiguous()
        self.floats, self.order = self.tensors / (1 if odd_numbers else 255), [3, 3, 0, 5, 1, 2]
        self.labels, self.names = [0, 1, 2, 1, 300 if odd_numbers else 3, 0], list("abcabc")
        self.reals, self.label_of = np.array([0, 1.5, 2, np.nan if odd_numbers else 3, 4, 5]), {"a": 0, "b": 1, "c": 2}
        self.frame, self.series = pd.DataFrame({"a": self.reals, "b": self.labels}), np.arange(24).reshape(8, 3) * 9
        vars(self).update({name: TRANSFORMS[name][pick]() for name, pick in picks.items()})

    def __len__(self):
        return COUNT

    def count(self):
        self.calls += 1
        return self.calls

    def next_readable(self):
        """It reads from a cursor, so a sample that ran twice would shift all later ones."""
        while True:
            try:
                return Image.open(self.paths[self.count() % COUNT]).convert("RGB")
            except OSError:
                continue

    @staticmethod
    def masks(image):
        return np.indices(image.shape[:2], np.uint8).sum(0, np.uint8) % 5


def write_folders(root):
    """Lists of files: plain ones of one size and of several, grey ones, odd ones, and damaged ones."""
    exif = Image.Exif()
    exif[0x0112] = 6
    odd = [("P", "png", {}), ("RGBA", "png", {}), ("CMYK", "jpg", {}), ("RGB", "jpg", {"exif": exif})]
    kinds = {"odd": [*odd, ("RGB", "webp", {}), ("L", "bmp", {})], "grey": [("L", "jpg", {}), ("L", "png", {})] * 3}
    folders = {}
    for name in ("equal", "plain", "grey", "odd", "damaged"):
        folders[name] = []
        for number, (mode, ending, options) in enumerate(kinds.get(name, [("RGB", "jpg", {}), ("RGB", "png", {})] * 3)):
            image = Image.fromarray(photo(*((40, 48) if name == "equal" else (40 + 3 * number, 61 - number)), number))
            image.convert(mode).save(path := root / f"{name}{number}.{ending}", **options)
            folders[name].append(str(path))
    cut, broken = (pathlib.Path(folders["damaged"][number]) for number in (0, 3))
    cut.write_bytes(cut.read_bytes()[:800])
    broken.write_bytes(broken.read_bytes()[:200] + bytes(200) + broken.read_bytes()[400:])
    return folders


def random_source(rng):
    """The text of a module with the class `Case`."""
    line, form = rng.choice(OPENERS)
    lines = [line]
    for _ in range(rng.choice([0, 1, 1, 2, 2, 3, 4])):
        line, form = rng.choice(STATEMENTS[form])
        lines.append(line)
    if form == "pillow" or (form == "array" and rng.random() < 0.5):
        lines.append(ENDINGS[form])
    result = rng.choice(RESULTS).format(label=rng.choice(LABELS), other=rng.choice(LABELS))
    lines = lines if result.startswith(("x", "[", "{")) else []
    if any("extra" in line for line in lines):
        lines, result = ["extra = []", *lines], f"({result}), extra"
    body = "".join(f"        {line}\n" for line in "\n".join([*lines, f"return {result}"]).splitlines())
    return f"import random\n\nclass Case(Base):\n    def __getitem__(self, i):\n{body}"
