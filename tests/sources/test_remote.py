"""Every source gives from a server what it gives from the same files on disk."""

import json
import pickle
import shutil
import tarfile

import pytest
import torch
from PIL import Image

import gpufeed
from gpufeed import ConfigError, DataError, Pipeline, sources
from gpufeed import transforms as T
from tests.support.commands import write
from tests.support.pipelines import write_folder
from tests.support.servers import KEY, SECRET
from tests.support.torchvision_files import write_mnist


@pytest.fixture
def data(tmp_path):
    """The same six images, with annotations of each kind."""
    paths = write_folder(tmp_path / "images", 6, (40, 48))
    names = [path.relative_to(tmp_path / "images") for path in paths]
    for number, name in enumerate(names):
        box = f"<xmin>1</xmin><ymin>2</ymin><xmax>{10 + number}</xmax><ymax>20</ymax>"
        xml = f"<annotation><object><name>c{number % 2}</name><bndbox>{box}</bndbox></object></annotation>"
        write(tmp_path / "xml" / name.with_suffix(".xml"), xml)
        write(tmp_path / "labels" / name.with_suffix(".txt"), f"{number % 2} 0.5 0.5 0.{number + 1} 0.3")
        mask = tmp_path / "masks" / name.with_suffix(".png")
        mask.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (48, 40), number).save(mask)
        (tmp_path / "shards").mkdir(exist_ok=True)
        with tarfile.open(tmp_path / f"shards/{number // 3}.tar", "a") as shard:
            shard.add(paths[number], f"{number}.jpg")
            shard.add(write(tmp_path / ".label", str(number % 3)), f"{number}.cls")
    write(tmp_path / "data.yaml", "names: [cat, dog]")
    write(tmp_path / "set.txt", "class2/005.jpg\nclass0/001.jpg")
    coco = {
        "images": [{"id": at, "file_name": name.as_posix()} for at, name in enumerate(names)],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [{"image_id": at, "category_id": 1, "bbox": [1, 2, 5 + at, 9]} for at in range(6)],
    }
    write(tmp_path / "coco.json", json.dumps(coco))
    write_mnist(tmp_path / "digits", train=6)
    return tmp_path


SOURCES = {
    "folder": lambda at, **more: sources.ImageFolder(f"{at}/images", **more),
    "flat": lambda at, **more: sources.ImageFolder(f"{at}/images/class1", **more),
    "list": lambda at, **more: sources.ImageFolder([(f"{at}/images/class0/00{n}.jpg", n) for n in (1, 0)], **more),
    "masks": lambda at, **more: sources.Segmentation(f"{at}/images", f"{at}/masks", **more),
    "listed masks": lambda at, **more: sources.Segmentation([f"{at}/images/class0/001.jpg"], f"{at}/masks", **more),
    "coco": lambda at, **more: sources.Coco(f"{at}/coco.json", f"{at}/images", **more),
    "voc": lambda at, **more: sources.Voc(f"{at}/xml", f"{at}/images", image_set=f"{at}/set.txt", **more),
    "yolo": lambda at, **more: sources.Yolo(f"{at}/labels", f"{at}/images", **more),
    "shards": lambda at, **more: sources.WebDataset(f"{at}/shards", **more),
    "braces": lambda at, **more: sources.WebDataset([f"{at}/shards/{{1,0}}.tar", f"{at}/*/1*.tar"], **more),
    "mnist": lambda at, **more: sources.Torchvision("MNIST", f"{at}/digits", **more),
}


def batches(source):
    pipeline = Pipeline(source, [T.RandomHorizontalFlip()])
    with gpufeed.DataLoader(pickle.loads(pickle.dumps(pipeline)), 4, True, seed=1, device="cpu") as loader:
        shown = f"{loader.explain()} {source!r} {pipeline!r} {loader.state_dict()}"
        assert KEY not in shown and SECRET not in shown
        return pipeline.classes, list(loader)


