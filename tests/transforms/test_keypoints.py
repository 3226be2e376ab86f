"""Keypoints follow every geometric step, as torchvision's do."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign
from torchvision.transforms import v2

from gpufeed import ConfigError, DataError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.primitives.base import leaf
from gpufeed.primitives.keypoints import moved_keypoints
from tests.support.pixels import ON_THE_CPU, geometry, lowered, one_batch
from tests.support.poses import assert_points_on_dots, picture, write_poses
from tests.transforms.test_targets_follow import random_chain

PAIRS = {1: {"kind": "keypoints", "flip_pairs": [[1, 2]]}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    write_poses(root := tmp_path_factory.mktemp("poses"))
    return root


def faces(count=6):
    return [(Image.fromarray(pixels), points) for pixels, _, points in map(picture, range(count))]


SOURCES = {
    "coco": lambda root, steps: Pipeline(sources.Coco(root / "poses.json", root / "images", keypoints=True), steps),
    "yolo": lambda root, steps: Pipeline(sources.Yolo(root / "labels", root / "images", keypoints=True), steps),
    "table": lambda root, steps: Pipeline(sources.ImageTable(root / "landmarks.csv", keypoints=True), steps),
    "dataset": lambda root, steps: Pipeline(faces(), steps, fields=PAIRS),
}


@pytest.mark.parametrize("backend", ON_THE_CPU)
def test_they_stay_on_their_dots_through_random_chains(root, monkeypatch, backend):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    visible = hidden = 0
    for seed in range(1 if backend == "triton" else 24):
        name = list(SOURCES)[seed % 4]
        steps = [*random_chain(seed, name in ("coco", "yolo"))[0], T.CenterCrop(56)]
        images, targets = one_batch(SOURCES[name](root, steps), "dataset" if seed % 5 == 4 else "auto", seed)
        for image, target in zip(images, targets, strict=True):
            for points in target["keypoints"] if isinstance(target, dict) else [target]:
                assert (points.shape, points.dtype) == ((3, 3), torch.float32)
                count = assert_points_on_dots(image, points, (name, list(map(str, steps))))
                visible, hidden = visible + count, hidden + 3 - count
    assert visible > 6 and (backend == "triton" or (visible > 250 and hidden > 5)), (visible, hidden)


SAME = [
    ("RandomHorizontalFlip", [1]),
    ("RandomVerticalFlip", [1]),
    ("Resize", [(30, 100)]),
    ("CenterCrop", [(30, 41)]),
    ("CenterCrop", [(60, 72)]),
    ("Pad", [(1, 2, 3, 4)]),
    ("RandomRotation", [(33, 33)]),
    ("RandomRotation", [(-70, -70), v2.InterpolationMode.NEAREST, True]),
    ("RandomAffine", [(20, 20), None, (1.3, 1.3), (5, 5, -8, -8)]),
]


@pytest.mark.skipif(not hasattr(tv_tensors, "KeyPoints"), reason="this torchvision has no keypoints")
@pytest.mark.parametrize(("name", "arguments"), [*SAME, ("RandomResizedCrop", [(40, 50)])])
def test_they_agree_with_torchvisions(name, arguments):
    xy = np.random.default_rng(0).uniform(0, [63, 47], (200, 2))
    steps, end = lowered([getattr(T, name)(*arguments)], geometry(1, 48, 64))
    ours = moved_keypoints(np.column_stack([xy, [2] * 200])[None], np.array([[48, 64]]), steps, np.arange(200))[0]
    given = tv_tensors.KeyPoints(xy, canvas_size=(48, 64))
    if name == "RandomResizedCrop":
        theirs = v2.functional.resized_crop(given, *leaf(steps[0]).source[0].tolist(), *arguments).numpy()
    else:
        theirs = getattr(v2, name)(*arguments)(given).numpy()
    inside = ((theirs >= 0) & (theirs < end.sizes[0, ::-1])).all(axis=1)
    assert inside.sum() > 10 and np.array_equal(ours[:, 2], 2 * inside)
    np.testing.assert_allclose(ours[:, :2], theirs * inside[:, None], atol=1e-4)


def test_a_mirror_swaps_the_pairs_and_two_do_not():
    def after(*steps):
        return Pipeline([(np.zeros((10, 20, 3), np.uint8), [[1, 2, 2], [3, 4, 1], [9, 9, 0]])], steps, fields=PAIRS)[0][
            1
        ]

    across, down = T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)
    assert after(across).tolist() == [[18, 2, 2], [0, 0, 0], [16, 4, 1]]
    assert after(down).tolist() == [[1, 7, 2], [0, 0, 0], [3, 5, 1]]
    assert after(across, down).tolist() == [[18, 7, 2], [16, 5, 1], [0, 0, 0]]
    assert after(T.CenterCrop((10, 16)), T.Pad((2, 0))).tolist() == [[0, 0, 0], [3, 4, 1], [0, 0, 0]]


def test_a_mirror_is_refused_while_the_pairs_are_unknown():
    for step in T.RandomHorizontalFlip(), T.RandomApply([T.RandomVerticalFlip()], 0.2):
        with pytest.raises(ConfigError, match=f"{step.tag} mirrors.*`flip_pairs`"):
            Pipeline(faces(), [step], fields={1: "keypoints"})
    turned = one_batch(Pipeline(faces(), [T.RandomRotate90(), T.CenterCrop(64)], fields={1: "keypoints"}))
    assert [assert_points_on_dots(*sample) for sample in zip(*turned, strict=True)] == [3] * 6


@pytest.mark.parametrize("cache", [False, True])
def test_a_dataset_may_give_several_objects_and_no_visibility(cache):
    image, points = faces(1)[0]
    two = torch.tensor(np.stack([points, points])[..., :2]).float()
    two[1, 0] = torch.nan
    dataset = [{"photo": image, "joints": own} for own in (two, two[:1], [])]
    batch = one_batch(Pipeline(dataset, [T.Pad(1)], fields={"joints": "keypoints"}), cache=cache)
    assert [tuple(own.shape) for own in batch["joints"]] == [(2, 3, 3), (1, 3, 3), (0, 3, 3)]
    assert batch["joints"][0][..., 2].tolist() == [[1, 1, 1], [0, 1, 1]]
    assert torch.equal(batch["joints"][1][..., :2], two[:1] + 1)


@pytest.mark.parametrize("cache", [True, "disk"])
def test_a_datasets_cache_keeps_them(cache):
    pipeline = Pipeline(faces(), [T.RandomCrop(40), T.RandomHorizontalFlip()], fields=PAIRS)
    torch.testing.assert_close(one_batch(pipeline, cache=cache), one_batch(pipeline))


def test_a_sample_with_a_wrong_number_is_named_or_skipped():
    dataset = faces()
    dataset[0] = dataset[0][0], dataset[0][1][:2]
    pipeline = Pipeline(dataset, fields=PAIRS)
    with pytest.raises(DataError, match=r"\[0\].*\(2, 3\), but other samples have 3 keypoints"):
        one_batch(pipeline)
    with pytest.warns(UserWarning, match="skipped"):
        assert one_batch(pipeline, on_error="skip")[1].shape == (5, 3, 3)


def test_keypoint_rcnn_learns_from_batches_as_they_are(root):
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), torch.nn.ReLU())
    backbone.out_channels = 8
    model = detection.KeypointRCNN(
        backbone,
        min_size=48,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator(((28,),), ((1.0,),)),
        rpn_post_nms_top_n_train=4,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(32, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 7),
        keypoint_roi_pool=MultiScaleRoIAlign(["0"], 7, 1),
        keypoint_head=detection.keypoint_rcnn.KeypointRCNNHeads(8, (16,)),
        keypoint_predictor=detection.keypoint_rcnn.KeypointRCNNPredictor(16, 3),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    with DataLoader(SOURCES["coco"](root, [T.RandomHorizontalFlip()]), 6, seed=0, device="cpu") as loader:
        for images, targets in (batch for _ in range(20) for batch in loader):
            found = model(images, targets)
            optimizer.zero_grad()
            sum(found.values()).backward()
            optimizer.step()
            losses.append(found["loss_keypoint"].item())
    assert losses[-1] < 0.6 * losses[0]
