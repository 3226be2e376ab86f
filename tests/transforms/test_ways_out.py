import pickle
import threading

import pytest
import torch
from torchvision.transforms import v2

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pixels import assert_alike, on_engines, one_batch, pictures

IMAGES = pictures(4, 3, 24, 32)


@pytest.fixture
def library():
    return pytest.importorskip("albumentations")


@pytest.fixture
def folder(tmp_path):
    for number, image in enumerate(IMAGES):
        v2.functional.to_pil_image(image).save(tmp_path / f"{number}.png")
    return sources.ImageFolder(tmp_path)


def arrays(images=IMAGES, **others):
    return sources.Arrays({"image": {"data": images, "kind": "image", "layout": "NCHW"}, **others})


@on_engines("dali", "torch", "resident", "dataset")
def test_an_albumentations_step_gives_the_librarys_result(library, folder, engine):
    args = {"clip_limit": (3, 3), "tile_grid_size": (2, 2), "p": 1}
    steps = [T.RandomHorizontalFlip(1), T.Albumentations("CLAHE", args), T.CenterCrop(20)]
    pipeline = pickle.loads(pickle.dumps(Pipeline(arrays() if engine == "resident" else folder, steps)))
    expected = [library.CLAHE(**args)(image=image.flip(2).permute(1, 2, 0).numpy().copy())["image"] for image in IMAGES]
    assert_alike(
        one_batch(pipeline, engine)[0], [v2.CenterCrop(20)(v2.ToImage()(image)) / 255 for image in expected], 0.01
    )


@pytest.mark.parametrize("images", [IMAGES[:, :1], IMAGES / 255], ids=["grey", "float"])
def test_albumentations_changes_images_and_not_masks(library, images):
    step = T.RandomApply([T.Albumentations("InvertImg", {"p": 1})], p=1)
    image, mask = one_batch(Pipeline(arrays(images, mask={"data": IMAGES[:, 0], "kind": "mask"}), [step]))
    torch.testing.assert_close(image, 1 - v2.functional.to_dtype(images, scale=True))
    assert torch.equal(mask, IMAGES[:, 0].long())


def test_albumentations_draws_follow_the_seed_and_not_the_threads(library):
    pipeline = Pipeline(arrays(IMAGES[[0] * 6]), [T.Albumentations("GaussNoise", {"p": 1})])
    (first,), (again,), (other,) = (
        one_batch(pipeline, "torch", seed, num_workers=n) for seed, n in [(0, 1), (0, 3), (1, 1)]
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert len(first.unique(dim=0)) == 6
    assert "albumentations on host threads" in str(DataLoader(pipeline).explain())


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("CLAH", {}, "Did you mean 'CLAHE'"),
        ("ElasticTransform", {}, "may move pixels"),
        ("CLAHE", {"clip_limt": 2}, "Did you mean 'clip_limit'"),
        ("CLAHE", {"p": 7}, "refuses its `args`"),
        ("Normalize", {}, "into float32"),
        ("HueSaturationValue", {"p": 0.01}, r"fails on a uint8 image of shape \(256, 256, 5\)"),
    ],
)
def test_albumentations_steps_that_cannot_work_are_refused_at_once(library, name, args, message):
    with pytest.raises(ConfigError, match=message):
        Pipeline(arrays(pictures(2, 5, 8, 8)), [T.Albumentations(name, args)])


def test_an_image_that_albumentations_fails_on_is_named(library, folder):
    pipeline = Pipeline(folder, [T.Albumentations("Downscale", {"scale_range": (0.01, 0.01), "p": 1})])
    with pytest.raises(DataError, match=r"2\.png: albumentations"):
        pipeline[2]


@on_engines("dali", "torch", "dataset")
def test_on_batch_sees_each_finished_batch_on_the_loops_thread(folder, engine):
    threads = []

    def double(batch):
        threads.append(threading.current_thread())
        return {"twice": 2 * batch[0]}

    steps = [T.Normalize([0.5], [0.5]), T.OnBatch(double), T.OnBatch(lambda batch: batch["twice"] + 1)]
    torch.testing.assert_close(one_batch(Pipeline(folder, steps), engine), 4 * (IMAGES / 255) - 1)
    assert threads == [threading.current_thread()]


def test_on_batch_must_return_the_batch():
    with pytest.raises(ConfigError, match="returned None"):
        one_batch(Pipeline(arrays(), [T.OnBatch(lambda batch: None)]))
