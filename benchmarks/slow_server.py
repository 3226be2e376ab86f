"""A server on loopback that waits before each reply, in a process of its own.

It gives a folder both as web pages and as a bucket, of which it knows only as much as reading needs. It takes any
credentials. moto's server, which the tests use, spends more CPU on a request than a loader does on the image.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from email.utils import formatdate
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from aiohttp import web

BUCKET = "bucket"


class Server(NamedTuple):
    http: str
    s3: str
    #: The `storage_options` for `s3`.
    options: dict[str, Any]


@contextlib.contextmanager
def serving(folder: Path, delay: float) -> Iterator[Server]:
    """It also points every S3 client of this process and its children at itself, with dummy credentials."""
    process = subprocess.Popen([sys.executable, __file__, folder, str(delay)], stdout=subprocess.PIPE, text=True)
    try:
        address = f"http://127.0.0.1:{int(process.stdout.readline())}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        settings = {"ENDPOINT_URL": address, "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}
        settings |= {"EC2_METADATA_DISABLED": "true", "REGION": "us-east-1", "DEFAULT_REGION": "us-east-1"}
        settings |= {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
        os.environ.update({f"AWS_{name}": value for name, value in settings.items()}, NO_PROXY="127.0.0.1")
        yield Server(f"{address}/{BUCKET}", f"s3://{BUCKET}", {"endpoint_url": address})
    finally:
        process.terminate()
        process.communicate()
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # a client keeps its first endpoint


def listing(root: Path, prefix: str) -> str:
    """One level, on one page."""
    parts, (folder, slash, start) = [], prefix.rpartition("/")
    for path in sorted((root / folder).glob(f"{start}*")):
        key, status = f"{folder}{slash}{path.name}", path.stat()
        file = f'<Contents><Key>{key}</Key><Size>{status.st_size}</Size><ETag>"{status.st_mtime_ns}"</ETag></Contents>'
        parts.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>" if path.is_dir() else file)
    return f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts)}</ListBucketResult>"


async def serve(root: Path, delay: float) -> None:
    async def reply(request: web.BaseRequest) -> web.Response:
        await asyncio.sleep(delay)
        path = root / request.path.removeprefix(f"/{BUCKET}").lstrip("/")
        if "list-type" in request.query:
            return web.Response(text=listing(root, request.query.get("prefix", "")), content_type="text/xml")
        if path.is_dir() and "Authorization" not in request.headers:
            links = (f'<a href="{one.name}{"/" * one.is_dir()}">.</a>' for one in os.scandir(path))
            return web.Response(text="".join(links), content_type="text/html")
        if not path.is_file():
            return web.Response(status=404)
        status = path.stat()
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        if request.method == "HEAD":
            return web.Response(headers=headers | {"Content-Length": str(status.st_size)})
        start, end, _ = request.http_range.indices(status.st_size)
        if ranged := "Range" in request.headers:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{status.st_size}"
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            return web.Response(body=file.read(end - start), status=206 if ranged else 200, headers=headers)

    handler = web.Server(reply, access_log=None)
    server = await asyncio.get_running_loop().create_server(handler, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), float(sys.argv[2])))
