"""No key is dropped from a listing, and a folder's marker is no file."""

import json
from urllib.parse import parse_qs, urlsplit

import pytest

from gpufeed import DataError, Pipeline, sources
from gpufeed.io.locations import location
from gpufeed.sources.listing.scan import entries, walk
from tests.support.remote_data import fields, parquet, picture


@pytest.fixture(params=["s3", "gs"])
def bucket(request, serve):
    """A function that makes a bucket of these objects, and gives its URL and the `storage_options`."""

    def in_s3(objects):
        s3 = request.getfixturevalue("s3")
        for key, body in objects.items():
            s3.put(key, body)
        return s3.url, s3.options

    def at_google(objects):
        pytest.importorskip("gcsfs")

        def entry(key):
            return {"bucket": "b", "name": key, "size": str(len(objects[key])), "generation": "1"}

        def script(asked):
            key = asked.name.partition("/o/")[2]
            query = {name: one for name, (one,) in parse_qs(urlsplit(asked.path).query).items()}
            if key:
                found = key in objects and (objects[key] if "alt" in query else json.dumps(entry(key)).encode())
                return (404, {}, b"") if found is False else asked.file(body=found)
            start = query.get("prefix", "")
            inside = [key for key in sorted(objects) if key.startswith(start)]
            deeper = [key for key in inside if query.get("delimiter") and "/" in key[len(start) :]]
            prefixes = sorted({key[: key.index("/", len(start)) + 1] for key in deeper})
            items = [entry(key) for key in inside if key not in deeper]
            return 200, {}, json.dumps({"items": items, "prefixes": prefixes}).encode()

        return "gs://b", {"token": "anon", "endpoint_url": serve(script=script).url}

    return in_s3 if request.param == "s3" else at_google


@pytest.mark.parametrize(
    ("key", "path"), [("t//1.parquet", "t"), ("t/a//b/1.parquet", "t/**/*.parquet"), ("t/./1.parquet", "t")]
)
def test_a_key_that_no_path_leads_to_is_named(bucket, key, path):
    url, options = bucket({"t/0.parquet": parquet(x=[1.5]), key: parquet(x=[2.5])})
    with pytest.raises(DataError, match=f"{url}/{key}: this key has .* in a list"):
        Pipeline(sources.Table(f"{url}/{path}", storage_options=options))


def test_such_keys_can_be_named_in_a_list(bucket):
    url, options = bucket({"t/0.bmp": picture(0), "t//1.bmp": picture(255), "/2.bmp": picture(0)})
    source = sources.ImageFolder([f"{url}/t/0.bmp", f"{url}/t//1.bmp"], storage_options=options)
    assert fields(source, cache=True)[0].mean((1, 2, 3)).tolist() == [0, 1]
    with pytest.raises(DataError, match=r"//2\.bmp: this key has two slashes"):
        entries(location(url, options))


@pytest.mark.parametrize("marker", ["{}", "{}/", "{}//", "{}_$folder$"])
def test_markers_are_no_files(bucket, marker):
    files = {"d/cat/0.bmp": picture(0), "d/dog/0.bmp": picture(1), "t/0.parquet": parquet(x=[1.5])}
    url, options = bucket(files | {marker.format(folder): b"" for folder in ("d", "d/cat", "t")})
    assert entries(location(f"{url}/d", options)) == (["cat", "dog"], [])
    assert Pipeline(sources.ImageFolder(f"{url}/d", storage_options=options)).classes == ["cat", "dog"]
    assert len(Pipeline(sources.Table(f"{url}/t", storage_options=options))) == 1


def test_a_file_with_a_folders_name_is_named(bucket):
    url, options = bucket({"t/a.parquet": parquet(x=[1.5]), "t/a.parquet/0.parquet": parquet(x=[2.5])})
    with pytest.raises(DataError, match=r"t/a\.parquet is both a file and a folder"):
        Pipeline(sources.Table(f"{url}/t", storage_options=options))


def page(text):
    return 200, {"Content-Type": "text/html"}, text.encode()


def test_links_count_however_they_are_written(serve):
    links = """<A HREF=a.jpg>.</A> <a class="x>y" href='./b.jpg'>.</a> <a href="c.jpg?download=1">.</a>
        <a href="/d/e.jpg#top">.</a> <a href=" f&amp;g.jpg ">.</a> <a href="sub">.</a> <a href="sub/?C=N">.</a>
        <a href="?C=N">.</a> <a href="./">.</a> <a href="//[bad">.</a> <!-- <a href="gone.jpg"> -->"""
    url = location(f"{serve(script=lambda request: page(links)).url}/d")
    assert entries(url) == (["sub"], ["a.jpg", "b.jpg", "c.jpg", "e.jpg", "f&g.jpg"])


def test_an_index_of_several_pages_is_followed(serve):
    def script(request):
        number = int(request.path.partition("page=")[2] or 0)
        return page(f'<a href="{number}.jpg">.</a> <a rel="next" href="?page={min(number + 1, 2)}">.</a>')

    assert list(walk(location(f"{serve(script=script).url}/d"))) == ["0.jpg", "1.jpg", "2.jpg"]


def test_links_start_from_where_a_redirect_leads(serve):
    def script(request):
        return page('<a href="/v2/a.jpg">.</a>') if request.name == "/v2/" else (302, {"Location": "/v2/"}, b"")

    assert entries(location(f"{serve(script=script).url}/latest")) == ([], ["a.jpg"])
