"""Local paths and URLs alike: how a source's settings name them, and how they are looked at and opened."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, GetPydanticSchema
from pydantic_core import core_schema

from gpufeed.errors import DataError, warn
from gpufeed.io import remote
from gpufeed.io.cache_folder import digest, kept_file, without_cache
from gpufeed.io.urls import SecretOptions, Url

Location = Path | Url

_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**14, 2**22
#: Reading through a shorter gap takes less time than another request.
_SHORT_GAP = 2**19


def location(given: Any, options: Mapping[str, Any] | None = None) -> Location:
    """A path or a URL, from what a user gives. A ValueError if it is neither."""
    if isinstance(given, Url):
        return replace(given, options=SecretOptions(options)) if options else given
    if hasattr(given, "storage_options") and getattr(given, "protocol", None):  # a UPath
        given, options = str(given), {**given.storage_options, **(options or {})}
    if not isinstance(given, str | os.PathLike):
        raise ValueError("it should be a path or a URL")
    url = Url.parse(given, options) if isinstance(given, str) else None
    if url is not None and url.start == "file://":
        from urllib.request import url2pathname

        return Path(url2pathname(urlsplit(str(given)).path))
    return url or Path(given)


def _schema(kind: Any, handler: Any) -> core_schema.CoreSchema:
    """In a union, a list must fail as a wrong type does, so that the list's own complaint is shown."""
    return core_schema.custom_error_schema(
        core_schema.no_info_plain_validator_function(location),
        "path_type",
        custom_error_message="it should be a path or a URL",
    )


if TYPE_CHECKING:
    PathOrUrl = Location
else:
    #: The type of a source's setting that names a file or a folder.
    PathOrUrl = Annotated[Any, GetPydanticSchema(_schema, lambda schema, handler: {"type": "string", "format": "path"})]
StorageOptions = Annotated[dict[str, Any], AfterValidator(SecretOptions)] | None


def with_options(setting: Any, options: Mapping[str, Any] | None) -> Any:
    """A setting whose URLs have these `storage_options`. They may be text in a list, or the first of a pair there."""
    if isinstance(setting, list):
        return [with_options(item, options) for item in setting]
    if isinstance(setting, tuple) and setting:
        return with_options(setting[0], options), *setting[1:]
    is_url = isinstance(setting, Url) or (isinstance(setting, str) and "://" in setting)
    return location(setting, options) if is_url else setting


def info(place: Location | str) -> remote.Info | None:
    """What is there, or None if nothing is. A URL's other failures are DataErrors."""
    if isinstance(place, Url):
        try:
            return place.opened or remote.info(place)
        except remote.Missing:
            return None
    try:
        status = os.stat(place)
    except (OSError, ValueError):
        return None
    return remote.Info(stat.S_ISDIR(status.st_mode), status.st_size, str(status.st_mtime_ns))


def is_file(place: Location | str) -> bool:
    """For a file that may well be missing. A bucket that may not be listed denies what it lacks."""
    if not isinstance(place, Url):
        return os.path.isfile(place)
    try:
        return not remote.info(place).is_folder
    except (remote.Missing, remote.Denied):
        return False


def is_folder(place: Location | str) -> bool:
    return (found := info(place)) is not None and found.is_folder


def is_inside(place: Location, folder: Location) -> bool:
    return type(place) is type(folder) and place.is_relative_to(folder)  # type: ignore[arg-type]


def identity(place: Location | str, known: remote.Info | None = None) -> bytes | None:
    """What a file is known by in the cache: its path, its size and its version. None if it has no version."""
    found = known if known and known.version else info(place)
    if found is None or found.version is None:
        return None
    name = (place.start, place.path, place.end) if isinstance(place, Url) else os.path.abspath(place)
    return digest(name, found.size, found.version)


def pinned(place: Location, known: remote.Info | None = None) -> Location:
    """A URL that stands for the version which is there now. `known` is what a listing has told of it.

    Whatever is read through the result, however much later, is of that version or raises `Changed`. So a reader that
    comes back to a file pins it first, and uses the result for everything. A local path stays as it is.
    """
    if not isinstance(place, Url) or place.opened is not None:
        return place
    found = remote.current_version(place, known)
    if found.has_ranges:
        return replace(place, opened=found)
    warn(
        f"The server {place.host} sends only whole files, or does not say which version a part is of, so they are "
        "first downloaded to the cache folder."
    )
    return _downloaded(place, found._replace(has_ranges=False))[0]


def open_file(place: Location | str, known: remote.Info | None = None) -> IO[bytes]:
    """A file to read and seek in, for one thread. A local one fails with an OSError, and a URL with a DataError."""
    readable = place if isinstance(place, str) else with_ranges(place, known)
    return RemoteFile(readable) if isinstance(readable, Url) else open(readable, "rb")  # type: ignore[return-value]


def read_start(place: Location, size: int) -> bytes:
    """Up to `size` bytes, in one request."""
    if isinstance(place, Url):
        return remote.read_start(place, size)
    with open(place, "rb") as file:
        return file.read(size)


def with_ranges(place: Location, known: remote.Info | None = None) -> Location:
    """Where parts of one version can be read: the file itself, pinned, or a copy if its server gives no such parts."""
    place = pinned(place, known)
    return local_copy(place) if isinstance(place, Url) and place.opened and not place.opened.has_ranges else place


def local_copy(place: Location) -> Path:
    """The file itself if it is local, and otherwise a download that is kept for as long as the file stays the same."""
    if not isinstance(place, Url):
        return place
    if place.opened is not None:
        return _kept_copy(place, place.opened)
    return _downloaded(place, remote.info(place) if place.service == "http" else remote.current_version(place))[1]


def _downloaded(url: Url, expected: remote.Info) -> tuple[Url, Path]:
    """Pin a file of which nothing has been read yet by downloading it.

    If another version comes than was `expected`, it is whole all the same. But no later run can recognise it.
    """
    if expected.version is not None:
        with contextlib.suppress(remote.Changed):
            return replace(url, opened=expected), _kept_copy(replace(url, opened=expected), expected)
    unknown = remote.Info(False, expected.size, None, False, os.urandom(16))
    return replace(url, opened=unknown), _kept_copy(replace(url, opened=unknown), unknown)


def _kept_copy(url: Url, opened: remote.Info) -> Path:
    download = functools.partial(remote.download, url)
    try:
        return kept_file("file", identity(url) or opened.token, str(url), opened.size or 0, download)
    except OSError as error:
        raise DataError(f"{url}: it has to be downloaded, but {without_cache(error)}") from None


class RemoteFile(io.RawIOBase):
    """A pinned object, read in ranges. They grow while reads move forward, and start small again after a jump."""

    def __init__(self, url: Url) -> None:
        assert url.opened is not None and url.opened.size is not None
        self._url, self._size = url, url.opened.size
        self._position = self._start = 0
        self._block, self._ahead = b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("negative seek position")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        inside = self._position - self._start
        held = memoryview(self._block)[inside : inside + len(out)] if inside >= 0 else b""
        out[: len(held)] = held
        if rest := len(out) - len(held):
            forward = 0 <= inside < len(self._block) + _SHORT_GAP
            self._ahead = min(max(4 * self._ahead * forward, _SMALLEST_BLOCK), _LARGEST_BLOCK)
            start = self._position + len(held)
            self._block = remote.read(self._url, start, min(max(rest, self._ahead), self._size - start))
            self._start, out[len(held) :] = start, memoryview(self._block)[:rest]
        self._position += len(out)
        return len(out)
