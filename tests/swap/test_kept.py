"""With `cache`, a dataset that draws goes on running, and what it opens and records is kept."""

import os
import random
import re
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1

import gpufeed
from gpufeed.decoders.host import HostDecoder
from tests.support.recording import Calls, batches, rgb
from tests.support.swapping import assert_same, photo

cv2 = pytest.importorskip("cv2")
pytest.importorskip("albumentations")

from tests.support.todays import COUNT, SQUARE, write_files  # noqa: E402

LEVEL = 1 / 255
CROPPED = v1.Compose([v1.RandomCrop(24), v1.RandomHorizontalFlip(), v1.ToTensor()])


def crops_with_opencv(path):
    image, top = cv2.imread(path), random.randrange(20)
    image[:top] = 0
    return torch.from_numpy(image[top : top + 30, :30].copy())


def crops_with_pillow(path):
    left = random.randrange(20)
    return SQUARE(rgb(path).crop((left, 0, left + 30, 30))), SQUARE(rgb(path))


def crops_a_palette(path):
    image = Image.open(path)
    return np.array(image.convert("RGB").crop((left := random.randrange(20), 0, left + 9, 9))), np.array(image)[:9, :9]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [crops_with_opencv, crops_with_pillow, crops_a_palette])
def test_the_cache_keeps_what_openers_return_and_the_rest_runs_anew(make, workers, tmp_path):
    files = write_files(tmp_path)
    paths, arguments = files.masks if make is crops_a_palette else files.photos, {"num_workers": workers}

    def epochs(loader):
        torch.manual_seed(0), random.seed(0)
        return (list(loader) for _ in range(3))

    theirs = list(epochs(data.DataLoader(Calls(make, paths), 2, True, **arguments)))
    loader = gpufeed.DataLoader(Calls(make, paths), 2, True, cache=True, **arguments)
    assert loader.explain().accelerated[-1] == "cache"
    for ours, expected in zip(epochs(loader), theirs, strict=True):
        assert_same(ours, expected, LEVEL)
        for path in filter(os.path.exists, paths):
            os.remove(path)


def test_the_cache_stays_within_the_budget_and_notices_a_new_file(tmp_path):
    paths = write_files(tmp_path).photos
    loader = gpufeed.DataLoader(Calls(crops_with_opencv, paths), 5, cache=True, memory_budget=90_000)
    batches(loader)
    assert 60 < float(re.search(r"([\d.]+) KiB so far", str(loader.explain()))[1]) < 90_000 / 1024
    Image.new("RGB", (70, 70), "white").save(paths[0])
    assert_same(batches(loader), batches(data.DataLoader(Calls(crops_with_opencv, paths), 5)))


def test_the_cache_never_freezes_a_pipelines_dataset_or_a_transform(tmp_path):
    paths = write_files(tmp_path).photos
    datasets = gpufeed.Pipeline(Calls(crops_with_opencv, paths)), Calls(lambda path: CROPPED(rgb(path)), paths)
    loaders = [gpufeed.DataLoader(dataset, COUNT, cache=True) for dataset in datasets]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        firsts = [next(iter(loader))[0] for loader in loaders]
        for path in paths:
            os.remove(path)
        assert not any(torch.equal(next(iter(loader))[0], first) for loader, first in zip(loaders, firsts, strict=True))


@pytest.mark.parametrize("workers", [0, 1])
def test_recorded_images_are_kept_after_the_steps_that_are_the_same_in_each_epoch(workers, tmp_path, monkeypatch):
    paths = [path for path in write_files(tmp_path).photos if path.endswith(".jpg")]
    steps = v1.Compose([v1.Resize(40), v1.CenterCrop(36), CROPPED])
    ours, theirs = (Calls(lambda path: steps(rgb(path)), paths) for _ in range(2))
    whole = sum(3 * np.prod(Image.open(path).size) for path in paths)
    room = sum(map(os.path.getsize, paths)) + whole // 2
    loader = gpufeed.DataLoader(ours, len(paths), num_workers=workers, cache=True, memory_budget=int(room))
    stock = data.DataLoader(theirs, len(paths), num_workers=workers)
    for seed in range(3):
        assert_same(*((torch.manual_seed(seed), list(one))[1] for one in (loader, stock)), LEVEL)
        monkeypatch.setattr(HostDecoder, "run", None)  # from here on, nothing is decoded
    assert f"({len(paths)} so far)" in str(loader.explain())
    monkeypatch.undo()
    steps.transforms[0] = v1.Resize(44)
    assert_same(batches(loader), batches(stock), LEVEL)


def test_a_later_run_finds_what_was_opened_on_disk(tmp_path, monkeypatch):
    paths = write_files(tmp_path).photos
    theirs = batches(data.DataLoader(Calls(crops_with_pillow, paths), 5))
    for _ in range(2):
        assert_same(batches(gpufeed.DataLoader(Calls(crops_with_pillow, paths), 5, cache="disk")), theirs, LEVEL)
        monkeypatch.delattr(Image.core, "jpeg_decoder", raising=False)
        monkeypatch.delattr(Image.core, "zip_decoder", raising=False)
        monkeypatch.setattr(HostDecoder, "run", None)


def reads_with(library):
    module = pytest.importorskip(library)
    return {
        "soundfile": lambda path: module.read(path, dtype="float32"),
        "librosa": lambda path: module.load(path, sr=None, mono=False),
        "torchaudio": lambda path: module.load(path),
        "numpy": lambda path: (module.load(path), 0),
    }[library]


@pytest.mark.parametrize("library", ["soundfile", "librosa", "torchaudio", "numpy"])
def test_sounds_and_arrays_are_kept_and_each_sample_gets_a_copy(library, tmp_path):
    def make(path):
        values, rate = read(path)
        values *= random.random()
        return values, rate

    read, paths = reads_with(library), [str(tmp_path / f"{n}.{'npy' if library == 'numpy' else 'wav'}") for n in (0, 1)]
    for number, path in enumerate(paths):
        values = np.random.default_rng(number).uniform(-1, 1, (800, 2))
        np.save(path, values.T) if library == "numpy" else pytest.importorskip("soundfile").write(path, values, 8000)
    try:
        theirs = batches(data.DataLoader(Calls(make, paths), 2))
    except (ImportError, RuntimeError, OSError) as error:
        pytest.skip(f"{library} cannot read here: {error}")
    loader = gpufeed.DataLoader(Calls(make, paths), 2, cache=True)
    assert loader.explain().accelerated == ("cache",)
    assert_same(batches(loader), theirs)
    for path in paths:
        os.remove(path)
    assert_same([batches(loader), batches(loader)], [theirs, theirs])


def upright(image):
    image.load()
    return ImageOps.exif_transpose(image)


def shrunk(image):
    image.thumbnail((20, 20))
    return image


@pytest.mark.parametrize("suffix", ["tiff", "webp", "png"])
@pytest.mark.parametrize("change", [upright, shrunk])
def test_a_kept_file_is_left_as_its_own_loading_leaves_it(suffix, change, tmp_path):
    paths, tags = [tmp_path / f"{turn}.{suffix}" for turn in (1, 3)], Image.Exif()
    for tags[0x0112], path in zip((1, 3), paths, strict=True):
        Image.fromarray(photo(40, 40, 0)).save(path, exif=tags)
    dataset = Calls(lambda path: (np.array(change(Image.open(path))), random.random()), paths)
    loader = gpufeed.DataLoader(dataset, 2, cache=True)
    for _ in range(3):
        assert_same(batches(loader), batches(data.DataLoader(dataset, 2)))
