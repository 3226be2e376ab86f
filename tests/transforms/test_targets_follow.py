"""Paint rectangles, send them through random chains of geometric steps, and find each target on its paint."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torchvision.models import detection
from torchvision.ops import masks_to_boxes

from gpufeed import DataLoader, Pipeline, sources
from gpufeed import transforms as T
from tests.support.pixels import one_batch

COUNT, IGNORED = 6, 200
WAYS = [("dali", False), ("dali", True), ("torch", False), ("torch", True), ("resident", True), ("dataset", False)]


def paint(seed, height, width):
    """An image with a rectangle in each of its three channels, and their boxes. They do not overlap."""
    rng, image, boxes = random.Random(seed), np.zeros((height, width, 3), np.uint8), []
    for channel, band in enumerate(rng.sample(range(3), 3)):
        left, top = band * (width // 3) + rng.randint(1, 6), rng.randint(2, height // 2)
        right, bottom = left + rng.randint(12, width // 3 - 7), top + rng.randint(14, height // 2)
        image[top:bottom, left:right, channel] = 255
        boxes.append([left, top, right, bottom])
    return image, boxes


def classes_of(image):
    return (image // 255 @ [1, 2, 3]).astype(np.uint8)


@pytest.fixture(scope="module")
def painted(tmp_path_factory):
    root = tmp_path_factory.mktemp("painted")
    (root / "images").mkdir()
    (root / "masks").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 1 + n, "name": "rgb"[n]} for n in range(3)]}
    for number in range(COUNT):
        image, boxes = paint(number, 64 + 5 * number, 96 - 3 * number)
        name = f"{number}.bmp" if number == 2 else f"{number}.png"  # one for Pillow, amid the engine's own
        Image.fromarray(image).save(root / "images" / name)
        Image.fromarray(classes_of(image)).save(root / "masks" / f"{number}.png")
        coco["images"].append({"id": number, "file_name": name})
        for label, (left, top, right, bottom) in enumerate(boxes, 1):
            coco["annotations"].append(
                {
                    "id": 3 * number + label,
                    "image_id": number,
                    "category_id": label,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": 7,
                    "segmentation": [[left, top, right, top, right, bottom, left, bottom]],
                }
            )
    return root, coco


def random_chain(seed, with_boxes=False):
    """Some steps, and whether they keep rectangles upright. At most one scales, so that the scale stays moderate."""
    rng = random.Random(seed)
    moves = [
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.RandomRotate90(),
        T.CenterCrop((60, 90)),
        T.RandomCrop(56, padding=4, pad_if_needed=True),
        T.Pad((3, 0, 5, 8)),
        T.RandomAffine(0, (0.2, 0.2)),
        *([T.RandomIoUCrop(min_scale=0.6)] if with_boxes else []),
    ]
    scales = [
        T.Resize(70),
        T.Resize((72, 64), "bicubic"),
        T.Resize((50, 66), "nearest"),
        T.RandomResizedCrop(64, scale=(0.5, 1)),
        T.ScaleJitter((90, 90), (0.7, 1.2)),
        T.Letterbox(80, fill=0),
        T.RandomAffine(0, scale=(0.8, 1.3), interpolation="bilinear"),
    ]
    turns = [T.RandomRotation(40), T.RandomRotation(180, "bilinear", expand=True), T.RandomAffine(20, shear=10)]
    upright = seed % 3 > 0
    steps = [*rng.choices(moves, k=rng.randint(1, 3)), scales[seed % len(scales)]]
    rng.shuffle(steps)
    steps += [] if upright else [turns[seed // 3 % 3]]
    wraps = [
        lambda step: step,
        lambda step: step,
        lambda step: T.RandomApply([step, rng.choice(moves)]),
        lambda step: T.RandomChoice([step, T.RandomApply([rng.choice(moves)])]),
    ]
    return [rng.choice(wraps)(step) for step in steps], upright


def batches(pipeline, engine, cache, seed):
    """With the cache, also an epoch that comes from it."""
    if engine == "dali":
        pytest.importorskip("nvidia.dali")
    if engine == "dataset":
        return [one_batch(pipeline, engine, seed)]
    with DataLoader(pipeline, 4, True, engine=engine, cache=cache, seed=seed, device="cpu", num_workers=1) as loader:
        return [batch for _ in range(1 + cache) for batch in loader]


def assert_on_paint(mask, channel, note):
    """They may disagree within a pixel of the paint's edge, where a nearest pixel and a blend differ."""
    most, least = (sign * functional.max_pool2d(sign * channel[None], 3, 1, 1)[0] for sign in (1, -1))
    inner = (slice(1, -1), slice(1, -1))  # an edge that a crop has just cut off cannot be seen
    assert mask[inner][least[inner] > 0.9].all(), note
    assert not mask[inner][most[inner] < 0.1].any(), note


