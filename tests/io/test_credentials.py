"""Credentials reach only the servers that a source's settings name, and no message shows them."""

import base64
import io
import json
import pickle
import traceback
import zipfile

import aiohttp
import pytest

import gpufeed
from gpufeed import ConfigError, DataError, GpufeedError, Pipeline, sources
from gpufeed.errors import without_secrets
from gpufeed.io import credentials
from gpufeed.io.locations import local_copy, location, open_file
from gpufeed.io.one_file import read_file
from tests.support.commands import run, write, write_pipeline
from tests.support.remote_data import fields, parquet, picture
from tests.support.servers import KEY, SECRET

LOGIN = base64.b64encode(f"me:{SECRET}".encode()).decode()
TOKEN = {"headers": {"Authorization": f"Bearer {SECRET}", "User-Agent": "mine"}}
WAYS = {
    "token": lambda: TOKEN,
    "key": lambda: {"headers": {"X-Api-Key": SECRET}},
    "cookie": lambda: {"headers": {"Cookie": f"id={SECRET}"}},
    "query": lambda: {"params": {"key": SECRET}},
    "login": lambda: {"auth": aiohttp.BasicAuth("me", SECRET)},
    "session's key": lambda: {"client_kwargs": {"headers": {"X-Api-Key": SECRET}}},
    "session's login": lambda: {"client_kwargs": {"auth": aiohttp.BasicAuth("me", SECRET)}},
    "session's cookies": lambda: {"client_kwargs": {"cookies": {"id": SECRET}}},
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:gpufeed.*no annotations")


def has_secret(request):
    return any(form in f"{request.path} {request.headers}" for form in (SECRET, LOGIN))


def private(request):
    return not has_secret(request) and (401, {}, b"")


def got_none(server):
    return bool(server.seen) and not any(map(has_secret, server.seen))


@pytest.mark.parametrize("way", WAYS)
def test_a_server_that_a_cell_names_gets_none(serve, way):
    other, own = serve({"/1.bmp": picture(1)}), serve({"/2.bmp": picture(2), "/3.bmp": picture(3)}, private)
    own.files["/t.csv"] = f"file,y\n{other.url}/1.bmp,a\n{own.url}/2.bmp,a\n3.bmp,a\n".encode()
    source = sources.ImageTable(f"{own.url}/t.csv", storage_options=WAYS[way]())
    assert len(fields(pickle.loads(pickle.dumps(Pipeline(source))), cache=True)[0]) == 3 and got_none(other)


@pytest.mark.parametrize("way", WAYS)
def test_a_server_that_a_redirect_names_gets_none(serve, way):
    other = serve({"/a": b"abc"})
    own = serve(script=lambda request: private(request) or (302, {"Location": f"{other.url}/a"}, b""))
    url = location(f"{own.url}/a", WAYS[way]())
    with open_file(url) as file:
        assert read_file(url) == file.read() == local_copy(url).read_bytes() == b"abc" and got_none(other)


def test_a_redirect_within_the_server_keeps_them(serve):
    own = serve({"/b": b"abc"}, lambda asked: private(asked) or (asked.name == "/a" and (302, {"Location": "/b"}, b"")))
    assert read_file(location(f"{own.url}/a", WAYS["key"]())) == b"abc"


def test_a_redirect_in_a_chain_drops_them(serve):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("d/a", b"abc")
    other = serve({"/a.zip": file.getvalue()})
    own = serve(script=lambda request: private(request) or (302, {"Location": f"{other.url}/a.zip"}, b""))
    assert read_file(location(f"zip://d/a::{own.url}/a.zip", {"http": WAYS["key"]()})) == b"abc" and got_none(other)


def test_an_embedded_cells_path_gets_none_but_the_user_agent(serve):
    other = serve({"/1.bmp": picture(1)})
    own = serve({"/t.parquet": parquet(image=[{"bytes": None, "path": f"{other.url}/1.bmp"}])}, private)
    fields(sources.ImageTable(f"{own.url}/t.parquet", storage_options=TOKEN))
    assert got_none(other) and other.seen[0].headers["User-Agent"] == "mine"


def test_a_name_cannot_climb_out_of_its_server(serve):
    other, own = serve({"/1.bmp": picture(1)}), serve({"/1.bmp": picture(2)})
    own.files["/d/t.csv"] = f"file,y\n../../{other.url.removeprefix('http://')}/1.bmp,a\n../1.bmp,a\n".encode()
    pipeline = Pipeline(sources.ImageTable(f"{own.url}/d/t.csv", storage_options=TOKEN))
    with pytest.raises(DataError, match="not there"):
        pipeline[0]
    assert pipeline[1][0].max() == pytest.approx(2 / 255) and not other.seen


@pytest.mark.parametrize(
    ("named", "gets"),
    [
        *((f"{start}/a", True) for start in ("http://own.test", "http://OWN.test:80", "https://own.test")),
        *((f"{start}/a", False) for start in ("http://own.test:81", "http://own.test.other.test", "s3://own.test")),
        *((f"{start}/a", False) for start in ("http://own.test@other.test", "http://other.test#@own.test")),
    ],
)
def test_what_counts_as_the_same_server(named, gets):
    options = credentials.given_for(TOKEN, [location("http://own.test/t.csv")])
    assert (credentials.for_url(options, location(named)) == TOKEN) == gets
    secure = credentials.given_for(TOKEN, [location("https://own.test/t.csv")])
    assert credentials.for_url(secure, location("http://own.test/a")) != TOKEN


def test_a_table_in_a_bucket_may_name_images_on_the_web(s3, web, tmp_path):
    (tmp_path / "1.bmp").write_bytes(picture(1))
    write(tmp_path / "t.csv", f"file,y\n{web.url}/1.bmp,a\n{s3.url}/1.bmp,a\n")
    assert len(fields(sources.ImageTable(f"{s3.publish()}/t.csv", storage_options=s3.options))[0]) == 2
    assert KEY not in str(web.requests)


def test_a_local_tables_credentials_are_for_its_one_server_or_for_root(serve, tmp_path):
    other, own = serve({"/1.bmp": picture(1)}), serve({"/1.bmp": picture(1)}, private)
    table = write(tmp_path / "t.csv", f"file,y\n{own.url}/1.bmp,a\n")
    assert len(fields(sources.ImageTable(table, storage_options=TOKEN))[0]) == 1
    write(table, f"file,y\n{own.url}/1.bmp,a\n{other.url}/1.bmp,a\n")
    with pytest.raises(ConfigError, match=r"several servers.*Set `root`"):
        Pipeline(sources.ImageTable(table, storage_options=TOKEN))
    assert len(fields(sources.ImageTable(table, own.url, storage_options=TOKEN))[0]) == 2 and got_none(other)


def test_a_split_that_has_only_the_other_servers_rows_gets_none(serve, tmp_path):
    other, own = serve({"/1.bmp": picture(1)}), serve({"/1.bmp": picture(1)}, private)
    write(tmp_path / "t.csv", f"file,part\n{own.url}/1.bmp,a\n{other.url}/1.bmp,b\n")
    source = {"type": "image_table", "path": "t.csv", "storage_options": TOKEN}
    file = write_pipeline(tmp_path, source, splits={"train": {}, "val": {"where": {"part": "b"}}})
    with pytest.raises(ConfigError, match="several servers"):
        list(gpufeed.load(file, "val"))
    assert not other.seen


def test_a_denial_says_that_the_credentials_were_withheld(serve):
    images = serve({"/1.bmp": picture(1)}, private)
    url = serve({"/t.csv": f"file,y\n{images.url}/1.bmp,a\n".encode()}).url + "/t.csv"
    with pytest.raises(DataError, match=f"set `root` to {images.url}"):
        fields(sources.ImageTable(url, storage_options=TOKEN))
    assert len(fields(sources.ImageTable(url, images.url, storage_options=TOKEN))[0]) == 1


def coco(folder, url):
    content = {"images": [{"id": 1, "file_name": url}], "categories": [{"id": 1, "name": "a"}], "annotations": []}
    return sources.Coco(write(folder / "a.json", json.dumps(content)), folder)


def embedded(folder, url):
    (folder / "a.parquet").write_bytes(parquet(image=[{"bytes": None, "path": url}]))
    return sources.ImageTable(folder / "a.parquet")


@pytest.mark.parametrize(
    "source",
    [
        embedded,
        coco,
        lambda folder, url: sources.ImageTable(write(folder / "a.csv", f"file,y\n{url},a\n")),
        lambda folder, url: sources.Table(write(folder / "a.csv", f"x,y\n{url},1\n" + "1.5,1\n" * 30)),
        lambda folder, url: sources.ImageFolder([url], mode=url),
    ],
)
@pytest.mark.parametrize(
    "address", ["{start}/a.png?sig={secret}&x=a/b", "{start}/a.png?{secret}", "http://me:{secret}@{host}/a.png"]
)
def test_no_message_shows_a_signature(serve, tmp_path, source, address):
    start = serve().url
    url = address.format(start=start, host=start.removeprefix("http://"), secret=SECRET)
    with pytest.raises(GpufeedError) as caught:
        fields(source(tmp_path, url))
    assert SECRET[:9] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("command", [["check"], ["check", "--json"], ["explain"], ["preview", "--out", "a.png"]])
def test_no_command_shows_a_signature(serve, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    url = serve({"/0.bmp": picture(1)}).url
    cells = [{"bytes": None, "path": f"{url}/{number}.bmp?sig={SECRET}"} for number in range(2)]
    (tmp_path / "a.parquet").write_bytes(parquet(image=cells))
    result = run(*command, write_pipeline(tmp_path, {"type": "image_table", "path": "a.parquet"}))
    assert result.out + result.err and SECRET not in result.out + result.err


@pytest.mark.parametrize(
    "text",
    [
        "s3://b/year=?/month=1",
        "s3://b/part-?.csv",
        "Is it http://host/a? No.",
        "a.jpg?w=100: gone",
        "hf://datasets/me/set@main/a",
        "http://host:80/a@2x.png",
    ],
)
def test_other_text_stays_as_it_is(text):
    assert without_secrets(text) == text
