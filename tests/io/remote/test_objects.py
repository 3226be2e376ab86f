"""An object is read whole and in one version, whatever its server says of it."""

import gzip
import itertools
import json
import pickle
import random
import uuid
import zlib
from urllib.parse import parse_qs, urlsplit

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from gpufeed import DataError, Pipeline, sources
from gpufeed.io import locations, remote
from gpufeed.io.kept_files import KeptFiles
from gpufeed.io.locations import location, open_file
from gpufeed.io.one_file import read_file
from gpufeed.io.remote_files import files_at
from gpufeed.sources.arrays import stacked
from tests.support.remote_data import csv, fields, hdf5, npy, parquet, picture, shard

pytestmark = pytest.mark.filterwarnings("ignore:gpufeed. The server")
DATA = random.Random(0).randbytes(100_000)
DATE = "Mon, 01 Jan 2024 00:00:%02d GMT"


def whole(url):
    with open_file(url) as file:
        return file.read(10) + file.read()


def every_way(url):
    """Whole, in ranges, and as a download."""
    return {bytes(read_file(url)), whole(url), locations.local_copy(url).read_bytes()}


def google(server, objects):
    """Have `server` answer as Google does for these bodies and entries by name. Gives the `storage_options`."""
    pytest.importorskip("gcsfs")

    def script(request):
        name, query = request.name.partition("/o/")[2], parse_qs(urlsplit(request.path).query)
        if not name:
            return 200, {}, b"{}"
        body, entry = objects.get(name, (None, {}))
        if body is None or query.get("generation", [entry.get("generation")]) != [entry.get("generation")]:
            return 404, {}, b""
        if "alt" in query:
            return request.file(
                {"Content-Encoding": entry.get("contentEncoding")}, body, "contentEncoding" not in entry
            )
        return 200, {}, json.dumps({"name": name, "size": str(len(body)), **entry}).encode()

    server.script = script
    return {"token": "anon", "endpoint_url": server.url}


def driver_with(**methods):
    """The start of URLs whose driver has these methods."""
    protocol = f"p{uuid.uuid4().hex}"
    fsspec.register_implementation(protocol, type("Driver", (fsspec.AbstractFileSystem,), methods))
    return f"{protocol}://host"


@pytest.mark.parametrize("ranges", [False, True], ids=["whole", "ranges of the packed bytes"])
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("br", lambda data: pa.compress(data, "brotli", True))],
)
def test_a_compressed_transfer_is_unpacked_whole(serve, encoding, pack, ranges):
    server = serve({"/a": pack(csv(9000))}, lambda request: request.file({"Content-Encoding": encoding}, None, ranges))
    assert every_way(url := location(f"{server.url}/a")) == {csv(9000)}
    assert locations.read_start(url, 20) == csv(9000)[:20]


@pytest.mark.parametrize("entry", [{"etag": "e"}, {"generation": "1"}, {}])
def test_google_lists_the_packed_size(serve, entry):
    options = google(serve(), {"a.csv": (gzip.compress(csv(9000)), {"contentEncoding": "gzip", **entry})})
    assert every_way(location("gs://b/a.csv", options)) == {csv(9000)}
    assert len(Pipeline(sources.Table("gs://b/a.csv", storage_options=options))) == 9000


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("listed", [0, 5000, 200_000, None])
def test_a_drivers_wrong_size_cuts_nothing(listed, ranges):
    start = driver_with(
        info=lambda self, path: {"name": path, "type": "file", "size": listed, "etag": "e"},
        cat_file=lambda self, path, start=None, end=None: DATA[start:end] if ranges else DATA,
    )
    assert every_way(location(f"{start}/a")) == {DATA}


@pytest.mark.parametrize("ranges", [False, True])
@pytest.mark.parametrize("listed", [0, 5000, 200_000])
def test_a_wrong_length_in_answer_to_head_cuts_nothing(serve, listed, ranges):
    def script(request):
        return request.file({"Content-Length": listed} if request.command == "HEAD" else {}, None, ranges)

    assert every_way(location(f"{serve({'/a': DATA}, script).url}/a")) == {DATA}


