"""Find the local scratch disk of a Slurm job. On a cluster, a user's own cache folder is mostly on a network disk."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import psutil

#: Slurm has no variable for it, so each site sets one of these. The job's own folders come before the node's.
_VARIABLES = ("SLURM_TMPDIR", "L_SCRATCH_JOB", "LOCAL_SCRATCH", "SLURM_SCRATCH", "LSCRATCH", "TMPDIR")
#: File systems that lie on other machines, or in memory that counts against the job.
_NOT_LOCAL_DISKS = (
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "smb3", "afs", "dvs"),
    *("tmpfs", "ramfs"),
)


def job_scratch() -> Path | None:
    """The folder, or None outside a job and where the job has none."""
    if not (os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")):
        return None
    # Slurm sets TMPDIR to /tmp where a site has chosen nothing. That is the system's disk, which nobody cleans.
    folders = (os.path.realpath(given) for name in _VARIABLES if (given := os.environ.get(name)))
    return next((Path(folder) for folder in folders if folder != "/tmp" and _is_usable(folder)), None)


@functools.cache
def _is_usable(folder: str) -> bool:
    """Whether it is a folder on a local disk that we may write to."""
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        return False
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((kinds[above] for above in (Path(folder), *Path(folder).parents) if above in kinds), "")
    return kind not in _NOT_LOCAL_DISKS and not kind.startswith("fuse.")
