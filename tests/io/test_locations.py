import io
import os
import pickle
import random
import sys
import traceback
import zipfile
from pathlib import Path

import fsspec
import pytest

from gpufeed import ConfigError, DataError
from gpufeed.io import locations, remote
from gpufeed.io.files import Paths
from gpufeed.io.locations import location, open_file
from gpufeed.io.one_file import read_file
from gpufeed.io.remote_files import files_at
from gpufeed.sources.base import existing
from gpufeed.sources.listing.scan import entries, matching, walk
from tests.support.servers import SECRET

ODD_NAMES = [
    "a b.bin",
    "50%.bin",
    "a%2Fb.bin",
    "x#1.bin",
    "why?.bin",
    "it's.bin",
    "é/猫.bin",
    "[1]/a+b&c=d.bin",
    "a/a/a",
]


def write(folder, names, size=10):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(name).randbytes(size))


def at(server, name=""):
    return location(f"{server.publish()}/{name}", server.options)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://bucket/a/b/", "s3://bucket/a/b"),
        ("S3://id:hunter/2@bucket/a?.jpg", "s3://bucket/a?.jpg"),
        ("https://me:hunter2@host:8080/a%20b?token=hunter2", "https://host:8080/a b"),
        ("https://hunter2@host/a", "https://host/a"),
        ("http://host:8080/a@2x.png", "http://host:8080/a@2x.png"),
        ("hf://datasets/user/set@main/data", "hf://datasets/user/set@main/data"),
        ("zip://images::https://host/a.zip?token=hunter2", "zip://images"),
    ],
)
def test_a_url_is_shown_without_its_credentials(text, shown):
    url = location(text, {"key": "hunter2"})
    assert (str(url), str(url / "x")) == (shown, f"{shown}/x")
    assert "hunter" not in f"{url!r} {url.options} {url.parts} {url.parent}"
    assert pickle.loads(pickle.dumps(url)).options == {"key": "hunter2"}


def test_paths_stay_paths(tmp_path):
    assert [location(text) for text in ("C://data", "a/b", tmp_path.as_uri())] == [
        Path("C:/data"),
        Path("a/b"),
        tmp_path,
    ]
    assert isinstance(files_at(["a.jpg", "b:", "//c"], tmp_path), Paths)
    with pytest.raises(ConfigError, match="Give it as a string"):
        existing(Path("s3://bucket/data"), "root")


def test_a_folder_lists_and_reads_as_the_local_one(server, tmp_path):
    write(tmp_path / "my data", [*ODD_NAMES, ".hidden/x", "Thumbs.db"])
    root = at(server, "my data")
    assert entries(root) == entries(tmp_path / "my data")
    names = list(walk(root))
    assert names == list(walk(tmp_path / "my data")) and len(names) == len(ODD_NAMES)
    files = pickle.loads(pickle.dumps(files_at(names, root)))
    for row, name in enumerate(names):
        assert files.read(row) == (tmp_path / "my data" / name).read_bytes()
        assert files.name(row) == f"{server.url}/my data/{name}"
        assert files.identity(row) == locations.identity(root / name) is not None
    assert [locations.is_folder(root / name) for name in ("a", "a b.bin", "none")] == [True, False, False]
    assert [locations.is_file(root / name) for name in ("a", "a b.bin", "none")] == [False, True, False]


def test_listings_are_paged_and_skip_folder_markers(s3):
    for number in range(1100):
        s3.put(f"data/{number:04}.jpg", b"x")
    s3.put("data/", b"")
    assert entries(at(s3, "data")) == ([], [f"{number:04}.jpg" for number in range(1100)])
    assert len(s3.requests) == 2


@pytest.mark.parametrize(
    "pattern", ["d/*.tar", "d/**/*.tar", "d/*/x[01].tar", "d/{b,a}.tar", "d/{e,f}/*", "d/e", "d/**"]
)
def test_patterns_match_what_they_do_on_disk(server, tmp_path, pattern):
    write(tmp_path / "d", ["a.tar", "b.tar", "c.txt", "e/x0.tar", "e/x2.tar", "f/x1.tar", "f/g/x1.tar", "e.tar"])
    found = [
        (str(url).removeprefix(server.url), info.is_folder) for url, info in matching(at(server, pattern), "path", "")
    ]
    local = matching(tmp_path / pattern, "path", "")
    assert found == [(str(path).removeprefix(str(tmp_path)), info.is_folder) for path, info in local]


def test_an_open_file_reads_and_seeks_as_a_local_one(server, tmp_path):
    write(tmp_path, ["big"], 3_000_000)
    local, draw = io.BytesIO((tmp_path / "big").read_bytes()), random.Random(0)
    with open_file(at(server, "big")) as file:
        for _ in range(30):
            move = draw.choice([(draw.randrange(3_100_000), 0), (draw.randrange(999), 1), (-draw.randrange(999), 2)])
            size = draw.choice([0, 1, 512, 70_000])
            assert (file.seek(*move), file.read(size), file.tell()) == (
                local.seek(*move),
                local.read(size),
                local.tell(),
            )
        assert (file.seek(2_999_000), file.read()) == (local.seek(2_999_000), local.read())
    assert all(asked for method, _, asked in server.requests if method == "GET")