@pytest.mark.parametrize("change", [lambda start, end: (start, min(end, start + 999)), lambda start, end: (0, end)])
def test_a_range_that_the_server_shortens_or_widens_is_read_as_asked(serve, change):
    def script(request):
        if asked := request.headers["Range"]:
            request.headers.replace_header("Range", "bytes={}-{}".format(*change(*map(int, asked[6:].split("-")))))

    url = locations.pinned(location(f"{serve({'/a': DATA}, script).url}/a"))
    assert remote.read(url, 5000, 3500) == DATA[5000:8500]


@pytest.mark.parametrize("read", [read_file, lambda url: locations.local_copy(url).read_bytes()])
@pytest.mark.parametrize("packed", [False, True])
def test_a_reply_that_ends_early_without_a_length_is_fetched_again(serve, packed, read):
    body, cuts = gzip.compress(DATA) if packed else DATA, iter([50_000])

    def script(request):
        headers = {"ETag": "e", "Content-Encoding": "gzip" if packed else None}
        if request.command == "HEAD":
            return 200, headers, body
        return 200, headers | {"Content-Length": None}, body[: next(cuts, None) if is_reading(request) else None]

    def is_reading(request):  # the driver also sends a GET to learn a size
        return "Range" not in request.headers and len(server.fetched()) == 1 + (packed and read is not read_file)

    server = serve(script=script)
    assert read(location(f"{server.url}/a")) == DATA and next(cuts, None) is None


def test_what_cannot_be_shown_to_be_whole_is_not_kept(serve):
    body = [DATA[:500]]
    server = serve(script=lambda request: (200, {"ETag": "e", "Content-Length": None}, body[0]))
    url = location(f"{server.url}/a")
    locations.local_copy(url), KeptFiles(files_at([url])).read(0), whole(url)
    body[0] = DATA
    assert {locations.local_copy(url).read_bytes(), bytes(KeptFiles(files_at([url])).read(0)), whole(url)} == {DATA}


def test_a_stale_copy_from_a_proxy_is_not_kept_as_the_new_version(serve):
    server = serve({"/a": b"new"}, lambda request: request.command == "GET" and request.file(body=b"old"))
    url = location(f"{server.url}/a")
    assert locations.local_copy(url).read_bytes() == KeptFiles(files_at([url])).read(0) == b"old"
    server.script = lambda request: None
    assert locations.local_copy(url).read_bytes() == KeptFiles(files_at([url])).read(0) == b"new"


@pytest.fixture(params=["etag", "weak etag", "date", "s3", "gs", "gs with an etag", "memory"])
def store(request, serve):
    """A function that uploads a file under a name, and gives its URL and the `storage_options`."""
    server, kind, uploads, objects = serve(), request.param, itertools.count(1), {}
    options = google(server, objects) if kind.startswith("gs") else None
    folder = uuid.uuid4().hex

    def upload(name, body):
        number = next(uploads)
        if kind == "memory":
            fsspec.filesystem("memory").pipe(f"/{folder}/{name}", body)
            return f"memory://{folder}/{name}", None
        if options:
            objects[name] = body, {"generation" if kind == "gs" else "etag": str(number)}
            return f"gs://bucket/{name}", options
        server.files[f"/bucket/{name}"] = body
        headers = {"date": {"ETag": None, "Last-Modified": DATE % number}, "weak etag": {"ETag": f'W/"{number}"'}}
        server.script = lambda request: request.file(headers.get(kind, {}))
        return (
            (f"s3://bucket/{name}", {"endpoint_url": server.url})
            if kind == "s3"
            else (f"{server.url}/bucket/{name}", None)
        )

    return upload


READERS = {
    "a.tar": (shard, sources.WebDataset),
    "a.h5": (hdf5, lambda url, **more: sources.Arrays({"v": url}, **more)),
    "a.parquet": (lambda level: parquet(image=[{"bytes": picture(level), "path": "a"}], y=[level]), sources.ImageTable),
}