@pytest.mark.parametrize(("engine_name", "cache"), WAYS)
def test_boxes_and_instance_masks(painted, engine_name, cache):
    root, coco = painted
    checked = dropped = 0
    for seed in range(14):
        steps, upright = random_chain(seed, with_boxes=True)
        pipeline, note = Pipeline(sources.Coco(coco, root / "images", masks=True), steps), list(map(str, steps))
        for images, targets in batches(pipeline, engine_name, cache, seed):
            for image, target in zip(images, targets, strict=True):
                count, (height, width) = len(target["labels"]), image.shape[1:]
                assert (target["boxes"].shape, target["masks"].shape) == ((count, 4), (count, height, width))
                assert (target["boxes"] >= 0).all() and (target["boxes"] <= torch.tensor([width, height] * 2)).all()
                assert target["masks"].dtype == torch.uint8 and (target["masks"] <= 1).all()
                for box, label, mask in zip(target["boxes"], target["labels"], target["masks"], strict=True):
                    assert_on_paint(mask, image[label - 1], note)
                    if (image[label - 1] > 0.9).any():
                        found = masks_to_boxes(image[label - 1][None] > 0.5)[0] + torch.tensor([0, 0, 1, 1])
                        spare = (found - box) * torch.tensor([1, 1, -1, -1])
                        assert (spare.abs() if upright else -spare).max() <= 1.5, note
                        checked += 1
                for label in {1, 2, 3} - set(target["labels"].tolist()):
                    dropped += 1
                    assert (
                        "iou_crop" in str(note) or -functional.max_pool2d(-image[label - 1][None], 3, 1).min() < 0.5
                    ), note
    assert checked > 150 and dropped > 0


def assert_classes_on_paint(images, masks, note):
    assert masks.dtype == torch.int64 and set(masks.unique().tolist()) <= {0, 1, 2, 3, IGNORED}
    for image, mask in zip(images, masks, strict=True):
        for channel in range(3):
            assert_on_paint(mask == channel + 1, image[channel], note)


@pytest.mark.parametrize(("engine_name", "cache"), WAYS)
def test_mask_files(painted, engine_name, cache):
    source = sources.Segmentation(painted[0] / "images", painted[0] / "masks", ignore_index=IGNORED)
    for seed in range(14):
        steps = [*random_chain(seed)[0], T.CenterCrop(72)]
        for images, masks in batches(Pipeline(source, steps), engine_name, cache, seed):
            assert_classes_on_paint(images, masks, list(map(str, steps)))


