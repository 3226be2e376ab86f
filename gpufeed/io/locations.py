"""Local paths and URLs alike: how a source's settings name them, and how they are looked at and opened."""

from __future__ import annotations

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
    """None if nothing is there. A URL's other failures are DataErrors."""
    if isinstance(place, Url):
        try:
            return remote.info(place)
        except remote.Missing:
            return None
    try:
        status = os.stat(place)
    except (OSError, ValueError):
        return None
    return remote.Info(stat.S_ISDIR(status.st_mode), status.st_size, f"{status.st_size} {status.st_mtime_ns}")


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
    """What a file is known by in the cache: its path, size and modification time. None if they cannot be had."""
    found = known if known and known.size is not None else info(place)
    if found is None or found.version is None:
        return None
    return digest(
        (place.start, place.path, place.end) if isinstance(place, Url) else os.path.abspath(place), found.version
    )


def described(url: Url, known: remote.Info | None) -> remote.Info:
    """A request is spared where a listing has told the size, as a web page's does not."""
    return known if known and known.size is not None else remote.info(url)


def open_file(place: Location | str, known: remote.Info | None = None) -> IO[bytes]:
    """A file to read and seek in, for one thread. A local one fails with an OSError, and a URL with a DataError."""
    if not isinstance(place, Url):
        return open(place, "rb")
    found = described(place, known)
    place = with_ranges(place, found)
    return RemoteFile(place, found.size or 0) if isinstance(place, Url) else open(place, "rb")  # type: ignore[return-value]


def read_start(place: Location, size: int) -> bytes:
    """Up to `size` bytes, in one request."""
    if not isinstance(place, Url):
        with open(place, "rb") as file:
            return file.read(size)
    return remote.request(place, lambda driver, target: driver.cat_file(target, start=0, end=size))[:size]


def with_ranges(place: Location, known: remote.Info | None = None) -> Location:
    """Where parts of a file can be read: the file itself, or a copy if its server sends only whole files."""
    if not isinstance(place, Url) or not place.is_web:
        return place
    found = described(place, known)
    if found.size == 0 or (found.size and remote.serves_ranges(place)):
        return place
    warn(f"The server {place.host} sends only whole files, so they are first downloaded to the cache folder.")
    return local_copy(place, found)


def local_copy(place: Location, known: remote.Info | None = None) -> Path:
    """The file itself if it is local, and otherwise a download that is kept for as long as the file stays the same."""
    if not isinstance(place, Url):
        return place
    found = described(place, known)

    def download(path: Path) -> None:
        remote.request(place, lambda driver, target: driver.get_file(target, os.fspath(path)))

    try:
        return kept_file("file", identity(place, found) or os.urandom(16), str(place), found.size or 0, download)
    except OSError as error:
        raise DataError(f"{place}: it has to be downloaded, but {without_cache(error)}") from None


class RemoteFile(io.RawIOBase):
    """An object that is read in ranges. They grow while reads move forward, and start small again after a jump."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size = url, size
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