@pytest.mark.parametrize("name", READERS)
def test_a_file_that_is_replaced_by_one_of_its_size_is_not_mixed_with_it(store, name, monkeypatch):
    monkeypatch.setattr(stacked, "SMALL_BYTES", 0)
    make, source = READERS[name]
    url, options = store(name, make(1))
    pipeline = pickle.loads(pickle.dumps(Pipeline(source(url, storage_options=options))))
    assert len(make(2)) == len(make(1))
    store(name, make(2))
    with pytest.raises(DataError, match=rf"{name}.* has changed since .*Build the pipeline again"):
        pipeline[0]
    anew = np.asarray(Pipeline(source(url, storage_options=options))[0][0])
    assert np.unique(anew).tolist() == [2 if name == "a.h5" else pytest.approx(2 / 255)]


def netcdf(level):
    netCDF4 = pytest.importorskip("netCDF4")
    file = netCDF4.Dataset("a.nc", "w", format="NETCDF3_CLASSIC", memory=0)
    file.createDimension("time", 20_000)
    file.createVariable("v", "f4", ("time",))[:] = level
    return bytes(file.close())


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.csv", lambda level: b"x,y\n" + b"%d.0,%d.0\n" % (level, level) * 9000),
        ("a.parquet", lambda level: parquet(x=[float(level)] * 9, y=[float(level)] * 9)),
        ("a.h5", lambda level: hdf5(level, chunks=(1, 64, 64))),
        ("a.npy", lambda level: npy(np.full((9, 9000), level, "f4"))),
        ("a.nc", netcdf),
    ],
)
def test_whenever_a_file_is_replaced_its_values_are_of_one_version(serve, name, make):
    server, versions, outcomes = serve(), [make(1), make(2)], set()
    for moment in itertools.count():
        server.seen.clear()
        server.script = lambda request, moment=moment: request.file(body=versions[len(server.seen) > moment])
        url = f"{server.url}/{moment}/{name}"
        try:
            (values,) = fields(sources.Table(url) if name in ("a.csv", "a.parquet") else sources.Arrays({"v": url}))
            outcomes.add(tuple(np.unique(values)))
        except DataError as error:
            assert "has changed since" in str(error)
        if len(server.seen) <= moment:
            break
    assert outcomes == {(1,), (2,)}


def test_a_file_that_is_replaced_between_two_reads_is_not_mixed(store):
    with open_file(location(*store("a", DATA))) as file:
        assert file.read(10) == DATA[:10]
        store("a", DATA[::-1])
        with pytest.raises(remote.Changed):
            file.read()


def test_a_download_is_of_the_version_that_was_opened(store):
    url = locations.pinned(location(*store("a.npy", npy(np.zeros(9)))))
    store("a.npy", npy(np.ones(9)))
    with pytest.raises(remote.Changed):
        locations.local_copy(url)
    assert np.load(locations.local_copy(url.at(url.path))).tolist() == [1] * 9


def test_a_file_without_a_version_is_downloaded_once_and_stays_as_it_was(serve):
    server = serve({"/a.tar": shard(1)}, lambda request: request.file({"ETag": None}))
    with pytest.warns(UserWarning, match="which version"):
        pipeline = Pipeline(sources.WebDataset(f"{server.url}/a.tar"))
    server.files["/a.tar"] = shard(2)
    assert fields(pipeline)[0].max() == pytest.approx(1 / 255)
    assert fields(sources.WebDataset(f"{server.url}/a.tar"))[0].max() == pytest.approx(2 / 255)


@pytest.mark.parametrize("etag", ['"same"', None, "each its own"])
@pytest.mark.parametrize("name", READERS)
def test_mirrors_with_other_dates_are_read(serve, name, etag):
    make, source = READERS[name]
    mirrors = itertools.cycle([1, 2])

    def script(request):
        mirror = next(mirrors)
        return request.file({"Last-Modified": DATE % mirror, "ETag": mirror if etag == "each its own" else etag})

    assert len(fields(source(f"{serve({f'/{name}': make(1)}, script).url}/{name}"))[0]) in (1, 4)


