"""Mosaics of pictures that show which sample they are, and where its targets lie."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from gpufeed import ConfigError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.order.requests import BatchRequest
from gpufeed.planning import sizing
from gpufeed.primitives.tiles import Tiles
from gpufeed.runtime.batch import on_the_cpu
from tests.support.pixels import ON_THE_CPU, needs_the_interpreter, one_batch
from tests.support.poses import RED, assert_points_on_dots, write_poses

COUNT = 6
YOLO = [T.Resize(None, max_size=60), T.Mosaic(120, 0.8, 0), T.RandomAffine(10, (0.1, 0.1), (0.7, 1.3), size=64)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_poses(root := tmp_path_factory.mktemp("mosaic"), COUNT)
    (root / "masks").mkdir()
    for number in range(COUNT):
        pixels = np.asarray(Image.open(root / "images" / f"{number}.png"))
        Image.fromarray(pixels[..., 0] // RED).save(root / "masks" / f"{number}.png")
    return root


def poses(root):
    return sources.Coco(root / "poses.json", root / "images", masks=True, keypoints=True)


def shown(image):
    """For each pixel, the number of its sample from 1."""
    return (image[0] * 255 / RED).round().long()


def epochs(pipeline, count=1, size=4, **options):
    with DataLoader(pipeline, size, True, seed=0, device="cpu", **options) as loader:
        return [batch for _ in range(count) for batch in loader]


def test_a_canvas_is_what_pillow_pastes(root):
    images, targets = one_batch(
        Pipeline(poses(root), [T.Mosaic((300, 280), fill=[1, 2, 3])], output={"dtype": "uint8"})
    )
    for own, (image, target) in enumerate(zip(images, targets, strict=True)):
        numbers = (target["labels"] - 1).tolist()
        assert own in numbers and len(set(numbers)) == 4 and target["image_id"] == own
        first = Image.open(root / "images" / f"{numbers[0]}.png")
        y, x = ((image[0] == RED * (numbers[0] + 1)).nonzero().max(dim=0).values + 1).tolist()
        assert 75 <= y <= 225 and 70 <= x <= 210
        canvas = Image.new("RGB", (280, 300), (1, 2, 3))
        for number, (below, right) in zip(numbers, itertools.product((0, 1), repeat=2), strict=True):
            first = Image.open(root / "images" / f"{number}.png")
            canvas.paste(first, (x if right else x - first.width, y if below else y - first.height))
        assert np.array_equal(image.permute(1, 2, 0), canvas)


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_boxes_masks_and_keypoints_stay_on_their_objects(root, monkeypatch, backend):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    chains = [
        [*YOLO, T.RandomHorizontalFlip()],
        [T.RandomVerticalFlip(), T.Mosaic((70, 90), fill=0), T.RandomApply([T.RandomRotate90(), T.RandomIoUCrop()])],
        [T.Mosaic(100, 0.5, 0), T.RandomAffine(0, (0.9, 0.9), interpolation="bilinear", size=(40, 56))],
        [T.RandomRotation(30), T.Mosaic(80, fill=0), T.RandomResizedCrop(90, (0.5, 1)), T.RandomPerspective(0.2)],
    ]
    boxes = points = 0
    for seed, steps in enumerate(chains[:1] if backend == "triton" else chains * 2):
        pipeline = Pipeline(poses(root), steps)
        with DataLoader(pipeline, 3 if backend == "triton" else COUNT, seed=seed, device="cpu") as loader:
            images, targets = next(iter(loader))
        for image, target in zip(images, targets, strict=True):
            claimed = torch.zeros(image.shape[1:], dtype=torch.bool)
            for box, label, mask, own in zip(*map(target.get, ("boxes", "labels", "masks", "keypoints")), strict=True):
                inner = -functional.max_pool2d(-mask[None].float(), 5, 1, 2)[0] > 0
                inner[[0, 1, -2, -1]] = inner[:, [0, 1, -2, -1]] = False
                assert (shown(image)[inner] == label).all() and (image[1][inner] > 0.9).all(), seed
                places = mask.nonzero().flip(1) + 0.5
                assert (places > box[:2] - 1.5).all() and (places < box[2:] + 1.5).all(), seed
                claimed |= functional.max_pool2d(mask[None].float(), 5, 1, 2)[0] > 0
                boxes, points = boxes + 1, points + assert_points_on_dots(image, own, seed)
            unclaimed = ((image[1] > 0.9) & ~claimed).float()
            assert seed % 4 == 1 or functional.avg_pool2d(unclaimed[None], 3, 1).max() < 1, seed
    assert boxes > (3 if backend == "triton" else 80) and points > boxes


@needs_the_interpreter
def test_the_yolo_recipe_takes_few_launches_at_any_batch_size(root, monkeypatch):
    from gpufeed.backends.triton import kernels

    launches, counts = [], []
    monkeypatch.setenv("GPUFEED_BACKEND", "triton")
    monkeypatch.setattr(type(kernels.run_passes), "run", lambda *given, **named: launches.append(1))
    steps = [*YOLO, T.ColorJitter(0.4, 0.4, 0.7, 0.015), T.RandomHorizontalFlip()]
    source = sources.Coco(root / "poses.json", root / "images", keypoints=True)
    maker = on_the_cpu(Pipeline(source, steps, output={"padded": True})._recipe)
    for size in 4, 64, 256:
        maker.make(BatchRequest(np.arange(size) % COUNT, [size], np.arange(size), 0))
        counts.append(len(launches) - sum(counts))
    assert 0 < counts[0] <= counts[1] == counts[2] <= 12, counts


def test_only_what_a_warp_reads_is_laid_out(root, monkeypatch):
    steps = [*YOLO[:2], T.RandomAffine(30, (0.6, 0.6), (0.5, 2), 10, "bicubic", 9, size=48)]
    narrow = epochs(Pipeline(poses(root), steps), 3)
    monkeypatch.setattr(Tiles, "narrowed_to", lambda *both: both)
    for (images, targets), (whole, whole_targets) in zip(narrow, epochs(Pipeline(poses(root), steps), 3), strict=True):
        torch.testing.assert_close(images, whole, rtol=0, atol=1.01 / 255)
        for key in "boxes", "keypoints":
            torch.testing.assert_close([one[key] for one in targets], [one[key] for one in whole_targets])


def test_partners_come_from_the_batch_and_not_from_its_block(root):
    source = sources.Segmentation(root / "images", root / "masks", ignore_index=99)
    pipeline = Pipeline(source, [T.Mosaic(64, fill=0)], output={"fields": ["image", "mask", "index"]})
    for size in 1, 2, 5:
        for images, masks, indices in epochs(pipeline, 2, size, cache=True):
            for image, mask in zip(images, masks, strict=True):
                assert torch.equal(mask, shown(image).where(shown(image) > 0, 99))
                found = set(mask.unique().tolist()) - {99}
                assert found <= set((indices + 1).tolist()) and len(found) == min(len(indices), 4)


@pytest.mark.parametrize("padded", [False, True])
def test_neither_the_cache_nor_pieces_nor_resuming_change_a_batch(root, monkeypatch, tmp_path, padded):
    steps = [YOLO[0], T.RandomHorizontalFlip(), *YOLO[1 : 3 - padded]]
    pipeline = Pipeline(poses(root), steps, output={"padded": padded})
    expected = epochs(pipeline, 2, engine="torch")
    for cache in True, "disk":
        torch.testing.assert_close(epochs(pipeline, 2, engine="torch", cache=cache), expected, rtol=0, atol=0)
    with DataLoader(pipeline, 4, True, seed=0, device="cpu", engine="torch") as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        del batches
    with DataLoader(pipeline, 4, True, seed=0, device="cpu", engine="torch") as loader:
        loader.load_state_dict(state)
        torch.testing.assert_close([*loader, *loader], expected[1:], rtol=0, atol=0)
    monkeypatch.setattr(sizing, "PIECE_BYTES", 1)
    monkeypatch.setattr(sizing, "_PIECE_BYTES_A_CORE", 1)
    for cache in False, True:
        again = Pipeline(poses(root), steps, output={"padded": padded})
        torch.testing.assert_close(epochs(again, 2, engine="torch", cache=cache), expected, rtol=0, atol=0)


def test_a_sample_that_is_not_chosen_stays_as_it_is(root):
    plain = one_batch(Pipeline(poses(root)))
    torch.testing.assert_close(one_batch(Pipeline(poses(root), [T.Mosaic(40, 0)])), plain, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_arrays_and_datasets_get_the_same_grey_whatever_their_dtype(dtype):
    images, masks = np.zeros((4, 3, 8, 8), dtype), np.ones((4, 8, 8), np.int64)
    arrays = sources.Arrays({"image": {"data": images, "kind": "image"}, "mask": {"data": masks, "kind": "mask"}})
    for source in arrays, list(zip(images, masks, strict=True)):
        image, mask = one_batch(Pipeline(source, [T.Mosaic(40)]))
        torch.testing.assert_close(image[:, 0], (1 - mask) * 114 / 255)
        assert mask.sum(dim=(1, 2)).tolist() == [4 * 64] * 4


def test_a_single_sample_takes_partners_from_the_whole_set(root):
    pipeline = Pipeline(poses(root), [T.Mosaic(300)])
    torch.manual_seed(0)
    labels = [pipeline[2][1]["labels"].tolist() for _ in range(8)]
    assert all(3 in own for own in labels) and set(itertools.chain(*labels)) == set(range(1, COUNT + 1))


def test_a_skipped_sample_is_in_no_mosaic(tmp_path):
    write_poses(tmp_path)
    (tmp_path / "images" / "2.png").write_bytes(b"broken")
    with pytest.warns(UserWarning, match="2.png"):
        [(images, targets)] = epochs(Pipeline(poses(tmp_path), [T.Mosaic(300)]), size=6, on_error="skip")
    assert len(images) == 5 and all(len(one["labels"]) == 4 and 3 not in one["labels"] for one in targets)


def test_views_follow_one_mosaic(root):
    images, targets = one_batch(Pipeline(poses(root), [T.Mosaic(64), T.Views([[], [T.RandomVerticalFlip(1)]])]))
    torch.testing.assert_close([image.flip(1) for image in images[0]], images[1])
    torch.testing.assert_close([one["masks"].flip(1) for one in targets[0]], [one["masks"] for one in targets[1]])


def test_where_it_cannot_work_it_is_refused(root):
    mosaic = T.Mosaic(64)
    for steps, cause in [
        ([T.RandomApply([mosaic])], "give it a `p`"),
        ([mosaic, mosaic], "one mosaic"),
        ([T.Views([[mosaic], []])], "before any `views`"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            Pipeline(poses(root), steps)
    with pytest.raises(ConfigError, match="`label` describes only one"):
        Pipeline(sources.ImageFolder(root), [mosaic])
