"""Each source, from its files to the batches of the loop."""

import pickle
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from torchvision import datasets
from torchvision.transforms import ToTensor

import gpufeed
from gpufeed import DataError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.opened import write_image
from tests.support.torchvision_files import write_mnist

FLIP = [T.RandomHorizontalFlip(1)]


@pytest.fixture(params=["dali", "torch"])
def engine(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


def load(source, engine="auto", transforms=(), **options):
    with gpufeed.DataLoader(Pipeline(source, transforms, **options), 99, engine=engine, device="cpu") as loader:
        (batch,) = loader
    return batch


def as_bytes(image):
    return (image * 255).round().byte().movedim(-3, -1).numpy()


def test_image_folder_gives_torchvisions_batch(tmp_path, engine):
    for seed, name in enumerate(["b/1.png", "a/2.png", "a/10.bmp"]):
        write_image(tmp_path / "images" / name, seed=seed)
    expected = next(iter(torch.utils.data.DataLoader(datasets.ImageFolder(tmp_path / "images", ToTensor()), 3)))
    torch.testing.assert_close(load(sources.ImageFolder(tmp_path / "images"), engine), expected)


def test_mnist_gives_torchvisions_batch(tmp_path):
    expected = next(iter(torch.utils.data.DataLoader(datasets.MNIST(write_mnist(tmp_path), transform=ToTensor()), 60)))
    torch.testing.assert_close(load(sources.Torchvision("MNIST", tmp_path)), expected)


def test_shards_give_their_pixels_labels_and_paths(tmp_path, engine):
    pixels = [write_image(tmp_path / f"{number}.png", seed=number) for number in range(4)]
    for number in range(4):
        (tmp_path / f"{number}.cls").write_text(str(3 - number))
        with tarfile.open(tmp_path / f"s{number // 2}.tar", "a") as archive:
            for name in (f"{number}.png", f"{number}.cls"):
                archive.add(tmp_path / name, name)
    source = sources.WebDataset(tmp_path / "s{0..1}.tar")
    images, labels, paths = load(source, engine, output={"fields": ["image", "label", "path"]})
    np.testing.assert_array_equal(as_bytes(images), pixels)
    assert labels.tolist() == [3, 2, 1, 0]
    assert paths[2].endswith("s1.tar/2.png")


@pytest.mark.parametrize("engine", ["resident", "torch"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_paired_arrays_move_together(tmp_path, engine, save):
    rng = np.random.default_rng(0)
    weather, mask = rng.normal(size=(5, 8, 9, 3)).astype(np.float32), rng.integers(0, 300, (5, 8, 9), np.uint16)
    save(tmp_path / "d.npz", weather=weather, mask=mask)
    np.save(tmp_path / "hour.npy", np.arange(5, dtype=">i2"))
    fields = {name: {"path": tmp_path / "d.npz", "kind": kind} for name, kind in (("weather", "map"), ("mask", "mask"))}
    batch = load(sources.Arrays({**fields, "hour": tmp_path / "hour.npy"}), engine, FLIP)
    expected = [weather.transpose(0, 3, 1, 2)[..., ::-1], mask[..., ::-1].astype(np.int64), np.arange(5, dtype="i2")]
    for found, wanted in zip(batch, expected, strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


@pytest.mark.parametrize("engine", ["resident", "torch"])
def test_windows_arrive_as_slices(tmp_path, engine):
    series = np.arange(20, dtype=np.float32).reshape(10, 2)
    np.save(tmp_path / "s.npy", series)
    x, y = load(
        sources.Arrays({"x": tmp_path / "s.npy", "y": {"path": tmp_path / "s.npy", "take": "after"}}, window=4), engine
    )
    np.testing.assert_array_equal(x, [series[i : i + 4] for i in range(6)])
    np.testing.assert_array_equal(y, series[4:])


def test_a_worker_gets_a_mapped_file_without_its_contents(tmp_path):
    data = np.random.default_rng(0).random((200, 32, 32, 3), np.float32)
    np.save(tmp_path / "x.npy", data)
    pipeline = Pipeline(sources.Arrays({"x": {"path": tmp_path / "x.npy", "kind": "map"}}))
    assert len(pipeline) == 200
    sent = pickle.dumps(pipeline)
    assert len(sent) < 20_000
    np.testing.assert_array_equal(pickle.loads(sent)[7][0], data[7].transpose(2, 0, 1))


def test_masks_follow_their_images_and_padding_is_ignored(tmp_path, engine):
    pixels = write_image(tmp_path / "images/a.png")
    (tmp_path / "masks").mkdir()
    Image.fromarray(pixels[..., 0] // 64).save(tmp_path / "masks/a.png")
    source = sources.Segmentation(tmp_path / "images", tmp_path / "masks", ignore_index=-100)
    pipeline = Pipeline(source, [T.RandomHorizontalFlip(1), T.Pad(2)])
    ((images, masks),) = gpufeed.DataLoader(pipeline, engine=engine, device="cpu")
    expected = np.pad(pixels[:, ::-1, 0].astype(np.int64) // 64, 2, constant_values=-100)
    np.testing.assert_array_equal(masks[0].numpy(), expected, strict=True)
    np.testing.assert_array_equal(as_bytes(images[0])[2:-2, 2:-2], pixels[:, ::-1])


def test_a_mask_of_another_size_is_named(tmp_path, engine):
    write_image(tmp_path / "images/a.png")
    (tmp_path / "masks").mkdir()
    Image.new("L", (40, 31)).save(tmp_path / "masks/a.png")
    with pytest.raises(DataError, match=r"masks.a\.png"):
        load(sources.Segmentation(tmp_path / "images", tmp_path / "masks"), engine)


def test_yolo_boxes_are_flipped_in_pixels(tmp_path, engine):
    write_image(tmp_path / "set/a.png")
    write_image(tmp_path / "set/b.png", 20, 20)
    (tmp_path / "set/a.txt").write_text("1 0.25 0.5 0.25 0.2")
    images, (first, second) = load(sources.Yolo(tmp_path / "set", tmp_path / "set"), engine, FLIP)
    assert [image.shape for image in images] == [(3, 30, 40), (3, 20, 20)]
    torch.testing.assert_close(first["boxes"], torch.tensor([[25.0, 12, 35, 18]]))
    assert (first["labels"].tolist(), second["boxes"].shape) == ([2], (0, 4))


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_real_coco_batches_agree_with_pycocotools(real_data, engine):
    file = str(real_data / "coco/instances.json")
    reference = COCO(file)
    _, targets = load(sources.Coco(file, real_data / "coco/images", masks=True), engine)
    assert [int(target["image_id"]) for target in targets] == reference.getImgIds()
    for target in targets:
        annotations = reference.imgToAnns[int(target["image_id"])]
        assert target["boxes"].tolist() == [[x, y, x + w, y + h] for x, y, w, h in (one["bbox"] for one in annotations)]
        assert target["area"].tolist() == [one["area"] for one in annotations]
        assert np.array_equal(target["masks"], [reference.annToMask(one) for one in annotations])


def test_real_voc_files_give_the_batch_of_their_csv(real_data, engine):
    folder = real_data / "raccoon"
    _, voc = load(sources.Voc(folder / "voc", folder / "images"), engine, [T.Resize(32)])
    _, csv = load(sources.DetectionCsv(folder / "labels.csv", folder / "images"), engine, [T.Resize(32)])
    assert len(voc) == 80
    torch.testing.assert_close(voc, csv)
