"""Write one array a sample with the libraries that users write them with, and read a source's batches back."""

import h5py
import netCDF4
import numpy as np
import tifffile
import torch

from gpufeed import DataLoader, Pipeline


def _hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("values", data=values)


def write_netcdf(path, stored, axes, attributes=(), coordinates=(), version="NETCDF4", key="v", **storage):
    """`stored` are the numbers as they lie in the file. The first of the `axes` is unlimited."""
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w", format=version) as file:
        for at, (axis, side) in enumerate(zip(axes, stored.shape, strict=True)):
            file.createDimension(axis, side if at else None)
        for axis, values in dict(coordinates).items():
            file.createVariable(axis, "f8", [axis])[:] = values
        variable = file.createVariable(
            key, stored.dtype, axes, fill_value=attributes.pop("_FillValue", None), **storage
        )
        variable[...] = stored
        variable.setncatts(attributes)
    return path


def from_netcdf(path, key="v"):
    """What netCDF4 reads, with NaN for what it masks."""
    with netCDF4.Dataset(path) as file:
        return np.ma.filled(file[key][...].astype(np.float64), np.nan)


WRITERS = {
    "npy": (".npy", np.save),
    "fortran": (".npy", lambda path, values: np.save(path, np.array(values, order="F"))),
    "big-endian": (".npy", lambda path, values: np.save(path, values.astype(values.dtype.newbyteorder(">")))),
    "npz": (".npz", np.savez),
    "compressed": (".npz", np.savez_compressed),
    "tiff": (".tif", lambda path, values: tifffile.imwrite(path, values, photometric="minisblack")),
    "hdf5": (".h5", _hdf5),
}


def numbers(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).normal(100, 30, shape)
    return values > 100 if dtype == "bool" else values.clip(0, 255).astype(dtype)


def write_samples(folder, stack, form="npy", name="{:03}"):
    folder.mkdir(parents=True, exist_ok=True)
    extension, write = WRITERS[form]
    for number, values in enumerate(stack):
        write(folder / (name.format(number) + extension), values)
    return folder


def delivered(data, transforms=(), batch_size=4, **options):
    """Each field of a source, a pipeline or a loader, with the batches of one pass joined."""
    if not isinstance(data, DataLoader):
        pipeline = data if isinstance(data, Pipeline) else Pipeline(data, transforms)
        with DataLoader(pipeline, batch_size, device="cpu", seed=0, **options) as loader:
            return delivered(loader)
    return [torch.cat(parts).numpy() for parts in zip(*data, strict=True)]


def assert_fields(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
