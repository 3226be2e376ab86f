"""Pipelines on image files give torchvision's results on Pillow, and the engines agree with each other."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from gpufeed import Pipeline, sources
from gpufeed import transforms as T
from gpufeed.primitives import Warp
from gpufeed.primitives.base import flattened, leaf
from tests.support.pixels import ON_THE_CPU, assert_alike, executed, geometry, lowered, on_engines, one_batch, pictures

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC, NEAREST, LANCZOS = map(v2.InterpolationMode, ("bicubic", "nearest", "lanczos"))
FIXED = {
    "evaluation": lambda t: [t.Resize(96), t.CenterCrop(80)],
    "bicubic": lambda t: [t.Resize(100, BICUBIC), t.CenterCrop((64, 99)), t.RandomHorizontalFlip(1)],
    "nearest": lambda t: [t.RandomHorizontalFlip(1), t.Resize((40, 60), NEAREST), t.CenterCrop(37)],
    "lanczos": lambda t: [t.Resize(64, LANCZOS), t.CenterCrop((40, 57)), t.RandomHorizontalFlip(1)],
    "upscaling": lambda t: [t.CenterCrop((41, 30)), t.Resize((90, 100)), t.RandomVerticalFlip(1)],
    "bicubic upscaling": lambda t: [t.CenterCrop(33), t.Resize(70, BICUBIC)],
    "thumbnail": lambda t: [t.Resize((8, 8))],
    "small": lambda t: [t.CenterCrop(70), t.Resize(24)],
    "twice": lambda t: [t.Resize(90), t.Resize((70, 120))],
    "padded": lambda t: [t.Resize(40, max_size=50), t.CenterCrop(56), t.Pad((1, 2), (9, 99, 199))],
    "grey": lambda t: [t.Resize((64, 64)), t.Grayscale(3)],
}
RANDOM = {
    "training": [T.RandomResizedCrop(72), T.RandomHorizontalFlip()],
    "bicubic": [T.RandomVerticalFlip(), T.RandomResizedCrop(64, interpolation="bicubic"), T.RandomHorizontalFlip()],
    "unfiltered": [T.RandomResizedCrop((48, 64), antialias=False), T.RandomVerticalFlip()],
    "unfiltered bicubic": [T.RandomResizedCrop(64, interpolation="bicubic", antialias=False)],
    "upscaling": [T.RandomCrop(21), T.Resize(64), T.RandomCrop(50)],
    "crop": [T.RandomHorizontalFlip(), T.RandomCrop((33, 47))],
    "padded": [T.Resize(64), T.RandomCrop(64, 4), T.RandomRotate90()],
    "colour": [T.RandomResizedCrop(64), T.ColorJitter(0.3, 0.3, 0.3, 0.1), T.GaussianBlur(3), T.RandomErasing()],
}


@pytest.fixture(scope="module")
def grainy(tmp_path_factory):
    """Pure noise, on which a small difference between two filters is largest, and a grey JPEG."""
    root, rng = tmp_path_factory.mktemp("grainy"), np.random.default_rng(0)
    for number, size in enumerate([(131, 170), (200, 129), (77, 75), (150, 150)]):
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(root / f"{number}.png")
    for channels in (1, 3):
        v2.functional.to_pil_image(pictures(1, channels, 140, 187)[0]).save(root / f"{channels}.jpg", quality=90)
    return sorted(root.iterdir())


@pytest.fixture(scope="module")
def photos(real_data):
    return sorted((real_data / "photos").glob("*/*.*"))


def by_pillow(files, steps, mode="RGB"):
    return [v2.Compose([*steps, v2.PILToTensor()])(Image.open(file).convert(mode)) for file in files]


def images_of(files, steps, engine, mode="rgb", **output):
    return one_batch(Pipeline(sources.ImageFolder(files, mode=mode), steps, output=output), engine)[0]


@on_engines("dali", "torch", "dataset")
@pytest.mark.parametrize("name", FIXED)
def test_fixed_steps_on_made_up_files(grainy, name, engine):
    assert_alike(images_of(grainy, FIXED[name](T), engine, dtype="uint8"), by_pillow(grainy, FIXED[name](v2)))


@pytest.mark.parametrize("name", FIXED)
def test_fixed_steps_on_real_photos(photos, name):
    pytest.importorskip("nvidia.dali")
    files = photos if name == "evaluation" else photos[list(FIXED).index(name) :: 10]
    expected = [image / 255 for image in by_pillow(files, FIXED[name](v2))]
    for engine in ("dali", "torch"):
        assert_alike(images_of(files, FIXED[name](T), engine), expected, note=engine)


@pytest.mark.parametrize("data", ["grainy", "photos"])
@pytest.mark.parametrize("name", RANDOM)
def test_dali_and_torch_agree_on_one_seed(request, data, name):
    pytest.importorskip("nvidia.dali")
    files = request.getfixturevalue(data)
    files = files[list(RANDOM).index(name) :: 10] if data == "photos" else files
    assert_alike(*(images_of(files, RANDOM[name], engine) for engine in ("dali", "torch")))


@on_engines("dali", "torch", "dataset")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_output_dtype_and_layout(grainy, engine, dtype, channels_last):
    for mode, pillow_mode, mean, std in [
        ("rgb", "RGB", MEAN, STD),
        ("rgb", "RGB", MEAN, STD[:1]),
        ("gray", "L", [0.5], [0.2]),
    ]:
        steps = [*FIXED["upscaling"](T), T.Normalize(mean, std)]
        images = images_of(grainy, steps, engine, mode, dtype=dtype, channels_last=channels_last)
        assert images.dtype == getattr(torch, dtype)
        assert images.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        restored = images * torch.tensor(std)[:, None, None] + torch.tensor(mean)[:, None, None]
        assert_alike(restored, [image / 255 for image in by_pillow(grainy, FIXED["upscaling"](v2), pillow_mode)])


@on_engines("dali")
def test_decoding_whole_images_gives_what_decoding_regions_does(grainy, engine, monkeypatch):
    expected = {name: images_of(grainy, RANDOM[name], "torch") for name in ("training", "crop")}
    monkeypatch.setenv("GPUFEED_DALI_ROI_DECODING", "0")
    for name, images in expected.items():
        assert_alike(images_of(grainy, RANDOM[name], engine), images, 0.001 if name == "crop" else 1)


BILINEAR = v2.InterpolationMode.BILINEAR
WARPS = {
    "affine": lambda t: t.RandomAffine((10, 10), scale=(0.7, 0.7), interpolation=BILINEAR, fill=114),
    "rotation": lambda t: t.RandomRotation((25, 25), BILINEAR, fill=114),
    "larger canvas": lambda t: t.RandomRotation((25, 25), BILINEAR, expand=True, fill=114),
}
RANDOM_WARPS = [
    T.RandomPerspective(p=1, fill=114),
    T.RandAugment(1, interpolation="bilinear", fill=114),
    T.TrivialAugmentWide(interpolation="bilinear", fill=114),
    T.AutoAugment("svhn", "bilinear", 114),
]


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize("name", WARPS)
def test_a_warp_of_a_file_has_pillows_border(grainy, monkeypatch, name, backend):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    (ours,), (theirs,) = (
        images_of(grainy[-1:], [WARPS[name](T)], "torch", dtype="uint8"),
        by_pillow(grainy[-1:], [WARPS[name](v2)]),
    )
    assert ((ours.int() - theirs).abs() > 1).sum() <= 6  # a pixel or two may lie right on the edge


@pytest.mark.parametrize("name", WARPS)
def test_torchvisions_warp_of_a_tensor_keeps_its_own_border(grainy, name):
    steps = [v2.PILToTensor(), WARPS[name](v2)]
    (ours,) = images_of(grainy[-1:], steps, "torch", dtype="uint8")
    assert (ours.int() - v2.Compose(steps)(Image.open(grainy[-1]))).abs().max() <= 1


@pytest.mark.parametrize("step", RANDOM_WARPS, ids=lambda step: step.tag)
def test_a_random_warp_of_a_flat_file_on_its_own_grey_has_no_seam(step):
    x = torch.full((40, 3, 24, 24), 114, dtype=torch.uint8)
    steps = flattened(lowered([step], geometry(40, 24, 24, from_files=True))[0])
    warps = [step for step in steps if isinstance(leaf(step), Warp)]
    assert warps and all(image.eq(114).all() for route in ("torch", "native") for image in executed(warps, x, route))
