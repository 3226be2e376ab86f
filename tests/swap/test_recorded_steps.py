"""Each recorded operation gives its library's pixels, with the library's own draws, and leaves the file undecoded."""

import copy
import random
from random import uniform

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.utils import data
from torchvision import io, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import gpufeed
from tests.support.recording import Calls, batches, next_draws, rgb
from tests.support.swapping import photo, skip_before_python_3_11

A = pytest.importorskip("albumentations")
cv2 = pytest.importorskip("cv2")
timm = pytest.importorskip("timm.data")
from albumentations.pytorch import ToTensorV2  # noqa: E402

BILINEAR, BICUBIC = v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC
F = v1.functional


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    for number in range(12):
        image = Image.fromarray(photo(70 + 5 * number, 120 - 3 * number, number))
        image.convert("L" if number == 5 else "RGB").save(root / f"{number}.jpg", progressive=number == 7)
    return sorted(map(str, root.iterdir()))


def assert_recorded(make, paths, spread=1.0, whole=True):
    """`spread` is how far black lies from white in its floats. Unless it is `whole`, some images may not be."""
    loaders = [
        kind(Calls(copy.deepcopy(make), paths), len(paths), collate_fn=list)
        for kind in (gpufeed.DataLoader, data.DataLoader)
    ]
    plan = loaders[0].explain()
    assert (plan.accelerated, plan.draws) == (("decode", "transforms"), "library")
    assert not (whole and plan.reasons)
    ([ours], our_draws), ([theirs], their_draws) = ((batches(loader), next_draws()) for loader in loaders)
    assert our_draws == their_draws
    levels = []
    for one, other in zip(ours, theirs, strict=True):
        assert (type(one), one.dtype, one.shape) == (type(other), other.dtype, other.shape)
        one, other = (torch.as_tensor(np.array(part) if type(part) is np.ndarray else part) for part in (one, other))
        levels.append((one.double() - other.double()).abs().mean() * (255 / spread if other.is_floating_point() else 1))
    assert max(levels) <= 1


def thumbnail(image):
    image.thumbnail((image.width * 2 // 3, image.height))
    return image


ON_PILLOW = {
    "crop": lambda x: x.crop((uniform(-9, 9), uniform(-9, 9), x.width + uniform(-9, 9), x.height + uniform(-9, 9))),
    "filters": lambda x: x.resize((random.randint(30, 150), 60), random.choice([0, 1, 2, 3])),
    "thumbnail": thumbnail,
    "transpose": lambda x: x.transpose(random.choice(list(Image.Transpose))),
    "rotate": lambda x: x.rotate(uniform(0, 360), random.choice([0, 2, 3]), random.random() < 0.5, fillcolor=(9, 8, 7)),
    "quarter turn": lambda x: x.rotate(90),
    "half a pixel": lambda x: x.transform(x.size, Image.AFFINE, (1, 0.25, 0.5, 0, 2, 0)),
    "rows between two pixels": lambda x: x.transform(x.size, Image.AFFINE, (1, random.choice([0.2, -0.6]), 0, 0, 1, 0)),
    "grey": lambda x: x.convert("L").resize((40, 40)),
    "grey at times": lambda x: ImageOps.grayscale(x).convert("RGB") if random.random() < 0.5 else x.copy(),
    "point": lambda x: x.point(lambda value: value * uniform(1, 1.5)),
    "blurs": lambda x: x.filter(random.choice([ImageFilter.GaussianBlur, ImageFilter.BoxBlur])(uniform(0, 3))),
    "tones": lambda x: random.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert, ImageOps.solarize])(x),
    "expand": lambda x: ImageOps.mirror(ImageOps.expand(ImageOps.exif_transpose(x), (3, 5), (1, 2, 3))),
    **{
        name: lambda x, name=name: getattr(ImageEnhance, name)(x).enhance(uniform(0, 2))
        for name in ("Brightness", "Contrast", "Color", "Sharpness")
    },
}


@pytest.mark.parametrize("name", ON_PILLOW)
def test_pillow(name, paths):
    assert_recorded(lambda path: F.to_tensor(ON_PILLOW[name](rgb(path))), paths)


def vision_steps(library):
    return {
        "resized crop": [library.RandomResizedCrop(48), library.RandomHorizontalFlip(), library.RandomVerticalFlip()],
        "resize": [library.Resize(50, BICUBIC), library.CenterCrop(48)],
        "nearest": [library.Resize((90, 50), v1.InterpolationMode.NEAREST)],
        "padded crop": [library.RandomCrop(60, 4, fill=9), library.Pad((1, 2, 3, 4), padding_mode="reflect")],
        "jitter": [library.Resize(48), library.ColorJitter(0.4, 0.4, 0.4, 0.1), library.RandomGrayscale(0.3)],
        "grey": [library.Grayscale()],
        "blur": [library.GaussianBlur((3, 5))],
        "affine": [library.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR), library.RandomRotation(30)],
        "perspective": [library.RandomPerspective(p=0.8)],
        "trivial": [library.Resize((48, 48)), library.TrivialAugmentWide()],
        "rand": [library.RandomResizedCrop(48), library.RandAugment()],
    }


