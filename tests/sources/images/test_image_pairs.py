"""Pairs whose target is the image with every pixel repeated, so that each shows whether the other has moved alike."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pixels import ON_THE_CPU, levels, one_batch
from tests.support.poses import write_pairs

EXACT = [T.RandomCrop(20, 3, fill=77), T.RandomHorizontalFlip(), T.RandomApply([T.RandomRotate90()])]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"), scale=3)


def repeated(images, scale=3):
    return images.repeat_interleave(scale, 2).repeat_interleave(scale, 3)


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_one_draw_moves_both_in_the_smaller_ones_pixels(folders, monkeypatch, backend):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    small, large = one_batch(Pipeline(sources.ImagePairs(*folders), EXACT))
    assert small.shape == (6, 3, 20, 20) and torch.equal(repeated(small), large)
    if backend != "triton":
        torch.testing.assert_close(one_batch(Pipeline(sources.ImagePairs(*folders[::-1]), EXACT)), [large, small])


@pytest.mark.parametrize("options", [{"cache": True}, {"cache": "disk"}, {"engine": "dali"}])
def test_caches_blocks_and_decoders_keep_them_together(folders, options):
    if "engine" in options:
        pytest.importorskip("nvidia.dali")
    pipeline = Pipeline(sources.ImagePairs(*folders), [T.CenterCrop(22), *EXACT], output={"dtype": "uint8"})
    with DataLoader(pipeline, 2, True, seed=0, device="cpu", **options) as loader:
        assert all(torch.equal(repeated(small), large) for _ in range(2) for small, large in loader)
        assert "target  uint8 [2, 3, 60, 60]" in str(loader.explain())


@pytest.mark.parametrize(
    "step",
    [
        T.RandomResizedCrop(16),
        T.RandomAffine(30, (0.2, 0.2), (0.8, 1.2), 5, "bilinear", 128),
        T.RandomPerspective(p=1, fill=128),
        T.Letterbox(24),
        T.Mosaic(40),
    ],
    ids=str,
)
def test_resampled_pairs_show_the_same(folders, step):
    small, large = one_batch(Pipeline(sources.ImagePairs(*folders), [step]))
    shrunk = functional.avg_pool2d(large, 3)
    assert levels(small, shrunk) < min(5, levels(small, shrunk.roll(1, 3)) / 2)


def test_colour_steps_change_only_the_image(folders):
    steps = [T.ColorJitter(0.5), T.GaussianBlur(3), T.RandomErasing(1), T.Grayscale(), T.Normalize([0.5], [0.1])]
    image, target = Pipeline(sources.ImagePairs(*folders), [*steps, T.Pad(1, 0.5)])[4]
    expected = functional.pad(to_tensor(Image.open(folders[1] / "4.png")), [3] * 4, value=0.5)
    assert image.shape == (1, 26, 34) and torch.allclose(target, expected)
    both = [T.Normalize([0.5], [0.25]), T.Normalize([0.5], [0.25], field="target")]
    small, large = one_batch(Pipeline(sources.ImagePairs(*folders), both))
    assert small.min() < -1 and torch.allclose(repeated(small), large, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (("low/{}x2.bmp", "high/{}.png"), {"root": "low", "targets": "high", "image_suffix": "x2"}),
        (("{}.png", "{}_hr.png"), {"root": ".", "targets": ".", "suffix": "_hr"}),
        (("{}/noisy.png", "{}/clean.png"), {"root": ".", "targets": ".", "image_suffix": "noisy", "suffix": "clean"}),
        (("{}.png", "large/{}.png"), {"root": ".", "targets": "large"}),
        (("a{}.png", "b{}.png"), {"root": ["a0.png", "a1.png"], "targets": ["b0.png", "b1.png"]}),
    ],
)
@pytest.mark.filterwarnings("error:gpufeed")
def test_layouts(tmp_path, monkeypatch, names, options):
    write_pairs(tmp_path, 2, names=names)
    monkeypatch.chdir(tmp_path)
    small, large = one_batch(Pipeline(sources.ImagePairs(**options)))
    assert len(small) == 2 and torch.equal(repeated(small, 2), large)


@pytest.mark.filterwarnings("ignore:gpufeed")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda low, high: (high / "0.png").unlink(), r"low.0\.png: it has no target, as nothing in .*high"),
        (lambda low, high: (low / "0.png").unlink(), r"high.0\.png: it has no image, as nothing in .*low"),
        (lambda low, high: Image.new("RGB", (65, 48)).save(high / "0.png"), r"0\.png has 65×48 .*0\.png has 32×24"),
        (lambda low, high: Image.new("RGB", (96, 72)).save(high / "0.png"), r"0\.png has 96×72 .* exactly 2 times"),
    ],
)
def test_a_bad_pair_is_named_or_skipped(tmp_path, damage, message):
    damage(*(folders := write_pairs(tmp_path)))
    pipeline = Pipeline(sources.ImagePairs(*folders))
    with pytest.raises(DataError, match=message):
        one_batch(pipeline)
    small, large = one_batch(pipeline, on_error="skip", cache=True)
    assert len(small) == 5 and torch.equal(repeated(small, 2), large)


def test_folders_that_hold_no_pairs_are_refused_at_once(tmp_path):
    low, high = write_pairs(tmp_path, 1, names=("low/{}x2.png", "high/{}.png"))
    with pytest.raises(DataError, match=r"0x2.png: it has no target.*`image_suffix`"):
        Pipeline(sources.ImagePairs(low, high))
    with pytest.raises(ConfigError, match="both in"):
        Pipeline(sources.ImagePairs(low, low))
    Image.fromarray(np.zeros((36, 48), np.uint8)).save(high / "0.png")
    with pytest.raises(DataError, match=r"48×36 .* whole multiple"):
        Pipeline(sources.ImagePairs(low, high, image_suffix="x2"))
