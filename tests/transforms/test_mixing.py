import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from gpufeed import DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.primitives import Mix
from gpufeed.runtime.mixing import mix_labels, require_classes
from tests.support.pixels import ROUTES, assert_alike, executed, lowered, on_engines, one_batch, pictures

LABELS = torch.tensor([0, 3, 1, 2, 3, 4])


def shades(steps, labels=LABELS, **options):
    """Each image is one shade, which is its class times 50."""
    images = (50 * LABELS).byte().view(-1, 1, 1, 1).repeat(1, 3, 10, 14)
    return Pipeline(sources.Arrays({"image": {"data": images, "kind": "image"}, "label": labels}), steps, **options)


def assert_labels_match_shades(images, labels):
    assert (labels.dtype, labels.shape) == (torch.float32, (len(images), 5))
    torch.testing.assert_close(labels.sum(1), torch.ones(len(labels)))
    torch.testing.assert_close(images.float().mean((1, 2, 3)), labels @ torch.arange(5.0) * 50 / 255, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_pixels_and_labels_are_torchvisions(name):
    x = pictures(6, 3, 12, 17)
    for seed in range(6):
        steps, _ = lowered([getattr(T, name)()], x, seed)
        share, (top, left, height, width) = steps[-1].share, steps[-1].area or (0, 0, 0, 0)
        box = left, top, left + width, top + height
        params = {
            "lam": share,
            "lam_adjusted": 1 - height * width / (12 * 17),
            "box": box,
            "labels": LABELS,
            "batch_size": 6,
        }
        theirs = getattr(v2, name)(num_classes=5)
        torch.testing.assert_close(mix_labels(steps[-1], LABELS), theirs.transform(LABELS, params))
        for route in [route for route in ROUTES if "singly" not in route]:
            assert_alike(executed(steps, x, route), theirs.transform(x / 255, params), 0.001)


@on_engines("resident", "torch", "dataset")
@pytest.mark.parametrize(
    "steps",
    [
        [T.MixUp()],
        [T.CutMix(), T.MixUp()],
        [T.RandomChoice([T.MixUp(), T.CutMix()]), T.RandomVerticalFlip()],
        [T.RandomApply([T.RandomChoice([T.MixUp(), T.CutMix()])])],
    ],
    ids=["one", "both", "choice", "nested"],
)
def test_labels_say_what_is_in_each_image(engine, steps):
    for seed in range(6):
        images, labels = one_batch(shades(steps, output={"dtype": "float16", "channels_last": True}), engine, seed)
        assert images.dtype == torch.float16 and images.is_contiguous(memory_format=torch.channels_last)
        assert_labels_match_shades(images, labels)


def test_each_batch_draws_for_itself_and_one_sample_is_a_batch():
    with DataLoader(shades([T.RandomApply([T.MixUp()])]), batch_size=5, seed=0) as loader:
        batches = [batch for _ in range(12) for batch in loader]
    for images, labels in batches:
        assert_labels_match_shades(images, labels)
    shares = [labels[0, 0].item() for _, labels in batches[::2]]
    assert 0 < shares.count(1) < 12 and len(set(shares)) == 13 - shares.count(1)


def test_rows_of_weights_are_mixed_as_they_are():
    weights = np.eye(5, dtype=np.float32)[LABELS]
    assert_labels_match_shades(*one_batch(shades([T.MixUp()], weights)))


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_beyond_the_classes_is_an_error(label):
    with pytest.raises(DataError, match=f"from 0 to 3, but one is {label}"):
        require_classes(Mix(0.5, 4), torch.tensor([0, label]))
