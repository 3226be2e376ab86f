"""The folder in which downloads, unpacked shards and decoded pixels are kept between runs, within a size limit.

Each entry is a subfolder, named by its kind and a hash. Nothing else in the folder is ever touched. Several users may
share the folder, but no entry: it may hold what was fetched with one user's credentials, or decoded from private files.
"""

from __future__ import annotations

import contextlib
import errno
import getpass
import os
import re
import shutil
import socket
import stat
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil
import xxhash
from filelock import FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from gpufeed.base.process import ProcessBound
from gpufeed.base.units import size_text
from gpufeed.errors import ConfigError
from gpufeed.io.scratch import job_scratch

_ENTRY_NAME = re.compile(r"([a-z]+)-[0-9a-f]{32}")
_ABOUT, _USER = "about.txt", "user"
#: A process on another machine cannot be asked whether it lives.
_STALE_S = 7 * 24 * 3600
#: Room is asked for in advance, so that small writes need not add up the whole folder.
_MOST_ADVANCE = 2**25


def cache_folder() -> Path:
    """GPUFEED_CACHE_DIR, or else a folder on a Slurm job's local scratch, or else one in the user's own cache."""
    if given := os.environ.get("GPUFEED_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(given)))
    scratch = job_scratch()
    return scratch / f"gpufeed-{_user_id()}" if scratch else platformdirs.user_cache_path("gpufeed", False)


def entry_path(kind: str, key: bytes) -> Path:
    """Where this user's entry for `key` is."""
    return cache_folder() / f"{kind}-{digest(_user_id(), key).hex()}"


def _user_id() -> int | str:
    return os.geteuid() if hasattr(os, "geteuid") else getpass.getuser()


def digest(*parts: object) -> bytes:
    """16 bytes that stand for values with a stable `repr`."""
    return xxhash.xxh3_128_digest(repr(parts).encode())


def size_limit(folder: Path, used: int) -> int:
    """By default, half of what the disk would have free without the cache."""
    if not (text := os.environ.get("GPUFEED_CACHE_LIMIT")):
        present = next(place for place in (folder, *folder.parents) if os.path.exists(place))
        return (shutil.disk_usage(present).free + used) // 2
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        raise ConfigError(f"GPUFEED_CACHE_LIMIT cannot be {text!r}. Give a size, such as 200GB.") from None


@dataclass(frozen=True)
class ListedEntry:
    """An entry as it is now."""

    path: Path
    kind: str
    about: str
    size: int
    last_used: float
    #: The ids of the processes that have it open.
    users: tuple[int, ...]

    def remove(self) -> bool:
        shutil.rmtree(self.path, ignore_errors=True)
        return not self.path.exists()


def listed(folder: Path) -> list[ListedEntry]:
    """This user's entries, the least recently used first."""
    found = []
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with contextlib.suppress(OSError):  # another process may be removing it
            if (match := _ENTRY_NAME.fullmatch(name)) and _is_ours(folder / name):
                found.append(_describe(folder / name, match[1]))
    return sorted(found, key=lambda entry: entry.last_used)


def _is_ours(path: Path) -> bool:
    """Whether it is a folder of this user's, and no link."""
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or not hasattr(os, "geteuid") or status.st_uid == os.geteuid():
        return stat.S_ISDIR(status.st_mode)
    # Some disks give all new files one owner, whoever makes them.
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=path.parent) as own:
        return os.fstat(own.fileno()).st_uid == status.st_uid
    return False


def is_foreign(path: Path) -> bool:
    """Whether something else than this user's entry stands in its place. It is then neither read nor written."""
    with contextlib.suppress(OSError):
        return not _is_ours(path)
    return False


