"""The name of a remote file or folder, and the credentials that go with it. Nothing here sends a request."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

#: A protocol has two letters at least, as `C://data` is a drive. Before it may stand wrappers, as in `simplecache::`.
URL_START = re.compile(r"(?:[A-Za-z]\w+::)*([A-Za-z][\w+.-]+)://")

_WEB = ("http", "https")
_NO_SECRETS = ("endpoint_url", "region_name")
# A password may hold a slash, which a port is followed by.
_LOGIN = re.compile(r"[^/@:]*:(?!\d+/)[^@]*@(?:[^/@]*@)*")
_WEB_LOGIN = re.compile(r"[^/?]*@")
_LOGINS_AND_QUERIES = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?<=\S)\?\S*=[^\s'\"]*")


class SecretOptions(dict[str, Any]):
    """`storage_options`, which no description or message shows."""

    def __repr__(self) -> str:
        return "***"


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
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    @property
    def parents(self) -> tuple[Url, ...]:
        return () if self.parent == self else (self.parent, *self.parent.parents)

    def __truediv__(self, name: str | os.PathLike[str]) -> Url:
        name = os.fspath(name).replace(os.sep, "/")
        path = f"{self.path}/{quote(name, errors='surrogateescape') if self.is_web else name}" if name else self.path
        path = posixpath.normpath(path) if "/." in path else path.rstrip("/")
        return Url(self.start, path if self.path else path.lstrip("/"), self.login, self.end, self.options)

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
