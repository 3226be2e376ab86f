"""`output.padded` gives what padding the lists by hand gives."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert

from gpufeed import ConfigError, DataLoader, Pipeline, sources
from gpufeed import transforms as T
from gpufeed.base import devices
from tests.support.pixels import ON_THE_CPU, one_batch
from tests.support.poses import write_poses

STEPS = [T.Normalize([0.4], [0.2])]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    coco = write_poses(root := tmp_path_factory.mktemp("padding"), 3)
    coco["annotations"][0]["image_id"] = 2  # which leaves the first image without objects
    return sources.Coco(coco, root / "images", masks=True, keypoints=True)


def by_hand(images, targets):
    def grown(pixels):
        return functional.pad(pixels, (0, 64 - pixels.shape[-1], 0, 54 - pixels.shape[-2]))

    expected = {"image_id": torch.arange(3), "masks": pad_sequence([grown(one["masks"]) for one in targets], True)}
    for key in "boxes", "labels", "area", "iscrowd", "keypoints":
        expected[key] = pad_sequence([one[key] for one in targets], True, -1 if key == "labels" else 0)
    expected["pixel_mask"] = torch.stack([grown(torch.ones_like(image[0])) for image in images]).bool()
    return [torch.stack(list(map(grown, images))), expected]


@pytest.mark.parametrize("backend", ON_THE_CPU)
@pytest.mark.parametrize("layout", [{}, {"channels_last": True, "dtype": "float16"}])
def test_a_batch_is_the_padded_lists(source, monkeypatch, backend, layout):
    monkeypatch.setenv("GPUFEED_BACKEND", backend)
    expected = by_hand(*one_batch(Pipeline(source, STEPS, output=layout)))
    pipeline = Pipeline(source, STEPS, output={"padded": True, "pixel_mask": True, **layout})
    for engine in ["torch"] + ["dataset", "workers"] * (backend == "native"):
        batch = one_batch(pipeline, engine)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
        assert batch[0].is_contiguous(memory_format=torch.channels_last) == bool(layout)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_have_the_format_and_shares_count_in_their_own_image(source, box_format):
    images, plain = one_batch(Pipeline(source))
    sides = torch.tensor(images[2].shape[:0:-1])
    boxes = box_convert(plain[2]["boxes"], "xyxy", box_format)
    torch.testing.assert_close(Pipeline(source, output={"box_format": box_format})[2][1]["boxes"], boxes)
    _, target = one_batch(Pipeline(source, output={"padded": True, "box_format": box_format, "relative": True}))
    torch.testing.assert_close(target["boxes"][2], boxes / sides.repeat(2))
    torch.testing.assert_close(target["keypoints"][2, ..., :2], plain[2]["keypoints"][..., :2] / sides)


def test_a_batch_without_objects(source):
    _, target = next(iter(DataLoader(Pipeline(source, output={"padded": True}), 1, device="cpu")))
    shapes = [tuple(target[key].shape) for key in ("labels", "boxes", "keypoints", "masks")]
    assert shapes == [(1, 0), (1, 0, 4), (1, 0, 3, 3), (1, 0, 48, 64)]


def test_targets_go_to_the_device_in_one_upload(source, monkeypatch):
    sent, send = [], devices.send_together
    monkeypatch.setattr(devices, "send_together", lambda arrays, to: sent.append(arrays) or send(arrays, to))
    pipeline = Pipeline(
        sources.Coco(source.path, source.root, keypoints=True), output={"padded": True, "pixel_mask": True}
    )
    [(images, target)] = DataLoader(pipeline, 3, device="meta", engine="torch")
    assert images.is_meta and all(tensor.is_meta for tensor in target.values())
    shapes = [(3, 2) if key == "pixel_mask" else tensor.shape for key, tensor in target.items()]  # made from sizes
    assert shapes in [[array.shape for array in arrays] for arrays in sent]


def test_joined_sources_must_have_the_same_targets(source):
    one, other = (Pipeline(replace(source, masks=masks), output={"padded": True}) for masks in (True, False))
    with pytest.raises(ConfigError, match="Only some samples of a padded batch have 'masks'"):
        one.collate([one[0], other[0]])


def test_the_settings_are_refused_where_they_mean_nothing(source):
    with pytest.raises(ConfigError, match="`padded` is for a source of boxes"):
        Pipeline(sources.ImageFolder(source.root), output={"padded": True})
    with pytest.raises(ConfigError, match="Set `padded`"):
        Pipeline(source, output={"pixel_mask": True})
