"""Files with random packing, fills, axes and storage give what the libraries that wrote them read."""

import h5py
import netCDF4
import numpy as np
import pytest
import tifffile

from gpufeed import Pipeline
from gpufeed import transforms as T
from gpufeed.sources import Arrays
from tests.support.array_files import delivered, from_netcdf, write_netcdf

pytestmark = pytest.mark.filterwarnings("error:gpufeed")

CLASSIC, WIDE = ["i1", "i2", "i4", "f4", "f8"], ["u1", "u2", "u4", "i8"]
NAMES = [("time", "level", "lat", "lon"), ("valid_time", "band", "y", "x"), ("Time", "plev", "latitude", "longitude")]


def pick(random, options):
    return options[random.integers(len(options))]


def random_packing(random, shape, dtype):
    """Stored numbers, some of which are missing in each way, and the attributes that say so."""
    stored, dtype = random.integers(-100 if dtype[0] != "u" else 0, 100, shape).astype(dtype), np.dtype(dtype)
    choices = {
        "scale_factor": pick(random, [np.float32(0.25), 0.01, -3.0]),
        "add_offset": pick(random, [np.float32(273.15), -0.5]),
        "_FillValue": dtype.type(pick(random, [0, 127, np.nan] if dtype.kind == "f" else [0, 127])),
        "missing_value": np.array(pick(random, [[7], [7, 11]]), dtype),
        pick(random, ["valid_min", "valid_max"]): dtype.type(pick(random, [5, 90])),
        "valid_range": np.array([3, 95], dtype),
        "_Unsigned": "true",
    }
    attributes = {key: value for key, value in choices.items() if random.random() < 0.3}
    if dtype.kind == "f" or attributes.keys() & {"scale_factor", "missing_value", "_FillValue"}:
        stored[random.random(shape) < 0.1] = attributes.get("_FillValue", netCDF4.default_fillvals[dtype.str[1:]])
    return stored, attributes


def assert_read(field, expected):
    """The values, and for a map the statistics that are fitted on them."""
    source = Arrays({"v": field})
    np.testing.assert_allclose(delivered(source)[0], expected, rtol=1e-6, atol=1e-4, strict=False)
    if field["kind"] == "map" and np.isfinite(expected).any(axis=(0, 2, 3)).all():
        mean = Pipeline(source, [T.Normalize(field="v")]).fitted["normalize"]["v"]["mean"]
        np.testing.assert_allclose(mean, np.nanmean(expected, (0, 2, 3)), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_netcdf(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("gpufeed.sources.arrays.stacked.SMALL_BYTES", pick(random, [0, 2**26]))
    version = pick(random, ["NETCDF4"] * 3 + ["NETCDF4_CLASSIC", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
    dtype = pick(random, CLASSIC if "CLASSIC" in version else CLASSIC + WIDE)
    kind, names, shape = pick(random, ["map", "value"]), pick(random, NAMES), random.integers(2, 6, 4)
    storage = pick(random, [{}, {"compression": "zlib"}, {"compression": "zstd"}]) if "4" in version[:7] else {}
    if random.random() < 0.6:
        order = random.permutation(4) if kind == "map" else np.arange(4)
        stored, attributes = random_packing(random, shape[order], dtype)
        path = write_netcdf(tmp_path / "a.nc", stored, [names[at] for at in order], attributes, (), version, **storage)
        assert_read({"path": path, "kind": kind}, from_netcdf(path).transpose(np.argsort(order)))
        return
    expected = []
    for number in range(shape[0]):
        order = random.permutation(3) if kind == "map" else np.arange(3)
        stored, attributes = random_packing(random, shape[1:][order], dtype)
        attributes.pop("_Unsigned", None)  # it would be another dtype than its neighbours'
        path = write_netcdf(tmp_path / f"{number}.nc", stored, [names[1 + at] for at in order], attributes, (), version)
        expected.append(from_netcdf(path).transpose(np.argsort(order)))
    assert_read({"path": tmp_path, "kind": kind}, np.stack(expected))


@pytest.mark.parametrize("seed", range(20))
def test_hdf5(tmp_path, row_by_row, seed):
    random = np.random.default_rng(seed)
    shape, order = random.integers(2, 7, 4), random.permutation(4)
    storage = {
        "chunks": tuple(int(random.integers(1, min(side, 2) + 1)) for side in shape),
        "maxshape": tuple(pick(random, [None, side, side, side + 3]) for side in shape),
        "compression": pick(random, [None, "gzip", "gzip", "lzf"]),
        "shuffle": random.random() < 0.5,
        "fillvalue": 9,
    }
    order = order if random.random() < 0.5 else np.arange(4)
    with h5py.File(tmp_path / "a.h5", "w", libver=pick(random, ["earliest", "latest"])) as file:
        dataset = file.create_dataset("v", shape, pick(random, ["u1", ">i2", "f2", "f4", ">f8"]), **storage)
        dataset[1:, :, :-1] = random.integers(0, 100, dataset[1:, :, :-1].shape)
        for axis, at in zip(dataset.dims, order, strict=True):
            axis.label = ("time", "channel", "height", "width")[at]
        expected = dataset[...].transpose(np.argsort(order)).astype(np.float64)
    assert_read({"path": tmp_path / "a.h5", "kind": "map"}, expected)


@pytest.mark.parametrize("seed", range(20))
def test_geotiff(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape, dtype, expected = random.integers(2, 20, 3), pick(random, ["u1", "u2", "i2", "i4", "f4", "f8"]), []
    for number in range(3):
        stored, tags = random.integers(0, 20, shape).astype(dtype), []
        meant, planar = stored.astype(np.float64), random.random() < 0.5
        if random.random() < 0.6:
            tags.append((42113, "s", 0, str(nodata := random.integers(20))))
            meant[stored == nodata] = np.nan
        if random.random() < 0.6:
            numbers = {"scale": random.choice([1, 0.01, 2.5], shape[0]), "offset": random.choice([0, -7.5], shape[0])}
            items = [
                f'<Item name="{role.upper()}" sample="{band}" role="{role}">{numbers[role][band]}</Item>'
                for role in numbers
                for band in random.permutation(shape[0])
            ]
            tags.append((42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>"))
            meant = meant * numbers["scale"][:, None, None] + numbers["offset"][:, None, None]
        tifffile.imwrite(
            tmp_path / f"{number}.tif",
            stored if planar else stored.transpose(1, 2, 0),
            photometric="minisblack",
            planarconfig="separate" if planar else "contig",
            compression=pick(random, [None, "lzw", "zlib", "zstd", "packbits"]),
            tile=pick(random, [None, (16, 16)]),
            byteorder=pick(random, "<>"),
            metadata=None,
            extratags=tags,
        )
        expected.append(meant)
    assert_read({"path": tmp_path, "kind": "map", "unpack": True}, np.stack(expected))


@pytest.mark.parametrize("seed", range(8))
def test_masked_arrays(seed):
    random = np.random.default_rng(seed)
    values = random.integers(0, 100, (4, 2, 8, 9)).astype(pick(random, CLASSIC + WIDE))
    masked = np.ma.masked_where(random.random(values.shape) < 0.2, values)
    field = {"path": pick(random, [masked, list(masked)]), "kind": pick(random, ["map", "value"])}
    assert_read(field, masked.astype(np.float64).filled(np.nan))