def _make_folder(folder: Path) -> None:
    """Make the cache folder. Those who may write to the folder above may use it too, unless it is the default one."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    above = stat.S_IMODE(folder.parent.stat().st_mode)
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
        if above & 0o022 and os.environ.get("GPUFEED_CACHE_DIR"):
            with contextlib.suppress(PermissionError):  # on a disk without permissions
                folder.chmod(above | stat.S_IRWXU | stat.S_ISVTX)  # nobody can then remove another's entries


def _describe(path: Path, kind: str) -> ListedEntry:
    size, last_used, users, about = 0, 0.0, [], ""
    for file in path.rglob("*"):
        with contextlib.suppress(OSError, ValueError):
            status = file.stat()
            size, last_used = size + status.st_size * file.is_file(), max(last_used, status.st_mtime)
            if file.name == _ABOUT:
                about = file.read_text("utf-8", "replace")[:1000]
            elif file.name.startswith(f"{_USER} ") and (user := _user(file)) is not None:
                users.append(user)
    return ListedEntry(path, kind, about, size, last_used, tuple(users))


def _user(mark: Path) -> int | None:
    """The id of the process that made the mark, if it may still be running."""
    _, number, _, host = mark.name.split(" ", 3)
    here, recent = host == socket.gethostname(), time.time() - mark.stat().st_mtime < _STALE_S
    return int(number) if (psutil.pid_exists(int(number)) if here else recent) else None


class Entry(ProcessBound):
    """One subfolder, which is not removed to make room while this object lives. Its failures are OSErrors.

    `about` is what `gpufeed cache` says of it, so it must hold no credentials.
    """

    def __init__(self, kind: str, key: bytes, about: str) -> None:
        self.path = entry_path(kind, key)
        _make_folder(self.path.parent)
        self.path.mkdir(0o700, exist_ok=True)
        if is_foreign(self.path):
            raise PermissionError(errno.EACCES, f"{self.path.name} is a link, or belongs to another user")
        self._mark = self.path / f"{_USER} {os.getpid()} {uuid.uuid4().hex[:8]} {socket.gethostname()}"
        self._mark.touch()
        self._unmark = weakref.finalize(self, _unmark, self._mark)
        for old in self.path.glob(f"{_USER} *"):  # killed processes and torch's workers leave theirs behind
            with contextlib.suppress(OSError, ValueError):
                if _user(old) is None:
                    old.unlink()
        (self.path / _ABOUT).write_text(about, "utf-8", "replace")
        self._granted = 0
        super().__init__()

    def disown(self) -> None:
        super().disown()
        self._unmark.detach()

    @property
    def is_removed(self) -> bool:
        """Whether somebody has cleared it since this object was made."""
        return not self._mark.exists()

    def lock(self) -> FileLock:
        """Among processes. The system lets go of it when its holder is killed."""
        return FileLock(self.path / "lock")

    def make_room(self, size: int) -> None:
        """Remove the least recently used entries that nobody has open, if that makes `size` more bytes fit."""
        if size > self._granted:
            entries = listed(self.path.parent)
            used = sum(entry.size for entry in entries)
            limit, unused = size_limit(self.path, used), [entry for entry in entries if not entry.users]
            while unused and used - sum(entry.size for entry in unused) + size <= limit < used + size:
                oldest = unused.pop(0)
                used -= oldest.size * oldest.remove()
            if used + size > limit:
                raise OSError(errno.ENOSPC, f"it would pass its limit of {size_text(limit)}")
            self._granted = size + min((limit - used - size) // 16, _MOST_ADVANCE)
        self._granted -= size

    def keep_until_exit(self) -> None:
        _kept[self.path] = self


_kept: dict[Path, Entry] = {}


def _unmark(mark: Path) -> None:
    with contextlib.suppress(OSError):
        mark.unlink()
        os.utime(mark.with_name(_ABOUT))


def kept_file(kind: str, key: bytes, about: str, size: int, write: Callable[[Path], object]) -> Path:
    """A file of about `size` bytes that `write` makes, unless an earlier run or another process has. Or an OSError.

    It gets its name only once it is whole, and one that has been changed since is made again.
    """
    entry = Entry(kind, key, about)
    file, unfinished, seal = entry.path / "data", entry.path / "unfinished", entry.path / "seal"

    def sealed() -> bytes:
        return digest(key, file.stat().st_size, file.stat().st_mtime_ns)

    with entry.lock():
        if not (file.is_file() and seal.is_file() and seal.read_bytes() == sealed()):
            for stale in (file, unfinished):
                stale.unlink(missing_ok=True)
            entry.make_room(size)
            try:
                write(unfinished)
                with open(unfinished, "r+b") as written:
                    os.fsync(written.fileno())
                os.replace(unfinished, file)
            finally:
                unfinished.unlink(missing_ok=True)
            seal.write_bytes(sealed())
    entry.keep_until_exit()
    return file


def without_cache(error: OSError) -> str:
    """Why the folder cannot be used, and what to do."""
    return (
        f"the cache folder {cache_folder()} cannot take more ({error.strerror or error}). Free some space with "
        "`gpufeed cache --clear`, or set GPUFEED_CACHE_DIR or GPUFEED_CACHE_LIMIT."
    )
