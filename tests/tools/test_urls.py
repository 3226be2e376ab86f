"""The commands give for a URL what they give for the same files on disk."""

import shutil

import pytest

from gpufeed.tools.bench import contenders, host, workloads
from tests.support import datasets
from tests.support.commands import run, write, write_pipeline
from tests.support.servers import KEY, SECRET
from tests.support.torchvision_files import write_mnist

RESIZE = [{"resize": {"size": [16, 16]}}]
LAYOUTS = {
    "image_folder": lambda at: [datasets.classes(at / split, 4, ("a b#", "café")) for split in ("train", "val")],
    "segmentation": lambda at: datasets.segmentation(at / "images", at / "masks", 3, 255),
    "coco": lambda at: datasets.coco(at / "annotations/instances_train.json", at / "train", 3),
    "voc": lambda at: datasets.voc(at / "Annotations", at / "JPEGImages", 3),
    "yolo": lambda at: (
        datasets.yolo(at / "labels/train", at / "images/train", 3),
        write(at / "data.yaml", "train: images/train\nnames: [cat, dog]"),
    ),
    "webdataset": lambda at: [datasets.shard(at / f"{name}.tar", 2) for name in ("train-0", "train-1", "val-0")],
    "table": lambda at: [write(at / f"part-{n}.csv", "x,kind\n" + "1.5,a\n2.5,b\n" * 5) for n in range(2)],
    "detection_csv": lambda at: datasets.detection_csv(at / "labels.csv", at / "images", 3),
    "torchvision": lambda at: write_mnist(at, train=6, test=2),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("server", "kind"),
    [*(("web", kind) for kind in LAYOUTS), ("s3", "image_folder"), ("s3", "webdataset")],
    indirect=["server"],
)
def test_init_finds_what_it_finds_on_disk(server, tmp_path, kind):
    LAYOUTS[kind](tmp_path / "data")
    write(tmp_path / "data/notes.json", "{}")
    local = run("init", "data", "--out", "local.yaml", "--json")
    remote = run("init", f"{server.publish()}/data/", "--json")
    assert (remote.status, remote.json["type"]) == (0, kind)
    for key in "samples", "used", "left_out":
        assert remote.json[key] == local.json[key]
    assert f"{server.url}/data" in (tmp_path / "pipeline.yaml").read_text("utf-8")


def test_init_finds_the_images_beside_a_file(server, tmp_path):
    datasets.coco(tmp_path / "data/annotations/instances.json", tmp_path / "data/images", 10)
    result = run("init", f"{server.publish()}/data/annotations/instances.json", "--json")
    assert (result.status, result.json["type"], sum(result.json["samples"].values())) == (0, "coco", 10)
    shutil.rmtree(tmp_path / "data/annotations")
    server.publish()
    assert "data/annotations/instances.json: it is not there" in run("check", "pipeline.yaml").out


def test_init_lists_only_the_data_and_takes_names_that_no_disk_would(s3, tmp_path):
    data = datasets.picture(tmp_path / ".picture.png").read_bytes()
    for name in "cat", "Cat", "long" * 100:
        for number in range(4):
            s3.put(f"many/sets/data/{name}/{name}{number}.png", data)
    result = run("init", f"{s3.url}/many/sets/data", "--json")
    assert (result.status, sum(result.json["samples"].values())) == (0, 12)
    listed = [path.partition("prefix=")[2].partition("&")[0] for _, path, _ in s3.requests if "prefix=" in path]
    assert all(prefix.startswith("many/sets/data/") for prefix in listed)
    assert listed.count("many/sets/data/cat/") == 3  # for the survey, and by each of the two splits


def test_init_takes_a_glob_of_tables(s3, tmp_path):
    LAYOUTS["table"](tmp_path / "data")
    result = run("init", f"{s3.publish()}/data/part-*.csv", "--json")
    assert (result.status, sum(result.json["samples"].values())) == (0, 20)


def test_init_writes_the_options_but_not_the_values_of_their_variables(s3, tmp_path, monkeypatch):
    datasets.classes(tmp_path / "data", 4)
    monkeypatch.setenv("MY_SECRET", SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{s3.options['endpoint_url']}/elsewhere")
    options = f"{{endpoint_url: '{s3.options['endpoint_url']}', key: {KEY}, secret: '${{MY_SECRET}}'}}"
    result = run("init", f"{s3.publish()}/data", "--storage-options", options)
    text = (tmp_path / "pipeline.yaml").read_text("utf-8")
    assert result.status == 0 and "${MY_SECRET}" in text and SECRET not in text + result.out
    assert run("check", "pipeline.yaml").status == 0


def test_init_names_what_is_wrong_with_a_url(web, tmp_path):
    write(tmp_path / "data/a.unknown", "?")
    for arguments, status, message in [
        ([f"{web.url}/typo"], 1, f"{web.url}/typo: it is not there"),
        ([f"{web.url}/data"], 1, f"{web.url}/data: no data was recognised"),
        ([f"{web.url}/data?token={SECRET}"], 2, "may hold credentials"),
        ([f"{web.url}/data", "--storage-options", "anon"], 2, "must be a mapping"),
        (["data", "--storage-options", "{anon: true}"], 2, "is for a URL"),
    ]:
        result = run("init", *arguments)
        assert (result.status, message in result.err, SECRET in result.err) == (status, True, False), result.err


@pytest.fixture
def photos(web, tmp_path):
    datasets.classes(tmp_path / "data", 12)
    source = {"type": "image_folder", "root": f"{web.url}/data"}
    return write_pipeline(tmp_path, source, transforms=RESIZE, loader={"batch_size": 4})


def test_check_asks_for_many_files_at_once_and_lists_the_bad_ones(web, photos, tmp_path):
    first, second, *_ = sorted((tmp_path / "data").rglob("*.png"))
    first.write_bytes(b"no image")
    web.delay, web.fault = 0.05, lambda method, path: 403 if path.endswith(f"cat/{second.name}") else None
    result = run("check", photos)
    assert result.status == 1 and web.most_at_once > 4
    assert f"{web.url}/data/cat/{first.name}" in result.out and f"cat/{second.name}: access is denied" in result.out


@pytest.mark.parametrize("command", ["check", "preview"])
def test_a_server_that_has_gone_is_one_error_and_no_list_of_bad_samples(web, photos, monkeypatch, command):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.1")
    web.fault = lambda method, path: 503 if path.endswith(".png") or web.fetched(".png") else None
    result = run(command, photos, "--set", "loader.on_error=skip")
    assert result.status == 1 and result.err.count("the server does not answer") == 1
    assert "unreadable" not in result.out and "No sample" not in result.err


def test_preview_explain_and_bench(web, photos, tmp_path, monkeypatch):
    assert run("preview", photos, "--out", "remote.png").status == 0
    assert run("preview", photos, "--out", "local.png", "--set", "source.root=data").status == 0
    assert (tmp_path / "remote.png").read_bytes() == (tmp_path / "local.png").read_bytes()
    assert "requests at a time, ahead of decoding" in run("explain", photos).out
    monkeypatch.setattr(host, "_LOOK_S", 0.002)
    for module in contenders, workloads:
        monkeypatch.setattr(module, "worker_counts", lambda: [0])
    (workload,) = run("bench", photos, "--json", "--seconds", "0.003", "--device", "cpu").json["workloads"]
    assert {"DataLoader + torchvision", "gpufeed torch"} <= {one["name"] for one in workload["results"]}
    assert any("waits for one at a time" in note for note in workload["notes"])
