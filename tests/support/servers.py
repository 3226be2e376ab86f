"""Servers on loopback for a test's files: a web server, and moto's S3 behind a proxy. Both can be made to fail."""

import contextlib
import http.client
import http.server
import io
import logging
import os
import re
import socket
import threading
import time
import uuid
from pathlib import Path
from urllib.parse import unquote

import pytest

KEY, SECRET = "dummy-access-key", "dummy-secret-1234"


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.folder)

    def log_message(self, *arguments):
        pass

    def setup(self):
        super().setup()
        self.server.connections.add(self.connection)

    def do_GET(self):
        server = self.server
        with server.counting(self):
            time.sleep(server.delay)
            fault = server.fault(self.command, unquote(self.path))
        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        else:
            status, headers, body = self.reply()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
            self.close_connection = self.close_connection or fault == "cut"

    do_HEAD = do_GET

    def reply(self):
        path = Path(self.translate_path(self.path))
        if path.is_dir():
            if not self.path.partition("?")[0].endswith("/"):
                return 301, {"Location": self.path.partition("?")[0] + "/"}, b""
            return self.index(path)
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        headers = {"Content-Type": "application/octet-stream", "ETag": f'"{status.st_mtime_ns}"'}
        asked = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.command == "HEAD":
            return 200, {**headers, "Content-Length": status.st_size}, b""
        if not asked:
            return 200, headers, path.read_bytes()
        start, last = int(asked[1]), min(int(asked[2]), status.st_size - 1)
        if start > last:
            return 416, {}, b""
        with open(path, "rb") as file:
            file.seek(start)
            return (
                206,
                {**headers, "Content-Range": f"bytes {start}-{last}/{status.st_size}"},
                file.read(last + 1 - start),
            )

    def index(self, folder):
        """The standard library's page, with the further links of Apache's."""
        wire, self.wfile = self.wfile, io.BytesIO()
        page, self.wfile = self.list_directory(folder).read(), wire
        more = b'<a href="?C=N;O=D">Name</a> <a href="../">Up</a> <a href="/">Home</a> <a href="mailto:a@b">Mail</a>'
        return 200, {"Content-Type": "text/html"}, more + page.replace(b"%27", b"'")


class ProxyHandler(Handler):
    def reply(self):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, headers=dict(self.headers))
            reply = connection.getresponse()
            kept = {name: value for name, value in reply.getheaders() if name not in ("Connection", "Server", "Date")}
            return reply.status, kept, reply.read()


class Web(http.server.ThreadingHTTPServer):
    """Serves `folder` at `url`. `fault(method, path)` may give a status to answer with, or "cut"."""

    request_queue_size = 256
    options = None

    def __init__(self, folder, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.delay, self.ranges, self.fault = 0, True, lambda method, path: None
        #: Each request's method, path and range, the most that were under way at once, and the bytes of all replies.
        self.requests, self.most_at_once, self.sent = [], 0, 0
        self.connections, self._busy = set(), set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @contextlib.contextmanager
    def counting(self, handler):
        self.requests.append((handler.command, unquote(handler.path), handler.headers.get("Range")))
        self._busy.add(handler)
        self.most_at_once = max(self.most_at_once, len(self._busy))
        yield
        self._busy.discard(handler)

    def handle_error(self, request, address):
        """Clients hang up."""

    def publish(self):
        """Make the files in `folder` as they are now appear at `url`."""
        return self.url

    def fetched(self, ending=""):
        return [
            path for method, path, _ in self.requests if method == "GET" and "?" not in path and path.endswith(ending)
        ]

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class S3(Web):
    """A bucket of its own in moto's server."""

    def __init__(self, folder, moto):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        super().__init__(folder, ProxyHandler)
        self.behind, self._bucket, self._published = moto, f"bucket-{uuid.uuid4().hex[:8]}", {}
        self.options = {"endpoint_url": self.url, "key": KEY, "secret": SECRET}
        self.url = f"s3://{self._bucket}"
        self.store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.store.create_bucket(self._bucket, "us-east-1")

    def put(self, key, data):
        self.store.put_object(self._bucket, key, data)

    def publish(self):
        now = {
            (Path(folder) / name).relative_to(self.folder).as_posix(): os.stat(Path(folder) / name).st_mtime_ns
            for folder, _, names in os.walk(self.folder, followlinks=True)
            for name in names
        }
        for key in self._published.keys() - now.keys():
            self.store.delete_object(self._bucket, key)
        for key, _ in now.items() - self._published.items():
            self.put(key, (self.folder / key).read_bytes())
        self._published = now
        return self.url


@pytest.fixture(scope="session")
def moto_port():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def web(tmp_path, monkeypatch):
    yield from _serving(Web(tmp_path), monkeypatch)


@pytest.fixture
def s3(tmp_path, monkeypatch, moto_port):
    yield from _serving(S3(tmp_path, moto_port), monkeypatch)


@pytest.fixture(params=["web", "s3"])
def server(request):
    """Each kind in turn. Write files under `tmp_path`, and call `publish()`."""
    return request.getfixturevalue(request.param)


def isolate(server, monkeypatch):
    """Even a request that has lost its `storage_options` goes to this server, and with no real credentials."""
    for name in [name for name in os.environ if re.match("AWS_|FSSPEC_|.*_PROXY$", name, re.I)]:
        monkeypatch.delenv(name)
    settings = {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in {**settings, "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("GPUFEED_RETRY_SECONDS", "5")


def _serving(server, monkeypatch):
    isolate(server, monkeypatch)
    yield server
    server.stop()
    import fsspec

    fsspec.get_filesystem_class("s3").clear_instance_cache()  # a client keeps the endpoint that it found first