@pytest.mark.parametrize(
    ("engine_name", "cache"), [("resident", False), ("resident", True), ("torch", False), WAYS[-1]]
)
def test_map_and_mask_arrays(engine_name, cache):
    images = np.stack([paint(number, 72, 72)[0] for number in range(COUNT)])
    fields = {
        "image": {"data": images, "kind": "image"},
        "map": {"data": np.concatenate([images, images], axis=3).transpose(0, 3, 1, 2) / 255, "kind": "map"},
        "mask": {"data": classes_of(images), "kind": "mask", "fill": IGNORED},
    }
    for seed in range(14):
        steps = [*random_chain(seed)[0], T.CenterCrop(72)]
        for image, map_, mask in batches(Pipeline(sources.Arrays(fields), steps), engine_name, cache, seed):
            assert_classes_on_paint(image, mask, list(map(str, steps)))
            assert (map_[:, 3:].clamp(0, 1) - image).abs().mean() < 1 / 255


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int16, np.uint16, np.int32, np.uint32])
@pytest.mark.parametrize("fill", [-100, 255, 65535])
def test_padding_has_the_fill_whatever_the_mask_is_stored_as(dtype, fill):
    source = sources.Arrays({"mask": {"data": np.ones((2, 8, 8), dtype), "kind": "mask", "fill": fill}})
    for step in (T.Pad(2, fill=7), T.RandomRotation((30, 30)), T.CenterCrop(10), T.Letterbox((8, 12))):
        assert set(one_batch(Pipeline(source, [step]))[0].unique().tolist()) == {1, fill}


def test_colour_steps_leave_maps_and_masks_alone():
    image = paint(0, 72, 72)[0][None]
    fields = {kind: {"data": image, "kind": kind} for kind in ("image", "map", "mask")}
    steps = [T.ColorJitter(0.5), T.GaussianBlur(3, 2), T.RandomErasing(1), T.Grayscale(), T.Normalize([0.5], [0.5])]
    grey, map_, mask = one_batch(Pipeline(sources.Arrays(fields), steps))
    assert grey.shape == (1, 1, 72, 72)
    assert np.array_equal(map_.permute(0, 2, 3, 1), image) and np.array_equal(mask.permute(0, 2, 3, 1), image)


def test_area_is_the_annotations_until_geometry_changes_it(painted):
    source = sources.Coco(painted[1], painted[0] / "images")
    assert Pipeline(source, [T.RandomHorizontalFlip(1), T.Pad(2)])[0][1]["area"].tolist() == [7, 7, 7]
    target = Pipeline(source, [T.Resize(32)])[0][1]
    torch.testing.assert_close(target["area"], (target["boxes"][:, 2:] - target["boxes"][:, :2]).prod(dim=1))


def test_a_sliver_at_the_edge_vanishes_and_a_small_object_stays(painted):
    boxes = [[0, 20, 38.5, 10], [45, 30, 0.5, 0.5], [40, 25, 10, 10]]
    annotations = [{"id": n, "image_id": 0, "category_id": n + 1, "bbox": box} for n, box in enumerate(boxes)]
    source = sources.Coco(painted[1] | {"annotations": annotations}, painted[0] / "images")
    _, targets = one_batch(Pipeline(source, [T.CenterCrop(20), T.RandomIoUCrop(sampler_options=[1])]), "torch")
    assert targets[0]["labels"].tolist() == [2, 3]
    assert targets[1]["boxes"].shape == (0, 4)


@pytest.mark.parametrize("model", [detection.FasterRCNN, detection.MaskRCNN])
def test_batches_train_torchvisions_detectors(painted, model):
    root, coco = painted
    coco = coco | {"annotations": coco["annotations"][3:]}  # the first image has no objects
    steps = [T.RandomIoUCrop(), T.RandomRotate90(), T.RandomRotation(20), T.MotionBlur()]
    images, targets = one_batch(Pipeline(sources.Coco(coco, root / "images", masks=True), steps), "torch")
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    small = {"min_size": 64, "max_size": 96, "box_batch_size_per_image": 4, "rpn_post_nms_top_n_train": 10}
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    losses = model(backbone, 4, rpn_anchor_generator=anchors, **small)(images, targets)
    sum(losses.values()).backward()
    assert len({image.shape for image in images}) > 1
    assert ("loss_mask" in losses) == (model is detection.MaskRCNN)
    assert backbone.weight.grad.isfinite().all() and backbone.weight.grad.any()