def test_a_copy_with_another_date_is_not_fetched_again(serve):
    dates = itertools.count()
    server = serve({"/a": DATA}, lambda request: request.file({"Last-Modified": DATE % next(dates)}))
    assert {locations.local_copy(location(f"{server.url}/a")).read_bytes() for _ in range(2)} == {DATA}
    assert len(server.fetched()) == 1


def test_an_empty_file_is_empty(server, tmp_path):
    (tmp_path / "a").touch()
    url = location(f"{server.publish()}/a", server.options)
    assert every_way(url) == {b""} and locations.read_start(url, 9) == b""


def test_an_address_that_allows_only_get_is_read(serve):
    server = serve({"/a": DATA}, lambda request: request.command == "HEAD" and (403, {}, b""))
    assert every_way(location(f"{server.url}/a?X-Amz-Signature=1")) == {DATA}


def test_a_reply_that_is_not_the_file_is_not_taken_for_it(serve):
    replies = iter([(202, {}, b"being prepared"), (206, {"Content-Range": f"bytes 0-9/{len(DATA)}"}, DATA[:10])])
    assert read_file(location(f"{serve({'/a': DATA}, lambda request: next(replies, None)).url}/a")) == DATA


@pytest.mark.parametrize("name", ["export.php?id=1", "a.csv"])
@pytest.mark.parametrize("body", [csv(5), b"\xef\xbb\xbf" + csv(5), parquet(x=[1.5] * 5), b"x,t\n" + b"1,<html>\n" * 5])
def test_a_table_that_is_served_as_html_is_a_table(serve, name, body):
    server = serve(script=lambda request: request.file({"Content-Type": "text/html; charset=UTF-8"}, body))
    assert len(Pipeline(sources.Table(f"{server.url}/{name}", features=["x"]))) == 5


def test_an_annotation_that_is_served_as_html_is_a_file(serve):
    xml = b"<?xml version='1.0'?><annotation><object/></annotation>"
    server = serve({"/a.xml": xml}, lambda request: request.file({"Content-Type": "text/html"}))
    assert locations.is_file(location(f"{server.url}/a.xml"))


@pytest.mark.parametrize("ranges", [False, True], ids=["no size at all", "a size only with a range"])
@pytest.mark.parametrize("read", [read_file, whole, lambda url: locations.local_copy(url).read_bytes()])
def test_whichever_reply_without_a_length_is_cut_the_file_is_whole(serve, read, ranges):
    def script(request):
        if ranges and request.headers["Range"]:
            return request.file()
        return 200, {"Content-Length": None}, DATA[: 50_000 if len(server.seen) == cut else None]

    server = serve({"/a": DATA}, script)
    for cut in itertools.count(1):
        server.seen.clear()
        assert read(location(f"{server.url}/a")) == DATA
        if len(server.seen) < cut:
            break


def test_a_server_that_keeps_cutting_replies_without_a_length_is_refused(serve, monkeypatch):
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "0.2")
    server = serve(script=lambda request: (200, {"Content-Length": None}, DATA[: 100 * len(server.seen)]))
    with pytest.raises(DataError, match="states no length, and one of two replies ended early"):
        read_file(location(f"{server.url}/a"))


def test_a_script_without_a_length_may_give_other_bytes_each_time(serve):
    server = serve(script=lambda request: (200, {"Content-Length": None}, b"%d\n" % 10 ** len(server.seen) + DATA))
    assert read_file(location(f"{server.url}/a")).partition(b"\n")[2] == DATA


def test_an_encoding_is_found_in_a_list(serve):
    server = serve({"/a": gzip.compress(DATA)}, lambda request: request.file({"Content-Encoding": "gzip,aws-chunked"}))
    assert every_way(location(f"{server.url}/a")) == {DATA}
