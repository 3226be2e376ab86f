"""Where the cache folder is, and how several users share it."""

import os
import shutil
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import platformdirs
import psutil
import pytest

from gpufeed.io.blobs import Blob, Blobs, blobs_path
from gpufeed.io.cache_folder import cache_folder, digest, kept_file, listed

KEY = digest("key")
as_root = pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can be other users")


@pytest.fixture
def shared(monkeypatch):
    """A cache folder that does not exist yet, where everybody may write."""
    scratch, umask = Path(tempfile.mkdtemp()), os.umask(0o022)
    scratch.chmod(0o1777)
    monkeypatch.setenv("GPUFEED_CACHE_DIR", str(scratch / "cache"))
    yield scratch / "cache"
    os.umask(umask)
    shutil.rmtree(scratch)


def as_user(user, function):
    os.seteuid(user)
    try:
        return function()
    finally:
        os.seteuid(0)


def keep(text):
    """What a download and a store of many values give, if they are filled with `text` where they are empty."""
    file = kept_file("file", KEY, "about", 9, lambda path: path.write_bytes(text))
    (blobs := Blobs("files", KEY, "about")).add([Blob(KEY, np.frombuffer(text, np.uint8))])
    return {file.read_bytes(), blobs.get(KEY).tobytes()}


@pytest.mark.skipif(os.name != "posix", reason="permissions")
def test_entries_are_closed_to_others_in_a_folder_that_is_open(shared):
    keep(b"private")
    assert stat.S_IMODE(shared.stat().st_mode) == 0o1777
    assert [stat.S_IMODE(entry.stat().st_mode) for entry in shared.iterdir()] == [0o700] * 2


@as_root
def test_each_user_has_entries_of_their_own(shared, recwarn):
    assert [
        as_user(user, lambda text=text: keep(text)) for user, text in [(5001, b"a"), (5002, b"b"), (5001, b"c")]
    ] == [
        {b"a"},
        {b"b"},
        {b"a"},
    ]
    first, second = ({entry.path for entry in as_user(user, lambda: listed(shared))} for user in (5001, 5002))
    assert len(first) == len(second) == 2 and first | second == set(shared.iterdir()) and not listed(shared)
    with pytest.raises(PermissionError):
        as_user(5002, (min(first) / "data").read_bytes)
    assert not recwarn


@as_root
def test_an_entry_that_another_user_owns_is_neither_read_nor_written(shared):
    keep(b"planted")
    os.chown(blobs_path("files", KEY), 5001, 5001)
    before = (blobs_path("files", KEY) / "data").read_bytes()
    blobs = Blobs("files", KEY, "about")
    with pytest.warns(UserWarning, match="belongs to another user"):
        blobs.add([Blob(digest("more"), np.zeros(3, np.uint8))])
    assert blobs.get(KEY) is None and (blobs_path("files", KEY) / "data").read_bytes() == before


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A Slurm job on a node where `local` is a disk, `home` is on NFS and `shm` is memory."""
    for name in [name for name in os.environ if "SCRATCH" in name or name.endswith(("TMPDIR", "GPUFEED_CACHE_DIR"))]:
        monkeypatch.delenv(name)
    kinds = {"local": "xfs", "home": "nfs4", "shm": "tmpfs"}
    disks = [SimpleNamespace(mountpoint=str(tmp_path.resolve() / name), fstype=kind) for name, kind in kinds.items()]
    for name in kinds:
        (tmp_path / name / "7").mkdir(parents=True)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: disks)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    return tmp_path.resolve()


@pytest.mark.parametrize("variable", ["SLURM_TMPDIR", "LOCAL_SCRATCH", "TMPDIR"])
def test_under_slurm_it_is_on_the_jobs_local_scratch(job, monkeypatch, variable):
    monkeypatch.setenv("TMPDIR", str(job / "home/7"))
    monkeypatch.setenv(variable, str(job / "local/7"))
    assert kept_file("file", KEY, "", 0, Path.touch).is_relative_to(job / "local/7")
    monkeypatch.setenv("GPUFEED_CACHE_DIR", str(job / "home/mine"))
    assert cache_folder() == job / "home/mine"


@pytest.mark.parametrize("place", ["home/7", "shm/7", "local/gone", "/tmp", "no job"])
def test_it_stays_at_home_without_a_local_scratch(job, monkeypatch, place):
    monkeypatch.setenv("TMPDIR", str(job / ("local/7" if place == "no job" else place)))
    if place == "no job":
        monkeypatch.delenv("SLURM_JOB_ID")
    assert cache_folder() == platformdirs.user_cache_path("gpufeed", False)