@pytest.mark.parametrize("name", SOURCES)
def test_batches_equal_the_local_ones(server, data, name):
    classes, remote = batches(SOURCES[name](server.publish(), storage_options=server.options))
    local_classes, local = batches(SOURCES[name](data))
    assert classes == local_classes
    torch.testing.assert_close(remote, local, rtol=0, atol=0)


def test_annotations_and_images_may_lie_apart(web, data):
    for source in sources.Coco(data / "coco.json", f"{web.url}/images"), sources.Voc(f"{web.url}/xml", data / "images"):
        assert len(batches(source)[1]) == 2
    assert len(batches(sources.Segmentation(data / "images", f"{web.url}/masks"))[1]) == 2


def test_a_pipeline_file_takes_credentials_from_variables(s3, data, monkeypatch):
    monkeypatch.setenv("MY_SECRET", SECRET)
    monkeypatch.setenv("MY_ENDPOINT", s3.options["endpoint_url"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.options['endpoint_url']}/elsewhere")
    text = f"""
        version: 1
        source:
          type: image_folder
          root: {s3.publish()}/images
          storage_options: {{key: {KEY}, secret: "${{MY_SECRET}}", endpoint_url: "${{MY_ENDPOINT}}"}}
        splits: {{train: {{}}, val: {{fraction: 0.5}}}}
    """
    assert len(gpufeed.load(write(data / "p.yaml", text), "val").dataset) == 3
    with pytest.raises(ConfigError, match="must be a mapping") as caught:
        gpufeed.load(data / "p.yaml", overrides={"source.storage_options": SECRET})
    with pytest.raises(ConfigError, match="cannot be a list") as in_python:
        sources.ImageFolder(s3.url, storage_options=[SECRET])
    assert SECRET[-6:] not in f"{caught.value}{in_python.value}"


def test_members_are_read_by_range_and_indexed_once(server, data):
    source = sources.WebDataset(f"{server.publish()}/shards", storage_options=server.options)
    Pipeline(source)
    start = len(server.requests)
    Pipeline(source)[4]
    ranges = [asked for method, path, asked in server.requests[start:] if method == "GET" and path.endswith(".tar")]
    assert len([asked for asked in ranges if asked != "bytes=0-0"]) == 1 and all(ranges)

    pipeline = Pipeline(source)
    shutil.copy(data / "shards/0.tar", data / "shards/1.tar")
    server.publish()
    with pytest.raises(DataError, match=r"1\.tar/3\.jpg: its shard has changed"):
        pipeline[3]
    assert torch.equal(Pipeline(source)[3][0], pipeline[0][0])


def test_shards_on_a_server_without_ranges_are_downloaded(web, data):
    web.ranges = False
    with pytest.warns(UserWarning, match="only whole files"):
        remote = batches(sources.WebDataset(f"{web.url}/shards"))
    torch.testing.assert_close(remote[1], batches(sources.WebDataset(data / "shards"))[1], rtol=0, atol=0)


def test_many_small_annotations_are_fetched_at_once(web, data):
    web.delay = 0.05
    Pipeline(sources.Voc(f"{web.url}/xml", data / "images"))
    assert web.most_at_once > 3


@pytest.mark.parametrize("name", ["folder", "masks", "coco", "voc", "yolo", "shards", "mnist"])
def test_what_is_missing_or_denied_is_named(server, data, name):
    with pytest.raises(DataError, match=f"{server.url}/typo/.*: it is not there"):
        Pipeline(SOURCES[name](f"{server.publish()}/typo", storage_options=server.options))
    server.fault = lambda method, path: 403
    with pytest.raises(DataError, match=f"{server.url}/.*: access is denied"):
        Pipeline(SOURCES[name](server.url, storage_options=server.options))


def test_a_wrong_root_of_annotated_images_is_named(server, data):
    with pytest.raises(DataError, match="holds none of the annotated images"):
        Pipeline(sources.Coco(data / "coco.json", f"{server.publish()}/masks", storage_options=server.options))
