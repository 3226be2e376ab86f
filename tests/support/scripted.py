"""A web server on loopback whose every reply a test can write, for what real servers do and a folder's does not."""

import hashlib
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.servers import Handler, Web, isolate


class Scripted(Handler):
    def do_GET(self):
        self.server.seen.append(self)
        self.server.requests.append((self.command, unquote(self.path), self.headers.get("Range")))
        self.name = unquote(urlsplit(self.path).path)
        status, headers, body = self.server.script(self) or self.file()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.close_connection = "Content-Length" in headers
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def file(self, headers=(), body=None, ranges=True):
        """The usual reply for one of the server's `files`. A header that is None is left out."""
        body = self.server.files.get(self.name) if body is None else body
        if body is None:
            return 404, {}, b""
        headers = {"ETag": f'"{hashlib.md5(body).hexdigest()}"', **dict(headers)}
        if not (asked := ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return 200, headers, body
        start = int(asked[1])
        part = body[start : int(asked[2]) + 1]
        span = {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(body)}"}
        return (206, headers | span, part) if part else (416, {}, b"")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts servers for `files`, by their paths. `script(request)` may give a status, headers and a body instead."""
    servers = []

    def start(files=(), script=lambda request: None):
        servers.append(server := Web(tmp_path, Scripted))
        server.files, server.script, server.seen = dict(files), script, []
        isolate(server, monkeypatch)
        return server

    yield start
    for server in servers:
        server.stop()
    import fsspec

    fsspec.get_filesystem_class("s3").clear_instance_cache()
