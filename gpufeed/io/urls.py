"""The name of a remote file or folder, and the credentials that go with it. Nothing here sends a request."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

#: A protocol has two letters at least, as `C://data` is a drive. Before it may stand wrappers, as in `simplecache::`.
URL_START = re.compile(r"(?:[A-Za-z]\w+::)*([A-Za-z][\w+.-]+)://")

_WEB = ("http", "https")
_SERVICES = {"http": "http", "https": "http", "s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf"}
_NO_SECRETS = ("endpoint_url", "region_name")
# A password may hold a slash, which a port is followed by.
_LOGIN = re.compile(r"[^/@:]*:(?!\d+/)[^@]*@(?:[^/@]*@)*")
_DOTS = re.compile(r"/\.\.?(/|$)")
_WEB_LOGIN = re.compile(r"[^/?]*@")
_LOGINS_AND_QUERIES = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=\S)\?\S*=[^\s'\"]*")


class SecretOptions(dict[str, Any]):
    """`storage_options`, which no description or message shows."""

    #: The `Url.server` of each server that they were given for, if that is known.
    servers: frozenset[str] = frozenset()
    #: Whether credentials have been taken out, as they are for another server.
    are_withheld = False

    def __repr__(self) -> str:
        return "***"


class Info(NamedTuple):
    """What is known of a file or a folder."""

    is_folder: bool
    size: int | None = None
    #: Text that changes when the file does, if the server gives any.
    version: str | None = None
    #: False once it is known that parts of this version cannot be asked for.
    has_ranges: bool = True
    #: For an opened file without a version: random bytes by which its download is found again.
    token: bytes = b""


@dataclass(frozen=True, repr=False)
class Url:
    """It has the methods of a pure path, but is no `os.PathLike`, so that nothing can take it for a local file."""

    #: Up to the first `://`, and what follows as a server gets it: on the web, with its percent signs.
    start: str
    path: str
    #: `user:password@`, and a query or the rest of a chain such as `::s3://bucket/images.zip`. Neither is shown.
    login: str = field(default="", compare=False)
    end: str = ""
    options: SecretOptions = field(default_factory=SecretOptions, compare=False)
    #: The version that all reads through this URL must be of. `locations.pinned` sets it.
    opened: Info | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, text: str, options: Mapping[str, Any] | None = None) -> Url | None:
        """None if `text` is no URL."""
        if not (found := URL_START.match(text)):
            return None
        start, rest, web = found[0].lower(), text[found.end() :], found[1].lower() in _WEB
        login = (web and _WEB_LOGIN.match(rest)) or _LOGIN.match(rest.partition("?")[0] if web else rest)
        rest = rest[login.end() :] if login else rest
        path = re.split(r"\?" if web else r"::(?=\w+://)", rest)[0]
        end = rest[len(path) :]
        if web:
            path, end = quote(path, "%/:@!$&'()*+,;=[]{}"), quote(end, "%/:@!$&'()*+,;=[]?")
        return cls(start, path.rstrip("/"), login[0] if login else "", end, SecretOptions(options or {}))

    @property
    def protocol(self) -> str:
        return self.start.removesuffix("://").rpartition("::")[2]

    @property
    def is_web(self) -> bool:
        return self.protocol in _WEB

    @property
    def is_chain(self) -> bool:
        return "::" in self.start or self.end.startswith("::")

    @property
    def service(self) -> str:
        """`http`, `s3`, `gs` or `hf`. Empty for a chain, and for a driver that we know nothing about."""
        return "" if self.is_chain else _SERVICES.get(self.protocol, "")

    @property
    def server(self) -> str:
        """Text that is equal for URLs whose credentials go to the same place."""
        if self.service == "http":
            try:  # as the client will read the address
                parts = urlsplit(self.address)
                port = "" if parts.port in (None, 443 if parts.scheme == "https" else 80) else f":{parts.port}"
                return f"{parts.scheme}://{parts.hostname}{port}"
            except ValueError:
                return self.start + self.host
        # The options, and not the URL, say where a bucket is.
        return self.service or self.start + self.host + self.end

    @property
    def address(self) -> str:
        """What `parse` reads, credentials included."""
        return f"{self.start}{self.login}{self.path}{self.end}"

    @property
    def host(self) -> str:
        """The server, or the bucket."""
        return self.path.partition("/")[0]

    @property
    def parts(self) -> tuple[str, ...]:
        return self.start + self.host, *(unquote(part) if self.is_web else part for part in self.path.split("/")[1:])

    @property
    def name(self) -> str:
        return self.parts[-1].rpartition("://")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Url:
        return self.at(posixpath.dirname(self.path) or self.path)

    @property
    def parents(self) -> tuple[Url, ...]:
        return () if self.parent == self else (self.parent, *self.parent.parents)

    def __truediv__(self, name: str | os.PathLike[str]) -> Url:
        name = os.fspath(name).replace(os.sep, "/")
        path = f"{self.path}/{quote(name, errors='surrogateescape') if self.is_web else name}" if name else self.path
        if _DOTS.search(path):
            # As in a browser, `..` stops at the server. Beyond it lies another one, which would get the credentials.
            top = "" if self.is_chain and not self.is_web else self.host
            path = top + posixpath.normpath("/" + path.removeprefix(top).lstrip("/"))
            path = path if top or self.path.startswith("/") else path.lstrip("/")
        return self.at(path.rstrip("/") if self.path else path.strip("/"))

    def at(self, path: str) -> Url:
        """Another path with the same credentials."""
        return Url(self.start, path, self.login, self.end, self.options)

    def is_relative_to(self, other: object) -> bool:
        return isinstance(other, Url) and self.parts[: len(other.parts)] == other.parts

    def relative_to(self, other: Any) -> PurePosixPath:
        if not self.is_relative_to(other):
            raise ValueError(f"{self} is not in {other}")
        return PurePosixPath(*self.parts[len(other.parts) :])

    def __lt__(self, other: Url) -> bool:
        return self.parts < other.parts

    def __str__(self) -> str:
        return self.start + (unquote(self.path) if self.is_web else self.path)

    def __repr__(self) -> str:
        return repr(str(self))

    def hide(self, text: str) -> str:
        """A driver's message without this URL's credentials, or those of an address that it was sent on to."""
        for secret in sorted({*re.split("[:@]", self.login), self.end, *_texts(self.options)}, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return _LOGINS_AND_QUERIES.sub("", text)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split()[1:])  # as in `Bearer abc`
    elif isinstance(value, Mapping):
        yield from _texts([item for key, item in value.items() if key not in _NO_SECRETS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