@pytest.mark.parametrize("form", ["pillow", "tensor"])
@pytest.mark.parametrize("library", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("name", vision_steps(v1))
def test_torchvision(name, library, form, paths):
    steps = vision_steps(library)[name]
    to_tensor = v1.PILToTensor() if library is v1 else v2.ToImage()
    to_floats = v1.ConvertImageDtype(torch.float32) if library is v1 else v2.ToDtype(torch.float32, scale=True)
    steps = [*steps, to_tensor] if form == "pillow" else [to_tensor, *steps]
    transform = library.Compose([*steps, to_floats, library.Normalize([0.5], [0.5]), library.RandomErasing()])
    # v1 resizes tensors a little differently, so a tone curve after that is left to it.
    whole = not (library is v1 and form == "tensor" and name in ("trivial", "rand"))
    assert_recorded(lambda path: transform(rgb(path)), paths, 2, whole)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_hue_has_pillows_rounding_on_any_colours(backend, monkeypatch):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    colours = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    dataset = Calls(lambda shift: F.pil_to_tensor(F.adjust_hue(colours, shift)), [-0.5, -0.13, 0, 0.07, 0.5])
    loader = gpufeed.DataLoader(dataset, 5)
    [ours], [theirs] = loader, data.DataLoader(dataset, 5)
    assert loader.explain().accelerated == ("transforms",) and (ours - theirs.float()).abs().mean() < 0.03


def pastes_noise(x):
    x = x[:, :40, :40].clone()
    x[:, 3:9, 5:20] = torch.randn(3, 6, 15)
    return x


ON_FLOATS = {
    "arithmetic": lambda x: 1 - (2 * x - 1) / 2 + torch.tensor([0.1, 0.2, 0.3])[:, None, None],
    "steps": v1.Compose([v1.RandomResizedCrop(40), v1.ColorJitter(0.3, 0.3, 0.3, 0.1), v1.Normalize(0.5, 1, True)]),
    "axes": lambda x: x[:, 2:-2].flip(0, 2).permute(2, 1, 0).unsqueeze(0).half(),
    "channel": lambda x: x[1],
    "noise": pastes_noise,
    "classes": lambda x: v2.ToDtype({tv_tensors.Image: torch.float64})(tv_tensors.Image(x).clone()),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_tensors(name, paths):
    assert_recorded(lambda path: ON_FLOATS[name](F.to_tensor(rgb(path))), paths)


@pytest.mark.parametrize("policy", [None, "rand-m9-mstd0.5-inc1", "original"])
def test_timm(policy, paths):
    transform = timm.create_transform(48, True, auto_augment=policy, re_prob=0.5, re_mode="pixel", std=(0.5,) * 3)
    assert_recorded(lambda path: transform(rgb(path)), paths, spread=2)


def with_torchcodec(path):
    return v2.Resize(40)(pytest.importorskip("torchcodec.decoders").decode_image(path))


def through_numpy(path):
    pixels = np.asarray(rgb(path).resize((40, 30)), dtype=np.float32)
    pixels = (pixels / 255 - [0.1, 0.2, 0.3])[:, ::-1].transpose(2, 0, 1)
    return torch.from_numpy(pixels.astype(np.float32))


def with_opencv(path):
    image = cv2.imread(path)
    if image is None:
        raise FileNotFoundError(path)
    image = cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), (50, 40))
    return torch.tensor(image, dtype=torch.float32).permute(2, 0, 1) / 255


OPENERS = {
    "read_image": lambda path: v1.Resize(40)(io.read_image(path, io.ImageReadMode.RGB)),
    "back to Pillow": lambda path: F.pil_to_tensor(F.to_pil_image(io.decode_image(path)).rotate(9, 2)),
    "torchcodec": with_torchcodec,
    "a final asarray": lambda path: np.asarray(rgb(path).resize((40, 30))),
    "numpy": through_numpy,
    "opencv": with_opencv,
    "bgr": lambda path: cv2.imread(path)[3:40],
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", OPENERS)
def test_openers_and_arrays(name, paths):
    if name == "torchcodec":
        with_torchcodec(paths[0])
    skip_before_python_3_11(name in ("a final asarray", "numpy", "opencv", "bgr"))
    assert_recorded(OPENERS[name], paths)


class WithAlbumentations:
    def __init__(self, *steps):
        self.transform = A.Compose(list(steps), seed=1)

    def __call__(self, path):
        return self.transform(image=np.array(rgb(path)))["image"]


ALBUMENTATIONS = {
    "crops": [A.SmallestMaxSize(60), A.RandomCrop(64, 48, pad_if_needed=True), A.CenterCrop(40, 40), A.ToFloat()],
    "resizes": [A.OneOf([A.RandomResizedCrop((40, 50)), A.Resize(40, 50, 0), A.Resize(40, 50, 2)], p=1)],
    "turns": [A.HorizontalFlip(), A.VerticalFlip(), A.Transpose(), A.RandomRotate90(), ToTensorV2()],
    "pad": [A.LongestMaxSize(64), A.PadIfNeeded(64, 64, fill=7), A.Normalize(0.5, 1), ToTensorV2()],
    "warps": [A.Affine((0.8, 1.2), 0.1, rotate=(-30, 30), p=0.7), A.Rotate(40, border_mode=cv2.BORDER_REFLECT_101)],
    "tables": [A.RandomBrightnessContrast(), A.RandomGamma(), A.Posterize(), A.Solarize(), A.InvertImg()],
}


@pytest.mark.parametrize("name", ALBUMENTATIONS)
def test_albumentations(name, paths):
    skip_before_python_3_11()
    assert_recorded(WithAlbumentations(*ALBUMENTATIONS[name]), paths)
