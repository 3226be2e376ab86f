"""The drivers for `hf://` and `gs://`, against as much of their services' protocols as reading needs, on loopback."""

import hashlib
import json
from importlib.util import find_spec
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.support.commands import write
from tests.support.pipelines import write_folder
from tests.support.scripts import run_python
from tests.support.servers import Handler, Web

#: The drivers read their settings when they are imported, and fsspec remembers that it has found them.
SCRIPT = """
    import json, os, sys

    url, folder, package, options, settings, installed = json.loads(sys.argv[1])
    os.environ.update(settings)

    def only_loopback(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
            if host not in ("127.0.0.1", b"127.0.0.1"):
                print("It tried to reach", host, flush=True)
                os._exit(1)

    sys.addaudithook(only_loopback)

    import torch
    import gpufeed
    from gpufeed import sources
    from gpufeed.io import remote
    from gpufeed.io.locations import location, pinned

    def batches(root, **more):
        pipeline = gpufeed.Pipeline(sources.ImageFolder(root, storage_options=options))
        return list(gpufeed.DataLoader(pipeline, 4, True, seed=1, device="cpu", **more))

    def error_of(root):
        try:
            batches(root)
        except gpufeed.GpufeedError as error:
            return f"{type(error).__name__}: {error}"

    sys.modules[package] = None
    print(error_of(url))
    del sys.modules[package]
    if installed:
        torch.testing.assert_close(batches(url, cache=True), batches(folder, cache=True), rtol=0, atol=0)
        part = remote.read(location(f"{url}/class2/005.jpg", options), 7, 90)
        assert part == open(f"{folder}/class2/005.jpg", "rb").read()[7:97]
        print(error_of([f"{url}/none.jpg"]))
        opened = pinned(location(f"{url}/class0/001.jpg", options))
        assert remote.read(opened, 7, 90) == open(f"{folder}/class0/001.jpg", "rb").read()[7:97]
        open(f"{folder}/class0/001.jpg", "r+b").write(b"other")
        try:
            remote.read(opened, 7, 90)
        except remote.Changed as error:
            print(error)
"""


class Service(Handler):
    def reply(self):
        address = urlsplit(self.path)
        found = self.answer(unquote(address.path), {name: one for name, (one,) in parse_qs(address.query).items()})
        if isinstance(found, str):
            self.path = f"/{found}"
            return super().reply()
        return 404 if found is None else 200, {"Content-Type": "application/json"}, json.dumps(found).encode()

    def described(self, path):
        """Its name, and for a file its size and a digest."""
        data = path.read_bytes() if path.is_file() else b""
        return path.relative_to(self.server.folder).as_posix(), len(data), hashlib.sha1(data).hexdigest()


class Hub(Service):
    def do_POST(self):
        self.paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.command = "GET"
        self.do_GET()

    def answer(self, path, query):
        folder, api = self.server.folder, "/api/datasets/me/photos"
        if path.startswith(start := "/datasets/me/photos/resolve/main/"):
            return path.removeprefix(start)
        if path.startswith(start := f"{api}/tree/main"):
            return [self.entry(one) for one in (folder / path.removeprefix(start).strip("/")).iterdir()]
        if path == f"{api}/paths-info/main":
            return [self.entry(folder / one) for one in self.paths if (folder / one).exists()]
        return {"id": "me/photos"} if path.startswith(api) else None

    def entry(self, path):
        name, size, digest = self.described(path)
        return {"type": "file" if path.is_file() else "directory", "path": name, "size": size, "oid": digest}


class Google(Service):
    def answer(self, path, query):
        folder, api = self.server.folder, "/storage/v1/b/bucket/o"
        if query.get("alt") == "media":
            return path.partition(f"{api}/")[2]
        if path.rstrip("/") == api:
            inside = sorted((folder / query.get("prefix", "")).glob("*"))
            prefixes = [f"{self.described(one)[0]}/" for one in inside if one.is_dir()]
            return {"items": [self.entry(one) for one in inside if one.is_file()], "prefixes": prefixes}
        file = folder / path.removeprefix(f"{api}/")
        return self.entry(file) if file.is_file() else None

    def entry(self, path):
        name, size, digest = self.described(path)
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(size), "etag": digest}


@pytest.mark.parametrize(
    ("url", "package", "service"),
    [("hf://datasets/me/photos/data", "huggingface_hub", Hub), ("gs://bucket/data", "gcsfs", Google)],
    ids=["hf", "gs"],
)
def test_a_missing_driver_is_named_and_an_installed_one_gives_the_local_batches(
    tmp_path, cache_dir, url, package, service
):
    write_folder(tmp_path / "data", 6, (8, 8))
    server, installed = Web(tmp_path, service), bool(find_spec(package))
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / ".hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        # Its experimental class asks Google's own address for the kind of a bucket.
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "no_proxy": "127.0.0.1",
        "GPUFEED_BACKEND": "torch",
        "GPUFEED_CACHE_DIR": str(cache_dir),
    }
    options = {"token": "anon", "endpoint_url": server.url} if service is Google else {"token": False}
    given = json.dumps([url, str(tmp_path / "data"), package, options, settings, installed])
    try:
        lines = run_python(write(tmp_path / "read.py", SCRIPT), given).splitlines()
    finally:
        server.stop()
    assert lines[0].startswith(f"ConfigError: {url}") and f"`pip install {package}`" in lines[0]
    if not installed:
        pytest.skip(f"{package} is not installed")
    assert lines[1].startswith(f"DataError: {url}/none.jpg: it is not there")
    assert len([path for _, path, _ in server.requests if "000.jpg" in path]) == 1
    assert len([path for _, path, _ in server.requests if "class0" in path and ".jpg" not in path]) <= 2  # listings
    assert [asked for _, path, asked in server.requests if asked and "005.jpg" in path] == ["bytes=7-96"]
    assert lines[2].startswith(f"{url}/class0/001.jpg: it has changed")
    assert list(cache_dir.glob("files-*/data"))
