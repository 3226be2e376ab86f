"""Small files as bytes, for servers to give out, and what a loader makes of them."""

import io
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import gpufeed


def csv(rows, value=1):
    return ("x,y\n" + "".join(f"{value}.5,{100000 + row}\n" for row in range(rows))).encode()


def picture(level, kind="bmp"):
    Image.new("RGB", (4, 4), (level,) * 3).save(file := io.BytesIO(), kind)
    return file.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), compression="none")
    return file.getvalue()


def shard(level):
    """Shards of all levels have the same headers."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, body in ("0.bmp", picture(level)), ("0.cls", b"%d" % level):
            (member := tarfile.TarInfo(name)).size = len(body)
            tar.addfile(member, io.BytesIO(body))
    return file.getvalue()


def hdf5(value, **options):
    with h5py.File(file := io.BytesIO(), "w") as root:
        root.create_dataset("v", data=np.full((4, 64, 64), value, "f4"), **options)
    return file.getvalue()


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def fields(source, **arguments):
    """Each field of a whole pass."""
    pipeline = source if isinstance(source, gpufeed.Pipeline) else gpufeed.Pipeline(source)
    with gpufeed.DataLoader(pipeline, 4096, device="cpu", **arguments) as loader:
        return [torch.cat(parts).numpy() for parts in zip(*loader, strict=True)]
