"""Compare a swapped loader with the stock one."""

import random
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import gpufeed
from gpufeed.backends.choice import BACKENDS
from gpufeed.backends.running import Runner
from gpufeed.columns import Array, Loading
from gpufeed.order.requests import BatchRequest
from gpufeed.runtime.batch import BatchMaker
from gpufeed.swap.pure.assemble import assemble
from gpufeed.swap.translate import forms
from gpufeed.swap.values import Rows, TracedImage


def photo(height, width, seed=0):
    """Smooth colours with some grain, as (H, W, 3) uint8."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BICUBIC
    )
    return (np.asarray(coarse) + rng.normal(0, 4, (height, width, 3))).clip(0, 255).astype(np.uint8)


def write_photos(root, count=10, size=None, mode="RGB"):
    """JPEGs and PNGs in two class folders. Returns their paths."""
    paths = [root / "ab"[number % 2] / f"{number}.{'png' if number % 3 == 2 else 'jpg'}" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo(*(size or (80 + 3 * number, 110 - 5 * number)), number)).convert(mode).save(path)
    return [str(path) for path in paths]


def assert_same(ours, theirs, tolerance=0.0):
    """The same structure, dtypes and values. Each image may be off by a mean of `tolerance`."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if tolerance and theirs.ndim >= 3 and theirs.dtype != torch.int64:
            white = 255 if theirs.dtype == torch.uint8 else 1
            assert (ours.double() - theirs.double()).abs().flatten(1).mean(1).max() <= tolerance * white
        else:
            assert torch.equal(ours, theirs) or ((ours == theirs) | (ours.isnan() & theirs.isnan())).all()
    elif isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        assert_same(list(ours.values()), list(theirs.values()), tolerance)
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert ours == theirs


def epoch(loader):
    torch.manual_seed(0)
    return list(loader)


def assert_like_stock(dataset, fast, tolerance=0.0, stock=None, **arguments):
    """`stock` holds the arguments of both loaders, and `fast` says whether the dataset's source can be read.

    In its place may stand what is taken over in any way.
    """
    stock = {"batch_size": 4, "shuffle": True, **(stock or {})}
    with gpufeed.DataLoader(dataset, **stock, **arguments) as loader:
        plan = loader.explain()
        assert (plan.engine != "workers") == bool(plan.accelerated), plan
        assert fast == (plan.accelerated if isinstance(fast, tuple) else not plan.in_workers), plan
        assert_same(epoch(loader), epoch(data.DataLoader(dataset, **stock)), tolerance)
    return str(plan)


def moments(loader):
    images = torch.cat(list(loader)).float()
    return torch.stack([images.mean(), images.std(), images.std(0).mean(), images.diff(dim=-1).abs().mean()])


def assert_alike_in_distribution(dataset):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    ours = gpufeed.DataLoader(dataset, 100, engine="resident")
    torch.testing.assert_close(moments(ours), moments(data.DataLoader(dataset, 100)), rtol=0.1, atol=0)


class Counted(torch.utils.data.Dataset):
    """Its samples are what `make` gives, and it counts how many were read."""

    def __init__(self, make, length=70):
        self.make, self.length, self.reads = make, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


class Stored(data.Dataset):
    """Pillow images, tensors or arrays from memory."""

    def __init__(self, transform, form="pillow", count=4, size=(96, 120)):
        self.transform, self.form = transform, form
        self.images = np.stack([photo(*size, seed % 4) for seed in range(count)])

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if self.form == "array":
            return self.transform(image=image)["image"]
        return self.transform(
            Image.fromarray(image) if self.form == "pillow" else torch.from_numpy(image).permute(2, 0, 1)
        )


def traced(array, form="array", tv_type=""):
    """Stored samples, which are HWC or HW, as a transform would get them."""
    if array.dtype.kind == "i":  # a wide mask
        values = torch.from_numpy(array)
        return TracedImage(Array(values[:, None], "image"), form, "HW", 1, values.dtype, tv_type=tv_type)
    pixels = forms.as_pixels(Rows.of(array))
    if form == "pillow":
        return forms.to_pillow(pixels)
    axes = "CHW" if form == "tensor" and pixels.axes == "HWC" else pixels.axes
    return type(pixels)(pixels.source, form, axes, pixels.channels, pixels.dtype, tv_type=tv_type)


def made(images, count, backend="torch"):
    """One batch of traced images."""
    recipe = assemble(tuple(images), count, None)
    maker, request = (
        BatchMaker(recipe, Loading(runner=Runner([BACKENDS[backend]]))),
        BatchRequest(np.arange(count), [count], np.arange(count), 5),
    )
    return maker.make(request).batches[0]


def skip_before_python_3_11(needs_it=True):
    """Python 3.10 cannot tell where in a line a call stands, so there no NumPy array is recorded."""
    if needs_it and sys.version_info < (3, 11):
        pytest.skip("it needs Python 3.11")