def test_a_server_without_ranges_is_asked_for_a_file_once(web, tmp_path):
    write(tmp_path, ["big"], 100_000)
    web.ranges = False
    for _ in range(2):
        with pytest.warns(UserWarning, match="only whole files"), open_file(at(web, "big")) as file:
            assert (file.seek(500), file.read(9))[1] == (tmp_path / "big").read_bytes()[500:509]
    assert [asked for method, _, asked in web.requests if method == "GET"].count(None) == 1


def test_a_copy_is_made_again_when_either_side_changes(server, tmp_path):
    (tmp_path / "a").write_bytes(b"first")
    locations.local_copy(at(server, "a")).write_bytes(b"wrong")
    assert locations.local_copy(at(server, "a")).read_bytes() == b"first"
    (tmp_path / "a").write_bytes(b"again")
    assert [locations.local_copy(at(server, "a")).read_bytes() for _ in range(2)] == [b"again"] * 2
    assert len(server.fetched()) == 3


@pytest.mark.parametrize("fault", [503, 500, 429, "cut"])
def test_passing_faults_are_tried_again(server, tmp_path, fault):
    write(tmp_path, ["d/a"], 5000)
    url, data = at(server, "d/a"), (tmp_path / "d/a").read_bytes()
    for call, expected in [
        (lambda: read_file(url), data),
        (lambda: remote.read(url, 100, 200), data[100:300]),
        (lambda: remote.info(url).size, 5000),
        (lambda: entries(url.parent), ([], ["a"])),
    ]:
        faults = iter([fault] * 2)
        server.fault = lambda method, path, faults=faults: next(faults, None)
        assert call() == expected


@pytest.mark.parametrize(("status", "cause"), [(404, "is not there"), (403, "access is denied"), (400, "refuses")])
def test_lasting_faults_are_named_at_once(server, status, cause):
    server.fault = lambda method, path: status
    with pytest.raises(DataError, match=f"{server.url}/a.jpg: .*{cause}"):
        read_file(at(server, "a.jpg"))
    assert len(server.requests) == 1
    with pytest.raises(DataError, match=f"{server.url}/a.jpg: .*{cause}"):
        existing(at(server, "a.jpg"), "path")


def test_one_failing_object_is_told_from_a_server_that_has_gone(server, tmp_path, monkeypatch):
    write(tmp_path, ["good", "bad"])
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.2")
    server.fault = lambda method, path: 503 if path.endswith("bad") else None
    read_file(at(server, "good"))
    with pytest.raises(DataError, match=r"bad: it cannot be read \(HTTP status 503\)") as caught:
        read_file(at(server, "bad"))
    assert not isinstance(caught.value, remote.Unreachable)
    server.stop()
    with pytest.raises(remote.Unreachable, match="good: the server does not answer"):
        read_file(at(server, "good"))


def test_a_silent_server_times_out(server, monkeypatch):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0")
    monkeypatch.setattr(remote.drivers, "TIMEOUT_S", 0.1)
    server.delay = 3
    with pytest.raises(remote.Unreachable, match=r"(?i)timeout"):
        read_file(at(server, "a"))


@pytest.mark.parametrize("fault", [403, 503, "gone"])
def test_no_error_shows_credentials(server, monkeypatch, fault):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0")
    server.fault = lambda method, path: fault
    if fault == "gone":
        server.stop()
    text = f"{server.url}/a" if server.options else f"{server.url.replace('//', f'//me:{SECRET}@')}/a?token={SECRET}"
    with pytest.raises(DataError) as caught:
        read_file(location(text, server.options))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_and_wrong_options_are_named(web, monkeypatch):
    with pytest.raises(ConfigError, match="no protocol 's4'"):
        read_file(location("s4://127.0.0.1/a"))
    with pytest.raises(ConfigError, match=r"storage_options.*colour"):
        read_file(location(f"{web.url}/a", {"colour": "blue"}))
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ConfigError, match=r'`pip install aiohttp`.*`pip install ".\[http\]"`'):
        read_file(at(web, "a"))


def test_other_drivers_and_chains_work(web, tmp_path):
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/x/a": b"1", f"/{tmp_path.name}/b": b"2"})
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("d/x/a", b"1")
        archive.writestr("d/b", b"2")
    for root in map(location, [f"memory://{tmp_path.name}", f"zip://d::{web.url}/all.zip"]):
        assert {name: read_file(root / name) for name in walk(root)} == {"b": b"2", os.path.join("x", "a"): b"1"}
